"""Reading of a split's cached features, from stores that are validated before training."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.config import CLIP, NetworkConfig
from epic_common.errors import EpicError, format_count, format_truncated_list, raise_errors
from epic_common.files import compute_digest
from epic_common.sampling import ClipSampler, View
from epic_common.segments import Segment
from epic_common.spans import UNBOUNDED
from epic_common.stores.caches import open_cache
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import find_window_rows, pool_objects, read_objects
from epic_common.stores.embeddings import EncoderMetadata, read_embeddings
from epic_common.stores.features import FeatureStore, open_features
from epic_common.stores.requirements import Requirements, iter_statuses
from epic_common.stores.span_files import open_span_reader
from epic_common.stores.store import CacheStatus, VideoCollection
from epic_common.stores.thumbnails import THUMBNAILS
from epic_common.video.identity import to_revision_identity
from epic_common.video.sources import VideoSources


class StoredVideo(NamedTuple):
    """The status of one video's file in each store that a run reads."""

    frames: CacheStatus
    detections: CacheStatus | None
    embeddings: dict[str, CacheStatus]

    @property
    def duration(self) -> float:
        return (self.detections or self.frames).duration


@dataclass(frozen=True)
class FeatureReader:
    """A list of segments, and access to the cached features of their videos."""

    requirements: Requirements
    segments: list[Segment]
    """The segments, sorted by video and time."""
    videos: dict[str, StoredVideo]
    parent: "FeatureReader | None" = None
    """The reader that `select_segments` created this one from, if any."""

    def select_segments(
        self, requirements: Requirements, segments: Iterable[Segment]
    ) -> "FeatureReader":
        """Return a reader of a subset of `self.segments`, without reading the stores again.

        `requirements` must name the same stores as `self.requirements`.
        """
        sorted_segments = _sort_segments(segments)
        return FeatureReader(
            requirements,
            sorted_segments,
            {segment.video_id: self.videos[segment.video_id] for segment in sorted_segments},
            self,
        )

    @cached_property
    def sampler(self) -> ClipSampler:
        return ClipSampler.from_run(self.requirements.run)

    @property
    def revisions(self) -> tuple[str, str]:
        """The revisions of the detector and the encoders of the caches. An unknown one is ""."""
        detector_revisions = (
            video.detections.record.revision for video in self.videos.values() if video.detections
        )
        encoders = map(self.get_encoder_metadata, sorted(self.requirements.embeddings))
        return _get_single_revision(detector_revisions, "detector"), "".join(
            metadata.revision for metadata in encoders
        )

    def get_encoder_metadata(self, feature_name: str) -> EncoderMetadata:
        """Return the metadata of the encoder that computed `feature_name` for all videos."""
        encoders: list[EncoderMetadata] = [
            video.embeddings[feature_name].record.encoder for video in self.videos.values()
        ]
        _get_single_revision((encoder.revision for encoder in encoders), "encoder")
        return max(encoders, key=lambda encoder: encoder.revision)

    def matches_revisions(self, revisions: tuple[str, str]) -> bool:
        """Return whether `revisions` equal `self.revisions`. An unknown revision matches any."""
        pairs = zip(self.revisions, revisions, strict=True)
        return all(len({*pair} - {""}) < 2 for pair in pairs)

    @property
    def object_width(self) -> int:
        """The width of the cached object features, or 0 if the run has no detections."""
        status = self._first_video.detections
        return _read_feature_width(status) if status else 0

    @property
    def clip_width(self) -> int:
        """The width of the cached clip features, or 0 if the run has none."""
        if isinstance(self.requirements.frames, FeatureStore):
            return int(open_features(self._first_video.frames.path).shape[1])
        status = self._first_video.embeddings.get(CLIP)
        return _read_feature_width(status) if status else 0

    @property
    def _first_video(self) -> StoredVideo:
        return next(iter(self.videos.values()))

    def compute_digest(self, segment_details: Sequence[object], code_revision: int) -> str:
        """Return an order-independent digest of the video, times and detail of each segment.

        `segment_details` has one item per segment. `code_revision` sets the video identity format.
        """
        sources = {
            video_id: [
                to_revision_identity(status.source if status else "", code_revision)
                for status in (video.frames, video.detections)
            ]
            for video_id, video in self.videos.items()
        }
        pairs = zip(self.segments, segment_details, strict=True)
        rows = (
            (
                segment.key,
                *sources[segment.video_id],
                str(segment_detail),
                *self._get_visibility_fingerprint(segment),
            )
            for segment, segment_detail in pairs
        )
        return compute_digest(sorted(rows))

    def _get_visibility_fingerprint(self, segment: Segment) -> list[float]:
        """Return the values by which `segment.visible_span` affects the digest.

        Retraining is expensive, so a run with detections is stale only if its masked ticks change.
        """
        if segment.visible_span == UNBOUNDED:
            return []
        if not self.requirements.detections:
            return list(segment.visible_span)
        ticks = self.sampler.get_tick_range(segment, self.videos[segment.video_id].duration)
        return [tick for tick in ticks if not segment.is_visible(tick / self.sampler.fps)]

    def read_clip_features(self, video_id: str, views: Sequence[View]) -> NDArray[Any]:
        """Return the cached clip features of `views` in one video: (views, tokens, width)."""
        video = self.videos[video_id]
        spans = [view.span for view in views]
        store = self.requirements.frames
        if isinstance(store, FeatureStore):
            token_grid = NetworkConfig.narrow_type(self.requirements.run).token_grid
            return store.read_features(video.frames.path, spans, token_grid[0] if token_grid else 1)
        rows = read_embeddings(video.embeddings[CLIP].path, spans)
        return rows.reshape(len(rows), -1, rows.shape[-1])

    @cached_property
    def branch_features(self) -> dict[str, NDArray[np.float32]]:
        """Each branch's features, averaged over a segment's views or frames: (segments, width)."""
        if self.parent:
            rows_by_key = {segment.key: row for row, segment in enumerate(self.parent.segments)}
            rows = [rows_by_key[segment.key] for segment in self.segments]
            return {name: features[rows] for name, features in self.parent.branch_features.items()}
        groups = itertools.groupby(self.segments, lambda segment: segment.video_id)
        video_features = [
            self.read_branch_features(video_id, list(segments)) for video_id, segments in groups
        ]
        return {
            name: np.concatenate([features[name] for features in video_features])
            for name in self.requirements.embeddings
        }

    def read_branch_features(
        self, video_id: str, segments: Sequence[Segment], on_grid: bool = False
    ) -> dict[str, NDArray[np.float32]]:
        """Return each branch's mean features for `segments` of one video: (segments, width).

        With `on_grid`, samples are snapped to a dense cache's grid, so that any span can be read.
        """
        video = self.videos[video_id]
        features = {}
        for name, store in self.requirements.embeddings.items():
            sampler = store.sampler.snap_to_grid() if on_grid else store.sampler
            status = video.embeddings[name]
            with open_span_reader(status.path) as read_rows:
                pooled_rows = [
                    sampler.pool_rows(read_rows, status.cached, segment, video.duration)
                    for segment in segments
                ]
            features[name] = np.stack(pooled_rows)
        return features

    def read_pooled_objects(self, video_id: str, views: Sequence[View]) -> NDArray[np.float32]:
        """Return the maximum over the box features of each of `views`: (views, width)."""
        if (status := self.videos[video_id].detections) is None:
            return np.zeros((len(views), 0), np.float32)
        with open_cache(status.path) as file:
            return pool_objects(file, self._find_rows(file, status, views), self._top_k_scope)

    def read_window_objects(self, video_id: str, view: View) -> dict[str, NDArray[Any]]:
        """Return the `features`, `boxes`, `times`, `scores` and `labels` of the M boxes in `view`.

        Each array is (M, ...). `times` are in seconds from the view's centre.
        """
        status = self.videos[video_id].detections
        assert status is not None
        with open_cache(status.path) as file:
            (rows,) = self._find_rows(file, status, [view])
            objects = read_objects(file, rows, self._top_k_scope)
        return objects | {"times": (objects["times"] - sum(view.span) / 2).astype(np.float32)}

    @property
    def _top_k_scope(self) -> str:
        assert self.requirements.detections is not None
        return self.requirements.detections.config.top_k_scope

    def _find_rows(self, file: Any, status: CacheStatus, views: Sequence[View]) -> list[slice]:
        """Return the rows of the detection cache `file` in the window of each of `views`."""
        if not np.array_equal(np.rint(file["time"][:] * self.sampler.fps), status.cached):
            raise EpicError(f"{status.path} was replaced during the run. Rerun the command.")
        windows = [find_window_rows(status.cached, view.window) for view in views]
        assert all(windows), "open_feature_reader checks that the cache covers every window"
        return list(filter(None, windows))


def _read_feature_width(status: CacheStatus) -> int:
    with open_cache(status.path) as file:
        return int(file["features"].shape[-1])


def _get_single_revision(revisions: Iterable[str], model_kind: str) -> str:
    """Return the only non-empty value in `revisions`, or "". Raise `EpicError` if they differ."""
    unique_revisions = sorted(set(revisions) - {""})
    if len(unique_revisions) > 1:
        raise EpicError(
            f"The cache mixes {model_kind} revisions: {format_truncated_list(unique_revisions)}. "
            "Delete the cache, then re-extract it."
        )
    return "".join(unique_revisions)


def open_feature_reader(
    work_directory: Path,
    sources: VideoSources,
    requirements: Requirements,
    segments: list[Segment],
    is_complete: bool = True,
) -> FeatureReader:
    """Return a reader of `segments`, after validating each store in `requirements`.

    Args:
        work_directory: The directory that contains the stores.
        sources: The source videos, to detect stale caches.
        requirements: The run and the stores that it reads.
        segments: The segments to read, in any order.
        is_complete: False if the stores are temporary, and cover only `segments`.

    Raises:
        EpicError: If a video is missing or stale in a store.
    """
    collection = VideoCollection(work_directory, sources, defaultdict(list), is_complete)
    for segment in segments:
        collection.videos[segment.video_id].append(segment)
    stored_videos = {}
    errors = []
    for video_id in list(collection.videos):
        try:
            stored_videos[video_id] = _read_stored_video(collection, video_id, requirements)
        except EpicError as error:
            errors.append(f"{video_id}: {error}")
    raise_errors(f"Training cannot read {format_count(len(errors), 'video')}:", errors, max_count=5)
    return FeatureReader(requirements, _sort_segments(segments), stored_videos)


def _sort_segments(segments: Iterable[Segment]) -> list[Segment]:
    """Sort `segments` by video and time, so that the order of annotations affects no result."""
    return sorted(
        segments, key=lambda segment: (segment.video_id, segment.start, segment.stop, segment.id)
    )


def _read_stored_video(
    collection: VideoCollection, video_id: str, requirements: Requirements
) -> StoredVideo:
    """Return the statuses of `video_id`. Raise `EpicError` if an input store is not current."""
    statuses = dict(
        zip(
            requirements.stores,
            iter_statuses(requirements.stores, collection, video_id),
            strict=True,
        )
    )
    for store in requirements.input_stores:
        if reasons := statuses[store].reasons:
            command = "detections" if store is CLIPS and requirements.detections else store.kind
            command = "embeddings" if store is THUMBNAILS else command
            raise EpicError(f"{format_truncated_list(reasons)}. Run `epic-extract {command}`.")
    detections = statuses[requirements.detections] if requirements.detections else None
    embeddings = {name: statuses[store] for name, store in requirements.embeddings.items()}
    return StoredVideo(statuses[requirements.frames], detections, embeddings)
