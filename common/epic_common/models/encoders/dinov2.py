"""DINOv2, an image encoder that takes any multiple of its patch size."""

from typing import Any

from epic_common.config import FeatureSpec
from epic_common.models.encoders.base import FrameEncoder


class Dinov2(FrameEncoder):
    MODEL_CLASS = "Dinov2Model"
    PRETRAINING_LEVEL = 5  # LVD-142M is not public.

    @classmethod
    def get_required_sizes(cls, model_config: Any, spec: FeatureSpec) -> str | None:
        is_patch_multiple = spec.crop % model_config.patch_size == 0
        return (
            None if is_patch_multiple else f"`crop` to be a multiple of {model_config.patch_size}"
        )
