"""A complete project that is small enough to run in seconds, and helpers to run its commands."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from epic_common.config_file import load_config
from helpers.videos import steady, texture, write_video

TINY_DETECTOR = """
_base_ = "mmdet::_base_/models/faster-rcnn_r50_fpn.py"
model = dict(
    backbone=dict(depth=18, base_channels=8, stem_channels=8),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=16),
    rpn_head=dict(in_channels=16, feat_channels=16, anchor_generator=dict(scales=[3])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=16),
        bbox_head=dict(in_channels=16, fc_out_channels=24, num_classes=3),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=40, max_per_img=20), rcnn=dict(sampler=dict(num=16))),
    test_cfg=dict(rpn=dict(nms_pre=40, max_per_img=30)),
)
"""

CONFIG = """
[data]
splits = { train = "train.csv", val = "val.csv", test = "test.csv" }

[detections]
detector = "tiny.py"
weights = "random"
size = 64
window = 1.0
top_k = 4

[train]
backbone = "resnet18"
weights = "random"
frames = 2
clip_seconds = 0.4
crop = 32
epochs = 2
batch_size = 4
views = 2
"""

HEADER = "narration_id,video_id,start_timestamp,stop_timestamp"
LABELS = {"A": "open,door", "B": "cut,onion", "C": "cut,door"}


def command_line(script_name, *arguments):
    """Return the argv that runs this environment's console script `script_name`."""
    return [str(Path(sys.executable).with_name(script_name)), *map(str, arguments)]


def invoke(script_name, *arguments):
    """Run the console script `script_name` in this process. Unhandled exceptions propagate."""
    (command,) = entry_points(group="console_scripts", name=script_name)
    return CliRunner().invoke(command.load(), list(map(str, arguments)), catch_exceptions=False)


@dataclass
class Project:
    """A project directory that contains `epic.toml`."""

    folder: Path

    @property
    def work(self):
        """The work directory."""
        return self.folder / "work"

    def config(self, **sections):
        """Load the config, with overrides such as `train={"epochs": 1}`."""
        overrides = {
            f"{section}.{key}": value
            for section, table in sections.items()
            for key, value in table.items()
        }
        return load_config(self.folder / "epic.toml", overrides)

    def invoke(self, script_name, *arguments):
        """Run the console script `script_name` in this process, with this project's config."""
        return invoke(script_name, *arguments, "--config", self.folder / "epic.toml")

    def start(self, script_name, *arguments, **options):
        """Start the console script `script_name` in the project directory. Return its `Popen`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command_line(script_name, *arguments), cwd=self.folder, **pipes | options
        )

    def run_torchrun(self, script_name, *arguments):
        """Run the console script `script_name` on two ranks, and return the standard output."""
        launcher_options = (
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={find_free_port()}",
        )
        process = self.start(
            "torchrun", *launcher_options, "--no-python", *command_line(script_name, *arguments)
        )
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == 0, stderr
        return stdout

    def copy(self, directory):
        return Project(Path(shutil.copytree(self.folder, directory)))

    def append(self, file_name, text):
        """Append `text` to the project's file `file_name`."""
        with (self.folder / file_name).open("a") as file:
            file.write(text)

    def edit(self, file_name, old_text, new_text):
        """Replace `old_text`, which must occur, by `new_text` in the project's file `file_name`."""
        text = (self.folder / file_name).read_text()
        assert old_text in text
        (self.folder / file_name).write_text(text.replace(old_text, new_text))

    def find_detection_cache(self, video_id):
        (path,) = self.work.glob(f"detections/*/{video_id}.h5")
        return path

    def write_scene(self, video_id, seed, seconds=4, size=(64, 96)):
        """Write a video of a panning texture of `size` (height, width), and return its path."""
        scene = texture(*size, seed) // 2
        scene[..., seed % 3] += 120  # The tint makes the scenes distinguishable.
        path = self.folder / "videos" / f"{video_id}.mp4"
        return write_video(
            path, steady(25, seconds), lambda time: np.roll(scene, round(time * 25), axis=1)
        )


def find_free_port():
    import socket

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def make_project(directory):
    """Write videos A to C, three splits, a tiny detector and a config, and return the project."""
    project = Project(directory)
    tables = {"train": [f"{HEADER},verb,noun"], "val": [f"{HEADER},verb,noun"], "test": [HEADER]}
    for seed, (video_id, label) in enumerate(LABELS.items()):
        project.write_scene(video_id, seed, size=(96, 64) if video_id == "C" else (64, 96))
        tables["train"] += [
            f"{video_id}0,{video_id},0,0.3,{label}",
            f"{video_id}1,{video_id},0.4,1.6,{label}",
        ]
        tables["val"].append(f"{video_id}2,{video_id},1.8,2.6,{label}")
    tables["test"].append("A3,A,2.7,3")
    for split, rows in tables.items():
        (directory / f"{split}.csv").write_text("\n".join(rows) + "\n")
    (directory / "tiny.py").write_text(TINY_DETECTOR)
    (directory / "epic.toml").write_text(CONFIG)
    return project


def read_h5(path):
    """Return every dataset of the HDF5 file `path` as an array, by name."""
    import h5py

    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][:] for name in names if isinstance(file[name], h5py.Dataset)}


def read_run_scores(project, run_name, split="val"):
    """Return the probabilities of the run `run_name` on `split`, by segment id."""
    with np.load(project.work / "runs" / run_name / "scores" / f"{split}.npz") as file:
        (key,) = (key for key in file if key.endswith("_output"))
        return dict(zip(file["narration_id"].tolist(), np.exp(file[key]), strict=True))


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
