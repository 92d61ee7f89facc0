"""The producer of the embedding caches and of the thumbnail store."""

import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from epic_common.config import HardwareConfig
from epic_common.errors import EpicError
from epic_common.models.references import to_portable_references
from epic_common.segments import clamp_segments
from epic_common.spans import Span
from epic_common.stores.caches import CacheRecord, merge_precisions
from epic_common.stores.clips import CLIPS, get_store_identity
from epic_common.stores.embeddings import EmbeddingRecord, EmbeddingStore
from epic_common.stores.span_files import open_span_writer
from epic_common.stores.store import CacheStatus, VideoCollection
from epic_common.stores.thumbnails import THUMBNAILS, ThumbnailRecord
from epic_common.video.sources import Reader
from epic_extract.encoders.frame_source import (
    DecodedBatch,
    FrameConsumer,
    Thumbnailer,
    decode_source,
)
from epic_extract.producers.decoding import SourceDecoder
from epic_extract.progress import show_model_loading
from epic_extract.runner import Producer, VideoTask

if TYPE_CHECKING:
    from epic_extract.encoders.embedder import Embedder

_Outputs = dict[FrameConsumer, tuple[CacheStatus, CacheRecord]]
"""The status and the new record of each file to write, by the consumer that computes its rows."""


class EmbeddingExtractor(Producer):
    """The producer that runs frozen encoders, at the revisions of the existing cache files.

    `caches` are either one cache that requires the clip store, or any number that require the
    thumbnail store. The latter are computed with the thumbnails, in one pass over the source.
    """

    lock_prefix = "embeddings"

    def __init__(self, caches: Sequence[EmbeddingStore], hardware: HardwareConfig) -> None:
        self._caches = caches
        self._hardware = hardware
        self._writes_thumbnails = all(cache.frame_store is THUMBNAILS for cache in caches)
        self.stores = [THUMBNAILS, *caches] if self._writes_thumbnails else caches
        is_combined = self._writes_thumbnails
        self.title = "embeddings" + ("" if is_combined else f" ({caches[0].name})")
        self._embedders: dict[EmbeddingStore, Embedder] = {}
        self._load_lock = threading.Lock()

    def start_job(
        self, collection: VideoCollection, pending_statuses: dict[str, list[CacheStatus]]
    ) -> int:
        from epic_common.runtime.hardware import select_device
        from epic_extract.encoders.worker_pool import EncoderWorkerPool

        clip_count = 0
        for statuses in pending_statuses.values():
            for store, status in zip(self.stores, statuses, strict=True):
                if isinstance(store, EmbeddingStore) and status.missing:
                    self._get_embedder(store, collection.work_directory)
                    clip_count += len(status.missing)
        hardware = self._hardware
        self._pool = EncoderWorkerPool(select_device(hardware.device), clip_count, hardware.workers)
        video_count = min(self._pool.reader_count, len(pending_statuses))
        self._decoder = SourceDecoder(hardware, video_count)
        return video_count

    def produce_items(self, task: VideoTask) -> Generator[float]:
        collection = task.collection
        video_id = task.video_id
        with ExitStack() as stack:
            if all(cache.spec.from_video for cache in self._caches):
                stack.push(reader := self._decoder.open_reader(collection, video_id))
                outputs = self._plan_outputs(task, reader)
                spans = {consumer: status.missing for consumer, (status, _) in outputs.items()}
                shards = [decode_source(reader, spans)]
            else:
                outputs = self._plan_outputs(task, None)
                shards = self._create_clip_store_shards(task)
            yield from self._write_rows(outputs, shards)

    def _get_embedder(self, cache: EmbeddingStore, work_directory: Path) -> "Embedder":
        """Return the embedder of `cache`, loading it on the first call. Thread-safe."""
        from epic_extract.encoders.embedder import Embedder

        with self._load_lock:
            if cache not in self._embedders:
                revision = cache.get_revision(work_directory)
                with show_model_loading(cache.spec.backbone):
                    self._embedders[cache] = Embedder(cache.spec, revision, self._hardware)
            return self._embedders[cache]

    def _plan_outputs(self, task: VideoTask, reader: Reader | None) -> _Outputs:
        """Return the files of `task` that have missing rows. `reader` is its source, if open."""
        collection = task.collection
        video_id = task.video_id
        outputs: _Outputs = {}
        if reader and self._writes_thumbnails:
            frame_status = _complete_thumbnail_status(task, reader)
            record = ThumbnailRecord(
                settings={}, models={}, source=frame_status.source, duration=frame_status.duration
            )
            if frame_status.missing:
                outputs[Thumbnailer()] = frame_status, record
        elif (frame_status := CLIPS.get_status(collection, video_id)).reasons:
            raise EpicError(f"{frame_status.reasons[0]}. Run `epic-extract clips`.")
        for cache in self._caches:
            if (status := cache.get_status(collection, video_id, frame_status)).missing:
                embedder = self._get_embedder(cache, collection.work_directory)
                outputs[embedder] = status, _create_record(cache, status, embedder)
        return outputs

    def _create_clip_store_shards(self, task: VideoTask) -> list[Generator[DecodedBatch]]:
        """Return a generator of batches from the clip store, for each of the pool's readers."""
        (cache,) = self._caches
        (status,) = task.statuses
        work_directory = task.collection.work_directory
        embedder = self._get_embedder(cache, work_directory)
        path = CLIPS.get_path(work_directory, task.video_id)
        shards: list[list[tuple[Span, ...]]] = self._pool.shard_clips(
            status.missing, embedder.batch_size
        )
        return [embedder.decode_clip_store(path, batches) for batches in shards]

    def _write_rows(
        self, outputs: _Outputs, shards: Sequence[Generator[DecodedBatch]]
    ) -> Generator[float]:
        """Compute and write the rows of `shards`, and yield the completed fraction."""
        total_row_count = sum(len(status.missing) for status, _ in outputs.values())
        row_count = 0
        with ExitStack() as stack:
            writers = {
                consumer: stack.enter_context(
                    open_span_writer(status.path, record, status.missing, status.cached)
                )
                for consumer, (status, record) in outputs.items()
            }
            for batch, rows in stack.enter_context(closing(self._pool.compute_batches(shards))):
                for span, row in zip(batch.spans, rows, strict=True):
                    writers[batch.consumer](span, row)
                row_count += len(rows)
                yield row_count / total_row_count


def _complete_thumbnail_status(task: VideoTask, reader: Reader) -> CacheStatus:
    """Return the thumbnails' status, with the planned estimate replaced by `reader.duration`."""
    status = task.statuses[0]
    if status.record:
        return status
    reader.check_complete()
    clamp_segments(task.collection.videos[task.video_id], reader.duration)
    return replace(
        status,
        source=get_store_identity(status.source, reader),
        duration=reader.duration,
        missing=THUMBNAILS.list_blocks(task.collection, task.video_id, reader.duration),
    )


def _create_record(
    cache: EmbeddingStore, status: CacheStatus, embedder: "Embedder"
) -> EmbeddingRecord:
    """Return the record of the file of `status`, after `embedder` has added its missing rows."""
    # Format version 1 does not store the precision of its rows.
    previous_precision = (status.record.precision or cache.spec.precision) if status.record else ""
    return EmbeddingRecord(
        settings=cache.settings,
        models=to_portable_references(cache.models),
        source=status.source,
        precision=merge_precisions(embedder.precision, previous_precision),
        encoder=embedder.metadata,
    )
