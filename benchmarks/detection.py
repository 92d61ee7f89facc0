"""Benchmark of extracting detection features from 1080p video. Loading weights is not timed."""

import functools
import math
import shutil

import h5py
import numpy as np

from benchmarks.harness import Job, has_gpu
from benchmarks.scripts.decoding import iter_frames_at
from benchmarks.videos import RECORDING_SECONDS, load_project_config, write_project
from epic_common.runtime.cluster import get_cpu_count

DETECTORS = {
    "x101": ("Faster R-CNN X101", "faster-rcnn_x101-64x4d_fpn_ms-3x_coco"),
    "detr": ("DETR R50", "facebook/detr-resnet-50"),
}
_FPS = 2
_GPU_TARGET_SECONDS = 1 / (55 * _FPS)
"""Time per frame at which EK-55's 55 hours of video are extracted in one hour."""


def create_job(job_name, directory, inputs):
    """Write a project in `directory`, and return the job for `DETECTORS[job_name]`."""
    title, detector_name = DETECTORS[job_name]
    # Decoding a single video cannot saturate a GPU.
    video_count = get_cpu_count() if has_gpu() else 1
    duration = write_project(directory, inputs.video, RECORDING_SECONDS, video_count=video_count)
    weights_path = (
        None
        if job_name == "detr"
        else write_seeded_weights(detector_name, directory / "seeded.pth")
    )
    set_up_product = functools.partial(_set_up_product, directory, detector_name, weights_path)
    set_up_peer = functools.partial(_set_up_peer, directory, detector_name, weights_path, duration)
    variants = {
        "ours": set_up_product,
        "shipped": functools.partial(set_up_peer, False),
        "tuned": functools.partial(set_up_peer, True),
    }
    if has_gpu():
        variants["with NVDEC"] = functools.partial(set_up_product, nvdec=True)
    target_seconds = _GPU_TARGET_SECONDS if has_gpu() else None
    return Job(
        f"video to features, {title}",
        "frame",
        variants,
        compare_detections,
        not has_gpu(),
        target_seconds=target_seconds,
    )


def write_seeded_weights(detector_name, path):
    """Write seeded weights for mmdetection's `detector_name`, and return `path` as a string.

    The initialisation preserves the activations' scale, so that proposals and boxes are distinct.
    """
    import torch

    from epic_extract.detectors import mmdet_models

    model = mmdet_models.build_model(mmdet_models.read_model_config(detector_name))
    torch.manual_seed(0)
    with torch.no_grad():
        for module_name, module in model.named_modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif module_name.endswith("bn3"):
                module.weight *= 0.3
        model.rpn_head.rpn_reg.weight *= 0.2
        model.roi_head.bbox_head.fc_cls.weight *= 60
    torch.save({"state_dict": model.state_dict()}, path)
    return str(path)


def read_cached_detections(work_directory):
    """Return the (boxes, features) of each cached frame of the video `v`."""
    with h5py.File(next(work_directory.glob("detections/*/v.h5"))) as file:
        rows = zip(file["count"][:], file["boxes"][:], file["features"][:], strict=True)
        return [(boxes[:box_count], features[:box_count]) for box_count, boxes, features in rows]


def _set_up_product(directory, detector_name, weights_path, nvdec=False):
    """Load the detector, and patch `load_detector` to return it, so that loading is not timed."""
    import epic_extract.detectors
    from epic_common.runtime.hardware import select_device
    from epic_extract.job import extract_detections

    settings = {"detector": detector_name, "weights": weights_path}
    config = load_project_config(directory, detections=settings, hardware__nvdec=nvdec)
    detector = epic_extract.detectors.load_detector(
        config.detections, ("backbone",), select_device("auto")
    )
    epic_extract.detectors.load_detector = lambda *_: detector

    def run_workload():
        shutil.rmtree(config.data.work, ignore_errors=True)
        summary = extract_detections(config)
        summary.raise_if_failed()
        return summary.frames, read_cached_detections(config.data.work)

    return run_workload


def _set_up_peer(directory, detector_name, weights_path, duration, is_tuned):
    from benchmarks.scripts import detectors

    load_detector = detectors.load_mmdet_detector if weights_path else detectors.load_hub_detector
    detector = load_detector(detector_name, weights_path, is_tuned)
    times = np.arange(math.ceil(duration * _FPS)) / _FPS
    # The untuned peer processes videos sequentially, so one video gives its time per frame.
    paths = sorted(directory.glob("videos/*"))[: None if is_tuned else 1]

    def run_workload():
        detections_by_video = detectors.detect_videos(
            detector, [iter_frames_at(path, times, is_tuned) for path in paths]
        )
        with h5py.File(directory / f"peer-{is_tuned}.h5", "w") as file:
            file["features"] = np.concatenate(
                [features for rows in detections_by_video for _, features in rows]
            )
        return len(paths) * len(times), detections_by_video[0]

    return run_workload


def compare_detections(detections, reference):
    """Compare two lists of (boxes, features) by frame, where `reference` is from an fp32 model.

    Returns:
        A description, and whether they count as equal: 90% of the reference boxes have a match at
        IoU 0.9, and every frame's max-pooled features have a cosine similarity of at least 0.99.
    """
    import torch
    from torchvision.ops import box_iou

    matches = []
    cosines = []
    for (boxes, features), (reference_boxes, reference_features) in zip(
        detections, reference, strict=True
    ):
        ious = box_iou(torch.from_numpy(reference_boxes), torch.from_numpy(boxes))
        matches += (ious >= 0.9).any(dim=1).tolist()
        if len(boxes) and len(reference_boxes):
            x, y = (rows.astype(float).max(axis=0) for rows in (features, reference_features))
            cosines.append(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    if not cosines:
        return "no boxes to compare", False
    description = f"{sum(matches)} of {len(matches)} boxes, minimum cosine {min(cosines):.4f}"
    return description, bool(np.mean(matches) >= 0.9 and min(cosines) >= 0.99)
