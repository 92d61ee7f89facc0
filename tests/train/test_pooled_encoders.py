"""Tests of trained poolers and image encoders against the models in transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torchvision.transforms.v2.functional import center_crop

from epic_common.errors import EpicError
from epic_common.models.class_names import embed_names
from epic_common.models.encoders import describe_encoder, load_encoder
from epic_common.sampling import FrameSampler
from epic_common.segments import Segment
from epic_common.video import read_frames
from epic_extract.job import extract_embeddings
from helpers.encoders import (
    NORMALISATION,
    read_embedding_rows,
    save_encoder,
    save_siglip,
    save_xclip,
)


def configure_branch(project, settings):
    """Replace the project's network with a stack of one branch, "b", and return its config."""
    path = project.folder / "epic.toml"
    path.write_text(path.read_text().partition("[train]")[0])
    project.append("epic.toml", '[train]\nfusion = "stack"\nprecision = "fp32"\n')
    project.append("epic.toml", f'[train.branches.b]\nbackbone = "encoder"\ncrop = 32\n{settings}')
    return project.config().train


@pytest.mark.parametrize("family", ["Siglip", "Dinov2"])
def test_embedding_row_equals_pooler_output_of_whole_frame(project, family):
    directory = project.folder / "encoder"
    model = (
        save_siglip(directory).vision_model
        if family == "Siglip"
        else save_encoder(directory, family)
    )
    configure_branch(project, "fps = 2\nwhole_frame = true")
    extract_embeddings(project.config()).raise_if_failed()
    for video_id in "BC":  # One is landscape, and one is portrait.
        rows = read_embedding_rows(project, video_id)
        assert list(rows) == [(time, time) for time in (0, 0.5, 1, 1.5, 2, 2.5)]
        frame = read_frames(project.work / f"clips/{video_id}.mp4", [1.5]) / 255
        pixels = torch.tensor((frame - NORMALISATION["image_mean"]) / NORMALISATION["image_std"])
        resized_pixels = functional.interpolate(
            pixels.float().permute(0, 3, 1, 2), 32, mode="bilinear", antialias=True
        )
        expected = model(resized_pixels).pooler_output[0].detach().numpy()
        errors = {span: np.linalg.norm(row - expected) for span, row in rows.items()}
        assert errors.pop((1.5, 1.5)) < min(errors.values()) / 2


@pytest.mark.parametrize("use_whole_frame", [True, False])
def test_from_video_embedding_matches_transformers_preprocessing(project, use_whole_frame):
    model = save_siglip(project.folder / "encoder").vision_model
    setting = "whole_frame = true" if use_whole_frame else "crop_scale = 0.5"
    configure_branch(project, f"fps = 2\nfrom_video = true\n{setting}")
    extract_embeddings(project.config()).raise_if_failed()
    size = {"height": 32, "width": 32}
    processor = transformers.SiglipImageProcessor(size=size, resample=2, **NORMALISATION)
    for video_id in "BC":
        rows = read_embedding_rows(project, video_id)
        (path,) = project.folder.glob(f"videos/**/{video_id}.*")
        frames = torch.from_numpy(read_frames(path, [time for time, _ in rows])).movedim(3, 1)
        cropped_frames = (
            frames if use_whole_frame else center_crop(frames, min(frames.shape[2:]) // 2)
        )
        expected = model(
            **processor(list(cropped_frames), return_tensors="pt")
        ).pooler_output.detach()
        np.testing.assert_allclose(np.stack(list(rows.values())), expected, atol=5e-3)


def test_cached_rows_stay_valid_without_video_and_new_rows_fail(project):
    save_siglip(project.folder / "encoder")
    configure_branch(project, "fps = 2\nfrom_video = true")
    extract_embeddings(project.config()).raise_if_failed()
    shutil.rmtree(project.folder / "videos")
    extract_embeddings(project.config()).raise_if_failed()
    project.edit("epic.toml", "fps = 2\nfrom", "fps = 3\nfrom")
    assert "encode step requires more frames" in extract_embeddings(project.config()).failed["B"]


def test_video_pooler_output_reproduces_checkpoint_logits(project):
    model_class = "AutoModelForVideoClassification"
    model = save_encoder(project.folder / "encoder", auto_class=model_class, crop_size=32)
    spec = configure_branch(project, "frames = 4").features["b"]
    clips = torch.randn(3, 3, 4, 32, 32)
    clips[1] = clips[1, :, :1]
    with torch.no_grad():
        actual = model.classifier(load_encoder(spec, describe_encoder(spec))(clips)[:, 0])
        torch.testing.assert_close(actual[::2], model(clips[::2].transpose(1, 2)).logits)
        still_logits = model(clips[1:2, :, :2].transpose(1, 2)).logits
    torch.testing.assert_close(actual[1:2], still_logits, atol=1e-4, rtol=1e-4)


def test_xclip_pooler_equals_transformers_video_features(project):
    model = save_xclip(project.folder / "encoder")
    spec = configure_branch(project, "frames = 2").features["b"]
    clips = torch.randn(3, 3, 2, 32, 32)
    with torch.no_grad():
        expected = model.get_video_features(clips.transpose(1, 2)).pooler_output
        actual = load_encoder(spec, describe_encoder(spec))(clips)
    torch.testing.assert_close(actual, expected[:, None])


def test_class_name_embedding_is_mean_of_caption_embeddings(project):
    model = save_siglip(project.folder / "encoder")
    spec = configure_branch(project, "fps = 1\nclass_names = true").text_encoders["b"]
    names = {"noun": ["Board:chopping", "chopping_board", "leek"]}
    actual = embed_names(project.work, spec, "", names)["noun"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.folder / "encoder")
    texts = ["leek", "a photo of leek.", "a hand holding leek."]
    tokens = tokenizer(texts, padding="max_length", max_length=24, return_tensors="pt").input_ids
    caption_embeddings = functional.normalize(model.text_model(tokens).pooler_output)
    torch.testing.assert_close(
        actual[2], functional.normalize(caption_embeddings.mean(dim=0), dim=0)
    )
    torch.testing.assert_close(actual[0], actual[1])
    assert not torch.allclose(actual[0], actual[2], atol=1e-3)


def test_class_name_embeddings_are_cached_per_encoder(project, monkeypatch):
    model = save_siglip(project.folder / "encoder")
    spec = configure_branch(project, "fps = 1\nclass_names = true").text_encoders["b"]

    def embed_nouns(*class_names):
        return embed_names(project.work, spec, "", {"noun": class_names})["noun"]

    single_embedding = embed_nouns("leek")
    pair_embeddings = embed_nouns("rice", "leek")
    assert torch.equal(single_embedding[0], pair_embeddings[1])
    with monkeypatch.context() as patch:
        patch.delattr(transformers.SiglipTextModel, "forward")
        assert torch.equal(embed_nouns("leek", "rice"), pair_embeddings.flip(0))
    (cache,) = (project.work / "class_names").iterdir()
    cache.write_bytes(cache.read_bytes()[:100])
    torch.testing.assert_close(embed_nouns("leek"), single_embedding)
    model.text_model.head.weight.data.neg_()
    model.save_pretrained(project.folder / "encoder")
    assert not torch.allclose(embed_nouns("leek"), single_embedding, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("VJEPA2", "", 'no trained pooler. Set pooling = "mean"'),
        ("VJEPA2", 'fps = 1\npooling = "mean"', "Replace `fps` with `frames`"),
        ("Dinov2", "fps = 1\nclass_names = true", "has no text model"),
    ],
)
def test_unsupported_encoder_setting_is_rejected_before_extraction(
    project, family, settings, message
):
    save_encoder(project.folder / "encoder", family)
    configure_branch(project, settings)
    result = project.invoke("epic", "run")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (project.work / "clips").exists()


@pytest.mark.parametrize("setting", ["context = 2", "fixed_grid = true"])
def test_frame_settings_require_fps(project, setting):
    save_siglip(project.folder / "encoder")
    with pytest.raises(EpicError, match="requires `fps`"):
        configure_branch(project, setting)


@given(st.integers(0, 79), st.integers(1, 40), st.sampled_from([0.5, 1, 4]), st.integers(0, 3))
def test_frame_sampler_returns_ticks_in_segment_and_context_or_centre(
    start, duration, fps, context
):
    segment = Segment("s", "v", "", start / 8, min(start + duration, 80) / 8, 0, 0)
    ticks = [index / fps for index in range(int(10 * fps))]
    expected = [time for time in ticks if segment.start - context <= time < segment.stop + context]
    actual = [time for time, _ in FrameSampler(fps, context).sample_spans(segment, 10)]
    assert actual == pytest.approx(expected or [(segment.start + segment.stop) / 2])
