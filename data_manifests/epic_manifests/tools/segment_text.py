"""Reader for text with `start stop label` on each line, such as JIGSAWS' transcriptions."""

import itertools
import re

from epic_manifests.entries import Frame
from epic_manifests.timestamps import parse_frame, parse_milliseconds, parse_timestamp
from epic_manifests.tools.base import Export, Format, Span
from epic_manifests.tools.documents import TEXT_SUFFIXES, check_row_count

_TIME = r'"?(\d[\d:]*(?:[.,]\d+)?)"?'
_ROW = re.compile(rf"{_TIME}( +|\t| *[,;] *){_TIME}(?: +|\t| *[,;] *)(.+?)[\s,;]*")
_HEADER = re.compile(r"(?i)#? *(start|begin)\S* +(stop|end)\S* +\S.*")
# JIGSAWS records each trial with two cameras.
_CAMERA_SUFFIXES = ("", "_capture1", "_capture2")


def _parse_row(line: str) -> tuple[str, str, str, str] | None:
    """Return the start, delimiter, stop and label of `line`, or None if it is not a segment."""
    if not (match := _ROW.fullmatch(line)):
        return None
    start, delimiter, stop, label = match.groups()
    # A row with several numbers in the label field is numeric data, not a segment.
    is_label = label.isdecimal() or re.search(r"[^\d\s.,;:eE+-]", label)
    return (start, delimiter, stop, label.strip('"')) if is_label else None


def _has_inclusive_frames(rows: list[tuple[str, str, str, str]]) -> bool:
    """Return whether most starts equal the previous stop + 1, which implies inclusive frames."""
    if not all(start.isdecimal() and stop.isdecimal() for start, _, stop, _ in rows):
        return False
    gaps = [
        int(next_row[0]) - int(previous_row[2])
        for previous_row, next_row in itertools.pairwise(rows)
    ]
    return 2 * gaps.count(1) > len(gaps)


def _is_segment_text(head: str) -> bool:
    lines = [line.strip() for line in head.split("\n")[:30] if line.strip(" ,;\t")]
    lines = [line for line in lines if not (line.startswith("#") or _HEADER.fullmatch(line))]
    rows = list(filter(None, map(_parse_row, lines)))
    if not rows or not _parse_row(lines[0]) or 2 * len(rows) <= len(lines):
        return False
    # Tab-delimited rows also match ELAN's text, whose integers are milliseconds.
    return rows[0][1] != "\t" or _has_inclusive_frames(rows)


def _read_rows(export: Export) -> None:
    """Add a segment for each line. If the header has no unit, integer times are frames."""
    lines = export.read_text().splitlines()
    check_row_count(len(lines))
    header = ""
    rows = {}
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        if _HEADER.fullmatch(line):
            header = line.lower()
        elif row := _parse_row(line):
            rows[f"line {line_number}"] = row
        elif line.strip(",;") and not line.startswith("#"):
            export.errors.append(f"line {line_number}: {line[:60]!r} is not `start stop label`.")
    times = [time for start, _, stop, _ in rows.values() for time in (start, stop)]
    unit = _get_stated_unit(header)
    uses_frame_numbers = unit == "frames" or (not unit and all(map(str.isdecimal, times)))
    frame_rate = export.use_frame_rate("text") if uses_frame_numbers else None
    export.infers_frames = uses_frame_numbers and not unit
    frame_offset = int(uses_frame_numbers and not any(time.strip("0") == "" for time in times))
    boundaries = [
        (previous_row[2], next_row[0])
        for previous_row, next_row in itertools.pairwise(rows.values())
    ]
    # If most starts equal the previous stop, stops are exclusive and frames are 0-based.
    is_half_open = 2 * sum(stop == start for stop, start in boundaries) > len(boundaries)
    media = tuple(export.resolve_path(export.path.stem + suffix) for suffix in _CAMERA_SUFFIXES)
    parse_time = parse_milliseconds if unit == "milliseconds" else parse_timestamp
    for location, (start, _, stop, label) in rows.items():
        with export.collect_errors(location):
            span: Span
            if uses_frame_numbers:
                start_frame = parse_frame(start).number
                stop_frame = parse_frame(stop).number
                if not is_half_open:
                    start_frame = start_frame - frame_offset
                    stop_frame = stop_frame - frame_offset + 1
                span = Frame(start_frame, frame_rate), Frame(stop_frame, frame_rate)
            else:
                span = parse_time(start), parse_time(stop)
            export.add_action(location, label, media, span)


def _get_stated_unit(header: str) -> str:
    """Return the time unit that `header` names, or "" if it names none."""
    for unit, pattern in {
        "frames": "frame",
        "milliseconds": r"[_(](ms|msec)\b",
        "seconds": r"[_(](s|sec|seconds)\b",
    }.items():
        if re.search(pattern, header):
            return unit
    return ""


TEXT = Format("JIGSAWS", "`start stop label`", TEXT_SUFFIXES, _is_segment_text, _read_rows, False)
