"""V-JEPA 2, a video encoder for any clip size. Its classifiers have an attentive pooler."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.vjepa2.modeling_vjepa2 import VJEPA2RopeAttention

from epic_common.config import FeatureSpec
from epic_common.models.encoders.base import Encoder
from epic_common.stores.embeddings import MOTION_CHANNELS

_CLASSIFIER_CLASS = "VJEPA2ForVideoClassification"
_LEVELS_PER_STD = 58
"""Number of 8-bit pixel levels in one standard deviation of the normalised input."""
_MAX_STATIC_CHANGE = 0.08
"""Maximum change of any patch in a static clip, in standard deviations: about 4 pixel levels."""


class _ScaledRopeAttention(VJEPA2RopeAttention):  # type: ignore[misc]
    """An attention layer that multiplies each patch's row and column by `position_scale`."""

    position_scale: float

    def get_position_ids(self, x: Tensor, masks: Tensor | None = None) -> tuple[Tensor, ...]:
        steps, rows, columns = super().get_position_ids(x, masks)
        return steps, rows * self.position_scale, columns * self.position_scale


class Vjepa2(Encoder):
    MODEL_CLASS = "VJEPA2Model"
    PRETRAINING_LEVEL = 3
    CAN_SCALE_POSITIONS = True

    def __init__(self, model: Any, spec: FeatureSpec) -> None:
        super().__init__(model, spec)
        # The predictor is dropped: only pretraining uses it.
        self.body = model.base_model.encoder
        if spec.pooling == "trained":
            self.pooler = model.pooler
        for layer in self.body.layer if spec.position_scale != 1 else ():
            layer.attention.__class__ = _ScaledRopeAttention
            layer.attention.position_scale = spec.position_scale

    @classmethod
    def get_model_class(cls, spec: FeatureSpec) -> Any:
        has_pooler = spec.pooling == "trained"
        return getattr(transformers, _CLASSIFIER_CLASS if has_pooler else cls.MODEL_CLASS)

    @classmethod
    def has_pooler(cls, model_config: Any) -> bool:
        return _CLASSIFIER_CLASS in (model_config.architectures or ())

    @classmethod
    def can_encode_chunks(cls, model_config: Any) -> bool:
        return bool(model_config.tubelet_size == 2)

    @classmethod
    def get_required_sizes(cls, model_config: Any, spec: FeatureSpec) -> str | None:
        if spec.crop % model_config.patch_size or spec.frames % model_config.tubelet_size:
            sizes = model_config.patch_size, model_config.tubelet_size
            return "`crop` to be a multiple of {}, and `frames` of {}".format(*sizes)
        return None

    @classmethod
    def adapt_config(cls, model_config: Any, spec: FeatureSpec) -> None:
        super().adapt_config(model_config, spec)
        # The model derives token positions from this value, and not from the input's shape.
        model_config.crop_size = spec.crop

    def encode_pooled(self, clips: Tensor) -> Tensor:
        """Return (B, 1, width) or, for a `chunk`, (B, T/2, channels) in `StepChannels` order."""
        pixel_differences = (clips - clips[:, :, :1]).abs().mean(dim=1)
        patch_differences = nn.functional.avg_pool2d(
            pixel_differences, self.model_config.patch_size
        )
        is_static = patch_differences.flatten(1).amax(dim=1) < _MAX_STATIC_CHANGE
        shape = (clips.shape[2] // 2, 2 * self.width) if self.spec.chunk else (1, self.width)
        encode = self._encode_steps if self.spec.chunk else self._encode_clip
        pooled_features = clips.new_empty(len(clips), *shape)
        # In a static clip, the first tubelet has all the information.
        for mask, frame_count in ((is_static, self.model_config.tubelet_size), (~is_static, None)):
            if mask.any():
                pooled_features[mask] = encode(clips[mask, :, :frame_count].transpose(1, 2)).float()
        return (
            torch.cat([pooled_features, compute_motion(clips)], dim=2)
            if self.spec.chunk
            else pooled_features
        )

    def _encode_clip(self, clips: Tensor) -> Any:
        return self.pooler(self.body(clips).last_hidden_state)[:, None]

    def _encode_steps(self, clips: Tensor) -> Any:
        """Return each tubelet's pooled output, and its mean token at three quarters of the depth.

        In the last layers, every token encodes the whole clip. At `inner_depth`, the tokens still
        differ between steps.
        """
        step_count = clips.shape[1] // 2
        inner_depth = math.ceil(0.75 * len(self.body.layer))
        tokens = self.body.embeddings(clips)
        for depth, layer in enumerate(self.body.layer, start=1):
            tokens = layer(tokens, None)[0]
            if depth == inner_depth:
                mean_tokens = tokens.float().unflatten(1, (step_count, -1)).mean(dim=2)
        tokens = self.body.layernorm(tokens)
        for layer in self.pooler.self_attention_layers:
            tokens = layer(tokens, attention_mask=None)[0]
        step_tokens = tokens.unflatten(1, (step_count, -1)).flatten(0, 1)
        queries = self.pooler.query_tokens.expand(len(step_tokens), -1, -1)
        pooled_features = self.pooler.cross_attention_layer(queries, step_tokens)[0]
        return torch.cat([pooled_features.view(mean_tokens.shape).float(), mean_tokens], dim=2)


def compute_motion(clips: Tensor) -> Tensor:
    """Return the log frame difference in 4 × 4 cells, for each pair of frames: (B, T/2, 16).

    Encoders are trained to be invariant to motion magnitude, which marks pauses between actions.
    """
    frame_differences = nn.functional.avg_pool2d(clips.mean(dim=1), 4).diff(dim=1).abs()
    padded_differences = torch.cat(
        [frame_differences[:, :1], frame_differences, frame_differences[:, -1:]], dim=1
    )
    central_differences = (padded_differences[:, 1:] + padded_differences[:, :-1])[:, None] / 2
    grid_size = math.isqrt(MOTION_CHANNELS)
    cells = nn.functional.adaptive_avg_pool3d(
        central_differences, (clips.shape[2] // 2, grid_size, grid_size)
    )
    return (_LEVELS_PER_STD * cells[:, 0]).flatten(2).log1p()
