"""The number of activations that one clip stores for backpropagation, which limits batch size."""

from contextlib import ExitStack

import torch
from torch import nn

from epic_common.config import NetworkConfig
from epic_common.stores.embeddings import EncoderMetadata
from epic_train.models.backbones import build_backbone


def count_activations(
    run: NetworkConfig, backbone: nn.Module, encoder: EncoderMetadata | None
) -> int:
    """Return the activation count of one clip. It depends on `run`, and not on the hardware."""
    if not run.decodes_clips:
        return 0
    if encoder and run.encoder:
        return encoder.estimate_activation_count(run.encoder)
    if run.uses_cnn:
        # Meta tensors suffice. Batch norm rejects a single value per channel, so use two clips.
        with torch.device("meta"):
            return _measure_activations(run, build_backbone(run), 2)
    was_training = backbone.training
    activation_count = _measure_activations(
        run, backbone.eval(), 1
    )  # A plugin may need real values.
    backbone.train(was_training)
    return activation_count


@torch.no_grad()
def _measure_activations(run: NetworkConfig, backbone: nn.Module, clip_count: int) -> int:
    """Return the output size per clip of all leaf modules, in a pass of `clip_count` clips."""
    sizes: list[int] = []

    def record_size(module: nn.Module, _inputs: object, output: object) -> None:
        # A pooling layer also stores an int64 index for each output.
        if isinstance(output, torch.Tensor):
            sizes.append(output.numel() * (5 if isinstance(module, nn.MaxPool3d) else 1))

    with ExitStack() as hooks:
        for module in backbone.modules():
            if not any(module.children()) and not isinstance(module, nn.Identity):
                hooks.enter_context(module.register_forward_hook(record_size))
        device = next(backbone.parameters(), torch.empty(0)).device
        backbone(
            torch.zeros(clip_count, run.channels, run.frames, run.crop, run.crop, device=device)
        )
    return sum(sizes) // clip_count
