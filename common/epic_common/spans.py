"""Set operations on time intervals."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

Span = tuple[float, float]
"""A start and an exclusive stop, in seconds."""

UNBOUNDED: Span = (0.0, math.inf)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the union of `spans`, as sorted spans that do not touch."""
    merged_spans: list[Span] = []
    for start, stop in sorted(spans):
        if merged_spans and start <= merged_spans[-1][1]:
            merged_spans[-1] = merged_spans[-1][0], max(merged_spans[-1][1], stop)
        elif start < stop:
            merged_spans.append((start, stop))
    return merged_spans


def intersect_spans(span: Span, merged_spans: Sequence[Span]) -> list[Span]:
    """Return the intersection of `span` with `merged_spans`, which is sorted and disjoint."""
    start, stop = span
    start_index = bisect.bisect_right(merged_spans, start, key=lambda other_span: other_span[1])
    stop_index = bisect.bisect_left(merged_spans, stop, key=lambda other_span: other_span[0])
    return [
        (max(start, other_start), min(stop, other_stop))
        for other_start, other_stop in merged_spans[start_index:stop_index]
    ]


def invert_spans(spans: Iterable[Span], bounds: Span = UNBOUNDED) -> list[Span]:
    """Return the subintervals of `bounds` that none of `spans` covers."""
    covered_spans = intersect_spans(bounds, merge_spans(spans))
    edges = [bounds[0], *itertools.chain(*covered_spans), bounds[1]]
    return merge_spans(zip(edges[::2], edges[1::2], strict=True))
