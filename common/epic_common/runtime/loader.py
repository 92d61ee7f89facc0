"""A data loader that terminates its workers, and re-raises their errors as `EpicError`."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader

from epic_common.errors import EpicError
from epic_common.runtime.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1
_OUT_OF_MEMORY_MESSAGES = (
    "shared memory",
    "unable to resize file",
    "is killed by signal",
    "exited unexpectedly",
)


class Loader(DataLoader[Any]):
    def __init__(
        self, dataset: Any, multiprocessing_context: str | None = None, **options: Any
    ) -> None:
        if options.get("num_workers"):
            options["multiprocessing_context"] = _select_start_method(multiprocessing_context)
        # A separate generator keeps loading from advancing the global random state.
        super().__init__(
            dataset, worker_init_fn=_init_worker, generator=torch.Generator(), **options
        )

    def __iter__(self) -> Generator[Any]:  # type: ignore[override]
        with _block_stop_signals(self.multiprocessing_context):
            batches: Any = super().__iter__()
        try:
            yield from batches
        except (EpicError, OSError) as error:
            if not self.num_workers:
                raise
            raise EpicError(_strip_traceback(error)) from error
        finally:
            if self.num_workers:
                batches._shutdown_workers()
                # A worker blocked in a read would hang the exit.
                for worker in batches._workers:
                    worker.kill()


@contextmanager
def handle_worker_failures() -> Iterator[None]:
    """Convert a loader worker's crash into an `EpicError`.

    Wrap the entire loop: torch raises the error asynchronously, anywhere in the main thread.
    """
    try:
        yield
    except RuntimeError as error:
        error_message = _strip_traceback(error)
        if not any(message in error_message for message in _OUT_OF_MEMORY_MESSAGES):
            raise
        raise EpicError(
            f"A loader process failed ({error_message}). Unless it printed an error above, it "
            "may be out of memory or of /dev/shm (Docker's --shm-size). Reduce --workers; "
            "0 disables workers."
        ) from error


def _strip_traceback(error: Exception) -> str:
    """Return the message of `error` without the worker traceback that torch prepends."""
    return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()


def _select_start_method(requested_method: str | None) -> str:
    """Return `requested_method`, or else the default start method, but never "forkserver".

    A scheduler's SIGTERM would terminate the fork server before the checkpoint is saved, and the
    server's workers would keep running if the main process were killed.
    """
    method = requested_method or multiprocessing.get_start_method()
    if method != "forkserver":
        return method
    # If "forkserver" is only Python's default, use "fork": workers start immediately, and a script
    # needs no main guard.
    return "fork" if method == multiprocessing.get_all_start_methods()[0] else "spawn"


@contextmanager
def _block_stop_signals(context: Any) -> Iterator[None]:
    """Block SIGINT and SIGTERM. Workers inherit the mask, which applies until `_init_worker`."""
    if context is None or sys.platform == "win32":
        yield
        return
    if context.get_start_method() == "spawn":
        resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _init_worker(_worker_id: int) -> None:
    """Ignore SIGINT and SIGTERM in a worker and, on Linux, exit when the parent process dies.

    These signals reach the whole process group. The parent saves, then terminates the workers.
    """
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        parent = multiprocessing.parent_process()
        if parent and parent.pid != os.getppid():  # The parent exited during startup.
            os._exit(1)
