"""The detector base class, and the feature pooling that all back ends use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import roi_align

from epic_common.config import DetectionsConfig, Features, Precision
from epic_common.runtime.hardware import create_autocast, select_dtype, use_device
from epic_common.video.pixels import Pixels


@dataclass(frozen=True)
class Detections:
    """The top-K boxes of B frames, by descending score. Slots beyond `count` are zero."""

    count: Tensor  # (B,)
    boxes: Tensor  # (B, K, 4): x1, y1, x2, y2 in 0-1
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    features: dict[Features, Tensor]  # each (B, K, D)
    finite: Tensor  # Scalar. False after an overflow, which would otherwise give zero boxes.

    def to_host(self) -> "Detections":
        """Start copying to the CPU, with float16 features. On a GPU, synchronise before reading."""
        tensors = (self.count, self.boxes, self.scores, self.labels, self.finite)
        box_counts, boxes, scores, labels, is_finite = (
            tensor.to("cpu", non_blocking=True) for tensor in tensors
        )
        features = {
            feature_kind: box_features.half().to("cpu", non_blocking=True)
            for feature_kind, box_features in self.features.items()
        }
        return Detections(box_counts, boxes, scores, labels, features, is_finite)


@dataclass(frozen=True)
class Boxes:
    """N box slots for each of B frames, in pixels of the prepared frame. Valid slots come first."""

    corners: Tensor  # (B, N, 4)
    scores: Tensor  # (B, N)
    labels: Tensor  # (B, N)
    is_valid: Tensor  # (B, N) bool


def select_detector_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the compute dtype for `precision` on `device`.

    "auto" never selects bf16, whose rounding error changes the top-K boxes.
    """
    if precision == "auto" and device.type == "cpu":
        return torch.float32
    return select_dtype(precision, device, is_frozen=True)


class Detector(ABC):
    """The base class of detectors, which return boxes and a feature vector for each box."""

    classes: tuple[str, ...]
    revision: str
    """The version of the weights, as one detector name can resolve to several over time."""

    def __init__(
        self, config: DetectionsConfig, feature_kinds: tuple[Features, ...], device: torch.device
    ) -> None:
        self.config = config
        self.feature_kinds = feature_kinds
        self.device = device
        self.dtype = select_detector_dtype(config.precision, device)

    @abstractmethod
    def prepare(self, frame: Pixels) -> Pixels:
        """Resize an RGB frame (H, W, 3) as the detector's library does. Thread-safe."""

    @abstractmethod
    def _find(self, images: Tensor) -> tuple[Boxes, dict[Features, Tensor], Tensor]:
        """Run the network on normalised `images` (B, 3, H, W).

        Returns:
            The top-K boxes, their features (B, K, D), and a late activation of the network, which
            the caller checks for overflow.
        """

    def _expand_short_side(self, frame: Pixels) -> Pixels:
        """Repeat the rows or columns of `frame` if its resized short side would be under 1 px."""
        short_side, long_side = sorted(frame.shape[:2])
        repeat_count = -(-long_side // (short_side * self.config.long_side))
        return (
            frame
            if repeat_count == 1
            else frame.repeat(repeat_count, axis=frame.shape.index(short_side))
        )

    def _set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=self.device) for values in (mean, std)
        )

    @torch.inference_mode()
    def detect_objects(self, frames: Tensor) -> Detections:
        """Detect objects in prepared uint8 RGB `frames` (B, H, W, 3)."""
        _, height, width, _ = frames.shape
        pixels = frames.to(self.device, non_blocking=True).float()
        # The permutation gives channels-last images without a copy.
        images = pixels.sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)
        with use_device(self.device, self.dtype), create_autocast(self.device, self.dtype):
            boxes, features, activation = self._find(images)
        corners = boxes.corners.clone()
        corners[..., 0::2] /= width
        corners[..., 1::2] /= height
        is_valid = boxes.is_valid
        return Detections(
            count=is_valid.sum(dim=1),
            boxes=corners.clamp(0, 1).where(is_valid[..., None], 0),
            scores=boxes.scores.where(is_valid, 0),
            labels=boxes.labels.where(is_valid, 0),
            features={
                feature_kind: box_features.where(is_valid[..., None], 0)
                for feature_kind, box_features in features.items()
            },
            finite=activation.isfinite().all(),
        )


def to_rois(corners: Tensor) -> Tensor:
    """Convert boxes (B, N, 4) to RoI rows (B × N, 5): the frame index, then the corners."""
    frame_indices = torch.arange(len(corners), device=corners.device, dtype=corners.dtype)
    index_column = frame_indices[:, None, None].expand(-1, corners.shape[1], 1)
    return torch.cat([index_column, corners.nan_to_num(0, 0, 0)], dim=2).flatten(0, 1)


def pool_backbone_features(feature_map: Tensor, corners: Tensor, image_width: int) -> Tensor:
    """Return the mean (B, K, D) of each box's 7×7 RoIAlign on `feature_map` (B, D, h, w)."""
    # Strides are powers of two, and the map size is ceil(image size / stride).
    stride = 2 ** round(math.log2(image_width / feature_map.shape[-1]))
    roi_features: Tensor = roi_align(
        feature_map.float(), to_rois(corners), 7, 1 / stride, 0, aligned=True
    )
    return roi_features.mean(dim=(2, 3)).view(*corners.shape[:2], -1)
