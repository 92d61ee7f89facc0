"""Target labels of each head, and the accuracy of scores against them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.accuracy import (
    METRIC_HEADINGS,
    ClassCounts,
    compute_top_k_accuracy,
    get_target_labels,
    get_top_classes,
)
from epic_common.config import HEADS, Head
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_common.stores.runs import RunRecord


def get_head_labels(
    segments: Sequence[Segment], record: RunRecord
) -> dict[Head, NDArray[np.int64]]:
    """Return the class indices (segments,) of `segments`, for each head that they have labels for.

    A verb-noun pair that is not in `record.pairs` gets `UNKNOWN_LABEL`.
    """
    labels: dict[Head, list[Any]] = {}
    for head in record.run.heads:
        if head != "action":
            labels[head] = [segment.get_label(head) for segment in segments]
        elif None not in (segments[0].verb, segments[0].noun):
            indices_by_pair = {
                tuple(pair): index for index, pair in enumerate(record.action_classes.tolist())
            }
            labels[head] = [
                indices_by_pair.get((segment.verb, segment.noun), UNKNOWN_LABEL)
                for segment in segments
            ]
    return {head: np.array(values) for head, values in labels.items() if values[0] is not None}


def compute_accuracy(
    scores: Mapping[Head, NDArray[Any]], segments: Sequence[Segment], record: RunRecord
) -> dict[str, float]:
    """Return the metrics of the last labelled head in `scores`, such as `top1`, in percent.

    With several heads, the result also has prefixed keys for each, such as `verb_top1`.
    """
    metrics_by_head = {}
    for head in get_head_labels(segments, record):
        top_classes = get_top_classes(scores[head], 5)
        targets = get_target_labels(head, segments)
        predictions = (
            record.action_classes[top_classes] if head == "action" else top_classes[..., None]
        )
        hits = (predictions == targets[:, None]).all(axis=2)
        metrics_by_head[head] = (
            compute_top_k_accuracy(hits)
            | ClassCounts.from_predictions(predictions[:, 0], targets).compute_means()
        )
    prefixed_metrics = {
        f"{head}_{name}": value
        for head, metrics in metrics_by_head.items()
        for name, value in metrics.items()
    }
    return (prefixed_metrics if len(scores) > 1 else {}) | next(
        reversed(metrics_by_head.values()), {}
    )


def group_accuracy_by_head(accuracy: Mapping[str, float]) -> dict[str, list[float]]:
    """Return each head's values from `accuracy`, in the order of `METRIC_HEADINGS`.

    If the run has a single head, its key is "".
    """
    heads = [head for head in HEADS if f"{head}_top1" in accuracy]
    prefixes = {str(head): f"{head}_" for head in heads} or {"": ""}
    return {
        head: [accuracy[prefix + name] for name in METRIC_HEADINGS]
        for head, prefix in prefixes.items()
    }
