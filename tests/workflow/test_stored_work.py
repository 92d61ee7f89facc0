"""Tests that stored artifacts are stale only if their inputs changed, and replaced atomically."""

import json
import os
import shutil
import uuid

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

from epic_common.errors import EpicError
from epic_common.stores.detections import read_cache_index
from epic_common.stores.runs import read_metadata, read_run_record
from epic_common.video import read_frames
from epic_ensemble.job import evaluate
from epic_extract.finetune.job import finetune_detector
from epic_extract.job import extract_clips, extract_detections
from epic_train.engine.checkpoints import Progress, load_model, save_model
from epic_train.job import train
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from helpers.projects import HEADER, read_h5
from helpers.released import unpack_project
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


@pytest.fixture(scope="module")
def trained_master(extracted_master, tmp_path_factory):
    project = extracted_master.copy(tmp_path_factory.mktemp("trained") / "project")
    project.edit("epic.toml", "epochs = 2", 'epochs = 1\nprecision = "fp32"')
    run_stages(project.config())
    return project


@pytest.fixture
def trained(trained_master, tmp_path):
    return trained_master.copy(tmp_path / "project")


def predict_actions(project, source=None, video_id="B", **options):
    """Return the top (verb, noun, score) of one segment, from `source` or the project's config."""
    predictor = Predictor(source or project.config(), **options)
    (segment,) = predictor.predict(project.folder / f"videos/{video_id}.mp4", [(1.8, 2.6)]).segments
    return [(action.verb, action.noun, action.score) for action in segment.actions]


def get_modification_times(project, pattern="**/[!.]*.*"):
    files = (
        path for path in project.work.glob(pattern) if path.is_file() and ".locks" not in path.parts
    )
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.parametrize(
    ("old_text", "new_text"), [("door", "cupboard"), ("1.6,open,door", "1.6,open,onion")]
)
def test_predict_uses_the_ensembles_prior_regardless_of_modification_times(
    trained, old_text, new_text
):
    for name in ("train.csv", "val.csv"):
        (trained.folder / name).write_text(
            (trained.folder / name).read_text().replace(old_text, new_text)
        )
    trained.write_scene("D", 3)  # In a shared video, training would limit the object window.
    trained.append("val.csv", "D2,D,1.8,2.6,cut,onion\n")
    result = run_stages(trained.config(), overwrite=True)
    assert (result.runs["verb"].trained, result.runs["noun"].trained) == (False, True)
    score_paths = [trained.work / f"runs/{task}/scores/val.npz" for task in ("verb", "noun")]
    # Given as files, the scores are re-weighted by counts from the annotations themselves.
    expected = evaluate(
        trained.config(), prior="frequency", scores=score_paths
    ).final.actions.scores[-1]
    actual = evaluate(trained.config(), prior="frequency").final.actions.scores[-1]
    np.testing.assert_allclose(actual, expected)
    for newest_run in ("noun", "verb"):
        os.utime(trained.work / f"runs/{newest_run}/model.safetensors")
        predicted_scores = [score for *_, score in predict_actions(trained, video_id="D")]
        np.testing.assert_allclose(predicted_scores, np.exp(expected), atol=1e-4)


def test_run_evaluate_and_export_select_the_same_members(trained):
    runs = (
        '[runs.verb]\ntask = "verb"\n[runs.b]\ntask = "verb"\nseed = 1\n[runs.noun]\ntask = "noun"'
    )
    trained.append("epic.toml", runs)
    assert "verb scores from: verb, b" in trained.invoke("epic", "run").stdout
    assert list(evaluate(trained.config()).members["verb"]) == ["verb", "b"]
    assert "verb, b, noun" in trained.invoke("epic", "export", trained.folder / "bundle").stdout


def test_run_affected_by_gradient_bug_is_retrained(tmp_path):
    project = unpack_project("scored-0.1.0.zip", tmp_path)
    model_path = project.work / "runs/verb/model.safetensors"
    metadata = read_metadata(model_path)
    record = json.loads(metadata["epic"])
    assert record["settings"]["frames"] < 6
    record["settings"]["precision"] = "bf16"
    save_file(load_file(model_path), model_path, metadata | {"epic": json.dumps(record)})
    config = project.config(train={"precision": "bf16"})
    with pytest.raises(EpicError, match="wrong gradients"):
        train(config, "verb", "verb")
    assert train(config, "verb", "verb", overwrite=True).trained
    assert not train(config, "verb", "verb", overwrite=True).trained


def test_only_artifacts_affected_by_aspect_ratio_bug_are_recomputed(tmp_path):
    unaffected_project = unpack_project("wide-pixels-0.2.0.zip", tmp_path / "unaffected")
    modification_times = get_modification_times(unaffected_project)
    assert not run_stages(unaffected_project.config(), overwrite=True).runs["verb"].trained
    assert get_modification_times(unaffected_project) == modification_times
    affected_project = unpack_project("wide-pixels-0.1.0.zip", tmp_path / "affected")
    modification_times = get_modification_times(affected_project)
    assert "B is stale: an earlier release misread" in " ".join(
        affected_project.invoke("epic", "run", "--dry-run").stdout.split()
    )
    with pytest.raises(EpicError, match="stale: the video B changed"):
        evaluate(affected_project.config(), runs={"verb": 1})
    assert run_stages(affected_project.config(), overwrite=True).runs["verb"].trained
    rewritten_names = {
        path.name for path, time in modification_times.items() if path.stat().st_mtime_ns != time
    }
    assert rewritten_names == {
        "B.mp4",
        "B.h5",
        "model.safetensors",
        *(path.name for path in modification_times if path.suffix == ".npz"),
    }
    assert read_frames(affected_project.work / "clips/B.mp4", [0]).shape[1:3] == (64, 96)
    assert not run_stages(affected_project.config(), overwrite=True).runs["verb"].trained


@pytest.mark.parametrize(("release", "has_same_frames"), [("0.1.0", False), ("0.2.0", True)])
def test_rebuilt_clip_store_invalidates_run_only_if_frames_differ(
    tmp_path, release, has_same_frames
):
    project = unpack_project(f"scored-{release}.zip", tmp_path)
    shutil.rmtree(project.work / "clips")
    assert extract_detections(project.config()).frames == 0
    assert train(project.config(), "verb", "verb", overwrite=True).trained != has_same_frames


@pytest.mark.usefixtures("full_resnet18")
@pytest.mark.slow
def test_first_release_run_reads_pair_counts_from_annotations_once(tmp_path):
    project = unpack_project("scored-0.1.0.zip", tmp_path)
    expected_actions = predict_actions(project)
    (project.folder / "train.csv").unlink()
    assert predict_actions(project) == expected_actions


def test_evaluate_rejects_scores_of_replaced_video(trained):
    trained.write_scene("B", seed=9)
    with pytest.raises(EpicError, match=r"val\.npz is stale: the video B changed"):
        evaluate(trained.config())
    shutil.rmtree(trained.work / "clips")
    with pytest.raises(EpicError, match="the video B changed"):
        evaluate(trained.config())
    shutil.rmtree(trained.folder / "videos")
    assert evaluate(trained.config()).segments == 3


def test_change_only_in_moov_box_of_large_video_is_detected(project):
    path = write_video(project.folder / "videos/A.mp4", steady(25, 4), lambda _: texture(64, 96))
    video_bytes = bytearray(path.read_bytes())
    # Padding on both sides keeps the moov box out of the blocks that are hashed.
    padding = (2**21).to_bytes(4) + b"free" + bytes(2**21 - 8)
    moov_offset = video_bytes.index(b"moov") - 4
    video_bytes = video_bytes[:moov_offset] + padding + video_bytes[moov_offset:] + padding
    path.write_bytes(video_bytes)
    extract_clips(project.config())
    matrix_offset = video_bytes.index(b"tkhd") + 44
    video_bytes[matrix_offset : matrix_offset + 4] = video_bytes[
        matrix_offset + 16 : matrix_offset + 20
    ] = (-(2**16)).to_bytes(4, signed=True)
    path.write_bytes(video_bytes)
    assert extract_clips(project.config()).finished == ["A"]
    stored_frame = read_frames(project.work / "clips/A.mp4", [1])[0].astype(int)
    assert np.abs(stored_frame - texture(64, 96)[::-1, ::-1]).mean() < 8


def write_box_annotations(project, file_names, seed=0):
    """Write an image for each of `file_names`, and a COCO file with one box in each."""
    for index, file_name in enumerate(file_names):
        Image.fromarray(texture(64, 96, seed + index)).save(project.folder / file_name)
    coco = {
        "images": [
            {"id": index, "file_name": file_name} for index, file_name in enumerate(file_names)
        ],
        "categories": [{"id": 1, "name": "door"}],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [5, 5, 40, 30]}
            for index in range(len(file_names))
        ],
    }
    (project.folder / "boxes.json").write_text(json.dumps(coco))


@pytest.mark.slow
@pytest.mark.usefixtures("full_resnet18")
@pytest.mark.slow
def test_finetune_detects_changed_images_and_retains_detector_used_by_run(project):
    (project.folder / "train.csv").write_text(f"{HEADER},verb\n0,A,0,1,open\n1,A,2,3,cut")
    (project.folder / "val.csv").write_text(f"{HEADER},verb\n2,B,0,1,open")
    (project.folder / "test.csv").write_text(f"{HEADER}\n3,C,0,1")
    project.edit("epic.toml", '"tiny.py"\nweights = "random"', '"finetuned"')
    settings = 'detector = "tiny.py"\nweights = "random"\nboxes = "boxes.json"\nepochs = 1'
    project.append("epic.toml", f"[finetune]\n{settings}")
    write_box_annotations(project, names := ["A_1.jpg", "A_2.jpg", "B_1.jpg"])
    run_stages(config := project.config())
    expected_actions = predict_actions(project)
    weight_times = get_modification_times(project, "detector/*.pth")
    write_box_annotations(project, [*names, "B_2.jpg"])
    result = finetune_detector(config)
    assert (result.trained, result.record.validation_images) == (False, 2)
    assert get_modification_times(project, "detector/*.pth") == weight_times
    write_box_annotations(project, names, seed=50)
    with pytest.raises(EpicError, match="the training images changed"):
        finetune_detector(config)
    with pytest.raises(EpicError, match="not finite"):
        finetune_detector(project.config(finetune={"learning_rate": 1e30, "epochs": 9}), True)
    assert get_modification_times(project, "detector/w*.pth") == weight_times
    assert finetune_detector(config, overwrite=True).trained
    assert predict_actions(project) == expected_actions
    run_stages(config, overwrite=True)
    finetune_detector(project.config(finetune={"seed": 1}), overwrite=True)
    assert len(list(project.work.glob("detector/earlier/*"))) == 1


def test_failed_overwrite_preserves_model_and_scores(trained):
    modification_times = get_modification_times(
        trained, "runs/verb/[ms]*/*"
    ) | get_modification_times(trained, "runs/verb/model.*")
    with pytest.raises(EpicError, match="not finite"):
        train(trained.config(train={"learning_rate": 1e30, "epochs": 4}), "verb", overwrite=True)
    assert modification_times.items() <= get_modification_times(trained).items()
    assert not train(trained.config(), "verb").trained


def test_evaluate_rejects_scores_of_previous_model(trained):
    scores_path = trained.work / "runs/verb/scores/val.npz"
    old_scores = scores_path.read_bytes()
    train(config := trained.config(train={"seed": 1}), "verb", overwrite=True)
    scores_path.write_bytes(old_scores)  # Simulate a kill between saving and scoring.
    with pytest.raises(EpicError, match="stale: the model changed"):
        evaluate(config)
    train(config, "verb")
    assert evaluate(config).segments == 3


def test_renaming_detector_config_invalidates_nothing(trained):
    expected_actions = predict_actions(trained)
    modification_times = get_modification_times(trained)
    (trained.folder / "tiny.py").rename(trained.folder / "det.py")
    trained.edit("epic.toml", "tiny.py", "det.py")
    run_stages(trained.config())
    assert get_modification_times(trained) == modification_times
    assert predict_actions(trained) == expected_actions


def test_predictor_rejects_corrupt_or_mixed_bundle_and_corrupt_model(trained, tmp_path):
    first_bundle = tmp_path / "first"
    second_bundle = tmp_path / "second"
    Predictor(trained.config()).export(first_bundle)
    train(config := trained.config(train={"seed": 1}), "verb", overwrite=True)
    Predictor(config).export(second_bundle)
    shutil.copy(second_bundle / "bundle.json", first_bundle)
    with pytest.raises(EpicError, match=r"the file models/verb\.safetensors changed"):
        Predictor(first_bundle)
    released_bundle = unpack_project("scored-0.2.0.zip", tmp_path / "released").folder / "bundle"
    shutil.copy(second_bundle / "models/verb.safetensors", released_bundle / "models")
    with pytest.raises(EpicError, match="verb is from another export"):
        Predictor(released_bundle)
    for path in (
        second_bundle / "detectors/0/weights.safetensors",
        trained.work / "runs/verb/model.safetensors",
    ):
        model_bytes = path.read_bytes()
        path.write_bytes(model_bytes[: len(model_bytes) // 2].ljust(len(model_bytes), b"\0"))
    for source in (second_bundle, config):
        with pytest.raises(EpicError, match=r"failed the integrity check|is damaged"):
            predict_actions(trained, source)


@pytest.mark.slow
def test_record_with_two_million_segments_round_trips(trained):
    model, record, _ = load_model(trained.work / "runs/verb/model.safetensors")
    video_ids = [str(uuid.UUID(int=index * 7**40 % 2**128)) for index in range(5000)]
    keys = tuple(
        f"{video_id}@{index * 6:.3f}-{index * 6 + 2:.3f}"
        for index in range(400)
        for video_id in video_ids
    )
    path = trained.folder / "large.safetensors"
    save_model(path, model, record.model_copy(update={"trained_on": keys}), Progress(), {})
    assert read_run_record(path).trained_on == keys


def test_wider_window_is_extracted_after_clip_store_is_deleted(project):
    (project.folder / "one.csv").write_text(f"{HEADER}\nx,A,0,1")
    data_settings = {"splits": {"train": "one.csv"}}
    extract_detections(project.config(data=data_settings, detections={"window": 2}))
    shutil.rmtree(project.work / "clips")
    extract_detections(
        project.config(data=data_settings, detections={"window": 6})
    ).raise_if_failed()
    assert read_h5(project.find_detection_cache("A"))["time"].tolist() == [
        index / 2 for index in range(8)
    ]


def test_cache_extended_in_another_dtype_records_both_precisions(project, monkeypatch):
    for dtype, window, expected_precision in [
        (torch.float32, 1, "fp32"),
        (torch.float16, 3, "fp16+fp32"),
    ]:
        monkeypatch.setattr(
            "epic_extract.detectors.base.select_detector_dtype", lambda *_, dtype=dtype: dtype
        )
        extract_detections(project.config(detections={"window": window})).raise_if_failed()
        assert (
            read_cache_index(project.find_detection_cache("B"))[0].precision == expected_precision
        )
