"""Data loader workers under each of Python's multiprocessing start methods."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch

from epic_extract.finetune.job import finetune_detector
from helpers.epic_tree import make_ek55

TIMEOUT_SECONDS = 120
START_METHOD_CASES = pytest.mark.parametrize(
    ("method", "phase"),
    [
        ("fork", "starting"),
        pytest.param("spawn", "starting", marks=pytest.mark.slow),
        ("forkserver", "reading"),
    ],
)

# The script continues reading after SIGTERM, like a training loop before its checkpoint. The signal
# is sent during worker startup, before the worker installs its handlers, or after the first batch.
READER_SCRIPT = """
import multiprocessing, os, signal, sys
from epic_common.runtime.loader import Loader
from epic_common.runtime.signals import defer_stop_signals

method, signal_name, phase = sys.argv[1:]

def send_signal(current_phase):
    if current_phase == phase and signal_name == "term":
        os.killpg(0, signal.SIGTERM)
    elif current_phase == phase:
        os.kill(os.getpgrp(), signal.SIGKILL)  # The parent is the process group leader.

if __name__ == "__mp_main__":
    send_signal("starting")
if __name__ == "__main__":
    multiprocessing.set_start_method(method)
    os.register_at_fork(after_in_child=lambda: send_signal("starting"))
    with defer_stop_signals():
        batches = iter(Loader(range(500), batch_size=None, num_workers=1))
        first_batch = next(batches)
        send_signal("reading")
        print(first_batch + sum(batches), flush=True)
"""


def run_reader(tmp_path, *arguments):
    """Run `READER_SCRIPT` with `arguments`, and return its stdout and exit code.

    Every worker inherits the stdout pipe, so EOF proves that all workers have exited.
    """
    (tmp_path / "reader.py").write_text(READER_SCRIPT)
    command = [sys.executable, tmp_path / "reader.py", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        return process.communicate(timeout=TIMEOUT_SECONDS)[0], process.returncode
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


@START_METHOD_CASES
def test_workers_ignore_sigterm_sent_to_process_group(tmp_path, method, phase):
    assert run_reader(tmp_path, method, "term", phase)[0] == f"{sum(range(500))}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")
@START_METHOD_CASES
def test_workers_exit_when_parent_is_killed(tmp_path, method, phase):
    assert run_reader(tmp_path, method, "kill", phase) == ("", -signal.SIGKILL)


@pytest.fixture
def start_method_setter():
    """A function that sets the start method, which is restored after the test."""
    original_method = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(original_method, force=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_finetuning_with_workers_matches_single_process(tmp_path, start_method_setter, method):
    single_process_project = make_ek55(tmp_path / "single_process", "mp4")
    single_process_project.append(
        "epic.toml",
        '[detections]\ndetector = "finetuned"\nsize = 64\n[finetune]\ndetector = "tiny.py"\n'
        'weights = "random"\nboxes = "annotations/EPIC_train_object_labels.csv"\nepochs = 1\n',
    )
    multiprocess_project = single_process_project.copy(tmp_path / "with_workers")
    start_method_setter(method)
    detectors = [
        finetune_detector(project.config(hardware={"workers": worker_count}))
        for project, worker_count in ((multiprocess_project, 1), (single_process_project, 0))
    ]
    assert multiprocessing.get_start_method() == method
    weights = [
        torch.load(detector.directory / "weights.pth")["state_dict"] for detector in detectors
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert detectors[0].record.metrics == detectors[1].record.metrics
