"""Parity of both detector back ends with inference in mmdetection and transformers."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from epic_common.config import DEFAULT_DETECTOR, DetectionsConfig
from epic_common.errors import EpicError
from epic_common.video import read_frames
from epic_extract.detectors import inference_optimization, load_detector
from epic_extract.detectors.inference_optimization import create_probe_image, fold_batch_norms
from epic_extract.detectors.portable import save_detector
from epic_extract.detectors.roi_pooling import compute_pyramid_roi_align
from helpers.detectors import (
    CPU,
    FRAMES,
    assert_equal_to_fp32,
    create_reference_model,
    detect_frames,
    save_hub_detector,
)
from helpers.projects import TINY_DETECTOR
from helpers.videos import texture


def assert_matches_mmdetection(model, frames, detections):
    """Assert that `detections` equal the top 10 boxes of mmdetection's `model` on `frames`."""
    from mmdet.apis import inference_detector

    for index, frame in enumerate(frames):
        expected = inference_detector(model, frame[..., ::-1].copy()).pred_instances[:10]
        box_count = int(detections.count[index])
        assert box_count == len(expected)
        height, width, _ = frame.shape
        boxes = detections.boxes[index, :box_count] * torch.tensor([width, height] * 2)
        torch.testing.assert_close(boxes, expected.bboxes, atol=0.5, rtol=0)
        torch.testing.assert_close(
            detections.scores[index, :box_count], expected.scores, atol=1e-3, rtol=0
        )
        assert detections.labels[index, :box_count].tolist() == expected.labels.tolist()


@pytest.fixture
def tiny_settings(tmp_path):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR)
    return {"detector": str(tmp_path / "tiny.py"), "weights": str(tmp_path / "w.pth"), "size": 120}


@pytest.mark.slow
def test_default_detector_matches_mmdetection_at_full_size(shared, tmp_path):
    frames = list(read_frames(shared / "kitchens/videos/K08.mp4", [3]))
    model = create_reference_model(DEFAULT_DETECTOR, 800, tmp_path / "w.pth")
    detections = detect_frames(frames, weights=str(tmp_path / "w.pth"), score_threshold=0)
    assert detections.count.tolist() == [10]
    assert detections.scores[0, 0] - detections.scores[0, 9] > 0.01
    assert [detections.features[feature_kind].shape for feature_kind in ("backbone", "head")] == [
        (1, 10, 2048),
        (1, 10, 1024),
    ]
    assert_matches_mmdetection(model, frames, detections)


@pytest.mark.parametrize(
    "config_patch",
    [
        "",
        "model['roi_head']['bbox_head']['reg_class_agnostic'] = True",
        "model['test_cfg']['rcnn'] = dict(max_per_img=3)",
        "model['data_preprocessor'] = dict(bgr_to_rgb=False, mean=[9, 120, 150], std=[50, 60, 9])",
        "model['test_cfg']['rcnn'] = dict(nms=dict(class_agnostic=True))",
    ],
)
def test_batched_detection_matches_per_image_mmdetection(tiny_settings, tmp_path, config_patch):
    (tmp_path / "tiny.py").write_text(TINY_DETECTOR + config_patch)
    model = create_reference_model(tiny_settings["detector"], 120, tiny_settings["weights"])
    detections = detect_frames(FRAMES, **tiny_settings, score_threshold=0)
    assert detections.count.min() >= 3
    assert_matches_mmdetection(model, FRAMES, detections)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cascade-mask-rcnn_r50_fpn_1x_coco", "mask-rcnn_r50_fpn_1x_coco"])
def test_mask_and_cascade_detectors_match_mmdetection_and_export(tmp_path, name):
    model = create_reference_model(name, 64, tmp_path / "w.pth")
    mask_weights = {"roi_head.mask_head.conv_logits.weight": torch.zeros(1)}
    torch.save(model.state_dict() | mask_weights, tmp_path / "w.pth")
    detections = detect_frames(
        FRAMES[:2], detector=name, weights=str(tmp_path / "w.pth"), size=64, score_threshold=0
    )
    assert detections.count.tolist() == [10, 10]
    assert_matches_mmdetection(model, FRAMES[:2], detections)
    config = DetectionsConfig(detector=name, weights=str(tmp_path / "w.pth"))
    config_path, weights = map(str, save_detector(config, "", tmp_path / "exported"))
    exported_detections = detect_frames(
        FRAMES[:2], detector=config_path, weights=weights, size=64, score_threshold=0
    )
    torch.testing.assert_close(exported_detections.features, detections.features)


@pytest.mark.parametrize("box_count", [0, 1, 10])
def test_feature_rows_equal_roi_align_of_final_boxes(tiny_settings, box_count):
    model = create_reference_model(tiny_settings["detector"], 96, tiny_settings["weights"])
    frame = texture(96, 160)
    settings = tiny_settings | {"size": 96}
    top_scores = detect_frames([frame], **settings, score_threshold=0).scores[0].tolist()
    threshold = {0: (top_scores[0] + 1) / 2, 1: (top_scores[0] + top_scores[1]) / 2, 10: 0}[
        box_count
    ]
    detections = detect_frames([frame], **settings, score_threshold=threshold)
    assert detections.count.tolist() == [box_count]
    boxes = detections.boxes[0, :box_count] * torch.tensor([160, 96] * 2)
    with torch.no_grad():
        bgr = torch.from_numpy(frame).permute(2, 0, 1).flip(0)
        feature_maps = model.backbone(model.data_preprocessor({"inputs": [bgr]})["inputs"])
        backbone_features = roi_align(feature_maps[-1], [boxes], 7, 1 / 32, aligned=True).mean(
            dim=(2, 3)
        )
        rois = torch.nn.functional.pad(boxes, (1, 0))
        head_features = model.roi_head.bbox_roi_extractor(
            model.neck(feature_maps)[:4], rois
        ).flatten(1)
        for layer in model.roi_head.bbox_head.shared_fcs:
            head_features = layer(head_features).relu()
    for feature_kind, expected in {"backbone": backbone_features, "head": head_features}.items():
        torch.testing.assert_close(
            detections.features[feature_kind][0, :box_count], expected, atol=1e-4, rtol=1e-3
        )
        assert not detections.features[feature_kind][0, box_count:].any()


@pytest.mark.slow
def test_fp16_matches_fp32_on_real_frames(tiny_settings, shared):
    video_paths = sorted(shared.glob("kitchens/videos/*"))
    frames = [
        frame
        for video_path in video_paths
        for frame in read_frames(video_path, [0.5, 2, 4, 5, 7, 9])
    ]
    assert_equal_to_fp32(frames, tiny_settings, precision="fp16")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16)]
)
def test_cpu_detector_uses_bf16_only_when_configured(tiny_settings, monkeypatch, precision, dtype):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    detections = detect_frames(
        FRAMES[:1], ("head",), **tiny_settings | {"weights": "random"}, precision=precision
    )
    assert (detections.features["head"].dtype, detections.boxes.dtype) == (dtype, torch.float32)


@pytest.mark.network
@pytest.mark.slow
def test_fp32_stem_reduces_detr_bf16_error(monkeypatch):
    frame = 160 + FRAMES[0] // 8  # Low contrast, where the rounding error is largest.

    def compute_feature_map(precision):
        config = DetectionsConfig(detector="facebook/detr-resnet-50", size=192, precision=precision)
        detector = load_detector(config, ("backbone",), CPU)
        detector.detect_objects(torch.from_numpy(detector.prepare(frame))[None])
        return detector._last_feature_map

    fp32_map = compute_feature_map("fp32")
    bf16_map = compute_feature_map("bf16")
    monkeypatch.setattr(inference_optimization, "_set_stem_to_fp32", lambda *_: None)
    assert bf16_map.dtype == torch.bfloat16
    assert (bf16_map - fp32_map).norm() < 0.6 * (compute_feature_map("bf16") - fp32_map).norm()


@pytest.mark.network
def test_pretrained_detr_matches_transformers():
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    name = "facebook/detr-resnet-50"
    size = {"shortest_edge": 192, "longest_edge": 320}
    detections = detect_frames(FRAMES[:2], detector=name, size=192, score_threshold=0)
    processor = AutoImageProcessor.from_pretrained(name, size=size)
    model = AutoModelForObjectDetection.from_pretrained(name).eval()
    inputs = processor(images=FRAMES[:2], return_tensors="pt")
    with torch.no_grad():
        output = model(**inputs)
        feature_map = model.model.backbone(inputs["pixel_values"], inputs["pixel_mask"])[-1][0]
    for index, result in enumerate(processor.post_process_object_detection(output, threshold=0)):
        top_indices = result["scores"].argsort(descending=True)[:10]
        boxes = result["boxes"][top_indices].clamp(0, 1)
        tolerances = {"atol": 2e-3, "rtol": 1e-3}
        torch.testing.assert_close(
            detections.scores[index], result["scores"][top_indices], **tolerances
        )
        torch.testing.assert_close(detections.boxes[index], boxes, **tolerances)
        assert detections.labels[index].tolist() == result["labels"][top_indices].tolist()
        torch.testing.assert_close(
            detections.features["head"][index],
            output.last_hidden_state[index, top_indices],
            **tolerances,
        )
        pixel_boxes = boxes * torch.tensor([320, 192] * 2)
        pooled_features = roi_align(
            feature_map[index, None], [pixel_boxes], 7, 1 / 32, aligned=True
        ).mean(dim=(2, 3))
        torch.testing.assert_close(
            detections.features["backbone"][index], pooled_features, **tolerances
        )


@pytest.mark.parametrize("family", ["ConditionalDetr", "RTDetr"])
def test_sigmoid_scored_detectors_match_transformers(tmp_path, family):
    model, processor = save_hub_detector(tmp_path, family)
    detections = detect_frames(FRAMES[:1], detector=str(tmp_path), size=96, score_threshold=0)
    with torch.no_grad():
        output = model(**processor(images=FRAMES[0], return_tensors="pt"))
    (result,) = processor.post_process_object_detection(output, threshold=0)
    torch.testing.assert_close(detections.scores[0], result["scores"][:10], atol=1e-4, rtol=1e-3)
    assert detections.labels[0].tolist() == result["labels"][:10].tolist()
    assert detections.features["backbone"].shape == (1, 10, 32)


@given(st.integers(0, 999))
def test_pyramid_roi_align_matches_torchvision(seed):
    torch.manual_seed(seed)
    pyramid = [torch.randn(2, 3, 40, 56), torch.randn(2, 3, 10, 14)]
    strides = [4, 16]
    # The boxes include out-of-bounds ones, empty ones, and ones on cell boundaries.
    top_left = torch.rand(30, 2) * 240 - 20
    corners = torch.cat([top_left, top_left + torch.rand(30, 2) ** 3 * 300], dim=1)
    corners[:10] = (corners[:10] / 14).round() * 14 + 2
    corners[10] = 0
    rois = torch.cat([torch.randint(2, (30, 1)), corners], dim=1)
    levels = torch.randint(2, (30,))
    expected = [
        roi_align(pyramid[level], roi[None], 7, 1 / strides[level], aligned=True)
        for roi, level in zip(rois, levels.tolist(), strict=True)
    ]
    pooled_features = compute_pyramid_roi_align(pyramid, strides, rois, levels, 7)
    torch.testing.assert_close(pooled_features, torch.cat(expected), atol=1e-4, rtol=0)


def test_batch_norm_is_folded_only_if_output_is_preserved():
    class Shortcut(torch.nn.Sequential):
        def forward(self, image):
            return self[1](features := self[0](image)) + features

    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
    layers[1].running_mean += 1
    sequential_network = torch.nn.Sequential(*layers).eval()
    shortcut_network = Shortcut(*layers).eval()
    folded_network = fold_batch_norms(
        sequential_network, lambda network: network(create_probe_image())
    )
    assert isinstance(folded_network[1], torch.nn.Identity)
    torch.testing.assert_close(
        folded_network(create_probe_image() * 2), sequential_network(create_probe_image() * 2)
    )
    assert (
        fold_batch_norms(shortcut_network, lambda network: network(create_probe_image()))
        is shortcut_network
    )


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        ("faster-rcnn_r50_fpn_1x_cocoa", "Did you mean 'faster-rcnn_r50_fpn_1x_coco'"),
        ("retinanet_r50_fpn_1x_coco", "not a two-stage detector"),
        ("faster-rcnn_r50_fpn_soft-nms_1x_coco", "compiled operator 'softnms'"),
    ],
)
def test_unsupported_detector_raises_error_with_cause(detector, message):
    with pytest.raises(EpicError, match=message):
        detect_frames(FRAMES[:1], detector=detector, weights="random", size=32, score_threshold=0)


def test_load_detector_rejects_mismatched_weights(tiny_settings):
    torch.save({"backbone.conv1.weight": torch.zeros(1)}, tiny_settings["weights"])
    with pytest.raises(EpicError, match=r"(?s)missing: .*shape mismatch: backbone\.conv1\.weight"):
        detect_frames(FRAMES, **tiny_settings)


@pytest.mark.network
@pytest.mark.slow
def test_hub_detector_supports_pinning_export_and_custom_weights(tmp_path):
    name = "facebook/detr-resnet-50"
    frames = FRAMES[:1]
    config = DetectionsConfig(detector=name, size=64, score_threshold=0, precision="fp32")
    revision = load_detector(config, ("head",), CPU).revision
    assert re.fullmatch("[0-9a-f]{40}", revision)
    expected = detect_frames(frames, **config.model_dump())
    directory, _ = save_detector(config, revision, tmp_path / "copy")
    for overrides in ({"detector": str(directory)}, {"weights": name}):
        detections = detect_frames(frames, **config.model_dump() | overrides)
        torch.testing.assert_close(detections.features, expected.features)
    with pytest.raises(EpicError, match="not a trained DetrForObjectDetection: it is missing"):
        detect_frames(frames, **config.model_dump() | {"weights": "timm/resnet18.a1_in1k"})
