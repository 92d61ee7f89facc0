"""A file's video stream: its packets and frames, with corrected timestamps."""

import itertools
import logging
import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import av
from av.codec.hwaccel import HWAccel
from av.video.frame import VideoFrame

from epic_common.errors import EpicError
from epic_common.files import check_is_file
from epic_common.video.packets import (
    MAX_REORDER_DEPTH,
    DecodeResult,
    clear_discard_flag,
    delay_timestamps,
    is_ascending,
    reorder_open_gop_timestamps,
    reorder_timestamps,
    skip_first_chunk,
)

log = logging.getLogger("epic.video")

MAX_FRAME_SIDE = 8192
# In seconds. Container durations are imprecise, and annotations are rounded to 10 ms.
END_TOLERANCE = 0.5
REENCODE_HINT = "Copy or download it again, or re-encode it with ffmpeg."
NO_PROBING = {"skip_frame": "all"}
"""Options that stop FFmpeg from decoding frames on opening to detect codec parameters."""


class VideoStream:
    """The base class of `VideoFile`. Its timestamps are in ticks of the stream's time base."""

    _max_damaged_frames = 10

    def __init__(
        self, path: Path, thread_count: int, enable_probing: bool, gpu_index: int | None
    ) -> None:
        self.path = path
        self._thread_count = thread_count
        self._is_probing_enabled = enable_probing
        self._gpu_index = gpu_index
        self._damaged_pts = set[int]()
        self._hidden_pts = set[int]()
        self._delay = 0
        self._frame_ticks = 1
        self._is_order_unknown = self._is_first_keyframe_hidden = False
        self._open_container()
        # Other formats require probing to determine their start time.
        if not enable_probing and self._format != "mov":
            self._is_probing_enabled = True
            self._reopen_container()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the container."""
        self._container.close()

    def _open_container(self) -> None:
        check_is_file(self.path)
        if self.path.stat().st_size == 0:
            raise EpicError(f"{self.path} is empty. Copy or download it again.")
        try:
            # An absolute path keeps FFmpeg from interpreting the file name as a URL.
            self._container = av.open(
                str(self.path.absolute()),
                options={} if self._is_probing_enabled else dict(NO_PROBING),
                hwaccel=None if self._gpu_index is None else HWAccel("cuda", str(self._gpu_index)),
            )
        except (av.FFmpegError, RuntimeError) as error:
            if self._gpu_index is not None:
                raise EpicError(
                    f"{self.path} cannot be opened with NVDEC ({error}). Unset hardware.nvdec."
                ) from error
            raise EpicError(
                f"{self.path} cannot be opened ({_get_error_message(error)}): it is truncated, "
                f"or is not a video. {REENCODE_HINT}"
            ) from error
        cover_art_flag = av.stream.Disposition.attached_pic
        streams = [
            stream
            for stream in self._container.streams.video
            if not stream.disposition & cover_art_flag
        ]
        if not streams:
            self.close()
            raise EpicError(f"{self.path} has no video stream. Replace it with a video file.")
        default_flag = av.stream.Disposition.default
        self._stream = stream = max(
            streams,
            key=lambda stream: (bool(stream.disposition & default_flag), _get_frame_area(stream)),
        )
        codec = stream.cctx
        if codec is None or max(codec.width, codec.height) > MAX_FRAME_SIDE:
            self.close()
            raise EpicError(
                f"{self.path} has an unknown codec, or its frames exceed the limit of "
                f"{MAX_FRAME_SIDE} pixels per side. Re-encode it."
            )
        codec.thread_type = "AUTO"
        codec.thread_count = self._thread_count
        self._time_base = float(stream.time_base or 0)
        self._format = self._container.format.name.partition(",")[0]
        self._has_b_frames = bool(codec.has_b_frames)
        self._head: list[Any] = []
        self._has_seeked = False
        self._latest_dts = 0
        self._next_dts: int | None = None
        self._codec = codec.name
        # These formats store no presentation timestamps, and FFmpeg's estimates are unreliable.
        self._has_only_dts = self._format in ("avi", "asf") or (
            self._format == "mpeg" and self._codec in ("h264", "hevc")
        )

    def _reopen_container(self) -> None:
        self.close()
        self._open_container()

    def _probe_head_packets(self) -> None:
        """Determine from the first packets whether the timestamps are in decoding order."""
        remaining_packet_count = MAX_REORDER_DEPTH + 2 if self._has_b_frames else 3
        for packet in self._read_raw_packets():
            self._head.append(packet)
            if not (remaining_packet_count := remaining_packet_count - (not packet.is_discard)):
                break
        timestamps = [packet.pts for packet in self._head]
        sorted_pts = sorted(set(timestamps) - {None})
        gaps = [
            later_pts - earlier_pts for earlier_pts, later_pts in itertools.pairwise(sorted_pts)
        ]
        self._frame_ticks = statistics.median_low(
            gaps or [packet.duration or 1 for packet in self._head] or [1]
        )
        self._is_order_unknown = self._has_b_frames and is_ascending(timestamps)
        if self._is_order_unknown and (self._is_decoded_out_of_order() or self._has_only_dts):
            self._delay = self._stream.cctx.reorder_depth
        elif self._head:
            self._is_first_keyframe_hidden = self._head[0].is_keyframe and self._head[0].is_discard
        is_pts_equal_to_dts = self._is_order_unknown and all(
            packet.pts == packet.dts for packet in self._head
        )
        may_have_wrong_pts = (
            self._delay or is_pts_equal_to_dts or (self._codec == "mpeg4" and self._has_b_frames)
        )
        is_reliable_avi = self._format == "avi" and self._codec != "h264"
        self.has_unreliable_timestamps = (
            bool(may_have_wrong_pts and not is_reliable_avi) or self._format == "mpeg"
        )
        """Whether the timestamps that FFmpeg reports require correction."""

    def _is_decoded_out_of_order(self) -> bool:
        """Return whether the first frames are output in another order than their timestamps."""
        # After a false negative, frames are still reordered. The result matters most if an edit
        # list hides packets, so otherwise five packets suffice.
        packets = self._head if any(packet.is_discard for packet in self._head) else self._head[:5]
        timestamps: list[int | None] = []
        for packet in [*map(clear_discard_flag, packets[: MAX_REORDER_DEPTH + 2]), None]:
            with suppress(av.FFmpegError):  # Decoding reports these errors later.
                timestamps += [self._get_pts(frame) for frame in self._stream.decode(packet)]
        self._stream.cctx.flush_buffers()
        return not is_ascending(timestamps)

    def _read_raw_packets(self) -> Iterator[Any]:
        # An empty packet repeats a frame, or marks the end.
        packets = (packet for packet in self._container.demux(self._stream) if packet.size)
        should_skip_first_chunk = self._format == "mpeg" and self._has_seeked
        try:
            yield from self._fill_timestamps(
                skip_first_chunk(packets) if should_skip_first_chunk else packets
            )
        except av.FFmpegError as error:
            raise self._create_damage_error(_get_error_message(error)) from error

    def _fill_timestamps(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Yield `packets`, with the DTS as PTS in formats that store no PTS."""
        can_concatenate = self._format in ("mpeg", "mpegts")
        for packet in packets:
            if packet.dts is not None:
                if can_concatenate and self._next_dts is not None:
                    self._check_continuity(self._latest_dts, packet.dts)
                self._latest_dts = self._next_dts = packet.dts
            if self._has_only_dts:  # In MPEG-PS, only a chunk's first packet has a timestamp.
                packet.pts = self._next_dts
            if self._next_dts is not None:
                self._next_dts += packet.duration or self._get_nominal_frame_ticks()
            yield packet

    def _get_nominal_frame_ticks(self) -> int:
        return round(1 / float(self._stream.guessed_rate or 30) / self._time_base)

    def _demux_packets(self) -> Iterator[Any]:
        """Return the remaining packets. Their sorted timestamps are the presentation times."""
        head = self._head
        self._head = []
        packets = itertools.chain(head, self._read_raw_packets())
        return (
            delay_timestamps(packets, self._delay, self._frame_ticks, self._hidden_pts)
            if self._delay
            else packets
        )

    def _filter_visible(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Return the `packets` that have a timestamp which no edit list excludes."""
        return (
            packet
            for packet in packets
            if packet.pts is not None
            and not packet.is_discard
            and packet.pts not in self._hidden_pts
        )

    def _select_packets(self) -> Iterator[Any]:
        """Return the packets to decode."""
        # A seek can miss its key frame. Only H.264 and HEVC skip to the next one without errors.
        if self._has_seeked and self._codec not in ("h264", "hevc"):
            return itertools.dropwhile(lambda packet: not packet.is_keyframe, self._demux_packets())
        return self._demux_packets()

    def _decode_frames(self) -> Iterator[VideoFrame]:
        """Yield the remaining frames, each with its presentation timestamp."""
        reorder = reorder_open_gop_timestamps if self._is_order_unknown else reorder_timestamps
        frames = reorder(self._decode_packets())
        # The MPEG-4 decoder synthesises a reference frame if the key frame is missing.
        if self._codec == "mpeg4" and not self._is_first_keyframe_hidden:
            frames = itertools.dropwhile(lambda frame: not frame.key_frame, frames)
        previous_pts = None
        for frame in frames:
            if previous_pts is not None:
                self._check_continuity(previous_pts, frame.pts or 0)
            previous_pts = frame.pts
            if previous_pts not in self._hidden_pts:
                yield frame

    def _decode_packets(self) -> Iterator[DecodeResult]:
        """Yield a `DecodeResult` for each packet, and record decoding errors."""
        codec = self._stream.cctx
        for packet in itertools.chain(self._select_packets(), [None]):
            packet_pts = None if packet is None else packet.pts
            is_skipped = packet is None or packet.is_discard or codec.skip_frame == "NONREF"
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError as error:
                self._record_damage(packet_pts, _get_error_message(error))
                continue
            for frame in frames:
                pts = self._get_pts(frame)
                frame.time_base = self._stream.time_base  # Flushed frames have no time base.
                if frame.is_corrupt:
                    self._record_damage(pts, "a frame is incomplete")
            yield None if is_skipped else packet_pts, frames

    def _get_pts(self, frame: Any) -> int:
        if frame.pts is None:
            raise EpicError(f"{self.path} has no timestamps. Remux it into an MP4 container.")
        return int(frame.pts)

    def _seek_keyframe(self, pts: float) -> bool:
        """Seek to the key frame at, before or near `pts`. Return whether the seek succeeded."""
        self._head = []
        self._has_seeked = True
        self._next_dts = None
        try:
            self._container.seek(int(pts), stream=self._stream)
        except av.FFmpegError:
            return False
        return True

    def _record_damage(self, pts: int | None, error_message: str) -> None:
        """Record a damaged frame: warn for the first, and raise `EpicError` above the limit."""
        is_first_damaged_frame = not self._damaged_pts
        self._damaged_pts.add(pts or 0)
        if len(self._damaged_pts) > self._max_damaged_frames:
            raise self._create_damage_error(error_message)
        if is_first_damaged_frame:
            time = ((pts or 0) - (self._stream.start_time or 0)) * self._time_base
            log.warning("%s has a damaged frame near %.1f s (%s).", self.path, time, error_message)

    def _create_damage_error(self, error_message: str) -> EpicError:
        return EpicError(f"{self.path} is damaged or truncated ({error_message}). {REENCODE_HINT}")

    def _check_continuity(self, previous_timestamp: int, current_timestamp: int) -> None:
        """Raise `EpicError` if the timestamp decreases by more than `END_TOLERANCE` seconds."""
        if (previous_timestamp - current_timestamp) * self._time_base > END_TOLERANCE:
            raise EpicError(
                f"{self.path} has decreasing timestamps, as in concatenated files. "
                "Re-encode it with ffmpeg."
            )


def _get_frame_area(stream: Any) -> int:
    return int(codec.width * codec.height) if (codec := stream.cctx) else 0


def _get_error_message(error: Exception) -> str:
    return str(getattr(error, "strerror", error))
