"""The producer of each kind of store, for `epic_extract.runner` to run."""

from collections.abc import Iterator, Sequence

from epic_common.config import HardwareConfig
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import DetectionStore
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.flow import FlowStore
from epic_common.stores.store import Store
from epic_common.stores.thumbnails import THUMBNAILS
from epic_extract.producers.detections import DetectionExtractor
from epic_extract.producers.embeddings import EmbeddingExtractor
from epic_extract.producers.flow import FlowExtractor
from epic_extract.runner import Producer


def create_producers(stores: Sequence[Store], hardware: HardwareConfig) -> Iterator[Producer]:
    """Yield the producers of `stores`, in execution order.

    Each producer retains its model in memory, so release any that is not reused.
    """
    stores_by_detector: dict[object, list[DetectionStore]] = {}
    for store in stores:
        if isinstance(store, DetectionStore):
            detector_key = *store.models.values(), str({**store.settings, "features": None})
            stores_by_detector.setdefault(detector_key, []).append(store)
    for caches in stores_by_detector.values() or ([[]] if CLIPS in stores else []):
        yield DetectionExtractor(caches, hardware)
    yield from (FlowExtractor(store, hardware) for store in stores if isinstance(store, FlowStore))
    embedding_caches = [store for store in stores if isinstance(store, EmbeddingStore)]
    if THUMBNAILS in stores:
        yield EmbeddingExtractor(
            [cache for cache in embedding_caches if cache.frame_store is THUMBNAILS], hardware
        )
    for cache in embedding_caches:
        if cache.frame_store is CLIPS:
            yield EmbeddingExtractor([cache], hardware)
