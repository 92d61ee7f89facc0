"""Dense features and their labels, in the layout that ActionFormer and OpenTAD read."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from epic_common.config import TASKS, Config, Task
from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_common.files import remove_temporary_files, stage_file, write_text
from epic_common.segments import UNKNOWN_LABEL, Segment, create_video_segment
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.requirements import resolve_requirements
from epic_common.stores.span_files import open_span_reader
from epic_common.stores.store import CacheStatus
from epic_common.video.ids import get_file_stem
from epic_extract.job import create_video_collection, extract_stores
from epic_manifests.dataset import Dataset, load_dataset

_SUBSETS = {"train": "training", "val": "validation", "test": "testing"}


def export_features(config: Config, output_directory: Path, overwrite: bool = False) -> str:
    """Extract any missing dense features, and write them with their labels.

    Args:
        config: The project config, which must have a run with a timeline model.
        output_directory: The directory for the feature, label and class list files.
        overwrite: Whether `output_directory` may be non-empty.

    Returns:
        A summary with the video count, the feature dimension and the frame rate.

    Raises:
        EpicError: If no run has a timeline model, `output_directory` is not empty, a video is in
            several splits, or extraction fails.
    """
    runs = (run for run in config.get_runs().values() if run.timeline_branch)
    if not (run := next(runs, None)):
        raise EpicError(
            "No run has a timeline model. `epic init --preset own-data` configures one."
        )
    if output_directory.exists() and any(output_directory.iterdir()) and not overwrite:
        raise EpicError(
            f"{output_directory} is not empty. Specify an empty directory, or pass --overwrite."
        )
    dataset = load_dataset(config.data)
    branch_name = run.timeline_branch or ""
    subsets = _get_subsets(dataset)
    store = resolve_requirements(config, run).embeddings[branch_name]
    extract_stores(config, [store.frame_store, store]).raise_if_failed()
    collection = create_video_collection(config)
    fps = 2 / run.step_seconds
    statuses = {video_id: store.get_status(collection, video_id) for video_id in collection.videos}
    for video_id, status in statuses.items():
        feature_dim = _write_features(
            store, status, fps / 2, output_directory / "features" / f"{get_file_stem(video_id)}.npy"
        )
    for task in (task for task in TASKS if dataset.classes[task]):
        # ActionFormer requires the label ids in use to be consecutive from 0.
        labels = {segment.get_label(task) for segment in dataset.get_segments(dataset.splits)}
        class_names = [name for index, name in enumerate(dataset.classes[task]) if index in labels]
        label_ids = {name: index for index, name in enumerate(class_names)}
        database = {
            get_file_stem(video_id): {
                "subset": subsets[video_id],
                "duration": status.duration,
                "fps": fps,
                "frame": round(status.duration * fps),
                "annotations": _build_annotations(
                    collection.videos[video_id], task, dataset.classes[task], label_ids
                ),
            }
            for video_id, status in sorted(statuses.items())
        }
        write_text(output_directory / f"{task}.json", json.dumps({"database": database}))
        write_text(output_directory / f"{task}_classes.txt", "\n".join([*class_names, ""]))
    layout = f"{feature_dim} channels, one row per 2 frames at {fps:g} fps"
    return f"{output_directory}: {format_count(len(statuses), 'video')}, {layout}."


def _get_subsets(dataset: Dataset) -> dict[str, str]:
    """Return each video's ActivityNet subset. Raise `EpicError` if a video is in several."""
    subsets: dict[str, set[str]] = {}
    for split, segments in dataset.splits.items():
        for segment in segments:
            subsets.setdefault(segment.video_id, set()).add(_SUBSETS.get(split, split))
    if multi_split_videos := [
        video_id for video_id, subset_names in subsets.items() if len(subset_names) > 1
    ]:
        raise EpicError(
            "The export format allows one split per video, and these videos are in several: "
            f"{format_truncated_list(multi_split_videos)}."
        )
    return {video_id: subset_names.pop() for video_id, subset_names in subsets.items()}


def _write_features(
    store: EmbeddingStore, status: CacheStatus, steps_per_second: float, path: Path
) -> int:
    """Write one video's features (steps, feature_dim) to `path`, and return `feature_dim`.

    Only one chunk is in memory at a time.
    """
    chunks = store.sampler.sample_spans(create_video_segment("", status.duration), status.duration)
    remove_temporary_files(path)
    # Avoid mmap: Windows cannot rename a mapped file, and a full disk would raise SIGBUS.
    with (
        open_span_reader(status.path) as read_rows,
        stage_file(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        steps_per_chunk, feature_dim = read_rows(chunks[:1])[0].shape
        row_count = min(
            math.ceil(status.duration * steps_per_second), steps_per_chunk * len(chunks)
        )
        header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, feature_dim)}
        np.lib.format.write_array_header_1_0(file, header)
        for first_row, chunk in zip(range(0, row_count, steps_per_chunk), chunks, strict=False):
            file.write(read_rows([chunk])[0, : row_count - first_row].astype("<f4").tobytes())
    return int(feature_dim)


def _build_annotations(
    segments: Sequence[Segment], task: Task, classes: Sequence[str], label_ids: dict[str, int]
) -> list[Any]:
    """Return an ActivityNet annotation for each of `segments` with a known `task` label."""
    return [
        {
            "segment": [segment.start, segment.stop],
            "label": classes[label],
            "label_id": label_ids[classes[label]],
        }
        for segment in sorted(segments, key=lambda segment: segment.start)
        if (label := segment.get_label(task)) is not None and label != UNKNOWN_LABEL
    ]
