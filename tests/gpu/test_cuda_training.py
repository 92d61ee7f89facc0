"""Tests that compare training, scoring and prediction on a GPU and on the CPU."""

import shutil

import numpy as np
import pytest
import torch

from epic_common.config import HardwareConfig
from epic_extract.job import extract_embeddings, extract_flow
from epic_train.job import train
from epic_workflow.predict import Predictor
from helpers.encoders import save_encoder
from helpers.projects import read_run_scores

pytestmark = pytest.mark.cuda


def train_and_score(device, project, should_compile=False, **settings):
    """Train a new noun run on `device`, and return its probabilities: (segments, classes)."""
    shutil.rmtree(project.work / "runs", ignore_errors=True)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    settings = {"precision": "fp32", "epochs": 1, "crop": 64, "frames": 8} | settings
    hardware = {"device": device, "workers": 1, "compile": should_compile}
    train(project.config(train=settings, hardware=hardware), "noun")
    assert (torch.cuda.max_memory_allocated() > initial_bytes) == (device == "cuda")
    return np.stack(list(read_run_scores(project, "noun").values()))


@pytest.mark.parametrize(
    "settings",
    [
        *({"fusion": fusion} for fusion in ("none", "concat", "gfa-a", "gfa-b")),
        *({"backbone": backbone} for backbone in ("resnet50", "resnet50-slow", "i3d")),
        {"modality": "flow"},
    ],
    ids=str,
)
def test_cnn_scores_match_cpu(extracted, settings):
    if "modality" in settings:
        extract_flow(extracted.config()).raise_if_failed()
    actual, expected = (
        train_and_score(device, extracted, **settings) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_scores_match_cpu(extracted, precision):
    actual = train_and_score("cuda", extracted, precision=precision)
    np.testing.assert_allclose(actual, train_and_score("cpu", extracted), atol=0.1)


def test_compiled_model_scores_match_cpu(extracted):
    actual = train_and_score("cuda", extracted, should_compile=True, batch_size=6)
    np.testing.assert_allclose(actual, train_and_score("cpu", extracted, batch_size=6), atol=0.01)


@pytest.mark.parametrize("finetune_encoder", [False, True])
def test_encoder_scores_match_cpu(extracted, finetune_encoder):
    save_encoder(extracted.folder / "encoder")
    extracted.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"')
    settings = {"precision": "fp32", "crop": 32, "frames": 2, "finetune_encoder": finetune_encoder}
    if not finetune_encoder:
        extract_embeddings(extracted.config(train=settings)).raise_if_failed()
    actual, expected = (
        train_and_score(device, extracted, **settings) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("fixture_name", ["extracted", "stacked"])
def test_bundle_trained_on_gpu_predicts_same_on_cpu(request, tmp_path, fixture_name):
    project = request.getfixturevalue(fixture_name)
    assert project.invoke("epic", "run", "--device", "cuda").exit_code == 0
    assert project.invoke("epic", "export", tmp_path / "bundle").exit_code == 0
    video_path = min(project.folder.glob("videos/*"))
    actual, expected = (
        Predictor(tmp_path / "bundle", hardware=HardwareConfig(device=device))
        .predict(video_path, [(0.2, 1.2)])
        .segments[0]
        for device in ("cuda", "cpu")
    )
    assert actual.nouns == pytest.approx(expected.nouns, abs=0.03)
    assert actual.verbs == pytest.approx(expected.verbs, abs=0.03)
