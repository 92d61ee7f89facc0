"""H.264 encoding for the stores, with each GOP at the fidelity of EPIC's JPEG frames.

No single CRF achieves that: smooth content needs a lower CRF than highly textured content.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.codec.context import Flags
from av.video.frame import VideoFrame
from av.video.reformatter import ColorRange, VideoReformatter

from epic_common.video.pixels import BT709

FPS = 30
GOP_SIZE = 16
"""The key frame interval, in frames."""

X264_DETERMINISTIC = "cpu-independent=1"
"""The x264 parameter without which output differs between CPUs and, with AVX-512, between runs."""

_X264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode,psnr",
    "g": str(GOP_SIZE),
    "bf": "0",
    "x264-params": f"{X264_DETERMINISTIC}:stitchable=1:subme=4:chroma-qp-offset=-2",
}
_INITIAL_CRF = 20.0
_CRF_RANGE = (12.0, 22.0)
_DECIBELS_PER_CRF = 0.65
_MARGIN_DECIBELS = 0.25
"""The margin for the rounding error of colour matrix conversion, which x264 does not measure."""
_TOLERANCE_DECIBELS = 0.5
# Weights of the Y, U and V errors in the RGB error, after chroma upsampling.
_PLANE_WEIGHTS = (1, 2.6, 2)
_FULL_RANGE_ERROR_SCALE = (255 / 219) ** 2


class GopEncoder:
    """An encoder that derives each GOP's CRF from the error of the previous GOP."""

    def __init__(self) -> None:
        self._crf = _INITIAL_CRF
        self._reformatter = VideoReformatter()

    def encode(self, frames: Sequence[VideoFrame]) -> list[Any]:
        """Encode up to `GOP_SIZE` `frames` as a closed GOP, and return its packets."""
        target_error = self._measure_jpeg_error(frames[len(frames) // 2])
        for _ in range(2):
            crf = self._crf
            codec = av.CodecContext.create("libx264", "w")
            configure_h264_codec(codec, frames[0].width, frames[0].height, crf)
            packets = [packet for frame in (*frames, None) for packet in codec.encode(frame)]
            error = _compute_mse(packets, frames[0], _FULL_RANGE_ERROR_SCALE)
            excess_decibels = 10 * math.log10(error / target_error) + _MARGIN_DECIBELS
            self._crf = float(np.clip(crf - excess_decibels / _DECIBELS_PER_CRF, *_CRF_RANGE))
            if (crf - self._crf) * _DECIBELS_PER_CRF < _TOLERANCE_DECIBELS:
                break
        return packets

    def _measure_jpeg_error(self, frame: VideoFrame) -> float:
        full_range_frame = self._reformatter.reformat(frame, format="yuvj420p", threads=1)
        codec = create_jpeg_codec(frame.width, frame.height)
        return _compute_mse(codec.encode(full_range_frame), frame)


def configure_h264_codec(codec: Any, width: int, height: int, crf: float = _INITIAL_CRF) -> None:
    """Configure the libx264 context `codec` for limited-range BT.709 at the rate factor `crf`."""
    _configure_codec(codec, width, height, "yuv420p", {**_X264_OPTIONS, "crf": f"{crf:.2f}"})
    codec.framerate = FPS
    codec.colorspace = BT709
    codec.color_range = ColorRange.MPEG
    codec.flags |= Flags.global_header


def create_jpeg_codec(width: int, height: int) -> Any:
    """Return a JPEG encoder with the settings of EPIC's frames: FFmpeg at -q:v 4."""
    codec = av.CodecContext.create("mjpeg", "w")
    _configure_codec(codec, width, height, "yuvj420p", {"qmin": "4", "qmax": "4"})
    return codec


def _configure_codec(
    codec: Any, width: int, height: int, pixel_format: str, options: dict[str, str]
) -> None:
    codec.width = width
    codec.height = height
    codec.pix_fmt = pixel_format
    codec.time_base = Fraction(1, FPS)
    codec.options = options
    codec.flags |= Flags.psnr
    # x264's output depends on the thread count, and must be the same on every host.
    codec.thread_count = 1


def _compute_mse(packets: Sequence[Any], frame: VideoFrame, scale: float = 1) -> float:
    """Return the mean squared error in RGB levels, including rounding, from encoder statistics."""
    squared_errors = [
        np.frombuffer(packet.get_sidedata("quality_stats"), "<u8", 3, offset=8)
        for packet in packets
    ]
    weighted_error = float(np.mean(squared_errors, axis=0) @ _PLANE_WEIGHTS)
    return scale * weighted_error / (frame.width * frame.height) + 1 / 12
