"""The Gated Feature Aggregator, and the baseline fusions that it is compared with.

A fusion is a module that is built from `clip_width` and `object_width`, has a `width`, and maps
`ClipFeatures` and `Objects` to (B, width), or to a dict with one such tensor for each head. If it
sets `pooled = True`, it receives the max-pooled objects in one slot, which is far faster to read.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from epic_common.config import NetworkConfig
from epic_common.models.plugins import Plugins
from epic_train.models.features import ClipFeatures, Objects


class ClipOnly(nn.Module):
    """The baseline that returns the clip feature `v` and ignores the objects."""

    pooled = True

    def __init__(self, clip_width: int, object_width: int) -> None:
        super().__init__()
        self.width = clip_width

    def forward(self, clip: ClipFeatures, objects: Objects) -> Tensor:
        return clip.mean()


class Concatenation(nn.Module):
    """The baseline that concatenates the clip feature `v` and the object feature `o`."""

    pooled = True

    def __init__(self, clip_width: int, object_width: int) -> None:
        super().__init__()
        self.width = clip_width + object_width

    def forward(self, clip: ClipFeatures, objects: Objects) -> Tensor:
        return torch.cat([clip.mean(), objects.max()], dim=1)


class GfaA(nn.Module):
    """GFA type A: a gate on `v` and `o`, with `o` scaled to the norm of `v` or by 1 / `divisor`."""

    pooled = True

    def __init__(self, clip_width: int, object_width: int, divisor: float | None = None) -> None:
        super().__init__()
        self.width = clip_width + object_width
        self.divisor = divisor
        self.gate = nn.Linear(self.width, self.width)

    def forward(self, clip: ClipFeatures, objects: Objects) -> Tensor:
        v = clip.mean()
        o = objects.max()
        if self.divisor is None:
            scaled_objects = functional.normalize(o, dim=1) * v.norm(dim=1, keepdim=True)
        else:
            scaled_objects = o / self.divisor
        concatenated_features = torch.cat([v, scaled_objects], dim=1)
        return torch.sigmoid(self.gate(concatenated_features)) * concatenated_features


class GfaB(nn.Module):
    """GFA type B: a gate on the clip feature `v`, computed from the object feature `o`."""

    pooled = True

    def __init__(self, clip_width: int, object_width: int) -> None:
        super().__init__()
        self.width = clip_width
        self.gate = nn.Linear(object_width, clip_width)

    def forward(self, clip: ClipFeatures, objects: Objects) -> Tensor:
        return torch.sigmoid(self.gate(objects.max())) * clip.mean()


FUSIONS: dict[str, Callable[..., nn.Module]] = {
    "none": ClipOnly,
    "concat": Concatenation,
    "gfa-a": GfaA,
    "gfa-b": GfaB,
}


def build_fusion(
    config: NetworkConfig, clip_width: int, object_width: int, plugins: Plugins
) -> nn.Module:
    """Return the built-in or plugin fusion that `config.fusion` names."""
    if config.fusion not in FUSIONS:
        return plugins.build_module(
            config.fusion, clip_width, object_width, **config.fusion_options
        )
    has_divisor = config.fusion == "gfa-a" and config.gfa_scale == "constant"
    options = {"divisor": config.gfa_divisor} if has_divisor else {}
    return FUSIONS[config.fusion](clip_width, object_width, **options)
