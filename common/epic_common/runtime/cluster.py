"""CPU counts, ranks, shards and file locks for multi-process and multi-node jobs."""

import errno
import functools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from epic_common.errors import EpicError

log = logging.getLogger("epic.cluster")

_ENOTSUPP = 524  # A kernel-internal code that `errno` does not define. Cray's DVS returns it.
_LOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, _ENOTSUPP)


class BusyError(EpicError):
    """The error raised when another process holds the lock on the same output."""


class Shard(NamedTuple):
    """A job's shard, as its zero-based index and the total shard count."""

    shard_index: int
    shard_count: int


SINGLE_SHARD = Shard(0, 1)
SHARD_MESSAGE = "Shard %d of %d: %d of %d videos."


def get_cpu_count() -> int:
    """Return the count of cores in the CPU affinity mask, divided by torchrun's local ranks."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return max((core_count or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@contextmanager
def acquire_lock(directory: Path, lock_name: str, wait: bool = False) -> Iterator[None]:
    """Hold the lock `lock_name` in `directory`. The OS releases it if this process is killed.

    Raises:
        BusyError: Another process holds the lock, and `wait` is false.
    """
    # A soft lock's marker file would remain after a job is killed on another node.
    lock = FileLock(
        directory / ".locks" / f"{lock_name}.lock", thread_local=False, fallback_to_soft=False
    )
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout as error:
        raise BusyError(f"Another process has locked {lock_name} in {directory}.") from error
    except OSError as error:
        if error.errno not in _LOCK_UNSUPPORTED_ERRNOS:
            raise
        _warn_locks_unsupported(directory)
    try:
        yield
    finally:
        lock.release()


@functools.cache
def _warn_locks_unsupported(directory: Path) -> None:
    log.warning(
        "%s does not support file locks. Do not run the same job there concurrently.", directory
    )


def get_torchrun_rank() -> tuple[int, int]:
    """Return this process's rank and the world size."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def get_current_shard() -> Shard:
    """Return this process's shard under torchrun, in a Slurm array, or both."""
    environment = os.environ
    rank, world_size = get_torchrun_rank()
    if "SLURM_ARRAY_TASK_ID" not in environment:
        return Shard(rank, world_size)
    task_id, min_id, max_id, task_count = (
        int(environment[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
    )
    step = int(environment.get("SLURM_ARRAY_TASK_STEP", 1))
    if (max_id - min_id) // step + 1 != task_count:
        raise EpicError(
            "The Slurm array has gaps: SLURM_ARRAY_TASK_COUNT does not match its id range. "
            "Use an evenly spaced range, such as --array=0-7."
        )
    return Shard((task_id - min_id) // step * world_size + rank, task_count * world_size)


def assign_shards(sizes: Mapping[str, float], shard_count: int) -> list[list[str]]:
    """Assign the keys of `sizes` to `shard_count` shards: largest first, to the least loaded."""
    shards: list[list[str]] = [[] for _ in range(shard_count)]
    shard_sizes = [0.0] * shard_count
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        index = shard_sizes.index(min(shard_sizes))
        shards[index].append(name)
        shard_sizes[index] += sizes[name]
    return shards
