"""Batched box selection for Faster R-CNN, in fp32.

mmdetection selects boxes one image at a time. These functions return the same boxes.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from epic_extract.detectors.base import Boxes

# Above this count, torchvision's GPU NMS loops over the groups and synchronises after each.
_MAX_NMS_BOXES = 25_000
_MAX_LOG_SCALE = math.log(1000 / 16)


def select_proposals(
    rpn: Any, logits: list[Tensor], deltas: list[Tensor], image_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the RPN's proposals (B, P, 4), and a mask (B, P) of the valid ones.

    For each pyramid level, `logits` is (B, anchors, h, w) and `deltas` is (B, anchors × 4, h, w).
    """
    settings = rpn.test_cfg
    batch_size = len(logits[0])
    device = logits[0].device
    anchors = _generate_anchors(
        rpn.prior_generator, tuple(level.shape[2:] for level in logits), device
    )
    candidates = []
    for level, (level_logits, level_deltas) in enumerate(zip(logits, deltas, strict=True)):
        flat_logits = level_logits.permute(0, 2, 3, 1).reshape(batch_size, -1).float()
        max_candidates = settings.get("nms_pre", -1)
        top_logits, indices = flat_logits.topk(
            max_candidates if 0 < max_candidates < flat_logits.shape[1] else flat_logits.shape[1]
        )
        top_deltas = level_deltas.permute(0, 2, 3, 1).reshape(batch_size, -1, 4)
        top_deltas = top_deltas.take_along_dim(indices[..., None], dim=1).float()
        candidates.append(
            (top_logits, anchors[level][indices], top_deltas, torch.full_like(indices, level))
        )
    scores, priors, top_deltas, levels = (
        torch.cat(tensors, dim=1) for tensors in zip(*candidates, strict=True)
    )
    corners = _decode_boxes(rpn.bbox_coder, priors, top_deltas, image_size)
    box_sizes = corners[..., 2:] - corners[..., :2]
    scores = scores.where((box_sizes > settings.get("min_bbox_size", -1)).all(dim=2), -torch.inf)
    groups = levels + len(logits) * torch.arange(batch_size, device=device)[:, None]
    nms_scores = torch.full_like(scores, -torch.inf)
    chunk_size = max(_MAX_NMS_BOXES // scores.shape[1], 1)
    for chunk in (slice(start, start + chunk_size) for start in range(0, batch_size, chunk_size)):
        nms_inputs = [tensor[chunk].flatten(0, 1) for tensor in (corners, scores, groups)]
        keep_indices = batched_nms(*nms_inputs, settings.nms.iou_threshold)
        nms_scores[chunk].view(-1)[keep_indices] = nms_inputs[1][keep_indices]
    top_scores, indices = nms_scores.topk(min(settings.max_per_img, nms_scores.shape[1]))
    return corners.take_along_dim(indices[..., None], dim=1), top_scores > -torch.inf


def select_boxes(
    coder: Any,
    proposals: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_size: tuple[int, int],
    score_threshold: float,
    iou_threshold: float,
    top_k: int,
) -> Boxes:
    """Return the first `top_k` boxes that per-class NMS keeps.

    `proposals` is (B, P, 4), `scores` is (B, P, classes), and `deltas` is (B, P, classes or 1, 4).
    Greedy NMS selects boxes by descending score, so `top_k` iterations are exact. Each iteration
    decodes the boxes of one class, whereas full NMS would decode and compare those of all classes.
    """
    class_count = scores.shape[2]
    frame_indices = torch.arange(len(scores), device=scores.device)
    remaining_scores = scores.where(scores > score_threshold, -1)
    deltas = deltas.expand(-1, -1, class_count, -1)
    selections = []
    for _ in range(top_k):
        score, index = remaining_scores.flatten(1).max(dim=1)
        proposal_index = index // class_count
        label = index % class_count
        # Decode every proposal for the selected class, which gives boxes (B, P, 4).
        decoded_boxes = _decode_boxes(coder, proposals, deltas[frame_indices, :, label], image_size)
        box = decoded_boxes[frame_indices, proposal_index]
        is_suppressed = _compute_iou(box[:, None], decoded_boxes) > iou_threshold
        is_suppressed.scatter_(1, proposal_index[:, None], True)
        remaining_scores[frame_indices, :, label] = remaining_scores[
            frame_indices, :, label
        ].masked_fill(is_suppressed, -1)
        selections.append((box, score, label, score >= 0))
    return Boxes(*(torch.stack(tensors, dim=1) for tensors in zip(*selections, strict=True)))


@functools.lru_cache(8)
def _generate_anchors(
    generator: Any, feature_map_sizes: tuple[torch.Size, ...], device: torch.device
) -> list[Tensor]:
    anchors: list[Tensor] = generator.grid_priors(feature_map_sizes, device=device)
    return anchors


@functools.lru_cache(8)
def _get_constant_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached tensor on `device`, to avoid repeated host-to-device copies."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def _decode_boxes(
    coder: Any, priors: Tensor, deltas: Tensor, image_size: tuple[int, int]
) -> Tensor:
    """Apply `deltas` to `priors`, and clip the boxes to `image_size`.

    This matches `DeltaXYWHBBoxCoder`, which makes a blocking upload of its constants on every call.
    """
    means, stds, max_coordinates = (
        _get_constant_tensor(tuple(values), deltas.device)
        for values in (coder.means, coder.stds, image_size[::-1] * 2)
    )
    shifts, log_scales = (deltas * stds + means).chunk(2, dim=-1)
    top_left, bottom_right = priors.chunk(2, dim=-1)
    centres = (top_left + bottom_right) / 2 + (bottom_right - top_left) * shifts
    half_sizes = (
        (bottom_right - top_left) * log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() / 2
    )
    return (
        torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)
        .clamp(min=0)
        .minimum(max_coordinates)
    )


def _compute_iou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Return the intersection over union of two broadcastable tensors of boxes (..., 4)."""
    top_left = torch.maximum(boxes[..., :2], other_boxes[..., :2])
    bottom_right = torch.minimum(boxes[..., 2:], other_boxes[..., 2:])
    intersection = _compute_area((bottom_right - top_left).clamp(min=0))
    areas = [_compute_area(box[..., 2:] - box[..., :2]) for box in (boxes, other_boxes)]
    return intersection / (areas[0] + areas[1] - intersection)


def _compute_area(box_sizes: Tensor) -> Tensor:
    return box_sizes[..., 0] * box_sizes[..., 1]
