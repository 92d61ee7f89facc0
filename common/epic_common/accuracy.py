"""Overall and per-class accuracy metrics, used by validation and by the ensemble."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Task
from epic_common.segments import UNKNOWN_LABEL, Segment

METRIC_HEADINGS = {
    "top1": "top-1",
    "top5": "top-5",
    "mean_class_accuracy": "mean class accuracy",
    "macro_f1": "macro-F1",
}
_MAX_ARGMAX_COUNT = 8
"""The largest `k` for which repeated `argmax` is faster than `argpartition`."""


def get_top_classes(scores: NDArray[Any], k: int) -> NDArray[np.intp]:
    """Return the columns of each row's top `scores`, descending: (N, C) to (N, min(k, C))."""
    if k >= scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")
    if k <= _MAX_ARGMAX_COUNT:
        unselected_scores = np.maximum(scores, np.finfo(scores.dtype).min)
        rows = np.arange(len(scores))
        columns = []
        for _ in range(k):
            columns.append(unselected_scores.argmax(axis=1))
            unselected_scores[rows, columns[-1]] = -np.inf
        return np.stack(columns, axis=1)
    top_columns = np.sort(np.argpartition(-scores, k, axis=1)[:, :k], axis=1)
    sort_order = np.argsort(-np.take_along_axis(scores, top_columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(top_columns, sort_order, axis=1)


def compute_top_k_accuracy(hits: NDArray[np.bool_]) -> dict[str, float]:
    """Return top-1 and top-5 accuracy in percent. `hits` (N, ranks) marks correct predictions."""
    return {f"top{rank}": 100 * float(hits[:, :rank].any(axis=1).mean()) for rank in (1, 5)}


def get_target_tasks(target: str) -> list[Task]:
    """Return the tasks that `target` ("verb", "noun" or "action") consists of."""
    return [task for task in TASKS if target in (task, "action")]


def get_target_labels(target: str, segments: Sequence[Segment]) -> NDArray[np.intp]:
    """Return the class indices of `segments` for `target`.

    The shape is (segments, 1) for "verb" or "noun", and (segments, 2) for "action".
    Each class that is absent from the training set gets a distinct index below -1.
    """
    columns = []
    for task in get_target_tasks(target):
        labels = np.array([segment.get_label(task) for segment in segments])
        task_index = TASKS.index(task)
        unknown_rows = np.flatnonzero(labels == UNKNOWN_LABEL)
        texts = [segments[row].label_texts[task_index].casefold() for row in unknown_rows.tolist()]
        labels[unknown_rows] = UNKNOWN_LABEL - 1 - np.unique(texts, return_inverse=True)[1]
        columns.append(labels)
    return np.stack(columns, axis=1)


class ClassCounts(NamedTuple):
    """Counts of actual, predicted and correct segments for each actual or predicted class."""

    classes: NDArray[np.intp]  # (classes, 1) for verbs or nouns, (classes, 2) for actions
    actual: NDArray[np.intp]
    predicted: NDArray[np.intp]
    correct: NDArray[np.intp]

    @classmethod
    def from_predictions(
        cls, predictions: NDArray[np.intp], targets: NDArray[np.intp]
    ) -> "ClassCounts":
        """Count `predictions` against `targets`.

        Both have the shape (segments, 1) for verbs or nouns, and (segments, 2) for actions.
        """
        labels = np.concatenate([predictions, targets])
        # Sorting one flat index per row is many times faster than sorting the rows.
        flat_indices = np.ravel_multi_index(
            tuple((labels - labels.min()).T), (np.ptp(labels) + 1,) * labels.shape[1]
        )
        _, first_rows, class_indices = np.unique(
            flat_indices, return_index=True, return_inverse=True
        )
        predicted_indices, actual_indices = np.split(class_indices, 2)
        index_arrays = (
            actual_indices,
            predicted_indices,
            actual_indices[actual_indices == predicted_indices],
        )
        return cls(
            labels[first_rows],
            *(np.bincount(indices, minlength=len(first_rows)) for indices in index_arrays),
        )

    @property
    def precision(self) -> NDArray[np.float64]:
        """Per-class precision in percent, which is 0 for a class that is never predicted."""
        return 100 * self.correct / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> NDArray[np.float64]:
        return 100 * self.correct / np.maximum(self.actual, 1)

    def compute_means(self) -> dict[str, float]:
        """Return mean recall over actual classes, and macro-F1 over actual or predicted classes."""
        return {
            "mean_class_accuracy": float(self.recall[self.actual > 0].mean()),
            "macro_f1": float(np.mean(200 * self.correct / (self.actual + self.predicted))),
        }
