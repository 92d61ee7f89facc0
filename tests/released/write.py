"""Write the archives of the current format version, with the current code.

    PYTHONPATH=tests python -m released.write

Run this script after incrementing `RunRecord.VERSION`, and add the version to
test_released_projects.py. Each earlier archive was written by this script as of the archive's
commit: see `git log -- tests/released`.

An archive represents files that users have stored, so a failing test is never a reason to
regenerate it. Archives that exist are skipped.
"""

import contextlib
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch

from epic_common.config import TASKS
from epic_common.stores.runs import RunRecord, read_metadata
from epic_train.engine.checkpoints import read_tensors, write_tensors
from helpers.projects import HEADER, TINY_DETECTOR, invoke
from helpers.released import (
    ARCHIVES,
    build_predict_arguments,
    fill_kernels,
    is_seeded,
    strip_kernels,
)
from helpers.seeded import generate_kernel
from helpers.untrimmed import make_untrimmed_project
from helpers.videos import steady, texture, write_video

# The backbone has a quarter of the channels, so that the bundle's detector weights are small.
DETECTOR = TINY_DETECTOR.replace("_channels=8", "_channels=2").replace(
    "[8, 16, 32, 64]", "[2, 4, 8, 16]"
)

NETWORK_CONFIG = """
[data]
splits = { train = "train.csv", val = "val.csv" }

[detections]
detector = "tiny.py"
weights = "random"
size = 64
window = 1.0
top_k = 4
precision = "fp32"

[train]
backbone = "resnet18"
weights = "random"
fusion = "gfa-a"
frames = 4
clip_seconds = 0.4
crop = 32
epochs = 1
batch_size = 4
views = 2
precision = "fp32"

[hardware]
device = "cpu"

[runs.verb-noun]
task = ["verb", "noun"]
"""

FROZEN_ENCODER_RUNS = """
[runs.action]
task = "action"

[runs.network]
task = ["verb", "noun"]
fusion = "none"
timeline = false
backbone = "video"
frames = 2
crop = 32
epochs = 3
batch_size = 4

[ensemble]
verb = ["action"]
noun = ["action"]

[hardware]
device = "cpu"
"""

# Every pair occurs, with unequal counts, so the prior changes the scores but excludes no action.
LABELS = ["open,door", "cut,onion", "take,door", "take,onion", "cut,door", "open,onion"]
LABELS += ["open,door", "open,door", "cut,onion"]

EXCLUDED_DIRECTORIES = {"tensorboard", "__pycache__", ".locks", "ensemble"}


def run_command(directory, *arguments, output_name=None):
    """Run a command in `directory`, and write its standard output to `output_name`, if given."""
    with contextlib.chdir(directory):
        result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    if output_name:
        (directory / output_name).write_text(result.stdout)


def write_scene(path, seed, height, width):
    """Write a 3 s video of a moving texture, whose frames all differ."""
    scene = texture(height, width, seed, grain=height // 5)

    def render_frame(time):
        offsets = (np.sin(2 * time + seed), np.cos(3 * time - seed))
        return np.roll(scene, [round(height / 4 * offset) for offset in offsets], axis=(0, 1))

    write_video(path, steady(25, 3), render_frame, options={"crf": "24"})


def write_network_inputs(directory):
    """Write the videos, annotations, detector config and `epic.toml` of the network's project."""
    sizes = {"A": (64, 96), "B": (96, 64), "C": (64, 80)}
    for seed, (video_id, size) in enumerate(sizes.items()):
        write_scene(directory / f"videos/{video_id}.mp4", seed, *size)
    splits = {"train": ["0,0.3", "0.3,0.9", "0.9,1.4"], "val": ["1.5,1.8", "1.83,2.6", "2.6,3"]}
    for split, spans in splits.items():
        segments = [f"{video_id},{span}" for video_id in sizes for span in spans]
        rows = [f"{split}{index},{row},{LABELS[index]}" for index, row in enumerate(segments)]
        (directory / f"{split}.csv").write_text("\n".join([f"{HEADER},verb,noun", *rows, ""]))
    (directory / "tiny.py").write_text(DETECTOR)
    (directory / "epic.toml").write_text(NETWORK_CONFIG)


def set_seeded_weights(run_directory, head_parameters):
    """Replace a run's large kernels and heads by seeded ones, and delete its scores.

    An archive can omit seeded kernels. `head_parameters` maps each head to (weight gain, bias).
    """
    path = run_directory / "model.safetensors"
    record, tensors = read_tensors(path)
    for name, tensor in tensors.items():
        if is_seeded(tensor.shape):
            tensors[name] = torch.from_numpy(generate_kernel(name, tuple(tensor.shape)))
    for head, (gain, bias) in head_parameters.items():
        shape = tuple(tensors[f"heads.{head}.weight"].shape)
        tensors[f"heads.{head}.weight"] = gain * torch.from_numpy(generate_kernel(head, shape))
        tensors[f"heads.{head}.bias"] = torch.zeros(shape[0]) + torch.tensor(bias)
    write_tensors(path, record, tensors, read_metadata(path)["progress"])
    shutil.rmtree(run_directory / "scores")


def write_archive(directory, archive_path, strips_kernels):
    """Archive the project in `directory`. With `strips_kernels`, models omit seeded kernels."""
    with zipfile.ZipFile(archive_path, "x", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(path for path in directory.rglob("*") if path.is_file()):
            relative_path = path.relative_to(directory)
            if EXCLUDED_DIRECTORIES & set(relative_path.parts):
                continue
            content = path.read_bytes()
            if relative_path.name == "ensemble.json":
                content = content.replace(f"{directory}/".encode(), b"")
            is_model = relative_path.suffix == ".safetensors" and relative_path.parts[1] in (
                "runs",
                "models",
            )
            if is_model and strips_kernels:
                stripped_bytes = strip_kernels(content)
                assert fill_kernels(stripped_bytes) == content
                relative_path = f"{relative_path}.stripped"
                content = stripped_bytes
            archive.writestr(str(relative_path), content)


def write_network_archive(directory, archive_path):
    """Archive a 3D ResNet with GFA-A and two heads, its predictions and its bundle."""
    write_network_inputs(directory)
    run_directory = directory / "work/runs/verb-noun"
    run_command(directory, "epic", "run")
    initial_gain = 0.01
    set_seeded_weights(run_directory, dict.fromkeys(TASKS, (initial_gain, 0.0)))
    run_command(directory, "epic", "run")
    head_parameters = {}
    with np.load(run_directory / "scores/val.npz") as scores:
        for head in TASKS:  # Centre the logits, and give them a standard deviation of 0.8.
            logits = scores[f"{head}_output"].astype(float)
            logits -= logits.mean(axis=1, keepdims=True)
            gain = 0.8 / logits.std(axis=0).mean()
            head_parameters[head] = initial_gain * gain, (-gain * logits.mean(axis=0)).tolist()
    set_seeded_weights(run_directory, head_parameters)
    run_command(directory, "epic", "run")
    run_command(directory, "epic-ensemble", "--reweight", "--json", output_name="ensemble.json")
    predict_arguments = build_predict_arguments(Path(), "segments")
    run_command(directory, "epic", *predict_arguments, output_name="segments.json")
    run_command(directory, "epic", "export", "bundle")
    write_archive(directory, archive_path, strips_kernels=True)


def write_stack_archive(directory, archive_path):
    """Archive a stack with a timeline model, its bundle and `--out` directory, and two folds."""
    project = make_untrimmed_project(directory)
    project.edit("epic.toml", "quantize = true", 'precision = "fp32"')  # The same on every CPU.
    project.append("epic.toml", FROZEN_ENCODER_RUNS)
    run_command(directory, "epic", "run")
    run_command(directory, "epic-ensemble", "--json", output_name="ensemble.json")
    run_command(directory, "epic", "crossval", "--folds", 2, "--json", output_name="crossval.json")
    predict_arguments = ["predict", "videos/V4.mp4", "--json", "--out", "seen"]
    run_command(directory, "epic", *predict_arguments, output_name="timeline.json")
    run_command(directory, "epic", "export", "bundle")
    write_archive(directory, archive_path, strips_kernels=False)


def main():
    for name, write_project in {
        "network": write_network_archive,
        "stack": write_stack_archive,
    }.items():
        archive_path = ARCHIVES / f"{name}-format-{RunRecord.VERSION}.zip"
        if archive_path.exists():
            print(f"Skipped {archive_path}, which exists.")
            continue
        with tempfile.TemporaryDirectory() as directory:
            write_project(Path(directory), archive_path)
        print(f"Wrote {archive_path}.")


if __name__ == "__main__":
    main()
