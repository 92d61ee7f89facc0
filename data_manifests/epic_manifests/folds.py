"""Grouped cross-validation folds: no participant or video is in both splits of a fold."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from epic_common.config import Task
from epic_common.errors import EpicError, format_count
from epic_common.runtime.cluster import assign_shards
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_manifests.dataset import Dataset
from epic_manifests.holdout import Grouping, assign_groups, choose_validation, get_group_name

MAX_DEFAULT_FOLDS = 10


@dataclass(frozen=True)
class Fold:
    """One cross-validation fold."""

    held_out: list[str]
    """The held-out participants or videos."""
    val_indexes: NDArray[np.intp]
    """The indexes of the `val` segments among all segments."""
    dataset: Dataset
    """The splits `train` and `val`, with only the classes that occur in this `train`."""
    class_indexes: dict[Task, NDArray[np.intp]]
    """The index of each of the fold's classes among all classes, by task."""


def choose_grouping(segments: Sequence[Segment]) -> Grouping:
    """Return "participant", or "video" if `choose_validation` cannot hold out participants.

    That is the case with a single participant, or if the participant names are class names.
    """
    return "participant" if choose_validation(segments)[0] == "participants" else "video"


def assign_folds(groups: Sequence[str], fold_count: int) -> NDArray[np.intp]:
    """Assign each segment to one of `fold_count` folds of similar size, by its name in `groups`."""
    folds = sorted(assign_shards(Counter(groups), fold_count), key=min)
    fold_by_group = {name: fold for fold, names in enumerate(folds) for name in names}
    return np.array([fold_by_group[name] for name in groups])


def make_folds(
    classes: Mapping[Task, Sequence[str]],
    segments: Sequence[Segment],
    grouping: Grouping,
    fold_count: int | None,
    content_ids: Mapping[str, str],
) -> list[Fold]:
    """Divide `segments` into grouped cross-validation folds.

    Args:
        classes: The class names of each task.
        segments: The segments of all splits.
        grouping: The unit that is held out.
        fold_count: The number of folds. If None, one for each group, up to `MAX_DEFAULT_FOLDS`.
        content_ids: The content id of each video. Copies of one video stay in one fold.

    Raises:
        EpicError: If there are fewer groups than folds.
    """
    groups = assign_groups(segments, grouping, content_ids)
    if (group_count := len(set(groups))) < (fold_count or 2):
        hint = f"Pass --folds {group_count}." if group_count > 1 else f"Label another {grouping}."
        if grouping == "participant":
            hint += " Alternatively, add a participant_id column, or pass --by video."
        raise EpicError(
            f"{fold_count or 2} folds require as many {grouping}s, but the labels have "
            f"{format_count(group_count, grouping)} with distinct videos. {hint}"
        )
    folds = assign_folds(groups, fold_count or min(group_count, MAX_DEFAULT_FOLDS))
    return [
        _build_fold(classes, segments, grouping, folds == fold) for fold in range(folds.max() + 1)
    ]


def _build_fold(
    classes: Mapping[Task, Sequence[str]],
    segments: Sequence[Segment],
    grouping: Grouping,
    is_held_out: NDArray[np.bool_],
) -> Fold:
    """Return the fold that validates on the segments selected by the mask `is_held_out`."""
    val_indexes = np.flatnonzero(is_held_out)
    train_segments, val_segments = (
        list(compress(segments, mask)) for mask in (~is_held_out, is_held_out)
    )
    train_labels = {
        task: sorted(
            {label for segment in train_segments if (label := segment.get_label(task)) is not None}
        )
        for task in classes
    }
    verb_map, noun_map = (
        {None: None} | {old_index: new_index for new_index, old_index in enumerate(labels)}
        for labels in train_labels.values()
    )

    def relabel_segments(split_segments: list[Segment]) -> list[Segment]:
        return [
            segment._replace(
                verb=verb_map.get(segment.verb, UNKNOWN_LABEL),
                noun=noun_map.get(segment.noun, UNKNOWN_LABEL),
            )
            for segment in split_segments
        ]

    class_names = {
        task: tuple(classes[task][label] for label in labels)
        for task, labels in train_labels.items()
    }
    dataset = Dataset(
        None,
        class_names,
        {"train": relabel_segments(train_segments), "val": relabel_segments(val_segments)},
    )
    class_indexes = {task: np.array(labels, np.intp) for task, labels in train_labels.items()}
    return Fold(
        sorted({get_group_name(segment, grouping) for segment in val_segments}),
        val_indexes,
        dataset,
        class_indexes,
    )
