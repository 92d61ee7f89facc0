"""Selection of validation participants or videos, for labels without a validation split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from epic_common.files import compute_digest
from epic_common.segments import Segment

Grouping = Literal["participant", "video"]
_VALIDATION_FRACTION = 0.2


def choose_validation(segments: Sequence[Segment]) -> tuple[str, list[str]]:
    """Return the unit to hold out, "participants" or "videos", and the names to hold out.

    The selection has about 20% of each class. A group is skipped if most of its labels would
    have no training example left, as when the participant names are class names. With one video, no
    names are returned.
    """
    # Participants who appear in one video are held out together.
    groups = assign_groups(segments, "participant")
    group_by_participant = {
        segment.participant: group for segment, group in zip(segments, groups, strict=True)
    }
    if selected_groups := _select_groups(
        segments, lambda segment: group_by_participant[segment.participant], 0.5
    ):
        return "participants", sorted(
            name for name, group in group_by_participant.items() if group in selected_groups
        )
    video_ids = _select_groups(segments, lambda segment: segment.video_id, 0.5)
    return "videos", video_ids or _select_groups(segments, lambda segment: segment.video_id, 1)


def _select_groups(
    segments: Sequence[Segment], get_group: Callable[[Segment], str], max_unseen_fraction: float
) -> list[str]:
    """Greedily select the groups that bring each class closest to `_VALIDATION_FRACTION`.

    `get_group` returns a segment's group. A group is skipped if more than
    `max_unseen_fraction` of its labels would have no training example left.
    """
    class_counts_by_group: dict[str, Counter[object]] = defaultdict(Counter)
    for segment in segments:
        class_counts_by_group[get_group(segment)].update(_list_classes(segment))
    total_counts = Counter(
        class_key for segment in segments for class_key in _list_classes(segment)
    )
    held_out_counts: Counter[object] = Counter()

    def get_unseen_fraction(group_name: str) -> float:
        counts = class_counts_by_group[group_name]
        return (
            sum(
                label_count
                for class_key, label_count in counts.items()
                if held_out_counts[class_key] + label_count == total_counts[class_key]
            )
            / counts.total()
        )

    def compute_error_reduction(group_name: str) -> float:
        """Return the reduction in squared class count error from holding out `group_name`."""
        deviations = (
            (
                held_out_counts[class_key] - _VALIDATION_FRACTION * total_counts[class_key],
                label_count,
                class_key,
            )
            for class_key, label_count in class_counts_by_group[group_name].items()
        )
        return sum(
            (deviation**2 - (deviation + label_count) ** 2) / total_counts[class_key]
            for deviation, label_count, class_key in deviations
        )

    # Sorting by digest is deterministic and independent of the recording order.
    sorted_names = sorted(
        class_counts_by_group,
        key=lambda group_name: (
            round(get_unseen_fraction(group_name), 1),
            compute_digest(group_name),
        ),
    )
    candidates = [
        group_name
        for group_name in sorted_names
        if get_unseen_fraction(group_name) <= max_unseen_fraction and len(class_counts_by_group) > 1
    ]
    selected_groups = []
    for group_name in candidates:
        if (
            compute_error_reduction(group_name) > 0
            and get_unseen_fraction(group_name) <= max_unseen_fraction
        ):
            selected_groups.append(group_name)
            held_out_counts.update(class_counts_by_group[group_name])
    small_groups = [
        group_name
        for group_name in candidates
        if 2 * class_counts_by_group[group_name].total() <= total_counts.total()
    ]
    return sorted(selected_groups or sorted(small_groups, key=compute_error_reduction)[-1:])


def _list_classes(segment: Segment) -> list[object]:
    """Return the (task, class index) pairs of `segment`, or [None] if it has no labels."""
    labels = [("verb", segment.verb), ("noun", segment.noun)]
    return [label for label in labels if label[1] is not None] or [None]


def get_group_name(segment: Segment, grouping: Grouping) -> str:
    return segment.participant if grouping == "participant" else segment.video_id


def assign_groups(
    segments: Sequence[Segment], grouping: Grouping, content_ids: Mapping[str, str] = {}
) -> list[str]:
    """Return the group name of each segment, merging the groups that share a video.

    Videos with equal values in `content_ids` count as one video.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, name_indexes = np.unique(
        [get_group_name(segment, grouping) for segment in segments], return_inverse=True
    )
    _, video_indexes = np.unique(
        [content_ids.get(segment.video_id, segment.video_id) for segment in segments], False, True
    )
    node_count = len(names) + video_indexes.max() + 1
    graph = coo_array(
        (np.ones(len(name_indexes)), (name_indexes, len(names) + video_indexes)),
        (node_count, node_count),
    )
    _, first_indexes, components = np.unique(
        connected_components(graph, False)[1][: len(names)], True, True
    )
    return [str(name) for name in names[first_indexes[components[name_indexes]]]]
