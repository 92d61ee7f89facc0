"""Statistics of the labels that a timeline with one action at a time cannot represent."""

import itertools
import math
from collections.abc import Iterable

from epic_common.segments import Segment

_TOLERANCE_SECONDS = 1 / 30
"""Boundaries that are within a frame of each other coincide."""


def describe_timeline_limits(segments: Iterable[Segment], step_seconds: float = 0) -> list[str]:
    """Describe the `segments` that overlap, repeat or are shorter than `step_seconds`.

    The result is a list of one message, or is empty if there are no such segments.
    """
    sorted_segments = sorted(
        segments, key=lambda segment: (segment.video_id, segment.start, segment.stop)
    )
    overlapping_indexes = set()
    repeat_count = 0
    for _, group in itertools.groupby(enumerate(sorted_segments), lambda pair: pair[1].video_id):
        latest_index = 0
        latest_stop = -math.inf
        for index, segment in group:
            if min(latest_stop, segment.stop) - segment.start > _TOLERANCE_SECONDS:
                overlapping_indexes |= {index, latest_index}
            elif segment.start - latest_stop < max(step_seconds, _TOLERANCE_SECONDS):
                previous_segment = sorted_segments[latest_index]
                repeat_count += (previous_segment.verb, previous_segment.noun) == (
                    segment.verb,
                    segment.noun,
                )
            if segment.stop > latest_stop:
                latest_index = index
                latest_stop = segment.stop
    short_count = sum(
        segment.stop - segment.start < step_seconds - 1e-6 for segment in sorted_segments
    )
    count_by_description = {
        "overlap another": len(overlapping_indexes),
        "repeat the previous one with no gap": repeat_count,
        f"are shorter than a timeline's step of {step_seconds:g} s": short_count,
    }
    clauses = [
        f"{segment_count:,} ({segment_count / len(sorted_segments):.0%}) {text}"
        for text, segment_count in count_by_description.items()
        if segment_count
    ]
    return [
        f"Of {len(sorted_segments):,} labels, {', '.join(clauses)}. A timeline has one action at a "
        "time and merges adjacent segments of the same class. Each label that a timeline cannot "
        "represent counts as a miss."
    ] * bool(clauses)
