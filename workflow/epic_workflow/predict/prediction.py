"""The result types of a prediction, and their table, JSON and CSV formats."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from tabulate import tabulate

from epic_common.accuracy import get_top_classes
from epic_common.config import TASKS, Prior, Task
from epic_common.spans import Span
from epic_ensemble.combiner import Predictions
from epic_ensemble.predictions import escape_formula

HEADINGS = ("start", "stop", "action", "score", "next")
CSV_HEADINGS = ("start", "stop", "rank", "verb", "noun", "score")

GapReason = Literal["idle", "blank", "frozen", "unrecognized", "too_short"]


@dataclass(frozen=True)
class ActionScore:
    """One candidate action of a segment.

    Attributes:
        verb: The verb's class name, or None if no model scores verbs.
        noun: The noun's class name, or None if no model scores nouns.
        score: The action's probability, from 0 to 1.
    """

    verb: str | None
    noun: str | None
    score: float

    @property
    def name(self) -> str:
        """The verb and the noun, separated by a space."""
        return " ".join(filter(None, (self.verb, self.noun)))


@dataclass(frozen=True)
class PredictedSegment:
    """A time span of a video, with its most probable actions, verbs and nouns.

    Attributes:
        start: The start time, in seconds.
        stop: The stop time, in seconds.
        actions: The `top` most probable actions, in descending order of score.
        verbs: The probabilities of the `top` verbs by name. It is empty if no model scores verbs.
        nouns: The probabilities of the `top` nouns by name. It is empty if no model scores nouns.
        novelty: The segment's PCA reconstruction error, as a multiple of the limit that was
            measured on the training videos. It is None without a timeline model.
        unfamiliar: Whether `novelty` exceeds 1.
    """

    start: float
    stop: float
    actions: list[ActionScore]
    verbs: dict[str, float]
    nouns: dict[str, float]
    novelty: float | None = None
    unfamiliar: bool = False

    @property
    def caption(self) -> str:
        """The name of the top action, followed by "(unfamiliar)" if `unfamiliar` is true."""
        name = self.actions[0].name
        return f"{name} (unfamiliar)" if self.unfamiliar else name

    def format_row(self) -> list[str]:
        """Format the segment as a table row.

        Returns:
            The start, the stop, the caption, the top score, and the other actions with scores.
        """
        top_action, *other_actions = self.actions
        alternatives = ", ".join(f"{action.name} {action.score:.2f}" for action in other_actions)
        return [
            format_timestamp(self.start),
            format_timestamp(self.stop),
            self.caption,
            f"{top_action.score:.2f}",
            alternatives,
        ]


@dataclass(frozen=True)
class Gap:
    """A time span of a timeline that has no predicted action.

    Attributes:
        start: The start time, in seconds.
        stop: The stop time, in seconds.
        reason: "idle" if the timeline model predicts that no action occurs. Any other value means
            that the span was not classified: "blank" or "frozen" for static frames, "unrecognized"
            for unfamiliar frames that resemble no class, and "too_short" for under half a sliding
            window beside static frames.
    """

    start: float
    stop: float
    reason: GapReason


@dataclass(frozen=True)
class Prediction:
    """The result of `Predictor.predict` for one video. `str()` formats it as a table.

    Attributes:
        video: The path of the video file.
        duration: The video's duration, in seconds.
        prior: The prior that re-weighted the actions, or None.
        segments: One segment for each of the requested `times`, in their order, or else the
            timeline's segments in temporal order.
        gaps: The spans of a timeline that `segments` do not cover. It is empty with `times`.
    """

    video: str
    duration: float
    prior: Prior | None
    segments: list[PredictedSegment]
    gaps: list[Gap] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """Convert the prediction to JSON-serialisable values.

        Returns:
            The nested dict that `epic predict --json` prints, with one key for each attribute.
        """
        return asdict(self)

    def as_csv(self) -> str:
        """Format the prediction as a CSV table.

        Returns:
            Text with a header, and one row for each action of each segment. The columns are
            `start`, `stop`, `rank`, `verb`, `noun` and `score`.
        """
        return format_csv([CSV_HEADINGS, *self.iter_csv_rows()])

    def iter_csv_rows(self) -> Iterator[list[object]]:
        """Iterate over the rows of `as_csv`, without the header.

        Yields:
            The start, stop, rank, verb, noun and score of one action. A class name that a
            spreadsheet would evaluate as a formula is escaped.
        """
        for segment in self.segments:
            for rank, action in enumerate(segment.actions, start=1):
                names = (escape_formula(name or "") for name in (action.verb, action.noun))
                yield [segment.start, segment.stop, rank, *names, f"{action.score:.5f}"]

    def __str__(self) -> str:
        if not self.segments:
            return "No action was found."
        return tabulate(
            [segment.format_row() for segment in self.segments], HEADINGS, disable_numparse=True
        )


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text with LF line endings."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def create_predicted_segments(
    spans: list[Span], predictions: Predictions, classes: dict[Task, tuple[str, ...]], top_k: int
) -> list[PredictedSegment]:
    """Return one segment per span, with the `top_k` classes of its row in `predictions`."""
    top_classes = {
        task: get_top_classes(scores, top_k).tolist() for task, scores in predictions.fused.items()
    }
    segments = []
    for row, (start, stop) in enumerate(spans):
        verbs, nouns = (
            {
                classes[task][index]: float(np.exp(predictions.fused[task][row, index]))
                for index in top_classes[task][row]
            }
            if task in top_classes
            else {}
            for task in TASKS
        )
        if predictions.actions:
            ranking = zip(*(column[row].tolist() for column in predictions.actions), strict=True)
            actions = [
                ActionScore(classes["verb"][verb], classes["noun"][noun], float(np.exp(score)))
                for verb, noun, score in ranking
            ]
        else:
            actions = [ActionScore(verb, None, score) for verb, score in verbs.items()]
            actions += [ActionScore(None, noun, score) for noun, score in nouns.items()]
        segments.append(PredictedSegment(round(start, 3), round(stop, 3), actions, verbs, nouns))
    return segments


def format_timestamp(seconds: float) -> str:
    """Format `seconds` as M:SS.ss."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    return f"{minutes}:{hundredths / 100:05.2f}"
