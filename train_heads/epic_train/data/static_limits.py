"""Measurement of the lowest contrast and the motionless classes in the training segments."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from epic_common.config import Task
from epic_common.segments import Segment
from epic_common.spans import Span
from epic_common.stores.store import FrameStore
from epic_common.video.static_frames import StaticLimits, measure_span

_MAX_SEGMENTS = 2000
_MAX_SECONDS = 10

_measurements: dict[tuple[Path, int, Span], tuple[float, bool]] = {}
"""Cache of `measure_span` by store path, mtime and span. All folds and runs use the same spans."""


def measure_static_limits(
    store: FrameStore,
    work_directory: Path,
    segments: Sequence[Segment],
    classes: Mapping[Task, Sequence[str]],
) -> StaticLimits | None:
    """Return the lowest contrast of `segments`, and the `classes` that have a motionless segment.

    `segments` must be sorted by video. The result is None if none of their videos is in `store`.
    """
    contrasts = []
    still_segments = []
    sampled_segments = _sample_segments(segments, next(iter(classes)))
    for video_id, group in itertools.groupby(sampled_segments, lambda segment: segment.video_id):
        if not (path := store.get_path(work_directory, video_id)).exists():
            continue
        keys = {
            segment: (path, path.stat().st_mtime_ns, _get_central_span(segment))
            for segment in group
        }
        if missing_keys := [key for key in keys.values() if key not in _measurements]:
            with store.open_thumbnails(path) as reader:
                _measurements.update((key, measure_span(reader, key[2])) for key in missing_keys)
        contrasts += [_measurements[key][0] for key in keys.values()]
        still_segments += [segment for segment, key in keys.items() if _measurements[key][1]]
    still_classes = {
        task: tuple(sorted({segment.get_class_name(task, names) for segment in still_segments}))
        for task, names in classes.items()
    }
    return (
        StaticLimits(min_contrast=min(contrasts), still_classes=still_classes)
        if contrasts
        else None
    )


def _sample_segments(segments: Sequence[Segment], task: Task) -> list[Segment]:
    """Return `segments`, or an evenly spaced subset of each class above `_MAX_SEGMENTS`."""
    if len(segments) <= _MAX_SEGMENTS:
        return list(segments)
    indexes_by_class = defaultdict(list)
    for index, segment in enumerate(segments):
        indexes_by_class[segment.get_label(task)].append(index)
    max_per_class = max(_MAX_SEGMENTS // len(indexes_by_class), 1)
    sampled_indexes = (
        indexes[:: -(-len(indexes) // max_per_class)] for indexes in indexes_by_class.values()
    )
    return [segments[index] for index in sorted(itertools.chain(*sampled_indexes))]


def _get_central_span(segment: Segment) -> Span:
    """Return the central span of `segment`, which is at most `_MAX_SECONDS` long."""
    margin = max(segment.stop - segment.start - _MAX_SECONDS, 0) / 2
    return segment.start + margin, segment.stop - margin
