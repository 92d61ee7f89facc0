"""The producer that decodes each video once for both the clip store and the detector."""

import heapq
import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epic_common.config import HardwareConfig
from epic_common.runtime.cluster import get_cpu_count
from epic_common.segments import clamp_segments
from epic_common.stores import clips as clip_store
from epic_common.stores.detections import DetectionStore
from epic_common.stores.h264 import FPS
from epic_common.stores.store import CacheStatus, VideoCollection
from epic_common.video.pixels import FrameConverter
from epic_common.video.sources import Reader
from epic_extract.producers.cache_writer import CacheWriter, Frame
from epic_extract.producers.decoding import SourceDecoder
from epic_extract.progress import Summary, show_model_loading
from epic_extract.runner import Producer, VideoTask

if TYPE_CHECKING:
    from epic_extract.producers.batching import Batcher

log = logging.getLogger("epic.extract")

_CLIP_STORE_TICK = -1


class DetectionExtractor(Producer):
    """The producer of the clip store, and of `caches` that share one detector instance."""

    lock_prefix = "video"

    def __init__(self, caches: Sequence[DetectionStore], hardware: HardwareConfig) -> None:
        self.caches = caches
        self.title = "detections" if caches else "clips"
        self._hardware = hardware
        self.stores = [clip_store.CLIPS, *caches]
        self._batcher: Batcher | None = None
        self._load_lock = threading.Lock()
        self._writers: dict[str, CacheWriter] = {}

    def get_batcher(self, work_directory: Path) -> "Batcher":
        """Return the batcher, loading the detector on the first call. Thread-safe.

        The detector has the revision that produced the caches in `work_directory`.
        """
        from epic_common.runtime.hardware import get_precision_name, select_device
        from epic_extract.detectors import load_detector
        from epic_extract.producers.batching import Batcher

        with self._load_lock:
            if self._batcher is None:
                config = self.caches[0].config
                device = select_device(self._hardware.device)
                feature_kinds = tuple(cache.config.features for cache in self.caches)
                revision = next(
                    filter(None, (cache.get_revision(work_directory) for cache in self.caches)), ""
                )
                with show_model_loading(config.detector):
                    detector = load_detector(config, feature_kinds, device, revision)
                log.info(
                    "Running %s on %s, %s.",
                    config.detector,
                    device,
                    get_precision_name(detector.dtype),
                )
                self._batcher = Batcher(detector)
            return self._batcher

    def start_job(
        self, collection: VideoCollection, pending_statuses: dict[str, list[CacheStatus]]
    ) -> int:
        has_missing_rows = any(
            len(status.missing) for statuses in pending_statuses.values() for status in statuses
        )
        if self._batcher:
            self._batcher.clear_buffers()
        device = (
            self.get_batcher(collection.work_directory).detector.device
            if has_missing_rows
            else None
        )
        core_count = get_cpu_count()
        is_cpu_detector = device is not None and device.type == "cpu"
        decoder_count = self._hardware.workers or max(core_count // (1 + is_cpu_detector), 1)
        decoder_count = min(decoder_count, len(pending_statuses))
        self._decoder = SourceDecoder(self._hardware, decoder_count)
        return decoder_count

    def produce_items(self, task: VideoTask) -> Generator[float | Frame]:
        collection = task.collection
        video_id = task.video_id
        clip_status, *statuses = task.statuses
        with ExitStack() as stack:
            if clip_status.reasons or any(len(status.missing) for status in statuses):
                reader = self._decoder.open_reader(collection, video_id)
                stack.push(reader)
            if clip_status.reasons:
                # The planned duration is an estimate, as indexing a tar is slow.
                reader.check_complete()
                source = clip_store.get_store_identity(clip_status.source, reader)
                clip_status = replace(clip_status, source=source, duration=reader.duration)
                clamp_segments(collection.videos[video_id], clip_status.duration)
                statuses = [
                    cache.get_status(collection, video_id, clip_status) for cache in self.caches
                ]
            pending_caches = [
                pair for pair in zip(self.caches, statuses, strict=True) if pair[1].is_pending
            ]
            self._writers[video_id] = writer = CacheWriter(task, pending_caches)
            if clip_status.reasons or len(writer.ticks):
                yield from self._decode_video(reader, clip_status, writer)

    def _decode_video(
        self, reader: Reader, clip_status: CacheStatus, writer: CacheWriter
    ) -> Generator[float | Frame]:
        """Write the clip store, and yield the frames for the detector and the progress fraction."""
        collection = writer.task.collection
        video_id = writer.task.video_id
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
        writer.source_size = converter.width, converter.height
        frame_indices = (
            clip_store.list_stored_frames(collection, video_id, clip_status.duration)
            if clip_status.reasons
            else ()
        )

        def iter_requests() -> Iterator[tuple[float, int]]:
            """Return the (time, tick) of each frame to decode, in time order."""
            return heapq.merge(
                ((frame_index / FPS, _CLIP_STORE_TICK) for frame_index in frame_indices),
                ((tick / self.caches[0].config.fps, tick) for tick in writer.ticks.tolist()),
            )

        with ExitStack() as stack:
            width, height = converter.fit_size(clip_store.SHORT_SIDE)
            if frame_indices:
                record = clip_store.StoreRecord(
                    source=clip_status.source,
                    duration=clip_status.duration,
                    width=width,
                    height=height,
                )
                append_frame = stack.enter_context(
                    clip_store.open_store_writer(clip_status.path, record)
                )
            frames = reader.read_frames_at(time for time, _ in iter_requests())
            reported_second = -1
            for (time, tick), frame in zip(iter_requests(), frames, strict=True):
                if tick == _CLIP_STORE_TICK:
                    append_frame(round(time * FPS), converter.to_yuv(frame, width, height))
                else:
                    detector = self.get_batcher(collection.work_directory).detector
                    yield Frame(writer, tick, detector.prepare(converter.to_rgb(frame)))
                if reported_second < (reported_second := int(time)):
                    yield time / clip_status.duration

    def consume_item(self, item: Any, summary: Summary) -> Iterator[VideoTask]:
        if batcher := self._batcher:
            if item is None:
                batcher.flush_batches()
            else:
                batcher.add_frame(item)
            for frame, box_count in batcher.written:
                summary.frames += 1
                summary.boxes += box_count
                yield frame.writer.task
            batcher.written.clear()

    def finish_video(self, task: VideoTask) -> None:
        self._writers.pop(task.video_id).finalize_files()
