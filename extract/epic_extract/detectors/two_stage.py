"""mmdetection's two-stage detectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from epic_common.config import DetectionsConfig, Features
from epic_common.video.pixels import Pixels
from epic_extract.detector_layout import create_head_error
from epic_extract.detectors import mmdet_models
from epic_extract.detectors.base import Boxes, Detector, pool_backbone_features, to_rois
from epic_extract.detectors.inference_optimization import (
    Float32,
    create_probe_image,
    optimize_for_inference,
    prepare_backbone,
)
from epic_extract.detectors.rcnn_batch import select_boxes, select_proposals
from epic_extract.detectors.roi_pooling import compute_pyramid_roi_align


class TwoStageDetector(Detector):
    """A Faster R-CNN, Cascade R-CNN or similar detector, built with mmdetection."""

    revision = ""

    def __init__(
        self, config: DetectionsConfig, feature_kinds: tuple[Features, ...], device: torch.device
    ) -> None:
        super().__init__(config, feature_kinds, device)
        mmdet_config = mmdet_models.read_model_config(config.detector)
        if config.score_threshold is not None:
            mmdet_config.model.test_cfg.rcnn.score_thr = config.score_threshold
        model, self.classes = mmdet_models.load_model(mmdet_config, config)
        self._model = model
        self._head = mmdet_models.list_stages(model.roi_head.bbox_head)[-1]
        self._configure_preprocessing(mmdet_config.model.get("data_preprocessor") or {})
        self._is_batched = _is_plain_faster_rcnn(model)
        if "head" in feature_kinds and not _has_one_classifier(self._head):
            raise create_head_error(config.detector)
        model.eval()
        model.backbone = prepare_backbone(
            model.backbone, lambda network: network(create_probe_image())[-1]
        )
        if self._is_batched:
            self._head.fc_cls = Float32(self._head.fc_cls)
            self._head.fc_reg = Float32(self._head.fc_reg)
        fp32_modules = [] if self._is_batched else [model.rpn_head, model.roi_head]
        optimize_for_inference(model, device, self.dtype, fp32_modules)
        _undo_channels_last(model)

    def _configure_preprocessing(self, settings: dict[str, Any]) -> None:
        """Set the channel order, normalisation and padding from `data_preprocessor` settings."""
        # mmdetection reads images as BGR, but the input frames are RGB.
        self._expects_bgr = not (settings.get("bgr_to_rgb") or settings.get("rgb_to_bgr"))
        channel_order = slice(None, None, -1 if self._expects_bgr else 1)
        mean = settings.get("mean") or [0] * 3
        std = settings.get("std") or [1] * 3
        self._set_normalisation(mean[channel_order], std[channel_order])
        self._pad_divisor = settings.get("pad_size_divisor", 1)
        self._pad_value = settings.get("pad_value", 0)

    def prepare(self, frame: Pixels) -> Pixels:
        from mmcv import imresize, rescale_size

        height, width, _ = frame.shape
        target_size = rescale_size((width, height), (self.config.long_side, self.config.size))
        resized_frame: Pixels = imresize(frame, [max(dimension, 1) for dimension in target_size])
        return resized_frame

    def _find(self, images: Tensor) -> tuple[Boxes, dict[Features, Tensor], Tensor]:
        _, _, height, width = images.shape
        padding = (0, -width % self._pad_divisor, 0, -height % self._pad_divisor)
        images = images.flip(1) if self._expects_bgr else images
        images = functional.pad(images, padding, value=self._pad_value)
        feature_maps = self._model.backbone(images.contiguous(memory_format=torch.channels_last))
        pyramid = self._model.neck(feature_maps) if self._model.with_neck else feature_maps
        if self._is_batched:
            boxes = self._select_boxes_batched(pyramid, (height, width))
        else:
            boxes = self._select_boxes_per_image(
                _to_contiguous_fp32(pyramid), (height, width), images.shape[2:]
            )
        features: dict[Features, Tensor] = {}
        if "backbone" in self.feature_kinds:
            features["backbone"] = pool_backbone_features(
                feature_maps[-1], boxes.corners, images.shape[3]
            )
        if "head" in self.feature_kinds:
            features["head"] = self._compute_head_features(pyramid, boxes.corners)
        return boxes, features, pyramid[-1]

    def _select_boxes_batched(
        self, pyramid: Sequence[Tensor], image_size: tuple[int, int]
    ) -> Boxes:
        """Select a plain Faster R-CNN's top-K boxes for all images of the batch at once."""
        rpn = self._model.rpn_head
        settings = self._model.test_cfg.rcnn
        objectness, rpn_deltas = rpn(pyramid)
        proposals, is_valid = select_proposals(rpn, objectness, rpn_deltas, image_size)
        logits, deltas = self._head(self._compute_roi_features(pyramid, proposals))
        scores = (
            logits.softmax(dim=1)[:, :-1].view(*is_valid.shape, -1).where(is_valid[..., None], -1)
        )
        boxes = select_boxes(
            self._head.bbox_coder,
            proposals,
            scores,
            deltas.view(*is_valid.shape, -1, 4),
            image_size,
            settings.score_thr,
            settings.nms.iou_threshold,
            self.config.top_k,
        )
        if 0 < settings.max_per_img < self.config.top_k:
            boxes.is_valid[:, settings.max_per_img :] = False
        return boxes

    def _select_boxes_per_image(
        self, pyramid: list[Tensor], image_size: tuple[int, int], padded_size: Sequence[int]
    ) -> Boxes:
        """Select boxes with mmdetection's `predict`, for cascades and other variants."""
        from mmdet.structures import DetDataSample

        image_metadata = {
            "img_shape": image_size,
            "ori_shape": image_size,
            "scale_factor": (1.0, 1.0),
        }
        image_metadata |= {
            "pad_shape": (padded_size[0], padded_size[1]),
            "batch_input_shape": (padded_size[0], padded_size[1]),
        }
        samples = [DetDataSample(metainfo=image_metadata) for _ in pyramid[0]]
        with torch.autocast(self.device.type, enabled=False):
            proposals = self._model.rpn_head.predict(pyramid, samples, rescale=False)
            predictions = self._model.roi_head.predict(pyramid, proposals, samples, rescale=False)
        zero_scores = torch.zeros(len(samples), self.config.top_k, device=self.device)
        boxes = Boxes(
            zero_scores[..., None].repeat(1, 1, 4),
            zero_scores,
            zero_scores.long(),
            zero_scores.bool(),
        )
        for frame_index, instances in enumerate(predictions):
            top_instances = instances[
                instances.scores.argsort(descending=True)[: self.config.top_k]
            ]
            valid_slots = frame_index, slice(len(top_instances))
            boxes.corners[valid_slots] = top_instances.bboxes
            boxes.scores[valid_slots] = top_instances.scores
            boxes.labels[valid_slots] = top_instances.labels
            boxes.is_valid[valid_slots] = True
        return boxes

    def _compute_roi_features(self, pyramid: Sequence[Tensor], corners: Tensor) -> Tensor:
        """Return the box head's input (B × N, channels, 7, 7) for boxes `corners` (B, N, 4)."""
        roi_head = self._model.roi_head
        extractor = mmdet_models.list_stages(roi_head.bbox_roi_extractor)[-1]
        feature_maps = pyramid[: extractor.num_inputs]
        rois = to_rois(corners)
        if _is_plain_roi_align(extractor):
            levels = extractor.map_roi_levels(rois, len(feature_maps))
            bin_count = extractor.roi_layers[0].output_size[0]
            pooled_features = compute_pyramid_roi_align(
                feature_maps, extractor.featmap_strides, rois, levels, bin_count
            )
        else:
            pooled_features = extractor(_to_contiguous_fp32(feature_maps), rois)
        features: Tensor = (
            roi_head.shared_head(pooled_features) if roi_head.with_shared_head else pooled_features
        )
        return features

    def _compute_head_features(self, pyramid: Sequence[Tensor], corners: Tensor) -> Tensor:
        """Return the input (B, K, D) of the box head's classifier for each final box."""
        classifier_inputs: list[Tensor] = []
        with self._head.fc_cls.register_forward_pre_hook(
            lambda _, inputs: classifier_inputs.append(inputs[0])
        ):
            self._head(self._compute_roi_features(pyramid, corners))
        return classifier_inputs[0].view(*corners.shape[:2], -1)


def _to_contiguous_fp32(pyramid: Sequence[Tensor]) -> list[Tensor]:
    """Convert each level of `pyramid` to contiguous fp32.

    mmcv's RoIAlign requires boxes in the dtype of the feature maps, and copies non-NCHW maps.
    """
    return [level.float().contiguous() for level in pyramid]


def _has_one_classifier(head: Any) -> bool:
    return hasattr(head, "shared_fcs") and not isinstance(head.fc_cls, torch.nn.ModuleList)


def _undo_channels_last(model: Any) -> None:
    """Restore contiguous weights in the layers that call `view` on their weights or output."""
    from mmcv.cnn import ConvAWS2d, ConvWS2d
    from mmdet.models import GridHead

    for module in model.modules():
        if isinstance(module, ConvWS2d | ConvAWS2d | GridHead):
            for weight in module.parameters():
                weight.data = weight.data.contiguous()


def _is_plain_roi_align(extractor: Any) -> bool:
    from mmcv.ops import RoIAlign
    from mmdet.models import SingleRoIExtractor

    layer = extractor.roi_layers[0]
    return (
        type(extractor) is SingleRoIExtractor
        and type(layer) is RoIAlign
        and (layer.aligned, layer.sampling_ratio, layer.pool_mode) == (True, 0, "avg")
        and len(set(layer.output_size)) == 1
    )


def _is_plain_faster_rcnn(model: Any) -> bool:
    """Return whether batched box selection is equivalent to mmdetection's for `model`."""
    from mmdet.models import ConvFCBBoxHead, RPNHead, StandardRoIHead
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    head = model.roi_head.bbox_head
    nms_configs = [model.test_cfg.rpn.nms, model.test_cfg.rcnn.nms]
    return bool(
        type(model.rpn_head) is RPNHead
        and model.rpn_head.use_sigmoid_cls
        and type(model.roi_head) is StandardRoIHead
        and isinstance(head, ConvFCBBoxHead)
        and type(head)._predict_by_feat_single is ConvFCBBoxHead._predict_by_feat_single
        and head.with_reg
        and all(
            type(coder) is DeltaXYWHBBoxCoder and coder.clip_border and not coder.add_ctr_clamp
            for coder in (model.rpn_head.bbox_coder, head.bbox_coder)
        )
        and not head.custom_cls_channels
        and all(set(nms) == {"type", "iou_threshold"} and nms.type == "nms" for nms in nms_configs)
    )
