"""Reader for ELAN's tab-delimited text: a row for each annotation, or a column for each tier."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from epic_common.errors import EpicError
from epic_common.files import VIDEO_SUFFIXES
from epic_common.video.ids import normalize_text
from epic_manifests.timestamps import parse_timestamp
from epic_manifests.tools.base import Annotation, Export, Format, get_url_paths
from epic_manifests.tools.documents import TEXT_SUFFIXES, parse_delimited
from epic_manifests.tools.elan import LinkedMedia, select_video

# The time formats, in the order of their columns: clock, seconds, milliseconds and timecode.
_TIME_PATTERNS = {
    "c": re.compile(r"\d+:\d\d:\d\d([.,]\d+)?"),
    "s": re.compile(r"\d+[.,]\d+"),
    "m": re.compile(r"\d+"),
    "f": re.compile(r"(\d{1,3}):(\d\d):(\d\d)[:;](\d\d)"),
}
_TYPE_BY_FORMAT = {"hh:mm:ss.ms": "c", "ss.msec": "s", "msec": "m"}
_FORMAT_SUFFIX = r" ?- ?(hh:mm:ss\.ms|ss\.msec|msec|[^,;\t\"]{0,20}(?:PAL|NTSC)[^,;\t\"]{0,20})"
_TIME_HEADING = re.compile(rf"(?i)(begin time|end time|duration)|(.{{1,40}}?){_FORMAT_SUFFIX}")
_HEADER = re.compile(
    rf"(?im)^(?:\"?(?:tier(?: name)?|participant)\"?[,;\t] ?){{0,2}}"
    rf"\"?(?:begin time|[\w ]{{0,40}}{_FORMAT_SUFFIX})\"? ?(?P<delimiter>[,;\t]).*"
)
# With commas, only ELAN's quotes or empty participant distinguish it from a headerless table.
_ROW_PATTERNS = {
    "\t": re.compile(r'([^\t]*\t){0,2}("?\d[\d:.,]*"?\t){2}'),
    ",": re.compile(r'(("[^"]*",){1,2}|[^,]+,,)("?\d[\d:.]*"?,){2}'),
    ";": re.compile(r'(("[^"]*";){1,2}|[^;]+;;)("?\d[\d:.,]*"?;){2}'),
}
_MEDIA_LINE = re.compile(r'"?#(.+?) -- offset: (-?\d{1,15})')
_FILE_SUFFIXES = (".eaf", *VIDEO_SUFFIXES)
_MIN_DURATION_MS = 100
_NTSC_RATE = 29.97


class _Row(NamedTuple):
    line: int
    cells: list[str]
    media: tuple[str, ...]


class _Layout(NamedTuple):
    """The role of each column of a text export."""

    time_columns: dict[str, tuple[int, str]]
    """The column index and type of at least two of "begin", "end" and "duration"."""
    text_columns: dict[int, str]
    """The tier of each text column. An empty name means the tier in the row's `tier_column`."""
    tier_column: int | None = None
    participant_column: int | None = None
    timecode_system: str = ""


def _detect_delimiter(text: str) -> str | None:
    """Return the delimiter of `text`, or None if `text` is not detected as an ELAN export."""
    lines = [line for line in re.split(r"[\r\n]+", text[: 2**16]) if line.strip(' \t,;"')][:30]
    if header := _HEADER.search("\n".join(lines)):
        is_table = re.search(r'(?i)[,;\t] ?"?(video([ _]?id)?|split)"?([,;\t]|$)', header[0])
        return None if is_table else header["delimiter"]
    rows = (line for line in lines if not re.search(r'^"?#|^[^\t]*\.eaf"?\s*$', line))
    if first_row := next(rows, ""):
        return next(
            (delimiter for delimiter, pattern in _ROW_PATTERNS.items() if pattern.match(first_row)),
            None,
        )
    return "\t" if any(map(_MEDIA_LINE.match, lines)) else None


def _parse_rows(export: Export) -> tuple[list[str], list[_Row]]:
    """Return the header, which may be empty, and the data rows.

    A row's media comes from the media or file line above it, and from its file name cells.
    """
    text = export.read_text()
    delimiter = _detect_delimiter(text) or "\t"
    header: list[str] = []
    rows: list[_Row] = []
    media: tuple[str, ...] = ()
    linked_media: list[LinkedMedia] = []
    for line, cells in parse_delimited(text, delimiter):
        if match := _MEDIA_LINE.match(cells[0]):
            linked_media.append(LinkedMedia(get_url_paths(match[1]), int(match[2])))
        elif cells[0].lower().endswith(".eaf") and not any(cells[1:]):
            media, linked_media = (cells[0].lstrip("#")[:-4],), []
        elif not header and len(rows) < 30 and _HEADER.match("\t".join(cells)):
            header = cells
            rows = []
        elif cells != header and not (cells[0].startswith("#") and not any(cells[1:])):
            if linked_media:
                media = _get_video_paths(linked_media, export)
                linked_media = []
            rows.append(_create_row(line, cells, media))
    return header, rows


def _create_row(line: int, cells: list[str], media: tuple[str, ...]) -> _Row:
    """Return a row with the file names in `cells` moved to its media, as they are not labels.

    ELAN writes the full path after the file name, so later cells take priority.
    """
    file_cells = {
        index: cell for index, cell in enumerate(cells) if cell.lower().endswith(_FILE_SUFFIXES)
    }
    data_cells = ["" if index in file_cells else cell for index, cell in enumerate(cells)]
    if file_cells and not any(data_cells[min(file_cells) :]):
        del data_cells[min(file_cells) :]
    paths = (re.sub(r"(?i)\.eaf$", "", cell) for cell in reversed(file_cells.values()))
    return _Row(line, data_cells, (*media, *paths))


def _get_video_paths(linked_media: list[LinkedMedia], export: Export) -> tuple[str, ...]:
    """Return the selected video's paths, or raise `ValueError` if it has a time offset."""
    if (video := select_video(linked_media, export)).origin:
        raise ValueError(
            f"the video has an offset of {video.origin} ms, and the export does not specify "
            "whether the times include the offset. Use the .eaf file"
        )
    return video.paths


def _infer_column_type(rows: list[_Row], column: int) -> str:
    """Return the most frequent type in `column`: a key of `_TIME_PATTERNS`, or "t" for text."""
    counts = Counter(
        next(
            (
                cell_type
                for cell_type, pattern in _TIME_PATTERNS.items()
                if pattern.fullmatch(_get_cell(row, column))
            ),
            "t",
        )
        for row in rows
    )
    if counts["s"]:  # A spreadsheet saves 2.0 as 2.
        counts["s"] += counts.pop("m", 0)
    return max(counts, key=lambda cell_type: (counts[cell_type], cell_type != "t"))


def _get_cell(row: _Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


def _parse_header_layout(header: list[str], rows: list[_Row]) -> _Layout:
    """Return the layout that `header` describes. Infer missing time formats from `rows`."""
    headings = [name.lower() for name in header]
    groups: list[list[tuple[int, str, str]]] = []
    timecode_system = ""
    for column, name in enumerate(headings):
        if not (match := _TIME_HEADING.fullmatch(name)):
            if groups:
                break
            continue
        cell_type = (
            _TYPE_BY_FORMAT.get(match[3], "f")
            if match[3]
            else _infer_column_type(rows[:1000], column)
        )
        timecode_system = match[3] or "" if cell_type == "f" else timecode_system
        # ELAN names every PAL-50 column "Begin Time", so the order of formats delimits the groups.
        if (
            not groups
            or not match[3]
            or "csmft".index(cell_type) <= "csmft".index(groups[-1][-1][1])
        ):
            groups.append([])
        groups[-1].append((column, cell_type, (match[1] or match[2]).split(" ")[0]))
    roles = [group[0][2] for group in groups]
    if len(set(roles) & {"begin", "end", "duration"}) < len(roles):
        roles = ["begin", "end", "duration"]
    if not 2 <= len(groups) <= 3:
        raise ValueError("the file must have a begin time and an end time. Export it with both")
    time_columns = {role: group[0][:2] for role, group in zip(roles, groups, strict=False)}
    text_columns = {
        index: normalize_text(header[index]) for index in range(groups[-1][-1][0] + 1, len(header))
    }
    tier_column = next(
        (index for index, name in enumerate(headings) if name in ("tier", "tier name")), None
    )
    participant_column = headings.index("participant") if "participant" in headings else None
    text_columns = {
        index: name or f"column {index + 1}"
        for index, name in text_columns.items()
        if index != participant_column
    }
    if tier_column is not None and text_columns.keys() - {tier_column}:
        text_columns.pop(tier_column, None)
        text_columns[min(text_columns)] = ""
    return _Layout(time_columns, text_columns, tier_column, participant_column, timecode_system)


def _iter_candidate_layouts(rows: list[_Row]) -> Iterator[_Layout]:
    """Yield the possible layouts of `rows` that have no header, the most likely first."""
    column_count = min(max(len(row.cells) for row in rows), 100)
    cell_types = "".join(_infer_column_type(rows[:1000], column) for column in range(column_count))
    # A participant's name or a label may be a number too, so durations are checked by the caller.
    for time_count, prefix_length in itertools.product((3, 2), (2, 1, 0)):
        if match := re.match(
            rf"[tm]{{{prefix_length}}}(cs?m?f?|sm?f?|mf?|f)\1{{{time_count - 1}}}.", cell_types
        ):
            starts = range(prefix_length, match.end(), len(match[1]))
            roles = ("begin", "end", "duration")[:time_count]
            time_columns = {
                role: (index, cell_types[index]) for role, index in zip(roles, starts, strict=False)
            }
            text_columns = {
                index: f"column {index + 1}" for index in range(match.end() - 1, column_count)
            }
            if prefix_length:
                text_columns[match.end() - 1] = ""
            yield _Layout(
                time_columns,
                text_columns,
                0 if prefix_length else None,
                1 if prefix_length == 2 else None,
            )


def _infer_layout(rows: list[_Row], export: Export) -> _Layout:
    """Return the first candidate layout whose durations, if any, match its begin and end times."""
    for layout in _iter_candidate_layouts(rows):
        if "duration" not in layout.time_columns:
            return layout
        sampled_times = [_try_parse_times(row, layout, export) for row in rows[:1000]]
        consistent_times = [
            times
            for times in sampled_times
            if times and abs(times["end"] - times["begin"] - times["duration"]) < 0.11
        ]
        if 2 * len(consistent_times) >= len(sampled_times):
            return layout
    raise ValueError("the begin and end time columns cannot be detected. Export it with both")


def _try_parse_times(row: _Row, layout: _Layout, export: Export) -> dict[str, float]:
    """Return the result of `_parse_times`, or an empty dict if `row` has an invalid time."""
    try:
        return _parse_times(row, layout, export)
    except ValueError:
        return {}


def _parse_times(row: _Row, layout: _Layout, export: Export) -> dict[str, float]:
    """Return the times of `row` in seconds, keyed by "begin", "end" or "duration"."""
    times = {}
    for role, (column, cell_type) in layout.time_columns.items():
        text = _get_cell(row, column)
        if cell_type in "mf" and not _TIME_PATTERNS[cell_type].fullmatch(text):
            raise ValueError(f"{text[:40]!r} does not match its column's time format")
        if cell_type == "f":
            times[role] = _parse_timecode(text, layout.timecode_system, export)
        else:
            times[role] = float(text) / 1000 if cell_type == "m" else parse_timestamp(text)
    return times


def _parse_timecode(text: str, timecode_system: str, export: Export) -> float:
    """Convert `text` to seconds at the rate of `timecode_system` or `data.frame_rate`.

    ELAN computes timecodes from milliseconds, at a rate that may differ from the video's.
    """
    system_rate = _NTSC_RATE if "ntsc" in timecode_system else 50 if "50" in timecode_system else 25
    frame_rate = system_rate if timecode_system else round(export.use_frame_rate("elan") or 0, 2)
    if frame_rate not in (25, 50, _NTSC_RATE):
        raise EpicError(
            f"{export.path} has timecodes with an unspecified frame rate. Set data.frame_rate to "
            f"25 for PAL, 50 for PAL-50 or {_NTSC_RATE} for NTSC, or export it with times in "
            "seconds."
        )
    hours, minutes, seconds, frames = map(int, re.split("[:;]", text))
    if minutes > 59 or seconds > 59 or frames >= round(frame_rate):
        raise ValueError(f"{text!r} is not a timecode at {frame_rate:g} fps")
    minutes += 60 * hours
    dropped_frames = 2 * (minutes - minutes // 10) if frame_rate == _NTSC_RATE else 0
    return round(
        ((minutes * 60 + seconds) * round(frame_rate) + frames - dropped_frames) / frame_rate, 6
    )


def _read_rows(export: Export) -> None:
    header, rows = _parse_rows(export)
    if not rows:
        return
    layout = _parse_header_layout(header, rows) if header else _infer_layout(rows, export)
    export.tiers.update(filter(None, layout.text_columns.values()) if header else ())
    max_duration = 0.0
    for row in rows:
        with export.collect_errors(location := f"line {row.line}"):
            times = _parse_times(row, layout, export)
            start = times["begin"] if "begin" in times else times["end"] - times["duration"]
            stop = times["end"] if "end" in times else start + times["duration"]
            span = (round(start, 6), round(stop, 6))
            max_duration = max(max_duration, stop - start)
            if header and any(row.cells[len(header) :]):
                raise ValueError(
                    f"the row has {len(row.cells)} cells, but the header has {len(header)}"
                )
            for column, cell in enumerate(row.cells):
                if (tier := layout.text_columns.get(column)) == "" or (tier and cell):
                    text = re.sub(r" ?\[a\d+\]$", "", cell)  # ELAN can add an annotation's id.
                    tier = tier or _get_cell(row, layout.tier_column)
                    export.add_annotation(
                        Annotation(
                            location,
                            tier,
                            text,
                            row.media,
                            span,
                            _get_cell(row, layout.participant_column),
                        )
                    )
    if (
        all(cell_type == "m" for _, cell_type in layout.time_columns.values())
        and 0 < max_duration < _MIN_DURATION_MS / 1000
    ):
        raise ValueError(
            "integer times are read as milliseconds, so every segment is shorter than "
            f"{_MIN_DURATION_MS} ms. If the times are seconds, add a decimal point, as in 2.0"
        )


TEXT = Format("ELAN", "tab-delimited text", TEXT_SUFFIXES, _detect_delimiter, _read_rows)
