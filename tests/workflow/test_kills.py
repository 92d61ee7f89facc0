"""Tests of kills, full disks and concurrent processes. `kill_campaign.py` runs more kills."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from epic_common.runtime.cli import handle_user_errors
from epic_extract.job import extract_detections
from helpers.projects import read_h5

TIMEOUT_SECONDS = 120


def assert_same_extraction(project, reference):
    for video_id in "ABC":
        actual = read_h5(project.find_detection_cache(video_id))
        expected = read_h5(reference.find_detection_cache(video_id))
        np.testing.assert_allclose(actual["features"], expected["features"], rtol=2e-3, atol=1e-6)
        clip_path = f"clips/{video_id}.mp4"
        assert (project.work / clip_path).read_bytes() == (reference.work / clip_path).read_bytes()
    assert not list(project.work.glob("**/*.tmp"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")
def test_results_are_unchanged_by_random_kills_in_every_stage():
    script = Path(__file__).parents[1] / "kill_campaign.py"
    process = subprocess.run(
        [sys.executable, script, "--kills", "6"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "all results match the uninterrupted run" in process.stdout


def raise_sigterm_in_finalizer():
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(10)


def raise_sigterm_in_error_wrapper():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException as error:
        raise ValueError("could not serialise") from error


@pytest.mark.parametrize(
    "raise_sigterm", [raise_sigterm_in_finalizer, raise_sigterm_in_error_wrapper]
)
def test_sigterm_stops_command_even_if_exception_is_suppressed(raise_sigterm):
    with pytest.raises(SystemExit, match="130"), handle_user_errors():
        raise_sigterm()


@pytest.mark.slow
def test_concurrent_processes_extract_each_video_once_despite_kill(project, extracted_master):
    environment = os.environ | {"HDF5_USE_FILE_LOCKING": "FALSE"}
    killed_process = project.start("epic-extract", "detections", "--batch-size", 1, env=environment)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not list(project.work.glob("detections/*/.*.tmp")):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    killed_process.send_signal(signal.SIGSTOP)  # It holds a video's lock while the others start.
    finished_count = len(list(project.work.glob("detections/*/*.h5")))
    processes = [project.start("epic-extract", "detections", env=environment) for _ in range(3)]
    while "Waiting for" not in (line := processes[0].stderr.readline()):
        assert line
    killed_process.kill()
    killed_process.communicate()
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sum(int(output.split()[0]) for output in outputs) == 3 - finished_count
    assert_same_extraction(project, extracted_master)


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, 524])
def test_extraction_warns_and_continues_without_file_locks(
    project, extracted_master, monkeypatch, caplog, error_code
):
    def raise_os_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    extract_detections(project.config()).raise_if_failed()
    assert "does not support file locks" in caplog.text
    assert_same_extraction(project, extracted_master)


@pytest.mark.slow
def test_failed_write_is_reported_and_extraction_resumes(project, extracted_master):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    process = project.start("epic-extract", "detections", preexec_fn=limit_file_size)
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1
    assert "File too large" in stderr
    assert "Traceback" not in stderr
    extract_detections(project.config()).raise_if_failed()
    assert_same_extraction(project, extracted_master)
