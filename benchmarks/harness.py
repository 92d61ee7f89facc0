"""Timing of the variants of one job, each in a separate process, in round-robin order."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.baseline import BASELINE
from epic_common.models.downloads import limit_hub_timeouts
from epic_common.runtime.allocator import keep_freed_memory

PEERS_DIRECTORY = Path(".bench/peers").absolute()


@dataclass(frozen=True)
class Job:
    """A workload and the implementations of it that are compared."""

    title: str
    unit: str
    variants: dict[str, Callable]
    """Set-up function of each variant, by name.

    A set-up function returns the workload to time, which returns (unit_count, output). "ours" is
    this project with its defaults. Names that start with "tuned" or "shipped" are peers, and
    `BASELINE` is an earlier release. Any other variant is only reported.
    """
    compare_outputs: Callable
    """Function from a variant's output and the reference's to (description, is_equal)."""
    is_single_shot: bool = False
    """Whether to time one run with no warm-up, for long jobs and for cold-start latency."""
    uses_cpu_time: bool = False
    target_speedup: float | None = 2
    """Target speedup over the fastest peer."""
    target_baseline_speedup: float | None = None
    target_seconds: float | None = None
    """Target time per unit."""

    @property
    def reference(self):
        """Name of the baseline release, or else of the first peer, which is the most precise."""
        prefixes = BASELINE, "shipped", "tuned"
        return next(name for name in self.variants if name.startswith(prefixes))


@dataclass
class Timing:
    """Measurements of one variant."""

    seconds: list[float] = field(default_factory=list)
    """Time per unit, in each timed round."""
    peak_bytes: int = 0
    gpu_busy: list[int] = field(default_factory=list)
    """Samples of the first GPU's utilisation, in percent."""
    error: str = ""
    agreement: str = ""
    """Description of how the variant's output compares with the reference's."""
    is_equal: bool = False

    @property
    def median(self):
        return statistics.median(self.seconds)


def _run_worker(pipe, variant_name, set_up, uses_cpu_time):
    """Call `set_up`, then time its workload once for each True that is received from `pipe`.

    The replies are None after the set-up, (seconds per unit, peak RSS in bytes, output) after each
    run, and a string after an exception.
    """
    sys.path.append(str(PEERS_DIRECTORY))
    sys.stdout = sys.stderr
    limit_hub_timeouts()  # The peers call transformers directly.
    if not variant_name.startswith("shipped"):
        keep_freed_memory()  # The project's commands use the same allocator settings.
    get_time = time.process_time if uses_cpu_time else time.perf_counter
    try:
        run_workload = set_up()
        pipe.send(None)
        while pipe.recv():
            start_time = get_time()
            unit_count, output = run_workload()
            elapsed_seconds = get_time() - start_time
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()  # All variants' activations would not fit on one GPU.
            pipe.send((elapsed_seconds / unit_count, _get_peak_rss(), output))
    except Exception as error:
        traceback.print_exc()
        pipe.send(describe_error(error))


def describe_error(error):
    """Return the type of `error` and the first line of its message."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def _receive_reply(pipe, timing, sends_request=True):
    """Return a worker's next reply. On failure, set `timing.error` and return None."""
    try:
        if sends_request:
            pipe.send(True)
        reply = pipe.recv()
    except (EOFError, OSError):
        reply = "the worker process exited unexpectedly"
    timing.error = reply if isinstance(reply, str) else ""
    return None if timing.error else reply


def _get_peak_rss():
    """Return the peak RSS in bytes of this process, or of its largest finished subprocess."""
    # On Linux, getrusage would count the parent's memory at the time of the fork.
    status_path = Path("/proc/self/status")
    if status_path.exists():
        peak_kibibytes = int(status_path.read_text().partition("VmHWM:")[2].split()[0])
        return 1024 * max(peak_kibibytes, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def _sample_gpu_utilization(samples):
    """Append the first GPU's utilisation to `samples`, for each 100 ms that the block runs."""
    query = [
        "--id=0",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "100",
    ]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield
        finally:
            monitor.terminate()
        samples += [int(token) for token in monitor.stdout.read().split() if token.isdigit()]


def measure_job(job, repeat_count):
    """Return the `Timing` of each variant of `job` by name, with its output comparison.

    An untimed warm-up precedes the `repeat_count` timed rounds, unless `job.is_single_shot`.
    """
    context = multiprocessing.get_context("spawn")
    timings = {variant_name: Timing() for variant_name in job.variants}
    outputs = {}
    workers = {}
    for variant_name, set_up in job.variants.items():
        parent_pipe, child_pipe = context.Pipe()
        arguments = child_pipe, variant_name, set_up, job.uses_cpu_time
        workers[variant_name] = parent_pipe, context.Process(target=_run_worker, args=arguments)
        workers[variant_name][1].start()
        child_pipe.close()
    try:
        for variant_name, (pipe, _) in workers.items():  # Timing starts only after every set-up.
            _receive_reply(pipe, timings[variant_name], sends_request=False)
        for is_timed in [True] if job.is_single_shot else [False, *[True] * repeat_count]:
            for variant_name, timing in timings.items():
                with (
                    _sample_gpu_utilization(timing.gpu_busy)
                    if is_timed and has_gpu()
                    else nullcontext()
                ):
                    reply = (
                        None if timing.error else _receive_reply(workers[variant_name][0], timing)
                    )
                if reply:
                    seconds_per_unit, timing.peak_bytes, outputs[variant_name] = reply
                    timing.seconds += [seconds_per_unit] if is_timed else []
    finally:
        for pipe, process in workers.values():
            with suppress(OSError):
                pipe.send(False)
            process.join(10)
            process.kill()
            process.join()
    for variant_name, output in outputs.items() if job.reference in outputs else ():
        comparison = ("the reference", True)
        if variant_name != job.reference:
            comparison = job.compare_outputs(output, outputs[job.reference])
        timings[variant_name].agreement, timings[variant_name].is_equal = comparison
    return timings


def has_gpu():
    import torch

    return torch.cuda.is_available()


def configure_peer_device(is_tuned, choose_dtype=None):
    """Configure cuDNN for a peer, and return its device and a factory of autocast contexts.

    A tuned peer gets the mixed precision that this project uses on the device, as chosen by
    `choose_dtype` (by default `select_dtype`). An untuned peer gets fp32.
    """
    import torch

    from epic_common.runtime.hardware import create_autocast, select_device, select_dtype

    device = select_device("auto")
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = is_tuned
    dtype = (choose_dtype or select_dtype)("auto" if is_tuned else "fp32", device)
    return device, lambda: create_autocast(device, dtype)


def has_reduced_precision():
    """Return whether `precision = "auto"` selects a type other than fp32 on this hardware."""
    import torch

    from epic_common.runtime.hardware import select_device, select_dtype

    return select_dtype("auto", select_device("auto")) != torch.float32
