"""Partitioning of videos that have both training and held-out segments, to prevent leakage."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from epic_common.segments import Segment
from epic_common.spans import Span, merge_spans
from epic_manifests.dataset import Dataset


def isolate_splits(dataset: Dataset, training_splits: Collection[str]) -> Dataset:
    """Set each segment's `visible_span`, so that training and held-out segments share no frames.

    In a video that has both, a span ends halfway between adjacent training and held-out segments.
    """
    spans: dict[tuple[str, bool], list[Span]] = defaultdict(list)
    for split, segments in dataset.splits.items():
        for segment in segments:
            spans[segment.video_id, split in training_splits].append((segment.start, segment.stop))
    shared_spans = {key: merge_spans(spans[key]) for key in spans if (key[0], not key[1]) in spans}
    if not shared_spans:
        return dataset

    def set_visible_span(segment: Segment, is_training: bool) -> Segment:
        if not (other_split_spans := shared_spans.get((segment.video_id, not is_training))):
            return segment
        same_split_spans = shared_spans[segment.video_id, is_training]
        midpoint = (segment.start + segment.stop) / 2
        index = bisect.bisect(other_split_spans, midpoint, key=lambda span: sum(span) / 2)
        visible_start = 0.0
        visible_stop = math.inf
        # The boundary lies between the nearest pair of a training and a held-out segment.
        if index > 0:
            boundary_time = other_split_spans[index - 1][1]
            same_split_span = same_split_spans[
                min(
                    bisect.bisect(same_split_spans, boundary_time, key=lambda span: span[1]),
                    len(same_split_spans) - 1,
                )
            ]
            visible_start = (
                (boundary_time + same_split_span[0]) / 2
                if same_split_span[0] > boundary_time
                else boundary_time
            )
        if index < len(other_split_spans):
            boundary_time = other_split_spans[index][0]
            same_split_span = same_split_spans[
                max(
                    bisect.bisect_left(same_split_spans, boundary_time, key=lambda span: span[0])
                    - 1,
                    0,
                )
            ]
            visible_stop = (
                (boundary_time + same_split_span[1]) / 2
                if same_split_span[1] < boundary_time
                else boundary_time
            )
        return segment._replace(
            visible_span=(min(visible_start, segment.start), max(visible_stop, segment.stop))
        )

    splits = {
        split: [set_visible_span(segment, split in training_splits) for segment in segments]
        for split, segments in dataset.splits.items()
    }
    return replace(dataset, splits=splits)
