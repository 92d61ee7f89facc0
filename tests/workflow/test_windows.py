"""Tests with Windows' rules for files, drives, encodings and signals, simulated on Linux."""

import os
import signal
import sys
import time
import weakref
from importlib.metadata import entry_points
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from epic_common.runtime.cli import handle_user_errors
from epic_extract.finetune.job import finetune_detector
from epic_train.engine import loop
from helpers.epic_tree import make_ek55

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training"),
]


def list_files_in_use():
    paths = {
        os.path.realpath(descriptor_path) for descriptor_path in Path("/proc/self/fd").iterdir()
    }
    return paths | {
        line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    }


@pytest.fixture
def windows_file_rules(monkeypatch):
    """Raise `PermissionError` on renaming, replacing or deleting an open or memory-mapped file."""

    def wrap_file_operation(function):
        def call_if_unused(*paths, **options):
            descriptor = options.get("dir_fd")  # `shutil.rmtree` passes names relative to it.
            directory = Path() if descriptor is None else Path(f"/proc/self/fd/{descriptor}")
            if open_paths := list_files_in_use() & {
                os.path.realpath(directory / path) for path in paths
            }:
                raise PermissionError(13, "The file is in use", open_paths.pop())
            return function(*paths, **options)

        return call_if_unused

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, wrap_file_operation(getattr(os, name)))


@pytest.mark.usefixtures("windows_file_rules")
def test_resumed_run_replaces_checkpoint(extracted, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_validate", raise_interrupt)
        assert extracted.invoke("epic-train", "--task", "verb").exit_code == 130
    result = extracted.invoke("epic-train", "--task", "verb")
    assert result.exit_code == 0, result.output
    assert "resuming from step 2" in result.stderr


@pytest.mark.usefixtures("windows_file_rules")
def test_dense_export_closes_files_before_renaming(stacked):
    result = stacked.invoke("epic-extract", "export", stacked.folder / "dense")
    assert result.exit_code == 0, result.output
    assert np.load(stacked.folder / "dense/features/P0_0.npy").shape == (12, 2 * 48 + 16)


@pytest.mark.usefixtures("windows_file_rules")
def test_finetuning_closes_log_before_deleting_it(tmp_path):
    project = make_ek55(tmp_path, "mp4")
    boxes = "annotations/EPIC_train_object_labels.csv"
    settings = {"detector": "tiny.py", "weights": "random", "boxes": boxes, "epochs": 1}
    assert finetune_detector(project.config(finetune=settings, detections={"size": 64})).trained


def test_predict_supports_other_drive_and_redirected_output(stacked, monkeypatch):
    def raise_different_drives(*_):
        raise ValueError("path is on mount 'E:', start on mount 'C:'")

    for split in ("train.csv", "val.csv"):
        path = stacked.folder / split
        path.write_text(path.read_text().replace("tomato", "łyżka"), encoding="utf-8")
    assert stacked.invoke("epic", "run").exit_code == 0
    video = stacked.folder / "videos/P0_0.mp4"
    config = stacked.folder / "epic.toml"
    (command,) = entry_points(group="console_scripts", name="epic")
    arguments = ["predict", str(video), "--at", "0.2-1.2", "--csv", "--config", str(config)]
    result = CliRunner(charset="cp1252").invoke(command.load(), arguments, catch_exceptions=False)
    assert "łyżka".encode() in result.stdout_bytes

    monkeypatch.setattr(os.path, "relpath", raise_different_drives)
    assert stacked.invoke("epic", "predict", video, "--out", stacked.folder / "seen").exit_code == 0
    media = ElementTree.parse(stacked.folder / "seen/eaf/P0_0.eaf").find("HEADER/MEDIA_DESCRIPTOR")
    assert media.attrib == {"MEDIA_URL": video.as_uri(), "MIME_TYPE": "video/mp4"}


def test_signal_in_finalizer_stops_command_without_pthread_kill(monkeypatch):
    def raise_sigterm_in_finalizer():
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.delattr(signal, "pthread_kill")
    with pytest.raises(SystemExit, match="130"), handle_user_errors():
        raise_sigterm_in_finalizer()
