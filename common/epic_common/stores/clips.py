"""The clip store: each video transcoded to 256p and 30 fps, as H.264 with fast seeking."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.video.frame import VideoFrame

from epic_common.files import stage_file
from epic_common.segments import Segment, clamp_segments, estimate_duration
from epic_common.spans import Span
from epic_common.stores.artifacts import CODE_REVISION, Artifact, BugFix, UnreadableError
from epic_common.stores.h264 import FPS, GOP_SIZE, GopEncoder, configure_h264_codec
from epic_common.stores.migrations import is_first_release_store
from epic_common.stores.store import CacheStatus, FrameStore, VideoCollection
from epic_common.video.file import NO_PROBING, VideoFile
from epic_common.video.identity import REDECODED_SUFFIX
from epic_common.video.reader import VideoReader
from epic_common.video.sources import OUTPUT_MARKER, Reader, SourceKind, VideoSources
from epic_common.video.static_frames import ThumbnailReader

SHORT_SIDE = 256
# The encoder is reset at this interval, so each interval's output is independent of the others.
_ENCODER_RESET_FRAMES = 15 * GOP_SIZE


# Bit rate of high-motion kitchen videos, rounded up. That of a static camera is far lower.
_BYTES_PER_SECOND = 200_000
_PICTURE_FIX = BugFix(2, "misread its pixel aspect ratio, fields, colours, stream or frame order")
_ORDER_FIX = BugFix(3, "misread the order of its frames")
_LENGTH_FIX = BugFix(3, "misread its duration")


class StoreRecord(Artifact):
    """The record of a stored video: its source identity, duration in seconds and frame size."""

    FORMAT = "epic-clips"

    source: str
    duration: float
    width: int
    height: int

    @property
    def inputs(self) -> dict[str, Any]:
        return {"the video": self.source}


class ClipStore(FrameStore):
    """The store of transcoded videos. Artifacts computed from its frames record its `source`."""

    kind = "clips"
    suffix = ".mp4"
    _record_class: type[StoreRecord] = StoreRecord
    _source_kind: SourceKind | None = None

    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        path = self.get_path(collection.work_directory, video_id)
        sources = collection.sources
        source_kind = self._source_kind
        record = read_store_record(path, self._record_class)
        # A stored video remains usable after its source has been deleted.
        source = sources.get_identity(video_id, record.source if record else "", source_kind)
        reasons = [f"{path} does not exist"]
        fixes = list[BugFix]()
        if record:
            is_older_revision = record.code_revision < CODE_REVISION and source == record.source
            if is_older_revision and not source_kind and sources.has_source(video_id, "video"):
                fixes = list_decoding_fixes(sources, video_id, record)
            if not (reasons := record.get_stale_reasons({"the video": source}, fixes)):
                clamp_segments(collection.videos[video_id], record.duration)
                return CacheStatus(path, source, record.duration, record=record)
        if not source_kind:
            sources.get_clock(video_id)
        source = sources.get_identity(video_id, kind=source_kind)
        duration = estimate_duration(collection.videos[video_id])
        return CacheStatus(path, source + (REDECODED_SUFFIX if fixes else ""), duration, reasons)

    def check_can_extract(
        self, collection: VideoCollection, video_id: str, status: CacheStatus
    ) -> None:
        if status.reasons:
            collection.sources.find_path(video_id, self._source_kind)

    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        return estimate_duration(segments) * _BYTES_PER_SECOND

    def read_source(self, path: Path) -> str:
        record = read_store_record(path, self._record_class)
        return record.source if record else ""

    @contextmanager
    def open_thumbnails(self, path: Path) -> Iterator[ThumbnailReader]:
        with open_store(path) as reader:
            yield ThumbnailReader.from_video(reader)


CLIPS = ClipStore()


def list_decoding_fixes(sources: VideoSources, video_id: str, record: StoreRecord) -> list[BugFix]:
    """Return the decoding fixes that can apply to the stored video. This opens its source."""
    sources.get_clock(video_id)
    should_decode = record.code_revision < _PICTURE_FIX.revision
    fixes, duration = _probe_video(sources.find_path(video_id), record.source, should_decode)
    # Earlier releases dropped the last frames of an AVI with B-frames, which was harmless.
    return fixes + ([_LENGTH_FIX] if abs(duration - record.duration) > 0.15 else [])


@functools.lru_cache(2**16)
def _probe_video(path: Path, _source: str, should_decode: bool) -> tuple[list[BugFix], float]:
    """Return the fixes that apply to `path`, and its duration. `_source` is only a cache key."""
    with (VideoReader if should_decode else VideoFile)(path, enable_probing=should_decode) as file:
        return _list_file_fixes(file), file.duration


def _list_file_fixes(file: VideoFile) -> list[BugFix]:
    has_nonstandard_frames = isinstance(file, VideoReader) and file.has_nonstandard_frames
    return [_PICTURE_FIX] * has_nonstandard_frames + [_ORDER_FIX] * file.has_unreliable_timestamps


def get_store_identity(source: str, reader: Reader) -> str:
    """Return `source` for a new store, with a suffix if an earlier release decoded differently."""
    is_redecoded = isinstance(reader, VideoFile) and _list_file_fixes(reader)
    return source.removesuffix(REDECODED_SUFFIX) + REDECODED_SUFFIX if is_redecoded else source


def list_stored_frames(
    collection: VideoCollection, video_id: str, duration: float
) -> Sequence[int]:
    """Return the indices of the frames to store: all, or those that a partial store requires."""
    if collection.is_complete:
        return range(count_frames(duration))
    segments = ((segment.start, segment.stop) for segment in collection.videos[video_id])
    return list_required_frames([*segments, *collection.extra_spans], duration)


def count_frames(duration: float) -> int:
    """Return the frame count for `duration` seconds. Frame i is the source at i / FPS seconds."""
    return max(math.ceil(duration * FPS - 1e-6), 1)


def list_required_frames(spans: Iterable[Span], duration: float) -> Sequence[int]:
    """Return the frame indices to store so that `spans` decode as from a complete store."""
    frames = {0}
    for start, stop in spans:
        first_frame = int(max(start, 0) * FPS + 1e-6)
        last_frame = int(stop * FPS + 1e-2)
        # A GOP depends on the earlier GOPs since the last encoder reset, and on no later GOP.
        end = min((last_frame // GOP_SIZE + 1) * GOP_SIZE, count_frames(duration))
        frames.update(range(first_frame // _ENCODER_RESET_FRAMES * _ENCODER_RESET_FRAMES, end))
    return sorted(frames)


def open_store(path: Path) -> VideoReader:
    """Open the stored video `path` for single-threaded random access."""
    return VideoReader(
        path,
        thread_count=1,
        seek_threshold=GOP_SIZE / FPS,
        max_damaged_frames=0,
        enable_probing=False,
    )


def read_store_record(
    path: Path, record_class: type[StoreRecord] = StoreRecord
) -> StoreRecord | None:
    """Return the record of the stored video `path`, or None if the file does not exist."""
    if not path.exists():
        return None
    try:
        with av.open(str(path.absolute()), options=dict(NO_PROBING)) as container:
            record = record_class.from_json(container.metadata.get("comment", ""), path)
            if record.code_revision == 2 and is_first_release_store(container):
                return record.model_copy(update={"code_revision": 1})
            return record
    except (av.FFmpegError, UnreadableError) as error:
        raise UnreadableError(
            f"{path} is damaged, or was not written by epic-actions. Delete or move it, and "
            "extract again."
        ) from error


@contextmanager
def open_store_writer(
    path: Path, record: StoreRecord
) -> Iterator[Callable[[int, VideoFrame], None]]:
    """Yield a function that appends a 4:2:0 frame, given its index.

    `path` is created only if the block raises no exception.
    """
    # With the index at the start, the record of a truncated copy is still readable.
    options = {"movflags": "faststart"}
    with (
        stage_file(path) as temporary_path,
        av.open(str(temporary_path), "w", "mp4", options) as container,
    ):
        (path.parent / OUTPUT_MARKER).touch()
        container.metadata["comment"] = record.to_json()
        stream = container.add_stream("libx264", FPS)
        configure_h264_codec(stream.cctx, record.width, record.height)
        encoder = GopEncoder()
        gop_frames: list[VideoFrame] = []

        def flush_gop() -> None:
            for packet in encoder.encode(gop_frames) if gop_frames else ():
                packet.stream = stream
                packet.duration = 1
                container.mux(packet)
            gop_frames.clear()

        def append_frame(index: int, frame: VideoFrame) -> None:
            nonlocal encoder
            if index % GOP_SIZE == 0:
                flush_gop()
            if index % _ENCODER_RESET_FRAMES == 0:
                encoder = GopEncoder()
            frame.pts = index
            frame.time_base = Fraction(1, FPS)
            gop_frames.append(frame)

        yield append_frame
        flush_gop()
