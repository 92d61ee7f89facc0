"""The raw entries of a label file, which every label reader returns."""

from pathlib import Path
from typing import Literal, NamedTuple

from epic_common.config import RateFormat

LABEL_COLUMNS = ("verb", "noun", "action", "verb_class", "noun_class")


class Frame(NamedTuple):
    """The time at which a frame appears, as a zero-based frame number."""

    number: int
    rate: float | None = None
    """The constant frame rate of `number`. If None, `number` indexes the video's actual frames."""
    on_player_clock: bool = False
    """Whether frame 0 is at a player's 0:00, which may precede the video's first frame."""


class Timecode(NamedTuple):
    """A SMPTE timecode, whose conversion to seconds requires a frame rate."""

    seconds: int
    frames: int
    drops_frames: bool
    rate: float | None = None
    """The frame rate of the timecode. If None, the video's frame rate applies."""


Time = float | Frame | Timecode
"""A time in a video. A float is in seconds."""


class Entry(NamedTuple):
    """One labelled segment as written in its file."""

    position: str
    """The position of the entry in its file, such as "line 12" or "annotation a7"."""
    media: tuple[str, ...]
    """The names or paths that the file gives for the video, most reliable first. Paths may be from
    another computer. If empty, the video has the same name as the label file."""
    span: tuple[Time, Time] | None
    """The start and the exclusive stop. None means the entire video."""
    cells: dict[str, str]
    """The values of the columns that the file has, among "verb", "noun", "action", "verb_class",
    "noun_class", "narration_id", "participant_id", "rater", "split" and "prediction"."""
    source: tuple[str, ...] = ()
    """The names of the entry's section of the file, such as its tier, observation or sheet."""


class StatedRange(NamedTuple):
    """A span of video that a file declares as labelled or ignored.

    A video with no labelled range counts as fully labelled.
    """

    media: tuple[str, ...]
    span: tuple[Time, Time]
    kind: Literal["labelled", "ignored", "extent"] = "labelled"
    """The range's type. An "extent" spans per-frame labels, and must match the video's length."""
    source: str = ""
    """The name in `Entry.source` of the entries that the range applies to, or empty for all."""


class LabelFile(NamedTuple):
    """The entries of one label file, or of one tree of class directories."""

    path: Path
    entries: list[Entry]
    has_video_ids: bool = False
    """Whether relative media paths are video ids, rather than a labelling tool's internal paths."""
    hourless_media: frozenset[tuple[str, ...]] = frozenset()
    """The media whose times all have the spreadsheet format mm:ss.0, which drops the hours."""
    unused_headings: tuple[str, ...] = ()
    """The headings of the columns that were not read."""
    ranges: tuple[StatedRange, ...] = ()
    sheet: str = ""
    """The name of the workbook sheet, which may also be the name of the video."""
    is_video_sheet: bool = False
    """Whether the sheet was read only on the assumption that it is named after its video."""
    rate_format: RateFormat | None = None
    """The file's format, if its times depend on `data.frame_rate`."""
    infers_frames: bool = False
    """Whether integer times were read as frame numbers, without a heading that gives the unit."""
    background_names: frozenset[str] = frozenset()
    """The per-frame labels that were read as background (no action)."""
