"""A convolution and its batch norm, folded into one layer if the statistics are frozen."""

import math

from torch import Tensor, nn

from epic_train.models.backbones.cpu_layers import apply_conv


def apply_conv_norm(conv: nn.Conv3d, norm: nn.BatchNorm3d, maps: Tensor) -> Tensor:
    """Return `norm(conv(maps))`.

    In evaluation mode, `norm` is folded into the kernel if `maps` is large. That saves one pass
    over the output in both the forward and the backward direction.
    """
    position_count = maps.numel() // conv.in_channels // math.prod(conv.stride)
    if norm.training or position_count < 4 * conv.weight[0].numel():
        normalised_maps: Tensor = norm(conv(maps))
        return normalised_maps
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = conv.weight * scale.view(-1, 1, 1, 1, 1)
    return apply_conv(conv, maps, weight, norm.bias - norm.running_mean * scale)
