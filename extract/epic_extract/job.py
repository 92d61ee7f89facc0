"""The extraction functions of the Python API and the commands, one for each kind of store."""

import logging
from collections.abc import Sequence

from epic_common.config import Config
from epic_common.errors import EpicError
from epic_common.runtime.cluster import (
    SHARD_MESSAGE,
    SINGLE_SHARD,
    Shard,
    acquire_lock,
    assign_shards,
)
from epic_common.segments import estimate_duration
from epic_common.stores.clips import CLIPS
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.flow import FlowStore
from epic_common.stores.requirements import (
    collect_stores,
    create_detection_store,
    merge_stores,
    resolve_requirements,
)
from epic_common.stores.reuse import adopt_cached_files
from epic_common.stores.store import Store, VideoCollection
from epic_common.video.sources import VideoSources
from epic_extract import runner
from epic_extract.finetune.job import check_finetuned
from epic_extract.producers import create_producers
from epic_extract.progress import Summary
from epic_manifests.dataset import load_dataset

log = logging.getLogger("epic.extract")


def extract_detections(
    config: Config, splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> Summary:
    """Update the clip store and the detection cache of each run that uses a detector.

    If no run uses a detector, the cache of the `[detections]` section is updated.

    Args:
        config: The result of `load_config`.
        splits: The names of the splits whose videos are extracted. By default, all splits.
        shard: The index and count that select this process's shard of the videos.

    Returns:
        A summary of the extracted, up-to-date and failed videos. A failed video does not stop the
        others; call the summary's `raise_if_failed` to raise its error.

    Raises:
        EpicError: If the annotations are invalid, the detector cannot be loaded, or a fine-tuned
            detector is stale.
    """
    check_finetuned(config)
    runs = [run for run in config.get_runs().values() if run.detector] or [config.train]
    stores = merge_stores(create_detection_store(config, run) for run in runs)
    return extract_stores(config, stores, splits, shard)


def extract_clips(
    config: Config, splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> Summary:
    """Update the clip store, which contains the downscaled frames that training reads.

    Args:
        config: The result of `load_config`.
        splits: The names of the splits whose videos are extracted. By default, all splits.
        shard: The index and count that select this process's shard of the videos.

    Returns:
        A summary of the extracted, up-to-date and failed videos. A failed video does not stop the
        others; call the summary's `raise_if_failed` to raise its error.

    Raises:
        EpicError: If the annotations are invalid.
    """
    return extract_stores(config, [CLIPS], splits, shard)


def extract_flow(
    config: Config, splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> Summary:
    """Update the optical flow store of each run that uses flow, or else the `flow.method` store.

    Args:
        config: The result of `load_config`.
        splits: The names of the splits whose videos are extracted. By default, all splits.
        shard: The index and count that select this process's shard of the videos.

    Returns:
        A summary of the extracted, up-to-date and failed videos. A failed video does not stop the
        others; call the summary's `raise_if_failed` to raise its error.

    Raises:
        EpicError: If the annotations are invalid.
    """
    stores = _list_stores(config, "flow")
    return extract_stores(config, stores or [FlowStore(config.flow.method)], splits, shard)


def extract_embeddings(
    config: Config, splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> Summary:
    """Update the embedding cache of each frozen encoder, and the stores that it requires.

    Args:
        config: The result of `load_config`.
        splits: The names of the splits whose videos are extracted. By default, all splits.
        shard: The index and count that select this process's shard of the videos.

    Returns:
        A summary of the extracted, up-to-date and failed videos. A failed video does not stop the
        others; call the summary's `raise_if_failed` to raise its error.

    Raises:
        EpicError: If no run has a frozen encoder, the encoder cannot be loaded, or the annotations
            are invalid.
    """
    if not (stores := _list_stores(config, "embeddings")):
        raise EpicError(
            "No run has a frozen encoder. Under [train], set "
            'backbone = "facebook/vjepa2-vitl-fpc64-256".'
        )
    frame_stores = (store.frame_store for store in stores if isinstance(store, EmbeddingStore))
    return extract_stores(config, merge_stores([*frame_stores, *stores]), splits, shard)


def extract_stores(
    config: Config, stores: Sequence[Store], splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> Summary:
    """Update `stores` for the videos of `splits` (default: all) that belong to `shard`."""
    summary = Summary()
    collection = create_video_collection(config, splits, shard)
    work_directory = config.data.work
    with acquire_lock(work_directory, "facts", wait=True):
        load_dataset(config.data, quiet=True).video_metadata.save(work_directory)
    adopt_cached_files(stores, collection)
    for producer in create_producers(stores, config.hardware):
        runner.run_producer(producer, collection, summary)
        del producer  # Free its model before the next producer's is loaded.
    return summary


def _list_stores(config: Config, store_kind: str) -> list[Store]:
    """Return the runs' stores of `store_kind`, without requiring any detector's files to exist."""
    runs = config.get_runs().values()
    requirements = (
        resolve_requirements(config, run, with_training_models=False, with_detector=False)
        for run in runs
    )
    return [store for store in collect_stores(requirements) if store.kind == store_kind]


def create_video_collection(
    config: Config, splits: Sequence[str] = (), shard: Shard = SINGLE_SHARD
) -> VideoCollection:
    """Return the videos of `splits` (default: all) that belong to `shard`, longest first.

    Durations are estimated from the last segments. Every process therefore computes the same shards
    without communication, regardless of the files that it can access and of previous progress.
    """
    segments_by_video = load_dataset(config.data, quiet=True).group_by_video(splits)
    durations = {
        video_id: estimate_duration(segments) for video_id, segments in segments_by_video.items()
    }
    shard_ids = assign_shards(durations, shard.shard_count)[shard.shard_index]
    if shard.shard_count > 1:
        log.info(
            SHARD_MESSAGE,
            shard.shard_index + 1,
            shard.shard_count,
            len(shard_ids),
            len(segments_by_video),
        )
    return VideoCollection(
        config.data.work,
        VideoSources.from_config(config.data),
        {video_id: segments_by_video[video_id] for video_id in shard_ids},
    )
