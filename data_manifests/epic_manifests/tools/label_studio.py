"""Readers for Label Studio's video timeline labels, in its JSON, JSON-MIN and CSV exports."""

import csv
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import parse_qs

from pydantic import AliasChoices, Field, TypeAdapter

from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_common.files import MAX_TEXT_BYTES, VIDEO_SUFFIXES
from epic_common.video.ids import normalize_text
from epic_manifests.entries import Frame
from epic_manifests.tables import open_tables, require_columns, to_heading_sets
from epic_manifests.tools.base import Annotation, Export, Format, Span, get_url_paths
from epic_manifests.tools.documents import (
    TEXT_SUFFIXES,
    FailFastList,
    JsonModel,
    parse_json,
    validate_value,
)
from epic_manifests.tools.tiers import is_label_tier

_FrameNumber = Annotated[int, Field(gt=-(10**15), lt=10**15)]


class _Range(JsonModel):
    start: _FrameNumber
    end: _FrameNumber


class _Value(JsonModel):
    ranges: FailFastList[_Range] = []
    start: float | str | None = None
    end: float | str | None = None
    sequence: list[Any] | None = None
    """The keyframes of a box."""
    texts: FailFastList[str | FailFastList[str]] | str = Field(
        [], validation_alias=AliasChoices("timelinelabels", "labels", "choices", "taxonomy", "text")
    )


class _Result(JsonModel):
    id: str | None = None
    from_name: str = ""
    value: _Value | None = None


class _TaskAnnotation(JsonModel):
    result: FailFastList[_Result] | None = None
    was_cancelled: bool | None = Field(
        None, validation_alias=AliasChoices("was_cancelled", "skipped")
    )
    ground_truth: bool | None = None
    completed_by: str | dict[str, Any] | None = None

    def list_rater_names(self) -> list[str]:
        """Return the email and id of the user in `completed_by`, omitting empty values."""
        user = self.completed_by
        names = (user.get("email"), user.get("id")) if isinstance(user, dict) else (user,)
        return [str(name) for name in names if name]


class _Task(JsonModel):
    data: dict[str, Any]
    annotations: FailFastList[_TaskAnnotation] = Field(
        [], validation_alias=AliasChoices("annotations", "completions")
    )
    drafts: list[Any] = []


_ROWS_ADAPTER = TypeAdapter(FailFastList[dict[str, Any]])
_RATE_ADAPTER: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, le=1000)])


def _read_json(export: Export) -> None:
    content = parse_json(export.read_text())
    _read_rows(
        export,
        validate_value(
            _ROWS_ADAPTER.validate_python, [content] if isinstance(content, dict) else content
        ),
    )


def _read_csv(export: Export) -> None:
    rows = []
    columns = to_heading_sets({"annotation_id": ["annotation_id"]})
    list_missing = require_columns(["annotation_id"])
    # One cell contains all of a video's regions.
    previous_limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        with open_tables(export.path, columns, list_missing, export.config.encoding) as (table,):
            column_names = [normalize_text(name) for name in table.header]
            for line, cells in table.rows:
                with export.collect_errors(f"line {line}"):
                    rows.append(dict(map(_parse_cell, column_names, cells)))
    finally:
        csv.field_size_limit(previous_limit)
    _read_rows(export, rows)


def _parse_cell(column_name: str, cell: str) -> tuple[str, Any]:
    """Return `column_name` and the value of `cell`, parsed if it is a JSON list of objects."""
    cell = cell.strip()
    return column_name, parse_json(cell, column_name) if cell.startswith(("[{", "[]")) else cell


def _read_rows(export: Export, rows: list[dict[str, Any]]) -> None:
    """Add the tasks in `rows`. A row is a task in JSON, and an annotation in JSON-MIN and CSV."""
    tasks: dict[str, _Task] = {}
    for row_number, row in enumerate(rows, 1):
        with export.collect_errors(location := f"task {row.get('id') or f'number {row_number}'}"):
            is_full_task = isinstance(row.get("data"), dict)
            task = _Task.from_value(row if is_full_task else _to_full_task(row, export))
            if (existing_task := tasks.setdefault(location, task)) is not task:
                if _get_video_paths(existing_task.data, export) != _get_video_paths(
                    task.data, export
                ):
                    raise ValueError(
                        "two videos have this id; export each project to a separate file"
                    )
                existing_task.annotations += task.annotations
    task_rates = set()
    for location, task in tasks.items():
        with export.collect_errors(location):
            results = _select_results(export, location, task)
            frame_rate = None
            if any(result.value and result.value.ranges for result in results):
                frame_rate = export.use_frame_rate("label-studio")
                if not frame_rate:
                    task_rates.add(frame_rate := _get_task_frame_rate(task.data, export))
            if results:
                _add_results(
                    export, location, _get_video_paths(task.data, export), results, frame_rate
                )
    if task_rates:
        rates = format_truncated_list(f"{frame_rate:g}" for frame_rate in sorted(task_rates))
        export.warnings.append(
            f"{export.path}: frame numbers use the rate in each task's data ({rates}). If the "
            "<Video> tag had a different frameRate, set data.frame_rate."
        )


def _to_full_task(row: dict[str, Any], export: Export) -> dict[str, Any]:
    """Convert a JSON-MIN or CSV `row` to a full task. A choice in `row` is a text without times."""
    results = []
    for name, cell in row.items():
        is_label = is_label_tier(name, export)
        for value in cell if isinstance(cell, list) else [cell]:
            if isinstance(value, dict) and value.keys() & {"ranges", "start", "sequence"}:
                results.append({"from_name": name, "value": value})
            elif value and is_label and row.get("annotation_id"):
                results.append({"from_name": name, "value": {"text": str(value)}})
    return {"data": row, "annotations": [{"result": results, "completed_by": row.get("annotator")}]}


def _select_results(export: Export, location: str, task: _Task) -> list[_Result]:
    """Return the results of one annotation of `task`, selected by `ground_truth`, then rater.

    Cancelled annotations are skipped. Raise `ValueError` if the remaining annotations differ.
    """
    nonempty_annotations = [annotation for annotation in task.annotations if annotation.result]
    candidates = [annotation for annotation in nonempty_annotations if not annotation.was_cancelled]
    candidates = [annotation for annotation in candidates if annotation.ground_truth] or candidates
    if len(candidates) < len(nonempty_annotations):
        export.skipped["annotation", "cancelled, or not the ground truth"] += [location] * (
            len(nonempty_annotations) - len(candidates)
        )
    raters = {name.casefold() for name in export.config.rater}
    rater_annotations = [
        annotation
        for annotation in candidates
        if raters & {name.casefold() for name in annotation.list_rater_names()}
    ]
    if rater_annotations and len(rater_annotations) < len(candidates):
        export.skipped["annotation", "by another rater"] += [location] * (
            len(candidates) - len(rater_annotations)
        )
        candidates = rater_annotations
    if task.drafts:
        export.skipped["draft", "not yet submitted"] += [location] * len(task.drafts)
    distinct_results = {
        frozenset(repr((result.from_name, result.value)) for result in annotation.result or ())
        for annotation in candidates
    }
    if len(distinct_results) > 1:
        names = format_truncated_list(
            repr(name) for annotation in candidates for name in annotation.list_rater_names()[:1]
        )
        raise ValueError(
            f"the task has {format_count(len(candidates), 'annotation')} that differ. Set "
            f"data.rater to one of their raters ({names or 'none is named'}), delete all but one, "
            "or star one as the ground truth and export as JSON"
        )
    return candidates[0].result or [] if candidates else []


def _get_task_frame_rate(task_data: dict[str, Any], export: Export) -> float:
    """Return the `fps` or `frameRate` in a task's `task_data`, or raise `EpicError` if absent."""
    for key, value in task_data.items():
        if key.lower().replace("_", "") in ("fps", "framerate") and value:
            return validate_value(_RATE_ADAPTER.validate_python, value)
    raise EpicError(
        f"{export.path} has frame numbers, but omits the frameRate of the <Video> tag in Label "
        "Studio's labelling setup. Set data.frame_rate to that value (24 if the tag has none), "
        "regardless of the videos' frame rate."
    )


def _get_video_paths(task_data: dict[str, Any], export: Export) -> tuple[str, ...]:
    """Return the candidate paths of the video in a task's `task_data`, or raise `ValueError`."""
    paths_by_key = {
        key: _parse_media_url(value) for key, value in task_data.items() if isinstance(value, str)
    }
    video_paths_by_key = {
        key: paths
        for key, paths in paths_by_key.items()
        if paths and PurePosixPath(paths[0]).suffix.lower() in VIDEO_SUFFIXES
    }
    for key in export.config.columns.get("video_id", ()):
        if paths_by_key.get(key):
            return paths_by_key[key]
    if paths := video_paths_by_key.get("video") or (
        not video_paths_by_key and paths_by_key.get("video")
    ):
        return paths
    if len({PurePosixPath(paths[-1]).name for paths in video_paths_by_key.values()}) != 1:
        raise ValueError(
            "the video field is ambiguous; set data.columns.video_id to one of "
            f"{format_truncated_list(video_paths_by_key or task_data, 12)}"
        )
    return max(video_paths_by_key.values(), key=lambda paths: len(paths[0]))


def _parse_media_url(url: str) -> tuple[str, ...]:
    """Return the candidate paths of `url`, which may be in the `src` attribute of an HTML tag.

    Label Studio adds a random prefix to an upload's name, and replaces its spaces with underscores.
    """
    if src_match := re.search(r"\bsrc=['\"]([^'\"]+)", url):
        url = src_match[1]
    if "/local-files" in url:
        return tuple(parse_qs(url.partition("?")[2].replace("+", "%2B")).get("d", [])[:1])
    paths = get_url_paths(url)
    if paths and (match := re.search(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$", paths[0])):
        return tuple(dict.fromkeys([match[1], paths[0], match[1].replace("_", " ")]))
    return paths


def _iter_spans(value: _Value, frame_rate: float | None) -> Iterator[Span]:
    """Yield the frame ranges of `value` at `frame_rate`, and its span in seconds if it has one."""
    # Ranges are 1-based and inclusive. A region dragged beyond the left edge starts below 1.
    for frame_range in value.ranges:
        start, stop = (
            Frame(max(frame_index, 0), frame_rate, on_player_clock=True)
            for frame_index in (frame_range.start - 1, frame_range.end)
        )
        yield start, stop
    if isinstance(value.start, float) and isinstance(value.end, float):
        yield value.start, value.end


def _add_results(
    export: Export,
    task_location: str,
    media: tuple[str, ...],
    results: list[_Result],
    frame_rate: float | None,
) -> None:
    """Add an annotation for each span and text of `results`, and record those with no span."""
    for result in results:
        if not (value := result.value):
            continue
        texts = [value.texts] if isinstance(value.texts, str) else value.texts
        spans: list[Span | str] = list(_iter_spans(value, frame_rate))
        if not spans and value.sequence is not None:
            export.skipped["box", "with no time range"].append(task_location)
        elif not spans and is_label_tier(result.from_name, export):
            spans = [f"{result.from_name} has no times; make it perRegion, and export as JSON"]
        elif not spans:
            export.skipped["result", "with no time range"].append(task_location)
        for span in spans:
            start = span[0]
            frame_suffix = f" at frame {start.number + 1}" if isinstance(start, Frame) else ""
            location = task_location + (
                f" at {start:.3f} s" if isinstance(start, float) else frame_suffix
            )
            link = f"{task_location} {result.id} {span}" if result.id else ""
            for text in texts or [""]:
                label = text if isinstance(text, str) else " ".join(text)  # A taxonomy's path.
                export.add_annotation(
                    Annotation(location, result.from_name, label, media, span, link=link)
                )


def _is_json(head: str) -> object:
    return (
        re.search(r'"(timelinelabels|lead_time|was_cancelled|from_name)"\s*:', head)
        or (re.search(r'"annotations"\s*:\s*\[', head) and re.search(r'"data"\s*:\s*\{', head))
        or head.strip() == "[]"
    )


def _is_csv(head: str) -> bool:
    headers = (set(re.findall(r"\w+", line)) for line in head.split("\n")[:30])
    return any(
        {"annotation_id", "annotator", "lead_time"} <= headings
        and not any(heading.lower().startswith("start") for heading in headings)
        for headings in headers
    )


JSON = Format("Label Studio", "JSON or JSON-MIN", (".json",), _is_json, _read_json)
CSV = Format("Label Studio", "CSV", TEXT_SUFFIXES, _is_csv, _read_csv)
