"""Settings of the paper's model: a backbone, a fusion and heads, trained by gradient descent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, JsonValue, field_validator, model_validator

from epic_common.config.features import ClipFeaturesConfig, FeatureSpec, TextEncoderSpec
from epic_common.config.fields import (
    CNNS,
    TASKS,
    Count,
    Crop,
    FlowMethod,
    Frames,
    NameOrPath,
    Pooling,
    Positive,
    UnitInterval,
    check_backbone,
    check_fusion,
    is_plugin,
)
from epic_common.config.runs import RunConfig
from epic_common.config.sections import DetectionsConfig, FlowConfig

CLIP = "clip"
"""Key of a frozen backbone in `NetworkConfig.features`."""


class NetworkConfig(RunConfig):
    """A run with any `fusion` but "stack". docs/commands.md describes each key."""

    DEFAULT_HEADS = TASKS
    UNSUPPORTED_KEY_REASON = 'it requires fusion = "stack"'

    backbone: Annotated[str, AfterValidator(check_backbone)] = "resnet50"
    finetune_encoder: bool = False
    modality: Literal["rgb", "flow"] = "rgb"
    weights: NameOrPath = "kinetics"
    backbone_options: dict[str, JsonValue] = {}
    clip_features: ClipFeaturesConfig | None = None
    token_grid: tuple[Count, Count, Count] | None = None
    pooling: Pooling = "mean"
    whole_frame: bool = False
    fusion: Annotated[str, AfterValidator(check_fusion)] = "gfa-a"
    fusion_options: dict[str, JsonValue] = {}
    objects: bool = True
    gfa_scale: Literal["norm", "constant"] = "norm"
    gfa_divisor: Positive = 10.0
    frames: Frames = 64
    crop: Crop = 224
    crop_scale: tuple[Positive, Positive] = (0.7, 0.875)
    flip: bool = False
    epochs: Count = 30
    batch_size: Count = 32
    learning_rate: Positive = 0.003
    momentum: UnitInterval = 0.9
    weight_decay: UnitInterval = 1e-4
    warmup: UnitInterval = 0.1
    dropout: UnitInterval = 0.5
    freeze_batch_norm: bool | None = None
    detections: DetectionsConfig = DetectionsConfig()
    flow: FlowConfig = FlowConfig()

    @property
    def channels(self) -> int:
        """Number of input channels: 2 for flow and 3 for RGB."""
        return 2 if self.modality == "flow" else 3

    @property
    def uses_cnn(self) -> bool:
        """Whether the backbone is one of the built-in 3D CNNs."""
        return not self.clip_features and self.backbone in CNNS

    @property
    def encoder(self) -> FeatureSpec | None:
        """The backbone, if it is a Hugging Face encoder, frozen or fine-tuned."""
        if self.clip_features or self.backbone in CNNS or is_plugin(self.backbone):
            return None
        return FeatureSpec(
            model_key="backbone",
            scale=None if self.whole_frame else self.crop_scale[1],
            **{key: value for key, value in self if key in FeatureSpec.__match_args__},
        )

    @property
    def features(self) -> dict[str, FeatureSpec]:
        return {CLIP: spec} if (spec := self.encoder) and not self.finetune_encoder else {}

    @property
    def model_locations(self) -> dict[str, str]:
        if self.clip_features:
            return {"weights": "own"}
        has_default_weights = self.weights == "kinetics" and is_plugin(self.backbone)
        uses_own_weights = has_default_weights or (self.encoder and self.weights != "random")
        return {"backbone": self.backbone, "weights": "own" if uses_own_weights else self.weights}

    @property
    def training_models(self) -> list[Self | FeatureSpec | TextEncoderSpec]:
        return [self.encoder or self] if self.decodes_clips else []

    @property
    def summary(self) -> list[str]:
        return [
            "clip_features"
            if self.clip_features
            else self.backbone + ", flow" * bool(self.flow_method),
            self.fusion + (f", {self.detector.features}" if self.detector else ""),
            str(self.epochs),
        ]

    @property
    def detector(self) -> DetectionsConfig | None:
        return self.detections if self.fusion != "none" and self.objects else None

    @property
    def external_features(self) -> ClipFeaturesConfig | None:
        return self.clip_features

    @property
    def flow_method(self) -> FlowMethod | None:
        return self.flow.method if self.modality == "flow" else None

    @property
    def decodes_clips(self) -> bool:
        return not (self.clip_features or self.features)

    @property
    def has_context(self) -> bool:
        return self.detector is not None

    @property
    def plugin_calls(self) -> list[tuple[str, int, Mapping[str, Any]]]:
        calls = (self.backbone, 1, self.backbone_options), (self.fusion, 2, self.fusion_options)
        return [call for call in calls if is_plugin(call[0])]

    def get_fingerprint(self) -> dict[str, Any]:
        is_excluded_by_key = {
            "views": self.decodes_clips,
            "quantize": not self.features,
            "finetune_encoder": not self.encoder,
            "backbone": bool(self.clip_features),
        }
        excluded_fields: dict[str, Any] = {
            key: True for key, is_key_excluded in is_excluded_by_key.items() if is_key_excluded
        }
        excluded_fields |= dict.fromkeys(("detections", "flow", "micro_batch"), True)
        settings = self._dump_effective_settings(excluded_fields | {"clip_features": {"folder"}})
        settings["flow.method"] = self.flow_method
        detections = self.detector.model_dump(exclude={"batch_size"}) if self.detector else {}
        return settings | {f"detections.{key}": value for key, value in detections.items()}

    def get_unused_reason(self, key: str, value: object) -> str | None:
        # A network has no timeline model, so `timeline = false` describes it correctly.
        return (
            None if (key, value) == ("timeline", False) else super().get_unused_reason(key, value)
        )

    def _list_inactive_settings(self) -> dict[str, str]:
        reasons = {}
        if not self.features:
            reasons["quantize"] = "it requires a frozen Hugging Face encoder as `backbone`"
        if not self.encoder:
            reasons["finetune_encoder"] = "it requires a Hugging Face encoder as `backbone`"
        if self.gfa_scale != "constant":
            reasons["gfa_divisor"] = 'it requires gfa_scale = "constant"'
        if not self.decodes_clips:
            reasons |= dict.fromkeys(("flip", "freeze_batch_norm"), "the backbone is not trained")
        return reasons

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.pooling != "mean" or self.whole_frame) and not self.features:
            raise ValueError("`pooling` and `whole_frame` require a frozen encoder")
        if self.pooling != "mean" and self.token_grid:
            raise ValueError('pooling = "trained" outputs one token: remove `token_grid`')
        if self.flow_method and self.encoder:
            raise ValueError('an encoder as `backbone` requires modality = "rgb", not "flow"')
        if self.encoder and (Path(self.weights).is_absolute() or "://" in self.weights):
            raise ValueError(
                "an encoder includes its weights: remove `weights`, and set `backbone` to their "
                "directory"
            )
        for key in ("backbone", "fusion"):
            if getattr(self, f"{key}_options") and not is_plugin(getattr(self, key)):
                raise ValueError(f"`{key}_options` requires {key} = module:Class")
        if not (self.objects or self.fusion == "none" or is_plugin(self.fusion)):
            raise ValueError(f'{self.fusion} requires objects = true, or set fusion = "none"')
        if self.token_grid and self.decodes_clips:
            raise ValueError("`token_grid` requires a frozen encoder or `clip_features`")
        return self

    @model_validator(mode="after")
    def _check_clip_features(self) -> Self:
        if not self.clip_features:
            return self
        if self.flow_method or is_plugin(self.backbone):
            raise ValueError(
                "`clip_features` replace the backbone: remove `backbone` and `modality`"
            )
        if self.token_grid and self.token_grid[1:] != (1, 1):
            raise ValueError(
                "`clip_features` have only a time axis: set token_grid to [steps, 1, 1]"
            )
        if self.anticipation is not None and self.clip_features.seconds is None:
            raise ValueError(
                "`anticipation` requires clip_features.seconds, the duration of video that each "
                "row was computed from"
            )
        return self

    @field_validator("crop_scale")
    @classmethod
    def _check_crop_scale(cls, crop_scale: tuple[float, float]) -> tuple[float, float]:
        if not 0.1 <= crop_scale[0] <= crop_scale[1] <= 1:
            raise ValueError("expected [minimum, maximum], both from 0.1 to 1")
        return crop_scale
