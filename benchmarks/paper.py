"""Benchmark of the paper's full-size pipeline, from 1080p video to re-weighted actions."""

import functools
import itertools

from benchmarks import detection
from benchmarks.harness import Job, has_gpu
from benchmarks.videos import HEADER, RECORDING_SECONDS, load_project_config, write_project

EPOCHS = 2
_SEGMENT_STRIDE = 2.5
_SEGMENT_DURATIONS = (3.4, 1.9, 2.6)
"""Durations in seconds. The segments overlap, and are slightly denser than EPIC-KITCHENS'."""


def create_job(directory, inputs):
    """Write a project with seeded weights in `directory`, and return the job that runs it."""
    import torch

    from benchmarks.scripts.networks import create_resnet50

    duration = write_project(directory, inputs.video, RECORDING_SECONDS if has_gpu() else 8)
    intervals = zip(itertools.count(0, _SEGMENT_STRIDE), itertools.cycle(_SEGMENT_DURATIONS))
    spans = itertools.takewhile(
        lambda span: span[1] <= duration,
        ((start, start + segment_duration) for start, segment_duration in intervals),
    )
    rows = [
        f"v,{start},{stop},v{index % 2},n{index % 2}" for index, (start, stop) in enumerate(spans)
    ]
    train_count = 2 * len(rows) // 3
    for split, split_rows in {"train": rows[:train_count], "val": rows[train_count:]}.items():
        (directory / f"{split}.csv").write_text("\n".join([HEADER, *split_rows]))
    torch.save(create_resnet50().state_dict(), directory / "backbone.pth")
    detector = detection.DETECTORS["x101"][1]
    config = load_project_config(
        directory,
        data__splits={"train": "train.csv", "val": "val.csv"},
        detections__weights=detection.write_seeded_weights(detector, directory / "detector.pth"),
        train={"weights": str(directory / "backbone.pth"), "epochs": EPOCHS},
    )
    variants = {
        "ours": functools.partial(_set_up_product, config),
        "tuned": functools.partial(_set_up_peer, config, duration),
    }
    return Job(
        "the paper's pipeline", "job", variants, detection.compare_detections, is_single_shot=True
    )


def _set_up_product(config):
    def run_workload():
        from epic_workflow.pipeline import run_pipeline

        run_pipeline(config)
        return 1, detection.read_cached_detections(config.data.work)

    return run_workload


def _set_up_peer(config, duration):
    def run_workload():
        from benchmarks.scripts.pipeline import run_pipeline

        return 1, run_pipeline(config, duration)

    return run_workload
