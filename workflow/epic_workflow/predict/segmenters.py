"""Temporal segmentation of a video, with a timeline model or with sliding windows."""

from dataclasses import dataclass, replace
from typing import Protocol

from epic_common.spans import Span
from epic_common.video.static_frames import StaticLimits
from epic_workflow.predict.prediction import Gap, GapReason, PredictedSegment
from epic_workflow.predict.scorer import normalize_scores
from epic_workflow.predict.timeline import list_gaps, list_windows, remove_static_spans
from epic_workflow.predict.video_session import VIDEO_ID, VideoSession


class Segmenter(Protocol):
    """The interface for dividing a video into action segments and gaps."""

    def predict_segments(
        self, session: VideoSession, top_k: int, everywhere: bool
    ) -> tuple[list[PredictedSegment], list[Gap]]:
        """Return the actions in order, each with `top_k` candidates, and the gaps between them.

        With `everywhere`, the segments cover the entire video.
        """


@dataclass(frozen=True)
class LearnedSegmenter:
    """A segmenter whose spans come from one member's timeline model. All members classify them."""

    member_name: str

    def predict_segments(
        self, session: VideoSession, top_k: int, everywhere: bool
    ) -> tuple[list[PredictedSegment], list[Gap]]:
        name = self.member_name
        reader = session.open_reader(name, session.extract_spans([(0, session.duration)]))
        model = session.scorer.get_estimator(name).timeline_model
        assert model is not None
        spans, scores, novelties, unclassified_spans = model.predict_timeline(
            reader, VIDEO_ID, everywhere
        )
        segments = []
        if spans:
            member_scores = {name: normalize_scores(scores)} | session.score_spans(
                spans, exclude=name
            )
            classified_segments = session.scorer.combine_scores(
                member_scores, spans, top_k, merge=False
            )
            segments = [
                replace(segment, novelty=round(novelty, 3), unfamiliar=novelty > 1)
                for segment, novelty in zip(classified_segments, novelties, strict=True)
            ]
        return segments, list_gaps(segments, session.duration, unclassified_spans.items(), "idle")


@dataclass(frozen=True)
class SlidingWindowSegmenter:
    """A segmenter that classifies overlapping windows, and merges those of equal top action."""

    window_seconds: float
    stride_seconds: float

    def predict_segments(
        self, session: VideoSession, top_k: int, everywhere: bool
    ) -> tuple[list[PredictedSegment], list[Gap]]:
        windows = list_windows(session.duration, self.window_seconds, self.stride_seconds)
        segments = session.scorer.combine_scores(
            session.score_spans(windows), windows, top_k, merge=True
        )
        if everywhere:
            return segments, []
        limits = [
            record.static_limits or StaticLimits() for record in session.scorer.records.values()
        ]
        segments, static_spans = remove_static_spans(segments, session, limits, self.window_seconds)
        reasons: dict[GapReason, list[Span]] = {
            "blank": static_spans.blank,
            "frozen": static_spans.frozen,
        }
        return segments, list_gaps(segments, session.duration, reasons.items(), "too_short")
