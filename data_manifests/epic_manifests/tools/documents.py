"""Parsers for untrusted XML, JSON, delimited and zip files, with size and depth limits."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from epic_common import files
from epic_common.errors import EpicError
from epic_manifests import tables, workbooks
from epic_manifests.workbooks import Rows

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_HEAD_BYTES = 2**16
_HEAD_ROWS = 30
_MAX_DEPTH = 100
_ELEMENTS_PER_ROW = 5  # An ELAN annotation is three elements and two time slots.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

type FailFastList[T] = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first error, because each error uses memory."""


class JsonModel(BaseModel):
    """The base of the JSON schemas, which ignores unknown keys and coerces numbers to strings."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @classmethod
    def from_value(cls, value: object) -> Self:
        """Validate the parsed JSON `value`, or raise a `ValueError` that names the field."""
        return validate_value(cls.model_validate, value)


class _BoundedBuilder(TreeBuilder):
    """A tree builder that raises `ValueError` above the depth limit or the element limit."""

    depth = element_count = 0

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self.depth += 1
        self.element_count += 1
        if self.depth > _MAX_DEPTH:
            raise ValueError(f"nested elements exceed the depth limit of {_MAX_DEPTH}")
        if self.element_count > (max_elements := _ELEMENTS_PER_ROW * tables.MAX_ROWS):
            raise ValueError(f"the file exceeds the limit of {max_elements:,} elements")
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag)


def parse_xml(text: str | bytes, path: Path) -> Element:
    """Return the root element of the XML in `text`. `path` names the file in error messages.

    A DOCTYPE is rejected, because its entities could expand without bound or read other files.
    """
    parser = XMLParser(target=_BoundedBuilder(), forbid_dtd=True)
    try:
        parser.feed(text.lstrip())
        root: Element = parser.close()
    except DefusedXmlException:
        raise EpicError(
            f"{path} has a DOCTYPE, which no labelling tool writes. Remove it."
        ) from None
    except (ParseError, ValueError, LookupError) as error:
        raise EpicError(f"{path} cannot be read as XML: {error}. Export it again.") from None
    return root


def parse_json(text: str, description: str = "the file") -> Any:
    """Parse `text` as JSON, or raise a `ValueError` whose message starts with `description`."""
    if text.count("[") + text.count("{") > (max_elements := _ELEMENTS_PER_ROW * tables.MAX_ROWS):
        raise ValueError(f"{description} exceeds the limit of {max_elements:,} elements")
    try:
        value = json.loads(text)
        if re.search(r"\\u[dD][89a-fA-F]", text):  # A lone surrogate cannot be encoded as UTF-8.
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{description} cannot be read as JSON: {error}. Export it again"
        ) from None


def validate_value[T](validate: Callable[[object], T], value: object) -> T:
    """Return `validate(value)`, or raise a one-line `ValueError` that names the field."""
    try:
        return validate(value)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"])) or "the content"
        raise ValueError(
            f"{location} does not match the export schema: {first_error['msg']}"
        ) from None


def check_row_count(row_count: int) -> None:
    """Raise `ValueError` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > tables.MAX_ROWS:
        raise ValueError(f"the file exceeds the limit of {tables.MAX_ROWS:,} rows")


def parse_delimited(text: str, delimiter: str) -> Rows:
    """Yield the line number and cells of each non-empty line. A quoted cell cannot span lines."""
    check_row_count(max(text.count("\n"), text.count("\r")))
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            (cells,) = csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True)
        except csv.Error:  # ELAN does not escape quotes in tab-delimited cells.
            cells = line.split(delimiter)
        if any(cells := [cell.strip() for cell in cells]):
            yield line_number, cells


def read_heads(path: Path) -> dict[str, str]:
    """Return the start of the file's text, for format detection, keyed by sheet name or ""."""
    if path.suffix.lower() in workbooks.SUFFIXES:
        with workbooks.open_workbook(path) as sheets:
            return {
                name: "\n".join("\t".join(cells) for _, cells in islice(rows, _HEAD_ROWS))
                for name, rows in sheets.items()
            }
    if path.suffix.lower() == ".zip":
        head = read_zipped_xml(path, _HEAD_BYTES)
    else:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    # Format signatures are ASCII, which all encodings share, apart from UTF-16's zero bytes.
    return {"": re.sub(r"\r\n?", "\n", head.replace(b"\0", b"").decode("ascii", "ignore"))}


def read_zipped_xml(path: Path, max_bytes: int | None = None) -> bytes:
    """Read the XML member of the zip at `path` into memory, or only its first `max_bytes`."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in archive.namelist() if re.search(r"(^|/)[^./][^/]*\.xml$", name)
            ]
            if not names:
                return b""
            if len(names) > 1 and max_bytes is None:
                raise EpicError(
                    f"{path} contains several XML files. Extract it, and list the directory in "
                    "data.splits."
                )
            member = archive.getinfo(names[0])
            # zipfile does not bound the decompressed size for the other methods.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(
                    f"the compression method ({member.compress_type}) is not deflate or store"
                )
            if max_bytes is None and member.file_size > files.MAX_TEXT_BYTES:
                raise EpicError(
                    f"{path}: {member.filename} exceeds the limit of {files.MAX_TEXT_BYTES >> 20} "
                    "MiB."
                )
            with archive.open(member) as file:
                return file.read(max_bytes or member.file_size + 1)
    except _ZIP_ERRORS as error:
        raise EpicError(f"{path} cannot be extracted: {error}. Export it again.") from None
