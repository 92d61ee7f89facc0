"""Predicting several videos: finding their files, and collecting their predictions."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tabulate import tabulate

from epic_common.errors import EpicError, format_count, format_truncated_list, raise_errors
from epic_common.runtime.cluster import SHARD_MESSAGE, Shard, assign_shards
from epic_common.runtime.eta import track_job, track_stage
from epic_common.video.ids import to_video_id
from epic_common.video.sources import VideoSources
from epic_ensemble.predictions import escape_formula
from epic_workflow.predict.prediction import CSV_HEADINGS, HEADINGS, Prediction, format_csv

log = logging.getLogger("epic.predict")


class ProtectedLabelsError(EpicError):
    """The error for a video whose label files under `--out` are inputs of a split."""


@dataclass
class VideoPredictions:
    """The result of `Predictor.predict_all`. `str()` formats it as one table for each video.

    Attributes:
        predictions: The prediction of each video that succeeded, in input order.
        failed: The error message of each video that failed, keyed by its path.
        skipped: The paths of the videos that were not predicted again, because a split reads their
            label files.
    """

    predictions: list[Prediction] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def raise_if_failed(self) -> None:
        """Raise one error that lists the videos in `failed`, if there are any.

        Raises:
            EpicError: If a video failed.
        """
        errors = [f"{video}: {message}" for video, message in self.failed.items()]
        raise_errors(f"{format_count(len(errors), 'video')} failed:", errors)

    def as_csv(self) -> str:
        """Format all predictions as one CSV table.

        Returns:
            Text with a header, and one row for each action of each segment. The columns are
            `start`, `stop`, `rank`, `verb`, `noun`, `score` and `video`.
        """
        rows = [
            [*row, escape_formula(prediction.video)]
            for prediction in self.predictions
            for row in prediction.iter_csv_rows()
        ]
        return format_csv([[*CSV_HEADINGS, "video"], *rows])

    def format_review_table(self, count: int) -> str:
        """Format the least confident segments of all videos as a table.

        Args:
            count: The maximum number of segments to list.

        Returns:
            A text table in ascending order of the top score, divided by any novelty above 1.
        """
        pairs = [
            (result.video, segment) for result in self.predictions for segment in result.segments
        ]
        pairs.sort(key=lambda pair: pair[1].actions[0].score / max(pair[1].novelty or 0, 1))
        rows = [[video, *segment.format_row()] for video, segment in pairs[:count]]
        return tabulate(rows, ["video", *HEADINGS], disable_numparse=True)

    def __str__(self) -> str:
        return "\n\n".join(f"{prediction.video}\n{prediction}" for prediction in self.predictions)


def find_videos(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the id of each distinct video file in `paths`, which are files or directories.

    The id comes from the file's path relative to the given directory, or else from its name.
    """
    entries_by_path: dict[Path, tuple[Path, str]] = {}
    for path in paths:
        files = VideoSources(path).list_video_files() if path.is_dir() else [path]
        if not files:
            raise EpicError(f"{path} contains no video file.")
        for file in files:
            name = file.relative_to(path).as_posix() if path.is_dir() else file.name
            entries_by_path.setdefault(file.resolve(), (file, to_video_id(name)))
    return dict(entries_by_path.values())


def check_distinct_ids(video_ids: dict[Path, str]) -> None:
    """Raise `EpicError` if two `video_ids` are equal, ignoring case as some file systems do."""
    paths_by_id = defaultdict(list)
    for path, video_id in video_ids.items():
        paths_by_id[video_id.casefold()].append(path)
    if duplicates := next((paths for paths in paths_by_id.values() if len(paths) > 1), None):
        raise EpicError(
            f"{format_truncated_list(duplicates)} would write the same files under --out. Rename "
            "one, or pass a directory that contains them in different subdirectories."
        )


def select_shard(video_paths: Collection[Path], shard: Shard) -> list[Path]:
    """Return the `video_paths` that belong to `shard`. Shards have similar byte counts."""
    shard_index, shard_count = shard
    if shard_count == 1:
        return list(video_paths)
    sizes = {str(path): _get_file_size(path) for path in video_paths}
    shard_names = set(assign_shards(sizes, shard_count)[shard_index])
    log.info(SHARD_MESSAGE, shard_index + 1, shard_count, len(shard_names), len(sizes))
    return [path for path in video_paths if str(path) in shard_names]


def collect_predictions(
    video_paths: Collection[Path], predict: Callable[[Path], Prediction]
) -> VideoPredictions:
    """Call `predict` on each of `video_paths`. Failures are recorded instead of raised."""
    result = VideoPredictions()
    with track_job({path: _get_file_size(path) for path in video_paths}, are_seconds=False):
        for video_number, video in enumerate(video_paths, start=1):
            if len(video_paths) > 1:
                log.info("%d of %d: %s", video_number, len(video_paths), video)
            try:
                with track_stage(video):
                    result.predictions.append(predict(video))
            except ProtectedLabelsError as error:
                result.skipped.append(str(video))
                log.warning("%s: %s", video, error)
            except (EpicError, OSError) as error:
                message = str(error).removeprefix(f"{video}: ").removeprefix(f"{video} ")
                result.failed[str(video)] = message
                if video_number < len(video_paths):
                    log.warning("%s: %s", video, message)
    return result


def _get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it is missing, which its prediction reports."""
    return path.stat().st_size if path.exists() else 0
