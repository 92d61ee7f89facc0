"""Selection of the device and precision from the available hardware."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from epic_common.config import Precision
from epic_common.errors import EpicError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(device_setting: str) -> torch.device:
    """Return the device for `hardware.device`. Raise EpicError if PyTorch cannot compute on it."""
    device = resolve_device(device_setting)
    if device.type == "cuda":
        _check_gpu_architecture(device)
    return device


def resolve_device(device_setting: str) -> torch.device:
    """Return the device that the value of `hardware.device` selects in this process."""
    if device_setting == "cpu" or (device_setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    _, _, index = device_setting.partition(":")
    if int(index or 0) >= gpu_count:
        raise EpicError(
            f'hardware.device is "{device_setting}", but PyTorch detects {gpu_count} GPUs. '
            'Use "auto".'
        )
    # Slurm may expose one GPU or all GPUs to each task.
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return torch.device("cuda", int(index) if index else local_rank % gpu_count)


def _check_gpu_architecture(device: torch.device) -> None:
    """Raise `EpicError` if this PyTorch build has no kernels for `device`."""
    architectures = torch.cuda.get_arch_list()
    targets = [
        (match[1], (int(match[2]), int(match[3])))
        for name in architectures
        if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))
    ]
    if not targets:  # ROCm names its architectures differently.
        return
    major, minor = capability = torch.cuda.get_device_capability(device)
    # Machine code (sm) runs within its major version. PTX (compute) runs on any later GPU.
    if not any(
        version <= capability and (target_type == "compute" or version[0] == major)
        for target_type, version in targets
    ):
        raise EpicError(
            f"PyTorch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
            f"({device}, sm_{major}{minor}), only for {', '.join(architectures)}. Install a build "
            "for that GPU from https://pytorch.org/get-started/locally/, or set "
            'hardware.device = "cpu".'
        )


def select_dtype(
    precision: Precision, device: torch.device, is_frozen: bool = False
) -> torch.dtype:
    """Return the dtype for `precision`. "auto" selects the fastest native dtype of `device`."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        # Only gradients need bf16's range. fp16 is as fast, and has three more bits.
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bf16 and not is_frozen else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def get_precision_name(dtype: torch.dtype) -> str:
    """Return the `hardware.precision` value that selects `dtype`."""
    return next(name for name, candidate_dtype in _DTYPES.items() if candidate_dtype == dtype)


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for `dtype` on `device`, which is disabled for float32."""
    is_reduced_precision = dtype != torch.float32
    return torch.autocast(
        device.type, dtype if is_reduced_precision else None, enabled=is_reduced_precision
    )


@contextmanager
def use_device(
    device: torch.device, dtype: torch.dtype | None, autotune: bool = True
) -> Iterator[None]:
    """Set the current CUDA device and cuDNN's flags, and restore the previous values on exit.

    With `autotune`, cuDNN benchmarks its kernels for each new shape. TF32 is disabled if `dtype` is
    float32.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _configure_cudnn(autotune, allow_tf32=dtype != torch.float32):
        yield


@contextmanager
def _configure_cudnn(benchmark: bool, allow_tf32: bool) -> Iterator[None]:
    """Set cuDNN's `benchmark` and `allow_tf32` flags for the duration of the block.

    `cudnn.flags` raises if the host program has set any `fp32_precision`: PyTorch has two TF32
    interfaces, and reading the older one fails unless both agree.
    """
    cudnn: Any = torch.backends.cudnn
    previous_allow_tf32 = True  # PyTorch's default.
    with suppress(RuntimeError):
        previous_allow_tf32 = cudnn.allow_tf32
    previous_precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    previous_benchmark = cudnn.benchmark
    cudnn.benchmark = benchmark
    cudnn.allow_tf32 = allow_tf32
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allow_tf32 else "ieee"
    try:
        yield
    finally:
        cudnn.benchmark = previous_benchmark
        cudnn.allow_tf32 = previous_allow_tf32
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = previous_precisions
