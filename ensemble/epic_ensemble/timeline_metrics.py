"""Metrics that compare predicted timelines with ground-truth timelines, in percent.

Frame accuracy, the edit score and F1 follow MS-TCN's evaluator, and mAP follows EPIC's. MS-TCN
assumes one label per frame. Here, overlapping or repeated labels remain separate instances.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.spans import UNBOUNDED, Span, intersect_spans, merge_spans

FPS = 30
"""The frame rate at whose frame centres the timelines are compared."""
F1_IOU_THRESHOLDS = (10, 25, 50)
MAP_IOU_THRESHOLDS = (10, 20, 30, 40, 50)
TIMELINE_HEADINGS = {
    "frame_accuracy": "frame accuracy",
    "edit": "edit score",
    **{f"f1_{threshold}": f"F1@{threshold}" for threshold in F1_IOU_THRESHOLDS},
    **{f"map_{threshold}": f"mAP@{threshold}" for threshold in MAP_IOU_THRESHOLDS},
    "map": "mean mAP",
}


class Instance(NamedTuple):
    """One occurrence of a class, with `start` and `stop` in seconds."""

    start: float
    stop: float
    label: Hashable
    score: float = 1


class TimelinePair(NamedTuple):
    """The ground-truth and predicted instances of one video."""

    duration: float
    targets: Sequence[Instance]
    predictions: Sequence[Instance]
    coverage: Sequence[Span] = (UNBOUNDED,)
    """The annotated spans. They contain all instances, and only their frames are evaluated."""


class _FrameSegments(NamedTuple):
    """The instances of one video as frame spans, sorted by start."""

    labels: NDArray[np.intp]
    spans: NDArray[np.intp]  # (segments, 2)


def measure_timelines(timeline_pairs: Sequence[TimelinePair]) -> dict[str, float]:
    """Return the segmentation and detection metrics of `timeline_pairs`."""
    return compute_segmentation_metrics(timeline_pairs) | compute_detection_metrics(timeline_pairs)


def compute_segmentation_metrics(timeline_pairs: Sequence[TimelinePair]) -> dict[str, float]:
    """Return the frame accuracy, mean edit score and F1 per IoU threshold of `timeline_pairs`."""
    correct_count = total_count = segment_count = 0
    edit_scores = []
    true_positives = dict.fromkeys(F1_IOU_THRESHOLDS, 0)
    for timeline_pair in timeline_pairs:
        class_indices: dict[Hashable, int] = {}
        frame_times = (np.arange(max(round(timeline_pair.duration * FPS), 1)) + 0.5) / FPS
        target_spans = _group_frame_spans(
            timeline_pair.targets, frame_times, class_indices, min_frame_count=1
        )
        predicted_spans = _group_frame_spans(
            timeline_pair.predictions, frame_times, class_indices, min_frame_count=0
        )
        is_covered = (
            _count_spans_per_frame(
                np.searchsorted(frame_times, timeline_pair.coverage), len(frame_times)
            )
            > 0
        )
        frame_hits, frame_denominators = _compare_frames(
            target_spans, predicted_spans, len(frame_times)
        )
        correct_count += int(frame_hits[is_covered].sum())
        total_count += int(frame_denominators[is_covered].sum())
        merged_spans = {
            label: _merge_adjacent_predictions(spans, target_spans.get(label, []))
            for label, spans in predicted_spans.items()
        }
        targets = _sort_segments(target_spans)
        predictions = _sort_segments(merged_spans)
        edit_scores.append(_compute_edit_score(predictions.labels, targets.labels))
        segment_count += len(targets.labels) + len(predictions.labels)
        matches = [
            _find_best_match(label, span, targets) for label, span in zip(*predictions, strict=True)
        ]
        for threshold in true_positives:
            true_positives[threshold] += len(
                {index for index, iou in matches if iou >= threshold / 100}
            )
    return {
        "frame_accuracy": 100 * correct_count / max(total_count, 1),
        "edit": float(np.mean(edit_scores)),
        **{
            f"f1_{threshold}": 200 * true_positive_count / max(segment_count, 1)
            for threshold, true_positive_count in true_positives.items()
        },
    }


def compute_detection_metrics(timeline_pairs: Sequence[TimelinePair]) -> dict[str, float]:
    """Return the mAP over the ground-truth classes at each IoU threshold, and its mean."""
    targets: dict[Hashable, dict[int, list[Instance]]] = defaultdict(lambda: defaultdict(list))
    predictions: dict[Hashable, list[tuple[int, Instance]]] = defaultdict(list)
    for video_index, timeline_pair in enumerate(timeline_pairs):
        for instance in timeline_pair.targets:
            targets[instance.label][video_index].append(instance)
        for instance in timeline_pair.predictions:
            predictions[instance.label].append((video_index, instance))
    precisions = [
        _compute_average_precisions(predictions[label], class_targets)
        for label, class_targets in targets.items()
    ]
    means = 100 * np.mean(precisions, axis=0)
    metrics = {
        f"map_{threshold}": float(mean)
        for threshold, mean in zip(MAP_IOU_THRESHOLDS, means, strict=True)
    }
    return metrics | {"map": float(means.mean())}


def _group_frame_spans(
    instances: Sequence[Instance],
    frame_times: NDArray[np.float64],
    class_indices: dict[Hashable, int],
    min_frame_count: int,
) -> dict[int, list[Span]]:
    """Return the sorted frame spans of `instances`, by class index.

    New labels are added to `class_indices`. Each span is extended to `min_frame_count` frames,
    and empty spans are dropped.
    """
    spans: dict[int, list[Span]] = defaultdict(list)
    for instance in sorted(instances, key=lambda instance: instance[:2]):
        start, stop = np.searchsorted(frame_times, instance[:2]).tolist()
        start = min(start, len(frame_times) - min_frame_count)
        if (stop := max(stop, start + min_frame_count)) > start:
            spans[class_indices.setdefault(instance.label, len(class_indices))].append(
                (start, stop)
            )
    return spans


def _count_spans_per_frame(spans: Any, frame_count: int) -> NDArray[np.intp]:
    """Return how many of `spans` (N, 2) contain each frame: (frame_count,)."""
    starts, stops = np.array(spans, np.intp).reshape(-1, 2).T
    deltas = np.bincount(starts, minlength=frame_count + 1) - np.bincount(
        stops, minlength=frame_count + 1
    )
    return deltas.cumsum()[:-1]


def _compare_frames(
    targets: Mapping[int, list[Span]], predictions: Mapping[int, list[Span]], frame_count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each frame's number of correct classes, and the denominator of its accuracy."""
    targets, predictions = (
        {label: merge_spans(spans) for label, spans in timeline.items()}
        for timeline in (targets, predictions)
    )
    intersections = [
        intersection
        for label, spans in predictions.items()
        for span in spans
        for intersection in intersect_spans(span, targets.get(label, []))
    ]
    class_counts = [
        _count_spans_per_frame([*itertools.chain(*timeline.values())], frame_count)
        for timeline in (targets, predictions)
    ]
    frame_denominators = np.maximum(*class_counts)
    # A frame that is background in both timelines counts as one correct prediction.
    return _count_spans_per_frame(intersections, frame_count) + (
        frame_denominators == 0
    ), frame_denominators.clip(min=1)


def _merge_adjacent_predictions(predictions: list[Span], targets: list[Span]) -> list[Span]:
    """Merge one class's adjacent `predictions`, as MS-TCN does, except where `targets` adjoin."""
    boundaries = merge_spans(
        (next_span[0] - 0.5, next_span[0] + 0.5)
        for previous_span, next_span in itertools.pairwise(targets)
        if next_span[0] <= previous_span[1]
    )
    merged_spans = merge_spans(predictions)
    boundary_spans = [span for span in merged_spans if intersect_spans(span, boundaries)]
    return [
        *set(merged_spans).difference(boundary_spans),
        *(span for span in predictions if intersect_spans(span, boundary_spans)),
    ]


def _sort_segments(spans: Mapping[int, list[Span]]) -> _FrameSegments:
    """Flatten `spans`, which is keyed by class index, and sort the segments by start."""
    rows = sorted((*span, label) for label, class_spans in spans.items() for span in class_spans)
    table = np.array(rows, np.intp).reshape(-1, 3)
    return _FrameSegments(table[:, 2], table[:, :2])


def _compute_edit_score(predictions: NDArray[np.intp], targets: NDArray[np.intp]) -> float:
    """Return 100 × (1 − normalised Levenshtein distance) of two label sequences."""
    # Each row of the dynamic programming table is computed with vector operations.
    row = offsets = np.arange(len(targets) + 1)
    for label in predictions:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (targets != label))]
        row = np.minimum.accumulate(row - offsets) + offsets
    return 100 * (1 - float(row[-1]) / max(len(predictions), len(targets), 1))


def _compute_iou(span: Any, spans: Any) -> NDArray[np.float64]:
    """Return the intersection over union of `span` with each of `spans` (N, 2)."""
    overlap = np.maximum(np.minimum(span[1], spans[:, 1]) - np.maximum(span[0], spans[:, 0]), 0)
    return np.asarray(overlap / (spans[:, 1] - spans[:, 0] + (span[1] - span[0]) - overlap))


def _find_best_match(
    label: int, span: NDArray[np.intp], targets: _FrameSegments
) -> tuple[int, float]:
    """Return the index and IoU of the target of class `label` that best overlaps `span`."""
    ious = np.r_[_compute_iou(span, targets.spans) * (targets.labels == label), 0]
    return int(ious.argmax()), float(ious.max())


def _compute_average_precisions(
    predictions: Sequence[tuple[int, Instance]], targets: Mapping[int, Sequence[Instance]]
) -> NDArray[np.float64]:
    """Return one class's average precision at each of `MAP_IOU_THRESHOLDS`.

    In order of descending score, each prediction is matched to the unmatched target with the
    highest IoU. The integers in `predictions` and `targets` are video indices.
    """
    spans = {
        video_index: np.array([target[:2] for target in group])
        for video_index, group in targets.items()
    }
    thresholds = np.linspace(
        MAP_IOU_THRESHOLDS[0] / 100, MAP_IOU_THRESHOLDS[-1] / 100, len(MAP_IOU_THRESHOLDS)
    )
    is_unmatched = {
        video_index: np.ones((len(thresholds), len(group)), bool)
        for video_index, group in spans.items()
    }
    hits = np.zeros((len(predictions), len(thresholds)), bool)
    rows = np.arange(len(thresholds))
    for rank, (video_index, instance) in enumerate(
        sorted(predictions, key=lambda pair: -pair[1].score)
    ):
        if video_index in spans:
            ious = _compute_iou(instance[:2], spans[video_index]) * is_unmatched[video_index]
            matches = ious.argmax(axis=1)
            hits[rank] = ious[rows, matches] >= thresholds
            is_unmatched[video_index][rows, matches] &= ~hits[rank]
    precisions = hits.cumsum(axis=0) / np.arange(1, len(predictions) + 1)[:, None]
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return np.asarray((envelope * hits).sum(axis=0) / sum(map(len, spans.values())))
