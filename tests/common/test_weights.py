import os
import shutil

import pytest
import torch

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.downloads import download_weights
from epic_common.models.published import KINETICS_URLS
from epic_common.models.references import ModelRef
from epic_common.models.weights import extract_state_dict, read_checkpoint
from epic_extract import zoo
from epic_extract.detectors import mmdet_setup
from epic_train.models.backbones import build_backbone, pretrained


def test_download_weights_caches_only_complete_files(server, tmp_path):
    served_path = tmp_path / "w.pth"
    torch.save({"a": torch.ones(999)}, served_path)
    content = served_path.read_bytes()
    served_path.write_bytes(content[:2000])
    with pytest.raises(EpicError, match=r"Cannot download.*Try this"):
        download_weights(f"{server}/w.pth", "Try this.")
    served_path.write_bytes(content)
    assert download_weights(f"{server}/w.pth", "").read_bytes() == content
    served_path.unlink()
    assert download_weights(f"{server}/w.pth", "").read_bytes() == content


def test_kinetics_weights_load_or_error_lists_alternatives(server, tmp_path, monkeypatch):
    monkeypatch.setitem(KINETICS_URLS, "i3d", server + "/{modality}.pt")
    config = NetworkConfig(task="verb", backbone="i3d", modality="flow")
    backbone = build_backbone(config)
    published_state = build_backbone(config).state_dict()
    with pytest.raises(EpicError, match=r"flow\.pt.*404.*timm/resnet50"):
        pretrained.load_pretrained(backbone, config)
    torch.save(published_state, tmp_path / "flow.pt")
    pretrained.load_pretrained(backbone, config)
    torch.testing.assert_close(backbone.state_dict(), published_state)
    with pytest.raises(EpicError, match=r"no Kinetics weights.*timm/resnet18"):
        pretrained.load_pretrained(backbone, NetworkConfig(task="verb", backbone="resnet18"))


def test_zoo_resolves_default_detector_weights_url():
    url = zoo.get_weights_url("faster-rcnn_x101-64x4d_fpn_ms-3x_coco")
    assert url.endswith("faster_rcnn_x101_64x4d_fpn_mstrain_3x_coco_20210524_124528-26c63de6.pth")


def test_read_checkpoint_does_not_execute_code(tmp_path):
    class PickledCall:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": PickledCall()}, tmp_path / "w.pth")
    with pytest.raises(EpicError, match="contains code"):
        read_checkpoint(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_read_checkpoint_ignores_mmengine_training_logs(tmp_path, is_zip):
    mmdet_setup.import_mmdet()
    from mmengine.logging import MessageHub

    logs = MessageHub("test")
    logs.update_scalar("loss", 0.5)
    checkpoint = {"state_dict": {"module.a": torch.ones(2)}, "message_hub": logs.state_dict()}
    torch.save(checkpoint, tmp_path / "epoch_12.pth", _use_new_zipfile_serialization=is_zip)
    assert extract_state_dict(read_checkpoint(tmp_path / "epoch_12.pth"))["a"].tolist() == [1, 1]


def test_model_ref_detects_replacement_with_same_size_and_mtime(tmp_path):
    path = tmp_path / "weights.pth"
    replacement_path = tmp_path / "other.pth"
    path.write_bytes(bytes(2**20))
    replacement_path.write_bytes(bytes(2**20 - 1) + b"1")
    shutil.copystat(path, replacement_path)
    original_ref = ModelRef.from_location(str(path))
    assert ModelRef.from_location(str(path)) == original_ref
    replacement_path.replace(path)
    assert ModelRef.from_location(str(path)) != original_ref
