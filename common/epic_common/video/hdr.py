"""Tone and gamut mapping from HDR and wide gamuts, as phones record them, to BT.709.

FFmpeg's mapping either clips every highlight or, given optional metadata, halves the brightness.
The formulas are those of ITU-R BT.2100 and BT.2408.
"""

import functools

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

_PQ = ColorTrc.SMPTE2084
_HLG = ColorTrc.ARIB_STD_B67
_P3_TO_709 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983))
_BT2020_TO_709 = (
    (1.6605, -0.5876, -0.0728),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1187),
)
_GAMUT_MATRICES: dict[int, tuple[tuple[float, ...], ...]] = {
    ColorPrimaries.BT2020: _BT2020_TO_709,
    ColorPrimaries.SMPTE431: _P3_TO_709,
    ColorPrimaries.SMPTE432: _P3_TO_709,
}
_LUMINANCE_2020 = np.array([0.2627, 0.678, 0.0593], np.float32)
_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_HLG_GAMMA = 1.2
_GAMMA = 2.4
_KNEE = 0.5
"""The fraction of reference white above which linear light is compressed."""
_MAX_LUT_INDEX = 4095
_GAMMA_LUT = np.rint(255 * np.linspace(0, 1, _MAX_LUT_INDEX + 1) ** (2 / _GAMMA)).astype(np.uint8)
"""8-bit levels indexed by the square root of linear light, for finer quantisation of shadows."""
_PIXEL_BATCH_SIZE = 2**14


def is_hdr_or_wide_gamut(frame: VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG) or frame.color_primaries in _GAMUT_MATRICES


def to_bt709(signal: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """Convert 16-bit RGB with the tags `transfer` and `primaries` to 8-bit BT.709: (H, W, 3)."""
    table = _build_linear_lut(transfer)
    pixels = signal.reshape(-1, 3)
    matrix = np.array(_GAMUT_MATRICES.get(primaries, np.eye(3)), np.float32)
    output_pixels = np.empty(pixels.shape, np.uint8)
    for start in range(0, len(pixels), _PIXEL_BATCH_SIZE):
        batch = slice(start, start + _PIXEL_BATCH_SIZE)
        linear_light = table.take(pixels[batch].T)  # (3, pixels)
        if transfer == _HLG:
            linear_light *= (_LUMINANCE_2020 @ linear_light) ** (_HLG_GAMMA - 1) * (
                _HLG_PEAK_NITS / _WHITE_NITS
            )
        linear_light = matrix @ linear_light
        if transfer in (_PQ, _HLG):  # One factor for all channels preserves the hue.
            excess = np.maximum(linear_light.max(axis=0) - _KNEE, 0)
            linear_light *= (_KNEE + excess / (1 + excess / (1 - _KNEE))) / (_KNEE + excess)
        indices = np.sqrt(linear_light.clip(0, 1)) * _MAX_LUT_INDEX + 0.5
        output_pixels[batch] = _GAMMA_LUT.take(indices.astype(np.uint16)).T
    return output_pixels.reshape(signal.shape)


@functools.cache
def _build_linear_lut(transfer: int) -> NDArray[np.float32]:
    """Return each 16-bit level's linear light, relative to white or, for HLG, the scene's peak."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _HLG:
        log_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear_light = np.where(signal <= 0.5, signal**2 / 3, log_segment)
    elif transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        linear_light = ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    else:
        linear_light = signal**_GAMMA
    return linear_light.astype(np.float32)
