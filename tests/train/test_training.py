"""Tests of training, resuming and scoring a network."""

import json
import multiprocessing
import resource
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from epic_common.errors import EpicError
from epic_common.models.clip_transform import ClipTransform
from epic_ensemble.job import evaluate
from epic_extract.job import extract_detections
from epic_train.data.samples import Sample, SampleReader
from epic_train.engine import loop
from epic_train.engine.checkpoints import load_model, read_progress
from epic_train.job import train
from epic_train.models.backbones import BACKBONES
from helpers.projects import assert_same_arrays, read_run_scores
from helpers.training import open_split_reader, read_weights

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


@pytest.fixture(scope="module")
def trained_master(extracted_master, tmp_path_factory):
    project = extracted_master.copy(tmp_path_factory.mktemp("trained") / "project")
    train(project.config(), "verb")
    return project


@pytest.fixture
def trained(trained_master, tmp_path):
    return trained_master.copy(tmp_path / "trained")


def read_verb_scores(project, split="val"):
    return read_run_scores(project, "verb", split)


def add_step_hook(monkeypatch, hook):
    """Call `hook(trainer, step)` before each `Trainer.run_step`."""
    run_step = loop.Trainer.run_step
    monkeypatch.setattr(
        loop.Trainer,
        "run_step",
        lambda self, step, batches: (hook(self, step), run_step(self, step, batches))[1],
    )


def read_logged_scalars(project, tag):
    """Return the (step, value) pairs of `tag` in the verb run's TensorBoard log."""
    events = EventAccumulator(str(project.work / "runs/verb/tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.usefixtures("full_resnet18")
def test_pipeline_fits_small_dataset_and_rerun_writes_nothing(extracted):
    extracted.edit(
        "epic.toml", 'weights = "random"\nframes', 'weights = "timm/resnet18.a1_in1k"\nframes'
    )
    extracted.edit(
        "epic.toml",
        "epochs = 2\nbatch_size = 4",
        "epochs = 12\nlearning_rate = 0.02\nbatch_size = 6",
    )
    assert extracted.invoke("epic", "run").exit_code == 0
    result = json.loads(extracted.invoke("epic-ensemble", "--reweight", "--json").stdout)
    assert result["action"]["top1"] == 100
    mtimes = {path: path.stat().st_mtime_ns for path in extracted.work.glob("[cdr]*/**/*")}
    assert extracted.invoke("epic", "run").exit_code == 0
    assert mtimes == {path: path.stat().st_mtime_ns for path in extracted.work.glob("[cdr]*/**/*")}


def test_run_writes_scores_and_tensorboard_log(trained):
    assert (list(read_verb_scores(trained)), list(read_verb_scores(trained, "test"))) == (
        ["A2", "B2", "C2"],
        ["A3"],
    )
    assert [step for step, _ in read_logged_scalars(trained, "train/loss")] == [1, 2, 3, 4]
    assert [step for step, _ in read_logged_scalars(trained, "val/top1")] == [2, 4]
    assert not (trained.work / "runs/verb/checkpoint.safetensors").exists()


def test_scores_are_mean_probability_over_views(extracted):
    train(extracted.config(train={"precision": "fp32"}), "verb")
    model, record, _ = load_model(extracted.work / "runs/verb/model.safetensors")
    reader, run = open_split_reader(extracted.config(), "val")
    batch = SampleReader(reader)[[Sample(1, 0, 0.875), Sample(1, 1, 0.875)]]
    with torch.no_grad():
        logits = model.eval()(
            ClipTransform(run.crop, record.mean, record.std, torch.device("cpu"))(batch.clips),
            batch.objects,
        )["verb"]
    assert not torch.equal(logits[0], logits[1])
    np.testing.assert_allclose(
        read_verb_scores(extracted)["B2"], logits.softmax(1).mean(0), atol=1e-6
    )


@pytest.mark.parametrize("stop_step", [0, 1, 2])
def test_interrupted_run_resumes_to_identical_weights(
    extracted, trained_master, monkeypatch, stop_step
):
    add_step_hook(
        monkeypatch, lambda _, step: step == stop_step and signal.raise_signal(signal.SIGTERM)
    )
    assert extracted.invoke("epic-train", "--task", "verb").exit_code == 130
    assert read_progress(extracted.work / "runs/verb/checkpoint.safetensors").step == stop_step + 1
    assert extracted.invoke("epic-train", "--task", "verb", "--workers", 1).exit_code == 0
    assert_same_arrays(read_weights(extracted), read_weights(trained_master))
    assert read_logged_scalars(extracted, "train/loss") == read_logged_scalars(
        trained_master, "train/loss"
    )


def test_gradient_accumulation_matches_full_batch_update(extracted):
    settings = {"freeze_batch_norm": True, "dropout": 0, "epochs": 1, "precision": "fp32"}
    train(extracted.config(train=settings), "verb", "full")
    train(extracted.config(train=settings | {"micro_batch": 2}), "verb", "accumulated")
    train(extracted.config(train=settings | {"learning_rate": 1e-12}), "verb", "initial")
    full_batch_weights, accumulated_weights, initial_weights = (
        read_weights(extracted, name) for name in ("full", "accumulated", "initial")
    )
    for name in ("heads.verb.weight", "backbone.conv1.weight"):
        update_norm = np.linalg.norm(full_batch_weights[name] - initial_weights[name])
        assert (
            np.linalg.norm(full_batch_weights[name] - accumulated_weights[name])
            < 0.02 * update_norm
        )


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.usefixtures("full_resnet18")
def test_mixed_precision_loss_is_close_to_fp32(extracted, precision):
    # Freeze batch norm, because the statistics of three tiny clips amplify rounding errors.
    settings = {"weights": "timm/resnet18.a1_in1k", "freeze_batch_norm": True, "epochs": 1}
    losses = []
    for run_precision in (precision, "fp32"):
        run = train(
            extracted.config(train=settings | {"precision": run_precision}), "verb", run_precision
        )
        losses.append(read_progress(run.folder / "model.safetensors").history[0]["loss"])
    assert 0 < abs(losses[0] - losses[1]) < 0.02


def test_non_finite_loss_raises_and_preserves_checkpoint(extracted, monkeypatch):
    def inject_nan(trainer, step):
        if step == 3:
            trainer._model.heads["verb"].bias.data.fill_(torch.nan)

    add_step_hook(monkeypatch, inject_nan)
    with pytest.raises(EpicError, match="not finite at step 4"):
        train(extracted.config(), "verb")
    assert read_progress(extracted.work / "runs/verb/checkpoint.safetensors").step == 2


def test_out_of_memory_error_suggests_micro_batch(extracted, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    add_step_hook(monkeypatch, raise_out_of_memory)
    with pytest.raises(EpicError, match="micro_batch = 2"):
        train(extracted.config(), "verb")


def test_finished_run_is_replaced_only_with_overwrite(trained):
    original_weights = read_weights(trained)
    assert not train(trained.config(), "verb").trained
    with pytest.raises(EpicError, match=r"epochs was 2, is 1.*--overwrite"):
        train(trained.config(train={"epochs": 1}), "verb")
    with pytest.raises(EpicError, match="task was 'verb', is 'noun'"):
        train(trained.config(), "noun", "verb")
    trained.edit("train.csv", "A0,A,0,0.3,open", "A0,A,0,0.3,cut")
    with pytest.raises(EpicError, match="their labels"):
        train(trained.config(), "verb")
    assert_same_arrays(read_weights(trained), original_weights)
    assert train(trained.config(), "verb", overwrite=True).trained
    assert (read_weights(trained)["heads.verb.bias"] != original_weights["heads.verb.bias"]).any()


def test_score_only_uses_stored_settings(trained):
    expected = read_verb_scores(trained)
    shutil.rmtree(trained.work / "runs/verb/scores")
    edited_config = trained.config(
        train={"frames": 8, "crop": 64, "clip_seconds": 0.1}, detections={"size": 99}
    )
    train(edited_config, "verb", score_only=True)
    assert_same_arrays(read_verb_scores(trained), expected)


def test_changed_validation_split_is_rescored_without_training(trained):
    trained.append("val.csv", "B7,B,1.7,2.1,cut,onion\n")
    assert not train(trained.config(), "verb").trained
    assert "B7" in read_verb_scores(trained)
    trained.append("val.csv", "C8,C,0.31,0.39,cut,door\n")  # It masks C0's boxes at 0.5 s.
    extract_detections(trained.config())
    with pytest.raises(EpicError, match="contains a different run"):
        train(trained.config(), "verb")


def test_stale_or_missing_caches_raise_before_training(extracted):
    with pytest.raises(EpicError, match=r"cover the window of segment B2.*epic-extract detections"):
        train(extracted.config(detections={"window": 2}), "verb")
    with pytest.raises(EpicError, match="cache of these detector settings"):
        train(extracted.config(detections={"top_k": 5}), "verb")
    extracted.write_scene("B", seed=8)
    with pytest.raises(EpicError, match="B: the video changed"):
        train(extracted.config(), "verb")
    assert not (extracted.work / "runs").exists()


def test_unextracted_test_split_is_skipped_with_warning(extracted, caplog):
    extracted.append("test.csv", "X1,X,0,1\n")
    assert list(train(extracted.config(train={"epochs": 1}), "verb").accuracy) == ["val"]
    assert "'test' will not be scored" in caplog.text


def test_train_rejects_validation_segment_that_overlaps_training(extracted):
    extracted.append("val.csv", "near,B,0.4,1.61,cut,onion\ncopy,A.MP4,0.4,1.6,open,door\n")
    with pytest.raises(EpicError, match="overlap most of near, copy"):
        train(extracted.config(), "verb")


def test_ensemble_detects_changed_labels_and_videos(trained, caplog):
    trained.edit("train.csv", "A0,A,0,0.3,open", "A0,A,0,0.3,cut")
    evaluate(trained.config(), runs={"verb": 1})
    assert "annotations have changed since 'verb' was trained" in caplog.text
    trained.write_scene("B", seed=8)
    extract_detections(trained.config())
    with pytest.raises(EpicError, match="the video B changed"):
        evaluate(trained.config(), runs={"verb": 1})


def test_pipeline_completes_with_single_task(extracted):
    for file_name in ("train.csv", "val.csv"):
        extracted.edit(file_name, "verb,noun", "verb,comment")
    output = extracted.invoke("epic", "run", "--set", "train.epochs=1").stdout
    assert "verb top-1" in output
    assert json.loads(extracted.invoke("epic-ensemble", "--json").stdout)["members"] == {
        "verb": {"verb": 1}
    }


def test_member_of_wrong_task_is_rejected_before_training(extracted):
    result = extracted.invoke("epic", "run", "--set", "ensemble.verb=noun")
    assert "noun, which is not a verb run" in result.stderr
    assert not (extracted.work / "runs").exists()


@pytest.mark.slow
def test_two_ranks_match_one_rank_on_odd_segment_count(trained):
    trained.append(
        "val.csv", "".join(f"more{index},B,1.{6 + index},2.9,cut,onion\n" for index in range(4))
    )
    extract_detections(trained.config())
    train(trained.config(), "verb")
    expected = read_verb_scores(trained)
    shutil.rmtree(trained.work / "runs/verb/scores")
    trained.run_torchrun("epic-train", "--task", "verb")
    actual = read_verb_scores(trained)
    assert list(actual) == list(expected)
    assert len(expected) == 7
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=1e-5)


@pytest.mark.slow
def test_two_ranks_match_one_rank_with_frozen_batch_norm(extracted):
    settings = "freeze_batch_norm = true\ndropout = 0\nmicro_batch = 1\n"
    extracted.append("epic.toml", settings)
    extracted.run_torchrun("epic-train", "--task", "verb", "--name", "two")
    train(extracted.config(), "verb", "one")
    expected = read_weights(extracted, "one")
    actual = read_weights(extracted, "two")
    assert np.abs(expected["heads.verb.bias"]).max() > 1e-5
    for name in ("heads.verb.bias", "heads.verb.weight"):
        np.testing.assert_allclose(
            actual[name], expected[name], atol=0.02 * np.abs(expected[name]).max()
        )


@pytest.mark.slow
def test_full_size_training_step_stays_below_4_gb(extracted, monkeypatch):
    extracted.edit("train.csv", (extracted.folder / "train.csv").read_text().split("\n", 2)[2], "")
    (extracted.folder / "nouns.txt").write_text("door\nonion")
    # From a weights file, batch norm is frozen at this size, as in a default run. Small residual
    # branches keep the activations in range.
    torch.manual_seed(0)
    state = BACKBONES["resnet50"](3).state_dict()
    state |= {name: value / 10 for name, value in state.items() if name.endswith("bn3.weight")}
    torch.save(state, extracted.folder / "w.pth")
    del state
    config = extracted.config(
        data={"splits": {"train": "train.csv"}, "noun_classes": "nouns.txt"},
        train={"backbone": "resnet50", "weights": "w.pth", "frames": 64, "crop": 224, "epochs": 1},
    )
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # glibc unmaps each freed tensor.
    # Use a new process, or the imports of earlier tests would count towards the 4 GB.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run = pool.submit(train, config, "noun").result()
        usage = pool.submit(resource.getrusage, resource.RUSAGE_SELF).result()
    assert 1024 * usage.ru_maxrss < 4e9
    progress = read_progress(run.folder / "model.safetensors")
    assert progress.step == 1
    assert 0 < progress.history[0]["loss"] < 5
    assert read_weights(extracted, "noun")["heads.noun.bias"][0] > 0


def test_score_only_rejects_changed_classes(trained):
    (trained.folder / "verbs.txt").write_text("wash\ncut\nopen")
    with pytest.raises(EpicError, match=r"has 2 verbs.*have 3.*stored cut, open; current wash"):
        train(trained.config(data={"verb_classes": "verbs.txt"}), "verb", score_only=True)


def test_sigterm_during_validation_loses_no_step(extracted, trained_master, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "score_segments", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert extracted.invoke("epic-train", "--task", "verb").exit_code == 130
    assert read_progress(extracted.work / "runs/verb/checkpoint.safetensors").step == 2
    train(extracted.config(), "verb")
    model_path = "runs/verb/model.safetensors"
    assert read_progress(extracted.work / model_path) == read_progress(
        trained_master.work / model_path
    )
