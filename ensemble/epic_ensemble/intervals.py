"""Bootstrap confidence intervals for accuracies and accuracy differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.segments import Segment

_RESAMPLE_COUNT = 2000
_MIN_GROUP_COUNT = 10


@dataclass(frozen=True)
class Intervals:
    """The 95% confidence intervals of a set of outcomes."""

    resampling_unit: str
    """The unit that was resampled: "participants", "videos" or "segments".

    Errors within a participant or video are correlated, so segments are only the fallback for too
    few groups.
    """
    bounds: dict[str, tuple[float, float]]
    """The lower and upper bound in percent, by outcome name."""


def bootstrap_intervals(
    outcomes: dict[str, NDArray[Any]], segments: Sequence[Segment], by_participant: bool = False
) -> Intervals:
    """Return the 95% confidence interval of the mean of each outcome, in percent.

    Args:
        outcomes: Boolean hits or integer gains, by name. Each is (segments,), or
            (seeds, segments), which is averaged over the seeds.
        segments: The segments that `outcomes` refer to.
        by_participant: Whether to resample participants rather than videos, if there are enough.
    """
    groups = (
        {"participants": [segment.participant for segment in segments]} if by_participant else {}
    )
    groups["videos"] = [segment.video_id for segment in segments]
    unit = next(
        (key for key, names in groups.items() if len(set(names)) >= _MIN_GROUP_COUNT), "segments"
    )
    _, indices = np.unique(groups.get(unit, range(len(segments))), return_inverse=True)
    means = (np.atleast_2d(outcome).mean(axis=0) for outcome in outcomes.values())
    sums = np.stack([np.bincount(indices), *(np.bincount(indices, mean) for mean in means)], axis=1)
    # Units with equal sums form one multinomial category, so the cost is independent of split size.
    unique_sums, counts = np.unique(sums, axis=0, return_counts=True)
    resampled_sums = (
        np.random.default_rng(0).multinomial(len(sums), counts / len(sums), _RESAMPLE_COUNT)
        @ unique_sums
    )
    percentiles = np.percentile(
        100 * resampled_sums[:, 1:] / resampled_sums[:, :1], [2.5, 97.5], axis=0
    ).T.tolist()
    bounds = {}
    for (name, outcome), (low, high) in zip(outcomes.items(), percentiles, strict=True):
        # At 100% accuracy, the bootstrap interval has zero width for any sample size.
        min_interval = _compute_wilson_interval(outcome) if outcome.dtype == bool else (low, high)
        bounds[name] = min(low, min_interval[0]), max(high, min_interval[1])
    return Intervals(unit, bounds)


def _compute_wilson_interval(hits: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the mean of `hits`, in percent."""
    rate = float(hits.mean())
    weight = 1.96**2 / hits.shape[-1]
    margin = (weight * rate * (1 - rate) + weight**2 / 4) ** 0.5
    low, high = (100 * (rate + weight / 2 + offset) / (1 + weight) for offset in (-margin, margin))
    return max(low, 0), min(high, 100)
