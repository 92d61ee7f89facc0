"""Tests of Hugging Face video encoders, with a tiny seeded model of each family."""

import shutil

import numpy as np
import pytest
import torch

from epic_common.errors import EpicError
from epic_common.video import read_frames
from epic_extract.job import extract_detections, extract_embeddings
from epic_train.engine.checkpoints import read_progress
from epic_train.job import train
from epic_workflow.predict import Predictor
from helpers.encoders import NORMALISATION, read_embedding_rows, save_encoder, save_family
from helpers.projects import read_run_scores
from helpers.training import read_weights


@pytest.fixture
def encoder_project(extracted):
    """An extracted project whose backbone is a tiny frozen V-JEPA 2 encoder."""
    save_encoder(extracted.folder / "encoder")
    extracted.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"\nlearning_rate = 0.02')
    return extracted


@pytest.mark.parametrize("family", ["VJEPA2", "VideoMAE", "Timesformer"])
def test_cached_row_matches_mean_token_of_reference_model(encoder_project, family):
    # The saved config has crop_size = 256, while the reference model has the actual 32.
    reference = save_encoder(encoder_project.folder / "encoder", family, crop_size=32)
    encoder_project.edit("encoder/config.json", '"crop_size": 32', '"crop_size": 256')
    extract_embeddings(encoder_project.config(train={"crop_scale": [0.5, 0.5]})).raise_if_failed()
    rows = read_embedding_rows(encoder_project, "B")
    assert list(rows) == [(0, 0.3), (0.4, 0.8), (1.2, 1.6), (1.8, 2.2), (2.2, 2.6)]
    frames = read_frames(encoder_project.work / "clips/B.mp4", [1.3, 1.5])[:, 16:48, 32:64] / 255
    pixels = (frames - NORMALISATION["image_mean"]) / NORMALISATION["image_std"]
    with torch.no_grad():
        output = reference(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)[None])
    expected = output.last_hidden_state.mean(dim=1)[0].numpy()
    errors = {
        span: np.linalg.norm(row - expected) / np.linalg.norm(expected)
        for span, row in rows.items()
    }
    assert errors.pop((1.2, 1.6)) < min(0.05, min(errors.values()) / 2)


def test_fusions_train_without_videos_and_predictions_match_scores(encoder_project, tmp_path):
    with pytest.raises(EpicError, match="Run `epic-extract embeddings`"):
        train(encoder_project.config(), "verb")
    assert "embeddings (encoder" in encoder_project.invoke("epic", "run", "--dry-run").stdout
    assert encoder_project.invoke("epic-extract", "embeddings").exit_code == 0
    video_path = shutil.move(encoder_project.folder / "videos/B.mp4", tmp_path / "B.mp4")
    for task, fusion in {"verb": "none", "noun": "gfa-a"}.items():
        run = train(encoder_project.config(train={"fusion": fusion, "epochs": 20}), task)
        assert run.accuracy["val"]["top1"] == 100
    assert len(read_weights(encoder_project, "noun")) == 6
    assert encoder_project.invoke("epic", "export", tmp_path / "bundle").exit_code == 0
    for source in (encoder_project.config(), tmp_path / "bundle"):
        (segment,) = Predictor(source, cache=False).predict(video_path, [(1.8, 2.6)]).segments
        expected = dict(
            zip(["door", "onion"], read_run_scores(encoder_project, "noun")["B2"], strict=True)
        )
        assert segment.nouns == pytest.approx(expected, abs=1e-5)


def test_cached_view_has_objects_of_its_window(encoder_project):
    from epic_common.stores.runs import read_run_record
    from epic_train.data.loader import BatchLoader
    from epic_train.data.samples import Sample, SampleReader
    from epic_train.engine.device_context import open_device_context
    from helpers.training import open_split_reader

    extract_embeddings(config := encoder_project.config())
    record = read_run_record(train(config, "verb").folder / "model.safetensors")
    reader, run = open_split_reader(config)
    loader = BatchLoader(
        reader, record, open_device_context(config.hardware, run), reads_boxes=False
    )
    (batch,) = loader.iter_batches([[Sample(3, 0.4, 1), Sample(3, 0.6, 1), Sample(0, 1, 1)]])
    assert torch.equal(
        batch.objects.max(),
        SampleReader(reader)[[Sample(3, 0, 1), Sample(3, 1, 1), Sample(0, 1, 1)]].objects.max(),
    )
    expected = [
        read_embedding_rows(encoder_project, video_id)[span]
        for video_id, span in [("B", (0.4, 0.8)), ("B", (1.2, 1.6)), ("A", (0, 0.3))]
    ]
    np.testing.assert_array_equal(batch.clips[:, 0], expected)


def test_extraction_encodes_only_new_views_and_changed_videos(encoder_project):
    extract_embeddings(encoder_project.config())
    original_rows = read_embedding_rows(encoder_project, "B")
    encoder_project.append("val.csv", "B9,B,2,2.3,cut,onion\n")
    with pytest.raises(EpicError, match="embeddings do not cover segment B9"):
        train(encoder_project.config(), "verb")
    assert extract_embeddings(encoder_project.config()).finished == ["B"]
    updated_rows = read_embedding_rows(encoder_project, "B")
    assert updated_rows.keys() - original_rows.keys() == {(2, 2.3)}
    assert all((updated_rows[span] == row).all() for span, row in original_rows.items())
    encoder_project.write_scene("B", seed=8)
    assert extract_embeddings(encoder_project.config()).finished == ["B"]
    assert (read_embedding_rows(encoder_project, "B")[0, 0.3] != original_rows[0, 0.3]).any()


@pytest.mark.parametrize("family", ["videomae", "timesformer", "xclip"])
def test_finetuning_reduces_loss_for_each_family(encoder_project, family):
    save_family(encoder_project.folder / "encoder", family)
    run = train(encoder_project.config(train={"finetune_encoder": True, "epochs": 6}), "verb")
    first_epoch, *_, last_epoch = read_progress(run.folder / "model.safetensors").history
    assert last_epoch["loss"] < first_epoch["loss"]


def test_finetuned_encoder_updates_and_predicts_without_source_files(encoder_project):
    from safetensors.numpy import load_file

    encoder_project.edit(
        "val.csv", "A2,A,", "A2,D,"
    )  # In a shared video, training segments would truncate the window of A2.
    encoder_project.write_scene("D", 3)
    extract_detections(encoder_project.config())
    train(encoder_project.config(train={"finetune_encoder": True}), "verb")
    name = "embeddings.patch_embeddings.proj.weight"
    initial_weight = load_file(encoder_project.folder / "encoder/model.safetensors")[
        f"encoder.{name}"
    ]
    max_change = np.abs(
        read_weights(encoder_project)[f"backbone.body.{name}"] - initial_weight
    ).max()
    assert 0 < max_change < 0.1 * np.abs(initial_weight).max()
    shutil.rmtree(encoder_project.folder / "encoder")
    config = encoder_project.config(train={"backbone": "resnet18"})
    (segment,) = (
        Predictor(config).predict(encoder_project.folder / "videos/D.mp4", [(1.8, 2.6)]).segments
    )
    assert segment.verbs["cut"] == pytest.approx(
        read_run_scores(encoder_project, "verb")["A2"][0], abs=1e-5
    )


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("VJEPA2", {"crop": 40}, "multiple of 16"),
        ("VideoMAE", {"frames": 4}, "requires frames = 2 and crop = 32"),
        ("ViT", {}, "is a vit model"),
        ("VJEPA2", {"modality": "flow"}, 'requires modality = "rgb"'),
        ("VJEPA2", {"weights": "mine.pth"}, "includes its weights"),
        ("VJEPA2", {"backbone": "resnet34"}, "expected one of resnet50"),
        ("VJEPA2", {"backbone": "resnet18"}, "No run has a frozen encoder"),
    ],
)
def test_extraction_rejects_unsupported_encoder_settings(
    encoder_project, family, settings, message
):
    save_encoder(encoder_project.folder / "encoder", family)
    with pytest.raises(EpicError, match=message):
        extract_embeddings(encoder_project.config(train=settings))
