"""Correction of packet timestamps, and detection of frames that are never displayed."""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import av
from av.video.frame import VideoFrame

MAX_REORDER_DEPTH = 16
"""The maximum count of frames that H.264 and HEVC reorder."""

DecodeResult = tuple[int | None, list[VideoFrame]]
"""A packet's timestamp (None if no frame is expected), and the frames that decoding it returned."""


def is_ascending(timestamps: Iterable[int | None]) -> bool:
    """Return whether `timestamps`, ignoring None, are non-decreasing."""
    known_timestamps = [pts for pts in timestamps if pts is not None]
    return known_timestamps == sorted(known_timestamps)


def clear_discard_flag(packet: Any) -> Any:
    """Return `packet`, or a copy without the flag that makes a decoder drop its frame."""
    if not packet.is_discard:
        return packet
    packet_copy = av.Packet(bytes(packet))
    for name in ("stream", "time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(packet_copy, name, getattr(packet, name))
    return packet_copy


def skip_first_chunk(packets: Iterable[Any]) -> Iterator[Any]:
    """Skip the packets with wrong timestamps that follow a seek in MPEG-PS.

    A seek ends inside a frame, whose remainder gets the next frame's timestamp, and so on until a
    chunk has an explicit timestamp. Only the first packet in a chunk has a position.
    """
    remaining_packets = itertools.islice(packets, 1, None)
    return itertools.dropwhile(
        lambda packet: packet.pos is None or packet.dts is None, remaining_packets
    )


def delay_timestamps(
    packets: Iterable[Any], delay: int, frame_ticks: int, hidden_pts: set[int]
) -> Iterator[Any]:
    """Convert the decoding timestamps of `packets` to presentation timestamps, still ascending.

    A decoder outputs frame n when it receives packet n + `delay`, and its last frames `frame_ticks`
    apart. Timestamps that an edit list excludes are added to `hidden_pts`.
    """
    pending_packets: deque[Any] = deque()
    pts = 0
    is_hidden = False
    for packet in itertools.chain(packets, [None] * delay):
        if packet is None:
            pts += frame_ticks
        else:
            pts = pts + frame_ticks if packet.pts is None else packet.pts
            is_hidden = packet.is_discard
        pending_packets.append(packet)
        if is_hidden:
            hidden_pts.add(pts)
        if len(pending_packets) > delay:
            oldest_packet = clear_discard_flag(pending_packets.popleft())
            oldest_packet.pts = pts
            yield oldest_packet


def reorder_timestamps(results: Iterable[DecodeResult]) -> Iterator[VideoFrame]:
    """Yield the frames of `results`, with their timestamps reassigned in ascending order.

    A decoder outputs frames in display order, but each with the timestamp of its packet, which a
    stream copy may have left in decoding order. Correct timestamps are unchanged.
    """
    expected_pts: set[int] = set()
    timestamps: list[int] = []
    pending_frames: deque[VideoFrame] = deque()
    for pts, frames in results:
        if pts is not None:
            expected_pts.add(pts)
        for frame in frames:
            frame_pts = frame.pts or 0
            # A frame that precedes a key frame and has not been output yet is lost.
            expected_pts = (
                {other_pts for other_pts in expected_pts if other_pts > frame_pts}
                if frame.key_frame
                else expected_pts - {frame_pts}
            )
            heapq.heappush(timestamps, frame_pts)
            pending_frames.append(frame)
        while pending_frames and (
            min(expected_pts, default=timestamps[0]) >= timestamps[0]
            or len(pending_frames) > MAX_REORDER_DEPTH + 1
        ):
            pending_frames[0].pts = min_pts = heapq.heappop(timestamps)
            expected_pts = {other_pts for other_pts in expected_pts if other_pts > min_pts}
            yield pending_frames.popleft()
    while pending_frames:
        pending_frames[0].pts = heapq.heappop(timestamps)
        yield pending_frames.popleft()


def reorder_open_gop_timestamps(results: Iterable[DecodeResult]) -> Iterator[VideoFrame]:
    """Apply `reorder_timestamps` to a stream in decoding order that may start at an open GOP.

    The GOP's leading frames are undecodable there, and their timestamps follow the key frame's
    although they precede it in display order. So the key frame gets the last of these timestamps.
    """
    results, lookahead = itertools.tee(results)
    frames = reorder_timestamps(results)
    first_frames = list(itertools.islice(frames, 2))
    if first_frames:
        timestamps = (pts for pts, _ in lookahead if pts is not None)
        second_pts = (first_frames[1].pts or 0) if len(first_frames) == 2 else math.inf
        first_frames[0].pts = max(
            [
                first_frames[0].pts or 0,
                *itertools.takewhile(lambda pts: pts < second_pts, timestamps),
            ]
        )
        del timestamps
    del lookahead  # A tee buffers every item that its slower iterator has not consumed.
    yield from first_frames
    yield from frames


def pair_with_next_pts(packets: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    """Yield each packet with an upper bound on the next frame's PTS, or infinity if unknown."""
    recent_pts: deque[int] = deque(maxlen=2 * MAX_REORDER_DEPTH)
    pending_packets: deque[Any] = deque()
    for packet in itertools.chain(packets, [None]):
        if packet is not None:
            pending_packets.append(packet)
            if packet.pts is not None and not packet.is_discard:
                recent_pts.append(packet.pts)
        while len(pending_packets) > (0 if packet is None else MAX_REORDER_DEPTH):
            oldest_packet = pending_packets.popleft()
            # Ascending timestamps may be in decoding order, so they give no bound.
            has_pts_bound = oldest_packet.pts is not None and not is_ascending(recent_pts)
            later_pts = (
                (pts for pts in recent_pts if pts > oldest_packet.pts) if has_pts_bound else ()
            )
            yield oldest_packet, min(later_pts, default=float("inf"))


def has_time_in_range(times: Sequence[float], start: float, stop: float) -> bool:
    """Return whether one of the ascending `times` is in [start, stop)."""
    index = bisect.bisect_left(times, start)
    return index < len(times) and times[index] < stop
