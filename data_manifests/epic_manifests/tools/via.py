"""Readers for the temporal segments in VIA 3's project file and its two CSV exports."""

import re
from typing import Any

from pydantic import TypeAdapter

from epic_manifests.tools.base import Annotation, Export, Format, get_url_paths, parse_seconds
from epic_manifests.tools.documents import (
    TEXT_SUFFIXES,
    FailFastList,
    JsonModel,
    parse_delimited,
    parse_json,
    validate_value,
)

_TYPE_CHECKBOX = 2
_TYPE_RADIO = 3
_TYPE_SELECT = 4
_LOCATION_INLINE = 4


class _Attribute(JsonModel):
    aname: str
    type: int = 1
    options: dict[str, str] = {}


class _File(JsonModel):
    fname: str = ""
    loc: int = 1
    src: str | None = None


class _View(JsonModel):
    fid_list: FailFastList[str]


class _Region(JsonModel):
    vid: str = ""
    z: FailFastList[float]
    xy: list[Any] = []
    av: dict[str, str | None]


class _Project(JsonModel):
    attribute: dict[str, _Attribute]
    file: dict[str, _File]
    view: dict[str, _View]
    metadata: dict[str, Any]


_ATTRIBUTES_ADAPTER = TypeAdapter(dict[str, _Attribute])
_NAMES_ADAPTER = TypeAdapter(FailFastList[str])


def _add_region(
    export: Export,
    location: str,
    region: _Region,
    linked_media: list[tuple[str, ...]],
    attributes: dict[str, _Attribute] | None,
) -> None:
    """Add an annotation for each attribute value of `region`, if it is a temporal segment.

    If `attributes` is None, the keys of `region.av` are attribute names instead of ids.
    """
    if region.xy or len(region.z) < 2:
        item_type = (
            "spatial region" if region.xy else "point event" if region.z else "whole-file label"
        )
        export.skipped[item_type, ""].append(location)
        return
    if len(region.z) > 2 or len(linked_media) != 1:
        raise ValueError(
            f"a segment requires 1 video and 2 times, not {len(linked_media)} and {len(region.z)}"
        )
    # VIA's timeline starts with a row of this name.
    values = {key: text for key, text in region.av.items() if text and text != "_DEFAULT"}
    if not values:
        export.skipped["annotation", "with no text"].append(location)
    for key, value in values.items():
        if attributes is not None and key not in attributes:
            raise ValueError(f"the project has no attribute {key!r}")
        attribute = _Attribute(aname=key) if attributes is None else attributes[key]
        has_options = attribute.type in (_TYPE_CHECKBOX, _TYPE_RADIO, _TYPE_SELECT)
        for option in value.split(",") if attribute.type == _TYPE_CHECKBOX else [value]:
            span: tuple[float, float] | str = region.z[0], region.z[1]
            text = attribute.options.get(option) if has_options else None
            if not text and option.isdigit() and (attributes is None or has_options):
                span = (
                    f"{option!r} appears to be an option id; use the project's JSON, which has the "
                    "option texts"
                )
            export.add_annotation(
                Annotation(
                    location, attribute.aname, text or option, linked_media[0], span, link=location
                )
            )


def _read_project(export: Export) -> None:
    project = _Project.from_value(parse_json(export.read_text()))
    media = {
        key: (
            *get_url_paths(file.src or "" if file.loc != _LOCATION_INLINE else ""),
            *get_url_paths(file.fname),
        )
        for key, file in project.file.items()
    }
    views = {
        key: [media.get(file_id, ()) for file_id in view.fid_list]
        for key, view in project.view.items()
    }
    for key, content in project.metadata.items():
        with export.collect_errors(location := f"segment {key}"):
            region = _Region.from_value(content)
            if not all(linked_media := views.get(region.vid, [()])):
                raise ValueError(f"the segment's video (vid {region.vid!r}) is not in the project")
            _add_region(export, location, region, linked_media, project.attribute)


def _read_csv(export: Export) -> None:
    text = export.read_text()
    match = re.search(r"# ATTRIBUTE = ([^\r\n]*\})", text)
    attributes = (
        validate_value(
            _ATTRIBUTES_ADAPTER.validate_python, parse_json(match[1], "the attribute list")
        )
        if match
        else None
    )
    if not (header := re.search(r"# CSV_HEADER = metadata_id *\"?([,;\t])([^\r\n]*)", text)):
        raise ValueError('the line "# CSV_HEADER = ..." is missing. Export it again')
    column_names = ["metadata_id", *re.findall(r"\w+", header[2])]
    if "temporal_coordinates" in column_names and attributes is None:
        raise ValueError('the line "# ATTRIBUTE = ..." is missing. Use the project\'s JSON')
    header_index = len(re.findall(r"\r\n?|\n", text[: header.start()]))
    for line, cells in parse_delimited(text, header[1]):
        if line > header_index and not cells[0].lstrip('"').startswith("# "):
            with export.collect_errors(location := f"line {line}"):
                row = dict(zip(column_names, cells, strict=False))
                linked_media = [
                    get_url_paths(file_name)
                    for file_name in validate_value(
                        _NAMES_ADAPTER.validate_python, _parse_json_cell(row, "file_list")
                    )
                ]
                _add_region(export, location, _parse_region(row), linked_media, attributes)


def _parse_json_cell(row: dict[str, str], column_name: str) -> Any:
    return parse_json(row.get(column_name, ""), f"the {column_name} cell")


def _parse_region(row: dict[str, str]) -> _Region:
    """Return the region that `row` describes, in either of the two CSV layouts."""
    if "temporal_coordinates" in row:
        times = _parse_json_cell(row, "temporal_coordinates")
        coordinates = _parse_json_cell(row, "spatial_coordinates")
    else:
        boundaries = (row.get(f"temporal_segment_{boundary}", "") for boundary in ("start", "end"))
        times = [parse_seconds(boundary) for boundary in boundaries if boundary != "undefined"]
        coordinates = []
    return _Region.from_value(
        {"z": times, "xy": coordinates, "av": _parse_json_cell(row, "metadata")}
    )


PROJECT = Format(
    "VIA 3",
    "project",
    (".json",),
    re.compile('"(vid_list|fid_list|anchor_id)"').search,
    _read_project,
)
CSV = Format(
    "VIA 3", "CSV", TEXT_SUFFIXES, re.compile("# CSV_HEADER = metadata_id").search, _read_csv
)
