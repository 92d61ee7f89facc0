"""Extracting and scoring the spans of one video, in a temporary work directory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from epic_common.errors import EpicError
from epic_common.segments import Segment, clamp_segments
from epic_common.spans import Span
from epic_common.stores.requirements import Requirements
from epic_common.stores.store import VideoCollection
from epic_common.video.sources import VideoSources
from epic_train.data.feature_reader import FeatureReader, open_feature_reader
from epic_workflow.predict.scorer import MemberScores, Scorer

VIDEO_ID = "video"
"""The id of the one video in the temporary directory."""


@dataclass(frozen=True)
class VideoSession:
    """One video and its temporary caches, which are filled on demand."""

    scorer: Scorer
    extract: Callable[[VideoCollection], None]
    requirements: Mapping[str, Requirements]
    """The requirements of each member, by run name."""
    sources: VideoSources
    duration: float
    work_directory: Path

    def extract_spans(self, spans: Sequence[Span]) -> VideoCollection:
        """Extract every member's features for `spans`, and return the video's collection."""
        segments = [
            Segment(f"{start:g}-{stop:g}", VIDEO_ID, "", start, stop, None, None)
            for start, stop in sorted(set(spans))
        ]
        try:
            clamp_segments(segments, self.duration)  # Fail before a detector is loaded.
        except EpicError as error:
            raise EpicError(f"{self.sources.root}: {error}") from error
        stored_spans = [
            span
            for requirements in self.requirements.values()
            for segment in segments
            for span in requirements.list_stored_spans(segment, self.duration)
        ]
        segments_by_video = {VIDEO_ID: segments}
        collection = VideoCollection(
            self.work_directory,
            self.sources,
            segments_by_video,
            is_complete=False,
            extra_spans=stored_spans,
        )
        self.extract(collection)
        return collection

    def open_reader(self, member_name: str, collection: VideoCollection) -> FeatureReader:
        """Return the feature reader of the member `member_name` for the extracted `collection`."""
        segments = collection.videos[VIDEO_ID]
        return open_feature_reader(
            collection.work_directory, self.sources, self.requirements[member_name], segments, False
        )

    def score_spans(self, spans: Sequence[Span], exclude: str = "") -> MemberScores:
        """Extract `spans`, and score them with every member except `exclude`."""
        if not (names := [name for name in self.requirements if name != exclude]):
            return {}
        collection = self.extract_spans(spans)
        row_by_span = {
            (segment.start, segment.stop): row
            for row, segment in enumerate(collection.videos[VIDEO_ID])
        }
        row_indices = [row_by_span[span] for span in spans]
        return {
            name: self.scorer.score_member(name, self.open_reader(name, collection), row_indices)
            for name in names
        }
