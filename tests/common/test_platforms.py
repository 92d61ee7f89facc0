"""Compatibility with other builds of PyTorch and Python than the installed ones."""

import copy
import subprocess
import sys

import pytest
import torch

from epic_extract.detectors.inference_optimization import use_onednn
from epic_train.models.backbones.cpu_layers import use_cpu_layers


def test_cpu_layers_match_reference_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.delattr(torch, "mkldnn_convolution")
    torch.manual_seed(0)
    optimized_layer = torch.nn.Conv3d(8, 6, 3, (1, 2, 2), padding=1)
    reference_layer = copy.deepcopy(optimized_layer)
    inputs = torch.randn(2, 8, 4, 9, 10, requires_grad=True)
    use_cpu_layers(optimized_layer)

    def compute_output_and_gradients(layer):
        output = layer(inputs)
        return output, *torch.autograd.grad(output.square().mean(), [inputs, *layer.parameters()])

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(
            compute_output_and_gradients(optimized_layer),
            compute_output_and_gradients(reference_layer),
        )


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_frozen_linear_output_is_independent_of_onednn(monkeypatch, has_onednn, bias):
    if not has_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 6, bias).requires_grad_(False)
    tokens = torch.randn(5, 3, 8)
    expected = layer(tokens.transpose(0, 1))
    use_onednn(layer)
    torch.testing.assert_close(layer(tokens.transpose(0, 1)), expected)


@pytest.mark.slow
def test_mmdetection_imports_without_pkgutil_find_loader():
    script = (
        "import pkgutil; vars(pkgutil).pop('find_loader', None)\n"
        "from epic_extract.detectors.mmdet_setup import import_mmdet; import_mmdet()\n"
        "from mmengine.utils.dl_utils import mmcv_full_available\n"
        "print(mmcv_full_available(), hasattr(pkgutil, 'find_loader'))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "False"], result.stderr
