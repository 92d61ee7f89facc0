"""Interrupt every stage at random times, rerun it, and compare with an uninterrupted run.

    python tests/kill_campaign.py --kills 50

An injected failure is SIGKILL, SIGTERM, Ctrl-C or a full disk. Each command is a fork of this
process, so that failures occur during processing and not during imports. Linux is required.

A file size limit simulates the full disk, unless --disk names a small file system to fill.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import random
import resource
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from importlib.metadata import entry_points
from pathlib import Path

import click
import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from epic_common.stores.runs import read_metadata
from epic_extract.detectors.mmdet_setup import import_mmdet
from helpers.encoders import save_encoder
from helpers.projects import assert_same_arrays, make_project, read_h5
from helpers.videos import texture

STAGES = {
    "finetune": "epic-extract finetune --workers 1",
    "detections": "epic-extract detections",
    "flow": "epic-extract flow",
    "train": "epic-train --task verb --workers 1",
    "train flow": "epic-train --task noun --modality flow",
    "embeddings": "epic-extract embeddings --backbone encoder",
    "train frozen": "epic-train --task noun --name frozen --backbone encoder",
    "ensemble": "epic-ensemble --run verb --run noun --run frozen --prior fitted",
}
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}
DEFAULT_FAILURES = ["SIGKILL", "SIGKILL", "SIGTERM", "SIGKILL", "Ctrl-C", "full disk"]
EXPECTED_STATUSES = {"SIGKILL": {-9}, "SIGTERM": {130, -15}, "Ctrl-C": {130, 1}, "full disk": {1}}
PRELOADED_MODULES = [
    *(
        "epic_train.engine.estimator",
        "epic_extract.job",
        "epic_extract.encoders.embedder",
        "epic_ensemble.job",
    ),
    *("torch._dynamo", "scipy.optimize"),
]
MAX_DISK_BYTES = 2**30
TIMEOUT_SECONDS = 120


def create_project(directory):
    """Write a project in `directory` that has the inputs of every stage in `STAGES`."""
    project = make_project(directory)
    # Use a subprocess, because a fork can deadlock once torch has started its threads.
    process = multiprocessing.get_context("fork").Process(
        target=save_encoder, args=[directory / "encoder"]
    )
    process.start()
    process.join()
    for index in range(6):
        Image.fromarray(texture(64, 96, index)).save(directory / f"{index}.png")
    boxes = [
        {"image_id": index, "category_id": 1, "bbox": [5 * index, 4, 30, 40]} for index in range(6)
    ]
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(6)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "door"}]}
    (directory / "boxes.json").write_text(json.dumps(coco))
    # With batch_size = 1, as at full size on a CPU, rounding does not depend on other frames.
    detector = 'detector = "finetuned"\nscore_threshold = 0\nbatch_size = 1'
    project.edit("epic.toml", 'detector = "tiny.py"\nweights = "random"', detector)
    finetune = 'detector = "tiny.py"\nweights = "random"\nboxes = "boxes.json"\nbatch_size = 2'
    project.append("epic.toml", f"[finetune]\n{finetune}\nepochs = 3\n")
    return project


def start_stage(project, stage):
    """Fork `stage` as a process group leader, and return its pid and its stderr descriptor."""
    (stderr_fd, write_fd) = os.pipe()
    (script_name, *arguments) = STAGES[stage].split()
    (entry_point,) = entry_points(group="console_scripts", name=script_name)
    sys.stdout.flush()
    if pid := os.fork():
        os.close(write_fd)
        os.read(stderr_fd, 1)
        return pid, stderr_fd
    exit_code = 70
    try:
        os.setsid()
        os.chdir(project.folder)
        os.dup2(write_fd, 2), os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        run_command = entry_point.load()
        os.write(2, b"\n")
        run_command(arguments)
    except SystemExit as system_exit:
        exit_code = system_exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def wait_for_stage(pid, stderr_fd):
    """Wait for the process `pid` and its workers, and return its exit status and stderr.

    Every worker holds the pipe open, so EOF indicates that all have exited.
    """
    stderr = b""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while select.select([stderr_fd], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not (chunk := os.read(stderr_fd, 65536)):
            os.close(stderr_fd)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), stderr.decode()
        stderr += chunk
    os.killpg(pid, signal.SIGKILL)
    raise AssertionError(
        f"Process {pid} or one of its workers did not exit before the timeout:\n{stderr.decode()}"
    )


def fill_disk(filler_path):
    """Grow the file `filler_path` until its file system has no free block."""
    allocation_bytes = shutil.disk_usage(filler_path.parent).free
    with filler_path.open("ab", buffering=0) as file:
        while allocation_bytes >= 512:
            try:
                os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), allocation_bytes)
            except OSError:
                allocation_bytes //= 2


def inject_failure(failure, pid, filler_path):
    """Inject `failure` into the process `pid`. With no `filler_path`, a full disk is simulated."""
    with contextlib.suppress(ProcessLookupError):
        if failure == "full disk" and filler_path:
            os.killpg(pid, signal.SIGSTOP)  # Filling takes longer than some stages.
            fill_disk(filler_path)
            os.killpg(pid, signal.SIGCONT)
        elif failure == "full disk":
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (100, 100))
        else:  # A terminal and a scheduler signal the group; the OOM killer kills one process.
            (os.kill if failure == "SIGKILL" else os.killpg)(pid, SIGNALS[failure])


def list_output_files(work_directory):
    """Return the relative paths of all files except locks and TensorBoard logs."""
    files = (path for path in work_directory.rglob("*") if path.is_file())
    return {
        path.relative_to(work_directory)
        for path in files
        if path.parent.name not in (".locks", "tensorboard")
    }


def get_completed_file_times(work_directory):
    """Return the modification time of each completed file, which must never be rewritten.

    The detector's files are complete once its record exists.
    """
    patterns = [
        "clips/*.mp4",
        "flow/*/*.mp4",
        "detections/*/*.h5",
        "embeddings/*/*.h5",
        "runs/*/model.*",
        "runs/*/*/*.npz",
    ]
    patterns += ["detector/[frw]*"] if (work_directory / "detector/record.json").exists() else []
    return {
        path: path.stat().st_mtime_ns
        for pattern in patterns
        for path in work_directory.glob(pattern)
    }


def assert_same_results(work_directory, reference_directory):
    unmatched_paths = list_output_files(work_directory) ^ list_output_files(reference_directory)
    assert not unmatched_paths, unmatched_paths
    readers = {".h5": read_h5, ".npz": lambda path: dict(np.load(path)), ".safetensors": load_file}
    for relative_path in list_output_files(work_directory):
        actual_path = work_directory / relative_path
        expected_path = reference_directory / relative_path
        if read_arrays := readers.get(relative_path.suffix):
            assert_same_arrays(read_arrays(actual_path), read_arrays(expected_path))
        else:
            assert actual_path.read_bytes() == expected_path.read_bytes(), relative_path
        if relative_path.suffix == ".safetensors":
            assert read_metadata(actual_path) == read_metadata(expected_path)


def interrupt_stage(project, stage, failure, delay_seconds, filler_path):
    """Inject `failure` into `stage` after `delay_seconds`, and return whether the stage stopped."""
    modification_times = get_completed_file_times(project.work)
    process = start_stage(project, stage)
    time.sleep(delay_seconds)
    inject_failure(failure, process[0], filler_path)
    exit_code, stderr = wait_for_stage(*process)
    if filler_path:
        filler_path.unlink(missing_ok=True)
    message = f"{stage}, {failure} after {delay_seconds:.3f} s, status {exit_code}:\n{stderr}"
    assert exit_code in {0, *EXPECTED_STATUSES[failure]}, message
    assert "Traceback" not in stderr, message
    assert modification_times.items() <= get_completed_file_times(project.work).items(), message
    return exit_code != 0


def run_stage(project, stage):
    """Run `stage` to completion, and return its duration in seconds."""
    modification_times = get_completed_file_times(project.work)
    process = start_stage(project, stage)
    start_time = time.monotonic()
    exit_code, stderr = wait_for_stage(*process)
    assert exit_code == 0, stderr
    assert modification_times.items() <= get_completed_file_times(project.work).items()
    return time.monotonic() - start_time


@click.command(help=__doc__)
@click.option(
    "--kills",
    default=50,
    show_default=True,
    help="Minimum number of failures that must stop a stage.",
)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--fault",
    "failures",
    type=click.Choice(list(EXPECTED_STATUSES)),
    multiple=True,
    default=DEFAULT_FAILURES,
)
@click.option("--disk", type=click.Path(exists=True), help="A file system of up to 1 GiB.")
def main(kills, seed, failures, disk):
    if disk and shutil.disk_usage(disk).total > MAX_DISK_BYTES:
        raise click.BadParameter(
            "--disk will be filled, so it must be a dedicated file system of up to 1 GiB."
        )
    import_mmdet()
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    rng = random.Random(seed)
    failure_counts = Counter()
    with tempfile.TemporaryDirectory(dir=disk) as temporary_directory:
        filler_path = disk and Path(temporary_directory) / "filler"
        project = create_project(Path(temporary_directory) / "project")
        durations = {stage: run_stage(project, stage) for stage in STAGES}
        reference_directory = project.work.rename(Path(temporary_directory) / "reference")
        while failure_counts.total() < kills:
            for stage in STAGES:
                for _ in range(2):
                    failure = rng.choice(failures)
                    delay_seconds = rng.uniform(0, 0.9 * durations[stage])
                    if interrupt_stage(project, stage, failure, delay_seconds, filler_path):
                        failure_counts[stage, failure] += 1
                run_stage(project, stage)
            assert_same_results(project.work, reference_directory)
            shutil.rmtree(project.work)
    for stage in STAGES:
        click.echo(
            f"{stage}: "
            + ", ".join(
                f"{failure_counts[stage, failure]} {failure}" for failure in EXPECTED_STATUSES
            )
        )
    click.echo(f"{failure_counts.total()} failures; all results match the uninterrupted run.")


if __name__ == "__main__":
    main()
