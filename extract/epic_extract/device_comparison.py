"""Comparison of a frozen network's output on a device with its fp32 output on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from epic_common.config import (
    DetectionsConfig,
    FeatureSpec,
    HardwareConfig,
    Precision,
    TextEncoderSpec,
)
from epic_common.errors import EpicError
from epic_common.runtime.hardware import get_precision_name
from epic_common.video.pixels import Pixels

MAX_RELATIVE_ERROR = 0.1
"""The tolerance on feature error, which equals a cosine similarity of 0.995.

The error of 16-bit rounding is below this tolerance, and that of an incorrect kernel is above.
"""
_MIN_BOX_IOU = 0.9
_SAMPLE_TEXTS = ["a photo of onion.", "hands open something."]
_CPU = torch.device("cpu")


class Comparison(NamedTuple):
    """The result of comparing a model's output on a device with the CPU reference."""

    summary: str
    fix: str = ""
    """The advice on which setting to change, or empty if the outputs agree."""


class _Output(NamedTuple):
    """A model's output for B inputs with K rows each, in the precision that a cache stores."""

    precision: str
    is_finite: bool
    features: Tensor  # (B, K, D)
    boxes: Tensor | None = None  # (B, K, 4), for a detector


def compare_detector(
    config: DetectionsConfig, revision: str, device: torch.device, frames: Sequence[Pixels]
) -> Comparison:
    """Compare the detections on `device` and the CPU, for one batch of RGB `frames` (H, W, 3)."""
    from epic_extract.detectors import load_detector

    def compute_output(target_device: torch.device, precision: Precision) -> _Output:
        # With no score threshold, every frame has boxes to compare.
        settings = config.override({"precision": precision, "score_threshold": 0.0})
        detector = load_detector(settings, (config.features,), target_device, revision)
        batch = torch.from_numpy(np.stack([detector.prepare(frame) for frame in frames]))
        detections = detector.detect_objects(batch)
        features = detections.features[config.features].half().cpu()
        is_finite = bool(detections.finite) and bool(features.isfinite().all())
        return _Output(
            get_precision_name(detector.dtype), is_finite, features, detections.boxes.cpu()
        )

    return _compare_outputs(config.detector, "detections", config.precision, device, compute_output)


def compare_encoder(
    spec: FeatureSpec, revision: str, device: torch.device, frames: Sequence[Pixels]
) -> Comparison:
    """Compare the features on `device` and the CPU, for one clip of RGB `frames` (T, H, W, 3)."""
    from epic_extract.encoders.embedder import Embedder

    def compute_output(target_device: torch.device, precision: Precision) -> _Output:
        settings = replace(spec, precision=precision)
        embedder = Embedder(settings, revision, HardwareConfig(device=str(target_device)))
        crops = [embedder.input.crop_image(frame) for frame in frames]
        features = embedder.compute_features(embedder.input.normalize_clips([crops]))
        is_finite = bool(features.isfinite().all())
        return _Output(embedder.precision, is_finite, features.reshape(1, 1, -1))

    return _compare_outputs(spec.backbone, "train", spec.precision, device, compute_output)


def compare_text_encoder(spec: TextEncoderSpec, revision: str, device: torch.device) -> Comparison:
    """Compare the text embeddings on `device` and the CPU. The text model always runs in fp32."""
    from epic_common.models.class_names import embed_texts

    def compute_output(target_device: torch.device, _precision: Precision) -> _Output:
        features = embed_texts(spec, revision, _SAMPLE_TEXTS, target_device)
        return _Output("fp32", bool(features.isfinite().all()), features[:, None])

    model_name = f"The text model of {spec.backbone}"
    return _compare_outputs(model_name, "train", "fp32", device, compute_output)


def _compare_outputs(
    model_name: str,
    config_section: str,
    precision: Precision,
    device: torch.device,
    compute_output: Callable[[torch.device, Precision], _Output],
) -> Comparison:
    """Compare `compute_output` on `device` at `precision` with its fp32 result on the CPU.

    After a mismatch, fp32 is tried on `device`, so that `config_section`.precision is recommended
    only if fp32 fixes the mismatch.
    """
    reference = compute_output(_CPU, "fp32")
    if not reference.is_finite:
        return Comparison(
            f"{model_name} outputs features that are not finite or exceed float16's range, "
            "even in fp32 on the CPU.",
            "Check the model's weights.",
        )
    try:
        output = compute_output(device, precision)
        error = _compute_relative_error(output, reference)
        subject = f"{model_name} on {device} in {output.precision}"
        summary = f"{subject} differs from fp32 on the CPU by {error:.2%}."
        if error <= MAX_RELATIVE_ERROR:
            return Comparison(summary)
        if not output.is_finite:
            summary = f"{subject} overflows: its output is not finite."
        elif error == torch.inf:
            summary = f"{subject} detects different boxes than fp32 on the CPU."
        fp32_output = output if output.precision == "fp32" else compute_output(device, "fp32")
    except RuntimeError as cause:  # CUDA, cuDNN and out-of-memory errors.
        raise EpicError(
            f"{model_name} fails on {device}: {str(cause).splitlines()[0]} "
            'Free the GPU or update its driver, or set hardware.device = "cpu".'
        ) from cause
    if _compute_relative_error(fp32_output, reference) <= MAX_RELATIVE_ERROR:
        return Comparison(
            summary, f'Set {config_section}.precision = "fp32", which matches the CPU.'
        )
    return Comparison(
        summary,
        "The output also differs in fp32. "
        'Set hardware.device = "cpu", or update the driver and PyTorch.',
    )


def _compute_relative_error(output: _Output, reference: _Output) -> float:
    """Return the median, over the reference's rows, of the distance to the closest matching row.

    Rounding reorders boxes with close scores, so boxes are matched by IoU. The error of an
    unmatched box is infinite.
    """
    if not output.is_finite:
        return torch.inf
    expected = reference.features.double()
    distances = torch.cdist(expected, output.features.double())  # (B, K, K)
    errors = distances / torch.linalg.vector_norm(expected, dim=2, keepdim=True).clamp(min=1e-12)
    if reference.boxes is not None and output.boxes is not None:
        ious = torch.stack(list(map(box_iou, reference.boxes, output.boxes)))
        # Two empty slots have an IoU of NaN, and match each other.
        errors[ious < _MIN_BOX_IOU] = torch.inf
    return float(errors.amin(dim=2).median())
