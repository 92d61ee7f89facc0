"""Types and helpers shared by all readers, which produce annotations on named tiers."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from epic_common.config import DataConfig, RateFormat
from epic_common.errors import EpicError
from epic_common.files import read_text
from epic_common.video.ids import normalize_text
from epic_manifests import tables
from epic_manifests.entries import Frame, StatedRange
from epic_manifests.timestamps import parse_timestamp

Span = tuple[float, float] | tuple[Frame, Frame]


class Annotation(NamedTuple):
    """A text on one tier, over one time span of a video."""

    location: str
    tier: str
    text: str
    media: tuple[str, ...]
    span: Span | str
    """The time span, or an error message that is reported only if the tier is selected."""
    participant: str = ""
    link: str = ""
    """The key shared by annotations that the tool links, such as a behaviour and its modifier."""
    source: tuple[str, ...] = ()
    """The names of the observation or annotator, if the file has several."""
    rater: str = ""
    split: str = ""


class FrameRun[T](NamedTuple):
    """Consecutive frames with the same labels. `stop` is exclusive."""

    start: int
    stop: int
    location: str
    labels: T


def merge_run[T](runs: list[FrameRun[T]], run: FrameRun[T]) -> None:
    """Extend `runs[-1]` to `run.stop` if they overlap or abut, or else append `run`."""
    if runs and runs[-1].stop >= run.start:
        runs[-1] = runs[-1]._replace(stop=run.stop)
    else:
        runs.append(run)


@dataclass
class Export:
    """The state of a reader: an export's path and config, and the results collected so far."""

    path: Path
    config: DataConfig
    warnings: list[str]
    annotations: list[Annotation] = field(default_factory=list)
    tiers: set[str] = field(default_factory=set)
    """The names of all tiers in the file, including the empty ones."""
    main_tier: str = ""
    """The tier that the others describe, in a tool that has one."""
    errors: list[str] = field(default_factory=list)
    skipped: defaultdict[tuple[str, str], list[str]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The locations of skipped items, keyed by (item type, reason) for the warning text."""
    common_cells: dict[str, str] = field(default_factory=dict)
    """The cells that are added to every entry."""
    has_fixed_tiers: bool = False
    """Whether to ignore `data.columns`, which is then meant for the project's other files."""
    # These are copied to the corresponding fields of `LabelFile`.
    ranges: list[StatedRange] = field(default_factory=list)
    background_names: set[str] = field(default_factory=set)
    rate_format: RateFormat | None = None
    infers_frames: bool = False
    has_video_ids: bool = False

    def use_frame_rate(self, rate_format: RateFormat) -> float | None:
        """Return the config's rate for `rate_format`, and record that the times depend on it."""
        if rate := self.config.get_frame_rate(rate_format):
            self.rate_format = rate_format
        return rate

    def add_action(
        self, location: str, text: str, media: tuple[str, ...], span: Span, split: str = ""
    ) -> None:
        """Add an annotation on the tier "action", for a format that has no tiers."""
        self.add_annotation(Annotation(location, "action", text, media, span, split=split))

    def read_text(self) -> str:
        """Return the file's content, decoded according to `config.encoding`."""
        return read_text(self.path, self.config.encoding)

    def add_annotation(self, annotation: Annotation) -> None:
        """Append `annotation` with its texts normalised. Raise `EpicError` above `MAX_ROWS`."""
        if len(self.annotations) >= tables.MAX_ROWS:
            raise EpicError(f"{self.path} exceeds the limit of {tables.MAX_ROWS:,} annotations.")
        tier, text, participant = map(
            normalize_text, (annotation.tier, annotation.text, annotation.participant)
        )
        self.tiers.add(tier)
        self.annotations.append(annotation._replace(tier=tier, text=text, participant=participant))

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Record a `ValueError` from the block in `errors`, under `location`, and suppress it."""
        try:
            yield
        except ValueError as error:
            self.errors.append(f"{location}: {str(error).rstrip('.')}.")

    def resolve_path(self, path: str) -> str:
        """Resolve `path` against the export's directory. An absolute path is returned unchanged."""
        if re.match(r"[/\\]|[A-Za-z]:", path):
            return path
        return os.path.normpath(self.path.absolute().parent / path.replace("\\", "/"))


class Format(NamedTuple):
    """An export format, with the functions that detect and read it."""

    tool: str
    name: str
    suffixes: tuple[str, ...]
    matches_head: Callable[[str], object]
    """The predicate that detects the format from the first characters of a file."""
    read: Callable[[Export], None]
    has_tiers: bool = True


def parse_seconds(text: str) -> float:
    """Parse a timestamp or a plain number of seconds, such as a negative offset or a Unix time."""
    return float(text) if re.fullmatch(r"-?\d+(\.\d*)?", text) else parse_timestamp(text)


def get_url_paths(url: str) -> tuple[str, ...]:
    """Return the unquoted and the raw path of `url`, as tools do not always escape a `%`."""
    if re.match(r"https?://", url, re.IGNORECASE):
        url = re.split(r"[?#]", url)[0]
    path = re.sub(r"^(file:/*(?=[A-Za-z]:)|file:(//(?=/))?|[a-z][\w+-]+:/(?=/))", "", url)
    return tuple(dict.fromkeys([unquote(path), path])) if path else ()
