"""Conversion of uint8 planes to normalised clips, for a whole batch on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epic_common.models.clip_batches import ClipBatch
from epic_common.stores import flow as flow_store

# Limited-range BT.709, as the clip store writes it: rows are R, G, B; columns Y, U, V.
_YUV_TO_RGB = ((1, 0, 1.5748), (1, -0.187324, -0.468124), (1, 1.8556, 0))
_YUV_BLACK = (16, 128, 128)
_YUV_RANGE = (219, 224, 224)
_FLOW_LIMITS = (-20, 20)  # The range with which I3D was trained on Kinetics.
_CPU_CACHE_PIXELS = 2**17


class ClipTransform:
    """A callable that resizes, flips, colour-converts and normalises a `ClipBatch`."""

    def __init__(
        self,
        crop: int,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        is_flow: bool = False,
    ) -> None:
        self._crop = crop
        self._is_flow = is_flow
        if not is_flow:
            matrix = torch.tensor(_YUV_TO_RGB) / torch.tensor(_YUV_RANGE)
            zero_levels = torch.tensor(_YUV_BLACK).float()
            self._limits = (0, 1)
        else:
            matrix = torch.eye(2) / flow_store.LEVELS_PER_PIXEL
            zero_levels = torch.full((2,), float(flow_store.ZERO_LEVEL))
            self._limits = _FLOW_LIMITS
        self._matrix = matrix.to(device)
        self._offset = (-matrix @ zero_levels)[:, None].to(device)
        self._mean = torch.tensor(mean, device=device)[:, None]
        self._std = torch.tensor(std, device=device)[:, None]

    def __call__(self, batch: ClipBatch) -> Tensor:
        """Return the clips of `batch` as (B, channels, T, crop, crop), in channels-last layout."""
        batch_size, _, frame_count, _, max_width = batch.planes[0].shape
        crop = self._crop
        channels = len(self._matrix)
        device = batch.crop_sizes.device
        plane_matrices = [
            _compute_resize_matrices(
                plane, batch.crop_sizes * plane.shape[-1] // max_width, batch.flips, crop
            )
            for plane in batch.planes
        ]
        clips = torch.empty(batch_size, frame_count, crop, crop, channels, device=device).movedim(
            4, 1
        )
        # A CPU is much faster if the frames of one iteration fit in its cache.
        frames_per_block = (
            max(_CPU_CACHE_PIXELS // (batch_size * crop**2), 1)
            if device.type == "cpu"
            else frame_count
        )
        for block in (
            slice(start, start + frames_per_block)
            for start in range(0, frame_count, frames_per_block)
        ):
            planes = zip(batch.planes, plane_matrices, strict=True)
            levels = torch.cat(
                [_resize_planes(plane[:, :, block], *matrices) for plane, matrices in planes], dim=1
            )
            clips[:, :, block] = self._normalize_levels(levels.flatten(2), batch.flips).view_as(
                levels
            )
        return clips

    def _normalize_levels(self, levels: Tensor, flips: Tensor) -> Tensor:
        """Convert stored `levels` (B, channels, pixels) to normalised values of that shape."""
        matrices = self._matrix.expand(len(levels), -1, -1)
        values = torch.baddbmm(self._offset, matrices, levels).clamp_(*self._limits)
        if self._is_flow:  # A horizontal flip negates horizontal flow.
            values[:, 0] *= 1 - 2 * flips[:, None]
        return values.sub_(self._mean).div_(self._std)


def _compute_resize_matrices(
    planes: Tensor, crop_sizes: Tensor, flips: Tensor, output_size: int
) -> tuple[Tensor, Tensor]:
    """Return the vertical and horizontal matrices that resize both axes to `output_size`.

    Clip b's crop is at the top left of `planes`, with height and width `crop_sizes[b]`. Antialiased
    bilinear resizing is a matrix product on each axis. With one matrix per clip, two products
    resize a batch whose crops all differ.
    """
    vertical_matrices, horizontal_matrices = (
        _compute_bilinear_weights(crop_sizes[:, axis], planes.shape[3 + axis], output_size)
        for axis in (0, 1)
    )
    return vertical_matrices, torch.where(
        flips[:, None, None], horizontal_matrices.flip(1), horizontal_matrices
    )


def _resize_planes(
    planes: Tensor, vertical_matrices: Tensor, horizontal_matrices: Tensor
) -> Tensor:
    """Resize the uint8 `planes` (B, C, T, H, W) to float (B, C, T, size, size)."""
    (clip_count, channel_count, frame_count, height, width) = planes.shape
    output_size = vertical_matrices.shape[1]
    resized_rows = planes.float().reshape(clip_count, -1, width) @ horizontal_matrices.mT
    resized_planes = vertical_matrices[:, None] @ resized_rows.view(
        clip_count, -1, height, output_size
    )
    return resized_planes.view(clip_count, channel_count, frame_count, output_size, output_size)


def _compute_bilinear_weights(lengths: Tensor, padded_length: int, output_size: int) -> Tensor:
    """Return weights that resample the first `lengths[b]` pixels to `output_size` pixels.

    Their shape is (B, `output_size`, `padded_length`).
    """
    scale_factors = (lengths / output_size)[:, None, None]
    source_positions = torch.arange(padded_length, device=lengths.device) + 0.5
    target_positions = (torch.arange(output_size, device=lengths.device) + 0.5)[
        :, None
    ] * scale_factors
    weights = (1 - (source_positions - target_positions).abs() / scale_factors.clamp(min=1)).clamp(
        min=0
    )
    weights = weights * (source_positions < lengths[:, None, None])
    return weights / weights.sum(dim=2, keepdim=True)
