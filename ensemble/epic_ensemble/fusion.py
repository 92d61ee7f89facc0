"""Late fusion of the models of one task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.config import Task

MIN_PROBABILITY = 1e-300

Scores = dict[Task, list[NDArray[np.float64]]]
"""Each member's log-probabilities (segments, classes), by task."""


def compute_log_sum_exp(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the log-sum-exp of each row of `scores`: (N, C) to (N, 1)."""
    maxima = scores.max(axis=1, keepdims=True)
    shifted_scores = scores - maxima
    log_sums: NDArray[np.float64] = maxima + np.log(
        np.exp(shifted_scores, out=shifted_scores).sum(1, keepdims=True)
    )
    return log_sums


def to_log_probabilities(scores: NDArray[Any]) -> NDArray[np.float64]:
    """Convert `scores` (N, C) to finite log-probabilities.

    `scores` may be logits, probabilities, or probabilities summed over views.
    """
    values = scores.astype(np.float64)
    if values.min(initial=0) >= 0 and has_probability_sums(values.sum(axis=1)):
        values = np.log(np.maximum(values, MIN_PROBABILITY))
    return _normalize_logits(values)


def has_probability_sums(sums: NDArray[np.float64]) -> bool:
    """Return whether non-negative rows with these `sums` are probabilities, or sums over views."""
    view_counts = np.rint(sums)
    # Half-precision or rounded probabilities sum to an integer only approximately.
    return bool(
        np.all((view_counts >= 1) & (np.abs(sums - view_counts) <= 0.02 * np.sqrt(view_counts)))
    )


def apply_temperature(scores: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """Return the log-softmax of `scores` (N, C) divided by `temperature`."""
    return _normalize_logits(scores / temperature)


def _normalize_logits(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply log-softmax to `logits` in place, with a lower bound of log(MIN_PROBABILITY)."""
    logits -= compute_log_sum_exp(logits)
    return np.maximum(logits, np.log(MIN_PROBABILITY), out=logits)


def average_probabilities(
    scores: Sequence[NDArray[np.float64]], weights: Sequence[float]
) -> NDArray[np.float64]:
    """Return the log of the weighted mean probability, from log-probability `scores` (N, C)."""
    if len(scores) == 1:
        return scores[0]
    mean_probabilities = np.zeros_like(scores[0])
    for member_scores, weight in zip(scores, weights, strict=True):
        mean_probabilities += weight / sum(weights) * np.exp(member_scores)
    return np.log(mean_probabilities)
