"""The spans of a video that a label file declares as labelled or ignored."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from epic_common.errors import EpicError
from epic_common.spans import UNBOUNDED, Span, intersect_spans, invert_spans, merge_spans
from epic_common.video.file import END_TOLERANCE
from epic_manifests.entries import Frame, StatedRange
from epic_manifests.video_metadata import VideoMetadata

_EXTENT_TOLERANCE = 0.02
"""The fraction by which per-frame labels and their video may differ in length."""


def compute_coverage(
    ranges: Sequence[StatedRange], video_id: str, video_metadata: VideoMetadata
) -> dict[str, tuple[list[Span], list[Span]]]:
    """Return the labelled spans and the ignored spans of one video, by `StatedRange.source`."""
    times = video_metadata.to_seconds(
        video_id, [time for stated_range in ranges for time in stated_range.span]
    )
    has_frames = any(
        isinstance(time, Frame) for stated_range in ranges for time in stated_range.span
    )
    duration = (
        video_metadata.get_timing(video_id).duration
        if has_frames and video_metadata.has_timing(video_id)
        else None
    )
    spans: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for stated_range, start, stop in zip(ranges, times[::2], times[1::2], strict=True):
        if duration and stated_range.kind == "extent":
            _check_extent(stated_range, stop, duration)
        reaches_video_end = (
            duration and stop >= duration - END_TOLERANCE and stated_range.kind != "ignored"
        )
        spans[stated_range.source, stated_range.kind].append(
            (start, math.inf if reaches_video_end else stop)
        )
    return {
        source: (
            merge_spans(spans.get((source, "labelled"), [UNBOUNDED])),
            merge_spans(spans.get((source, "ignored"), [])),
        )
        for source, _ in spans
    }


def subtract_ignored(
    labelled_spans: Sequence[Span], ignored_spans: Sequence[Span], label_spans: Iterable[Span]
) -> tuple[Span, ...]:
    """Return `labelled_spans` minus the parts of `ignored_spans` outside `label_spans`."""
    usable_spans = merge_spans([*invert_spans(ignored_spans), *label_spans])
    return tuple(
        overlap for span in labelled_spans for overlap in intersect_spans(span, usable_spans)
    )


def _check_extent(stated_range: StatedRange, extent_seconds: float, duration: float) -> None:
    """Raise EpicError if per-frame labels of length `extent_seconds` do not match `duration`."""
    stop = stated_range.span[1]
    assert isinstance(stop, Frame)
    is_shorter = extent_seconds < duration - max(END_TOLERANCE, _EXTENT_TOLERANCE * duration)
    # With an explicit frame rate, shorter labels are valid: they cover the start of the video.
    if (is_shorter and not stop.rate) or extent_seconds > duration + END_TOLERANCE:
        raise EpicError(
            f"the {stop.number:,} per-frame labels span {extent_seconds:.1f} s, but the "
            f"video's duration is {duration:.1f} s. Set data.frame_rate to the labels' rate, "
            f"which is {stop.number / duration:.4g} if they cover the entire video."
        )
