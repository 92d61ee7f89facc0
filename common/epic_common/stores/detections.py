"""The detection cache: one immutable HDF5 file for each video and detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from epic_common.config import DetectionsConfig
from epic_common.errors import EpicError
from epic_common.files import compute_digest
from epic_common.models.references import Models
from epic_common.sampling import ClipSampler
from epic_common.segments import Segment, clamp_segments, estimate_duration
from epic_common.stores.caches import CacheRecord, CacheStore, open_cache
from epic_common.stores.clips import CLIPS
from epic_common.stores.store import CacheStatus, VideoCollection, check_has_source
from epic_common.video.identity import match_recorded_identity

ROW_DATASETS = ("count", "boxes", "scores", "labels", "features")
_BOX_DATASETS = ("boxes", "labels", "scores")
_ROW_BATCH_SIZE = 64
_CONTENT_SETTINGS = {"features", "size", "fps", "top_k", "score_threshold", "precision"}
_TYPICAL_WIDTHS = {"backbone": 2048, "head": 1024}


class Box(NamedTuple):
    """One detected object."""

    corners: list[float]
    """Coordinates x1, y1, x2, y2, as fractions of the frame size."""
    name: str
    score: float
    channel_fraction: float | None = None
    """Fraction of the frame's max-pooled feature channels whose maximum comes from this box."""


class DetectionsRecord(CacheRecord):
    """The record of one video's detection cache."""

    FORMAT = "epic-detections"

    revision: str
    """Commit of a Hugging Face detector."""
    classes: tuple[str, ...]
    source_kind: Literal["video", "frames"]
    source_size: tuple[int, int]
    duration: float
    window: float
    top_k_scope: str
    segments: str
    """Digest of the segments whose pooled features the file contains."""

    @property
    def model_revision(self) -> str:
        return self.revision


class DetectionStore(CacheStore):
    """The cache of one detector's boxes and features, at the ticks in the runs' windows."""

    kind = "detections"
    _record_class = DetectionsRecord

    def __init__(
        self, work_directory: Path, config: DetectionsConfig, models: Models, sampler: ClipSampler
    ) -> None:
        # Each file also stores each segment's pooled feature, for its window without a cutoff.
        self.samplers = {sampler, replace(sampler, cutoff=None)}
        self.config = config
        self.models = models
        # `window` only selects rows. It does not affect their content.
        self.settings = config.model_dump(include=_CONTENT_SETTINGS)
        self.name = self._resolve_name(work_directory, f"_{config.features}")

    @property
    def is_detector_pending(self) -> bool:
        """Whether the detector has yet to be fine-tuned."""
        return self.config.finetuned_variant is not None

    def check_has_detector(self) -> None:
        """Raise `EpicError` if the detector has yet to be fine-tuned."""
        if self.is_detector_pending:
            raise EpicError("There is no fine-tuned detector yet. Run `epic-extract finetune`.")

    def get_revision(self, work_directory: Path) -> str:
        revisions = (
            record.revision for record in self._iter_records(self.get_directory(work_directory))
        )
        detector = self.models["detector"]
        return (detector and detector.revision) or next(filter(None, revisions), "")

    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        clip_status = clip_status or CLIPS.get_status(collection, video_id)
        path = self.get_path(collection.work_directory, video_id)
        segments = collection.videos[video_id]
        reasons = [f"{path}, the cache of these detector settings, does not exist"]
        if path.exists():
            record, ticks = read_cache_index(path)
            if (record.settings, record.models) != (self.settings, self.models):
                raise EpicError(
                    f"{path} was written by another detector. Move it out of its directory."
                )
            source = match_recorded_identity(clip_status.source, record.source)
            if not (reasons := record.get_stale_reasons({"the video": source})):
                segments = clamp_segments(segments, record.duration)
                missing_ticks = np.setdiff1d(self.list_ticks(segments, record.duration), ticks)
                if len(missing_ticks):
                    segment_id = next(
                        segment.id
                        for segment in segments
                        if missing_ticks[0] in self.list_ticks([segment], record.duration)
                    )
                    reasons = [f"its detections do not cover the window of segment {segment_id}"]
                pooling_inputs = (
                    compute_segments_digest(segments),
                    self.config.window,
                    self.config.top_k_scope,
                )
                has_stale_pooling = pooling_inputs != (
                    record.segments,
                    record.window,
                    record.top_k_scope,
                )
                return CacheStatus(
                    path,
                    source,
                    record.duration,
                    reasons,
                    record,
                    ticks,
                    missing_ticks,
                    has_stale_pooling,
                )
        missing_ticks = self.list_ticks(segments, clip_status.duration)
        return CacheStatus(
            path,
            clip_status.source,
            clip_status.duration,
            reasons,
            None,
            missing_ticks[:0],
            missing_ticks,
        )

    def check_can_extract(
        self, collection: VideoCollection, video_id: str, status: CacheStatus
    ) -> None:
        check_has_source(collection, video_id, status, "detect")

    def list_ticks(self, segments: Sequence[Segment], duration: float) -> NDArray[np.int64]:
        """Return the sorted ticks that a window of any of `samplers` can include in `segments`."""
        ranges = [
            sampler.get_tick_range(segment, duration)
            for segment in segments
            for sampler in self.samplers
        ]
        return np.unique(np.concatenate([np.arange(ticks.start, ticks.stop) for ticks in ranges]))

    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        box_count = len(self.list_ticks(segments, estimate_duration(segments))) * self.config.top_k
        return 2 * _TYPICAL_WIDTHS[self.config.features] * (box_count + len(segments))


def compute_segments_digest(segments: Sequence[Segment]) -> str:
    """Return a digest of the ids and times of `segments`, independent of their order."""
    return compute_digest(sorted((segment.id, segment.start, segment.stop) for segment in segments))


def read_cache_index(path: Path) -> tuple[DetectionsRecord, NDArray[np.int64]]:
    """Return the record of the cache file `path`, and the ascending tick of each row: (F,)."""
    with open_cache(path) as file:
        record = DetectionsRecord.from_file(file, path)
        return record, np.rint(file["time"][:] * record.settings["fps"]).astype(np.int64)


def find_window_rows(ticks: NDArray[np.int64], window: range) -> slice | None:
    """Return the slice of `ticks` that equals `window`, or None if a tick is missing."""
    start, stop = np.searchsorted(ticks, [window.start, window.stop]).tolist()
    return slice(start, stop) if stop - start == len(window) else None


def pool_objects(
    file: h5py.File, windows: Sequence[slice], top_k_scope: str
) -> NDArray[np.float32]:
    """Return the object feature `o`, the maximum over the boxes, of each window: (windows, D).

    `windows` are slices of the rows of `file`. The feature of a window with no box is zero.
    Nearby windows are read together. If `top_k_scope` is "window", only a window's K top-scoring
    boxes are pooled.
    """
    features, counts, scores = (file[name] for name in ("features", "count", "scores"))
    top_k, width = features.shape[1:]
    pooled_features = np.zeros((len(windows), width), np.float32)
    max_stop = max(window.stop for window in windows)
    loaded_rows = slice(0, 0)
    for index in sorted(range(len(windows)), key=lambda index: windows[index].start):
        if (window := windows[index]).start == window.stop:
            continue
        if window.stop > loaded_rows.stop:
            loaded_rows = slice(
                window.start, max(window.stop, min(window.start + _ROW_BATCH_SIZE, max_stop))
            )
            is_valid_box = np.arange(top_k) < counts[loaded_rows][:, None]  # (rows, K)
            sort_keys = _convert_sortable_bits(features[loaded_rows].view(np.int16))  # (rows, K, D)
            sort_keys[~is_valid_box] = np.iinfo(np.int16).min
            row_maxima = sort_keys.max(axis=1)
            loaded_scores = scores[loaded_rows]
        rows = slice(window.start - loaded_rows.start, window.stop - loaded_rows.start)
        candidate_keys = row_maxima[rows]
        if top_k_scope == "window":
            order = np.argsort(-loaded_scores[rows][is_valid_box[rows]], kind="stable")
            candidate_keys = sort_keys[rows][is_valid_box[rows]][order[:top_k]]
        if is_valid_box[rows].any():
            pooled_features[index] = _convert_sortable_bits(candidate_keys.max(axis=0)).view(
                np.float16
            )
    return pooled_features


def read_objects(file: h5py.File, rows: slice, top_k_scope: str) -> dict[str, NDArray[Any]]:
    """Return the `features`, `boxes`, `scores`, `labels` and `times` of the boxes in `rows`."""
    top_k = file["scores"].shape[1]
    is_valid_box = np.arange(top_k) < file["count"][rows][:, None]  # (rows, K)
    objects = {name: file[name][rows][is_valid_box] for name in ("features", *_BOX_DATASETS)}
    objects["times"] = np.repeat(file["time"][rows], is_valid_box.sum(axis=1))
    if top_k_scope == "window":
        top_indices = np.sort(np.argsort(-objects["scores"], kind="stable")[:top_k])
        return {name: values[top_indices] for name, values in objects.items()}
    return objects


def _convert_sortable_bits(bits: NDArray[np.int16]) -> NDArray[np.int16]:
    """Map float16 bit patterns to integers with the same order. The map is its own inverse.

    NumPy compares integers much faster than float16 values.
    """
    return bits ^ (bits >> 15 & 0x7FFF)


def read_boxes(path: Path, time: float, with_channel_fractions: bool = False) -> list[Box]:
    """Return the boxes of the cached frame nearest to `time`, or [] if it is over a tick away.

    If `with_channel_fractions`, set each box's `channel_fraction`, and sort by it, descending.
    """
    with open_cache(path) as file:
        record = DetectionsRecord.from_file(file, path)
        times = file["time"][:]
        row = int(np.abs(times - time).argmin())
        if abs(times[row] - time) > 1 / record.settings["fps"]:
            return []
        columns = (file[name][row, : file["count"][row]].tolist() for name in _BOX_DATASETS)
        boxes = [
            Box(corners, record.classes[label], score)
            for corners, label, score in zip(*columns, strict=True)
        ]
        if not (with_channel_fractions and boxes):
            return boxes
        features = file["features"][row, : len(boxes)]
    max_box_indices = features.argmax(axis=0)[features.max(axis=0) > features.min(axis=0)]
    channel_counts = (
        np.bincount(max_box_indices, minlength=len(boxes))
        if len(max_box_indices)
        else np.ones(len(boxes))
    )
    fractions = (channel_counts / channel_counts.sum()).tolist()
    annotated_boxes = (
        box._replace(channel_fraction=fraction)
        for box, fraction in zip(boxes, fractions, strict=True)
    )
    return sorted(annotated_boxes, key=lambda box: -(box.channel_fraction or 0))
