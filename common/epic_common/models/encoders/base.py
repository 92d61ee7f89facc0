"""The interface of an encoder family, with the behaviour that most families have in common."""

from typing import Any, ClassVar

import transformers
from torch import Tensor, nn

from epic_common.config import FeatureSpec
from epic_common.errors import EpicError


class Encoder(nn.Module):
    """A module that maps normalised clips (B, 3, T, H, W) to fp32 tokens (B, N, channels).

    The default methods implement a video transformer with a fixed input size and no pooler.
    """

    MODEL_CLASS: ClassVar[str]
    """Name of the model's class in transformers."""
    TEXT_MODEL_CLASS: ClassVar[str | None] = None
    """Name of the class that embeds class names, if the family has one."""
    PRETRAINING_LEVEL: ClassVar[int]
    """`sls_pt` of the published weights, on EPIC-KITCHENS' Supervision Levels Scale."""
    IS_IMAGE_ENCODER: ClassVar[bool] = False
    CAN_SCALE_POSITIONS: ClassVar[bool] = False

    def __init__(self, model: Any, spec: FeatureSpec) -> None:
        super().__init__()
        self.body = model
        self.width = model.config.hidden_size
        self.model_config = model.config
        self.spec = spec

    @classmethod
    def get_model_class(cls, spec: FeatureSpec) -> Any:
        return getattr(transformers, cls.MODEL_CLASS)

    @classmethod
    def has_pooler(cls, model_config: Any) -> bool:
        """Return whether the checkpoint that `model_config` describes has a trained pooler."""
        return False

    @classmethod
    def get_required_sizes(cls, model_config: Any, spec: FeatureSpec) -> str | None:
        """Return the required `frames` and `crop` as text, or None if `spec` is compatible."""
        if (spec.frames, spec.crop) != (model_config.num_frames, model_config.image_size):
            return f"frames = {model_config.num_frames} and crop = {model_config.image_size}"
        return None

    @classmethod
    def can_encode_chunks(cls, model_config: Any) -> bool:
        """Return whether the model can output one feature per step of a `chunk`."""
        return False

    @classmethod
    def adapt_config(cls, model_config: Any, spec: FeatureSpec) -> None:
        """Check that the model can compute `spec`, and adapt `model_config` to it in place."""
        model_name = spec.backbone
        if cls.IS_IMAGE_ENCODER and spec.finetune_encoder:
            raise EpicError(f"{model_name} is an image encoder, which cannot be fine-tuned.")
        if cls.IS_IMAGE_ENCODER and spec.chunk:
            raise EpicError(
                f"{model_name} is an image encoder. Replace `chunk` with `fps` in its branch."
            )
        if not cls.IS_IMAGE_ENCODER and spec.fps:
            raise EpicError(
                f"{model_name} is a video encoder. Replace `fps` with `frames` in its branch."
            )
        if spec.pooling == "trained" and not cls.has_pooler(model_config):
            raise EpicError(f'{model_name} has no trained pooler. Set pooling = "mean".')
        if spec.chunk and not cls.can_encode_chunks(model_config):
            raise EpicError(f"`chunk` requires V-JEPA 2 with tubelet_size = 2, not {model_name}.")
        if spec.position_scale != 1 and not cls.CAN_SCALE_POSITIONS:
            raise EpicError(f"`position_scale` requires V-JEPA 2, not {model_name}.")
        if required_sizes := cls.get_required_sizes(model_config, spec):
            raise EpicError(f"{model_name} requires {required_sizes}.")

    def forward(self, clips: Tensor) -> Tensor:
        if self.spec.pooling == "trained":
            return self.encode_pooled(clips).float()
        tokens = self.encode_tokens(clips).float()
        if self.spec.token_grid is None:
            return tokens
        maps = self.reshape_to_maps(tokens, clips.shape[-1] // self.model_config.patch_size)
        return nn.functional.adaptive_avg_pool3d(maps, self.spec.token_grid).flatten(2).mT

    def encode_tokens(self, clips: Tensor) -> Tensor:
        """Return the last layer's tokens (B, N, width)."""
        tokens: Tensor = self.body(clips.transpose(1, 2)).last_hidden_state
        return tokens

    def encode_pooled(self, clips: Tensor) -> Tensor:
        """Return the trained pooler's output (B, N, channels). Required if `has_pooler`."""
        raise NotImplementedError

    def reshape_to_maps(self, tokens: Tensor, grid_size: int) -> Tensor:
        """Arrange the output of `encode_tokens` as (B, width, time, side, side)."""
        maps: Tensor = tokens.unflatten(1, (-1, grid_size, grid_size))
        return maps.movedim(4, 1)


class FrameEncoder(Encoder):
    """An encoder whose model takes a batch of frames (B × T, 3, H, W)."""

    IS_IMAGE_ENCODER = True

    @classmethod
    def has_pooler(cls, model_config: Any) -> bool:
        return True

    def encode_tokens(self, clips: Tensor) -> Tensor:
        patch_count = (clips.shape[-1] // self.model_config.patch_size) ** 2
        # A class token, if there is one, comes before the patches.
        patch_tokens: Tensor = self.encode_frames(clips).last_hidden_state[:, -patch_count:]
        return patch_tokens.reshape(len(clips), -1, self.width)

    def encode_pooled(self, clips: Tensor) -> Tensor:
        """Return the pooler's output for each frame: (B, T, width)."""
        pooler_output: Tensor = self.encode_frames(clips).pooler_output
        return pooler_output.reshape(len(clips), -1, pooler_output.shape[1])

    def encode_frames(self, clips: Tensor) -> Any:
        """Return the model's output for all B × T frames of `clips` as one batch."""
        return self.body(clips.transpose(1, 2).flatten(0, 1))
