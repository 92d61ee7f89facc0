"""Query-based detectors from Hugging Face: DETR and its variants."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchvision.ops import box_convert

from epic_common.config import DetectionsConfig, Features
from epic_common.errors import EpicError
from epic_common.models.downloads import HUB_ERROR_HINT, resolve_weights_path
from epic_common.models.hub import handle_hub_errors, load_hub_model, resolve_hub_revision
from epic_common.models.weights import extract_state_dict, read_checkpoint
from epic_common.video.pixels import Pixels
from epic_extract.detectors.base import Boxes, Detector, pool_backbone_features
from epic_extract.detectors.inference_optimization import (
    Float32,
    create_probe_image,
    optimize_for_inference,
    prepare_backbone,
)

_DEFAULT_SCORE_THRESHOLD = 0.05
_HEAD_NAMES = ("class_labels_classifier", "bbox_predictor")


class HuggingFaceDetector(Detector):
    """A DETR-style detector, loaded with transformers."""

    def __init__(
        self,
        config: DetectionsConfig,
        feature_kinds: tuple[Features, ...],
        device: torch.device,
        revision: str = "",
    ) -> None:
        super().__init__(config, feature_kinds, device)
        self.revision = resolve_hub_revision(config.detector, revision)
        self._model, self._processor = load_model_and_processor(config, self.revision)
        model = self._model
        processor = self._processor
        self.classes = tuple(
            model.config.id2label.get(label, str(label)) for label in range(model.config.num_labels)
        )
        scale = 1 / processor.rescale_factor if processor.do_rescale else 1
        is_normalised = processor.do_normalize
        self._set_normalisation(
            [scale * mean * is_normalised for mean in processor.image_mean],
            [scale * (std if is_normalised else 1) for std in processor.image_std],
        )
        # Models such as RT-DETR are trained on square images.
        self._size = (
            {"height": config.size, "width": config.size}
            if processor.size.get("height")
            else {"shortest_edge": config.size, "longest_edge": config.long_side}
        )
        self._last_feature_map: Tensor | None = None
        if hasattr(model.base_model, "backbone"):
            self._hook_backbone(model.base_model)
        elif "backbone" in feature_kinds:
            raise EpicError(
                f'{config.detector} has no convolutional feature map. Set features = "head".'
            )
        if all(hasattr(model, head_name) for head_name in _HEAD_NAMES):
            for head_name in _HEAD_NAMES:
                setattr(model, head_name, Float32(getattr(model, head_name)))
        elif config.precision == "auto":  # This model refines its boxes inside the decoder.
            self.dtype = torch.float32
        optimize_for_inference(model, device, self.dtype)

    def _hook_backbone(self, base_model: Any) -> None:
        """Optimise `base_model.backbone`, and record its last feature map on each forward pass."""
        image = create_probe_image()
        mask = torch.ones(1, *image.shape[2:])
        base_model.backbone = prepare_backbone(
            base_model.backbone, lambda network: _get_last_feature_map(network(image, mask))
        )

        def record_feature_map(_module: nn.Module, _inputs: object, output: object) -> None:
            self._last_feature_map = _get_last_feature_map(output)

        base_model.backbone.register_forward_hook(record_feature_map)

    def prepare(self, frame: Pixels) -> Pixels:
        resized_frame: Tensor = self._processor(
            images=torch.from_numpy(self._expand_short_side(frame)).permute(2, 0, 1),
            input_data_format="channels_first",
            size=self._size,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_tensors="pt",
        )["pixel_values"][0]
        return resized_frame.to(torch.uint8).permute(1, 2, 0).contiguous().numpy()

    def _find(self, images: Tensor) -> tuple[Boxes, dict[Features, Tensor], Tensor]:
        _, _, height, width = images.shape
        output = self._model(pixel_values=images)
        logits = output.logits.float()  # (B, queries, classes)
        query_count, class_count = logits.shape[1:]
        if self.config.top_k > query_count:
            raise EpicError(
                f"detections.top_k exceeds the {query_count} queries of {self.config.detector}. "
                "Lower detections.top_k."
            )
        if class_count > len(self.classes):  # The last class is "no object".
            best_scores, best_labels = logits.softmax(dim=2)[..., :-1].max(dim=2)
            scores, query_indices = best_scores.topk(self.config.top_k)
            labels = best_labels.gather(1, query_indices)
        else:
            scores, indices = logits.sigmoid().flatten(1).topk(self.config.top_k)
            query_indices = indices // class_count
            labels = indices % class_count
        centre_boxes = output.pred_boxes.float().take_along_dim(query_indices[..., None], dim=1)
        corners = box_convert(centre_boxes, "cxcywh", "xyxy").clamp(0, 1)
        corners[..., 0::2] *= width
        corners[..., 1::2] *= height
        threshold = self.config.score_threshold
        is_valid = scores > (_DEFAULT_SCORE_THRESHOLD if threshold is None else threshold)
        features: dict[Features, Tensor] = {}
        if "head" in self.feature_kinds:
            hidden_states = output.last_hidden_state[:, -query_count:]
            features["head"] = hidden_states.take_along_dim(query_indices[..., None], dim=1)
        if "backbone" in self.feature_kinds:
            assert self._last_feature_map is not None
            features["backbone"] = pool_backbone_features(self._last_feature_map, corners, width)
        return Boxes(corners, scores, labels, is_valid), features, logits


def _get_last_feature_map(output: Any) -> Tensor:
    """Return the last feature map in a backbone's `output`, a list of (map, mask) pairs."""
    feature_map: Tensor = output[-1][0]
    return feature_map


def load_model_and_processor(config: DetectionsConfig, revision: str) -> tuple[Any, Any]:
    """Load the unmodified transformers model and image processor of `config.detector`."""
    detector_name = config.detector
    auto_class = transformers.AutoModelForObjectDetection
    hub_options: dict[str, Any] = {"revision": revision or None, "trust_remote_code": False}
    with handle_hub_errors(detector_name):
        processor = transformers.AutoImageProcessor.from_pretrained(detector_name, **hub_options)
        if config.weights is None:
            return load_hub_model(auto_class, detector_name, revision).eval(), processor
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = auto_class.from_config(
                transformers.AutoConfig.from_pretrained(detector_name, **hub_options)
            )
    if config.weights != "random":
        # transformers renames the keys of checkpoints that its other versions saved.
        state = extract_state_dict(
            read_checkpoint(resolve_weights_path(config.weights, HUB_ERROR_HINT))
        )
        model = load_hub_model(
            type(model), config.weights, "", config=model.config, state_dict=state
        )
    return model.eval(), processor
