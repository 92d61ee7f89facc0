"""Lookup of detectors in mmdetection's zoo. `EPIC_WHOLE_ZOO=1` builds every detector."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_detectors import assert_matches_mmdetection

from epic_common.config import DetectionsConfig
from epic_common.errors import EpicError
from epic_extract import zoo
from epic_extract.detectors import load_detector, mmdet_models
from helpers.detectors import CPU, FRAMES, create_reference_model, detect_frames
from helpers.projects import TINY_DETECTOR

CONFIG_DIRECTORY = Path(zoo.find_package_directory("mmdet")) / ".mim/configs"
IRREGULAR_ENTRIES = {
    "faster-rcnn_r50_fpn_16xb4-1x_objects365v1": "/objects365/",  # Its metafile is a bare list.
    "faster-rcnn_r50_fpn_gn_ws-all_1x_coco": "/gn%2Bws/",  # Alias in an encoded directory.
    "mask-rcnn_r50_fpn_albu-1x_coco": "/albu_example/",  # Listed without a directory.
}


@pytest.mark.parametrize(("name", "url_directory"), IRREGULAR_ENTRIES.items())
def test_irregular_metafile_entry_resolves_to_config_and_weights(name, url_directory):
    assert zoo.get_zoo_entry(name)[0].is_file()
    assert url_directory in zoo.get_weights_url(name)


def test_every_detector_accepted_by_lookup_builds():
    names = [*IRREGULAR_ENTRIES, "mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_lsj-50e_coco"]
    built_names = []
    for name in (
        [path.stem for path in CONFIG_DIRECTORY.glob("*/*.py")]
        if os.getenv("EPIC_WHOLE_ZOO")
        else names
    ):
        try:
            zoo.get_zoo_entry(name)
        except EpicError:
            continue
        mmdet_config = mmdet_models.read_model_config(name)
        # Swin's constructor reads tensor values, which the meta device does not store.
        with torch.device("cpu" if "swin" in name else "meta"):
            assert mmdet_models.build_model(mmdet_config).with_roi_head
        built_names.append(name)
    assert len(built_names) >= len(names)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("retinanet_r50_fpn_1x_coco", "not a two-stage detector"),
        ("sparse-rcnn_r50_fpn_1x_coco", "no final NMS"),
        ("faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco", "compiled operator 'deform_conv_forward'"),
        ("mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco", "requires mmpretrain"),
        ("faster-rcnn_r50_fpn_8xb2-8e_mot20train_test-mot20train", "failed to load"),
    ],
)
def test_check_and_extraction_reject_unsupported_detector(project, name, cause):
    project.edit("epic.toml", "tiny.py", name)
    for command in (("epic", "check"), ("epic-extract", "detections")):
        result = project.invoke(*command)
        assert result.exit_code == 1
        assert cause in result.output


def test_lookup_and_load_reject_head_features_for_unsupported_head():
    name = "crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman"
    with pytest.raises(EpicError, match="unsupported box head"):
        zoo.get_zoo_entry(name, "head")
    with pytest.raises(EpicError, match="unsupported box head"):
        detect_frames(FRAMES[:1], detector=name, weights="random", size=32)


def test_json_config_error_names_invalid_scope(tmp_path):
    (path := tmp_path / "detector.json").write_text('{"model": {"type": "FPN", "_scope_": "x"}}')
    with pytest.raises(EpicError, match="_scope_ is 'x'"):
        mmdet_models.read_model_config(str(path))


def test_zoo_lookup_does_not_import_pytorch():
    script = (
        "import sys; from epic_extract.zoo import get_zoo_entry\n"
        "get_zoo_entry('faster-rcnn_r50_fpn_1x_coco'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


WEIGHT_STANDARDISED_NECK = """
model["neck"] |= dict(conv_cfg=dict(type="{}"), norm_cfg=dict(type="GN", num_groups=4))
"""
GRID_HEAD = """
model["roi_head"] |= dict(
    type="GridRoIHead",
    grid_roi_extractor=dict(
        type="SingleRoIExtractor",
        roi_layer=dict(type="RoIAlign", output_size=14, sampling_ratio=0),
        out_channels=16,
        featmap_strides=[4, 8, 16, 32],
    ),
    grid_head=dict(type="GridHead", num_convs=1, in_channels=16, point_feat_channels=4),
)
"""


@pytest.mark.parametrize(
    "config_patch",
    [
        WEIGHT_STANDARDISED_NECK.format("ConvWS"),
        WEIGHT_STANDARDISED_NECK.format("ConvAWS"),
        "model['neck']['norm_cfg'] = dict(type='MMSyncBN')",
        GRID_HEAD,
    ],
    ids=["ConvWS", "ConvAWS", "MMSyncBN", "GridHead"],
)
def test_uncommon_layer_types_match_mmdetection(tmp_path, config_patch):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR + config_patch)
    settings = {"detector": str(tmp_path / "tiny.py"), "weights": str(tmp_path / "w.pth")}
    model = create_reference_model(settings["detector"], 120, settings["weights"])

    def clip_boxes(_model, _inputs, samples):  # Grid R-CNN's built-in clipping has no effect.
        boxes = samples[0].pred_instances.bboxes
        boxes.copy_(boxes.clamp(min=0).minimum(torch.tensor([150, 90] * 2)))

    model.register_forward_hook(clip_boxes)
    detections = detect_frames(FRAMES[:1], **settings, size=120, score_threshold=0)
    assert detections.count.tolist() == [10]
    assert_matches_mmdetection(model, FRAMES[:1], detections)


@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [((16, 4096), (1, 107)), ((4096, 16), (107, 1)), ((1, 1), (64, 64))],
)
def test_detector_accepts_extreme_frame_shapes(tmp_path, shape, expected_shape):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR)
    config = DetectionsConfig(detector=str(tmp_path / "tiny.py"), weights="random", size=64)
    detector = load_detector(config, ("backbone", "head"), CPU)
    frame = detector.prepare(np.resize(FRAMES[0], (*shape, 3)))
    assert frame.shape == (*expected_shape, 3)
    detections = detector.detect_objects(torch.from_numpy(frame)[None])
    assert all(
        tensor.isfinite().all() for tensor in (detections.boxes, *detections.features.values())
    )
