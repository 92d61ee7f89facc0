"""GPU selection and cuDNN settings, with PyTorch's device queries mocked."""

import contextlib
import subprocess
import sys

import pytest
import torch

from epic_common.errors import EpicError
from epic_common.runtime.hardware import select_device


@pytest.mark.parametrize(
    ("architectures", "capability", "is_supported"),
    [
        (["sm_75", "sm_80", "sm_120"], (6, 1), False),
        (["sm_75", "sm_80", "sm_120"], (7, 0), False),
        (["sm_75", "sm_80", "sm_120"], (8, 9), True),
        (["sm_75", "sm_80", "sm_120"], (12, 1), True),
        (["sm_80", "sm_90a"], (12, 0), False),
        (["sm_80", "compute_90"], (12, 0), True),
        (["gfx90a"], (9, 0), True),
    ],
)
def test_select_device_rejects_unsupported_gpu_architecture(
    monkeypatch, architectures, capability, is_supported
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GeForce X")
    message = rf'GeForce X \(cuda:0, sm_{capability[0]}{capability[1]}\).*device = "cpu"'
    with contextlib.nullcontext() if is_supported else pytest.raises(EpicError, match=message):
        assert select_device("auto") == torch.device("cuda", 0)
    assert select_device("cpu").type == "cpu"


@pytest.mark.slow
def test_use_device_overrides_and_restores_fp32_precision():
    script = """
import contextlib, torch
from epic_common.runtime.hardware import use_device
cudnn = torch.backends.cudnn
torch.cuda.device = contextlib.nullcontext
for scope, value in ((cudnn.conv, "ieee"), (cudnn.conv, "tf32"), (torch.backends, "tf32")):
    scope.fp32_precision = value
    for dtype, expected in ((torch.float32, "ieee"), (torch.float16, "tf32")):
        with use_device(torch.device("cuda", 0), dtype):
            assert cudnn.conv.fp32_precision == expected
            assert cudnn.allow_tf32 == (expected == "tf32")
            assert cudnn.benchmark
        assert (cudnn.conv.fp32_precision, cudnn.benchmark) == (value, False)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
