"""The producer of the optical flow store."""

import itertools
from collections.abc import Generator
from contextlib import ExitStack

from epic_common.config import HardwareConfig
from epic_common.runtime.cluster import get_cpu_count
from epic_common.segments import clamp_segments
from epic_common.stores.clips import get_store_identity, list_stored_frames, open_store_writer
from epic_common.stores.flow import FlowRecord, FlowStore, encode_flow_frame
from epic_common.stores.store import CacheStatus, VideoCollection
from epic_extract.producers.optical_flow import compute_flow, read_official_flow
from epic_extract.runner import Producer, VideoTask


class FlowExtractor(Producer):
    """The producer that computes DIS flow or imports EPIC's, depending on `store.method`."""

    def __init__(self, store: FlowStore, hardware: HardwareConfig) -> None:
        self.lock_prefix = self.title = f"flow-{store.method}"
        self.stores = [store]
        self._method = store.method
        self._hardware = hardware

    def start_job(
        self, collection: VideoCollection, pending_statuses: dict[str, list[CacheStatus]]
    ) -> int:
        return self._hardware.workers or get_cpu_count()

    def produce_items(self, task: VideoTask) -> Generator[float]:
        collection = task.collection
        video_id = task.video_id
        (status,) = task.statuses
        with ExitStack() as stack:
            if self._method == "official":
                duration, flows = read_official_flow(
                    collection.sources.find_path(video_id, "flow"), video_id
                )
                source = status.source
                frame_indices = list_stored_frames(collection, video_id, duration)
            else:
                stack.push(reader := collection.sources.open_reader(video_id))
                reader.check_complete()
                source = get_store_identity(status.source, reader)
                duration = reader.duration
                flows = compute_flow(
                    reader, frame_indices := list_stored_frames(collection, video_id, duration)
                )
            clamp_segments(collection.videos[video_id], duration)
            frames = map(encode_flow_frame, flows)
            first_frame = next(frames)
            size = {"width": first_frame.width, "height": first_frame.height}
            record = FlowRecord(source=source, duration=duration, method=self._method, **size)
            append_frame = stack.enter_context(open_store_writer(status.path, record))
            indexed_frames = zip(frame_indices, itertools.chain([first_frame], frames), strict=True)
            for index, (frame_index, frame) in enumerate(indexed_frames):
                append_frame(frame_index, frame)
                yield index / len(frame_indices)
