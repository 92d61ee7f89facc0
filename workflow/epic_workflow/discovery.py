"""Discovery of a directory's annotations and videos, for `epic init`."""

import os
import re
from collections import defaultdict
from pathlib import Path

from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_common.files import VIDEO_SUFFIXES
from epic_common.video.sources import EPIC_ID
from epic_manifests.english_verbs import starts_with_verb
from epic_manifests.headings import get_split_name, is_split_name
from epic_manifests.label_files import (
    has_label_suffix,
    is_companion_file,
    is_label_file,
    is_unsupported,
    iter_files,
)
from epic_manifests.manifest import load_manifest

_CAMERA_PATTERN = re.compile(
    r"(?i)cam|view|images|rgb|depth|\b(left|right|front|side|top|overhead|wrist)\b"
)
_SPLITS = ("train", "val", "test")
# The official EK-55 layout has these directories beside `videos`.
_FRAME_DIRECTORIES = ("frames_rgb_flow", "object_detection_images")


def find_nearby_paths(directory: Path, pattern: str) -> list[Path]:
    """Return the paths that match `pattern` in `directory` and in its immediate subdirectories."""
    return [*directory.glob(pattern), *sorted(directory.glob(f"*/{pattern}"))]


def find_official_annotations(directory: Path) -> dict[str, Path]:
    """Return the annotation directory of each EPIC-KITCHENS release present, newest first."""
    paths_by_release = {
        name: find_nearby_paths(directory, load_manifest(name).splits["train"].file)
        for name in ("ek100", "ek55")
    }
    return {name: paths[0].parent for name, paths in paths_by_release.items() if paths}


def find_video_directory(directory: Path, is_official: bool) -> Path:
    """Return the deepest of the conventional directories that contains all videos and frames."""
    candidates = [
        directory / name for name in ("EPIC-KITCHENS", "videos") if (directory / name).is_dir()
    ]
    has_frame_directories = any((directory / name).is_dir() for name in _FRAME_DIRECTORIES)
    if is_official and (
        has_frame_directories or len(candidates) > 1 or any(directory.glob("P[0-9][0-9]"))
    ):
        return directory
    return candidates[0] if candidates else directory


def find_custom_splits(
    directory: Path, work_directory: Path, notes: list[str]
) -> dict[str, list[Path]]:
    """Return the label files or directories of each split, or {} if there is no custom data.

    Files with no split name in their path are assigned to `train` if no other file is. A note on
    the ignored files is appended to `notes`. `work_directory` is not searched.

    Raises:
        EpicError: If the labels are ambiguous, or there are videos but no training labels.
    """
    if (directory / "train.csv").exists() and (directory / "val.csv").exists():
        return {name: [path] for name in _SPLITS if (path := directory / f"{name}.csv").exists()}
    files = [path for path in iter_files(directory, work_directory) if not is_companion_file(path)]
    label_paths = [
        path
        for path in filter(has_label_suffix, files)
        # Include an invalid train.csv, so that `epic check` reports its errors.
        if (path.parent == directory and path.stem in _SPLITS and path.suffix == ".csv")
        or is_label_file(path)
    ]
    if not label_paths:
        video_paths = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
        if any(EPIC_ID.fullmatch(video_path.stem) for video_path in video_paths):
            return {}
        class_directories = _find_class_directories(directory, video_paths)
        if not class_directories:
            _check_no_custom_data(directory, files, video_paths)
        return class_directories
    splits = defaultdict(list)
    for path in label_paths:
        splits[_infer_split(path.relative_to(directory))].append(path)
    if "train" not in splits:
        splits["train"] = splits.pop("", [])
    paths_by_split = {name: splits[name] for name in _SPLITS if splits[name]}
    for paths in paths_by_split.values():
        if len({path.suffix.lower() for path in paths}) > 1:
            paths_by_suffix = {
                path.suffix.lower(): path.relative_to(directory) for path in reversed(paths)
            }
            raise EpicError(
                f"{directory} contains labels in several formats, which may be duplicates: "
                f"{format_truncated_list(sorted(paths_by_suffix.values()))}. "
                "Select the files with --labels."
            )
    if "train" not in paths_by_split:
        raise EpicError(f"{directory} contains no training labels. Specify them with --labels.")
    if ignored_paths := [*splits[""], *filter(is_unsupported, files)]:
        names = format_truncated_list(path.relative_to(directory) for path in ignored_paths)
        notes.append(f"Ignored files: {names}. To read them, pass them as --labels.")
    return {
        name: _collapse_paths(paths, files, directory) for name, paths in paths_by_split.items()
    }


def _check_no_custom_data(directory: Path, files: list[Path], video_paths: list[Path]) -> None:
    """Raise `EpicError` if `directory` has custom data, for which an EK-55 config is wrong."""
    if not video_paths and not any(map(is_unsupported, files)):
        return
    ignored_paths = [path for path in files if has_label_suffix(path) or is_unsupported(path)]
    hint = (
        "Pass one of "
        f"{format_truncated_list(path.relative_to(directory) for path in ignored_paths)} "
        "as --labels to see why it is ignored."
        if ignored_paths
        else "Add a table with the columns video, start, stop and label, or pass --labels."
    )
    raise EpicError(
        f"{directory} contains {format_count(len(video_paths), 'video')} and no labels in a known "
        "format. " + hint
    )


def _infer_split(path: Path) -> str:
    """Return the split name in the relative `path`, or "" if it contains none or several."""
    tokens = [*path.parts[:-1], *re.split(r"[\W_]+", path.stem)]
    split_names = {get_split_name(token) for token in tokens if is_split_name(token)}
    return split_names.pop() if len(split_names) == 1 else ""


def _collapse_paths(paths: list[Path], files: list[Path], directory: Path) -> list[Path]:
    """Return the common subdirectory of `paths` if it has no other label files, else `paths`.

    With a directory in the config, files that are added later are read too.
    """
    common_path = Path(os.path.commonpath(paths))
    label_paths = [
        path for path in files if has_label_suffix(path) and path.is_relative_to(common_path)
    ]
    return [common_path] if common_path != directory and label_paths == paths else paths


def _find_class_directories(directory: Path, video_paths: list[Path]) -> dict[str, list[Path]]:
    """Return each split's root, if `video_paths` are laid out as `[SPLIT/]CLASS/VIDEO`, else {}.

    Raises:
        EpicError: If the directory names could be cameras or participants instead of classes.
    """
    parents = {video_path.parent.parent for video_path in video_paths}
    if not all(parent.is_relative_to(directory) for parent in parents):
        return {}
    splits = {
        get_split_name(parent.name): [parent]
        for parent in sorted(parents)
        if is_split_name(parent.name)
    }
    class_names = sorted({video_path.parent.name for video_path in video_paths})
    is_single_split = (
        len(parents) == 1 and len(class_names) > 1 and not any(map(is_split_name, class_names))
    )
    if "train" in splits:
        # A class recurs across the splits, and a participant does not. Cameras recur too.
        directory_count = len({video_path.parent for video_path in video_paths})
        classes_recur_across_splits = directory_count > len(class_names) or len(class_names) == 1
        paths_by_split = {name: splits[name] for name in _SPLITS if name in splits}
    elif is_single_split:
        classes_recur_across_splits = False
        paths_by_split = {"train": list(parents)}
    else:
        return {}
    has_action_names = 2 * sum(map(starts_with_verb, class_names)) > len(class_names)
    if not (
        has_action_names
        or (classes_recur_across_splits and not any(map(_CAMERA_PATTERN.search, class_names)))
    ):
        raise EpicError(
            f"{directory} contains no label files. The directories "
            f"{format_truncated_list(map(repr, class_names))} could be classes, cameras or "
            "participants. If they are classes, pass --labels "
            f"{paths_by_split['train'][0]}. Otherwise, add a label file."
        )
    return paths_by_split
