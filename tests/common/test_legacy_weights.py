"""Reading of checkpoints that PyTorch saved in its format from before version 1.6."""

import os
from collections import OrderedDict

import pytest
import torch

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.weights import read_checkpoint
from epic_train.models.backbones import build_backbone
from epic_train.models.backbones.pretrained import load_pretrained
from helpers.legacy_checkpoints import save_as_pytorch_0_3


def save_legacy_checkpoint(contents, path):
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    base_tensor = torch.randn(4, 6)
    dtypes = torch.float64, torch.half, torch.bfloat16, torch.long, torch.uint8, torch.bool
    return {
        **torch.nn.BatchNorm2d(3).state_dict(),
        **{str(dtype): (9 * torch.rand(2, 3)).to(dtype) for dtype in dtypes},
        "base": base_tensor,
        "view": base_tensor[1:, ::2].T,
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "empty": torch.zeros(0, 3),
    }


def test_read_checkpoint_supports_all_dtypes_and_views(tmp_path, tensors):
    checkpoint = read_checkpoint(
        save_legacy_checkpoint({"state_dict": tensors, "meta": {"é": (1,)}}, tmp_path / "a.pth")
    )
    torch.testing.assert_close(checkpoint["state_dict"], tensors, rtol=0, atol=0)
    assert checkpoint["meta"] == {"é": (1,)}


def test_read_checkpoint_rejects_truncation_at_any_offset(tmp_path, tensors):
    content = (path := save_legacy_checkpoint(tensors, tmp_path / "a.pth")).read_bytes()
    for byte_count in range(len(content) - 1, 0, -23):
        path.write_bytes(content[:byte_count])
        with pytest.raises(EpicError, match="is damaged"):
            read_checkpoint(path)


def test_read_checkpoint_rejects_code_and_out_of_bounds_tensor(tmp_path):
    class PickledCall:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    storage = torch.zeros(2)._typed_storage()
    for call in (
        PickledCall(os.mkdir, (str(tmp_path / "ran"),)),
        PickledCall(torch._utils._rebuild_tensor_v2, (storage, 0, (9,), (1,), False, {})),
    ):
        with pytest.raises(EpicError, match="was not loaded"):
            read_checkpoint(save_legacy_checkpoint({"weight": call}, tmp_path / "a.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("modality", ["rgb", "flow"])
def test_i3d_loads_pytorch_0_3_checkpoint(tmp_path, modality):
    config = NetworkConfig(
        task="verb", backbone="i3d", modality=modality, weights=str(tmp_path / "imagenet.pt")
    )
    state = build_backbone(config).state_dict()
    float_state = OrderedDict(
        (key, value) for key, value in state.items() if value.is_floating_point()
    )
    published_state = float_state | {"logits.conv3d.weight": torch.ones(400, 1024, 1, 1, 1)}
    path = save_as_pytorch_0_3(published_state, tmp_path / "imagenet.pt")
    assert b"torch._utils\n_rebuild_tensor\n" in path.read_bytes()[:1000]
    torch.testing.assert_close(
        torch.load(path, weights_only=False), published_state, rtol=0, atol=0
    )
    backbone = build_backbone(config)
    load_pretrained(backbone, config)
    torch.testing.assert_close(backbone.state_dict(), state, rtol=0, atol=0)
