"""The complete model: a backbone, a fusion and the heads."""

from collections.abc import Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from epic_common.config import Head, NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.plugins import Plugins
from epic_common.stores.embeddings import EncoderMetadata
from epic_train.models.backbones import build_backbone
from epic_train.models.backbones.cpu_layers import use_cpu_layers
from epic_train.models.batch_norm import iter_batch_norms
from epic_train.models.features import ClipFeatures, Objects
from epic_train.models.fusions import build_fusion
from epic_train.models.heads import Heads


class ActionModel(nn.Module):
    """The network of a run: a backbone, a fusion and one linear classifier per head.

    `head_sizes` gives each head's class count. `clip_width` is the width of cached clip features.
    """

    def __init__(
        self,
        config: NetworkConfig,
        head_sizes: Mapping[Head, int],
        object_width: int = 0,
        clip_width: int = 0,
        encoder: EncoderMetadata | None = None,
        plugins: Plugins | None = None,
    ) -> None:
        super().__init__()
        plugins = plugins or Plugins()
        self._config = config
        self.backbone = cast(Any, build_backbone(config, clip_width, encoder, plugins))
        self.fusion = cast(Any, build_fusion(config, self.backbone.width, object_width, plugins))
        self.heads = Heads(self.fusion.width, head_sizes)
        self.has_frozen_statistics = False

    @property
    def reads_boxes(self) -> bool:
        """Whether the fusion reads each box, rather than the maximum of their features."""
        return bool(self._config.detector) and not getattr(self.fusion, "pooled", False)

    def move_to_device(self, device: torch.device) -> Self:
        """Move the model to `device`, select its fastest layout and layers there, and return it."""
        self.to(device)
        if self._config.uses_cnn:
            for kernel in (weight for weight in self.parameters() if weight.ndim == 5):
                kernel.data = kernel.data.to(memory_format=torch.channels_last_3d)
        if device.type == "cpu":
            use_cpu_layers(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`. Frozen batch norms stay in evaluation mode."""
        super().train(mode)
        for norm in iter_batch_norms(self.backbone) if self.has_frozen_statistics else ():
            norm.eval()
        return self

    def forward(
        self, clips: Tensor, objects: Objects, dropout: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each head's logits (B, classes) for `clips` (B, C, T, H, W) or their features."""
        output = self.backbone(clips if self._config.uses_cnn else clips.contiguous())
        # Run the fusion and heads in fp32: the overhead is small, and bf16 rounding causes ties.
        with torch.autocast(clips.device.type, enabled=False):
            clip = ClipFeatures.from_output(output, self._config.token_grid)
            _check_output_shape(self._config.backbone, clip.tokens, 3, self.backbone.width)
            fused_features = self.fusion(clip, objects)
            if not isinstance(fused_features, Tensor) and not set(self.heads) <= set(
                fused_features
            ):
                raise EpicError(
                    f"{self._config.fusion} returns the keys {list(fused_features)}, "
                    f"but the heads are {list(self.heads)}."
                )
            for features in (
                [fused_features]
                if isinstance(fused_features, Tensor)
                else map(fused_features.get, self.heads)
            ):
                _check_output_shape(self._config.fusion, features, 2, self.fusion.width)
            logits: dict[str, Tensor] = self.heads(fused_features, dropout)
        return logits


def _check_output_shape(module_name: str, output: Tensor, ndim: int, width: int) -> None:
    """Raise `EpicError` unless `output` of `module_name` has `ndim` axes and this `width`."""
    if output.ndim != ndim or output.shape[-1] != width:
        expected = f"({'clips, tokens' if ndim == 3 else 'clips'}, {width})"
        raise EpicError(
            f"{module_name} must return the shape {expected} to match its `width`, "
            f"but returns {tuple(output.shape)}."
        )
