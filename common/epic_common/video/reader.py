"""The video reader, which selects frames by timestamp and never by index."""

import itertools
import logging
import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from epic_common.config import Clock
from epic_common.errors import EpicError
from epic_common.video.file import END_TOLERANCE, VideoFile
from epic_common.video.hdr import is_hdr_or_wide_gamut
from epic_common.video.packets import has_time_in_range, pair_with_next_pts
from epic_common.video.pixels import FrameConverter

log = logging.getLogger("epic.video")

_MIN_SKIPPED_SECONDS = 0.25


class VideoReader(VideoFile):
    """A `VideoFile` that decodes frames.

    `seek_threshold` is the gap, in seconds, above which the reader seeks if the file has no key
    frame index. Up to `max_damaged_frames` damaged frames are concealed as in a player; more raise
    `EpicError`.
    """

    def __init__(
        self,
        path: Path,
        thread_count: int = 0,
        seek_threshold: float = 2.0,
        max_damaged_frames: int = 10,
        enable_probing: bool = True,
        gpu_index: int | None = None,
        *,
        clock: Clock = "first-frame",
    ) -> None:
        self._seek_threshold = seek_threshold
        self._max_damaged_frames = max_damaged_frames
        self._requested_pts: list[float] | None = None
        self._initial_frames: Iterator[VideoFrame] = iter(())
        super().__init__(path, thread_count, enable_probing, gpu_index, clock=clock)
        if gpu_index is not None and not self._stream.cctx.is_hwaccel:
            log.warning(
                "NVDEC does not support the codec of %s, so it is decoded on the CPU.", path
            )
        self.frame_rate = float(self._stream.average_rate or self._stream.guessed_rate or 30)
        # Scaling to even sizes produces ratios such as 1280:1281, which are treated as square.
        aspect = float(self._stream.sample_aspect_ratio or 1)
        self.pixel_aspect = aspect if abs(aspect - 1) > 0.02 else 1.0

    @property
    def has_nonstandard_frames(self) -> bool:
        """Whether frames need a correction besides rotation, or the stream is not the first."""
        frame = self.first_frame
        is_avi = self._format == "avi"
        requires_conversion = (
            self.pixel_aspect != 1 or frame.interlaced_frame or is_hdr_or_wide_gamut(frame)
        )
        is_first_stream = self._stream.index == self._container.streams.video[0].index
        return requires_conversion or not is_first_stream or (is_avi and self._has_b_frames)

    def close(self) -> None:
        # The suspended generator forms a reference cycle, which retains its frames until a full
        # garbage collection.
        self._initial_frames = iter(())
        super().close()

    def get_frame_time(self, frame: VideoFrame) -> float:
        """Return the presentation time of `frame`, in seconds."""
        return self._to_seconds(frame.pts or 0)

    def read_frames_at(self, times: Iterable[float]) -> Iterator[VideoFrame]:
        """Yield the frame that is displayed at each of the ascending `times`, in seconds."""
        # A timestamp is rounded to the container's tick (1 ms in Matroska).
        tolerance = min(self._time_base / 2, 5e-4) + 1e-6
        frames: Iterator[VideoFrame] = iter(())
        current_frame: VideoFrame | None = None
        next_frame: VideoFrame | None = None
        times = list(times)
        if not self.first_frame.interlaced_frame:  # A field must not be skipped without its pair.
            self._requested_pts = [
                self._origin + (max(time - self._offset, 0) + tolerance) / self._time_base
                for time in times
            ]
        for time in times:
            if not 0 <= time <= self.duration + END_TOLERANCE:
                self.check_complete()
                raise EpicError(
                    f"{self.path} has no frame at {time} s: its duration is {self.duration:.2f} s."
                )
            target_time = max(time, self._offset) + tolerance
            if current_frame is None or (
                next_frame and self._is_seek_faster(next_frame, target_time)
            ):
                frames = self._decode_from_time(target_time)
                current_frame = next(frames)
                next_frame = next(frames, None)
            while next_frame is not None and self.get_frame_time(next_frame) <= target_time:
                current_frame = next_frame
                next_frame = next(frames, None)
            if next_frame is None:
                self._check_end(current_frame)
            yield current_frame

    def _is_seek_faster(self, frame: VideoFrame, time: float) -> bool:
        """Return whether a seek reaches `time` faster than decoding forward from `frame`."""
        gap = time - self.get_frame_time(frame)
        if self._format != "mov" or gap <= _MIN_SKIPPED_SECONDS:
            return gap > self._seek_threshold
        # An MP4's index lists its key frames, which gives the duration that a seek skips.
        index = self._stream.index_entries
        pts = frame.pts or 0
        keyframe_index = index.search_timestamp(pts + int(gap / self._time_base))
        if keyframe_index < 0 or index[-1].timestamp < pts + gap / self._time_base:
            return gap > self._seek_threshold
        return bool(
            (index[keyframe_index].timestamp - pts) * self._time_base > _MIN_SKIPPED_SECONDS
        )

    def _check_end(self, frame: VideoFrame) -> None:
        """Raise `EpicError` if the last decoded `frame` is before the end: decoding stopped."""
        self.check_complete()
        end_pts = (frame.pts or 0) + max(frame.duration or 0, self._frame_ticks)
        # The final frame may be a still of any duration.
        if (frame.pts or 0) < self._tail.last_pts and self._to_seconds(
            end_pts
        ) < self.duration - END_TOLERANCE:
            raise self._create_truncation_error(end_pts)

    def _find_first_pts(self) -> int:
        frames = self._decode_frames()
        self.first_frame = self._get_first_frame(frames)
        self._initial_frames = itertools.chain([self.first_frame], frames)
        return self._get_pts(self.first_frame)

    def _select_packets(self) -> Iterator[Any]:
        """Yield the packets to decode, and skip non-reference frames that are not requested."""
        codec = self._stream.cctx
        packets = super()._select_packets()
        # Only H.264 flags non-reference frames reliably.
        if self._codec != "h264" or not codec.has_b_frames:
            yield from packets
            return
        for packet, next_pts in pair_with_next_pts(packets):
            can_skip = (
                self._requested_pts is not None
                and math.isfinite(next_pts)
                and not has_time_in_range(self._requested_pts, packet.pts, next_pts)
            )
            codec.skip_frame = "NONREF" if can_skip else "DEFAULT"
            yield packet

    def _decode_from_time(self, time: float) -> Iterator[VideoFrame]:
        """Return frames in display order, starting at or before `time`."""
        is_at_start = self._is_at_start
        self._is_at_start = False
        if is_at_start and time <= self._seek_threshold:
            return self._initial_frames
        # Xvid packs a B-frame in with a key frame, so the first frames after a seek can be late.
        margin = (
            4 * self._frame_ticks * self._time_base
            if self._codec == "mpeg4" and self._has_b_frames
            else 0
        )
        # A seek can overshoot (HEVC, MPEG-TS), so check the first frame, and retry earlier.
        for backoff in (0, 0.5, 2, 8, 32, 128):
            if not self._seek_keyframe(
                self._origin + int((time - self._offset - backoff) / self._time_base)
            ):
                break
            frames = self._decode_frames()
            first_frame = next(frames, None)
            if (
                first_frame is not None
                and first_frame.key_frame
                and self.get_frame_time(first_frame) + margin <= time
            ):
                return itertools.chain([first_frame], frames)
            if backoff >= time - self._offset:
                break
        self._reopen_container()
        return self._decode_frames()


def read_frames(
    path: str | os.PathLike[str], times: float | Sequence[float] | NDArray[np.floating]
) -> NDArray[np.uint8]:
    """Return the upright RGB frame that is displayed at each of `times`.

    Args:
        path: The video file.
        times: Seconds from the first frame, in any order. A scalar counts as a list of one.

    Returns:
        A uint8 array of shape (N, H, W, 3), in the order of `times`.

    Raises:
        EpicError: An argument has the wrong type, the file is unreadable, or a time is outside
            the video.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise EpicError(f"`path` must be a video file's path, not {reprlib.repr(path)}.")
    query_times = _parse_times(times)
    order = np.argsort(query_times)
    with VideoReader(Path(os.fsdecode(path))) as reader:
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
        pixels = np.empty((len(query_times), converter.height, converter.width, 3), np.uint8)
        for row, frame in zip(
            order, reader.read_frames_at(query_times[order].tolist()), strict=True
        ):
            pixels[row] = converter.to_rgb(frame)
    return pixels


def _parse_times(times: Any) -> NDArray[np.float64]:
    """Return `times` as a float64 array (N,), or raise `EpicError` if they are not numbers."""
    # NumPy would coerce strings, booleans and dates to numbers, and None to NaN.
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        array = np.atleast_1d(list(times) if isinstance(times, Iterator) else times)
        is_numeric = array.dtype.kind in "iuf" or (
            array.dtype.kind == "O" and all(isinstance(time, Number) for time in array)
        )
        if array.ndim == 1 and is_numeric:
            return array.astype(np.float64)
    raise EpicError(
        f"`times` must be a list of seconds, such as [0, 1.5], not {reprlib.repr(times)}."
    )
