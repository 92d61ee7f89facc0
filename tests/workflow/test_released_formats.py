"""Files that releases wrote in format version 1, from generated video, must stay usable."""

import json
import shutil
import zipfile

import av
import numpy as np
import pytest

from epic_ensemble.job import evaluate
from epic_extract.finetune.job import finetune_detector
from epic_extract.job import extract_clips, extract_detections, extract_embeddings, extract_flow
from epic_train.job import train
from epic_workflow.predict import Predictor, predictor
from helpers.projects import invoke, read_h5, read_run_scores
from helpers.released import (
    ARCHIVES,
    PREDICTIONS,
    assert_prints_stored_json,
    build_predict_arguments,
    get_stdout,
    unpack_project,
)
from helpers.training import read_weights


@pytest.fixture
def released(tmp_path):
    """The project in formats-1.zip, with all model weights set to zero."""
    project = unpack_project("formats-1.zip", tmp_path)
    # The models' 68 MB of weights are omitted. Zero tensors of the same shapes replace them.
    for path in tmp_path.glob("work/runs/*/*.header"):
        header = path.read_bytes()
        tensors = [entry for entry in json.loads(header[8:]).values() if "data_offsets" in entry]
        size = max(entry["data_offsets"][1] for entry in tensors)
        path.with_suffix("").write_bytes(header + bytes(size))
    return project


def test_stored_artifacts_are_not_recomputed(released):
    config = released.config()
    assert not finetune_detector(config).trained
    assert sorted(extract_detections(config).up_to_date) == ["A", "B", "C"]
    assert sorted(extract_flow(config).up_to_date) == ["A", "B", "C"]
    original_bytes = (released.work / "runs/noun/scores/val.npz").read_bytes()
    assert not train(config, "noun").trained
    assert (released.work / "runs/noun/scores/val.npz").read_bytes() == original_bytes
    assert evaluate(config, prior="frequency").metrics["noun"]["top1"] == pytest.approx(200 / 3)


@pytest.mark.slow
def test_stored_artifacts_support_new_segments_runs_and_predictions(released):
    original_cache = read_h5(released.find_detection_cache("B"))
    released.append("val.csv", "B9,B,3,3.4,cut,onion\n")
    assert extract_detections(released.config()).frames == 1
    np.testing.assert_array_equal(
        read_h5(released.find_detection_cache("B"))["boxes"][:-1], original_cache["boxes"]
    )
    train(released.config(), "verb")
    with np.load(released.work / "runs/verb/scores/val.npz") as scores:
        np.testing.assert_allclose(np.exp(scores["verb_output"]), np.full((4, 2), 0.5))
    assert train(released.config(train={"modality": "flow", "epochs": 1}), "verb", "flow").trained
    prediction = Predictor(released.config(), "none", {"verb": 1}).predict(
        released.folder / "videos/A.mp4", [1]
    )
    assert prediction.segments[0].verbs == pytest.approx({"cut": 0.5, "open": 0.5})


def test_stored_embeddings_are_reused_and_checkpoint_resumes_to_same_weights(tmp_path):
    project = unpack_project("frozen-encoder-1.zip", tmp_path)
    assert sorted(extract_embeddings(project.config()).up_to_date) == ["A", "B", "C"]
    assert not train(project.config(), "noun").trained
    assert (project.work / "runs/stopped/checkpoint.safetensors").exists()
    assert train(project.config(), "noun", "stopped").trained
    resumed_weights = read_weights(project, "stopped")
    for name, expected in read_weights(project, "noun").items():
        np.testing.assert_allclose(resumed_weights[name], expected, atol=1e-4)


def test_frozen_encoder_bundle_reproduces_stored_predictions(tmp_path):
    unpack_project("frozen-encoder-1.zip", tmp_path)
    (expected,) = json.loads((tmp_path / "predicted.json").read_text())
    prediction = Predictor(tmp_path / "bundle").predict(tmp_path / "videos/A.mp4", [(1.8, 2.6)])
    (segment,) = prediction.segments
    assert segment.verbs == pytest.approx(expected["verbs"], abs=0.02)
    assert segment.nouns == pytest.approx(expected["nouns"], abs=0.02)
    scores = [action["score"] for action in expected["actions"]]
    assert [action.score for action in segment.actions] == pytest.approx(scores, abs=0.02)


RUNS = {"verb": "verb", "flow": "verb", "noun": "noun"}
"""The task of each run in the scored-*.zip archives, by run name."""


@pytest.fixture(params=["0.1.0", "0.2.0"])
def scored(request, tmp_path):
    project = unpack_project(f"scored-{request.param}.zip", tmp_path / "project")
    yield project
    shutil.rmtree(project.folder)  # Its models take 200 MB or more.


def get_modification_times(project):
    directories = [project.work / name for name in ("clips", "flow", "detections", "runs")]
    files = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in files}


def test_scored_project_is_unmodified_and_reproduces_stored_metrics(scored):
    modification_times = get_modification_times(scored)
    for stage in ("detections", "flow"):
        get_stdout(scored.invoke("epic-extract", stage))
    for name, task in RUNS.items():
        get_stdout(scored.invoke("epic-train", "--task", task, "--name", name))
    get_stdout(scored.invoke("epic", "run"))
    assert modification_times.items() <= get_modification_times(scored).items()
    assert len(list(scored.work.glob("detections/*/"))) == 1
    result = scored.invoke("epic-ensemble", "--reweight", "--json")
    assert_prints_stored_json(result, scored, "ensemble")


@pytest.mark.parametrize("run_name", RUNS)
def test_deleted_scores_are_reproduced(scored, run_name):
    expected = read_run_scores(scored, run_name)
    # Scores that were uniform, saturated or constant would hide a change in the inputs.
    probabilities = np.array(list(expected.values()))
    assert 0.005 < probabilities.min() < probabilities.max() < 0.995
    assert probabilities.std(axis=0).min() > 0.05
    shutil.rmtree(scored.work / "runs" / run_name / "scores")
    modification_times = get_modification_times(scored)
    get_stdout(scored.invoke("epic-train", "--task", RUNS[run_name], "--name", run_name))
    assert modification_times.items() <= get_modification_times(scored).items()
    actual = read_run_scores(scored, run_name)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[segment] for segment in expected], probabilities, atol=1e-4)


def assert_predicts_stored_json(project, prediction_name, monkeypatch, *options):
    """Assert that `epic predict` with `options` prints the stored JSON of `prediction_name`.

    Extraction reuses the clip and flow stores of 0.2.0, the inputs of both archives' predictions,
    because the rounding of a new store's pixels depends on the FFmpeg build.
    """
    extract = predictor.Predictor._extract
    video_id = PREDICTIONS[prediction_name][0].removesuffix(".mp4")

    def extract_with_stored_clips(self, collection):
        with zipfile.ZipFile(ARCHIVES / "scored-0.2.0.zip") as archive:
            for directory in ("clips", "flow/dis"):
                (collection.work_directory / directory).mkdir(parents=True)
                video_bytes = archive.read(f"work/{directory}/{video_id}.mp4")
                (collection.work_directory / directory / "video.mp4").write_bytes(video_bytes)
        extract(self, collection)

    monkeypatch.setattr(predictor.Predictor, "_extract", extract_with_stored_clips)
    arguments = build_predict_arguments(project.folder, prediction_name)
    result = invoke("epic", *arguments, "--no-cache", *options)
    assert_prints_stored_json(result, project, prediction_name)


@pytest.mark.parametrize("prediction_name", PREDICTIONS)
def test_work_directory_reproduces_stored_predictions(scored, prediction_name, monkeypatch):
    assert_predicts_stored_json(
        scored, prediction_name, monkeypatch, "--config", scored.folder / "epic.toml"
    )


@pytest.mark.parametrize("prediction_name", PREDICTIONS)
@pytest.mark.parametrize("scored", ["0.2.0"], indirect=True)
def test_bundle_of_cnns_and_detector_reproduces_stored_predictions(
    scored, prediction_name, monkeypatch
):
    shutil.rmtree(scored.work)
    (scored.folder / "tiny.py").unlink()
    assert_predicts_stored_json(
        scored, prediction_name, monkeypatch, "--bundle", scored.folder / "bundle"
    )


@pytest.mark.slow
def test_new_bundle_of_released_runs_reproduces_stored_predictions(scored, monkeypatch):
    get_stdout(scored.invoke("epic", "export", bundle := scored.folder / "new"))
    assert_predicts_stored_json(scored, "segments", monkeypatch, "--bundle", bundle)


@pytest.mark.parametrize("scored", ["0.2.0"], indirect=True)
@pytest.mark.slow
def test_new_stores_differ_from_released_ones_only_by_rounding_and_compression(scored):
    old_directory = scored.work.rename(scored.folder / "old")
    extract_clips(scored.config()).raise_if_failed()
    extract_flow(scored.config()).raise_if_failed()
    for name in ("clips/C.mp4", "flow/dis/C.mp4"):
        old_pixels, new_pixels = (
            read_pixels(directory / name) for directory in (old_directory, scored.work)
        )
        assert abs(new_pixels - old_pixels).mean() < 1
        assert abs((new_pixels - old_pixels).mean()) < 0.02


def read_pixels(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray() for frame in container.decode()]).astype(int)
