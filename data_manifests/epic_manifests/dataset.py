"""A common dataset representation for EK-55, EK-100 and custom datasets."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from epic_common.config import TASKS, DataConfig, Task
from epic_common.errors import EpicError, ErrorCollector, format_truncated_list
from epic_common.files import check_file_name, compute_digest, fingerprint
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_common.spans import UNBOUNDED, Span, merge_spans
from epic_manifests.annotations import Label, Splits, flatten_splits
from epic_manifests.classes import assign_class_numbers, index_labels
from epic_manifests.entries import LabelFile
from epic_manifests.label_files import (
    check_encoding,
    has_label_suffix,
    iter_files,
    list_label_paths,
)
from epic_manifests.manifest import load_manifest
from epic_manifests.participants import assign_participants
from epic_manifests.predicted_labels import list_versions
from epic_manifests.raters import merge_duplicates, select_raters
from epic_manifests.review import apply_acceptance, drop_superseded, drop_unreviewed
from epic_manifests.splits import (
    annotate_splits,
    check_ids,
    create_validation_split,
    read_split_files,
)
from epic_manifests.video_metadata import VideoMetadata, VideoMetadataRecord
from epic_manifests.vocabulary import read_class_list

log = logging.getLogger("epic.data")

_NO_LABEL = Label("", None)


@dataclass(frozen=True)
class Dataset:
    """The classes of each task and the segments of each split."""

    name: str | None
    classes: dict[Task, tuple[str, ...]]
    splits: dict[str, list[Segment]]
    missing_splits: dict[str, Path] = field(default_factory=dict)
    """The annotation file of each official split whose file does not exist."""
    class_numbers: dict[Task, tuple[int, ...]] = field(default_factory=dict)
    """The number of each class in the annotations. A segment's label is an index into `classes`."""
    video_metadata: VideoMetadataRecord = field(default_factory=VideoMetadataRecord, compare=False)
    coverage: dict[str, list[Span]] = field(default_factory=dict)
    """The labelled spans of each video whose label files state that it is partially labelled."""
    unreviewed_videos: frozenset[str] = frozenset()
    """The ids of the videos whose labels are predictions that have not been edited or accepted."""

    def get_split(self, name: str) -> list[Segment]:
        """Return the segments of the split `name`, or raise EpicError if it is unavailable."""
        if name in self.missing_splits:
            raise EpicError(
                f"The split {name!r} requires {self.missing_splits[name]}, which is missing."
            )
        if name not in self.splits:
            raise EpicError(
                f"Unknown split {name!r}. Available splits: "
                f"{format_truncated_list(self.splits, 20)}."
            )
        return self.splits[name]

    def get_segments(self, splits: Iterable[str]) -> list[Segment]:
        """Return the concatenated segments of `splits`, ignoring repeated split names."""
        return [segment for name in dict.fromkeys(splits) for segment in self.get_split(name)]

    def is_labelled(self, split: str, task: Task) -> bool:
        return self.get_split(split)[0].get_label(task) is not None

    def compute_labels_digest(self, splits: Iterable[str], task: Task) -> str:
        """Return an order-independent digest of the segment keys and `task` labels in `splits`."""
        return compute_digest(
            sorted(
                f"{segment.key} {segment.get_label(task)}" for segment in self.get_segments(splits)
            )
        )

    def fill_class_gaps(self, task: Task) -> "Dataset":
        """Return a dataset in which each `task` label equals its class number.

        Each unused number gets a placeholder class. If all numbers are used, `self` is returned.
        """
        class_numbers = self.class_numbers.get(task, ())
        if not class_numbers or class_numbers[-1] == len(class_numbers) - 1:
            return self
        names = dict(zip(class_numbers, self.classes[task], strict=True))

        def renumber_segment(segment: Segment) -> Segment:
            label = segment.get_label(task)
            has_known_label = label is not None and label != UNKNOWN_LABEL
            return segment._replace(**{task: class_numbers[label]}) if has_known_label else segment  # type: ignore[arg-type, index]

        all_numbers = tuple(range(class_numbers[-1] + 1))
        return replace(
            self,
            classes=self.classes
            | {
                task: tuple(
                    names.get(class_number, str(class_number)) for class_number in all_numbers
                )
            },
            class_numbers=self.class_numbers | {task: all_numbers},
            splits={
                name: list(map(renumber_segment, segments))
                for name, segments in self.splits.items()
            },
        )

    def exclude_unreviewed(self, training_splits: Collection[str]) -> "Dataset":
        """Return the dataset without unreviewed predictions outside `training_splits`."""
        if not self.unreviewed_videos:
            return self
        splits = {
            name: [
                segment
                for segment in segments
                if name in training_splits or segment.video_id not in self.unreviewed_videos
            ]
            for name, segments in self.splits.items()
        }
        return replace(
            self, splits={name: segments for name, segments in splits.items() if segments}
        )

    def group_by_video(self, splits: Sequence[str] = ()) -> dict[str, list[Segment]]:
        """Return each video of `splits` (default: all) with its segments from every split."""
        segments_by_video: dict[str, list[Segment]] = {
            segment.video_id: [] for segment in self.get_segments(splits or self.splits)
        }
        for segment in self.get_segments(self.splits):
            if segment.video_id in segments_by_video:
                segments_by_video[segment.video_id].append(segment)
        return segments_by_video


def count_pairs(segments: Iterable[Segment]) -> Counter[tuple[int, int]]:
    """Count the occurrences of each (verb, noun) index pair whose classes are both known."""
    pairs = (
        (segment.verb, segment.noun)
        for segment in segments
        if segment.verb is not None and segment.noun is not None
    )
    return Counter(pair for pair in pairs if UNKNOWN_LABEL not in pair)


def count_named_pairs(
    dataset: Dataset, segments: Iterable[Segment]
) -> tuple[tuple[str, str, int], ...]:
    """Return (verb name, noun name, count) for each known pair in `segments`, in class order."""
    verbs, nouns = (dataset.classes[task] for task in TASKS)
    return tuple(
        (verbs[verb], nouns[noun], pair_count)
        for (verb, noun), pair_count in sorted(count_pairs(segments).items())
    )


def load_dataset(config: DataConfig, quiet: bool = False) -> Dataset:
    """Read and validate the annotations. Videos are opened only for labels that require them.

    Args:
        config: The `data` section of the config.
        quiet: Whether to skip logging the warnings.

    Raises:
        EpicError: If a label file or class list is invalid. The message lists all errors.
    """
    dataset, errors = read_dataset(config, quiet)
    errors.raise_if_errors()
    return dataset


def load_pooled_dataset(config: DataConfig) -> Dataset:
    """Load the dataset like `load_dataset`, with the classes of all splits instead of `train`."""
    result = _read_uncached(config, *_resolve_paths(config), is_pooled=True)
    result.errors.raise_if_errors()
    for note in result.notes:
        log.warning("%s", note)
    return result.dataset


@dataclass
class _LoadResult:
    """A loaded dataset with its errors and warnings."""

    dataset: Dataset
    errors: ErrorCollector
    notes: list[str]
    """The warnings that have not been logged yet."""
    video_state: object
    """The state of the video files, or None if loading did not access them."""


_load_cache: dict[object, _LoadResult] = {}


def read_dataset(config: DataConfig, quiet: bool = False) -> tuple[Dataset, ErrorCollector]:
    """Return the dataset of the valid annotations, and the errors in the others.

    The result is cached until `config` or a file changes. Each warning is logged once, by the first
    call without `quiet`.
    """
    files, class_lists = _resolve_paths(config)
    paths = list_split_paths(config) | set(filter(None, class_lists.values()))
    cache_key = config.model_dump_json(), _get_file_states(sorted(paths))
    # Cached, because every stage and run loads the dataset.
    result = _load_cache.get(cache_key)
    if not result or (result.video_state and result.video_state != _get_video_state(config)):
        _load_cache.clear()
        result = _load_cache[cache_key] = _read_uncached(config, files, class_lists)
    while result.notes and not quiet:
        log.warning("%s", result.notes.pop(0))
    return result.dataset, ErrorCollector(result.errors)


def list_split_paths(config: DataConfig) -> set[Path]:
    """Return every file that the splits may read, with all versions of each `--out` file."""
    roots = (
        path for paths in _resolve_paths(config)[0].values() for path in paths if path.exists()
    )
    paths = {file for path in roots for file in list_label_paths(path, config)}
    return paths.union(*map(list_versions, paths))


def _get_file_states(paths: Iterable[Path]) -> tuple[object, ...]:
    """Return the path, size, mtime and label file fingerprint of each file in `paths`."""
    return tuple(
        (
            path,
            file_stat.st_size,
            file_stat.st_mtime_ns,
            has_label_suffix(path) and fingerprint(path),
        )
        for path in paths
        if path.is_file() and (file_stat := path.stat())
    )


def _get_video_state(config: DataConfig) -> object:
    return config.videos, _get_file_states(iter_files(config.videos, config.work))


def _resolve_paths(
    config: DataConfig,
) -> tuple[dict[str, tuple[Path, ...]], dict[Task, Path | None]]:
    """Return each split's files and directories, and the path of each task's class list."""
    class_lists: dict[Task, Path | None] = {
        "verb": config.verb_classes,
        "noun": config.noun_classes,
    }
    if not (config.dataset and config.annotations):
        return {
            check_file_name(name, "The split name"): (paths,) if isinstance(paths, Path) else paths
            for name, paths in (config.splits or {}).items()
        }, class_lists
    manifest = load_manifest(config.dataset)
    directory = config.annotations
    if not (train_path := directory / manifest.splits["train"].file).is_file():
        raise EpicError(
            f"{train_path} is missing. Set data.annotations to the directory of "
            f"{manifest.title}'s annotation files."
        )
    class_lists = {task: class_lists[task] or directory / manifest.classes[task] for task in TASKS}
    return {name: (directory / split.file,) for name, split in manifest.splits.items()}, class_lists


def _read_uncached(
    config: DataConfig,
    paths: dict[str, tuple[Path, ...]],
    class_lists: dict[Task, Path | None],
    is_pooled: bool = False,
) -> _LoadResult:
    """Read the label files in `paths` and the `class_lists`, and collect all errors.

    If `is_pooled`, the classes come from all splits instead of `train`.
    """
    errors = ErrorCollector()
    notes = list[str]()
    video_metadata = VideoMetadata(config)
    missing_splits = {
        name: roots[0] for name, roots in paths.items() if config.dataset and not roots[0].exists()
    }
    files = read_split_files(
        config,
        {name: roots for name, roots in paths.items() if name not in missing_splits},
        errors,
        notes,
    )
    loaded_class_lists = {}
    for task, path in class_lists.items():
        if path:
            with errors.collect_errors():
                loaded_class_lists[task] = path, _load_class_list(config, path, task, files, notes)
    verbs = loaded_class_lists["verb"][1].values() if "verb" in loaded_class_lists else ()
    rows = annotate_splits(config, files, verbs, video_metadata, errors, notes)
    rows = _reconcile_sources(config, rows, errors, [] if config.dataset else notes)
    rows = assign_participants(rows, notes)
    for name, split in load_manifest(config.dataset).splits.items() if config.dataset else ():
        rows[name] = [row for row in rows.get(name, []) if split.has_participant(row.participant)]
    if not errors:
        with errors.collect_errors():
            rows = create_validation_split(config, rows)
    rows = drop_unreviewed(rows, is_pooled, notes)
    rows = {name: split_rows for name, split_rows in rows.items() if split_rows}
    with errors.collect_errors():
        check_ids(rows)
    class_names: dict[Task, dict[int, str]] = {task: {} for task in TASKS}
    class_indexes: dict[Task, dict[Label, int]] = {task: {} for task in TASKS}
    for task in (task for task in TASKS if task in loaded_class_lists or not class_lists[task]):
        with errors.collect_errors():
            # No warnings: the official class lists have classes without training examples.
            task_notes = [] if config.dataset else notes
            class_names[task], class_indexes[task] = index_labels(
                task, rows, loaded_class_lists.get(task), errors, task_notes, is_pooled
            )
    dataset = Dataset(
        config.dataset,
        {task: tuple(name_by_number.values()) for task, name_by_number in class_names.items()},
        _build_segments(rows, class_indexes),
        missing_splits,
        {task: tuple(name_by_number) for task, name_by_number in class_names.items()},
        video_metadata.record,
        _merge_coverage(rows),
        frozenset(row.video_id for row in flatten_splits(rows) if row.is_unreviewed),
    )
    video_state = _get_video_state(config) if video_metadata.has_accessed_videos else None
    return _LoadResult(dataset, errors, list(dict.fromkeys(notes)), video_state)


def _reconcile_sources(
    config: DataConfig, splits: Splits, errors: ErrorCollector, notes: list[str]
) -> Splits:
    """Resolve the spans of video that several files, raters or models have labelled."""
    if not errors:
        with errors.collect_errors():
            splits = apply_acceptance(config, splits)
    splits = assign_class_numbers(drop_superseded(splits, notes))
    reconciled_splits = {}
    for split, rows in splits.items():
        with errors.collect_errors():
            rows = select_raters(rows, config.rater, notes)
        reconciled_splits[split] = merge_duplicates(rows, notes)
    return reconciled_splits


def _merge_coverage(splits: Splits) -> dict[str, list[Span]]:
    """Return the union of the labelled spans of each partially labelled video."""
    # Deduplicate by id(): the rows of one source share one tuple, which may be long.
    coverages: dict[str, dict[int, tuple[Span, ...]]] = defaultdict(dict)
    for row in flatten_splits(splits):
        coverages[row.video_id][id(row.coverage)] = row.coverage
    spans_by_video = {
        video_id: merge_spans(itertools.chain(*coverage_by_id.values()))
        for video_id, coverage_by_id in coverages.items()
    }
    return {video_id: spans for video_id, spans in spans_by_video.items() if spans != [UNBOUNDED]}


def _load_class_list(
    config: DataConfig, path: Path, task: Task, files: dict[str, list[LabelFile]], notes: list[str]
) -> dict[int, str]:
    """Read the class list at `path`, using the labels in `files` to disambiguate its format."""
    entries = (entry for file in flatten_splits(files) for entry in file.entries)
    used_labels = {entry.cells.get(task) or entry.cells.get("action", "") for entry in entries}
    class_names = read_class_list(path, task, config.encoding, used_labels, notes)
    check_encoding(
        path,
        config.encoding,
        [(f"class {class_number}", [name]) for class_number, name in class_names.items()],
        notes,
    )
    return class_names


def _build_segments(
    splits: Splits, class_indexes: dict[Task, dict[Label, int]]
) -> dict[str, list[Segment]]:
    """Convert each split's annotations to segments, with the `class_indexes` of their labels."""
    verb_map = class_indexes["verb"]
    noun_map = class_indexes["noun"]
    return {
        name: [
            Segment(*row[:5], verb_map.get(verb), noun_map.get(noun), (verb.word, noun.word))
            for row in rows
            for verb, noun in [
                (row.labels.get("verb", _NO_LABEL), row.labels.get("noun", _NO_LABEL))
            ]
        ]
        for name, rows in splits.items()
    }
