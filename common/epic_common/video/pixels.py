"""Conversion of decoded frames to display orientation and a known colour space."""

from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.filter import Graph
from av.video.frame import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from epic_common.errors import EpicError
from epic_common.video import hdr

Pixels = NDArray[np.uint8]
BT709 = 1
# A flow store holds two images side by side, and must not exceed the reader's `MAX_FRAME_SIDE`.
_MAX_SIDE = 4096
_UNSPECIFIED = 2
_RESERVED = 3
ACCURATE_SCALING = (
    Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
"""The swscale flags without which a colour matrix conversion darkens the image by two levels."""


class FrameConverter:
    """A converter for the frames of one video.

    `width` and `height` are the size in display orientation, in square pixels. Each instance has
    separate reformatters, because PyAV's shared, threaded one hangs in a forked child.
    """

    def __init__(self, first_frame: VideoFrame, pixel_aspect: float) -> None:
        self._stored_aspect = first_frame.width / first_frame.height
        self._rgb_reformatter, self._yuv_reformatter, self._hdr_reformatter = (
            VideoReformatter() for _ in range(3)
        )
        # The display matrix maps (x, y) to (m00 x + m10 y, m01 x + m11 y).
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        m00, m01, _, m10, m11 = (
            np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        )
        self._is_transposed = abs(m01) > abs(m00)
        x_scale, y_scale = (m10, m01) if self._is_transposed else (m00, m11)
        self._flip_strides = (-1 if y_scale < 0 else 1, -1 if x_scale < 0 else 1)
        self.width, self.height = self._orient_size(
            round(first_frame.width * pixel_aspect), first_frame.height
        )

    def to_rgb(self, frame: VideoFrame, size: tuple[int, int] | None = None) -> Pixels:
        """Return `frame` as RGB in display orientation: (height, width, 3).

        `size` is the width and height to scale it to, if not `self.width` and `self.height`.
        """
        frame = self._prepare_frame(frame)
        size = self._orient_size(*size or (self.width, self.height))
        if hdr.is_hdr_or_wide_gamut(frame):
            pixels = _tone_map_frame(self._rgb_reformatter, frame, size)
        else:
            pixels = cast(
                Pixels, _reformat_frame(self._rgb_reformatter, frame, *size, "rgb24").to_ndarray()
            )
        return np.ascontiguousarray(self._orient_pixels(pixels))

    def to_yuv(self, frame: VideoFrame, width: int, height: int) -> VideoFrame:
        """Return `frame` as upright, limited-range BT.709 4:2:0 of even `width` and `height`."""
        frame = self._prepare_frame(frame)
        size = self._orient_size(width, height)
        if hdr.is_hdr_or_wide_gamut(frame):
            frame = VideoFrame.from_ndarray(
                _tone_map_frame(self._hdr_reformatter, frame, size), "rgb24"
            )
        # Matrix conversion goes through RGB, where any filter but POINT would blur the chroma.
        has_same_chroma_grid = (frame.width, frame.height) == size and frame.format.chroma_height(
            2
        ) == 1
        scaled_frame = _reformat_frame(
            self._yuv_reformatter,
            frame,
            *size,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=(Interpolation.POINT if has_same_chroma_grid else Interpolation.AREA)
            | ACCURATE_SCALING,
        )
        return create_yuv_frame([self._orient_pixels(plane) for plane in get_planes(scaled_frame)])

    def fit_size(self, short_side: int) -> tuple[int, int]:
        """Return the even width and height whose shorter side is at most `short_side`."""
        scale = min(short_side / min(self.width, self.height), 1)
        scale = min(scale, _MAX_SIDE / max(self.width, self.height))
        return 2 * max(round(self.width * scale / 2), 1), 2 * max(round(self.height * scale / 2), 1)

    def _prepare_frame(self, frame: VideoFrame) -> VideoFrame:
        """Check the aspect ratio of `frame`, reset a reserved colour space tag, and deinterlace."""
        if abs(frame.width / frame.height / self._stored_aspect - 1) > 0.05:
            raise EpicError(
                f"the aspect ratio changes mid-stream, to {frame.width}×{frame.height}. "
                "Split the video at that frame, or re-encode it at a constant size."
            )
        if frame.colorspace == _RESERVED:
            frame.colorspace = _UNSPECIFIED
        return _extract_field(frame) if frame.interlaced_frame else frame

    def _orient_size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self._is_transposed else (width, height)

    def _orient_pixels(self, pixels: Pixels) -> Pixels:
        transposed_pixels = pixels.swapaxes(0, 1) if self._is_transposed else pixels
        return transposed_pixels[:: self._flip_strides[0], :: self._flip_strides[1]]


def _reformat_frame(
    reformatter: VideoReformatter, frame: VideoFrame, *target: Any, **options: Any
) -> VideoFrame:
    options["threads"] = 1
    try:
        return reformatter.reformat(frame, *target, **options)
    except av.FFmpegError as error:
        raise EpicError(
            f"the colours cannot be converted ({error.strerror}). Re-encode the video as BT.709."
        ) from error


def _tone_map_frame(
    reformatter: VideoReformatter, frame: VideoFrame, size: tuple[int, int]
) -> Pixels:
    frame_16_bit = _reformat_frame(
        reformatter, frame, *size, "gbrp16le", interpolation=Interpolation.AREA
    )
    return hdr.to_bt709(
        cast(Any, frame_16_bit.to_ndarray()), frame.color_trc, frame.color_primaries
    )


def _extract_field(frame: VideoFrame) -> VideoFrame:
    """Return one field of the interlaced `frame`, as the two fields together cause combing."""
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("field"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def get_planes(frame: VideoFrame) -> list[Pixels]:
    """Return views of the planes of the 8-bit planar `frame`, each (height, width)."""
    return [
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def create_yuv_frame(planes: list[Pixels]) -> VideoFrame:
    """Return a new 4:2:0 frame from its Y (H, W), U and V (H/2, W/2) `planes`."""
    height, width = planes[0].shape
    frame = VideoFrame(width, height, "yuv420p")
    for target_plane, plane in zip(get_planes(frame), planes, strict=True):
        target_plane[:] = plane
    return frame
