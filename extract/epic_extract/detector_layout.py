"""Validation of mmdetection configs, without importing PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any

from epic_common.errors import EpicError

# Component types in mmdetection's zoo that call a compiled operator other than NMS and RoIAlign.
_COMPILED_OPERATORS = {
    **dict.fromkeys(("DCN", "SAC", "GARPNHead", "CascadeRPNHead"), "deform_conv_forward"),
    **dict.fromkeys(("DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"), "deform_roi_pool_forward"),
    "DCNv2": "modulated_deform_conv_forward",
    "FPN_CARAFE": "carafe_forward",
    "soft_nms": "softnms",
}
# The box heads without a single classifier input, which therefore have no head features.
_UNSUPPORTED_HEADS = {"BBoxHead", "DoubleConvFCBBoxHead", "MultiInstanceBBoxHead", "SABLHead"}


def check_two_stage(detector: str, model_config: Any) -> None:
    """Raise `EpicError` unless `model_config` has an RPN, a RoI head and a final NMS."""
    if not (model_config.get("rpn_head") and model_config.get("roi_head")):
        raise EpicError(f"{detector} is not a two-stage detector, such as Faster or Cascade R-CNN.")
    if "nms" not in ((model_config.get("test_cfg") or {}).get("rcnn") or {}):
        raise EpicError(
            f"{detector} has no final NMS (test_cfg.rcnn.nms); detectors with learned proposals "
            "are not supported. Use a detector such as Faster or Cascade R-CNN."
        )


def check_components(
    detector: str, model_config: Any, has_compiled_mmcv: bool, feature_kind: str
) -> None:
    """Raise `EpicError` if `model_config` uses a missing mmcv operator or lacks `feature_kind`."""
    for type_name in (settings["type"] for settings in iter_components(model_config)):
        if type_name in _COMPILED_OPERATORS and not has_compiled_mmcv:
            raise create_operator_error(detector, _COMPILED_OPERATORS[type_name])
        if type_name in _UNSUPPORTED_HEADS and feature_kind == "head":
            raise create_head_error(detector)


def create_operator_error(detector: str, operator: str) -> EpicError:
    """Return the error for a `detector` that requires an `operator` missing from mmcv-lite."""
    return EpicError(
        f"{detector} requires mmcv's compiled operator {operator!r}. "
        "Install a compiled mmcv 2.1, or choose another detector."
    )


def create_head_error(detector: str) -> EpicError:
    """Return the error for a `detector` whose box head cannot output head features."""
    return EpicError(f'{detector} has an unsupported box head. Set features = "backbone".')


def iter_components(settings: Any) -> Iterator[Any]:
    """Yield each mapping that has a `type` key, at any depth of `settings`."""
    if isinstance(settings, Mapping):
        if "type" in settings:
            yield settings
        settings = list(settings.values())
    for child in settings if isinstance(settings, list | tuple) else ():
        yield from iter_components(child)
