"""Writers for a video's detection caches, which merge new rows with those of existing files."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from epic_common.config import Features
from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.models.references import to_portable_references
from epic_common.runtime.signals import defer_stop_signals
from epic_common.sampling import get_window_ticks
from epic_common.segments import Segment, clamp_segments
from epic_common.stores.caches import merge_precisions, open_cache
from epic_common.stores.detections import (
    ROW_DATASETS,
    DetectionsRecord,
    DetectionStore,
    compute_segments_digest,
    find_window_rows,
    pool_objects,
)
from epic_common.stores.store import CacheStatus
from epic_common.video.identity import is_frames_identity
from epic_common.video.pixels import Pixels
from epic_extract.runner import VideoTask

_COPY_BATCH_SIZE = 256


class DetectorInfo(NamedTuple):
    """The detector metadata that is available only after loading the detector."""

    revision: str
    precision: str
    classes: tuple[str, ...]


class CacheWriter:
    """The writer of one video's files in `pending_caches`.

    The files are committed only if the video's task succeeds.
    """

    def __init__(
        self, task: VideoTask, pending_caches: list[tuple[DetectionStore, CacheStatus]]
    ) -> None:
        self.task = task
        self._pending_caches = pending_caches
        self.ticks = np.unique(
            np.concatenate(
                [np.empty(0, np.int64), *(status.missing for _, status in pending_caches)]
            )
        )
        self.source_size = (0, 0)
        """The width and height of the source frames, before resizing for the detector."""
        self._files: dict[str, _CacheFile] = {}

    def write_row(
        self,
        tick: int,
        row: dict[str, NDArray[Any]],
        features: dict[Features, NDArray[Any]],
        detector_info: DetectorInfo,
    ) -> None:
        """Write the detections and `features` of the frame at `tick` to each pending cache."""
        for store, status in self._pending_caches:
            store_features = features[store.config.features]  # (K, D)
            if store.name not in self._files:
                self._create_file(
                    store, status, detector_info, self.source_size, store_features.shape[1]
                )
            self._files[store.name].write_row(tick, {**row, "features": store_features})

    def finalize_files(self) -> None:
        """Write the pooled segment features to each pending cache."""
        for store, status in self._pending_caches:
            if store.name not in self._files:  # Only the segments or the window changed.
                previous_record = status.record
                detector_info = DetectorInfo(
                    previous_record.revision, previous_record.precision, previous_record.classes
                )
                with open_cache(status.path) as file:
                    feature_dim = file["features"].shape[2]
                self._create_file(
                    store, status, detector_info, previous_record.source_size, feature_dim
                )
            self._files[store.name].add_segments()

    def _create_file(
        self,
        store: DetectionStore,
        status: CacheStatus,
        detector_info: DetectorInfo,
        source_size: tuple[int, int],
        feature_dim: int,
    ) -> None:
        """Check the detector's revision, and create the temporary cache file of `store`."""
        config = store.config
        previous_record = status.record
        if previous_record and previous_record.revision not in ("", detector_info.revision):
            raise EpicError(
                f"{config.detector} has changed since {status.path} was written. "
                "Move or rename the cache directory to extract with the new version."
            )
        segments = clamp_segments(self.task.collection.videos[self.task.video_id], status.duration)
        record = DetectionsRecord(
            settings=store.settings,
            models=to_portable_references(store.models),
            revision=detector_info.revision,
            classes=detector_info.classes,
            precision=merge_precisions(
                detector_info.precision, previous_record.precision if previous_record else ""
            ),
            source=status.source,
            source_kind="frames" if is_frames_identity(status.source) else "video",
            source_size=source_size,
            duration=status.duration,
            window=config.window,
            top_k_scope=config.top_k_scope,
            segments=compute_segments_digest(segments),
        )
        ticks = np.union1d(status.cached, self.ticks)
        self._files[store.name] = _CacheFile(
            self.task.stack, status, record, segments, ticks, feature_dim
        )


class Frame(NamedTuple):
    """A resized frame, with its tick and the writer that receives its detections."""

    writer: CacheWriter
    tick: int
    pixels: Pixels


class _CacheFile:
    """One cache file. Rows are streamed to a temporary file, so memory use is bounded."""

    def __init__(
        self,
        stack: ExitStack,
        status: CacheStatus,
        record: DetectionsRecord,
        segments: Sequence[Segment],
        ticks: NDArray[np.int64],
        feature_dim: int,
    ) -> None:
        self._record = record
        self._ticks = ticks
        self._segments = segments
        temporary_path = stack.enter_context(stage_file(status.path))
        # With a Python file object, a full disk raises a plain OSError, and HDF5 takes no lock.
        raw_file = stack.enter_context(temporary_path.open("w+b"))
        with defer_stop_signals():  # An interrupted open would leave an HDF5 handle to `raw_file`.
            self._file = file = stack.enter_context(h5py.File(raw_file, "w"))
        shape = len(ticks), record.settings["top_k"]
        file.attrs["epic"] = record.to_json()
        file["time"] = ticks / record.settings["fps"]
        file.create_dataset("count", shape[:1], np.int32)
        file.create_dataset("boxes", (*shape, 4), np.float32)
        file.create_dataset("scores", shape, np.float32)
        file.create_dataset("labels", shape, np.int32)
        file.create_dataset("features", (*shape, feature_dim), np.float16)
        self._datasets = {name: file[name] for name in ROW_DATASETS}
        if status.record:
            self._copy_rows(status)

    def write_row(self, tick: int, row: dict[str, NDArray[Any]]) -> None:
        index = int(np.searchsorted(self._ticks, tick))
        for name, dataset in self._datasets.items():
            dataset[index] = row[name]

    def add_segments(self) -> None:
        """Write each segment's id, and the object feature pooled around its centre."""
        record = self._record
        file = self._file
        segments = self._segments
        file.create_dataset(
            "segments/id", data=[segment.id for segment in segments], dtype=h5py.string_dtype()
        )
        windows = []
        for segment in segments:
            centre = (segment.start + segment.stop) / 2
            window = get_window_ticks(
                centre, record.window, record.settings["fps"], record.duration
            )
            rows = find_window_rows(self._ticks, window)
            assert rows is not None, "the plan covers the centre of each segment"
            windows.append(rows)
        pooled_features = pool_objects(file, windows, record.top_k_scope)
        file["segments/feature"] = pooled_features.astype(np.float16)

    def _copy_rows(self, status: CacheStatus) -> None:
        """Copy the reusable rows from the existing cache file at `status.path`."""
        indices = np.searchsorted(self._ticks, status.cached)
        with open_cache(status.path) as previous_file:
            for start in range(0, len(indices), _COPY_BATCH_SIZE):
                rows = slice(start, start + _COPY_BATCH_SIZE)
                for name, dataset in self._datasets.items():
                    dataset[indices[rows]] = previous_file[name][rows]
