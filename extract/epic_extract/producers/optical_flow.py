"""Optical flow in the store's time base and unit, computed with DIS or read from EPIC's TV-L1."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epic_common.errors import EpicError
from epic_common.stores.clips import SHORT_SIDE, count_frames
from epic_common.stores.flow import FLOW_INTERVAL_SECONDS
from epic_common.stores.h264 import FPS
from epic_common.video.frame_reader import FrameReader, is_extension_video
from epic_common.video.pixels import FrameConverter, Pixels, get_planes
from epic_common.video.sources import Reader
from epic_extract.opencv import import_opencv

Flow = NDArray[np.float32]  # (H, W, 2): rightwards, downwards
_MIN_SIDE = 32


def compute_flow(reader: Reader, frame_indices: Sequence[int]) -> Iterator[Flow]:
    """Yield the DIS flow at each of the store's `frame_indices`.

    Flow is computed on the source video and divided by the actual time between the two frames. The
    clip store is unsuitable: 50 fps resampled to 30 fps alternates intervals of 20 and 40 ms.
    """
    cv2 = import_opencv()
    estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
    width, height = converter.fit_size(SHORT_SIDE)
    if min(width, height) < _MIN_SIDE:
        raise EpicError(
            f"{reader.path} is too small for optical flow: its short side is under {_MIN_SIDE} px."
        )
    interval = max(FLOW_INTERVAL_SECONDS, 1 / reader.frame_rate)

    def iter_requests() -> Iterator[tuple[float, bool]]:
        """Return the (time, is_pair_end) of each frame to decode, in time order."""
        return heapq.merge(
            ((frame_index / FPS, False) for frame_index in frame_indices),
            (
                (min(frame_index / FPS + interval, reader.duration), True)
                for frame_index in frame_indices
            ),
        )

    start_frames: deque[tuple[float, Pixels]] = deque()
    flow = np.zeros((height, width, 2), np.float32)
    current_frame: tuple[float, Pixels] | None = None
    for (time, is_pair_end), frame in zip(
        iter_requests(), reader.read_frames_at(time for time, _ in iter_requests()), strict=True
    ):
        if current_frame is None or current_frame[0] != reader.get_frame_time(frame):
            luma = get_planes(converter.to_yuv(frame, width, height))[0]
            current_frame = reader.get_frame_time(frame), np.ascontiguousarray(luma)
        if not is_pair_end:
            start_frames.append(current_frame)
            continue
        start_time, start_luma = start_frames.popleft()
        if current_frame[0] > start_time:
            scale = (
                FLOW_INTERVAL_SECONDS
                / (current_frame[0] - start_time)
                * SHORT_SIDE
                / min(width, height)
            )
            flow = estimator.calc(start_luma, current_frame[1], None) * np.float32(scale)
        elif time < reader.duration:  # The source frame repeats. At the end, reuse the last flow.
            flow = np.zeros_like(flow)
        yield flow


def read_official_flow(path: Path, video_id: str) -> tuple[float, Iterator[Flow]]:
    """Open EPIC's flow frames of one video.

    Args:
        path: The directory or tar file that contains the u and v frames.
        video_id: The video's id, which determines the frame rate and the flow's scale.

    Returns:
        The duration in seconds, and an iterator of the flow at each frame of the store.

    Raises:
        EpicError: If the numbers of u and v frames differ.
    """
    # The frame rate, the seconds that a flow frame spans, and the displacement of pixel value 255.
    frame_rate, span_seconds, max_displacement = (
        (50, 1 / 50, 8) if is_extension_video(video_id) else (30, 3 / 60, 25)
    )
    u_reader = FrameReader(path, frame_rate, "u")
    v_reader = FrameReader(path, frame_rate, "v")
    if u_reader.duration != v_reader.duration:
        raise EpicError(f"{path} has different numbers of u and v frames. Download it again.")

    def iter_channel(reader: FrameReader) -> Iterator[Pixels]:
        frame_times = (frame / FPS for frame in range(count_frames(reader.duration)))
        for frame in reader.read_frames_at(frame_times):
            yield get_planes(frame)[0][: frame.height // 2 * 2, : frame.width // 2 * 2]

    def iter_flows() -> Iterator[Flow]:
        for uv_planes in zip(iter_channel(u_reader), iter_channel(v_reader), strict=True):
            scale = (
                max_displacement
                * FLOW_INTERVAL_SECONDS
                / span_seconds
                * SHORT_SIDE
                / min(uv_planes[0].shape)
            )
            yield (np.stack(uv_planes, axis=2, dtype=np.float32) / 127.5 - 1) * np.float32(scale)

    return u_reader.duration, iter_flows()
