"""Tests of command startup, common options, the wheel and the demo's data."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from epic_common.config_file import load_config
from epic_common.video import read_frames
from epic_manifests.dataset import load_dataset
from epic_workflow.demo import videos
from epic_workflow.demo.job import prepare_demo
from helpers.projects import command_line, invoke

COMMANDS = ["epic", "epic-extract", "epic-train", "epic-ensemble"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_slow_libraries(command):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *command_line(command, "--help")],
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"torch", "numpy", "pydantic", "av"}


def test_user_error_is_printed_to_stderr_without_traceback(project):
    project.edit("train.csv", "0.4,1.6", "0.4,later")
    process = project.start("epic-train", "--task", "verb")
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (1, "")
    assert "train.csv has invalid rows:\n  line 3: 'later' is not a time" in stderr
    assert "Traceback" not in stderr


def test_command_line_options_override_config_file(project, tmp_path):
    result = project.invoke(
        "epic-extract",
        "clips",
        "--work",
        tmp_path / "elsewhere",
        "--set",
        'data.splits={val="test.csv"}',
    )
    assert result.exit_code == 0
    assert [path.name for path in tmp_path.glob("**/clips/*.mp4")] == ["A.mp4"]
    assert not project.work.exists()


def test_wheel_contains_all_packages_and_data_files(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=root,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info" not in name}
    sources = [path for path in root.glob("[!.]*/epic_*/**/*.*") if "__pycache__" not in path.parts]
    assert wheel_files == {"/".join(path.relative_to(root).parts[1:]) for path in sources}


@pytest.mark.slow
def test_demo_verb_labels_match_hand_motion(tmp_path, monkeypatch):
    monkeypatch.setattr("epic_workflow.demo.job._VIDEO_COUNTS", {"train": 2, "val": 1})
    config = load_config(prepare_demo(tmp_path / "demo"))
    dataset = load_dataset(config.data)
    assert not set(dataset.group_by_video(["train"])) & set(dataset.group_by_video(["val"]))
    for segment in dataset.get_split("val"):
        path = config.data.videos / f"{segment.video_id}.mp4"
        frames = read_frames(path, [segment.start, segment.stop]).astype(int)
        hand_positions = [
            np.argwhere(np.abs(frame - (240, 205, 170)).max(axis=2) < 25).mean(axis=0)
            for frame in frames
        ]
        delta_y, delta_x = np.round((hand_positions[1] - hand_positions[0]) / 50)
        assert (delta_x, delta_y) == videos.VERBS[dataset.classes["verb"][segment.verb]]


def test_demo_rejects_non_empty_directory(project):
    original_text = (project.folder / "train.csv").read_text()
    assert "contains other files" in invoke("epic", "demo", "--dir", project.folder).stderr
    assert (project.folder / "train.csv").read_text() == original_text
