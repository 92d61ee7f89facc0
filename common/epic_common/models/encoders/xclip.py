"""X-CLIP, a video encoder with cross-frame attention, and a pooler that integrates the frames."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers.models.x_clip import modeling_x_clip

from epic_common.config import FeatureSpec
from epic_common.models.encoders.base import FrameEncoder


class XClipVideoModel(modeling_x_clip.XCLIPPreTrainedModel):  # type: ignore[misc]
    """The video tower of `XCLIPModel`, with the same parameter names."""

    config_class = modeling_x_clip.XCLIPVisionConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        integration_config = copy.copy(config)
        for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
            setattr(integration_config, key, getattr(config, f"mit_{key}"))
        self.vision_model = modeling_x_clip.XCLIPVisionModel(config)
        self.visual_projection = nn.Linear(config.hidden_size, config.mit_hidden_size, bias=False)
        self.mit = modeling_x_clip.XCLIPMultiframeIntegrationTransformer(integration_config)
        self.post_init()

    def forward(self, frames: Tensor) -> Any:
        return self.vision_model(frames)


class XClip(FrameEncoder):
    PRETRAINING_LEVEL = 5  # It starts from CLIP, whose training data is not public.
    IS_IMAGE_ENCODER = False

    def __init__(self, model: Any, spec: FeatureSpec) -> None:
        super().__init__(model, spec)
        if spec.pooling == "mean":
            # Distributed training fails on a parameter that gets no gradient.
            del model.visual_projection, model.mit
            model.vision_model.post_layernorm = nn.Identity()

    @classmethod
    def get_model_class(cls, spec: FeatureSpec) -> Any:
        return XClipVideoModel

    def encode_pooled(self, clips: Tensor) -> Tensor:
        """Return the video embedding (B, 1, channels), as `XCLIPModel.get_video_features` does."""
        frame_embeddings = self.body.visual_projection(super().encode_pooled(clips))
        video_embeddings: Tensor = self.body.mit(frame_embeddings).pooler_output
        return video_embeddings[:, None]
