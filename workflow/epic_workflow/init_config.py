"""The `epic init` command, which writes a commented config for the data in a directory."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from epic_common.config import DEFAULT_DETECTOR, FINETUNED
from epic_common.config_file import parse_data_config
from epic_common.errors import EpicError, ErrorCollector, format_count, format_truncated_list
from epic_common.files import write_text
from epic_common.models.published import HARA_FILES
from epic_manifests.dataset import Dataset, read_dataset
from epic_manifests.entries import Frame
from epic_manifests.headings import get_split_name
from epic_manifests.holdout import choose_validation
from epic_manifests.label_files import read_labels
from epic_manifests.manifest import load_manifest
from epic_workflow.discovery import (
    find_custom_splits,
    find_nearby_paths,
    find_official_annotations,
    find_video_directory,
)
from epic_workflow.recipes import describe_substitutes, format_recipe

_BOXES_FILE = "EPIC_train_object_labels.csv"
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_CUSTOM_DATA_COMMENT = """# Custom data, instead of `dataset` and `annotations`:
# splits = { train = "train.csv", val = "val.csv" }"""
_OFFICIAL_DATA_COMMENT = """# EPIC-KITCHENS, instead of `splits`:
# dataset = "ek55"  # or "ek100"
# annotations = "epic-kitchens-55-annotations\""""

Settings = dict[str, Any]


def read_template(file_name: str) -> str:
    return files("epic_workflow").joinpath("templates", file_name).read_text(encoding="utf-8")


def write_config(
    path: Path,
    preset: str = "paper",
    recipe: str | None = None,
    data: Path | None = None,
    overwrite: bool = False,
    dataset: str | None = None,
    labels: Sequence[Path] = (),
    settings: Mapping[str, Any] = {},
) -> list[str]:
    """Write a config for the data that is found or, if there is none, for EK-55.

    Args:
        path: The config file to write.
        preset: The name of a template, such as "paper" or "own-data".
        recipe: "study", "submission" or "anticipation", to add the runs of that experiment.
        data: The directory to search. By default, the parent of `path`.
        overwrite: Whether to replace an existing `path`.
        dataset: "ek55" or "ek100", to select an EPIC-KITCHENS release.
        labels: The label files or directories to use, instead of searching for them.
        settings: Additional settings for `[data]`.

    Returns:
        Messages that describe the selected data.

    Raises:
        EpicError: If the arguments conflict, or the labels are missing, ambiguous or invalid.
    """
    if path.exists() and not overwrite:
        raise EpicError(f"{path} exists. Pass --overwrite to replace it.")
    if recipe and preset != "paper":
        raise EpicError("--recipe requires the paper preset. Omit --preset.")
    if dataset and labels:
        raise EpicError("--dataset and --labels are mutually exclusive.")
    base_directory = path.absolute().parent
    directory = (data or base_directory).absolute()
    if data and not directory.is_dir():
        raise EpicError(f"{data} is not a directory.")
    if missing_paths := [label_path for label_path in labels if not label_path.exists()]:
        raise EpicError(f"{missing_paths[0]}: no such file or directory.")
    releases = {} if labels else find_official_annotations(directory)
    splits = {"train": [label_path.absolute() for label_path in labels]} if labels else {}
    notes: list[str] = []
    if not (splits or releases or dataset):
        splits = find_custom_splits(directory, base_directory / "work", notes)
    if splits:
        data_settings, messages = _create_custom_settings(
            directory, base_directory, splits, settings
        )
    elif data and not releases and not dataset:
        raise EpicError(f"{data} contains no labels in a known format. Pass --labels.")
    else:
        data_settings, messages = _create_official_settings(directory, releases, dataset)
        parse_data_config(data_settings := {**data_settings, **settings}, base_directory)
    lines = [
        f"{key} = {_format_toml(value, base_directory)}"
        for key, value in data_settings.items()
        if key != "videos"
    ]
    text = Template(read_template("base.toml") + read_template(f"{preset}.toml")).substitute(
        videos=_format_toml(data_settings["videos"], base_directory),
        labels="\n".join([*lines, _OFFICIAL_DATA_COMMENT if splits else _CUSTOM_DATA_COMMENT]),
        detector=f'"{FINETUNED if recipe else DEFAULT_DETECTOR}"',
    )
    if recipe:
        existing_boxes_path = next(iter(find_nearby_paths(directory, _BOXES_FILE)), None)
        default_boxes_path = (
            releases.get("ek55", directory / "epic-kitchens-55-annotations") / _BOXES_FILE
        )
        hara_weights = {
            backbone: _format_toml(paths[0], base_directory)
            for backbone, file_name in HARA_FILES.items()
            if (
                paths := find_nearby_paths(directory, file_name)
                or find_nearby_paths(base_directory, file_name)
            )
        }
        boxes_path = _format_toml(existing_boxes_path or default_boxes_path, base_directory)
        text += format_recipe(recipe, boxes_path, existing_boxes_path is not None, hara_weights)
        if recipe != "anticipation":
            messages += describe_substitutes(hara_weights)
    write_text(path, text)
    return messages + notes


def _create_official_settings(
    directory: Path, releases: dict[str, Path], dataset_option: str | None
) -> tuple[Settings, list[str]]:
    """Return the `[data]` settings for EPIC-KITCHENS, and a message that names the release.

    `releases` maps each release present to its annotation directory.
    `dataset_option` is the value of --dataset.
    """
    dataset = dataset_option or next(iter(releases), "ek55")
    title = load_manifest(dataset).title
    if dataset not in releases:
        message = (
            f"Found no labels of {title if dataset_option else 'any format'}. Set them in [data]."
        )
    elif len(releases) > 1 and not dataset_option:
        message = (
            f"Found both EK-55 and EK-100, and selected {title}. Pass --dataset ek55 for EK-55."
        )
    else:
        message = f"Found {title}."
    video_directory = find_video_directory(directory, is_official=True)
    return {
        "videos": directory / "EPIC-KITCHENS"
        if video_directory == directory and not releases
        else video_directory,
        "dataset": dataset,
        "annotations": releases.get(
            dataset, directory / f"epic-kitchens-{dataset[2:]}-annotations"
        ),
    }, [message]


def _create_custom_settings(
    directory: Path,
    base_directory: Path,
    splits: dict[str, list[Path]],
    settings: Mapping[str, Any],
) -> tuple[Settings, list[str]]:
    """Return the `[data]` settings for custom `splits`, and messages that describe them.

    Without a `val` split, `clock` is inferred, and `val_participants` or `val_videos` is set.
    """
    data_settings: Settings = {
        "videos": find_video_directory(directory, is_official=False),
        "splits": splits,
    }
    config = parse_data_config({**data_settings, **settings}, base_directory)
    errors = ErrorCollector()
    if "val" not in splits:
        entries = []
        with errors.collect_errors():
            file_lists = (
                read_labels(path, config, "train", ErrorCollector(), []) for path in splits["train"]
            )
            entries = [
                entry
                for label_files in file_lists
                for file in label_files
                for entry in file.entries
            ]
        split_names = {
            get_split_name(entry.cells["split"]) for entry in entries if "split" in entry.cells
        }
        if "train" in split_names and len(split_names) > 1 and "" not in split_names:
            splits |= dict.fromkeys(sorted(split_names - splits.keys()), splits["train"])
        start_times = [entry.span[0] for entry in entries if entry.span]
        if start_times and all(
            isinstance(start, Frame) and start.on_player_clock for start in start_times
        ):
            data_settings["clock"] = "player"
        elif entries and not any(isinstance(start, float) for start in start_times):
            data_settings["clock"] = "first-frame"  # No label has a player timestamp.
    data_settings["splits"] = {
        name: paths[0] if len(paths) == 1 else paths for name, paths in splits.items()
    }
    data_settings |= settings
    messages = [
        f"{name}: {format_truncated_list(_format_path(path, base_directory) for path in paths)}."
        for name, paths in splits.items()
    ]
    dataset, errors = read_dataset(parse_data_config(data_settings, base_directory))
    messages += [] if errors else _describe_classes(dataset)
    if "val" in splits or data_settings.keys() & {"val_participants", "val_videos"}:
        return data_settings, messages
    if errors:
        raise EpicError(
            "\n".join(errors)
            + "\nSelecting a validation split requires valid labels, so no config was written. "
            "To add a setting, pass --set data.KEY=VALUE."
        )
    segments = [
        segment
        for segment in dataset.get_split("train")
        if segment.video_id not in dataset.unreviewed_videos
    ]
    grouping, held_out_names = choose_validation(segments) if segments else ("videos", [])
    if not held_out_names:
        return data_settings, [
            *messages,
            "There is only one video, so none is held out and evaluation is skipped.",
        ]
    held_out_groups = set(held_out_names)
    held_out_count = sum(
        (segment.participant if grouping == "participants" else segment.video_id) in held_out_groups
        for segment in segments
    )
    messages.append(
        f"val: held out {format_count(len(held_out_names), grouping[:-1])}, "
        f"with {held_out_count:,} of {format_count(len(segments), 'segment')}: "
        f"{format_truncated_list(held_out_names, 12)}. "
        f"See data.val_{grouping}."
    )
    return data_settings | {f"val_{grouping}": held_out_names}, messages


def _describe_classes(dataset: Dataset) -> list[str]:
    classes = {task: names for task, names in dataset.classes.items() if names}
    return [
        f"{format_count(len(names), task if len(classes) > 1 else 'class')}: "
        f"{format_truncated_list(map(repr, names), 12)}."
        for task, names in classes.items()
    ]


def _format_path(path: Path, base_directory: Path) -> str:
    """Return `path` in POSIX form, relative to `base_directory` if it is inside it."""
    return (
        path.relative_to(base_directory) if path.is_relative_to(base_directory) else path
    ).as_posix()


def _format_toml(value: object, base_directory: Path) -> str:
    """Return `value` as an inline TOML value, with paths relative to `base_directory`."""
    if isinstance(value, dict):
        pairs = (
            f"{key if _BARE_KEY.fullmatch(key) else _format_toml(key, base_directory)} = "
            f"{_format_toml(element, base_directory)}"
            for key, element in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        formatted_elements = [_format_toml(element, base_directory) for element in value]
        if sum(map(len, formatted_elements)) > 60:
            return (
                "[\n"
                + textwrap.indent(
                    "".join(f"{element},\n" for element in formatted_elements), "    "
                )
                + "]"
            )
        return f"[{', '.join(formatted_elements)}]"
    scalar = _format_path(value, base_directory) if isinstance(value, Path) else value
    return json.dumps(scalar, ensure_ascii=False)
