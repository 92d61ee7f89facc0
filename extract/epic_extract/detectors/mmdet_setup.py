"""Support for importing mmdetection without mmcv's compiled operators."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import types
import warnings
from typing import Any, NoReturn

import torchvision
from torch import Tensor

from epic_extract.detector_layout import create_operator_error
from epic_extract.opencv import import_opencv
from epic_extract.zoo import find_package_directory


class _OperatorStub(types.ModuleType):
    """A stub for `mmcv._ext`. NMS calls torchvision, and other operators raise `EpicError`."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        if offset:
            boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
        indices: Tensor = torchvision.ops.nms(boxes, scores, iou_threshold)
        return indices

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_operator_error(*_: object, **__: object) -> NoReturn:
            raise create_operator_error("This detector", name)

        return raise_operator_error


@functools.cache
def import_mmdet() -> None:
    """Make mmdetection importable and register its modules."""
    for package in ("mmdet", "mmcv", "mmengine"):
        find_package_directory(package)
    import_opencv()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Deprecations inside mmdetection, which users cannot fix.
        import mmcv
        import mmcv.utils.ext_loader
        import mmengine.utils.dl_utils.misc

        # Both modules call pkgutil.find_loader, which Python 3.14 removed.
        for module in (mmcv.utils.ext_loader, mmengine.utils.dl_utils.misc):
            module.pkgutil = types.SimpleNamespace(find_loader=importlib.util.find_spec)
        if "mmcv._ext" not in sys.modules and importlib.util.find_spec("mmcv._ext") is None:
            operator_stub = _OperatorStub("mmcv._ext")
            operator_stub.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)
            sys.modules["mmcv._ext"] = mmcv._ext = operator_stub

        import mmdet.utils

        mmdet.utils.register_all_modules()


def route_roi_align(model: Any) -> None:
    """Switch the RoIAlign layers of `model` to torchvision, unless mmcv is compiled."""
    from mmcv.ops import RoIAlign

    if not getattr(sys.modules["mmcv._ext"], "__file__", None):
        for module in model.modules():
            if isinstance(module, RoIAlign) and module.pool_mode == "avg":
                module.use_torchvision = True
