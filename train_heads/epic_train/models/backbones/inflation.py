"""Inflation of a 2D ResNet to 3D.

A static clip has the same features as its image, except in the first and last frames.
"""

import torch
from torch import Tensor

from epic_common.models.weights import StateDict

_FILTER_NORM = 1.5
_MOTION_STRENGTH = 0.7
_BATCH_NORM_EPSILON = 1e-5


def inflate_weights(state: StateDict, target_state: StateDict) -> StateDict:
    """Inflate a torchvision-style ResNet's `state` in place to the shapes in `target_state`."""
    for key in [key for key, value in state.items() if value.ndim == 4 and key in target_state]:
        _scale_down_filters(state, key)
        frame_count = target_state[key].shape[2]
        kernel = state[key].new_zeros(*state[key].shape[:2], frame_count, *state[key].shape[2:])
        kernel[:, :, frame_count // 2] = state[key]
        if key == "conv1.weight" and frame_count > 1:
            motion = _MOTION_STRENGTH * _permute_filters(state[key])
            kernel[:, :, frame_count // 2 - 1] = motion
            kernel[:, :, frame_count // 2 + 1] = -motion
        state[key] = kernel
    return state


def _scale_down_filters(state: StateDict, key: str) -> None:
    """Scale down the convolution `state[key]`, and its batch norm's statistics to match.

    Before a batch norm, a filter's effective learning rate falls with its squared norm. timm's
    ResNets have filter norms of 2 to 14, so their relative updates would be negligible.
    """
    prefix = (
        key.replace("conv", "bn").replace("downsample.0", "downsample.1").removesuffix("weight")
    )
    mean_key = f"{prefix}running_mean"
    variance_key = f"{prefix}running_var"
    if mean_key in state and variance_key in state:
        factor = (_FILTER_NORM / _compute_filter_norms(state[key]).median()).clamp(max=1)
        state[key], state[mean_key] = state[key] * factor, state[mean_key] * factor
        scaled_variance = (state[variance_key] + _BATCH_NORM_EPSILON) * factor**2
        state[variance_key] = (scaled_variance - _BATCH_NORM_EPSILON).clamp(min=0)


def _permute_filters(filters: Tensor) -> Tensor:
    """Return a seeded permutation of `filters`, each scaled to the norm of the one it replaces.

    A filter plus the temporal difference of another is selective for one direction of motion.
    Filters that are symmetric in time take far longer to learn the direction of motion.
    """
    permuted_filters = filters[
        torch.randperm(len(filters), generator=torch.Generator().manual_seed(0))
    ]
    return (
        permuted_filters
        * _compute_filter_norms(filters)
        / _compute_filter_norms(permuted_filters).clamp(min=1e-6)
    )


def _compute_filter_norms(filters: Tensor) -> Tensor:
    """Return the L2 norm of each of `filters` (N, C, H, W), with shape (N, 1, 1, 1)."""
    norms: Tensor = torch.linalg.vector_norm(filters, dim=(1, 2, 3), keepdim=True)
    return norms
