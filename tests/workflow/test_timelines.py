"""Tests of training, predicting, evaluating and exporting timelines."""

import itertools
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from epic_common.errors import EpicError
from epic_common.stores.runs import read_run_record
from epic_common.stores.scores import read_scores
from epic_common.video import read_frames
from epic_ensemble import job as ensemble_job
from epic_ensemble.job import evaluate
from epic_ensemble.timelines import TimelineSource
from epic_manifests.manifest import load_manifest
from epic_train.job import train
from epic_train.timeline import model, steps
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from epic_workflow.predict.collection import VideoPredictions
from epic_workflow.predict.prediction import PredictedSegment
from epic_workflow.predict.timeline import subtract_spans
from epic_workflow.predict.timeline_evaluation import update_joint_timelines
from helpers.exports import format_boris_project
from helpers.labels import write_file
from helpers.untrimmed import NOUNS, create_renderer, make_untrimmed_project, script
from helpers.videos import steady, texture, write_video


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    project = make_untrimmed_project(tmp_path_factory.mktemp("untrimmed"))
    project.edit("epic.toml", "[train]\n", '[train]\nprecision = "fp32"\n')
    run_stages(project.config())
    return project


@pytest.fixture
def trained(master, tmp_path):
    return master.copy(tmp_path / "project")


def list_actions(prediction):
    """Return the (start, stop, verb, noun) of each segment of `prediction`."""
    return [
        (segment.start, segment.stop, segment.actions[0].verb, segment.actions[0].noun)
        for segment in prediction.segments
    ]


def assert_actions_close(actual, expected):
    """Assert that `actual` has the `expected` labels, with times within 0.3 s."""
    assert [action[2:] for action in actual] == [action[2:] for action in expected]
    np.testing.assert_allclose(
        [action[:2] for action in actual], [action[:2] for action in expected], atol=0.3
    )


def test_predicted_timeline_matches_labels_and_stored_timeline(trained, tmp_path, monkeypatch):
    assert trained.invoke("epic", "export", tmp_path / "bundle").exit_code == 0
    monkeypatch.setattr(steps, "_STEP_BATCH_SIZE", 11)  # Batch sizes must not affect the result.
    monkeypatch.setattr(model, "_RUN_BATCH_SIZE", 3)
    prediction = Predictor(tmp_path / "bundle").predict(trained.folder / "videos/V4.mp4")
    assert_actions_close(list_actions(prediction), script(4))
    stored_actions = (
        read_scores(trained.work / "runs/action/scores/val.npz")[1].timelines["V4"].actions
    )
    assert list_actions(prediction) == [action[:4] for action in stored_actions]
    scores = [segment.actions[0].score for segment in prediction.segments]
    assert scores == pytest.approx([action.score for action in stored_actions], abs=1e-3)
    metrics = json.loads(trained.invoke("epic-ensemble", "--json").stdout)["timeline"]
    assert [metrics["action"][name] for name in ("f1_50", "edit", "map")] == [100] * 3


@pytest.mark.slow
def test_static_frames_get_gap_reason_and_unfamiliar_frames_get_action(master, tmp_path):
    render_frame = create_renderer(4)
    (_, splice_time, *_) = script(4)[1]
    other_scene = texture(64, 96, 5, grain=3)
    inserted_renderers = [
        lambda _: other_scene * 0,
        lambda _: render_frame(splice_time - 1),
        lambda time: render_frame(script(4)[0][0] + time % 2) // 2 + other_scene // 4,
    ]

    def render_spliced_frame(time):
        if splice_time <= time < splice_time + 12:
            return inserted_renderers[int((time - splice_time) / 4)](time)
        return render_frame(time if time < splice_time else time - 12)

    video = write_video(tmp_path / "v.mp4", steady(20, script(4)[-1][1] + 13), render_spliced_frame)
    predictor = Predictor(master.config())
    result = predictor.predict(video, render=tmp_path / "seen.mp4")
    unfamiliar_segments = [segment for segment in result.segments if segment.unfamiliar]
    assert sum(segment.stop - segment.start for segment in unfamiliar_segments) == pytest.approx(
        4, abs=0.8
    )
    assert all(
        splice_time + 7.5 < segment.start < splice_time + 12 and segment.novelty > 1
        for segment in unfamiliar_segments
    )
    assert "(unfamiliar)" in VideoPredictions([result]).format_review_table(1)
    expected = [
        (start + 12 * (start > splice_time), stop + 12 * (start > splice_time), *label)
        for start, stop, *label in script(4)
    ]
    familiar_prediction = replace(
        result, segments=[segment for segment in result.segments if not segment.unfamiliar]
    )
    assert_actions_close(list_actions(familiar_prediction), expected)

    def get_gap_reason(prediction, time):
        return next(gap.reason for gap in prediction.gaps if gap.start <= time < gap.stop)

    assert [get_gap_reason(result, time) for time in (0.2, splice_time + 2, splice_time + 6)] == [
        "idle",
        "blank",
        "frozen",
    ]
    # The rendering includes the gaps.
    assert read_frames(tmp_path / "seen.mp4", splice_time + 2)[0, 60:300].max() < 10
    gapless_prediction = predictor.predict(video, everywhere=True)
    assert sum(
        segment.stop - segment.start for segment in gapless_prediction.segments
    ) == pytest.approx(gapless_prediction.duration)
    window_prediction = predictor.predict(video, window=2)
    assert not [
        segment
        for segment in window_prediction.segments
        if segment.start < splice_time + 7.9 and segment.stop > splice_time + 0.1
    ]
    assert [get_gap_reason(window_prediction, splice_time + offset) for offset in (2, 6)] == [
        "blank",
        "frozen",
    ]
    for prediction in (result, window_prediction):
        spans = sorted((span.start, span.stop) for span in (*prediction.segments, *prediction.gaps))
        assert all(span[1] == next_span[0] for span, next_span in itertools.pairwise(spans))
        assert (spans[0][0], spans[-1][1]) == (0, pytest.approx(prediction.duration))


def test_novel_video_far_from_all_centroids_is_unrecognized_gap(master, monkeypatch):
    monkeypatch.setattr(model, "compute_class_similarity", lambda rows, _: rows[:, 0] * 0)
    assert Predictor(master.config()).predict(master.folder / "videos/V4.mp4").segments
    monkeypatch.setattr(model, "compute_reconstruction_error", lambda rows, _: rows[:, 0] + 1e6)
    result = Predictor(master.config()).predict(master.folder / "videos/V4.mp4").as_dict()
    gap = {"start": 0, "stop": result["duration"], "reason": "unrecognized"}
    assert (result["segments"], result["gaps"]) == ([], [gap])


@pytest.mark.slow
def test_dim_and_motionless_training_actions_stay_in_timelines(trained):
    still_frame = texture(64, 96, 0, 16) // 3
    still_frame[16:48, 24:72, 0] += 150

    def render_frame(time):
        return (
            still_frame
            if 1 <= time < 4
            else create_renderer(0)(0) // 14
            + 8
            + 9 * (time * 5 % 2 > 1) * (still_frame > 150).astype(np.uint8)
        )

    video = write_video(trained.folder / "videos/still.mp4", steady(20, 8), render_frame)
    trained.append("train.csv", "s0,still,1,4,hold,tomato\ns1,still,5,8,wait,plum\n")
    run_stages(trained.config(), overwrite=True)
    predictor = Predictor(trained.config())
    for options in ({}, {"window": 2}):
        verbs = {verb for *_, verb, _ in list_actions(predictor.predict(video, **options))}
        assert verbs >= {"hold", "wait"}


@pytest.mark.usefixtures("brief_timeline_training")
def test_time_outside_observation_interval_is_not_trained_or_evaluated(trained):
    for seed in (0, 4):
        start, stop, verb, noun = script(seed)[0]
        events = [(time, "", f"{verb} {noun}", "") for time in (start, stop)]
        limits = {"observation time interval": [start, stop]}
        write_file(
            trained.folder,
            f"{seed}.boris",
            format_boris_project(events, [f"V{seed}.mp4"], **limits),
        )
    config = trained.config(data={"splits": {"train": "0.boris", "val": "4.boris"}})
    assert not run_stages(config, overwrite=True).runs["action"].notes  # There is no gap.
    evaluated_timeline = evaluate(config).timeline.videos["verb"]["V4"]
    assert evaluated_timeline.coverage == [(start, stop)]
    assert evaluated_timeline.predictions
    assert all(
        start <= action.start < action.stop <= stop for action in evaluated_timeline.predictions
    )


def test_label_files_of_video_with_no_action_pass_check(trained):
    black_video = write_video(
        trained.folder / "videos/new/black.mp4", steady(5, 2), lambda _: texture(64, 96) * 0
    )
    assert trained.invoke("epic", "predict", black_video).stdout == "No action was found.\n"
    write_video(black_video.with_name("other.mp4"), steady(20, 9), create_renderer(7))
    assert (
        trained.invoke(
            "epic", "predict", black_video.parent, "--out", trained.folder / "seen"
        ).exit_code
        == 0
    )
    for suffix in ("csv", "eaf"):
        result = trained.invoke(
            "epic", "check", f'--set=data.splits.more="{trained.folder}/seen/{suffix}"'
        )
        assert result.exit_code == 0, result.output


@pytest.mark.slow
def test_other_members_score_segments_of_timeline_model(trained):
    trained.append("epic.toml", '[runs.action]\ntask = "action"\n[runs.more]\ntask = "noun"\n')
    trained.append("epic.toml", 'fusion = "none"\nbackbone = "video"\nframes = 2\ncrop = 32\n')
    run_stages(trained.config())
    video = trained.folder / "videos/V4.mp4"
    single_prediction, ensemble_prediction = (
        Predictor(trained.config(), runs=runs).predict(video) for runs in (["action"], None)
    )
    assert [action[:2] for action in list_actions(single_prediction)] == [
        action[:2] for action in list_actions(ensemble_prediction)
    ]
    assert single_prediction.segments[0].nouns != ensemble_prediction.segments[0].nouns


@pytest.mark.slow
def test_gaps_train_as_background_only_when_separable_from_actions(trained):
    def train_and_read_gap_summary(**settings):
        output = str(train(trained.config(train=settings), "action", overwrite=True))
        return read_run_record(trained.work / "runs/action/model.safetensors").gaps, output

    summary, output = train_and_read_gap_summary()
    assert (summary.unlabelled, summary.background) == (0, pytest.approx(0.37, abs=0.03))
    assert "The gaps between labels in V0, V1, V2, V3, " in output
    assert train_and_read_gap_summary(gaps="unlabelled")[0].background == 0

    header, *rows = (trained.folder / "train.csv").read_text().splitlines()
    subset = [row for index, row in enumerate(rows) if index % 3 == 0]
    remainder = [row for index, row in enumerate(rows) if index % 3]
    (trained.folder / "train.csv").write_text("\n".join([header, *subset]))
    summary, output = train_and_read_gap_summary()
    assert (summary.background, "may contain unlabelled actions" in output) == (0, True)
    assert train_and_read_gap_summary(gaps="background")[0].background > 0.7

    trained.append("val.csv", "\n".join(remainder))  # Held-out segments are not gaps.
    assert train_and_read_gap_summary()[0].background == pytest.approx(0.37, abs=0.03)
    assert list(read_scores(trained.work / "runs/action/scores/val.npz")[1].timelines) == ["V4"]


@pytest.mark.slow
def test_cross_validation_and_report_include_timelines(trained):
    metrics = json.loads(trained.invoke("epic", "crossval", "--folds=2", "--json").stdout)
    assert metrics["timeline"]["verb"]["f1_25"] > 80
    assert trained.invoke("epic", "report", "--crossval").exit_code == 0
    page = (trained.work / "report.html").read_text()
    assert page.count('class="strip predicted"') == page.count('class="strip true"') == 5
    start, stop, verb, noun = script(0)[0]
    assert f'title="{verb} {noun}, {start:.2f}–{stop:.2f} s"' in page


def test_dense_features_are_exported_with_their_labels(master, tmp_path):
    assert "112 channels" in master.invoke("epic-extract", "export", tmp_path / "out").stdout
    video_entry = json.loads((tmp_path / "out/verb.json").read_text())["database"]["V4"]
    assert (video_entry["subset"], video_entry["fps"]) == ("validation", 8)
    assert [
        (*annotation["segment"], annotation["label"]) for annotation in video_entry["annotations"]
    ] == [action[:3] for action in script(4)]
    rows = np.load(tmp_path / "out/features/V4.npy")
    assert rows.shape == (video_entry["frame"] / 2, 112)
    start, stop, *_ = script(4)[0]
    motion = rows[:, -16:].mean(axis=1)  # The rows have the timestamps that ActionFormer assumes.
    assert motion[round(4 * start) : round(4 * stop)].min() > motion[: round(4 * start) - 1].max()
    assert "is not empty" in master.invoke("epic-extract", "export", tmp_path / "out").stderr


def test_exported_label_ids_are_consecutive_when_a_class_has_no_example(stacked, tmp_path):
    (stacked.folder / "nouns.txt").write_text("tomato\nonion\nleek\nplum\n")
    stacked.edit("epic.toml", "[data]\n", '[data]\nnoun_classes = "nouns.txt"\n')
    assert stacked.invoke("epic-extract", "export", tmp_path / "out").exit_code == 0
    video_entries = json.loads((tmp_path / "out/noun.json").read_text())["database"].values()
    labels = {
        annotation["label_id"]: annotation["label"]
        for video_entry in video_entries
        for annotation in video_entry["annotations"]
    }
    assert labels == dict(enumerate(NOUNS))
    assert (tmp_path / "out/noun_classes.txt").read_text().split() == list(NOUNS)


def test_evaluated_timeline_equals_prediction_with_several_members(trained):
    # The second member has other labels and outweighs the first, so it changes the timeline.
    labels = (trained.folder / "train.csv").read_text()
    trained.append("epic.toml", '[runs.action]\ntask = "action"\n')
    trained.append("epic.toml", '[runs.other]\ntask = "action"\ntimeline = false\n')
    swapped_labels = labels.replace("plum", "?").replace("leek", "plum").replace("?", "leek")
    (trained.folder / "train.csv").write_text(swapped_labels)
    assert trained.invoke("epic-train", "--name", "other").exit_code == 0
    (trained.folder / "train.csv").write_text(labels)
    weights = "{ action = 1, other = 9 }"
    trained.append("epic.toml", f"[ensemble]\nverb = {weights}\nnoun = {weights}\n")
    config = trained.config()
    assert ensemble_job.evaluate(config).timeline is None
    update_joint_timelines(config, TimelineSource(config, ensemble_job.Ensemble(config), "val"))
    evaluated_actions = ensemble_job.evaluate(config).timeline.videos["noun"]["V4"].predictions
    predicted_segments = Predictor(config).predict(trained.folder / "videos/V4.mp4").segments
    nouns = [segment.actions[0].noun for segment in predicted_segments]
    assert [(action.start, action.stop, *action.label) for action in evaluated_actions] == [
        (segment.start, segment.stop, noun)
        for segment, noun in zip(predicted_segments, nouns, strict=True)
    ]
    assert nouns != [noun for *_, noun in script(4)]
    trained.edit("epic.toml", "other = 9", "other = 2")
    assert ensemble_job.evaluate(trained.config()).timeline is None


def test_detection_submission_contains_timelines(trained, monkeypatch):
    config = trained.config()
    path = trained.folder / "d.zip"
    manifest = load_manifest("ek100")
    with pytest.raises(EpicError, match=r'requires data\.dataset = "ek100"'):
        ensemble_job.submit_detections(config, path)
    manifest.submission.files["val"] = manifest.submission.files.pop("test")
    manifest.submission.counts["val"] = 4
    ensemble = ensemble_job.Ensemble(config)
    monkeypatch.setattr(ensemble_job, "load_manifest", lambda _: manifest)
    monkeypatch.setattr(ensemble_job, "Ensemble", lambda *_, **__: ensemble)
    official_config = config.model_copy(
        update={"data": config.data.model_copy(update={"dataset": "ek100"})}
    )
    assert ensemble_job.submit_detections(official_config, path) == 4
    submission = json.loads(zipfile.ZipFile(path).read("test.json"))
    assert submission["challenge"] == "action_detection"
    assert [submission[key] for key in ("sls_pt", "sls_tl", "sls_td")] == [5, 3, 3]
    verbs, nouns = ensemble.classes.values()
    entries = submission["results"]["V4"]
    assert_actions_close(
        [(*entry["segment"], verbs[entry["verb"]], nouns[entry["noun"]]) for entry in entries],
        script(4),
    )
    assert all(entry["action"] == f"{entry['verb']},{entry['noun']}" for entry in entries)


def test_check_rejects_too_many_timeline_classes(trained):
    nouns = [*NOUNS, *(f"noun{index}" for index in range(2000))]
    (trained.folder / "nouns.txt").write_text("\n".join(nouns))
    result = trained.invoke(
        "epic", "check", f'--set=data.noun_classes="{trained.folder}/nouns.txt"'
    )
    assert "supports at most 2,000 nouns" in result.output


def test_subtract_spans_splits_segments_and_drops_short_remainders():
    segments = [
        PredictedSegment(start, stop, [], {}, {}) for start, stop in [(0, 2), (2, 7), (7, 8)]
    ]
    remainders = subtract_spans(segments, [(0, 1), (3, 4), (4.3, 5), (6, 9)], 1)
    assert [(segment.start, segment.stop) for segment in remainders] == [(1, 2), (2, 3), (5, 6)]
    assert subtract_spans(segments, [], 9) == segments
