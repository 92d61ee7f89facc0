"""The device, precision and ranks that a run computes on."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
from torch import Tensor, distributed

from epic_common.config import HardwareConfig, NetworkConfig
from epic_common.errors import EpicError
from epic_common.runtime.cluster import get_cpu_count, get_torchrun_rank
from epic_common.runtime.hardware import create_autocast, select_device, select_dtype, use_device
from epic_common.runtime.loader import handle_worker_failures

# Larger micro-batches are no faster on a CPU.
_CPU_ACTIVATION_BYTES = 4 * 2**30
# The remaining memory holds weights, gradients, backward-pass temporaries and cuDNN's workspace.
_GPU_ACTIVATION_FRACTION = 0.55
_MAX_WORKERS = 12


@dataclass(frozen=True)
class DeviceContext:
    """The device, dtype, loader workers and rank of one process."""

    device: torch.device
    dtype: torch.dtype
    worker_count: int
    micro_batch: int = 1
    """Maximum number of clips per forward pass, unless the batch-norm size determines it."""
    compile: bool = False
    rank: int = 0
    rank_count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def create_autocast(self) -> torch.autocast:
        return create_autocast(self.device, self.dtype)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return them."""
        if self.rank_count > 1:
            distributed.all_reduce(values)
        return values

    def wait_for_ranks(self) -> None:
        self.sum_over_ranks(torch.zeros(1, device=self.device)).item()

    def broadcast_buffers(self, model: torch.nn.Module) -> None:
        """Copy the buffers of `model` from rank 0, whose values are saved, to all ranks."""
        for buffer in model.buffers() if self.rank_count > 1 else ():
            distributed.broadcast(buffer, 0)

    def fit_micro_batch(self, run: NetworkConfig, activation_count: int) -> "DeviceContext":
        """Return a copy with `run.micro_batch`, or else the largest size that fits in memory.

        `activation_count` is the number of values that one clip stores for the backward pass.
        """
        budget_bytes = float(_CPU_ACTIVATION_BYTES)
        if self.device.type == "cuda":
            memory_bytes = torch.cuda.get_device_properties(self.device).total_memory
            budget_bytes = memory_bytes * _GPU_ACTIVATION_FRACTION
        micro_batch_size = run.micro_batch or _compute_max_clip_count(
            budget_bytes, activation_count * self.dtype.itemsize
        )
        common_size = torch.tensor(
            min(micro_batch_size, math.ceil(run.batch_size / self.rank_count)), device=self.device
        )
        if self.rank_count > 1:
            distributed.all_reduce(common_size, distributed.ReduceOp.MIN)
        return replace(self, micro_batch=int(common_size))


def get_reference_batch_size(activation_count: int) -> int:
    """Return the number of fp32 clips per pass that any supported device has memory for."""
    return _compute_max_clip_count(_CPU_ACTIVATION_BYTES, 4 * activation_count)


def _compute_max_clip_count(budget_bytes: float, clip_bytes: int) -> int:
    """Return how many clips of `clip_bytes` fit in `budget_bytes`, and at least 1."""
    return max(int(budget_bytes / max(clip_bytes, 1)), 1)


def open_device_context(
    hardware: HardwareConfig, run: NetworkConfig, joins_ranks: bool = True
) -> DeviceContext:
    """Return this process's context. With `joins_ranks`, join torchrun's process group."""
    device = select_device(hardware.device)
    worker_count = hardware.workers
    if worker_count is None:
        # On a CPU, compute takes 100 times as long as data loading, so use few loader workers.
        worker_count = (
            min(get_cpu_count() - 1, _MAX_WORKERS)
            if device.type == "cuda"
            else get_cpu_count() // 8
        )
    rank, rank_count = get_torchrun_rank() if joins_ranks else (0, 1)
    gpu_count = 1 if ":" in hardware.device else torch.cuda.device_count()
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if joins_ranks else 1
    if device.type == "cuda" and local_rank_count > gpu_count:
        raise EpicError(
            f"Each rank requires a separate GPU, but LOCAL_WORLD_SIZE exceeds {gpu_count=}. "
            'Start fewer ranks, with device = "auto".'
        )
    if rank_count > 1 and not distributed.is_initialized():
        # The group stays open for later runs, because initialising it twice is unsafe.
        backend = "nccl" if device.type == "cuda" else "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group(backend, timeout=timedelta(hours=1))
    dtype = select_dtype(run.precision, device)
    return DeviceContext(
        device, dtype, worker_count, compile=hardware.compile, rank=rank, rank_count=rank_count
    )


@contextmanager
def use_device_context(context: DeviceContext) -> Iterator[None]:
    """Activate `context.device`, and convert errors that a setting can fix to `EpicError`."""
    try:
        with use_device(context.device, context.dtype), handle_worker_failures():
            yield
    except torch.OutOfMemoryError as error:
        hint = (
            f"Set train.micro_batch = {context.micro_batch // 2}, which is also the batch-norm size"
        )
        raise EpicError(
            f"{context.device} is out of memory with a micro-batch of {context.micro_batch}. "
            f"{hint if context.micro_batch > 1 else 'Lower train.frames or train.crop'}."
        ) from error
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise EpicError(
            "Batch norm receives only one value per channel from a single clip of this size. "
            "Increase train.batch_size, train.frames or train.crop."
        ) from error


def destroy_process_group() -> None:
    """Destroy the process group, if there is one.

    Call it only after success: a failed rank would hang here while the others are in a collective.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()
