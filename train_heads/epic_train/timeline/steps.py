"""Reading a video's dense features step by step, with their temporal context."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn import functional

from epic_common.segments import create_video_segment
from epic_common.spans import Span
from epic_common.stores.span_files import open_span_reader
from epic_common.video.static_frames import find_runs
from epic_train.data.feature_reader import FeatureReader

_FINE_SIGMA_SECONDS = 0.25
"""The Gaussian smoothing that precedes the trend."""
_TREND_OFFSET_SECONDS = 0.5
"""The offset to each side of the central difference that gives the trend."""
_COARSE_SIGMA_SECONDS = 0.75
"""The Gaussian smoothing that gives the local mean."""
_TRUNCATE_SIGMAS = 4
_STEP_BATCH_SIZE = 1024


class StepReader:
    """A reader of one video's steps. Step n lasts from n / `rate` to (n + 1) / `rate` seconds."""

    def __init__(self, reader: FeatureReader, video_id: str) -> None:
        run = reader.requirements.run
        video = reader.videos[video_id]
        branch = run.timeline_branch
        assert branch is not None
        self.duration = video.duration
        self._path = video.embeddings[branch].path
        sampler = reader.requirements.embeddings[branch].sampler
        self._chunks = sampler.sample_spans(
            create_video_segment(video_id, video.duration), video.duration
        )
        self._chunk_size = run.features[branch].frames // 2  # In steps.
        self.rate = self._chunk_size / self._chunks[0][1]
        step_count = min(
            math.ceil(video.duration * self.rate), self._chunk_size * len(self._chunks)
        )
        self.centre_times = (np.arange(step_count) + 0.5) / self.rate

    def get_step_range(self, start: float, stop: float) -> slice:
        """Return the steps whose centres lie between `start` and `stop` seconds."""
        return slice(*np.searchsorted(self.centre_times, (start, stop)).tolist())

    def get_label_steps(self, start: float, stop: float) -> slice:
        """Return `get_step_range(start, stop)`, or the span's centre step if that is empty."""
        steps = self.get_step_range(start, stop)
        centre = min(int((start + stop) / 2 * self.rate), len(self.centre_times) - 1)
        return steps if steps.stop > steps.start else slice(centre, centre + 1)

    def create_mask(self, spans: Iterable[Span]) -> NDArray[np.bool_]:
        """Return a mask (steps,) of the steps whose centres lie in `spans`."""
        mask = np.zeros(len(self.centre_times), bool)
        for span in spans:
            mask[self.get_step_range(*span)] = True
        return mask

    def to_span(self, start_step: int, stop_step: int) -> Span:
        """Convert the range [`start_step`, `stop_step`) to seconds, clipped to `self.duration`."""
        return start_step / self.rate, min(stop_step / self.rate, self.duration)

    def list_spans(self, mask: NDArray[np.bool_]) -> list[Span]:
        """Return the span of each run of true values in `mask` (steps,)."""
        return [self.to_span(start, stop) for start, stop in find_runs(mask) if mask[start]]

    def iter_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield step ranges with their features, in blocks so that memory use is bounded.

        A block is (steps, 3, width): the feature, its trend, and its deviation from the local mean.
        """
        step_count = len(self.centre_times)
        chunk_size = self._chunk_size
        margin = math.ceil(_TRUNCATE_SIGMAS * _COARSE_SIGMA_SECONDS * self.rate) + 1
        with open_span_reader(self._path) as read_rows:
            for start in range(0, step_count, _STEP_BATCH_SIZE):
                stop = min(start + _STEP_BATCH_SIZE, step_count)
                start_chunk = max(start - margin, 0) // chunk_size
                stop_chunk = -(-(stop + margin) // chunk_size)
                rows = np.concatenate(read_rows(self._chunks[start_chunk:stop_chunk]))[
                    : step_count - start_chunk * chunk_size
                ]
                output_slice = slice(
                    start - start_chunk * chunk_size, stop - start_chunk * chunk_size
                )
                yield (
                    slice(start, stop),
                    torch.from_numpy(_add_context(rows, self.rate)[output_slice]),
                )


def _add_context(rows: NDArray[Any], steps_per_second: float) -> NDArray[np.float32]:
    """Return the block (steps, 3, width) for `rows` (steps, width) at `steps_per_second`."""
    rows = rows.astype(np.float32)
    smoothed_rows, local_means = (
        gaussian_filter1d(
            rows,
            sigma_seconds * steps_per_second,
            axis=0,
            mode="nearest",
            truncate=_TRUNCATE_SIGMAS,
        )
        for sigma_seconds in (_FINE_SIGMA_SECONDS, _COARSE_SIGMA_SECONDS)
    )
    indices = np.arange(len(rows))
    offset = max(round(_TREND_OFFSET_SECONDS * steps_per_second), 1)
    next_rows, previous_rows = (
        smoothed_rows.take(indices + shift, axis=0, mode="clip") for shift in (offset, -offset)
    )
    return np.stack([rows, next_rows - previous_rows, rows - local_means], axis=1)


def normalize_steps(block: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Flatten `block` to unit-length rows (steps, 3 × width), weighting its 3 features equally."""
    scaled_block = block / std
    scaled_block[:, 0] -= mean / std
    return functional.normalize(scaled_block, dim=2, out=scaled_block).flatten(1).div_(math.sqrt(3))
