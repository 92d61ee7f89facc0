"""A reader for EPIC's official frames, with the timestamp interface of `VideoReader`."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import av
from av.video.frame import VideoFrame

from epic_common.errors import EpicError, format_truncated_list
from epic_common.video.image_sets import list_images


def is_extension_video(video_id: str) -> bool:
    """Return whether `video_id` was added in EK-100 (like P01_101), whose frame rates differ."""
    return len(video_id.partition("_")[2]) == 3


class FrameReader:
    """A reader for one channel of a tar or directory of frames.

    Frame n, counted from 1, has the time (n − 1) / `frame_rate`.
    """

    pixel_aspect = 1.0
    start_offset = 0.0

    def __init__(self, path: Path, frame_rate: float, channel: str = "") -> None:
        self.path = path
        self.frame_rate = frame_rate
        self._images = list_images(path).get(channel, {})
        frame_count = max(self._images, default=1)
        if missing_frame_numbers := [
            frame_number
            for frame_number in range(1, frame_count + 1)
            if frame_number not in self._images
        ]:
            raise EpicError(
                f"{path} is missing {len(missing_frame_numbers):,} of its first {frame_count:,} "
                f"{channel or 'RGB'} frames: {format_truncated_list(missing_frame_numbers)}. "
                f"Unpack or download it again."
            )
        self.duration = frame_count / frame_rate
        self._decoder = av.CodecContext.create("mjpeg", "r")
        self._decoder.thread_count = 1
        self.first_frame = self._decode_frame(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def check_complete(self) -> None:
        """Raise `EpicError` if the last image is truncated, as after an interrupted extraction."""
        self._decode_frame(len(self._images))

    def get_frame_time(self, frame: VideoFrame) -> float:
        """Return the presentation time of `frame`, in seconds."""
        return (frame.pts or 0) / self.frame_rate

    def read_frames_at(self, times: Iterable[float]) -> Iterator[VideoFrame]:
        """Yield the frame that is displayed at each of `times`, in seconds."""
        for time in times:
            yield self._decode_frame(
                min(math.floor(time * self.frame_rate + 1e-4) + 1, len(self._images))
            )

    def _decode_frame(self, frame_number: int) -> VideoFrame:
        jpeg_bytes = self._images[frame_number].read()
        try:
            # The decoder silently pads a JPEG with grey if its end marker is missing.
            if b"\xff\xd9" not in jpeg_bytes[-64:]:
                raise ValueError("the JPEG is truncated")
            (frame,) = self._decoder.decode(av.Packet(jpeg_bytes))
        except (av.FFmpegError, ValueError) as error:
            raise EpicError(
                f"Frame {frame_number} of {self.path} is damaged ({error}). "
                "Unpack or download it again."
            ) from error
        frame.pts = frame_number - 1
        return frame
