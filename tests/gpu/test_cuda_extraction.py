"""Tests that compare each detector, encoder and store on a GPU and on the CPU."""

import shutil

import numpy as np
import pytest
import torch

from epic_common.video import read_frames
from epic_extract.job import extract_clips, extract_detections, extract_embeddings
from helpers.detectors import (
    FRAMES,
    assert_equal_to_fp32,
    create_reference_model,
    detect_frames,
    save_hub_detector,
)
from helpers.encoders import read_embedding_rows, save_encoder
from helpers.projects import TINY_DETECTOR, read_h5
from helpers.videos import texture

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
DATASET_NAMES = ("count", "boxes", "scores", "labels", "features")


def assert_same_detections(**settings):
    """Assert that the detector with `settings` gives the same output on the GPU and the CPU."""
    expected = detect_frames(FRAMES, score_threshold=0, **settings)
    actual = detect_frames(FRAMES, score_threshold=0, device=CUDA, **settings)
    assert actual.boxes.is_cuda
    assert expected.count.min() >= 3
    torch.testing.assert_close(
        vars(actual), vars(expected), atol=1e-3, rtol=1e-3, check_device=False
    )


@pytest.mark.parametrize(
    "name", ["tiny.py", "faster-rcnn_x101-64x4d_fpn_ms-3x_coco", "cascade-rcnn_r50_fpn_1x_coco"]
)
def test_two_stage_detector_matches_cpu(tmp_path, name):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR)
    name = str(tmp_path / name) if name == "tiny.py" else name
    create_reference_model(name, 120, tmp_path / "w.pth")
    assert_same_detections(detector=name, weights=str(tmp_path / "w.pth"), size=120)


def test_default_precision_matches_fp32(tmp_path):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR)
    settings = {
        "detector": str(tmp_path / "tiny.py"),
        "weights": str(tmp_path / "w.pth"),
        "size": 120,
    }
    frames = [texture(90, 150, seed) for seed in range(50)]
    assert_equal_to_fp32(frames, settings, precision="auto", device=CUDA)


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr", "RTDetr"])
def test_query_based_detector_matches_cpu(tmp_path, family):
    save_hub_detector(tmp_path, family)
    assert_same_detections(detector=str(tmp_path), size=96)


def test_detection_cache_matches_cpu(project):
    create_reference_model(str(project.folder / "tiny.py"), 64, weights := project.folder / "w.pth")
    settings = {"weights": str(weights), "precision": "fp32"}
    caches = []
    for device in ("cpu", "cuda"):
        shutil.rmtree(project.work, ignore_errors=True)
        config = project.config(detections=settings, hardware={"device": device})
        extract_detections(config).raise_if_failed()
        arrays = [read_h5(project.find_detection_cache(video_id)) for video_id in "ABC"]
        caches.append([{name: datasets[name] for name in DATASET_NAMES} for datasets in arrays])
    assert caches[0][0]["count"].min() > 0
    torch.testing.assert_close(*caches, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", ["VJEPA2", "VideoMAE", "Timesformer"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.03)])
def test_embedding_cache_matches_cpu(project, family, precision, tolerance):
    save_encoder(project.folder / "encoder", family)
    project.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"\nfusion = "none"')
    caches = []
    for device, device_precision in (("cpu", "fp32"), ("cuda", precision)):
        shutil.rmtree(project.work, ignore_errors=True)
        config = project.config(train={"precision": device_precision}, hardware={"device": device})
        extract_embeddings(config).raise_if_failed()
        caches.append(np.stack(list(read_embedding_rows(project, "A").values())).astype(float))
    assert np.linalg.norm(caches[1] - caches[0]) < tolerance * np.linalg.norm(caches[0])


def test_nvdec_clip_store_matches_cpu_decoding(project):
    decoded_clips = []
    for use_nvdec in (False, True):
        shutil.rmtree(project.work, ignore_errors=True)
        extract_clips(project.config(hardware={"nvdec": use_nvdec})).raise_if_failed()
        decoded_clips.append(
            read_frames(project.work / "clips/A.mp4", np.arange(100) / 30).astype(int)
        )
    assert np.abs(decoded_clips[1] - decoded_clips[0]).mean(axis=(1, 2, 3)).max() < 2


@pytest.mark.parametrize("family", ["Siglip", "Dinov2"])
def test_image_encoder_matches_cpu(stacked, family):
    if family == "Dinov2":
        shutil.rmtree(stacked.folder / "images")
        save_encoder(stacked.folder / "images", family)
    caches = []
    for device, precision in (("cpu", "fp32"), ("cuda", "auto")):
        shutil.rmtree(stacked.work / "embeddings")
        config = stacked.config(train={"precision": precision}, hardware={"device": device})
        extract_embeddings(config).raise_if_failed()
        caches.append(
            np.stack(list(read_embedding_rows(stacked, "P0_0", "images*").values())).astype(float)
        )
    assert np.linalg.norm(caches[1] - caches[0]) < 0.01 * np.linalg.norm(caches[0])
