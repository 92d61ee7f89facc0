"""Parsing of class lists, and normalisation of class names."""

import csv
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from epic_common.config import Task
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import read_text
from epic_common.video.ids import normalize_text
from epic_manifests import workbooks
from epic_manifests.tables import NoHeaderError, read_table

MAX_CLASSES = 10_000
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\ufffe\uffff]")
_INTEGER = re.compile(r"(\d{1,9})(?:[.,]0+)?", re.ASCII)
_NUMBERED_PATTERNS = (
    re.compile(r"(?P<name>.*[^\s,;:=|])[\s,;:=|]+(?P<number>\d{1,9})"),
    re.compile(r"(?P<number>\d{1,9})[.)]?[\s,;:=|]+(?P<name>.+)"),
)
_DELIMITER = re.compile("[,;\t|]")
_MAX_LINE_LENGTH = 300


def parse_class_number(text: str) -> int:
    """Parse a class id. Spreadsheets and pandas write 3 as 3.0 in a column with empty cells."""
    match = _INTEGER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a class number")
    return int(match[1])


@functools.lru_cache(MAX_CLASSES)
def normalize_label(label: str) -> str:
    """Return a key that is equal for all spellings of `label`.

    The key ignores letter case, character width and a trailing full stop. It also ignores control
    characters, which an ELAN file cannot contain.
    """
    printable_label = CONTROL_CHARACTERS.sub("", label)
    return unicodedata.normalize("NFKC", printable_label).casefold().removesuffix(".")


def split_words(name: str) -> set[str]:
    """Return the words of `name` in lower case: "LeftVerb@P1" has "left", "verb" and "p1"."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return {word.casefold() for word in re.findall(r"[^\W_]+", spaced_name)}


def check_class_count(class_count: int, origin: object) -> None:
    """Raise an EpicError that names `origin` if `class_count` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise EpicError(f"{origin}: {class_count:,} classes exceed the limit of {MAX_CLASSES:,}.")


def read_class_list(
    path: Path, task: Task, encoding: str | None, used_labels: Collection[str], notes: list[str]
) -> dict[int, str]:
    """Return the class names by ascending number, from a table or a list with one class per line.

    Args:
        path: The class list.
        task: The task, whose name is accepted as a heading.
        encoding: The text encoding, or None to detect it.
        used_labels: The labels in the annotations. They distinguish the name "step 4" from the name
            "step" with the number 4.
        notes: Receives the warnings.

    Raises:
        EpicError: If the list is empty, ambiguous or too long, or repeats a name or number.
    """
    columns = {
        "id": ("id", f"{task}_id", "class_id", f"{task}_class", "index"),
        "name": (
            *("key", "class_key", "name", "class_name", task, "label", "class"),
            *(f"{task}s", "labels", "classes"),
        ),
    }
    is_text_file = path.suffix.lower() not in workbooks.SUFFIXES
    lines = _read_lines(path, encoding) if is_text_file else []
    try:
        rows = read_table(path, columns, ["name"], encoding)
    except NoHeaderError:
        if not is_text_file:
            raise
        if lines and lines[0].casefold() in columns["id"]:
            raise EpicError(f"{path} has an id column but no name column.") from None
        rows = []
    # In a list with no header, a later line such as "key" or "label" is a class, not a heading.
    header = lines[-len(rows) - 1] if 0 < len(rows) < len(lines) else ""
    is_table = not is_text_file or header in lines[:1] or _DELIMITER.search(header)
    if is_table or header.casefold().removesuffix("s") == task:
        class_names = [row["name"] for _, row in rows]
        class_number_texts = [row["id"] for _, row in rows if "id" in row]
    else:
        class_names, class_number_texts = _parse_plain_list(
            path, lines, {normalize_label(label) for label in used_labels}, notes
        )
    check_class_count(len(class_names), path)
    if not class_names or not all(class_names):
        raise EpicError(f"{path}: a class has no name, or the list is empty.")
    try:
        class_numbers = (
            list(map(parse_class_number, class_number_texts))
            if class_number_texts
            else list(range(len(class_names)))
        )
    except ValueError as error:
        raise EpicError(f"{path}: {error}.") from error
    check_class_count(max(class_numbers) + 1, path)
    for values in (class_names, class_numbers):
        if duplicates := [
            value for value, occurrence_count in Counter(values).items() if occurrence_count > 1
        ]:
            raise EpicError(f"{path} lists {format_truncated_list(duplicates)} more than once.")
    return dict(sorted(zip(class_numbers, class_names, strict=True)))


def _read_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the non-empty lines of `path`, without trailing commas and semicolons."""
    lines = (line.strip().rstrip(",;").strip() for line in read_text(path, encoding).splitlines())
    nonempty_lines = list(filter(None, lines))
    if len(nonempty_lines) > 2 * MAX_CLASSES:  # The margin allows for a header and a title.
        check_class_count(len(nonempty_lines), path)
    return nonempty_lines


def _parse_plain_list(
    path: Path, lines: Sequence[str], used_labels: set[str], notes: list[str]
) -> tuple[list[str], list[str]]:
    """Return the class names in `lines`, which have no header, and their numbers if present."""
    format_error = EpicError(
        f"{path}: expected one class per line, or a table with the columns id and name."
    )
    if max(map(len, lines), default=0) > _MAX_LINE_LENGTH:
        raise format_error
    names = list(map(_unquote_name, lines))
    for pattern in (
        _NUMBERED_PATTERNS if used_labels.isdisjoint(map(normalize_label, names)) else ()
    ):
        matches = list(filter(None, map(pattern.fullmatch, lines)))
        matched_names = [_unquote_name(match["name"]) for match in matches]
        if len(set(matched_names)) == len(lines):
            return matched_names, [match["number"] for match in matches]
    if any("\t" in line for line in lines) or (
        all(map(_DELIMITER.search, lines)) and used_labels.isdisjoint(map(normalize_label, names))
    ):
        raise format_error
    if ambiguous_lines := [line for line in lines if "," in line and not line.startswith('"')]:
        notes.append(
            f"{path} is read as one class per line: the comma in {ambiguous_lines[0]!r} is "
            "part of a name."
        )
    return names, []


def _unquote_name(name: str) -> str:
    """Remove the quotes that a spreadsheet adds to a `name` that contains a comma."""
    (cells,) = csv.reader([name])
    return normalize_text(cells[0] if len(cells) == 1 else name)
