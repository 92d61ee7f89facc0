"""The thumbnail store, which replaces the clip store if a run's encoders all read the source.

Like the clip store, it records each video's identity and duration, and it shows where a video is
blank or frozen.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from epic_common.sampling import ChunkSampler
from epic_common.segments import Segment, clamp_segments, create_video_segment, estimate_duration
from epic_common.spans import Span
from epic_common.stores.caches import CacheRecord
from epic_common.stores.span_files import open_span_reader, read_span_index
from epic_common.stores.store import CacheStatus, FrameStore, VideoCollection
from epic_common.video.pixels import Pixels
from epic_common.video.static_frames import THUMBNAIL_SIZE, ThumbnailReader

# These equal the presets' chunks, so that the thumbnails require no other frames to be decoded.
BLOCK_SECONDS = 2.0
FRAMES_PER_BLOCK = 16
_FPS = FRAMES_PER_BLOCK / BLOCK_SECONDS


class ThumbnailRecord(CacheRecord):
    """The record of one video's thumbnails."""

    FORMAT = "epic-thumbnails"

    duration: float


class ThumbnailStore(FrameStore):
    """The store of each video's luma thumbnails, in a row (frames, 32, 32) for each block."""

    kind = "thumbnails"
    suffix = ".h5"

    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        path = self.get_path(collection.work_directory, video_id)
        segments = collection.videos[video_id]
        reasons = [f"{path} does not exist"]
        if path.exists():
            record, span_index = read_span_index(path, ThumbnailRecord)
            # The thumbnails remain usable after their source has been deleted.
            source = collection.sources.get_identity(video_id, record.source)
            if not (reasons := record.get_stale_reasons({"the video": source})):
                clamp_segments(segments, record.duration)
                blocks = self.list_blocks(collection, video_id, record.duration)
                if missing_blocks := [block for block in blocks if block not in span_index]:
                    reasons = [f"{path} does not cover the whole video"]
                return CacheStatus(
                    path, source, record.duration, reasons, record, list(span_index), missing_blocks
                )
        collection.sources.get_clock(video_id)
        source = collection.sources.get_identity(video_id)
        duration = estimate_duration(segments)
        blocks = self.list_blocks(collection, video_id, duration)
        return CacheStatus(path, source, duration, reasons, missing=blocks)

    def list_blocks(
        self, collection: VideoCollection, video_id: str, duration: float
    ) -> list[Span]:
        """Return the required blocks: all of them, or for a partial store its segments' blocks."""
        segments = collection.videos[video_id]
        if collection.is_complete:
            segments = [create_video_segment(video_id, duration)]
        sampler = ChunkSampler(BLOCK_SECONDS)
        return sorted(
            {block for segment in segments for block in sampler.sample_spans(segment, duration)}
        )

    def check_can_extract(
        self, collection: VideoCollection, video_id: str, status: CacheStatus
    ) -> None:
        if status.reasons:
            collection.sources.find_path(video_id)

    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        return (estimate_duration(segments) + BLOCK_SECONDS) * _FPS * THUMBNAIL_SIZE**2

    def read_source(self, path: Path) -> str:
        return read_span_index(path, ThumbnailRecord)[0].source

    @contextmanager
    def open_thumbnails(self, path: Path) -> Iterator[ThumbnailReader]:
        duration = read_span_index(path, ThumbnailRecord)[0].duration
        with open_span_reader(path) as read_rows:

            def read_thumbnails(times: Sequence[float]) -> Iterator[Pixels]:
                frame_indices = (int(min(time, duration - 1e-3) * _FPS) for time in times)
                for block_index, block_frame_indices in itertools.groupby(
                    frame_indices, lambda frame_index: frame_index // FRAMES_PER_BLOCK
                ):
                    block = block_index * BLOCK_SECONDS, (block_index + 1) * BLOCK_SECONDS
                    (thumbnails,) = read_rows([block])
                    yield from (
                        thumbnails[frame_index % FRAMES_PER_BLOCK]
                        for frame_index in block_frame_indices
                    )

            yield ThumbnailReader(read_thumbnails, _FPS, duration)


THUMBNAILS = ThumbnailStore()
