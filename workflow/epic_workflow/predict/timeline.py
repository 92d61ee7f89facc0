"""Building a timeline: listing sliding windows, removing static spans, and listing the gaps."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from epic_common.config import Task
from epic_common.errors import EpicError
from epic_common.spans import Span, intersect_spans, invert_spans, merge_spans
from epic_common.stores.clips import CLIPS
from epic_common.stores.thumbnails import THUMBNAILS
from epic_common.video.static_frames import (
    StaticLimits,
    StaticSpans,
    ThumbnailReader,
    find_static_spans,
)
from epic_workflow.predict.prediction import Gap, GapReason, PredictedSegment
from epic_workflow.predict.video_session import VIDEO_ID, VideoSession

log = logging.getLogger("epic.predict")

MAX_WINDOWS = 1_000_000


def list_windows(duration: float, window_seconds: float, stride_seconds: float) -> list[Span]:
    """Return evenly spaced windows that cover `duration`, at most `stride_seconds` apart."""
    last_start = max(duration - window_seconds, 0)
    window_count = math.ceil(last_start / stride_seconds - 1e-6) + 1
    if window_count > MAX_WINDOWS:
        raise EpicError(
            f"{window_count:,} windows exceed the limit of {MAX_WINDOWS:,}. Increase --stride."
        )
    return [
        (start, min(start + window_seconds, duration))
        for start in np.linspace(0, last_start, window_count).tolist()
    ]


def subtract_spans(
    segments: Iterable[PredictedSegment], spans: Sequence[Span], window_seconds: float
) -> list[PredictedSegment]:
    """Return the remainders of `segments` outside `spans`. Each input is sorted and disjoint.

    A remainder that borders one of `spans` and lasts at most half of `window_seconds` is dropped,
    because its windows mostly covered the removed span.
    """
    boundary_times = set(itertools.chain(*spans))
    uncovered_spans = invert_spans(spans)
    remainders = []
    for segment in segments:
        for span in intersect_spans((segment.start, segment.stop), uncovered_spans):
            start, stop = (round(time, 3) for time in span)
            if stop - start > (0 if boundary_times.isdisjoint(span) else window_seconds / 2):
                remainders.append(replace(segment, start=start, stop=stop))
    return remainders


def remove_static_spans(
    segments: Sequence[PredictedSegment],
    session: VideoSession,
    member_limits: Sequence[StaticLimits],
    window_seconds: float,
) -> tuple[list[PredictedSegment], StaticSpans]:
    """Return `segments` without the video's blank and frozen spans, and those spans.

    `member_limits` has one entry per member. A segment in `still_classes` keeps its frozen spans.
    """
    static_spans = _find_static_spans(session, min(member.min_contrast for member in member_limits))

    def has_still_class(segment: PredictedSegment) -> bool:
        top_action = segment.actions[0]
        task: Task = "verb" if top_action.verb else "noun"
        name = top_action.verb or top_action.noun
        return any(name in member.still_classes.get(task, ()) for member in member_limits)

    still_segments = subtract_spans(
        filter(has_still_class, segments), static_spans.blank, window_seconds
    )
    moving_segments = subtract_spans(
        itertools.filterfalse(has_still_class, segments),
        merge_spans(static_spans.blank + static_spans.frozen),
        window_seconds,
    )
    return sorted(still_segments + moving_segments, key=lambda segment: segment.start), static_spans


def _find_static_spans(session: VideoSession, min_contrast: float) -> StaticSpans:
    """Return the static spans of the video of `session`, from a store if a member has one."""
    for store in (CLIPS, THUMBNAILS):
        if any(store in requirements.stores for requirements in session.requirements.values()):
            path = store.get_path(session.work_directory, VIDEO_ID)
            with store.open_thumbnails(path) as thumbnails:
                return find_static_spans(thumbnails, min_contrast)
    with session.sources.open_reader(VIDEO_ID) as reader:
        return find_static_spans(ThumbnailReader.from_video(reader), min_contrast)


def list_gaps(
    segments: Sequence[PredictedSegment],
    duration: float,
    reason_spans: Iterable[tuple[GapReason, Sequence[Span]]],
    default_reason: GapReason,
) -> list[Gap]:
    """Return the spans of `duration` outside `segments`, and log the unclassified seconds.

    Each gap has the first of `reason_spans` whose spans cover it, or else `default_reason`.
    """
    remaining_spans = invert_spans(
        ((segment.start, segment.stop) for segment in segments), (0, duration)
    )
    gaps = []
    for reason, spans in (*reason_spans, (default_reason, [(0, duration)])):
        covered_spans = merge_spans(spans)
        uncovered_spans = invert_spans(spans)
        overlaps = (
            overlap for span in remaining_spans for overlap in intersect_spans(span, covered_spans)
        )
        gaps += [Gap(round(start, 3), round(stop, 3), reason) for start, stop in overlaps]
        remaining_spans = [
            remainder
            for span in remaining_spans
            for remainder in intersect_spans(span, uncovered_spans)
        ]
    gaps = sorted((gap for gap in gaps if gap.stop > gap.start), key=lambda gap: gap.start)
    seconds_by_reason: dict[str, float] = defaultdict(float)
    for gap in gaps:
        seconds_by_reason[gap.reason] += gap.stop - gap.start
    if total_texts := [
        f"{total_seconds:.1f} s {name}"
        for name, total_seconds in seconds_by_reason.items()
        if name != "idle"
    ]:
        log.info(
            "Unclassified spans: %s. Pass --everywhere to classify them too.",
            ", ".join(total_texts),
        )
    return gaps
