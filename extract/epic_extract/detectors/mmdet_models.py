"""Config parsing, weight loading and model construction for mmdetection detectors."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from epic_common.config import DetectionsConfig
from epic_common.errors import EpicError
from epic_common.files import read_text
from epic_common.models.downloads import resolve_weights_path
from epic_common.models.weights import (
    StateDict,
    extract_state_dict,
    load_state_strictly,
    read_checkpoint,
)
from epic_extract.detector_layout import check_two_stage, iter_components
from epic_extract.detectors.mmdet_setup import import_mmdet, route_roi_align
from epic_extract.zoo import (
    ALTERNATIVES,
    CONFIG_SUFFIXES,
    get_weights_url,
    get_zoo_entry,
    read_config,
    wrap_config_errors,
)

_ALLOWED_TYPES = {
    *("FasterRCNN", "MaskRCNN", "CascadeRCNN", "DetDataPreprocessor", "FPN", "PAFPN", "HRFPN"),
    *("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "ResNeSt", "RegNet", "HRNet", "SwinTransformer"),
    *("RPNHead", "AnchorGenerator", "DeltaXYWHBBoxCoder", "StandardRoIHead", "CascadeRoIHead"),
    *("SingleRoIExtractor", "RoIAlign", "ResLayer", "BBoxHead", "ConvFCBBoxHead", "nms"),
    *("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "BN", "SyncBN", "GN", "LN", "ReLU", "ConvWS"),
    *("CrossEntropyLoss", "L1Loss", "SmoothL1Loss", "IoULoss", "GIoULoss", "CIoULoss"),
}
_MASK_COMPONENTS = ("mask_head", "mask_roi_extractor", "mask_iou_head", "point_head")


@dataclass(frozen=True)
class DetectorWeights:
    """A checkpoint's state dict and class names."""

    state: StateDict
    classes: tuple[str, ...]


def read_model_config(detector: str) -> Any:
    """Return the config of `detector`, with its mask heads removed. A .py file is executed."""
    import_mmdet()
    from mmengine import Config

    path = Path(detector) if detector.endswith(CONFIG_SUFFIXES) else get_zoo_entry(detector)[0]
    if path.suffix == ".json":
        with wrap_config_errors(path):
            settings = json.loads(read_text(path), object_hook=_validate_component)
            config = Config(settings, filename=path, cfg_text=" ")
    else:
        config = read_config(path)
    check_two_stage(detector, model := config.get("model", {}))
    for layer in iter_components(model):
        if layer["type"] == "MMSyncBN":  # MMSyncBN requires a process group.
            layer["type"] = "SyncBN"
    for component in _MASK_COMPONENTS:
        if model.roi_head.get(component) and model.roi_head.type in (
            "StandardRoIHead",
            "CascadeRoIHead",
        ):
            model.roi_head[component] = None
    return config


def _validate_component(component: dict[str, Any]) -> dict[str, Any]:
    """Return `component`, or raise `ValueError` if its `type` or `_scope_` is not allowed.

    mmengine imports any dotted `type` or `_scope_`, and some components evaluate their settings.
    """
    type_name = str(component.get("type", "FPN")).removeprefix("mmdet.")
    if type_name not in _ALLOWED_TYPES:
        raise ValueError(f"{type_name!r} is not an allowed component type in a JSON detector")
    if (scope := component.get("_scope_", "mmdet")) != "mmdet":
        raise ValueError(f"_scope_ is {scope!r}, but a JSON detector allows only 'mmdet'")
    return component


def read_weights(weights: str, model: Any) -> DetectorWeights:
    """Read the checkpoint `weights`, omitting the mask heads that `model` does not have."""
    checkpoint = read_checkpoint(resolve_weights_path(weights, ALTERNATIVES))
    meta = checkpoint.get("meta") or {}
    dataset_meta = {key.lower(): value for key, value in meta.get("dataset_meta", meta).items()}
    excluded_prefixes = tuple(
        f"roi_head.{name}." for name in _MASK_COMPONENTS if not getattr(model.roi_head, name, None)
    )
    state = {
        key: value
        for key, value in extract_state_dict(checkpoint).items()
        if not key.startswith(excluded_prefixes)
    }
    return DetectorWeights(state, tuple(dataset_meta.get("classes") or ()))


def build_model(config: Any) -> Any:
    """Build the model of `config` with seeded random weights. Nothing is downloaded."""
    from mmdet.registry import MODELS
    from mmengine.model.utils import revert_sync_batchnorm

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        try:
            model = revert_sync_batchnorm(MODELS.build(config.model))
        except (KeyError, TypeError, ValueError, AssertionError, ImportError) as error:
            raise EpicError(f"mmdetection cannot build {config.filename}: {error}") from error
    route_roi_align(model)
    return model


def load_model(mmdet_config: Any, config: DetectionsConfig) -> tuple[Any, tuple[str, ...]]:
    """Return the model of `mmdet_config` with its weights loaded, and its class names."""
    model = build_model(mmdet_config)
    classes = _get_configured_classes(mmdet_config)
    if config.weights != "random":
        source = config.weights or get_weights_url(config.detector)
        weights = read_weights(source, model)
        load_state_strictly(model, weights.state, source)
        classes = weights.classes or classes
    class_count = list_stages(model.roi_head.bbox_head)[-1].num_classes
    return model, classes if len(classes) == class_count else tuple(map(str, range(class_count)))


def list_stages(module: Any) -> list[Any]:
    """Return a RoI head's `module` as a list with one element for each cascade stage."""
    return list(module) if isinstance(module, torch.nn.ModuleList) else [module]


def _get_configured_classes(config: Any) -> tuple[str, ...]:
    """Return the class names in `config`, or else those of its test dataset's type."""
    from mmdet.registry import DATASETS

    dataset = (config.get("test_dataloader") or {}).get("dataset", {})
    metainfo = dataset.get("metainfo") or config.get("metainfo")
    defaults = getattr(DATASETS.get(dataset["type"]), "METAINFO", {}) if "type" in dataset else {}
    return tuple((metainfo or defaults).get("classes") or ())
