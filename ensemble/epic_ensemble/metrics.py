"""Accuracy and the official challenge metrics in percent, and the calibration error from 0 to 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.accuracy import (
    ClassCounts,
    compute_top_k_accuracy,
    get_target_labels,
    get_target_tasks,
    get_top_classes,
)
from epic_common.config import TASKS
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_ensemble.combiner import Predictions
from epic_manifests.subsets import Subsets

RANK_COUNT = 5
_CALIBRATION_BIN_COUNT = 15

Metrics = dict[str, dict[str, float]]
"""Metric values by target ("verb", "noun" or "action") and metric name."""


def get_ranked_classes(
    predictions: Predictions, segments: Sequence[Segment]
) -> dict[str, NDArray[np.intp]]:
    """Return the top classes of each labelled target.

    The shape is (segments, ranks, 1) for verbs and nouns, and (segments, ranks, 2) for actions.
    """
    rankings: dict[str, NDArray[np.intp]] = {}
    for task, scores in predictions.fused.items():
        if segments[0].get_label(task) is not None:
            top_classes = get_top_classes(scores, RANK_COUNT)
            rankings[task] = _mask_unscored_classes(
                top_classes[..., None], np.take_along_axis(scores, top_classes, axis=1)
            )
    if (actions := predictions.actions) and len(rankings) == len(TASKS):
        rankings["action"] = _mask_unscored_classes(np.stack(actions[:2], axis=2), actions.scores)
    return rankings


def _mask_unscored_classes(
    ranking: NDArray[np.intp], scores: NDArray[np.float64]
) -> NDArray[np.intp]:
    """Replace classes whose `scores` are -inf with UNKNOWN_LABEL, so that they are never hits."""
    return np.where(np.isneginf(scores)[..., None], UNKNOWN_LABEL, ranking)


def compute_hits(
    target: str, ranking: NDArray[np.intp], segments: Sequence[Segment]
) -> NDArray[np.bool_]:
    """Return where `ranking` equals the `target` labels of `segments`: (segments, ranks)."""
    return np.asarray((ranking == get_target_labels(target, segments)[:, None]).all(axis=2))


def compute_outcomes(
    final_predictions: Predictions,
    unweighted_predictions: Predictions | None,
    segments: Sequence[Segment],
) -> dict[str, NDArray[Any]]:
    """Return each target's top-1 hits in `final_predictions`, and the prior's action gain.

    Each array is (segments,). The gain is -1, 0 or 1 relative to `unweighted_predictions`, and is
    omitted if that is None.
    """
    outcomes: dict[str, NDArray[Any]] = {
        f"{target}_top1": compute_hits(target, ranking, segments)[:, 0]
        for target, ranking in get_ranked_classes(final_predictions, segments).items()
    }
    if unweighted_predictions and "action_top1" in outcomes:
        baseline_hits = compute_outcomes(unweighted_predictions, None, segments)["action_top1"]
        outcomes["action_top1_gain"] = outcomes["action_top1"].astype(int) - baseline_hits
    return outcomes


def compute_metrics(
    rankings: dict[str, NDArray[np.intp]],
    segments: Sequence[Segment],
    subsets: Subsets,
    is_anticipation: bool = False,
) -> Metrics:
    """Return the accuracy metrics of each target, overall and on the challenge's subsets.

    Args:
        rankings: The ranked classes by target, from `get_ranked_classes`.
        segments: The labelled segments, one for each row of `rankings`.
        subsets: The unseen participants, tail classes and many-shot classes.
        is_anticipation: Whether to add the anticipation challenge's class-mean top-5 recall.
    """
    is_unseen = np.array(
        [segment.participant in subsets.unseen_participants for segment in segments]
    )
    metrics = {}
    for target, ranking in rankings.items():
        tasks = get_target_tasks(target)
        labels = get_target_labels(target, segments)
        hits = (ranking == labels[:, None]).all(axis=2)
        counts = ClassCounts.from_predictions(ranking[:, 0], labels)
        metrics[target] = values = compute_top_k_accuracy(hits) | counts.compute_means()
        # An action is a tail class if its verb or its noun is a tail class.
        is_tail = [
            np.isin(labels[:, column], subsets.tail.get(task, []))
            for column, task in enumerate(tasks)
        ]
        masks = {"unseen_": is_unseen, "tail_": np.any(is_tail, axis=0)}
        masks = {prefix: mask for prefix, mask in masks.items() if mask.any()}
        values |= {
            f"{prefix}top1": compute_top_k_accuracy(hits[mask])["top1"]
            for prefix, mask in masks.items()
        }
        for prefix, rows in {"": slice(None), **masks}.items() if is_anticipation else ():
            # The label counts as predicted if it is in the top five.
            is_top5 = hits[rows, :5].any(axis=1, keepdims=True)
            top5_counts = ClassCounts.from_predictions(
                np.where(is_top5, labels[rows], ranking[rows, 0]), labels[rows]
            )
            values[f"{prefix}mean_top5_recall"] = top5_counts.compute_means()["mean_class_accuracy"]
        many_shot_classes = set(subsets.many_shot.get(target, []))
        is_many_shot = [tuple(label) in many_shot_classes for label in counts.classes.tolist()]
        if (class_mask := (counts.actual > 0) & is_many_shot).any():
            values["precision"] = float(counts.precision[class_mask].mean())
            values["recall"] = float(counts.recall[class_mask].mean())
    return metrics


def measure_predictions(
    predictions: Predictions,
    segments: Sequence[Segment],
    subsets: Subsets,
    is_anticipation: bool = False,
) -> Metrics:
    """Return the results of `compute_metrics`, plus `ece`: each target's calibration error."""
    rankings = get_ranked_classes(predictions, segments)
    metrics = compute_metrics(rankings, segments, subsets, is_anticipation)
    top_scores: dict[str, NDArray[np.float64]] = {
        task: scores.max(axis=1) for task, scores in predictions.fused.items()
    }
    top_scores |= {"action": predictions.actions.scores[:, 0]} if predictions.actions else {}
    for target, ranking in rankings.items():
        hits = compute_hits(target, ranking[:, :1], segments)[:, 0]
        metrics[target]["ece"] = compute_calibration_error(np.exp(top_scores[target]), hits)
    return metrics


def compute_calibration_error(confidences: NDArray[np.float64], hits: NDArray[np.bool_]) -> float:
    """Return the expected calibration error over 15 equal-width bins. Both inputs are (N,)."""
    bins = np.minimum(confidences * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - hits)).sum() / len(confidences))
