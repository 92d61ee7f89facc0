"""Videos with extreme aspect ratios and sizes."""

import numpy as np
import pytest
import torch

from epic_common.config import DetectionsConfig
from epic_common.video.pixels import FrameConverter
from epic_common.video.reader import VideoReader
from epic_extract.detectors.hugging_face import HuggingFaceDetector
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")

SHAPES = [(16, 4096), (4096, 16), (2, 2), (47, 65), (32, 8192)]


def write_textured_video(path, shape):
    return write_video(path, steady(10, 0.5), lambda _: texture(*shape), pixel_format="yuv444p")


@pytest.mark.parametrize("shape", SHAPES)
def test_stored_size_is_even_and_within_half_the_width_limit(tmp_path, shape):
    with VideoReader(write_textured_video(tmp_path / "v.mp4", shape)) as reader:
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
        width, height = converter.fit_size(256)
        stored_frame = converter.to_yuv(reader.first_frame, width, height)
    assert (stored_frame.width % 2, stored_frame.height % 2) == (0, 0)
    assert width / height == pytest.approx(shape[1] / shape[0], rel=0.05)
    assert 2 * width <= 8192


def test_hugging_face_detector_accepts_any_frame_shape(tmp_path):
    import transformers

    backbone = transformers.ResNetConfig(hidden_sizes=[32] * 4, depths=[1] * 4, embedding_size=8)
    model_config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1
    )
    transformers.DetrForObjectDetection(model_config).save_pretrained(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    config = DetectionsConfig(detector=str(tmp_path), size=64, score_threshold=0)
    detector = HuggingFaceDetector(config, ("backbone",), torch.device("cpu"))
    for shape in SHAPES:
        detections = detector.detect_objects(
            torch.from_numpy(detector.prepare(texture(*shape))[None])
        )
        assert np.isfinite(detections.features["backbone"]).all()


@pytest.mark.slow
def test_check_run_and_predict_accept_extreme_frame_shapes(project):
    project.edit("epic.toml", "epochs = 2", "epochs = 1")
    for index, shape in enumerate(SHAPES):
        write_textured_video(project.folder / f"videos/X{index}.mp4", shape)
        project.append("train.csv", f"X{index}_1,X{index},0,0.4,cut,door\n")
    for command in (["check", "--deep"], ["run"], ["predict", project.folder / "videos/X0.mp4"]):
        result = project.invoke("epic", *command)
        assert result.exit_code == 0, result.output
