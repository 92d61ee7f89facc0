"""The config, initial weights and exported config of the detector to fine-tune."""

import pprint
from pathlib import Path
from typing import Any, NamedTuple

from epic_common.config import Config, DetectionsConfig, FinetuneConfig
from epic_common.errors import EpicError
from epic_common.models.weights import StateDict, load_state_strictly
from epic_extract.detectors import mmdet_models
from epic_extract.finetune.boxes import BoxSet, locate_images
from epic_extract.zoo import get_weights_url

_CLASS_LAYERS = (".fc_cls.", ".fc_reg.")


class FitResult(NamedTuple):
    """The trained weights, the text of a standalone config, and the validation metrics."""

    state: StateDict
    config_text: str
    metrics: dict[str, float]


def fit_detector(
    config: Config,
    boxes: BoxSet,
    checkpoint_path: Path,
    initial_state: dict[str, Any],
    should_train: bool = True,
) -> FitResult:
    """Train a detector from `initial_state`, and evaluate it on the validation images.

    `initial_state` is a checkpoint, or has only the "epic" key (the record) to start a new
    training. If `should_train` is false, the checkpoint's weights are only evaluated.
    """
    assert config.finetune.boxes is not None
    blobs = locate_images(config, config.finetune.boxes, boxes.training + boxes.validation)
    mmdet_config = create_model_config(config.finetune, len(boxes.classes))
    config_text = format_config(mmdet_config, config.detections)
    model = mmdet_models.build_model(mmdet_config)

    from epic_extract.finetune.training import train_detector  # Requires `import_mmdet` first.

    if "model" not in initial_state:
        initial_state = {
            **initial_state,
            "step": 0,
            "model": load_initial_weights(config.finetune, model),
        }
    metrics = train_detector(
        config, model, initial_state, boxes, blobs, checkpoint_path, should_train
    )
    return FitResult(
        {name: tensor.cpu() for name, tensor in model.state_dict().items()}, config_text, metrics
    )


def create_model_config(settings: FinetuneConfig, class_count: int) -> Any:
    """Return the mmdetection config of `settings.detector`, with `class_count` classes.

    Raises:
        EpicError: If `settings.detector` is not a supported mmdetection detector.
    """
    if "/" in settings.detector and not settings.detector.endswith(".py"):
        raise EpicError(
            f"{settings.detector} is not an mmdetection detector, as finetune.detector must be."
        )
    mmdet_config = mmdet_models.read_model_config(settings.detector)
    heads = mmdet_config.model.roi_head.bbox_head
    for head in heads if isinstance(heads, list) else [heads]:
        head.num_classes = class_count
    # `init_cfg` would download weights that the initial weights then overwrite.
    for component in (
        mmdet_config.model,
        mmdet_config.model.backbone,
        mmdet_config.model.roi_head.get("shared_head") or {},
    ):
        component.pop("init_cfg", None)
    return mmdet_config


def load_initial_weights(settings: FinetuneConfig, model: Any) -> StateDict:
    """Return the initial weights for `model`, or an empty dict if `settings.weights` is "random".

    A detector checkpoint provides all weights except the class-specific layers. An image
    classifier checkpoint provides the backbone's weights.

    Raises:
        EpicError: If the weights cannot be read, or do not match `model`.
    """
    if settings.weights == "random":
        return {}
    source = settings.weights or get_weights_url(settings.detector)
    state = mmdet_models.read_weights(source, model).state
    if not any(key.startswith("backbone.") for key in state):
        state = {key: value for key, value in state.items() if not key.startswith("fc.")}
        load_state_strictly(model.backbone, state, source)
        return {f"backbone.{key}": value for key, value in state.items()}
    state = {key: value for key, value in state.items() if not _is_class_layer(key)}
    class_layers = {key: value for key, value in model.state_dict().items() if _is_class_layer(key)}
    load_state_strictly(model, state | class_layers, source)
    return state


def format_config(mmdet_config: Any, detections: DetectionsConfig) -> str:
    """Return a standalone config file for extraction and for mmdetection's `init_detector`."""
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "Resize", "scale": (detections.long_side, detections.size), "keep_ratio": True},
        {"type": "PackDetInputs"},
    ]
    config_dict = mmdet_config.to_dict()
    sections = {
        name: config_dict[name] for name in ("custom_imports", "model") if name in config_dict
    }
    sections["default_scope"] = "mmdet"
    sections["test_dataloader"] = {"dataset": {"type": "BaseDetDataset", "pipeline": pipeline}}
    return "".join(
        f"{name} = {pprint.pformat(value, sort_dicts=False)}\n" for name, value in sections.items()
    )


def _is_class_layer(parameter_name: str) -> bool:
    return parameter_name.startswith("roi_head.bbox_head.") and any(
        layer in parameter_name for layer in _CLASS_LAYERS
    )
