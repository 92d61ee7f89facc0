"""Helpers that build small seeded detectors and run them on frames."""

import numpy as np
import torch

from benchmarks.detection import compare_detections
from epic_common.config import DetectionsConfig
from epic_extract.detectors import load_detector, mmdet_models
from helpers.videos import texture

CPU = torch.device("cpu")
FRAMES = [texture(90, 150, seed) for seed in range(3)]


def detect_frames(frames, feature_kinds=("backbone", "head"), device=CPU, **settings):
    """Return the detections in `frames` of the detector that `settings` configure."""
    detector = load_detector(
        DetectionsConfig(**{"precision": "fp32", **settings}), feature_kinds, device
    )
    return detector.detect_objects(
        torch.from_numpy(np.stack([detector.prepare(frame) for frame in frames]))
    )


def assert_equal_to_fp32(frames, detector_settings, **precision_settings):
    """Assert that detections with `precision_settings` match fp32, by `make bench`'s criterion.

    `detector_settings` has the keys "detector", "size" and "weights". Seeded weights are written to
    the "weights" path.
    """

    def detect_rows(**settings):
        detections = detect_frames(
            frames, ("backbone",), score_threshold=0, **detector_settings, **settings
        )
        assert detections.boxes.dtype == detections.scores.dtype == torch.float32
        arrays = detections.boxes.cpu().numpy(), detections.features["backbone"].cpu().numpy()
        return [
            [array[row, :box_count] for array in arrays]
            for row, box_count in enumerate(detections.count)
        ]

    create_reference_model(
        detector_settings["detector"], detector_settings["size"], detector_settings["weights"]
    )
    message, is_equal = compare_detections(detect_rows(**precision_settings), detect_rows())
    assert len(frames) >= 50
    assert is_equal, message


def create_reference_model(detector, short_side, weights_path, score_threshold=0.0):
    """Return mmdetection's model with seeded weights, and save the weights to `weights_path`.

    The weights are scaled so that the boxes have distinct scores.
    """
    mmdet_config = mmdet_models.read_model_config(detector)
    mmdet_config.model.test_cfg.rcnn.score_thr = score_threshold
    pipeline = [
        {"type": "LoadImageFromFile"},
        {
            "type": "Resize",
            "scale": (round(short_side * 1333 / 800), short_side),
            "keep_ratio": True,
        },
        {"type": "PackDetInputs"},
    ]
    mmdet_config.test_dataloader = {"dataset": {"pipeline": pipeline}}
    model = mmdet_models.build_model(mmdet_config)
    model.cfg = mmdet_config
    torch.manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.6, 1)
                module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.8, 1.3)
        model.rpn_head.rpn_reg.weight *= 0.2
        for head in mmdet_models.list_stages(model.roi_head.bbox_head):
            head.fc_cls.weight *= 10
    model.eval()
    torch.save({"state_dict": model.state_dict()}, weights_path)
    return model


def save_hub_detector(directory, family):
    """Save a small seeded transformers detector to `directory`. Return (model, processor)."""
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        hidden_sizes=[32] * 4, depths=[1] * 4, embedding_size=8, out_indices=[2, 3, 4]
    )
    model_config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, encoder_in_channels=[32] * 3, encoder_layers=1, decoder_layers=1,
        num_queries=40, num_labels=5, init_std=0.1, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.AutoModelForObjectDetection.from_config(model_config).eval()
    size = (
        {"height": 96, "width": 96}
        if family == "RTDetr"
        else {"shortest_edge": 96, "longest_edge": 160}
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(size=size)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor
