"""Readers for per-frame labels: MS-TCN's text files, DeepEthogram's tables and FERAL's JSON."""

import functools
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from epic_common.errors import EpicError, format_suggestion, format_truncated_list
from epic_common.files import compute_file_digest
from epic_common.video.ids import normalize_text
from epic_manifests import tables
from epic_manifests.entries import Frame, StatedRange
from epic_manifests.headings import get_accepted_headings, get_split_name
from epic_manifests.tables import Table, open_tables, require_columns, split_headings
from epic_manifests.timestamps import parse_frame
from epic_manifests.tools.base import Export, Format, FrameRun, merge_run
from epic_manifests.tools.documents import (
    FailFastList,
    JsonModel,
    check_row_count,
    parse_json,
)
from epic_manifests.vocabulary import normalize_label, read_class_list

MAPPING_FILE = "mapping.txt"
_HEAD_LENGTH = 4096
_BACKGROUND_NAMES = ("background", "SIL")
_FERAL_BACKGROUND_NAMES = ("other", *_BACKGROUND_NAMES)
_FRAME_HEADINGS = {"frame", "frames", "frameindex", "framenumber", "frameid", "unnamed0", ""}
_FLAG_ROW = re.compile(r"\d+([,;\t|](-?[01](\.0+)?|true|false)?)+", re.IGNORECASE)
_FLAGS = {"1": 1, "0": 0, "-1": -1, "true": 1, "false": 0, "": 0}

Labels = tuple[str, ...] | None
"""A frame's class names. None marks an unlabelled frame."""


def _add_frames(
    export: Export,
    media: tuple[str, ...],
    frame_runs: list[FrameRun[Labels]],
    default_background_names: Sequence[str] = _BACKGROUND_NAMES,
    split: str = "",
) -> None:
    """Add a segment for each maximal run of one class in `frame_runs`, sorted by start frame."""
    frame_rate = export.use_frame_rate("per-frame")
    configured_background_names = export.config.background
    background_keys = set(
        map(
            normalize_label,
            default_background_names
            if configured_background_names is None
            else configured_background_names,
        )
    )
    # The key None collects the labelled frames, regardless of class.
    runs_by_class: dict[str | None, list[FrameRun[Labels]]] = defaultdict(list)
    for run in frame_runs:
        for class_name in () if run.labels is None else (None, *run.labels):
            merge_run(
                runs_by_class[class_name and normalize_label(class_name)],
                run._replace(labels=(class_name or "",)),
            )
    if frame_runs and frame_runs[0].start == 0:
        extent = Frame(0, frame_rate), Frame(frame_runs[-1].stop, frame_rate)
        export.ranges.append(StatedRange(media, extent, "extent"))
    for start, stop, *_ in runs_by_class.pop(None, []):
        export.ranges.append(
            StatedRange(media, (Frame(start, frame_rate), Frame(stop, frame_rate)))
        )
    for start, stop, location, labels in sorted(itertools.chain(*runs_by_class.values())):
        (class_name,) = labels or ("",)
        if normalize_label(class_name) in background_keys:
            export.background_names.add(class_name)
        else:
            export.add_action(
                location,
                class_name,
                media,
                (Frame(start, frame_rate), Frame(stop, frame_rate)),
                split,
            )


def _group_frames[T](values: Iterable[T]) -> Iterator[tuple[int, int, T]]:
    """Yield the start, the stop and the value of each run of equal values."""
    start = 0
    for value, group in itertools.groupby(values):
        stop = start + len(list(group))
        yield start, stop, value
        start = stop


def _read_lines(export: Export) -> None:
    """Read an MS-TCN file, which has one class name or class id on each line."""
    lines = export.read_text().rstrip().splitlines()
    check_row_count(len(lines))
    class_names = _load_mapping(export)
    class_keys = set(map(normalize_label, class_names.values()))
    frame_runs: list[FrameRun[Labels]] = []
    for start, stop, line in _group_frames(lines):
        label = normalize_text(line)
        location = f"line {start + 1}"
        if not label:
            raise ValueError(f"{location} is empty. Each line must contain one frame's label")
        if class_names and normalize_label(label) not in class_keys:
            if not (label.isdecimal() and int(label) in class_names):
                raise ValueError(
                    f"{location} has {label[:60]!r}, which {MAPPING_FILE} does not list."
                    + format_suggestion(label, class_names.values())
                )
            label = class_names[int(label)]
        frame_runs.append(FrameRun(start, stop, location, (label,)))
    _add_frames(export, _list_media_paths(export, ""), frame_runs)


def _load_mapping(export: Export) -> dict[int, str]:
    """Return the class names by id from `mapping.txt` in the export's directory or its parent."""
    candidates = (directory / MAPPING_FILE for directory in export.path.absolute().parents[:2])
    path = next(filter(Path.is_file, candidates), None)
    return _read_mapping(path, export.config.encoding, compute_file_digest(path)) if path else {}


@functools.lru_cache(1)
def _read_mapping(path: Path, encoding: str | None, _digest: str) -> dict[int, str]:
    """Read the class list at `path`. `_digest` invalidates the cache when the file changes."""
    return read_class_list(path, "verb", encoding, (), [])


def _list_media_paths(export: Export, suffix: str) -> tuple[str, ...]:
    """Return the video's possible paths: the export's stem, without and with `suffix`."""
    stem = export.path.stem
    return tuple(map(export.resolve_path, dict.fromkeys([stem.removesuffix(suffix), stem])))


def _has_one_label_per_line(head: str) -> bool:
    """Return whether at least half the lines repeat the previous one, and none is a table row."""
    lines = list(filter(None, map(str.strip, head[:_HEAD_LENGTH].split("\n"))))
    repeat_count = sum(
        previous_line == current_line for previous_line, current_line in itertools.pairwise(lines)
    )
    return 2 * repeat_count >= max(len(lines), 3) and not any(
        re.search(r"[,;\t].*\d", line) for line in set(lines)
    )


def _read_table(export: Export) -> None:
    headings = get_accepted_headings(export.config.columns)
    columns = {name: headings.get(name, []) for name in ("video_id", "action")}
    columns["frame"] = [_FRAME_HEADINGS - {""}, {""}]
    columns["background"] = [{"background"}]
    list_missing = require_columns(["frame"])
    with open_tables(export.path, columns, list_missing, export.config.encoding) as sheets:
        for table in sheets:
            default_media = (
                (table.sheet,) if len(sheets) > 1 else _list_media_paths(export, "_labels")
            )
            for video, rows in _parse_rows(table).items():
                _add_indexed_rows(export, (video,) if video else default_media, rows)


def _parse_rows(table: Table) -> dict[str, list[FrameRun[Labels]]]:
    """Return a one-frame run for each row of `table`, keyed by video id, or by "" with no id."""
    indexes = {name: matches[0] for name, matches in table.column_indexes.items()}
    class_names = {
        index: name
        for index, name in enumerate(map(normalize_text, table.header))
        if name and index not in (indexes["frame"], indexes.get("video_id"))
    }
    rows_by_video: dict[str, list[FrameRun[Labels]]] = defaultdict(list)
    for line, cells in table.rows:
        try:
            frame = parse_frame(normalize_text(cells[indexes["frame"]])).number
            labels: Labels
            if "action" in indexes:
                labels = tuple(filter(None, [normalize_text(cells[indexes["action"]])]))
            else:
                labels = _select_labels({name: cells[index] for index, name in class_names.items()})
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        video = normalize_text(cells[indexes["video_id"]]) if "video_id" in indexes else ""
        rows_by_video[video].append(FrameRun(frame, frame + 1, f"line {line}", labels))
    return rows_by_video


def _select_labels(cells: dict[str, Any]) -> Labels:
    """Return the classes whose cell is 1, or None for a frame that -1 marks as unlabelled."""
    flags = {}
    for name, cell in cells.items():
        text = str(cell).strip().lower()
        flag = _FLAGS.get(text if text in _FLAGS else re.sub(r"[.,]0+$", "", text))
        if flag is None:
            raise ValueError(f"{name} is {text[:40]!r}, but a per-frame flag must be 1, 0 or -1")
        flags[name] = flag
    labels = tuple(name for name, flag in flags.items() if flag == 1)
    return labels if labels or -1 not in flags.values() else None


def _add_indexed_rows(export: Export, media: tuple[str, ...], rows: list[FrameRun[Labels]]) -> None:
    """Add `rows`, which have frame numbers. With a stride of n, each row covers n frames."""
    frames = sorted({row.start for row in rows})
    stride = statistics.median_low(
        [
            current_frame - previous_frame
            for previous_frame, current_frame in itertools.pairwise(frames)
        ]
        or [1]
    )
    offset = int(frames[0] == 1)  # A table that starts at frame 1 is 1-based.
    runs = [
        row._replace(start=row.start - offset, stop=row.start - offset + stride) for row in rows
    ]
    _add_frames(export, media, sorted(runs, key=lambda run: run.start))


def _has_one_row_per_frame(head: str) -> bool:
    lines = [line.strip(" ") for line in head.split("\n")[:40] if line.strip(' ,;\t|"')]
    label_headings = set().union(*get_accepted_headings({})["action"])
    for line, next_line in itertools.pairwise(lines):
        cells = split_headings(line.rstrip(",;\t|"))
        if any(cell.startswith(("start", "begin", "onset", "duration", "time")) for cell in cells):
            continue
        if cells[0] in _FRAME_HEADINGS and _FLAG_ROW.fullmatch(re.sub('[ "]', "", next_line)):
            return True
        if set(cells) & (_FRAME_HEADINGS - {""}) and set(cells) & label_headings:
            return True
    return False


class _FeralProject(JsonModel):
    class_names: dict[int, str]
    labels: dict[str, FailFastList[int | FailFastList[float]]]
    splits: dict[str, FailFastList[str]] = {}


def _read_feral(export: Export) -> None:
    project = _FeralProject.from_value(parse_json(export.read_text()))
    class_names = {
        class_id: normalize_text(name) for class_id, name in sorted(project.class_names.items())
    }
    splits = {get_split_name(name): video_names for name, video_names in project.splits.items()}
    split_by_video = {
        video: name for name in ("test", "val", "train") for video in splits.get(name, [])
    }
    if leaked_videos := set(splits.get("train", [])) & {
        *splits.get("val", []),
        *splits.get("test", []),
    }:
        raise EpicError(
            f"{export.path}: {min(leaked_videos)} is in `train` and in a held-out split. "
            "Remove it from one split."
        )
    if shared_videos := set(splits.get("val", [])) & set(splits.get("test", [])):
        export.warnings.append(
            f"{export.path}: videos in both `val` and `test` are read only as `val`: "
            f"{format_truncated_list(sorted(shared_videos))}."
        )

    def parse_frame_labels(frame_index: int, value: int | list[float]) -> Labels:
        if isinstance(value, int) and value in class_names:
            return (class_names[value],)
        if isinstance(value, list) and len(value) == len(class_names):
            return _select_labels(dict(zip(class_names.values(), value, strict=True)))
        raise ValueError(f"frame {frame_index} does not match the {len(class_names)} class_names")

    for video, values in project.labels.items():
        if split_by_video and video not in split_by_video:
            export.skipped["video", "in none of train, val and test"].append(video)
            continue
        with export.collect_errors(f"video {video!r}"):
            runs = [
                FrameRun(
                    start, stop, f"video {video!r}, frame {start}", parse_frame_labels(start, value)
                )
                for start, stop, value in _group_frames(values)
            ]
            _add_frames(
                export, (video,), runs, _FERAL_BACKGROUND_NAMES, split_by_video.get(video, "")
            )


def _is_feral(head: str) -> object:
    return re.search(
        r'"(class_names|is_multilabel)"\s*:|"labels"\s*:\s*\{\s*"[^"]+"\s*:\s*\[', head
    )


LINES = Format(
    "MS-TCN", "label for each frame", (".txt",), _has_one_label_per_line, _read_lines, False
)
TABLE = Format(
    "DeepEthogram",
    "row for each frame",
    tables.SUFFIXES,
    _has_one_row_per_frame,
    _read_table,
    False,
)
FERAL = Format("FERAL", "JSON", (".json",), _is_feral, _read_feral, False)
