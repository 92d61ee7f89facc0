"""RoIAlign over a feature pyramid, computed as weighted sums of its cells.

torchvision's implementation uses one CPU thread, processes one channel at a time, and first
transposes the feature maps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class _AxisWeights(NamedTuple):
    """The cells that each bin of each box reads along one axis, and their weights."""

    first_cell: Tensor  # (R, bins)
    cell_counts: Tensor  # (R,)
    weights: Tensor  # (R, bins, maximum cell count)


def compute_pyramid_roi_align(
    pyramid: Sequence[Tensor], strides: Sequence[int], rois: Tensor, levels: Tensor, bin_count: int
) -> Tensor:
    """Return aligned, adaptively sampled RoIAlign features (R, C, bin_count, bin_count).

    `pyramid` contains feature maps (B, C, h, w), and the result has their dtype. Each of `rois`
    (R, 5) is pooled on the pyramid level whose index is in `levels` (R,).
    """
    rows = [level.movedim(1, -1).flatten(0, 2) for level in pyramid]
    level_layouts = []
    for index, (level, level_stride) in enumerate(zip(pyramid, strides, strict=True)):
        level_layouts.append((sum(map(len, rows[:index])), *level.shape[2:], level_stride))
    level_table = torch.tensor(level_layouts).to(rois.device, non_blocking=True)
    level_offset, height, width, stride = level_table[levels].unbind(1)
    corners = rois[:, 1:] / stride[:, None] - 0.5
    sample_counts = ((corners[:, 2:] - corners[:, :2]) / bin_count).ceil().clamp(min=1).long()
    cell_counts = (sample_counts[:, 0] + 1) * (sample_counts[:, 1] + 1)
    max_samples, total_cells = torch.stack(
        [sample_counts.max(), cell_counts.sum() * bin_count**2]
    ).tolist()
    x_axis = _compute_axis_weights(
        corners[:, 0], corners[:, 2], sample_counts[:, 0], max_samples, width, bin_count
    )
    y_axis = _compute_axis_weights(
        corners[:, 1], corners[:, 3], sample_counts[:, 1], max_samples, height, bin_count
    )

    bag_sizes = cell_counts.repeat_interleave(bin_count**2)
    offsets = bag_sizes.cumsum(0) - bag_sizes
    bag_index = torch.repeat_interleave(bag_sizes, output_size=total_cells)
    index_in_bag = torch.arange(total_cells, device=rois.device) - offsets[bag_index]
    box_index = bag_index // bin_count**2
    row = bag_index // bin_count % bin_count
    column = bag_index % bin_count
    y_offset = index_in_bag // x_axis.cell_counts[box_index]
    x_offset = index_in_bag % x_axis.cell_counts[box_index]
    # Cells beyond the edge have zero weight, so their indices can be clamped.
    y = torch.minimum(y_axis.first_cell[box_index, row] + y_offset, height[box_index] - 1)
    x = torch.minimum(x_axis.first_cell[box_index, column] + x_offset, width[box_index] - 1)
    weights = y_axis.weights[box_index, row, y_offset] * x_axis.weights[box_index, column, x_offset]
    pooled_features = functional.embedding_bag(
        (level_offset + rois[:, 0].long() * height * width)[box_index] + y * width[box_index] + x,
        torch.cat(rows),
        offsets,
        mode="sum",
        per_sample_weights=weights.to(rows[0].dtype),
    )
    return pooled_features.view(len(rois), bin_count, bin_count, -1).movedim(3, 1)


def _compute_axis_weights(
    start: Tensor,
    stop: Tensor,
    sample_counts: Tensor,
    max_samples: int,
    axis_length: Tensor,
    bin_count: int,
) -> _AxisWeights:
    """Return the bilinear weights along one axis of boxes that span `start` to `stop`.

    Each bin averages `sample_counts` points, which are at most one cell apart. `axis_length` is
    the length of the feature map in cells. All tensor arguments are (R,).
    """
    point_count = sample_counts[:, None, None]
    last_cell = axis_length[:, None, None] - 1
    indices = torch.arange(max_samples, device=start.device)
    positions = (
        torch.arange(bin_count, device=start.device)[:, None] + (indices + 0.5) / point_count
    )
    points = start[:, None, None] + positions * ((stop - start) / bin_count)[:, None, None]
    is_valid = (
        (indices < point_count)
        & (points >= -1)
        & (points <= last_cell + 1)
        & (stop > start)[:, None, None]
    )
    points = points.clamp(min=0).minimum(last_cell)
    lower_cell = points.long()
    first_cell = lower_cell[..., :1]
    upper_weight = points - lower_cell
    # Clamp to the bin's cells: unused points and rounding at a cell's edge can exceed them.
    slot = (lower_cell - first_cell).minimum(point_count)
    weights = points.new_zeros(*points.shape[:2], max_samples + 2)
    weights.scatter_add_(2, slot, (1 - upper_weight) * is_valid / point_count)
    weights.scatter_add_(2, slot + 1, upper_weight * is_valid / point_count)
    return _AxisWeights(first_cell[..., 0], sample_counts + 1, weights)
