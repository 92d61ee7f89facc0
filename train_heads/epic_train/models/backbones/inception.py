"""Inception I3D (Carreira and Zisserman, 2017), with the published checkpoints' layer names."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from epic_train.models.backbones.conv_norm import apply_conv_norm


def _compute_same_padding(
    maps: Tensor, kernel_size: tuple[int, ...], stride: tuple[int, ...]
) -> list[tuple[int, int]]:
    """Return TensorFlow's SAME padding for `maps`, as (before, after) for each of T, H and W.

    If an axis's total padding is odd, the extra element is added at its end.
    """
    total_paddings = [
        max(axis_kernel_size - (size % axis_stride or axis_stride), 0)
        for size, axis_kernel_size, axis_stride in zip(
            maps.shape[2:], kernel_size, stride, strict=True
        )
    ]
    return [
        (total_padding // 2, total_padding - total_padding // 2) for total_padding in total_paddings
    ]


class ConvUnit(nn.Module):
    """A convolution with SAME padding, followed by batch norm and ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        # With stride 1 the padding is symmetric, and the convolution adds it with no copy.
        padding = kernel_size // 2 if stride == 1 else 0
        self.conv3d = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        nn.init.kaiming_normal_(self.conv3d.weight, nonlinearity="relu")
        self.bn = nn.BatchNorm3d(out_channels, eps=1e-3)

    def forward(self, maps: Tensor) -> Tensor:
        if self.conv3d.stride[0] > 1:
            padding = _compute_same_padding(maps, self.conv3d.kernel_size, self.conv3d.stride)
            maps = functional.pad(
                maps, [pad_width for pair in reversed(padding) for pad_width in pair]
            )
        return apply_conv_norm(self.conv3d, self.bn, maps).relu_()


class SameMaxPool(nn.MaxPool3d):
    """Max pooling with TensorFlow's SAME padding."""

    kernel_size: tuple[int, int, int]
    stride: tuple[int, int, int]

    def forward(self, maps: Tensor) -> Tensor:
        # `ceil_mode` is equivalent to the extra trailing element of an odd padding.
        padding = [
            leading_padding
            for leading_padding, _ in _compute_same_padding(maps, self.kernel_size, self.stride)
        ]
        pooled_maps: Tensor = functional.max_pool3d(
            maps, self.kernel_size, self.stride, padding, ceil_mode=True
        )
        return pooled_maps


class InceptionBlock(nn.Module):
    """Four parallel branches, concatenated. `widths` are the output channels of the six units."""

    def __init__(self, in_channels: int, *widths: int) -> None:
        super().__init__()
        width0, reduce1, width1, reduce2, width2, width3 = widths
        self.b0 = ConvUnit(in_channels, width0)
        self.b1a = ConvUnit(in_channels, reduce1)
        self.b1b = ConvUnit(reduce1, width1, 3)
        self.b2a = ConvUnit(in_channels, reduce2)
        self.b2b = ConvUnit(reduce2, width2, 3)
        self.b3a = SameMaxPool((3, 3, 3), (1, 1, 1))
        self.b3b = ConvUnit(in_channels, width3)

    def forward(self, maps: Tensor) -> Tensor:
        branches = [self.b1b(self.b1a(maps)), self.b2b(self.b2a(maps)), self.b3b(self.b3a(maps))]
        return torch.cat([self.b0(maps), *branches], dim=1)


class InceptionI3d(nn.Sequential):
    """The I3D backbone, from clips (B, channels, T, H, W) to maps (B, 1024, T/8, H/32, W/32)."""

    width = 1024

    def __init__(self, channels: int = 3) -> None:
        layers = {
            "Conv3d_1a_7x7": ConvUnit(channels, 64, 7, stride=2),
            "pool2": SameMaxPool((1, 3, 3), (1, 2, 2)),
            "Conv3d_2b_1x1": ConvUnit(64, 64),
            "Conv3d_2c_3x3": ConvUnit(64, 192, 3),
            "pool3": SameMaxPool((1, 3, 3), (1, 2, 2)),
            "Mixed_3b": InceptionBlock(192, 64, 96, 128, 16, 32, 32),
            "Mixed_3c": InceptionBlock(256, 128, 128, 192, 32, 96, 64),
            "pool4": SameMaxPool((3, 3, 3), (2, 2, 2)),
            "Mixed_4b": InceptionBlock(480, 192, 96, 208, 16, 48, 64),
            "Mixed_4c": InceptionBlock(512, 160, 112, 224, 24, 64, 64),
            "Mixed_4d": InceptionBlock(512, 128, 128, 256, 24, 64, 64),
            "Mixed_4e": InceptionBlock(512, 112, 144, 288, 32, 64, 64),
            "Mixed_4f": InceptionBlock(528, 256, 160, 320, 32, 128, 128),
            "pool5": SameMaxPool((2, 2, 2), (2, 2, 2)),
            "Mixed_5b": InceptionBlock(832, 256, 160, 320, 32, 128, 128),
            "Mixed_5c": InceptionBlock(832, 384, 192, 384, 48, 128, 128),
        }
        super().__init__(OrderedDict(layers))
