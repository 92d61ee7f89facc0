"""Each split's annotations: from separate files, from a shared table, or held out of `train`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from epic_common.config import TASKS, DataConfig
from epic_common.errors import (
    EpicError,
    ErrorCollector,
    check_known_names,
    format_truncated_list,
    raise_errors,
)
from epic_common.video.ids import normalize_text, to_video_id
from epic_manifests.actions import split_actions
from epic_manifests.annotations import Splits, build_annotations, flatten_splits
from epic_manifests.entries import LABEL_COLUMNS, LabelFile
from epic_manifests.headings import get_split_name
from epic_manifests.label_files import read_labels
from epic_manifests.participants import normalize_name
from epic_manifests.tools import check_same_tiers
from epic_manifests.video_metadata import VideoMetadata

_RATE_TOLERANCE = 2e-3
"""The relative tolerance on frame rates, within which 30 matches 29.97."""


def read_split_files(
    config: DataConfig,
    paths: Mapping[str, tuple[Path, ...]],
    errors: ErrorCollector,
    notes: list[str],
) -> dict[str, list[LabelFile]]:
    """Read each split's label files from `paths`.

    A table that several splits list is divided among them by its `split` column.
    """
    splits_by_path = defaultdict(list)
    for split, split_paths in paths.items():
        for path in dict.fromkeys(split_paths):
            splits_by_path[path].append(split)
    files: dict[str, list[LabelFile]] = {split: [] for split in paths}
    for path, splits in splits_by_path.items():
        with errors.collect_errors():
            path_files: list[LabelFile] = []
            for split in splits:
                error_count = len(errors)
                if not path_files or not config.dataset:
                    path_files = read_labels(path, config, split, errors, notes)
                if not any(file.entries for file in path_files) and len(errors) == error_count:
                    raise EpicError(f"{path} has no segments.")
                files[split] += [_filter_by_split(file, split, splits) for file in path_files]
    return files


def _filter_by_split(file: LabelFile, split: str, splits: list[str]) -> LabelFile:
    """Return `file` with only the entries of `split`, if several `splits` share the file."""
    if len(splits) == 1 or not file.entries or "split" not in file.entries[0].cells:
        return file
    names = set(map(get_split_name, splits))
    entry_splits = [(entry, get_split_name(entry.cells.get("split", ""))) for entry in file.entries]
    if invalid_entry := next((entry for entry, name in entry_splits if name not in names), None):
        raise EpicError(
            f"{file.path}, {invalid_entry.position}: the split "
            f"{invalid_entry.cells.get('split', '')!r} is not one of the splits that list this "
            f"file: {format_truncated_list(splits)}. Add the split to data.splits, or correct the "
            "cell."
        )
    entries = [entry for entry, name in entry_splits if name == get_split_name(split)]
    return file._replace(entries=entries)


def annotate_splits(
    config: DataConfig,
    files: Mapping[str, list[LabelFile]],
    verbs: Collection[str],
    video_metadata: VideoMetadata,
    errors: ErrorCollector,
    notes: list[str],
) -> Splits:
    """Convert each split's `files` to validated annotations.

    `verbs` are the names in the verb class list, or empty if there is no list.
    """
    location_by_text: dict[str, str] = {}
    columns: set[str] = set()
    known_verbs = set(verbs)
    for file in (file for file in flatten_splits(files) if file.entries):
        columns |= file.entries[0].cells.keys()
        for entry in file.entries:
            if "verb" in entry.cells and "noun" in entry.cells and not verbs:
                known_verbs.add(entry.cells["verb"])
            text = entry.cells.get("action")
            if text and text not in location_by_text and "noun" not in entry.cells:
                location_by_text[text] = f"{file.path}, {entry.position}"
    with errors.collect_errors():
        check_same_tiers({file.path: file.entries for file in flatten_splits(files)})
    pairs = None
    with errors.collect_errors():
        pairs = (
            split_actions(location_by_text, config.actions, known_verbs, notes)
            if location_by_text
            else None
        )
    splits = {
        split: [
            row
            for file in split_files
            for row in build_annotations(file, video_metadata, pairs, errors, notes)
        ]
        for split, split_files in files.items()
    }
    if not errors:
        with errors.collect_errors():
            _check_column_mapping(config, columns)
            _check_rate_formats(config, files, splits, video_metadata)
            # The official test splits have no labels, so they need no warning.
            _check_labelled_tasks(splits, files, [] if config.dataset else notes)
    return splits


def _check_rate_formats(
    config: DataConfig,
    files: Mapping[str, list[LabelFile]],
    splits: Splits,
    video_metadata: VideoMetadata,
) -> None:
    """Raise EpicError if a scalar `data.frame_rate` overrides the rate of several file formats."""
    frame_rate = config.frame_rate
    format_by_path = {
        file.path: file.rate_format for file in flatten_splits(files) if file.rate_format
    }
    if not isinstance(frame_rate, float) or len(set(format_by_path.values())) < 2:
        return
    retimed_path_by_format = {}
    for path, video_id in {(row.path, row.video_id) for row in flatten_splits(splits)}:
        if path in format_by_path and video_metadata.has_timing(video_id):
            has_different_rate = (
                abs(video_metadata.get_timing(video_id).rate / frame_rate - 1) > _RATE_TOLERANCE
            )
            # These formats never use the video's rate, so the setting may target another format.
            if has_different_rate or format_by_path[path] in ("label-studio", "elan"):
                retimed_path_by_format[format_by_path[path]] = path
    if len(retimed_path_by_format) > 1:
        rates = ", ".join(f"{name} = {frame_rate:g}" for name in sorted(retimed_path_by_format))
        raise EpicError(
            f"data.frame_rate = {frame_rate:g} would apply to files of several formats: "
            f"{format_truncated_list(sorted(retimed_path_by_format.values()))}. Set "
            f"data.frame_rate = {{ {rates} }}, and remove each format that uses the videos' "
            "native frame rate."
        )


def _check_column_mapping(config: DataConfig, columns: set[str]) -> None:
    """Raise EpicError if `data.columns` maps a label, participant or rater column in no file."""
    # If a table has a noun column, its action column is read as the verb.
    present_columns = columns | ({"action"} if "verb" in columns else set())
    for column, headings in config.columns.items():
        if (
            column in (*LABEL_COLUMNS, "participant_id", "rater")
            and any(headings)
            and column not in present_columns
        ):
            raise EpicError(
                f"data.columns.{column} names {format_truncated_list(map(repr, headings))}, but no "
                "label file has such a heading. Correct the setting."
            )


def _check_labelled_tasks(
    splits: Splits, files: Mapping[str, list[LabelFile]], notes: list[str]
) -> None:
    """Check that the rows of each split are labelled for the same tasks.

    If a split has no labels for a task of `train`, its unused columns are reported, so that labels
    under an unrecognised heading are not silently ignored.
    """
    tasks = {task for row in splits.get("train", [])[:1] for task in row.labels}
    for split, rows in splits.items():
        for task in TASKS:
            labelled_rows = [row for row in rows if task in row.labels]
            if 0 < len(labelled_rows) < len(rows):
                unlabelled_row = next(row for row in rows if task not in row.labels)
                raise EpicError(
                    f"{labelled_rows[0].location} has a {task}, but {unlabelled_row.location} has "
                    f"none. Give every row of split {split!r} a {task} label, or map each file's "
                    "headings in [data.columns]."
                )
            if rows and not labelled_rows and task in tasks:
                unused_headings = format_truncated_list(
                    dict.fromkeys(name for file in files[split] for name in file.unused_headings)
                )
                message = (
                    f"{rows[0].path} has no {task}s, so {task} metrics are skipped on {split}."
                )
                if unused_headings:
                    message += (
                        f" If the {task}s are in one of the columns {unused_headings}, add that "
                        f"heading to data.columns.{task}."
                    )
                if unused_headings and split == "val":
                    raise EpicError(f"{message} Otherwise, rename the split.")
                if unused_headings or split == "val":
                    notes.append(message)


def create_validation_split(config: DataConfig, splits: Splits) -> Splits:
    """Move the rows of `data.val_participants` and `data.val_videos` from `train` to `val`."""
    if not config.val_participants and not config.val_videos:
        return splits
    rows = splits.get("train", [])
    spellings = {normalize_name(row.participant): row.participant for row in rows}
    participants = {
        spellings.get(normalize_name(normalize_text(name)), name)
        for name in config.val_participants
    }
    video_ids = set(map(to_video_id, config.val_videos))
    reason = "`train` does not have"
    check_known_names(
        "data.val_participants", participants, {row.participant for row in rows}, reason
    )
    check_known_names(
        "data.val_videos", video_ids, {to_video_id(row.video_id) for row in rows}, reason
    )
    new_splits: Splits = {"train": [], "val": []}
    for row in rows:
        is_held_out = row.participant in participants or to_video_id(row.video_id) in video_ids
        new_splits["val" if is_held_out else "train"].append(row)
    if not new_splits["train"]:
        raise EpicError("data.val_participants and data.val_videos leave no training segments.")
    return new_splits | {
        split: split_rows for split, split_rows in splits.items() if split != "train"
    }


def check_ids(splits: Splits) -> None:
    """Raise EpicError if a segment id occurs more than once in `splits`."""
    id_counts = Counter(row.id for row in flatten_splits(splits))
    locations = defaultdict(list)
    for row in flatten_splits(splits):
        if id_counts[row.id] > 1:
            locations[row.id].append(row.location)
    raise_errors(
        "Segment ids must be unique across all splits (the default id is the video and times). "
        "These ids are repeated:",
        [
            f"{segment_id}: {format_truncated_list(id_locations)}"
            for segment_id, id_locations in locations.items()
        ],
    )
