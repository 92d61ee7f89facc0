"""Detection of the label files that `epic predict --out` wrote, and of edits to them.

Each written file has a stamp: a digest of its labels. Labels that still match their stamp are
unreviewed, even if the file has been copied or saved in another format.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from epic_common.errors import EpicError
from epic_common.files import compute_digest, compute_file_digest, read_text
from epic_common.stores.artifacts import Record
from epic_common.video.ids import normalize_text
from epic_manifests.vocabulary import normalize_label

RECORD_DIRECTORY = ".epic"
STAMP_COLUMN = "prediction_stamp"
UNSTAMPED = "model"
"""The placeholder stamp of model output in which an edit cannot be detected."""
_EDITABLE_FILES = (("csv", ".csv"), ("eaf", ".eaf"), ("csv", ".xlsx"), ("csv", ".tsv"))
_NON_EDITABLE_FILES = (("json", ".json"), ("vtt", ".vtt"))


class _Action(BaseModel):
    verb: str | None
    noun: str | None


class _Segment(BaseModel):
    start: float
    stop: float
    actions: list[_Action]


class _Prediction(BaseModel):
    segments: list[_Segment]


class WrittenTimeline(Record):
    """The fields of a record in `--out/.epic` that describe the written prediction and files."""

    FORMAT = "epic-timeline"
    VERSION = 2

    prediction: _Prediction
    files: dict[str, str] = {}

    @property
    def stamp(self) -> str:
        return compute_stamp(
            (segment.start, segment.stop, [segment.actions[0].verb, segment.actions[0].noun])
            for segment in self.prediction.segments
        )

    def is_edited(self, path: Path) -> bool:
        """Return whether the content of `path` differs from its recorded digest."""
        return compute_file_digest(path) != self.files.get(path.suffix[1:])


def compute_stamp(labels: Iterable[tuple[float, float, Sequence[str | None]]]) -> str:
    """Return the digest of one video's labels, each a start, a stop and its class names."""

    def round_to_deciseconds(time_seconds: float) -> int:
        # A spreadsheet saves times as mm:ss.0, which must not count as an edit.
        return (round(1000 * time_seconds) + 50) // 100

    rows = (
        [
            round_to_deciseconds(start),
            round_to_deciseconds(stop),
            [normalize_label(normalize_text(name)) for name in names if name],
        ]
        for start, stop, names in labels
    )
    # The prefix keeps a spreadsheet from reading a digest such as 12e34 as a number.
    return f"{UNSTAMPED}-{compute_digest(sorted(rows))}"


def read_written_timeline(path: Path) -> WrittenTimeline | None:
    """Return the record of a file in an `--out` directory, or None for any other file."""
    record_path = _find_record(path)
    return WrittenTimeline.from_json(read_text(record_path), record_path) if record_path else None


def list_versions(path: Path) -> list[Path]:
    """Return the files of all formats of the timeline at `path`, or [] outside `--out`."""
    if not (record_path := _find_record(path)):
        return []
    root = record_path.parent.parent
    candidates = (
        root / format_directory / f"{path.stem}{suffix}"
        for format_directory, suffix in (*_EDITABLE_FILES, *_NON_EDITABLE_FILES)
    )
    return list(filter(Path.is_file, candidates))


def select_version(paths: Sequence[Path], notes: list[str]) -> Path | None:
    """Return the version of one timeline to read, or None if no version is readable.

    An edited version has priority, even if it is not among `paths`, the versions that a split
    lists.

    Raises:
        EpicError: If several versions were edited, and `paths` does not select one of them.
    """
    record = read_written_timeline(paths[0])
    assert record is not None
    edited_paths = list(filter(record.is_edited, list_versions(paths[0])))
    readable_paths = [
        path for path in edited_paths if (path.parent.name, path.suffix) in _EDITABLE_FILES
    ]
    preferred_paths = [path for path in readable_paths if path in paths] or readable_paths
    if len(preferred_paths) > 1:
        raise EpicError(
            f"{preferred_paths[0]} and {preferred_paths[1]} are versions of one timeline, and "
            "both were edited. Delete the outdated file."
        )
    unedited_paths = [path for path in paths if (path.parent.name, path.suffix) in _EDITABLE_FILES]
    selected_path = next(iter(preferred_paths or unedited_paths), None)
    if selected_path and selected_path not in paths:
        notes.append(f"{selected_path} was edited, so it is read instead of {paths[0]}.")
    notes += [
        f"{path} was edited, but is not read." for path in edited_paths if path != selected_path
    ]
    return selected_path


def _find_record(path: Path) -> Path | None:
    """Return the path of the record in `--out/.epic` for `path`, or None if there is none."""
    if path.parent.name not in dict((*_EDITABLE_FILES, *_NON_EDITABLE_FILES)):
        return None
    record_path = path.parent.parent / RECORD_DIRECTORY / f"{path.stem}.json"
    return record_path if record_path.is_file() else None
