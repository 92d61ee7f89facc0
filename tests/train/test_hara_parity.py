"""Parity of `resnet50-hara` and `resnext101` with Hara's classes, loaded from his file formats.

`hara_features.npz` came from `resnet50` and `resnet101` in `models/resnet.py` and
`models/resnext.py` of github.com/kenshohara/3D-ResNets-PyTorch, branch CVPR2018, on a CPU in
float32 and in eval mode. It has the names and shapes of their float tensors, each of which was
`generate_layer_weights(name, shape)`, and the mean of `layer4`'s output for `create_clip(case)`.
"""

import json
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_train.models.backbones import build_backbone
from epic_train.models.backbones.pretrained import load_pretrained
from helpers.legacy_checkpoints import save_as_pytorch_0_3
from helpers.seeded import generate_layer_weights, generate_noise

REFERENCE_PATH = Path(__file__).parent / "hara_features.npz"
CLIP_SHAPES = {"even": (3, 16, 32, 32), "odd": (3, 19, 33, 37)}


def create_clip(case):
    return torch.from_numpy(generate_noise(case, (1, *CLIP_SHAPES[case])))


def create_state_dict(backbone_name):
    with np.load(REFERENCE_PATH) as reference:
        shapes = json.loads(str(reference[f"{backbone_name}-shapes"]))
    return {
        name: torch.from_numpy(generate_layer_weights(name, shape))
        for name, shape in shapes.items()
    }


def load_backbone(backbone_name, path, **settings):
    config = NetworkConfig(task="verb", backbone=backbone_name, weights=str(path), **settings)
    backbone = build_backbone(config).eval()
    return backbone, load_pretrained(backbone, config)


def assert_matches_reference(backbone, backbone_name):
    for case in CLIP_SHAPES:
        with np.load(REFERENCE_PATH) as reference, torch.no_grad():
            expected = reference[f"{backbone_name}-{case}"]
            features = backbone(create_clip(case))[0].mean(dim=(1, 2, 3))
        np.testing.assert_allclose(features, expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize(
    "backbone_name", ["resnet50-hara", pytest.param("resnext101", marks=pytest.mark.slow)]
)
def test_2018_checkpoint_matches_reference_and_expects_0_to_255(tmp_path, backbone_name):
    state = OrderedDict(
        (f"module.{name}", tensor) for name, tensor in create_state_dict(backbone_name).items()
    )
    optimizer = {"state": {1404: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
    checkpoint = {"epoch": 131, "arch": "resnet-50", "state_dict": state, "optimizer": optimizer}
    path = save_as_pytorch_0_3(checkpoint, tmp_path / "kinetics.pth", device="cuda:0")
    backbone, (mean, std, _) = load_backbone(backbone_name, path)
    assert_matches_reference(backbone, backbone_name)
    normalised_white = (1 - np.array(mean)) / std
    assert normalised_white == pytest.approx([255 - 114.7748, 255 - 107.7354, 255 - 99.475])
    path.unlink()


@pytest.mark.slow
def test_2020_checkpoint_expects_standardised_input(tmp_path):
    scheduler = {"milestones": Counter([50, 100, 150]), "gamma": 0.1}
    checkpoint = {"state_dict": create_state_dict("resnet50-hara"), "scheduler": scheduler}
    torch.save(checkpoint, path := tmp_path / "r3d50.pth", _use_new_zipfile_serialization=False)
    backbone, metadata = load_backbone("resnet50-hara", path)
    assert_matches_reference(backbone, "resnet50-hara")
    assert (metadata.mean, metadata.std) == ((0.4345, 0.4051, 0.3775), (0.2768, 0.2713, 0.2737))
    path.unlink()


def test_hara_weights_in_other_layout_raise_with_valid_backbones(tmp_path):
    torch.save({"conv1.weight": torch.zeros(64, 3, 7, 7, 7)}, tmp_path / "w.pth")
    with pytest.raises(EpicError, match="Set backbone to 'resnet50-hara' or 'resnext101'"):
        load_backbone("resnet18", tmp_path / "w.pth")


def test_default_weights_error_names_file_to_download():
    with pytest.raises(EpicError, match=r"resnext-101-kinetics\.pth .*kenshohara.*timm/resnext101"):
        load_pretrained(torch.nn.Identity(), NetworkConfig(task="verb", backbone="resnext101"))
