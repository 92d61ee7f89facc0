"""The sheets of an Excel workbook, as rows of text."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from epic_common.errors import EpicError
from epic_common.files import MAX_TEXT_BYTES, check_file_size

SUFFIXES = (".xlsx", ".xlsm")
MAX_COLUMNS = 128
_MAX_EXCEL_ROWS = 2**20
# Real workbooks compress about tenfold. Parsed XML takes many times its size in memory.
_MAX_COMPRESSION_RATIO = 100
_MIN_LIMIT_BYTES = 2**23

Rows = Iterator[tuple[int, list[str]]]
"""The number and the cells of each row that is not empty."""


@contextmanager
def open_workbook(path: Path) -> Iterator[dict[str, Rows]]:
    """Yield the rows of each visible sheet, by sheet name. Formulas give their cached values.

    Raises:
        EpicError: If the file is damaged, encrypted or too large when decompressed.
    """
    import openpyxl  # It parses with defusedxml, which rejects XML entities.

    check_file_size(path)
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns about unknown styles.
        with _wrap_parse_errors(path):
            uncompressed_size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            limit_bytes = min(
                max(_MAX_COMPRESSION_RATIO * path.stat().st_size, _MIN_LIMIT_BYTES), MAX_TEXT_BYTES
            )
            if uncompressed_size > limit_bytes:
                raise EpicError(
                    f"{path} exceeds the decompressed size limit of {limit_bytes >> 20} MiB."
                )
            workbook = openpyxl.load_workbook(
                file, read_only=True, data_only=True, keep_links=False
            )
        with closing(workbook):
            visible_sheets = (
                sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"
            )
            yield {sheet.title: _iter_rows(sheet, path) for sheet in visible_sheets}


@contextmanager
def _wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert any exception from parsing the workbook at `path` to an EpicError."""
    try:
        yield
    except EpicError:
        raise
    except Exception as error:  # openpyxl raises arbitrary exception types on a damaged file.
        error_summary = str(error).partition("\n")[0][:200]
        raise EpicError(
            f"{path} is damaged, password-protected or not a workbook ({error_summary}). "
            "Save it again."
        ) from error


def _iter_rows(sheet: Any, path: Path) -> Rows:
    """Yield the one-based number and the cell texts of each non-empty row of `sheet`."""
    sheet.reset_dimensions()  # Some writers declare dimensions that exclude rows.
    previous_row = None
    with _wrap_parse_errors(path):
        for row_number, row in enumerate(sheet.iter_rows(max_col=MAX_COLUMNS), start=1):
            if row_number > _MAX_EXCEL_ROWS:
                raise ValueError(f"a sheet has more than {_MAX_EXCEL_ROWS:,} rows")
            if row is not previous_row:  # openpyxl reuses one object for all omitted rows.
                cells = ["" if cell.value is None else _format_cell(cell) for cell in row]
                if "".join(cells).strip():
                    yield row_number, cells
            previous_row = row


def _format_cell(cell: Any) -> str:
    """Return the value of `cell` as text, with times as H:MM:SS and integers as displayed."""
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        minutes, seconds = divmod(value.total_seconds(), 60)
        text = f"{int(minutes // 60)}:{int(minutes % 60):02}"
        # Excel parses the input 1:02 as one hour and two minutes, which is rarely intended.
        shows_seconds = "s" in re.sub(r"\[\$.*?\]", "", cell.number_format.lower())
        return f"{text}:{seconds:09.6f}" if shows_seconds else f"{text} (hours and minutes)"
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        padding = re.fullmatch("0+", cell.number_format)  # An id that is shown as 007.
        return str(int(value)).zfill(len(padding[0]) if padding else 0)
    return str(value)
