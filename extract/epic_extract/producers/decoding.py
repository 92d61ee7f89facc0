"""The decoder settings of the producers that read source videos."""

from epic_common.config import HardwareConfig
from epic_common.runtime.cluster import get_cpu_count
from epic_common.stores.store import VideoCollection
from epic_common.video.sources import Reader

_MAX_CODEC_THREADS = 16


class SourceDecoder:
    """A factory of readers, for a job that decodes `decoder_count` videos concurrently."""

    def __init__(self, hardware: HardwareConfig, decoder_count: int) -> None:
        core_count = get_cpu_count()
        # Codec threads block on each other's frames, so several are needed to saturate a core.
        self._thread_count = (
            min(3 * core_count // decoder_count, _MAX_CODEC_THREADS)
            if decoder_count < core_count
            else 1
        )
        self._gpu_index = _get_gpu_index(hardware.device) if hardware.nvdec else None

    def open_reader(self, collection: VideoCollection, video_id: str) -> Reader:
        return collection.sources.open_reader(video_id, self._thread_count, self._gpu_index)


def _get_gpu_index(device_name: str) -> int:
    """Return the index of this rank's GPU, even if `device_name` is "cpu"."""
    from epic_common.runtime.hardware import resolve_device

    return resolve_device("auto" if device_name == "cpu" else device_name).index or 0
