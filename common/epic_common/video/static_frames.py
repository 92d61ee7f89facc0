"""Detection of blank and frozen spans from pixel values."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray
from pydantic import BaseModel

from epic_common.config import Task
from epic_common.spans import Span
from epic_common.video.pixels import FrameConverter, Pixels, get_planes
from epic_common.video.sources import Reader

THUMBNAIL_SIZE = 32
_VIDEO_SAMPLING_FPS = 10
# The noise floor of patch means, from the sensor and compression, in 8-bit levels.
_NOISE_CONTRAST = 3.0
_NOISE_CHANGE = 3
_MIN_BLANK_FRAMES = 2
_MIN_FROZEN_SECONDS = 1


class StaticLimits(BaseModel):
    """Contrast and freeze statistics of the training labels. Spans within them are not removed."""

    min_contrast: float = 2 * _NOISE_CONTRAST
    """The lowest contrast of any training label, in 8-bit levels."""
    still_classes: dict[Task, tuple[str, ...]] = {}
    """The classes that have a training label with frozen frames."""


class StaticSpans(NamedTuple):
    blank: list[Span]
    frozen: list[Span]


class ThumbnailReader(NamedTuple):
    """Access to a video's thumbnails, which have the mean luma of each of 32 × 32 patches."""

    read_thumbnails: Callable[[Sequence[float]], Iterable[Pixels]]
    """A function from ascending times, in seconds, to their thumbnails."""
    fps: float
    """The rate at which thumbnails are sampled."""
    duration: float

    @classmethod
    def from_video(cls, reader: Reader) -> Self:
        """Return a reader that computes the thumbnails from the frames of `reader`."""
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)

        def read_thumbnails(times: Sequence[float]) -> Iterable[Pixels]:
            return (create_thumbnail(converter, frame) for frame in reader.read_frames_at(times))

        return cls(read_thumbnails, _VIDEO_SAMPLING_FPS, reader.duration)


def create_thumbnail(converter: FrameConverter, frame: VideoFrame) -> Pixels:
    """Return the limited-range luma of `frame`, averaged over patches: (32, 32)."""
    return get_planes(converter.to_yuv(frame, THUMBNAIL_SIZE, THUMBNAIL_SIZE))[0]


def find_static_spans(reader: ThumbnailReader, min_contrast: float) -> StaticSpans:
    """Return the spans that are blank or only noise, and those frozen for at least a second.

    A blank frame's contrast is below both half of `min_contrast` and the noise floor.
    """
    contrasts, reference_frame_indices = _measure_frames(reader, (0, reader.duration))
    is_blank = contrasts < min(_NOISE_CONTRAST, min_contrast / 2)

    def to_spans(frame_ranges: Iterable[tuple[int, int]], min_frame_count: float) -> list[Span]:
        long_ranges = (
            (start, stop) for start, stop in frame_ranges if stop - start >= min_frame_count
        )
        return [
            (start / reader.fps, min(stop / reader.fps, reader.duration))
            for start, stop in long_ranges
        ]

    return StaticSpans(
        to_spans(
            (frame_range for frame_range in find_runs(is_blank) if is_blank[frame_range[0]]),
            _MIN_BLANK_FRAMES,
        ),
        to_spans(find_runs(reference_frame_indices), _MIN_FROZEN_SECONDS * reader.fps),
    )


def measure_span(reader: ThumbnailReader, span: Span) -> tuple[float, bool]:
    """Return the median contrast of the labelled `span`, and whether it has frozen frames."""
    contrasts, reference_frame_indices = _measure_frames(reader, span)
    max_run_length = max(stop - start for start, stop in find_runs(reference_frame_indices))
    # A short label with no motion may be inside a longer freeze.
    is_frozen = max_run_length >= min(
        _MIN_FROZEN_SECONDS * reader.fps, max(len(reference_frame_indices), _MIN_BLANK_FRAMES)
    )
    return float(np.median(contrasts)), is_frozen


def find_runs(values: Sequence[object] | NDArray[np.generic]) -> list[tuple[int, int]]:
    """Return the first index and the stop index of each run of equal values."""
    array = np.asarray(values)
    changes = np.flatnonzero(array[1:] != array[:-1]) + 1
    return list(itertools.pairwise([0, *changes.tolist(), len(array)])) if len(array) else []


def _measure_frames(reader: ThumbnailReader, span: Span) -> tuple[NDArray[np.float64], list[int]]:
    """Return each sampled frame's contrast, and the index of the first frame of its run."""
    frame_count = max(math.ceil((span[1] - span[0]) * reader.fps - 1e-6), 1)
    times = (span[0] + (np.arange(frame_count) + 0.5) / reader.fps).clip(max=reader.duration)
    contrasts = []
    reference_frame_indices = []
    reference_patch_means = None
    reference_frame_index = 0
    for index, thumbnail in enumerate(reader.read_thumbnails(times.tolist())):
        patch_means = thumbnail.astype(np.int16)
        # Comparing with the first frame of the run accumulates slow motion, so it is detected.
        if (
            reference_patch_means is None
            or np.abs(patch_means - reference_patch_means).max() > _NOISE_CHANGE
        ):
            reference_patch_means = patch_means
            reference_frame_index = index
        contrasts.append(patch_means.std())
        reference_frame_indices.append(reference_frame_index)
    return np.array(contrasts), reference_frame_indices
