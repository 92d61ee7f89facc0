"""Batch norm over groups of clips that are independent of device memory and rank count."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


def iter_batch_norms(model: nn.Module) -> Iterator[BatchNorm]:
    return (module for module in model.modules() if isinstance(module, BatchNorm))


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(rank_sum := values.clone(memory_format=torch.contiguous_format))
        return rank_sum

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


class SharedStatistics:
    """A patch that makes a model's batch norms compute statistics over clip groups across ranks.

    The result equals that of one process with a separate forward pass per group. PyTorch's
    `SyncBatchNorm` has one group for all ranks, and does not run on a CPU.
    """

    def __init__(self, model: nn.Module) -> None:
        self._membership = torch.empty(0, 0)  # (clips, groups), one-hot
        for norm in iter_batch_norms(model):
            norm.forward = functools.partial(self._normalise_maps, norm)  # type: ignore[method-assign]

    def set_groups(self, groups: Tensor, group_count: int) -> None:
        """Set `groups` (clips,), the group index of each of this rank's clips in the next pass."""
        self._membership = functional.one_hot(groups, group_count).double()

    def _normalise_maps(self, norm: BatchNorm, maps: Tensor) -> Tensor:
        """Apply `norm` to `maps`. In training mode, use the statistics of each clip's group."""
        if not norm.training:
            return type(norm).forward(norm, maps)
        # A network may have folded each clip's frames into the batch.
        membership = self._membership.repeat_interleave(len(maps) // len(self._membership), dim=0)
        flat_maps = maps.reshape(*maps.shape[:2], -1).float()
        clip_variance, clip_mean = (
            moment.double() for moment in torch.var_mean(flat_maps, dim=2, correction=0)
        )
        moments = torch.cat(
            [clip_mean, clip_variance + clip_mean**2, torch.ones_like(clip_mean[:, :1])], dim=1
        )
        sums = _SumOverRanks.apply(membership.T @ moments)  # (groups, 2 × channels + 1)
        mean, mean_square = (sums[:, :-1] / sums[:, -1:]).chunk(2, dim=1)
        variance = mean_square - mean**2
        _update_running_statistics(
            norm, mean.detach(), variance.detach(), sums[:, -1:].detach() * flat_maps.shape[2]
        )
        scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - mean * scale
        shape = *maps.shape[:2], *[1] * (maps.ndim - 2)
        clip_shift, clip_scale = (
            (membership @ values).float().view(shape) for values in (shift, scale)
        )
        return torch.addcmul(clip_shift, maps, clip_scale).to(maps.dtype)


def _update_running_statistics(
    norm: BatchNorm, means: Tensor, variances: Tensor, counts: Tensor
) -> None:
    """Update `norm` once per group, in order.

    `means` and `variances` are (groups, channels), and `counts` is (groups, 1).
    """
    if norm.running_mean is None or norm.running_var is None or norm.num_batches_tracked is None:
        return
    for mean, variance in zip(means, variances * counts / (counts - 1), strict=True):
        norm.num_batches_tracked += 1
        momentum = norm.momentum or 1 / int(norm.num_batches_tracked)
        norm.running_mean.lerp_(mean.float(), momentum)
        norm.running_var.lerp_(variance.float(), momentum)
