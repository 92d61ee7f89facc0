"""SigLIP and SigLIP 2 at a fixed resolution: image encoders that have a text model."""

from typing import Any

from torch import Tensor, nn

from epic_common.config import FeatureSpec
from epic_common.models.encoders.base import FrameEncoder


class Siglip(FrameEncoder):
    MODEL_CLASS = "SiglipVisionModel"
    TEXT_MODEL_CLASS = "SiglipTextModel"
    PRETRAINING_LEVEL = 5  # WebLI is not public.

    def __init__(self, model: Any, spec: FeatureSpec) -> None:
        super().__init__(model, spec)
        if head := getattr(model, "head", None):
            head.register_forward_pre_hook(_make_patches_outermost)

    @classmethod
    def has_pooler(cls, model_config: Any) -> bool:
        return bool(getattr(model_config, "vision_use_head", True))

    @classmethod
    def get_required_sizes(cls, model_config: Any, spec: FeatureSpec) -> str | None:
        return None if spec.crop == model_config.image_size else f"crop = {model_config.image_size}"


def _make_patches_outermost(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Return the input in patch-major memory order.

    Otherwise, torch's attention copies its weights once for each patch.
    """
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
