"""Tests that frames after the anticipation cutoff affect no score."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.sampling import BLANK_SPAN, ClipSampler, Cutoff, FrameSampler, sample_frame_times
from epic_common.segments import Segment
from epic_ensemble.job import evaluate
from epic_train.job import train
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from helpers.encoders import save_encoder
from helpers.projects import HEADER, read_run_scores
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training")

# This time is on no sampling grid, and is late in a frame group of the clip store.
CUTOFF = 3.13
RUNS_CONFIG = """
[runs.objects]
task = "noun"
[runs.flow]
task = "noun"
modality = "flow"
fusion = "none"
[runs.frozen]
task = "noun"
backbone = "encoder"
[runs.features]
task = "noun"
fusion = "none"
clip_features = { folder = "features", rate = 4, seconds = 1.0 }
token_grid = [8, 1, 1]
"""


def write_test_video(project, change_time):
    """Write a video and its features, which differ from the baseline from `change_time` on."""
    scenes = texture(64, 96, 7), texture(64, 96, 8, grain=2)
    write_video(
        project.folder / "videos/future.mp4",
        steady(30, 6),
        lambda time: np.roll(scenes[time >= change_time], round(time * 30), axis=1),
        options={"crf": "0"},  # Lossless, so that the earlier frames are the same.
    )
    rows = np.random.default_rng(0).normal(size=(24, 5))
    rows[(np.arange(24) + 0.5) / 4 + 0.5 > change_time] += 3
    (project.folder / "features").mkdir(exist_ok=True)
    np.save(project.folder / "features/future.npy", rows)


def configure_anticipation(project, fixture_name):
    """Enable anticipation in the fixture `fixture_name`, and return the names of its runs.

    One of the two test segments has no frames before its cutoff.
    """
    rows = [HEADER, f"late,future,{CUTOFF + 1},5", "first,future,0.6,1.5"]
    (project.folder / "test.csv").write_text("\n".join(rows))
    project.edit("epic.toml", "[train]\n", '[train]\nanticipation = 1.0\nprecision = "fp32"\n')
    write_test_video(project, 9)
    if fixture_name == "stacked":
        project.edit("epic.toml", '"val.csv"', '"val.csv", test = "test.csv"')
        return ["action"]
    save_encoder(project.folder / "encoder")
    for seed, video in enumerate("ABC"):
        rows = np.random.default_rng(seed).normal(size=(16, 5))
        np.save(project.folder / f"features/{video}.npy", rows)
    project.edit("train.csv", "0.4,1.6", "2.8,3.8")
    project.edit("epic.toml", "top_k = 4", 'top_k = 4\nscore_threshold = 0\nprecision = "fp32"')
    project.append("epic.toml", RUNS_CONFIG)
    return list(project.config().runs)


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["project", "stacked"])
def test_only_frames_before_cutoff_affect_scores(request, fixture_name):
    project = request.getfixturevalue(fixture_name)
    run_names = configure_anticipation(project, fixture_name)

    def compute_scores(change_time):
        write_test_video(project, change_time)
        run_stages(project.config())
        return {run: read_run_scores(project, run, "test") for run in run_names}

    changed_after, changed_before, all_changed, baseline = map(
        compute_scores, (CUTOFF, CUTOFF - 1.5, 0, 9)
    )
    for run in run_names:
        np.testing.assert_array_equal(
            changed_after[run]["late"], baseline[run]["late"], err_msg=run
        )
        assert not np.array_equal(changed_before[run]["late"], baseline[run]["late"]), run
        np.testing.assert_array_equal(
            all_changed[run]["first"], baseline[run]["first"], err_msg=run
        )

    video = project.folder / "videos/future.mp4"
    for run in run_names:
        predictor = Predictor(project.config(), "none", [run], cache=False)
        segments = predictor.predict(video, [CUTOFF + 1, "0.6-1.5", 7]).segments
        assert [(segment.start, segment.stop) for segment in segments] == [
            (4.13, 4.13),
            (0.6, 1.5),
            (7, 7),
        ]
        for segment, segment_id in zip(segments, ("late", "first"), strict=False):
            assert segment.actions[0].score == pytest.approx(
                baseline[run][segment_id].max(), abs=2e-3
            )
    with pytest.raises(EpicError, match=r"Pass a time of at most 7\.00"):
        predictor.predict(video, 7.1)
    with pytest.raises(EpicError, match="do not support timelines"):
        predictor.predict(video)


@given(st.floats(0, 30), st.floats(0, 3), st.floats(0.05, 8), st.floats(0.2, 30), st.floats(0, 1))
def test_sampled_views_end_before_cutoff_and_ignore_segment_length(
    start, lead_time, seconds, fps, position
):
    cutoff = Cutoff(lead_time, gop_seconds=16 / 30)
    clip_sampler = ClipSampler(seconds, 5, seconds, fps, cutoff)
    frame_sampler = FrameSampler(fps, 2, cutoff, seconds)
    short_segment, long_segment = (
        Segment("", "", "", start, start + duration, None, None) for duration in (0.1, 20)
    )
    view = clip_sampler.sample_view(short_segment, position, 60)
    assert view == clip_sampler.sample_view(long_segment, 1 - position, 60)
    assert [
        sampler.sample_spans(short_segment, 60) for sampler in (clip_sampler, frame_sampler)
    ] == [sampler.sample_spans(long_segment, 60) for sampler in (clip_sampler, frame_sampler)]
    assert all(tick / fps <= start - lead_time for tick in view.window)
    times = [
        *sample_frame_times(view.span, 8),
        *(time for time, _ in frame_sampler.sample_spans(short_segment, 60)),
    ]
    if view.span == BLANK_SPAN:
        assert start - lead_time < 16 / 30
        assert max(times) < 0
    else:
        group_end_time = (int(max(times) * 30 + 1e-3) // 16 * 16 + 15) / 30
        assert start - lead_time - 17 / 30 - 1e-6 <= group_end_time < start - lead_time


@pytest.mark.slow
def test_result_reports_anticipation_and_rejects_mismatched_members(extracted):
    original_config = extracted.config()
    extracted.edit("epic.toml", "[train]\n", "[train]\nanticipation = 1.0\n")
    assert "anticipated 1 s before it starts" in extracted.invoke("epic", "run").stdout
    metrics = json.loads(extracted.invoke("epic-ensemble", "--json").stdout)
    assert (metrics["anticipation"], metrics["action"]["mean_top5_recall"]) == (1, 100)
    crossval_metrics = json.loads(extracted.invoke("epic", "crossval", "--json").stdout)
    assert "mean_top5_recall" in crossval_metrics["verb"]
    assert extracted.invoke("epic", "report").exit_code == 0
    with pytest.raises(EpicError, match=r"anticipation was 1\.0, is None"):
        train(original_config, "noun")
    shutil.rmtree(extracted.work / "runs/noun")
    train(original_config, "noun")
    for function in (evaluate, Predictor):
        with pytest.raises(EpicError, match="differ in `anticipation`: verb has 1, noun has none"):
            function(extracted.config())


def test_anticipation_requires_clip_features_seconds(project):
    features = {"folder": "features", "rate": 2}
    with pytest.raises(EpicError, match=r"requires clip_features\.seconds"):
        project.config(train={"anticipation": 1, "clip_features": features})
