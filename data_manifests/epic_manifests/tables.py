"""Detection of the header, delimiter and columns of CSV, TSV and Excel tables."""

import csv
import functools
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import read_text
from epic_common.video.ids import normalize_text
from epic_manifests import workbooks
from epic_manifests.workbooks import Rows

log = logging.getLogger("epic.data")

MAX_ROWS = 2_000_000
SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_HEADER_SEARCH_ROWS = 30
_DELIMITERS = ",;\t|"

Row = tuple[int, dict[str, str]]
ColumnIndexes = dict[str, list[int]]
"""The indexes of the matching headings, by canonical column name."""
HeadingSets = Mapping[str, Sequence[set[str]]]
"""The sets of normalised headings of each column name, by descending priority."""
ColumnCheck = Callable[[ColumnIndexes], list[str]]
"""A function that returns the required columns missing from a candidate header."""


class NoHeaderError(EpicError):
    """The error raised if none of the first rows has the required headings."""


class Table(NamedTuple):
    """The header and data rows of a text table or workbook sheet."""

    sheet: str
    """The sheet name in a workbook, otherwise empty."""
    header: list[str]
    column_indexes: ColumnIndexes
    rows: Rows
    """The rows below the header, each padded to at least the header's length."""

    def iter_records(self, match_index: int = 0) -> Iterator[Row]:
        """Yield the line number of each row, and its normalised cells by column name.

        `match_index` selects among several headings that match one column name.
        """
        indexes = [(name, matches[match_index]) for name, matches in self.column_indexes.items()]
        for line, cells in self.rows:
            yield line, {name: normalize_text(cells[index]) for name, index in indexes}

    def format_position(self, line: int) -> str:
        """Return the position of the row numbered `line`, for messages."""
        return f"sheet {self.sheet!r}, row {line}" if self.sheet else f"line {line}"


@functools.lru_cache(4096)
def normalize_heading(cell: str) -> str:
    """Return `cell` in lower case, without whitespace, punctuation or underscores."""
    return re.sub(r"[\W_]+", "", cell).casefold()


def split_headings(line: str) -> list[str]:
    """Split `line` at any delimiter, and return its cells as normalised headings."""
    return list(map(normalize_heading, re.split(f"[{_DELIMITERS}]", line)))


def to_heading_sets(columns: Mapping[str, Sequence[str]]) -> dict[str, list[set[str]]]:
    """Convert the headings of each of `columns` to sets of one normalised heading."""
    return {
        name: [{normalize_heading(text)} for text in headings] for name, headings in columns.items()
    }


def require_columns(
    required_columns: Sequence[str], columns: Mapping[str, Sequence[str]] = {}
) -> ColumnCheck:
    """Return a check that lists missing `required_columns` by their first heading in `columns`."""
    return lambda indexes: [
        columns.get(name, [name])[0] for name in required_columns if name not in indexes
    ]


def read_table(
    path: Path,
    columns: Mapping[str, Sequence[str]],
    required_columns: Sequence[str],
    encoding: str | None = None,
) -> list[Row]:
    """Return the line number and the cells of each row of the table at `path`.

    Args:
        path: A delimited text file, or a workbook whose first matching sheet is read.
        columns: The accepted headings of each column name, by descending priority. Columns that are
            not in the file are omitted. All cells are strings.
        required_columns: The column names that the file must have.
        encoding: The text encoding, or None to detect it.

    Raises:
        NoHeaderError: If one of `required_columns` is missing.
        EpicError: If a column occurs twice, or the file is malformed.
    """
    list_missing = require_columns(required_columns, columns)
    with open_tables(path, to_heading_sets(columns), list_missing, encoding) as (
        table,
        *unread_tables,
    ):
        if unread_tables:
            log.warning(
                "%s: only the sheet %r is read, not %s. Save each other sheet as a separate file.",
                path,
                table.sheet,
                format_truncated_list(repr(unread_table.sheet) for unread_table in unread_tables),
            )
        for first_index, *other_indexes in table.column_indexes.values():
            if other_indexes:
                raise EpicError(
                    f"{path} has the column {normalize_text(table.header[first_index])} twice. "
                    "Remove the duplicate."
                )
        return list(table.iter_records())


@contextmanager
def open_tables(
    path: Path, columns: HeadingSets, list_missing: ColumnCheck, encoding: str | None = None
) -> Iterator[list[Table]]:
    """Yield a list of the table in a text file, or of the table in each sheet that has one.

    The header is the row, among the first `_HEADER_SEARCH_ROWS`, that has all required columns and
    matches the most `columns`.

    Args:
        path: A delimited text file or a workbook.
        columns: The sets of normalised headings of each column name. The first set that matches is
            used.
        list_missing: A function that returns the required columns missing from a candidate header.
        encoding: The text encoding, or None to detect it.

    Raises:
        NoHeaderError: If no row has all required columns.
        EpicError: If the file is malformed or has an unsupported spreadsheet format.
    """
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise EpicError(
            f"{path}: this spreadsheet format is not supported. Save it as .xlsx or .csv."
        )
    is_workbook = path.suffix.lower() in workbooks.SUFFIXES
    with ExitStack() as stack:
        if is_workbook:
            candidates = list(stack.enter_context(workbooks.open_workbook(path)).items())
        else:
            candidates = _read_delimited(path, encoding)
        tables = [
            table
            for name, rows in candidates
            if (table := _detect_table(path, name, rows, columns, list_missing))
        ]
        best_table = max(
            tables,
            key=lambda table: _score_header(table.column_indexes, table.header, list_missing),
            default=None,
        )
        if best_table is None or list_missing(best_table.column_indexes):
            header = (
                format_truncated_list(filter(None, best_table.header), 12)[:300]
                if best_table
                else "(the file is empty)"
            )
            missing_columns = format_truncated_list(
                list_missing(best_table.column_indexes if best_table else {})
            )
            raise NoHeaderError(
                f"{path} has no column {missing_columns}. Detected header: {header}."
            )
        yield (
            [table for table in tables if not list_missing(table.column_indexes)]
            if is_workbook
            else [best_table]
        )


def _read_delimited(path: Path, encoding: str | None) -> list[tuple[str, Rows]]:
    """Return an empty sheet name and a row iterator for each candidate delimiter of `path`."""
    text = read_text(path, encoding)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise EpicError(f"{path} exceeds the limit of {MAX_ROWS:,} rows.")
    head = text[: 2**16]
    return [
        ("", _parse_rows(text, delimiter, path))
        for delimiter in _DELIMITERS
        if delimiter == "," or delimiter in head
    ]


class _QuoteError(EpicError):
    pass


def _parse_rows(text: str, delimiter: str, path: Path) -> Rows:
    """Yield the line number and cells of each non-empty row of `text`."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                # An unclosed quote would silently merge the following rows into one cell.
                if reader.line_num > line and any(
                    cell_line.count(delimiter) >= max(len(cells) - 1, 2)
                    for cell in cells
                    for cell_line in cell.split("\n")[1:]
                ):
                    raise csv.Error("a quoted cell has no closing quote")
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(f"{path}, line {line}: {error}.") from error


def _detect_table(
    path: Path, sheet: str, rows: Rows, columns: HeadingSets, list_missing: ColumnCheck
) -> Table | None:
    """Return the table under the best-matching header in `rows`, or None if `rows` is empty."""
    first_rows: list[tuple[int, list[str]]] = []
    try:
        first_rows.extend(itertools.islice(rows, _HEADER_SEARCH_ROWS))
    except _QuoteError as error:  # Deferred: it is raised only if this delimiter is selected.
        rows = _defer_error(error)
    if not first_rows:
        return None
    indexes = [_match_columns(cells, columns) for _, cells in first_rows]
    header_index = max(
        range(len(first_rows)), key=lambda row: _score_header(indexes[row], [], list_missing)
    )
    header = first_rows[header_index][1]
    data_rows = itertools.chain(first_rows[header_index + 1 :], rows)
    return Table(sheet, header, indexes[header_index], _iter_data_rows(data_rows, header, path))


def _defer_error(error: EpicError) -> Rows:
    """Return a row iterator that raises `error` on the first `next` call."""
    yield from ()
    raise error


def _score_header(
    indexes: ColumnIndexes, header: list[str], list_missing: ColumnCheck
) -> tuple[int, ...]:
    """Return a sort key that prefers fewer missing columns, then more matches, then more cells."""
    return -len(list_missing(indexes)), len(indexes), len(header)


def _match_columns(header: list[str], columns: HeadingSets) -> ColumnIndexes:
    """Return the indexes in `header` of each column's first matching set of headings."""
    headings = [normalize_heading(cell) for cell in header]
    indexes = {}
    for name, heading_sets in columns.items():
        if accepted_headings := next(
            (candidates for candidates in heading_sets if not candidates.isdisjoint(headings)), None
        ):
            indexes[name] = [
                index for index, text in enumerate(headings) if text in accepted_headings
            ]
    return indexes


def _iter_data_rows(rows: Rows, header: list[str], path: Path) -> Rows:
    """Yield `rows` padded to the length of `header`. Raise EpicError on a row with extra cells."""
    column_count = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    for line, cells in rows:
        if cells == header:  # Concatenated files repeat the header.
            continue
        if "".join(cells[len(header) :]).strip():
            raise EpicError(
                f"{path}, line {line}: the row has {len(cells)} cells, but the header has "
                f"{column_count}. Quote each cell that contains the delimiter."
            )
        yield line, cells + [""] * (len(header) - len(cells))
