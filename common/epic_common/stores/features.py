"""Clip features computed by another tool: one array per video, at a constant rate."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.config import ClipFeaturesConfig
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import fingerprint
from epic_common.sampling import BLANK_SPAN
from epic_common.segments import Segment, estimate_duration
from epic_common.spans import Span
from epic_common.stores.store import CacheStatus, Store, VideoCollection
from epic_common.video.file import VideoFile
from epic_common.video.ids import split_video_path

# A sliding-window network omits up to one clip at the ends of a video.
_TOLERANCE_SECONDS = 3.0
_TOLERANCE_FRACTION = 0.02


class FeatureStore(Store):
    """A store of the user's feature files. A missing or mismatched file is an error."""

    kind = "features"
    suffix = ".npy"
    is_reusable = False

    def __init__(self, config: ClipFeaturesConfig) -> None:
        self.config = config
        self.name = config.folder.name

    def get_directory(self, work_directory: Path) -> Path:
        return self.config.folder

    @functools.cached_property
    def _paths_by_id(self) -> dict[str, list[Path]]:
        """Feature files by each suffix of their relative path, as videos are indexed."""
        paths_by_id: dict[str, list[Path]] = {}
        for path in sorted(self.config.folder.rglob("[!.]*.npy")):
            components = split_video_path(str(path.relative_to(self.config.folder).with_suffix("")))
            for start in range(len(components)):
                paths_by_id.setdefault("/".join(components[start:]), []).append(path)
        return paths_by_id

    def get_path(self, work_directory: Path, video_id: str) -> Path:
        if self.config.folder.is_file():  # `predict` can pass the file of its single video.
            return self.config.folder
        if len(paths := self._paths_by_id.get(video_id, [])) != 1:
            raise EpicError(
                f"several feature files match the video id: {format_truncated_list(paths)}. "
                "Remove all but one."
                if paths
                else f"there is no {video_id}.npy under {self.config.folder}. Save its features "
                "there with numpy.save, as (rows, width)."
            )
        return paths[0]

    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        path = self.get_path(collection.work_directory, video_id)
        sources = collection.sources
        rate = self.config.rate
        covered_seconds = len(open_features(path)) / rate
        duration = required_seconds = estimate_duration(collection.videos[video_id])
        if has_video := sources.has_source(video_id, "video"):
            clock = sources.get_clock(video_id)
            with VideoFile(sources.find_path(video_id), enable_probing=False, clock=clock) as file:
                duration = required_seconds = file.duration
        tolerance = (
            min(_TOLERANCE_SECONDS, required_seconds / 3)
            + _TOLERANCE_FRACTION * required_seconds
            + 1 / rate
        )
        if covered_seconds < required_seconds - tolerance or (
            has_video and covered_seconds > required_seconds + tolerance
        ):
            raise EpicError(
                f"at {rate:g} rows per second, {path} covers {covered_seconds:.1f} s, but the "
                f"{'video lasts' if has_video else 'segments end at'} {required_seconds:.1f} s. "
                "Correct clip_features.rate; the array must be (rows, width)."
            )
        return CacheStatus(path, self.read_source(path), duration)

    def read_source(self, path: Path) -> str:
        return fingerprint(path)

    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        return 0

    def read_features(
        self, path: Path, spans: Sequence[Span], step_count: int
    ) -> NDArray[np.float32]:
        """Return the mean row of each of `step_count` equal intervals of each span.

        The shape is (spans, steps, width). An interval in which no row is centred gets the nearest.
        """
        rows = open_features(path)
        rate = self.config.rate
        offset = self.config.first_row_time
        starts, stops = np.transpose(spans)
        edges = (np.linspace(starts, stops, step_count + 1, axis=1) - offset) * rate
        pooled_features = np.empty((len(spans), step_count, rows.shape[1]), np.float32)
        for index, step in np.ndindex(len(spans), step_count):
            start_position, stop_position = edges[index, step : step + 2]
            start, stop = np.clip(
                np.ceil([start_position - 1e-6, stop_position - 1e-6]), 0, len(rows)
            ).astype(int)
            if stop <= start:
                start = int(np.clip(round((start_position + stop_position) / 2), 0, len(rows) - 1))
            pooled_features[index, step] = rows[start : max(stop, start + 1)].mean(
                axis=0, dtype=np.float32
            )
        pooled_features[[span == BLANK_SPAN for span in spans]] = 0
        if not np.isfinite(pooled_features).all():
            raise EpicError(f"{path} contains NaN or infinite values.")
        return pooled_features


def open_features(path: Path) -> NDArray[Any]:
    """Memory-map the array (rows, width) in `path`, and check its shape and dtype."""
    try:
        rows: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise EpicError(f"{path} is not a numeric .npy file ({error}).") from error
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "fiu":
        raise EpicError(
            f"{path} is {rows.dtype} {rows.shape}. Expected numbers of shape (rows, width)."
        )
    return rows
