"""Loading of published weights, and conversion of their layer names and shapes."""

import re
from typing import Any, NamedTuple

from torch import nn

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.downloads import resolve_weights_path
from epic_common.models.published import HARA_FILES, resolve_weights
from epic_common.models.weights import (
    StateDict,
    extract_state_dict,
    load_state_strictly,
    read_checkpoint,
)
from epic_train.models.backbones.inflation import inflate_weights


class Normalisation(NamedTuple):
    """The per-channel input mean and standard deviation, for RGB in 0-1 or flow in pixels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class WeightsMetadata(NamedTuple):
    """The input normalisation of loaded weights, and the source of their batch-norm statistics."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    has_video_statistics: bool = False
    """Whether the batch-norm statistics were computed on video of the run's modality."""


_KINETICS = Normalisation((0.45,) * 3, (0.225,) * 3)
_INCEPTION = Normalisation((0.5,) * 3, (0.5,) * 3)
_FLOW = Normalisation((0, 0), (20, 20))
_IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# From mean.py and the defaults in opts.py of kenshohara/3D-ResNets-PyTorch. Its CVPR2018 branch
# subtracts ActivityNet's mean from values in 0-255. Its 2020 release standardises values in 0-1.
_HARA_2018 = Normalisation((114.7748 / 255, 107.7354 / 255, 99.4750 / 255), (1 / 255,) * 3)
_HARA_2020 = Normalisation((0.4345, 0.4051, 0.3775), (0.2768, 0.2713, 0.2737))
_HARA_2020_CLASS_COUNTS = (100, 339, 439, 700, 800, 1039, 1139)
# The 2018 weights expect inputs with a standard deviation of about 70, where the others expect 1.
_HARA_2018_FLOW = Normalisation((0, 0), (20 / 70, 20 / 70))

_PYTORCHVIDEO_LAYERS = {
    "branch1_conv": "downsample.0",
    "branch1_norm": "downsample.1",
    **{
        f"branch2.conv_{letter}": f"conv{layer_number}"
        for layer_number, letter in enumerate("abc", start=1)
    },
    **{
        f"branch2.norm_{letter}": f"bn{layer_number}"
        for layer_number, letter in enumerate("abc", start=1)
    },
}


def load_pretrained(backbone: nn.Module, config: NetworkConfig) -> WeightsMetadata:
    """Load the weights that `config` names into `backbone`, and return their metadata.

    Raises:
        EpicError: If the weights are unavailable, or do not match the layers of `backbone`.
    """
    normalisation = _INCEPTION if config.backbone == "i3d" else _KINETICS
    if not config.uses_cnn:  # The backbone is a plugin, or the features are cached.
        if config.weights not in ("random", "own"):
            state = extract_state_dict(
                read_checkpoint(resolve_weights_path(*resolve_weights(config)))
            )
            load_state_strictly(backbone, state, config.weights)
        default_normalisation = _FLOW if config.modality == "flow" else normalisation
        mean = getattr(backbone, "input_mean", default_normalisation.mean)
        std = getattr(backbone, "input_std", default_normalisation.std)
        return WeightsMetadata(tuple(map(float, mean)), tuple(map(float, std)))
    has_video_statistics = False
    if config.weights != "random":
        location, hint = resolve_weights(config)
        checkpoint = read_checkpoint(resolve_weights_path(location, hint))
        state, normalisation = _convert_checkpoint(checkpoint, backbone, config.backbone, location)
        has_video_statistics = normalisation != _IMAGENET
        stem = state.get("conv1.weight")
        if config.modality == "flow" and stem is not None and stem.shape[1] == 3:
            # Treat each of the two flow channels as a greyscale image.
            state["conv1.weight"] = stem.sum(dim=1, keepdim=True).expand(-1, 2, -1, -1, -1) / 2
            has_video_statistics = False
        load_state_strictly(backbone, state, location)
    if config.modality == "flow":
        normalisation = _HARA_2018_FLOW if normalisation == _HARA_2018 else _FLOW
    return WeightsMetadata(*normalisation, has_video_statistics)


def _convert_checkpoint(
    checkpoint: dict[str, Any], backbone: nn.Module, backbone_name: str, location: str
) -> tuple[StateDict, Normalisation]:
    """Return the weights with `backbone`'s names and no classifier, and their RGB normalisation."""
    state = extract_state_dict(checkpoint)
    if backbone_name == "i3d":
        return _remove_layer(state, "logits"), _INCEPTION
    if "blocks.0.conv.weight" in state:
        return _convert_pytorchvideo_state(state), _KINETICS
    if "conv1.weight" not in state or state["conv1.weight"].shape[2:] != (7, 7, 7):
        return inflate_weights(_remove_layer(state, "fc"), backbone.state_dict()), _IMAGENET
    if backbone_name not in HARA_FILES:
        raise EpicError(
            f"{location} has the 7×7×7 stem of Hara's 3D ResNets, but "
            f"backbone = {backbone_name!r}. Set backbone to {' or '.join(map(repr, HARA_FILES))}."
        )
    # The two releases have the same layers. Only the second saves its scheduler, and none of its
    # published files has the 400 classes of the first.
    class_count = len(state.get("fc.bias", ()))
    is_2020_release = "scheduler" in checkpoint or class_count in _HARA_2020_CLASS_COUNTS
    return _remove_layer(state, "fc"), _HARA_2020 if is_2020_release else _HARA_2018


def _remove_layer(state: StateDict, layer_name: str) -> StateDict:
    return {key: value for key, value in state.items() if not key.startswith(f"{layer_name}.")}


def _convert_pytorchvideo_state(state: StateDict) -> StateDict:
    """Return pytorchvideo's `state` with torchvision's layer names, and without the classifier."""
    # pytorchvideo's block numbers also count the pooling layers and the classifier.
    stages = sorted({int(key.split(".")[1]) for key in state if ".res_blocks." in key})
    renamed_state = {}
    for key, value in state.items():
        if match := re.fullmatch(r"blocks\.(\d+)\.res_blocks\.(\d+)\.(.+)\.(\w+)", key):
            stage = stages.index(int(match[1])) + 1
            layer = _PYTORCHVIDEO_LAYERS.get(match[3])
            renamed_state[f"layer{stage}.{match[2]}.{layer or match[3]}.{match[4]}"] = value
        elif ".proj." not in key:
            renamed_state[key.replace("blocks.0.conv", "conv1").replace("blocks.0.norm", "bn1")] = (
                value
            )
    return renamed_state
