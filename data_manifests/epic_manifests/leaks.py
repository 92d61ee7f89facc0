"""Detection of data leakage from training segments into evaluation segments."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from epic_common.errors import EpicError, format_truncated_list
from epic_common.segments import Segment
from epic_common.spans import merge_spans
from epic_common.stores.clips import CLIPS
from epic_common.stores.thumbnails import THUMBNAILS
from epic_common.video.identity import get_file_fingerprint
from epic_common.video.sources import VideoSources

# Segment keys are rounded to a millisecond, and an overlap of exactly half must be accepted.
_TOLERANCE_SECONDS = 1e-3


class _SpanUnion:
    """The union of spans in one video, with prefix sums of their lengths."""

    def __init__(self, spans: Iterable[tuple[float, float]]) -> None:
        merged_spans = merge_spans(spans)
        self._starts = [start for start, _ in merged_spans]
        lengths = [stop - start for start, stop in merged_spans]
        self._lengths = lengths
        self._prefix_sums = [0, *itertools.accumulate(lengths)]

    def get_covered_seconds_before(self, time: float) -> float:
        """Return the number of covered seconds before `time`."""
        index = bisect.bisect(self._starts, time) - 1
        if index < 0:
            return 0
        return self._prefix_sums[index] + min(time - self._starts[index], self._lengths[index])


def get_content_ids(
    work_directory: Path, sources: VideoSources, video_ids: Iterable[str]
) -> dict[str, str]:
    """Return a content id for each of `video_ids`, from its file or else from its stores."""
    content_ids = {}
    for video_id in video_ids:
        with suppress(EpicError):  # The video check reports a missing or damaged video.
            identity = sources.get_identity(video_id)
            for store in (CLIPS, THUMBNAILS):
                if not identity and (path := store.get_path(work_directory, video_id)).exists():
                    identity = store.read_source(path)
            content_ids[video_id] = get_file_fingerprint(identity) or video_id
    return content_ids


def check_data_leakage(
    segments: Sequence[Segment],
    training_keys: Iterable[str],
    detector_origins: Iterable[str],
    run_name: str,
    content_ids: Mapping[str, str] = {},
) -> None:
    """Check that the evaluation `segments` are independent of the training data.

    Args:
        segments: The evaluation segments.
        training_keys: The keys of the training segments.
        detector_origins: The ids of the videos that the detector was fine-tuned on.
        run_name: The name of the run, for the error message.
        content_ids: The content id of each video. Videos with equal ids count as one video.

    Raises:
        EpicError: If training segments overlap more than half of a segment, or a segment's video is
            in `detector_origins`.
    """
    keys = set(training_keys)
    spans = defaultdict(list)
    video_ids = defaultdict(set)
    for key in keys:
        video_id, _, times = key.rpartition("@")
        start, _, stop = times.partition("-")
        spans[content_ids.get(video_id, video_id)].append((float(start), float(stop)))
        video_ids[content_ids.get(video_id, video_id)].add(video_id)
    unions = {content_id: _SpanUnion(video_spans) for content_id, video_spans in spans.items()}

    def is_leaked(segment: Segment) -> bool:
        if not (union := unions.get(content_ids.get(segment.video_id, segment.video_id))):
            return False
        overlap = union.get_covered_seconds_before(segment.stop) - union.get_covered_seconds_before(
            segment.start
        )
        return (
            overlap > (segment.stop - segment.start) / 2 + _TOLERANCE_SECONDS or segment.key in keys
        )

    if leaked_segments := list(filter(is_leaked, segments)):
        copy_notes = {
            f"{video_id} is the same video as {min(other_ids)}"
            for video_id in {segment.video_id for segment in leaked_segments}
            if (other_ids := video_ids[content_ids.get(video_id, video_id)] - {video_id})
        }
        raise EpicError(
            f"{run_name} cannot be evaluated on its training data: training segments overlap "
            f"most of {format_truncated_list(segment.id for segment in leaked_segments)}"
            f"{f' ({format_truncated_list(sorted(copy_notes))})' if copy_notes else ''}. "
            "Assign each time range of a video to only one split."
        )
    if leaked_video_ids := sorted(
        {segment.video_id for segment in segments} & set(detector_origins)
    ):
        raise EpicError(
            f"{run_name} cannot be evaluated on {format_truncated_list(leaked_video_ids)}: its "
            "detector was fine-tuned on frames of these videos. Run "
            "`epic-extract finetune --overwrite`, then extract and train again."
        )
