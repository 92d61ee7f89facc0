"""Conversion of label file entries to validated annotations, with video ids and seconds."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from epic_common.config import TASKS, Task
from epic_common.errors import (
    EpicError,
    ErrorCollector,
    format_count,
    format_truncated_list,
    raise_errors,
)
from epic_common.spans import UNBOUNDED, Span, intersect_spans
from epic_common.video.ids import normalize_text, to_video_id
from epic_manifests.coverage import compute_coverage, subtract_ignored
from epic_manifests.entries import Entry, Frame, LabelFile, StatedRange, Time
from epic_manifests.predicted_labels import UNSTAMPED, compute_stamp
from epic_manifests.timestamps import MAX_HOURS
from epic_manifests.video_metadata import VideoMetadata
from epic_manifests.vocabulary import parse_class_number

VerbNounPairs = Mapping[str, tuple[str, str]]
"""The verb and noun of each action text."""


class Label(NamedTuple):
    """The class name and class number that a label file gives for one task."""

    word: str
    number: int | None


class Annotation(NamedTuple):
    """A label with its provenance. `id` and `participant` are empty if its file has none."""

    id: str
    video_id: str
    participant: str
    start: float
    stop: float
    labels: dict[Task, Label]
    path: Path
    position: str
    rater: str = ""
    source: tuple[str, ...] = ()
    """The tier, observation or sheet names of `Entry.source`."""
    coverage: tuple[Span, ...] = (UNBOUNDED,)
    """The spans of the video that the source has labelled."""
    stamp: str = ""
    """The digest of the prediction that the file was created from, or empty."""
    is_unreviewed: bool = False
    """Whether the label is a model's prediction that has not been edited or accepted."""

    @property
    def location(self) -> str:
        """The file path and the position in the file, for messages."""
        return f"{self.path} {self.position}"


Splits = dict[str, list[Annotation]]


def flatten_splits[T](splits: Mapping[str, list[T]]) -> Iterator[T]:
    """Return an iterator over the annotations or files of all `splits`."""
    return itertools.chain(*splits.values())


def build_annotations(
    file: LabelFile,
    video_metadata: VideoMetadata,
    pairs: VerbNounPairs | None,
    errors: ErrorCollector,
    notes: list[str],
) -> list[Annotation]:
    """Return the annotations of the valid entries in `file`, in file order.

    Invalid entries are reported to `errors`. If `pairs` is None, each action is the label of a
    single task, and is stored as the verb.
    """
    indexes_by_media: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, entry in enumerate(file.entries):
        indexes_by_media[entry.media].append(index)
    ranges_by_media = defaultdict(list)
    for stated_range in file.ranges:
        ranges_by_media[stated_range.media].append(stated_range)
    entry_errors: dict[int, Exception] = {}
    annotations: dict[int, Annotation] = {}
    for media, indexes in indexes_by_media.items():
        try:
            video_id = _resolve_video_id(file, media, video_metadata)
            times = _compute_boundaries(
                file, [file.entries[index] for index in indexes], video_id, video_metadata
            )
            rows = {}
            for index, start, stop in zip(indexes, times[::2], times[1::2], strict=True):
                try:
                    rows[index] = _build_annotation(
                        file, file.entries[index], video_id, start, stop, pairs
                    )
                except ValueError as error:
                    entry_errors[index] = error
            rows = _mark_unreviewed(rows)
            if ranges := ranges_by_media[media]:
                rows = _apply_ranges(rows, ranges, video_id, video_metadata, notes)
            annotations |= rows
        except EpicError as error:
            entry_errors[indexes[0]] = error
    with errors.collect_errors():
        raise_errors(
            f"{file.path} has invalid segments:",
            [
                f"{file.entries[index].position}: {str(entry_errors[index]).rstrip('.')}."
                for index in sorted(entry_errors)
            ],
        )
    return [annotations[index] for index in sorted(annotations)]


def _mark_unreviewed(rows: dict[int, Annotation]) -> dict[int, Annotation]:
    """Set `is_unreviewed` on `rows`, which are one file's labels of one video.

    An edit to any of the rows marks all of them as reviewed.
    """
    if not (stamps := {row.stamp for row in rows.values()} - {""}):
        return rows
    labels = (
        (row.start, row.stop, [label.word for label in row.labels.values()])
        for row in rows.values()
    )
    is_unreviewed = not stamps.isdisjoint([UNSTAMPED, compute_stamp(labels)])
    # A manually added row has no stamp, and inherits the stamp of its file.
    stamp = min(stamps)
    return {
        index: row._replace(is_unreviewed=is_unreviewed, stamp=stamp) for index, row in rows.items()
    }


def _apply_ranges(
    rows: dict[int, Annotation],
    ranges: list[StatedRange],
    video_id: str,
    video_metadata: VideoMetadata,
    notes: list[str],
) -> dict[int, Annotation]:
    """Clip `rows` to their source's stated `ranges` for `video_id`, and set their coverage."""
    spans_by_source = compute_coverage(ranges, video_id, video_metadata)
    label_spans = [(row.start, row.stop) for row in rows.values()]
    coverages = {
        source_name: subtract_ignored(*spans, label_spans)
        for source_name, spans in spans_by_source.items()
    }
    covered_rows = {}
    clipped_rows = []
    for index, row in rows.items():
        coverage = next(
            (
                coverages[source_name]
                for source_name in (*row.source, "")
                if source_name in coverages
            ),
            row.coverage,
        )
        spans = intersect_spans((row.start, row.stop), coverage)
        if spans != [(row.start, row.stop)]:
            clipped_rows.append(row)
        if spans:
            covered_rows[index] = row._replace(
                start=spans[0][0], stop=spans[-1][1], coverage=coverage
            )
    if clipped_rows:
        notes.append(
            f"{clipped_rows[0].path}: {format_count(len(clipped_rows), 'label')} clipped to the "
            "file's stated range, or dropped: "
            f"{format_truncated_list((row.position for row in clipped_rows), 3)}."
        )
    return covered_rows


def _resolve_video_id(
    file: LabelFile, media: tuple[str, ...], video_metadata: VideoMetadata
) -> str:
    """Return the video id from `media` or, if `media` is empty, from the file or sheet name."""
    if media:
        return video_metadata.resolve_id(media, file.has_video_ids)
    file_video_id = video_metadata.resolve_id(
        (str(file.path.with_suffix("")),), has_video_ids=False
    )
    should_use_sheet_name = file.is_video_sheet or (
        file.sheet and not video_metadata.has_timing(file_video_id)
    )
    if should_use_sheet_name and (
        video_id := video_metadata.resolve_sheet(normalize_text(file.sheet))
    ):
        return video_id
    if file.is_video_sheet:
        raise EpicError(
            f"the workbook has labels in several sheets, and no video is named {file.sheet!r}. "
            "Rename each sheet to its video id, or set data.sheets to the sheets to read."
        )
    try:
        video_metadata.get_timing(file_video_id)
    except EpicError as error:
        if video_metadata.sources.has_source(file_video_id, "video"):
            raise
        raise EpicError(
            f"the file has no video id, and no video is named {to_video_id(file.path.stem)}. Add a "
            "video_id column, set data.columns.video_id, or rename the file to its video id."
        ) from error
    return file_video_id


def _compute_boundaries(
    file: LabelFile, entries: list[Entry], video_id: str, video_metadata: VideoMetadata
) -> list[float]:
    """Return the times of one video's `entries` in seconds, as [start, stop, start, stop, ...]."""
    if entries[0].media in file.hourless_media:
        duration = 0.0
        with suppress(EpicError):  # The video check reports a missing or damaged video.
            duration = video_metadata.get_timing(video_id).duration
        if duration > 3600:
            raise EpicError(
                f"{video_id} is longer than an hour, but its timestamps have no hours field, which "
                "the cell format mm:ss.0 omits. Set the format to [h]:mm:ss.000, and save again."
            )
    try:
        times: list[Time] = []
        for entry in entries:
            start, stop = entry.span or (0.0, video_metadata.get_timing(video_id).duration)
            is_one_frame = isinstance(start, Frame) and start == stop
            times += (start, start._replace(number=start.number + 1) if is_one_frame else stop)  # type: ignore[union-attr, call-arg]
        boundary_seconds = video_metadata.to_seconds(video_id, times)
        last_frame = max((time.number for time in times if isinstance(time, Frame)), default=0)
        should_check_unit = file.infers_frames and video_metadata.has_timing(video_id)
        if should_check_unit and last_frame <= video_metadata.get_timing(video_id).duration + 1:
            raise EpicError(
                "the integer times could be frames or seconds. Start the file with the line "
                "`start_frame stop_frame label`, or `start_s stop_s label`."
            )
        return boundary_seconds
    except EpicError as error:
        raise EpicError(f"{video_id}: {error}") from error


def _build_annotation(
    file: LabelFile,
    entry: Entry,
    video_id: str,
    start: float,
    stop: float,
    pairs: VerbNounPairs | None,
) -> Annotation:
    """Return the annotation for `entry`, with `start` and `stop` in seconds.

    Raises:
        ValueError: If the times are out of order or out of range, or an id or label is invalid.
    """
    cells = entry.cells
    if stop <= start:
        raise ValueError(f"the stop time ({stop:g} s) must be after the start time ({start:g} s)")
    if start < 0 or stop > MAX_HOURS * 3600:
        raise ValueError(
            f"the segment's times ({start:g} s to {stop:g} s) must be between 0 and "
            f"{MAX_HOURS} hours"
        )
    if cells.get("narration_id") == "":
        raise ValueError("the segment id is empty; set an id in every row")
    if (action := cells.get("action")) is not None:
        if not action:
            raise ValueError("the action is empty; label the segment or remove the row")
        if "noun" in cells:
            cells = {**cells, "verb": action.removesuffix(f" {cells['noun']}")}
        else:
            cells = cells | dict(zip(TASKS, pairs[action] if pairs else [action], strict=False))
    labels = {}
    for task, number_column in _NUMBER_COLUMNS:
        column = number_column if number_column in cells else task
        if column in cells:
            if not cells[column]:
                raise ValueError(f"{column} is empty; label the segment or remove the row")
            labels[task] = _parse_label(cells.get(task, ""), cells.get(number_column))
    return Annotation(
        cells.get("narration_id", ""),
        video_id,
        cells.get("participant_id", ""),
        start,
        stop,
        labels,
        file.path,
        entry.position,
        cells.get("rater", ""),
        entry.source,
        stamp=cells.get("prediction", ""),
    )


_NUMBER_COLUMNS = [(task, f"{task}_class") for task in TASKS]


@functools.lru_cache(4096)
def _parse_label(class_name: str, class_number_text: str | None) -> Label:
    return Label(
        class_name, None if class_number_text is None else parse_class_number(class_number_text)
    )
