"""Benchmark of training GFA-A on synthetic caches of EK-100's size, with its real annotations."""

import functools
import json

import h5py
import numpy as np

from benchmarks.harness import Job, configure_peer_device
from benchmarks.videos import load_project_config, write_placeholder_clips
from epic_common.config import CLIP
from epic_common.models.references import to_portable_references
from epic_common.sampling import ClipSampler
from epic_common.segments import estimate_duration
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import DetectionsRecord
from epic_common.stores.embeddings import EmbeddingRecord, EncoderMetadata
from epic_common.stores.requirements import resolve_requirements
from epic_common.stores.span_files import open_span_writer
from epic_manifests.dataset import load_dataset

_CLIP_WIDTH = 1024
_OBJECT_WIDTH = 2048
_SIGNAL_STD = 0.08
"""Standard deviation of the nouns' mean clip features, to which unit-variance noise is added.

At this value most nouns are separable, but not all.
"""
_CONFIG = """
[data]
dataset = "ek100"
annotations = {}
[detections]
detector = "facebook/detr-resnet-50"
[train]
backbone = "facebook/vjepa2-vitl-fpc64-256"
epochs = 10
batch_size = 256
"""


def create_job(directory, inputs):
    """Write a project with synthetic caches in `directory`, and return the job that trains it."""
    if not inputs.annotations:
        raise ValueError("The job 'cached' requires --annotations.")
    (directory / "videos").mkdir(parents=True)
    (directory / "epic.toml").write_text(_CONFIG.format(json.dumps(str(inputs.annotations))))
    _write_caches(config := load_project_config(directory))
    variants = {
        "ours": functools.partial(_set_up_product, config),
        "tuned": functools.partial(_set_up_peer, config),
    }
    title = "a run on cached features, all of EK-100"
    return Job(
        title,
        "run",
        variants,
        _compare_accuracy,
        is_single_shot=True,
        target_speedup=None,
        target_seconds=120,
    )


def _write_caches(config):
    """Write a placeholder clip store, random embeddings and random detections for each video."""
    requirements = resolve_requirements(config, config.get_default_run("noun"))
    work_directory = config.data.work
    rng = np.random.default_rng(0)
    sampler = ClipSampler.from_run(requirements.run)
    store = requirements.embeddings[CLIP]
    noun_means = _SIGNAL_STD * rng.normal(size=(300, _CLIP_WIDTH))
    box_features = rng.random((512, config.detections.top_k, _OBJECT_WIDTH)).astype(np.float16)
    encoder = EncoderMetadata(revision="", mean=(), std=(), layout={"hidden_size": _CLIP_WIDTH})
    for video_id, segments in load_dataset(config.data).group_by_video(["train", "val"]).items():
        duration = estimate_duration(segments) + 1
        write_placeholder_clips(CLIPS.get_path(work_directory, video_id), video_id, duration)
        noun_by_span = {
            span: segment.noun
            for segment in segments
            for span in sampler.sample_spans(segment, duration)
        }
        record = EmbeddingRecord(
            settings=store.settings,
            models=to_portable_references(store.models),
            source=video_id,
            encoder=encoder,
        )
        with open_span_writer(
            store.get_path(work_directory, video_id), record, noun_by_span
        ) as write_row:
            for span, noun in noun_by_span.items():
                write_row(
                    span, (noun_means[noun] + rng.normal(size=_CLIP_WIDTH)).astype(np.float16)
                )
        _write_detections(
            requirements.detections, work_directory, video_id, segments, duration, box_features
        )


def _write_detections(store, work_directory, video_id, segments, duration, box_features):
    """Write a detection cache whose frames cycle through `box_features` (frames, top_k, width)."""
    record = DetectionsRecord(
        settings=store.settings,
        models=to_portable_references(store.models),
        source=video_id,
        revision="",
        classes=(),
        source_kind="video",
        source_size=(1920, 1080),
        duration=duration,
        window=0,
        top_k_scope="frame",
        segments="",
    )
    ticks = store.list_ticks(segments, duration)
    (_, top_k, _) = box_features.shape
    store.get_directory(work_directory).mkdir(parents=True, exist_ok=True)
    with h5py.File(store.get_path(work_directory, video_id), "w") as file:
        file.attrs["epic"] = record.to_json()
        file["time"] = ticks / store.config.fps
        file["count"] = np.full(len(ticks), top_k)
        file["scores"] = np.ones((len(ticks), top_k))
        file["features"] = box_features[ticks % len(box_features)]


def _set_up_product(config):
    def run_workload():
        from epic_train.job import train

        return 1, train(config, "noun").accuracy["val"]["top1"]

    return run_workload


def _set_up_peer(config):
    def run_workload():
        from benchmarks.scripts.heads import train_on_caches

        return 1, train_on_caches(config, *configure_peer_device(is_tuned=True))

    return run_workload


def _compare_accuracy(top1, reference_top1):
    """Return a description, and whether `top1` exceeds 98% of `reference_top1`."""
    return f"top-1 {top1:.1f} against {reference_top1:.1f}", top1 > 0.98 * reference_top1
