"""Tests of predicting several videos, of their label files, and of published bundles."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
import yaml

from epic_common.errors import EpicError
from epic_manifests.dataset import load_dataset
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor, bundle_folder
from epic_workflow.predict.label_formats import format_webvtt
from epic_workflow.predict.prediction import ActionScore, PredictedSegment, Prediction
from helpers.hub import serve_repository
from helpers.projects import Project
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("brief_timeline_training")

SPECIAL_NOUN = "=1+1 <b>&é"
VIDEO_NAMES = ["@home", "day 1/cam", "day 2/cam", "über 100%"]


@pytest.fixture(scope="module")
def master(stacked_master, tmp_path_factory):
    """A project with a trained stack, and new videos whose tint changes at their midpoint."""
    project = stacked_master.copy(tmp_path_factory.mktemp("many") / "project")
    for split in ("train.csv", "val.csv"):
        project.edit(split, "leek", SPECIAL_NOUN)
    run_stages(project.config())
    for index, name in enumerate(VIDEO_NAMES):

        def render_frame(time, index=index):
            scene = texture(64, 96, index) // 2
            scene[..., (index + (time > 2)) % 3] += 120
            return np.roll(scene, round(25 * time), axis=1)

        write_video(project.folder / f"videos/new/{name}.mp4", steady(25, 4), render_frame)
    return project


@pytest.fixture
def trained(master, tmp_path, monkeypatch):
    project = master.copy(tmp_path / "project")
    monkeypatch.chdir(project.folder)
    return project


def run_predict(project, *arguments):
    """Run `epic predict` on the directory videos/new, with these extra `arguments`."""
    return project.invoke("epic", "predict", "videos/new", *arguments)


def read_outputs(directory):
    """Return the bytes of each label file under the `--out` directory, by path."""
    return {path: path.read_bytes() for path in directory.glob("[!.]*/*")}


@pytest.mark.slow
def test_predict_returns_result_for_each_video_despite_failures(trained):
    (trained.folder / "videos/new/broken.mp4").write_text("no video")
    (trained.folder / "videos/new/._hidden.mp4").write_text("no video")
    result = run_predict(trained, "videos/new/day 1/cam.mp4", "absent.mp4", "--json")
    assert result.exit_code == 1
    assert "2 videos failed" in result.stderr
    assert "broken.mp4: cannot be opened" in result.stderr
    assert result.stderr.count("/images on ") == 1
    individual_results = [
        json.loads(trained.invoke("epic", "predict", f"videos/new/{name}.mp4", "--json").stdout)
        for name in VIDEO_NAMES
    ]
    assert json.loads(result.stdout) == individual_results
    rows = list(csv.DictReader(io.StringIO(run_predict(trained, "--csv", "--top=1").stdout)))
    assert list(rows[0]) == ["start", "stop", "rank", "verb", "noun", "score", "video"]
    assert len(rows) == sum(len(result["segments"]) for result in individual_results)
    (review_line,) = run_predict(trained, "--review=1").stdout.splitlines()[2:]
    lowest_row = min(rows, key=lambda row: float(row["score"]))
    assert review_line.startswith(lowest_row["video"])
    assert f" {float(lowest_row['score']):.2f} " in review_line


@pytest.mark.parametrize("suffix", [pytest.param("csv", marks=pytest.mark.slow), "eaf"])
def test_written_label_files_load_and_train_as_a_split(trained, suffix):
    timelines = json.loads(run_predict(trained, "--out", "seen", "--json").stdout)
    expected = [
        (
            name,
            segment["start"],
            segment["stop"],
            segment["actions"][0]["verb"],
            segment["actions"][0]["noun"],
        )
        for name, timeline in zip(VIDEO_NAMES, timelines, strict=True)
        for segment in timeline["segments"]
    ]
    assert SPECIAL_NOUN in {row[-1] for row in expected}
    assert len(expected) > len(VIDEO_NAMES)
    trained.edit("epic.toml", '"val.csv"', f'"val.csv", more = "seen/{suffix}"')
    dataset = load_dataset(trained.config().data)
    actual = [
        (segment.video_id.removeprefix("new/"), segment.start, segment.stop, *segment.label_texts)
        for segment in dataset.get_split("more")
    ]
    assert sorted(actual) == sorted(expected)
    result = run_stages(trained.config(train={"splits": ["train", "more"]}), overwrite=True)
    assert result.runs["action"].trained


def test_out_resumes_and_never_replaces_edited_file(trained):
    output_directory = trained.folder / "seen"
    assert run_predict(trained, "--out", "seen").stdout == "seen: 4 timelines.\n"
    corrected_path = output_directory / "csv/über 100%.csv"
    corrected_path.write_text("edited labels")
    original_outputs = read_outputs(output_directory)
    (output_directory / "vtt/über 100%.vtt").unlink()
    rerun_result = run_predict(trained, "--out", "seen")
    assert (rerun_result.exit_code, read_outputs(output_directory)) == (0, original_outputs)
    assert "/images on " not in rerun_result.stderr

    stale_result = run_predict(trained, "--out", "seen", "--window=1")
    assert "window was None, is 1.0" in stale_result.stderr
    assert (stale_result.exit_code, read_outputs(output_directory)) == (1, original_outputs)
    overwrite_result = run_predict(trained, "--out", "seen", "--window=1", "--overwrite")
    assert "would overwrite edited files" in overwrite_result.stderr
    changed_paths = {
        path
        for path, content in read_outputs(output_directory).items()
        if content != original_outputs[path]
    }
    assert changed_paths
    assert not any("über" in path.name for path in changed_paths)


def test_changed_model_or_video_makes_stored_timeline_stale(trained):
    def get_failures():
        return Predictor(trained.config()).predict_all("videos/new", out="seen").failed

    assert not get_failures()
    shutil.copy("videos/P0_0.mp4", "videos/new/day 1/cam.mp4")
    (message,) = get_failures().values()
    assert "the video changed" in message
    trained.edit("train.csv", "cut,tomato", "wash,tomato")
    run_stages(trained.config(), overwrite=True)
    assert ["the models changed" in message for message in get_failures().values()] == [True] * 4


def test_videos_with_equal_ids_are_rejected_with_out(trained):
    video_paths = [f"videos/new/{name}.mp4" for name in VIDEO_NAMES[1:3]]
    with pytest.raises(EpicError, match="would write the same files"):
        Predictor(trained.config()).predict_all(video_paths, out="seen")
    assert not (trained.folder / "seen").exists()


def test_webvtt_escapes_class_names():
    segment = PredictedSegment(59.9996, 3723.5, [ActionScore("a --> b", "<i>&", 0.5)], {}, {})
    assert format_webvtt(Prediction("v.mp4", 4000, None, [segment])) == (
        "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na --&gt; b &lt;i&gt;&amp; (0.50)\n"
    )


def test_edited_model_card_is_accepted_and_not_overwritten(trained):
    predictor = Predictor(trained.config())
    card_path = trained.folder / "bundle/README.md"
    predictor.export("bundle")
    predictor.export("bundle", overwrite=True)
    _, header, body = card_path.read_text().split("---\n", 2)
    assert yaml.safe_load(header)["pipeline_tag"] == "video-classification"
    classes = json.loads(body.split("```json")[2].partition("```")[0])
    assert classes == {"verbs": ["cut", "wash"], "nouns": [SPECIAL_NOUN, "plum", "tomato"]}
    assert str(trained.folder) not in body
    card_path.write_text("Edited card")
    assert Predictor("bundle").predict("videos/P0_0.mp4", 1).segments
    with pytest.raises(EpicError, match="contains other files"):
        predictor.export("bundle", overwrite=True)


@pytest.fixture
def hub_env(tmp_path):
    """The environment for a loopback server that serves `tmp_path / "bundle"` as lab/cooking."""

    with serve_repository("lab/cooking", tmp_path / "bundle") as endpoint:
        yield {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }


@pytest.mark.slow
def test_hugging_face_bundle_predicts_like_local_bundle(trained, tmp_path, hub_env):
    Predictor(trained.config()).export(tmp_path / "bundle")
    video = trained.folder / "videos/P0_0.mp4"
    command = "epic", "predict", video, "--json", "--bundle"
    stdout, stderr = (
        Project(tmp_path).start(*command, "lab/cooking@main", env=hub_env).communicate()
    )
    assert stdout, stderr
    (actual,), (expected,) = (
        json.loads(text)["segments"]
        for text in (stdout, trained.invoke(*command, tmp_path / "bundle").stdout)
    )
    assert actual["nouns"] == pytest.approx(expected["nouns"], abs=1e-3)
    _, stderr = Project(tmp_path).start(*command, "lab/other", env=hub_env).communicate()
    assert "lab/other is not a local directory either" in stderr
    with pytest.raises(EpicError, match="videos/bundel is not a directory"):
        bundle_folder("videos/bundel")
