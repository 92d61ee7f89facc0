"""The backbones, which compute the features of a clip.

A backbone is a module with a `width`. It maps normalised clips (B, channels, T, H, W) to maps
(B, width, T', H', W'), tokens (B, N, width) or vectors (B, width).
"""

import functools
from collections.abc import Callable

from torch import nn

from epic_common.config import NetworkConfig
from epic_common.models.plugins import Plugins
from epic_common.stores.embeddings import EncoderMetadata
from epic_train.models.backbones.inception import InceptionI3d
from epic_train.models.backbones.resnet import LAYOUTS, ResNet3d
from epic_train.models.backbones.standardiser import Standardiser

BACKBONES: dict[str, Callable[[int], nn.Module]] = {
    **{name: functools.partial(ResNet3d, layout) for name, layout in LAYOUTS.items()},
    "i3d": InceptionI3d,
}
"""Constructor of each built-in backbone. Its argument is the number of input channels."""


def build_backbone(
    config: NetworkConfig,
    clip_width: int = 0,
    encoder: EncoderMetadata | None = None,
    plugins: Plugins | None = None,
) -> nn.Module:
    """Return the backbone that `config` names, without loading pretrained weights."""
    if not config.decodes_clips:
        return Standardiser(clip_width)
    if encoder and config.encoder:
        from epic_common.models.encoders import load_encoder

        return load_encoder(config.encoder, encoder, use_random_weights=True)
    if config.backbone in BACKBONES:
        return BACKBONES[config.backbone](config.channels)
    return (plugins or Plugins()).build_module(
        config.backbone, config.channels, **config.backbone_options
    )
