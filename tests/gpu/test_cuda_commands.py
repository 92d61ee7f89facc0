"""End-to-end tests that compare each command's results on a GPU and on the CPU."""

import json

import numpy as np
import pytest

from epic_common.video import read_frames
from helpers.projects import read_run_scores
from helpers.untrimmed import make_untrimmed_project

pytestmark = pytest.mark.cuda
FP32_OPTIONS = ("--set", "train.precision='fp32'", "--set", "detections.precision='fp32'")


def run_command(device, project, *command):
    """Run `command` in fp32 on `device`, assert that it succeeds, and return its stdout."""
    result = project.invoke(*command, *FP32_OPTIONS, "--set", f"hardware.device='{device}'")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_stack_timeline_crossval_and_export_match_cpu(tmp_path):
    results = []
    for device in ("cuda", "cpu"):
        project = make_untrimmed_project(tmp_path / device)
        run_command(device, project, "epic", "run")
        video_path = project.folder / "videos/V4.mp4"
        timeline = json.loads(
            run_command(device, project, "epic", "predict", video_path, "--json", "--no-cache")
        )["segments"]
        metrics = json.loads(
            run_command(device, project, "epic", "crossval", "--folds", 2, "--json")
        )
        run_command(device, project, "epic-extract", "export", project.folder / "dense")
        (dense_path,) = project.folder.glob("dense/**/V4.np[yz]")
        results.append((timeline, metrics["action"]["top1"], np.load(dense_path)))
    (timeline, top1, dense_features), (expected_timeline, expected_top1, expected_features) = (
        results
    )
    assert len(timeline) == len(expected_timeline) > 0
    for segment, expected_segment in zip(timeline, expected_timeline, strict=True):
        assert segment["actions"][0] == pytest.approx(expected_segment["actions"][0], abs=0.05)
        assert (segment["start"], segment["stop"]) == pytest.approx(
            (expected_segment["start"], expected_segment["stop"]), abs=0.3
        )
    assert top1 == pytest.approx(expected_top1, abs=5.1)  # One segment of twenty.
    np.testing.assert_allclose(dense_features, expected_features, atol=0.02, rtol=0.01)


def test_check_rescoring_and_rendering_match_cpu(project, tmp_path):
    run_command("cpu", project, "epic", "run")
    expected = read_run_scores(project, "noun")
    frames = []
    (project.work / "runs/noun/scores/val.npz").unlink()
    run_command("cuda", project, "epic", "check")
    run_command("cuda", project, "epic-train", "--task", "noun", "--score-only")
    for key, scores in read_run_scores(project, "noun").items():
        np.testing.assert_allclose(scores, expected[key], atol=2e-3)
    for device in ("cuda", "cpu"):
        video_path = project.folder / "videos/A.mp4"
        output_path = tmp_path / f"{device}.mp4"
        run_command(
            device,
            project,
            "epic",
            "predict",
            "--no-cache",
            video_path,
            "--at",
            "0.5-1.5",
            "--render",
            output_path,
        )
        frames.append(read_frames(output_path, [0.5]).astype(int))
    assert np.abs(frames[0] - frames[1]).mean() < 3
