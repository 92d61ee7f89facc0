"""3D ResNets in pytorchvideo's and Hara's layouts, with torchvision's layer names."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from epic_train.models.backbones.conv_norm import apply_conv_norm


@dataclass(frozen=True)
class Layout:
    """The architecture of a `ResNet3d`."""

    bottleneck: bool
    stem_frames: int
    block_frames: tuple[tuple[int, ...], ...]
    """For each stage and block, the temporal kernel size of its one temporal convolution."""
    halves_time: bool = False
    """Whether frames are max-pooled in pairs after the first stage."""
    is_isotropic: bool = False
    """Whether temporal and spatial kernels and strides are equal, as in Hara et al. (CVPR 2018).

    The stem's pooling and each block's spatial convolution are then 3×3×3. Otherwise
    the temporal convolution is each block's first, and has stride 1 in time.
    """
    cardinality: int = 1
    """The number of groups in a bottleneck's 3×3 convolution."""
    base_width: int = 64
    """The inner channels of a block in the first stage."""


def _create_hara_layout(block_counts: tuple[int, ...], cardinality: int, base_width: int) -> Layout:
    return Layout(
        bottleneck=True,
        stem_frames=7,
        block_frames=tuple((3,) * block_count for block_count in block_counts),
        is_isotropic=True,
        cardinality=cardinality,
        base_width=base_width,
    )


LAYOUTS = {
    "resnet50": Layout(True, 5, ((3, 3, 3), (3, 1, 3, 1), (3, 1, 3, 1, 3, 1), (1, 3, 1)), True),
    "resnet50-slow": Layout(True, 1, ((1,) * 3, (1,) * 4, (3,) * 6, (3,) * 3)),
    "resnet50-hara": _create_hara_layout((3, 4, 6, 3), cardinality=1, base_width=64),
    "resnext101": _create_hara_layout((3, 4, 23, 3), cardinality=32, base_width=128),
    "resnet18": Layout(False, 5, ((3, 3), (3, 1), (3, 1), (1, 3)), True),
}


def _create_conv(
    in_channels: int,
    out_channels: int,
    temporal_size: int,
    spatial_size: int,
    stride: tuple[int, int, int] = (1, 1, 1),
    groups: int = 1,
) -> nn.Conv3d:
    kernel_size = (temporal_size, spatial_size, spatial_size)
    padding = (temporal_size // 2, spatial_size // 2, spatial_size // 2)
    conv = nn.Conv3d(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
    )
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class ResidualBlock(nn.Module):
    """A basic or bottleneck block, with one convolution of `temporal_size` frames."""

    def __init__(
        self, layout: Layout, in_channels: int, stage: int, temporal_size: int, stride: int
    ) -> None:
        super().__init__()
        width = layout.base_width << stage
        self.out_channels = 256 << stage if layout.bottleneck else width
        strides = (stride if layout.is_isotropic else 1, stride, stride)
        if layout.bottleneck:
            conv1_frames, conv2_frames = (
                (1, temporal_size) if layout.is_isotropic else (temporal_size, 1)
            )
            convs = [
                _create_conv(in_channels, width, conv1_frames, 1),
                _create_conv(width, width, conv2_frames, 3, strides, layout.cardinality),
                _create_conv(width, self.out_channels, 1, 1),
            ]
        else:
            convs = [
                _create_conv(in_channels, width, temporal_size, 3, strides),
                _create_conv(width, width, 1, 3),
            ]
        self._depth = len(convs)
        for layer_number, conv in enumerate(convs, start=1):
            self.add_module(f"conv{layer_number}", conv)
            self.add_module(f"bn{layer_number}", nn.BatchNorm3d(conv.out_channels))
        self.downsample: Any = None
        if stride > 1 or in_channels != self.out_channels:
            self.downsample = nn.ModuleList(
                [
                    _create_conv(in_channels, self.out_channels, 1, 1, strides),
                    nn.BatchNorm3d(self.out_channels),
                ]
            )

    def forward(self, maps: Tensor) -> Tensor:
        shortcut = maps
        if self.downsample:
            conv, norm = self.downsample
            shortcut = apply_conv_norm(conv, norm, maps)
        for layer_number in range(1, self._depth + 1):
            maps = apply_conv_norm(
                getattr(self, f"conv{layer_number}"), getattr(self, f"bn{layer_number}"), maps
            )
            if layer_number < self._depth:
                maps = maps.relu_()
        return maps.add_(shortcut).relu_()


class ResNet3d(nn.Module):
    def __init__(self, layout: Layout, channels: int = 3) -> None:
        super().__init__()
        self.conv1 = _create_conv(channels, 64, layout.stem_frames, 7, (1, 2, 2))
        self.bn1 = nn.BatchNorm3d(64)
        if layout.is_isotropic:
            self.maxpool = nn.MaxPool3d(3, stride=2, padding=1)
        else:
            self.maxpool = nn.MaxPool3d((1, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1))
        self.timepool = nn.MaxPool3d((2, 1, 1)) if layout.halves_time else nn.Identity()
        self.width = 64
        stages = []
        for stage, block_frames in enumerate(layout.block_frames):
            blocks = []
            for index, temporal_size in enumerate(block_frames):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(ResidualBlock(layout, self.width, stage, temporal_size, stride))
                self.width = blocks[-1].out_channels
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages

    def forward(self, clips: Tensor) -> Tensor:
        """Map `clips` (B, channels, T, H, W) to feature maps (B, width, T', H/32, W/32)."""
        # ReLU commutes with max pooling, so apply it afterwards, to a quarter of the values.
        maps = self.maxpool(apply_conv_norm(self.conv1, self.bn1, clips)).relu()
        output: Tensor = self.layer4(self.layer3(self.layer2(self.timepool(self.layer1(maps)))))
        return output
