"""Rough durations of the pending steps, from operation counts and this machine's measured speed."""

import functools
import math
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from epic_common.config import Config, FeatureSpec, NetworkConfig, RunConfig
from epic_common.errors import EpicError
from epic_common.runtime.cluster import get_cpu_count
from epic_common.segments import estimate_duration
from epic_common.stores.detections import DetectionStore
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.store import FrameStore, VideoCollection
from epic_common.video.pixels import FrameConverter
from epic_extract import zoo
from epic_manifests.dataset import Dataset
from epic_workflow.steps import DONE, Step

_BENCHMARK_SECONDS = 0.1
_MATRIX_SIZES = {"cpu": 1024, "cuda": 4096}
_CONVOLUTION_EFFICIENCY = 0.6
"""The speed of a convolutional network, relative to that of a large matrix product."""
_MODEL_LOAD_SECONDS = 10
_DECODED_FPS = {"thumbnails": 8, "clips": 30, "flow": 30}
_FLOPS_PER_STORED_SECOND = {"thumbnails": 0, "clips": 8e9, "flow": 25e9}
"""The equivalent cost of encoding the frames, and of computing the optical flow."""
_DETECTOR_FLOPS_PER_PIXEL = {"mmdetection": 8e5, "transformers": 2e5}
"""Those of Faster R-CNN X101-FPN and of DETR R50."""
_ASPECT_RATIO = 16 / 9
_BACKBONE_FLOPS_PER_PIXEL = {"resnet18": 5e4, "i3d": 7e4, "resnet50-slow": 2.1e5}
_DEFAULT_BACKBONE_FLOPS_PER_PIXEL = 1.3e5
_TRAINING_PASSES = 3
"""The cost of a forward and a backward pass, in forward passes."""
_HEAD_FLOPS_PER_SEGMENT = 1e8
_STACK_FLOPS_PER_SEGMENT = 5e8
_TIMELINE_FLOPS_PER_SECOND = 2e9
_MAX_TIMELINE_SECONDS = 5000


def estimate_stage_seconds(
    config: Config, dataset: Dataset, collection: VideoCollection, steps: Sequence[Step]
) -> dict[Hashable, float]:
    """Return the duration of each pending extraction and training step, by its `track_stage` key.

    Fine-tuning a detector is not estimated.
    """
    runs = {f"train {name}": run for name, run in config.get_runs().items()}
    seconds: dict[Hashable, float] = {}
    for step in (step for step in steps if step.status != DONE):
        with suppress(EpicError):  # The checks and the step itself report an unreadable input.
            if step.store:
                key = step.store.get_directory(Path())
                seconds[key] = _estimate_extraction_seconds(config, collection, step)
            elif run := runs.get(step.name):
                seconds[step.name] = estimate_training_seconds(config, dataset, run)
    return seconds


def estimate_training_seconds(config: Config, dataset: Dataset, run: RunConfig) -> float:
    """Return the duration of training `run` once on its splits of `dataset`."""
    segments_by_video = dataset.group_by_video(
        [name for name in run.splits if name in dataset.splits]
    )
    segment_count = sum(map(len, segments_by_video.values()))
    if not isinstance(run, NetworkConfig):
        video_seconds = sum(map(estimate_duration, segments_by_video.values()))
        timeline_seconds = min(video_seconds, _MAX_TIMELINE_SECONDS) * bool(run.timeline_branch)
        flops = segment_count * _STACK_FLOPS_PER_SEGMENT
        return (flops + timeline_seconds * _TIMELINE_FLOPS_PER_SECOND) / _measure_flops("cpu")
    flops = _HEAD_FLOPS_PER_SEGMENT
    if run.decodes_clips:
        flops_per_pixel = _BACKBONE_FLOPS_PER_PIXEL.get(
            run.backbone, _DEFAULT_BACKBONE_FLOPS_PER_PIXEL
        )
        forward_flops = flops_per_pixel * run.frames * run.crop**2 / _CONVOLUTION_EFFICIENCY
        flops += _TRAINING_PASSES * (
            _count_encoder_flops(run.encoder) if run.encoder else forward_flops
        )
    return run.epochs * segment_count * flops / _measure_flops(config.hardware.device)


def format_duration(seconds: float) -> str:
    """Return `seconds` as a rounded count of minutes, hours or days."""
    minutes = max(round(seconds / 60), 1)
    if minutes < 100:
        return f"{minutes} min"
    return f"{minutes / 60:.0f} h" if minutes < 48 * 60 else f"{minutes / (24 * 60):.0f} days"


def _estimate_extraction_seconds(config: Config, collection: VideoCollection, step: Step) -> float:
    """Return the duration of filling the store of `step`."""
    store = step.store
    statuses = {video_id: status for video_id, status in step.statuses.items() if status.reasons}
    if not statuses:
        return 0
    if isinstance(store, FrameStore):
        video_seconds = sum(status.duration for status in statuses.values())
        longest_id = max(statuses, key=lambda video_id: statuses[video_id].duration)
        decode_seconds = _measure_decoding(collection, longest_id, _DECODED_FPS[store.kind])
        store_seconds = _FLOPS_PER_STORED_SECOND[store.kind] / _measure_flops("cpu")
        return video_seconds * (decode_seconds / get_cpu_count() + store_seconds)
    if isinstance(store, EmbeddingStore):
        row_flops = _count_encoder_flops(store.spec)
    elif isinstance(store, DetectionStore):
        library = "mmdetection" if zoo.is_mmdetection(store.config.detector) else "transformers"
        pixel_count = store.config.size**2 * _ASPECT_RATIO
        row_flops = _DETECTOR_FLOPS_PER_PIXEL[library] * pixel_count / _CONVOLUTION_EFFICIENCY
    else:
        return 0
    row_count = sum(len(status.missing) for status in statuses.values())
    return _MODEL_LOAD_SECONDS + row_count * row_flops / _measure_flops(config.hardware.device)


def _count_encoder_flops(spec: FeatureSpec) -> float:
    from epic_common.models.encoders import describe_encoder

    return describe_encoder(spec).estimate_flops(spec)


def _measure_decoding(collection: VideoCollection, video_id: str, fps: int) -> float:
    """Return the time that one core takes to read one second of `video_id` at `fps`."""
    with collection.sources.open_reader(video_id) as reader:
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
        times = [index / fps for index in range(math.ceil(min(reader.duration, 1) * fps))]
        start_time = time.perf_counter()
        for frame in reader.read_frames_at(times):
            converter.to_yuv(frame, *converter.fit_size(256))
        return (time.perf_counter() - start_time) * fps / max(len(times), 1)


@functools.cache
def _measure_flops(device_name: str) -> float:
    """Return the floating-point operations per second of a matrix product on the device."""
    import torch

    from epic_common.runtime.hardware import select_device, select_dtype

    device = select_device(device_name)
    size = _MATRIX_SIZES[device.type]
    dtype = select_dtype("auto", device, is_frozen=True)
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < _BENCHMARK_SECONDS:  # The first warms up.
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 * len(durations[1:]) / sum(durations[1:])
