"""Labelled intervals of a video, and their validation against the video's duration."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from epic_common.config import TASKS, Task
from epic_common.errors import EpicError, format_truncated_list
from epic_common.spans import UNBOUNDED, Span
from epic_common.video.file import END_TOLERANCE

UNKNOWN_LABEL = -1
"""Label of a class outside the vocabulary. No prediction equals it, so it counts as an error."""


class Segment(NamedTuple):
    """An interval of a video, with its labels.

    `start` and `stop` are in seconds. `verb` and `noun` are class indices, or None if unlabelled.
    """

    id: str
    video_id: str
    participant: str
    start: float
    stop: float
    verb: int | None
    noun: int | None
    label_texts: tuple[str, str] = ("", "")
    """Verb and noun as the label file spells them."""
    visible_span: Span = UNBOUNDED
    """Span that the segment's context can include. The rest of the video is in another split."""

    def is_visible(self, time: float) -> bool:
        """Return whether the segment's context can include the frame at `time`, in seconds."""
        return self.visible_span[0] <= time < self.visible_span[1]

    def get_label(self, task: Task) -> int | None:
        return self.verb if task == "verb" else self.noun

    def get_class_name(self, task: Task, classes: Sequence[str]) -> str:
        """Return the class name for `task`, or the label file's text if it is not in `classes`."""
        label = self.get_label(task)
        if label is None or label == UNKNOWN_LABEL:
            return self.label_texts[TASKS.index(task)]
        return classes[label]

    @property
    def key(self) -> str:
        """Identifier made of the video id and the times, which is independent of `id`."""
        return f"{self.video_id}@{self.start:.3f}-{self.stop:.3f}"


def create_video_segment(video_id: str, duration: float) -> Segment:
    """Return an unlabelled segment that covers a whole video of `duration` seconds."""
    return Segment("(the whole video)", video_id, "", 0, duration, None, None)


def estimate_duration(segments: Iterable[Segment]) -> float:
    """Return the latest stop of `segments`, a lower bound on their video's duration."""
    return max(segment.stop for segment in segments)


def clamp_segments(segments: Iterable[Segment], duration: float) -> list[Segment]:
    """Return `segments` with each stop limited to `duration`, the video's length in seconds.

    Raises:
        EpicError: If a segment starts after the video, or stops over `END_TOLERANCE` after it.
    """
    segments = list(segments)
    out_of_range_segments = [
        f"{segment.id} ({segment.stop:.2f} s)"
        for segment in segments
        if segment.stop > duration + END_TOLERANCE or segment.start >= duration
    ]
    if out_of_range_segments:
        raise EpicError(
            f"the video lasts {duration:.2f} s, and these segments end after it: "
            f"{format_truncated_list(out_of_range_segments)}. Correct their times, or check that "
            "the video is not truncated. Frames or milliseconds require a heading such as "
            "start_frame or start_ms."
        )
    return [
        segment._replace(stop=duration) if segment.stop > duration else segment
        for segment in segments
    ]
