"""Parsing of annotation tables into entries."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from epic_common.config import DataConfig
from epic_common.errors import EpicError, ErrorCollector, format_truncated_list, raise_errors
from epic_common.video.ids import normalize_text
from epic_manifests.entries import LABEL_COLUMNS, Entry, Frame, LabelFile, Time, Timecode
from epic_manifests.headings import get_accepted_headings
from epic_manifests.predicted_labels import STAMP_COLUMN, UNSTAMPED
from epic_manifests.tables import (
    ColumnIndexes,
    NoHeaderError,
    Table,
    normalize_heading,
    open_tables,
)
from epic_manifests.timestamps import parse_frame, parse_milliseconds, parse_time, parse_timestamp

_Rows = list[tuple[int, list[str]]]
# By descending priority: times take precedence over frame numbers.
_SPAN_PARSERS: dict[tuple[str, str], Callable[[str], Time]] = {
    ("start_timestamp", "stop_timestamp"): parse_time,
    ("start_ms", "stop_ms"): parse_milliseconds,
    ("start_timestamp", "duration"): parse_timestamp,
    ("start_frame", "stop_frame"): parse_frame,
}
_CELL_COLUMNS = (*LABEL_COLUMNS, "narration_id", "participant_id", "rater", "split", "prediction")
_HOURLESS_TIME = re.compile(r"[0-5]\d:\d\d([.,]\d+)?")
# The apostrophe that the CSV writer adds so that a spreadsheet does not evaluate a cell.
_QUOTED_FORMULA = re.compile("^'(?=[-=+@])")
_NUMERIC = re.compile(r"\d[\d:;.,]* ?[a-z]{0,3}")
_COLUMN_HINT = 'Map the heading in [data.columns], for example {} = "My heading".'
_TOTAL_LABELS = {"total", "totals", "sum", "grandtotal"}
_MAX_GROUPS = 8
_MIN_SEGMENT_SECONDS = 0.01


def is_annotation_table(path: Path) -> bool:
    """Return whether `path` has an annotation header with at least two recognised columns."""
    try:
        with open_tables(path, get_accepted_headings({}), _list_missing_columns) as tables:
            return any(len(table.column_indexes) > 1 for table in tables)
    except (EpicError, OSError):
        return False


def read_annotation_table(
    path: Path, config: DataConfig, split: str, errors: ErrorCollector
) -> list[LabelFile]:
    """Return the valid rows of the table at `path`, as one `LabelFile` per selected sheet.

    Invalid rows are reported to `errors`. A sheet named `split` has priority over `data.sheets`.
    """
    try:
        columns = get_accepted_headings(config.columns) | {
            "prediction": [{normalize_heading(STAMP_COLUMN)}]
        }
        with open_tables(path, columns, _list_missing_columns, config.encoding) as tables:
            if _has_sheet_per_video(tables, config, split):
                files = [_parse_table(path, table, config, errors) for table in tables]
                return [file._replace(is_video_sheet=True) for file in files]
            selected_tables = _select_sheets(path, tables, config, split)
            return [_parse_table(path, table, config, errors) for table in selected_tables]
    except NoHeaderError as error:
        raise EpicError(f"{error} {_COLUMN_HINT.format('start_timestamp')}") from error


def _list_missing_columns(indexes: ColumnIndexes) -> list[str]:
    """Return the required columns missing from `indexes`: a start and a stop, or a video id."""
    if any(start in indexes and stop in indexes for start, stop in _SPAN_PARSERS):
        return []
    for start, stop in _SPAN_PARSERS:
        if start in indexes or (stop in indexes and stop != "duration"):
            return [stop if start in indexes else start]
    return [] if "video_id" in indexes else ["video_id", "start_timestamp", "stop_timestamp"]


def _has_sheet_per_video(tables: list[Table], config: DataConfig, split: str) -> bool:
    """Return whether there are several sheets, none selected and none with a video column."""
    sheet_names = {normalize_text(table.sheet).casefold() for table in tables}
    has_selected_sheet = not sheet_names.isdisjoint(
        normalize_text(name).casefold() for name in (split, *config.sheets)
    )
    return (
        len(tables) > 1
        and not has_selected_sheet
        and all("video_id" not in table.column_indexes for table in tables)
    )


def _select_sheets(path: Path, tables: list[Table], config: DataConfig, split: str) -> list[Table]:
    """Return the sheet named `split`, or else those in `data.sheets`, or else the only table."""
    if not tables[0].sheet:
        return tables
    table_by_name = {normalize_text(table.sheet).casefold(): table for table in tables}
    if split.casefold() in table_by_name:
        return [table_by_name[split.casefold()]]
    selected_tables = [table_by_name.get(normalize_text(name).casefold()) for name in config.sheets]
    if any(selected_tables) or (len(tables) == 1 and not selected_tables):
        return list(filter(None, selected_tables)) or tables
    raise EpicError(
        f"{path} has labels in the sheets "
        f"{format_truncated_list((repr(table.sheet) for table in tables), 12)}. Set data.sheets to "
        f"the sheets to read, or rename one sheet to {split!r}."
    )


def _parse_table(path: Path, table: Table, config: DataConfig, errors: ErrorCollector) -> LabelFile:
    """Convert the rows of `table` to entries, and report the invalid rows to `errors`."""
    rows = list(table.rows)
    if len(rows) > 2 and _ends_with_total_row(rows):
        rows.pop()

    def is_nonempty_column(index: int) -> bool:
        return any(cells[index].strip() for _, cells in rows)

    # Ignore empty columns: the files of test splits often have label headings with no values.
    nonempty_columns = {
        name: nonempty_indexes
        for name, candidates in table.column_indexes.items()
        if (nonempty_indexes := [*filter(is_nonempty_column, candidates)])
    }
    time_columns = next(
        (
            time_columns
            for time_columns in _SPAN_PARSERS
            if nonempty_columns.keys() >= {*time_columns}
        ),
        None,
    )
    used_columns = {"video_id", *(time_columns or ()), *_CELL_COLUMNS}
    if "verb" in nonempty_columns or "verb_class" in nonempty_columns:
        used_columns.remove("action")
    indexes = {
        name: _get_unique_index(path, table, name, nonempty_columns[name])
        for name in nonempty_columns
        if name in used_columns
    }
    if "action" in indexes and "noun" in indexes and _is_verb_only_action_column(rows, indexes):
        indexes["verb"] = indexes.pop("action")
    unused_indexes = [
        index
        for index, text in enumerate(table.header)
        if text.strip() and index not in indexes.values() and is_nonempty_column(index)
    ]
    if rows and time_columns is None and config.columns.get("start_timestamp") != ("",):
        _check_has_no_times(path, table, rows, indexes, unused_indexes)
    group_columns = [
        index
        for index in unused_indexes
        if "rater" not in indexes and _is_group_column(rows, index)
    ]
    cell_columns = [(name, indexes[name]) for name in _CELL_COLUMNS if name in indexes]
    # `epic predict --csv` prints these two columns, and no stamp to detect edits with.
    has_rank_and_score = {"rank", "score"} <= set(map(normalize_heading, table.header))
    common_cells = {"prediction": UNSTAMPED} if has_rank_and_score else {}
    frame_rate = config.get_frame_rate("table")
    entries = []
    row_errors = []
    media_with_hours = set()
    for line, cells in rows:
        position = table.format_position(line)
        media = (_unescape_formula(cells[indexes["video_id"]]),) if "video_id" in indexes else ()
        times = (
            (
                normalize_text(cells[indexes[time_columns[0]]]),
                normalize_text(cells[indexes[time_columns[1]]]),
            )
            if time_columns
            else None
        )
        if media not in media_with_hours and not (
            times and all(map(_HOURLESS_TIME.fullmatch, times))
        ):
            media_with_hours.add(media)
        try:
            span = _parse_span(time_columns, *times, frame_rate) if time_columns and times else None
            texts = {
                name: _unescape_formula(normalize_text(cells[index]))
                for name, index in cell_columns
            }
            source = table.sheet, *(normalize_text(cells[index]) for index in group_columns)
            entries.append(Entry(position, media, span, texts | common_cells, source))
        except ValueError as error:
            row_errors.append(f"{position}: {error}.")
    with errors.collect_errors():
        raise_errors(f"{path} has invalid rows:", row_errors)
    has_frames = any(not isinstance(time, float) for entry in entries for time in entry.span or ())
    return LabelFile(
        path,
        entries,
        has_video_ids=True,
        hourless_media=frozenset({entry.media for entry in entries} - media_with_hours),
        unused_headings=tuple(normalize_text(table.header[index]) for index in unused_indexes),
        sheet=table.sheet,
        rate_format="table" if frame_rate and has_frames else None,
    )


def _is_group_column(rows: _Rows, column_index: int) -> bool:
    """Return whether `column_index` has 2 to `_MAX_GROUPS` distinct values, each repeated."""
    value_counts = Counter(normalize_text(cells[column_index]) for _, cells in rows)
    return 1 < len(value_counts) <= _MAX_GROUPS and min(value_counts.values()) > 1


def _ends_with_total_row(rows: _Rows) -> bool:
    """Return whether the last row is labelled as a total, and contains the sum of a column."""
    if _TOTAL_LABELS.isdisjoint(map(normalize_heading, rows[-1][1])):
        return False
    for column in zip(*(cells for _, cells in rows), strict=False):
        with suppress(ValueError):
            *values, column_total = (float(cell.replace(",", ".")) for cell in column)
            if column_total and math.isclose(sum(values), column_total, rel_tol=1e-3):
                return True
    return False


def _get_unique_index(path: Path, table: Table, column_name: str, indexes: list[int]) -> int:
    """Return the only item of `indexes`, or raise EpicError if `column_name` is ambiguous."""
    headings = [normalize_text(table.header[index]) for index in indexes]
    if len(set(headings)) < len(headings):
        raise EpicError(f"{path} has the column {headings[0]} twice. Remove the duplicate.")
    if len(headings) > 1:
        raise EpicError(
            f"{path}: {column_name} could be any of the columns {format_truncated_list(headings)}. "
            f"{_COLUMN_HINT.format(column_name)}"
        )
    return indexes[0]


def _is_verb_only_action_column(rows: _Rows, indexes: dict[str, int]) -> bool:
    """Return whether the action column contains only the verb, rather than "verb noun"."""
    pairs = (
        (normalize_text(cells[indexes["action"]]), normalize_text(cells[indexes["noun"]]))
        for _, cells in rows
    )
    return not all(action.endswith(f" {noun}") for action, noun in pairs)


def _check_has_no_times(
    path: Path, table: Table, rows: _Rows, indexes: dict[str, int], unused_indexes: list[int]
) -> None:
    """Raise EpicError if a table without time columns may have times at `unused_indexes`.

    Otherwise, times under unrecognised headings would be ignored, and each row read as an entire
    video.
    """
    numeric_indexes = [
        index
        for index in unused_indexes
        if all(_NUMERIC.fullmatch(normalize_text(row[index])) for _, row in rows[:50])
    ]
    video_ids = {cells[indexes["video_id"]] for _, cells in rows} if "video_id" in indexes else ()
    if len(numeric_indexes) > 1 or len(video_ids) < len(rows):
        headings = format_truncated_list(
            normalize_text(table.header[index]) for index in numeric_indexes
        )
        cause = (
            f"{headings} are numeric" if len(numeric_indexes) > 1 else "a video has several rows"
        )
        raise EpicError(
            f"{path} has no column start_timestamp or stop_timestamp, but {cause}. "
            f"{_COLUMN_HINT.format('start_timestamp')} If each row labels an entire video, set "
            'start_timestamp = "".'
        )


def _parse_span(
    time_columns: tuple[str, str], start_text: str, end_text: str, frame_rate: float | None
) -> tuple[Time, Time]:
    """Parse `start_text` and `end_text`, the cells of `time_columns`, into a start and a stop.

    `frame_rate` is the frame rate of frame numbers and timecodes, or None for the video's.
    """
    start, stop = (
        time._replace(rate=frame_rate) if isinstance(time, Frame | Timecode) else time
        for time in map(_SPAN_PARSERS[time_columns], (start_text, end_text))
    )
    if isinstance(start, float) and isinstance(stop, float):
        stop = round(start + stop, 6) if time_columns[1] == "duration" else stop
        if start_text != end_text and 0 <= stop - start < _MIN_SEGMENT_SECONDS and stop < 1:
            raise ValueError(
                f"{start_text} to {end_text} is too short for a segment in seconds; these may be a "
                "spreadsheet's fractions of a day. Set the cell format to [h]:mm:ss.000, and save "
                "again"
            )
    return start, stop


def _unescape_formula(cell: str) -> str:
    return _QUOTED_FORMULA.sub("", cell)
