"""A video's start offset, duration and truncation status, derived from its packets."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from epic_common.config import Clock
from epic_common.errors import EpicError
from epic_common.video.chunks import has_zero_tail, is_last_chunk_truncated
from epic_common.video.packets import MAX_REORDER_DEPTH
from epic_common.video.stream import END_TOLERANCE, NO_PROBING, REENCODE_HINT, VideoStream

__all__ = ["END_TOLERANCE", "NO_PROBING", "VideoFile"]

# The maximum audio encoder delay, in seconds. It does not count as a start offset.
_MAX_AUDIO_DELAY = 0.05
_SEEK_TO_END_SECONDS = 1e7
_DURATION_TAG = re.compile(r"(\d+):(\d+):(\d+(?:\.\d*)?)")


class _Tail(NamedTuple):
    """Timestamps at the end of a video."""

    last_pts: int
    """The presentation timestamp of the last frame."""
    end_pts: int
    """The timestamp at which the last frame ends."""
    max_end_pts: int
    """The end timestamp if the longest packet near the end is a final still frame."""


class VideoFile(VideoStream):
    """An open video file, of which only the first and last packets have been read.

    `start_offset` is the time of the first frame on a player's clock, in seconds. Time 0 is the
    first frame, or the player's 0 with `clock="player"`. `duration` is the end time of the last
    frame. `gpu_index` is the index of the GPU that decodes.
    """

    def __init__(
        self,
        path: Path,
        thread_count: int = 1,
        enable_probing: bool = True,
        gpu_index: int | None = None,
        *,
        clock: Clock = "first-frame",
    ) -> None:
        super().__init__(path, thread_count, enable_probing, gpu_index)
        self._is_at_start = True
        try:
            self._probe_head_packets()
            tolerance = _MAX_AUDIO_DELAY + self._get_reorder_delay() * self._time_base
            self._origin = self._find_first_pts()
            start = self._container.start_time
            offset = 0 if start is None else self._origin * self._time_base - start / av.time_base
            self.start_offset = offset if offset > tolerance else 0.0
            self._offset = self.start_offset if clock == "player" else 0.0
            self._measure_duration()
        except BaseException:
            self.close()
            raise

    @property
    def timecode(self) -> str | None:
        """The start timecode that a camera or an editor stored, such as "01:00:00:00"."""
        tag_sources: list[Any] = [self._stream, *self._container.streams, self._container]
        tags = (tag for source in tag_sources for tag in source.metadata.items())
        return next((value for key, value in tags if key.lower() == "timecode"), None)

    def read_frame_times(self) -> NDArray[np.float64]:
        """Return the time of each frame in seconds, ascending: (frames,).

        This reads the whole file unless the index has the timestamps. Do not call it while reading
        frames.
        """
        timestamps = self._get_indexed_timestamps()
        if timestamps is None:
            timestamps = np.unique(
                [packet.pts for packet in self._filter_visible(self._demux_from_start())]
            )
        return (
            timestamps[timestamps >= self._origin] - self._origin
        ) * self._time_base + self._offset

    def check_complete(self) -> None:
        """Raise `EpicError` if the file is truncated."""
        if self._is_truncated:
            raise self._create_truncation_error(self._tail.end_pts)

    def _to_seconds(self, pts: int) -> float:
        return (pts - self._origin) * self._time_base + self._offset

    def _seek_keyframe(self, pts: float) -> bool:
        self._is_at_start = False
        return super()._seek_keyframe(max(pts, self._origin))

    def _demux_from_start(self) -> Iterator[Any]:
        self._is_at_start = False
        self._reopen_container()
        return self._demux_packets()

    def _get_reorder_delay(self) -> int:
        """Return the ticks by which B-frames delay the first frame. They are not a start offset."""
        pts_offset = sum(
            packet.pts - packet.dts
            for packet in self._head[:1]
            if None not in (packet.pts, packet.dts)
        )
        return int(max(self._delay * self._frame_ticks, min(pts_offset, 2 * self._frame_ticks)))

    def _find_first_pts(self) -> int:
        """Return the timestamp of the first frame that is decodable and visible."""
        min_pts = min((packet.pts for packet in self._filter_visible(self._head)), default=None)
        key_pts = self._head[0].pts if self._head and self._head[0].is_keyframe else None
        # Xvid sets the key frame flag on packets that are not key frames.
        is_keyframe_flag_reliable = not self._delay and self._codec != "mpeg4"
        if (
            is_keyframe_flag_reliable
            and min_pts is not None
            and key_pts is not None
            and key_pts <= min_pts
        ):
            return int(min_pts)
        return self._get_pts(self._get_first_frame(self._decode_frames()))

    def _get_first_frame(self, frames: Iterator[VideoFrame]) -> VideoFrame:
        if (first_frame := next(frames, None)) is None:
            raise EpicError(f"{self.path} contains no decodable frame. {REENCODE_HINT}")
        return first_frame

    def _measure_duration(self) -> None:
        """Set `duration`, and detect whether the file is truncated."""
        stream_duration = self._get_stream_duration()
        declared_duration = self._get_declared_duration()
        self._tail = tail = self._get_indexed_tail(stream_duration) or self._read_tail()
        last_time, duration, max_duration = ((pts - self._origin) * self._time_base for pts in tail)
        # An MP4's sample table bounds its stream duration. If frames are reordered, FFmpeg's packet
        # durations omit a final still frame.
        is_index_valid = self._has_sample_table() and not self._is_index_past_eof()
        if is_index_valid and stream_duration > max_duration + END_TOLERANCE:
            max_duration = stream_duration
        self._is_truncated = self._is_missing_bytes(
            declared_duration > max_duration + END_TOLERANCE, declared_duration > 0
        )
        if self._is_truncated:
            duration = max(duration, declared_duration)
        elif (
            last_time + self._time_base / 2
            < stream_duration
            <= max_duration + 1.01 * self._frame_ticks * self._time_base
        ):
            # The header is consistent with the packets, and includes the last frame's duration.
            duration = stream_duration
        self.duration = self._offset + duration

    def _get_stream_duration(self) -> float:
        """Return the header's seconds from the first frame to the video stream's end, or 0."""
        stream = self._stream
        # ASF reports the longest stream's duration for every stream, and MPEG-PS only an estimate.
        if stream.duration and self._format not in ("asf", "mpeg"):
            start = self._origin if stream.start_time is None else stream.start_time
            return (start + stream.duration - self._origin) * self._time_base
        if tag := _DURATION_TAG.fullmatch(stream.metadata.get("DURATION", "")):
            hours, minutes, seconds = map(float, tag.groups())
            return hours * 3600 + minutes * 60 + seconds - self._origin * self._time_base
        return 0

    def _get_declared_duration(self) -> float:
        """Return the duration in any header, which may be the audio stream's, or 0."""
        if self._format == "avi":  # FFmpeg scales the duration of a truncated AVI down to fit.
            return (self._stream.frames - self._origin) * self._time_base
        stream_duration = self._get_stream_duration()
        if self._format not in ("matroska", "flv", "asf"):
            return stream_duration
        # Some muxers write the end time, and others the duration: use the larger result.
        container_duration = (self._container.duration or 0) / av.time_base
        return (
            stream_duration + max(self._origin, 0) * self._time_base
            if stream_duration
            else container_duration
        )

    def _is_missing_bytes(self, ends_before_duration: bool, has_duration: bool) -> bool:
        """Return whether the file is truncated.

        `ends_before_duration` means that the packets end well before the declared duration, and
        `has_duration` that a header declares one.
        """
        # For fragmented MP4 and ASF, FFmpeg derives the duration from the remaining data.
        is_fragmented = self._format == "mov" and not self._has_sample_table()
        if (
            has_duration
            and not ends_before_duration
            and not is_fragmented
            and self._format != "asf"
        ):
            return False
        is_truncated = is_last_chunk_truncated(self.path, self._format)
        if is_truncated is None or not ends_before_duration:
            return ends_before_duration or bool(is_truncated)
        return is_truncated or has_zero_tail(self.path) or self._is_index_past_eof()

    def _has_sample_table(self) -> bool:
        """Return whether the file is an unfragmented MP4, whose sample table lists every frame."""
        return self._format == "mov" and 0 < len(self._stream.index_entries) <= self._stream.frames

    def _is_index_past_eof(self) -> bool:
        index = self._stream.index_entries
        return len(index) > 0 and index[-1].pos + index[-1].size > self.path.stat().st_size

    def _get_indexed_tail(self, stream_duration: float) -> _Tail | None:
        """Return the final timestamps from an MP4's index, or None if they are unreliable.

        The index has decoding timestamps, which equal presentation timestamps only without
        B-frames.
        """
        index = self._stream.index_entries
        if (
            self._format != "mov"
            or self._has_b_frames
            or not len(index)
            or self._is_index_past_eof()
        ):
            return None
        last_pts = index[-1].timestamp
        end_pts = last_pts + self._frame_ticks
        matches_stream_duration = (
            abs((end_pts - self._origin) * self._time_base - stream_duration) < self._time_base / 2
        )
        return (
            _Tail(last_pts, end_pts, end_pts)
            if matches_stream_duration and not index[-1].is_discard
            else None
        )

    def _read_tail(self) -> _Tail:
        """Return the final timestamps from the last packets, seeking further back as required."""
        seek_pts = self._origin + _SEEK_TO_END_SECONDS / self._time_base
        for backoff in (8, 64, 512, None):
            if backoff is None or seek_pts <= self._origin:
                packets = self._demux_from_start()
            else:
                packets = self._demux_packets() if self._seek_keyframe(seek_pts) else iter(())
            timings = [
                (packet.pts, packet.duration or 0, packet.is_keyframe)
                for packet in self._filter_visible(packets)
            ]
            timestamps = [pts for pts, _, _ in timings]
            # The last frame in display order can be stored before the packet that a seek reaches.
            if backoff is None or seek_pts <= self._origin or len(timings) > 2 * MAX_REORDER_DEPTH:
                break
            if any(is_keyframe for _, _, is_keyframe in timings):
                break
            declared_end = self._origin + self._get_declared_duration() / self._time_base
            seek_pts = (
                min(seek_pts, max(timestamps, default=declared_end)) - backoff / self._time_base
            )
        last_pts = max(timestamps, default=self._origin)
        durations = [duration or self._frame_ticks for _, duration, _ in timings] or [
            self._frame_ticks
        ]
        end_pts = [pts + duration for pts, duration in zip(timestamps, durations, strict=False)]
        max_end_pts = max(end_pts, default=last_pts + self._frame_ticks)
        if self._delay:
            return _Tail(
                last_pts,
                last_pts + self._frame_ticks,
                max(max_end_pts, last_pts + self._frame_ticks),
            )
        # MP4 packet durations are differences of decoding timestamps, so a pause is attributed to
        # the wrong frame.
        return _Tail(
            last_pts,
            last_pts + min(durations) if self._format == "mov" else max_end_pts,
            max_end_pts,
        )

    def _get_indexed_timestamps(self) -> NDArray[np.int64] | None:
        """Return all frame timestamps from the index, or None if it is incomplete or unusable."""
        if self._format not in ("mov", "avi"):
            return None
        entries = (entry for entry in self._stream.index_entries if not entry.is_discard)
        timestamps = np.array([entry.timestamp for entry in entries], np.int64)
        gaps = np.diff(timestamps)
        if not len(gaps) or gaps.min() <= 0 or (self._has_b_frames and gaps.min() != gaps.max()):
            return None
        timestamps += self._origin - timestamps[0]
        return timestamps if timestamps[-1] == self._tail.last_pts else None

    def _create_truncation_error(self, pts: int) -> EpicError:
        end = self._to_seconds(pts)
        duration_clause = (
            f"declares {self.duration:.2f} s and " if self.duration > end + 0.01 else ""
        )
        return EpicError(
            f"{self.path} is truncated: it {duration_clause}ends at {end:.2f} s. Copy or "
            "download it again, or recover the readable frames with `ffmpeg -i IN -c copy OUT`."
        )
