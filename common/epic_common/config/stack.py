"""Settings of a stack: ridge classifiers on frozen encoders, and optionally a timeline model."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from epic_common.config.features import FeatureSpec, TextEncoderSpec
from epic_common.config.fields import Crop, Frames, Pooling, Section, check_encoder
from epic_common.config.runs import RunConfig


class BranchConfig(Section):
    """One frozen encoder of a stack, and how it samples a segment."""

    backbone: Annotated[str, AfterValidator(check_encoder)]
    pooling: Pooling = "trained"
    frames: Frames = 8
    fps: Annotated[float, Field(gt=0, le=30)] | None = None
    """Rate at which an image encoder encodes single frames, or None to encode clips."""
    chunk: Annotated[float, Field(ge=0.2, le=60)] | None = None
    """Duration in seconds of the chunks that a video encoder encodes, with one output per step."""
    context: Annotated[float, Field(ge=0, le=600)] = 0
    """Seconds before and after the segment whose frames are included."""
    crop: Crop = 224
    crop_scale: Annotated[float, Field(ge=0.1, le=1)] = 0.875
    whole_frame: bool = False
    position_scale: Annotated[float, Field(ge=0.1, le=16)] = 1
    """Factor on V-JEPA 2's patch coordinates, so that a small `crop` spans the pretrained grid."""
    from_video: bool = False
    """Whether frames are decoded from the source video instead of the clip store."""
    fixed_grid: bool = False
    """Whether the frames at `fps` are selected independently of the labels."""
    class_names: bool = False
    """Whether the output is also compared with the text embedding of each class name."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for key in ("context", "fixed_grid"):
            if getattr(self, key) and not self.fps:
                raise ValueError(f"`{key}` requires `fps`")
        if self.chunk and (self.fps or self.pooling != "trained"):
            raise ValueError('`chunk` requires a video encoder, pooling = "trained" and no `fps`')
        return self


class StackConfig(RunConfig):
    """A run with `fusion = "stack"`. docs/commands.md describes each key."""

    DEFAULT_HEADS = ("action",)
    MAX_PAIR_COUNT = 4_000_000
    UNSUPPORTED_KEY_REASON = (
        'fusion = "stack" has no backbone, detector or gradient descent, and its encoders are '
        "set under [train.branches.NAME]"
    )

    weights: Literal["own", "random"] = "own"
    branches: dict[Annotated[str, Field(pattern=r"^[\w-]{1,60}$")], BranchConfig] = {}
    timeline: bool = False
    """Whether to also learn where actions start and stop."""
    gaps: Literal["auto", "background", "unlabelled"] = "auto"
    """Treatment, by the timeline model, of the time between labelled segments."""

    @property
    def features(self) -> dict[str, FeatureSpec]:
        return {
            name: FeatureSpec(
                model_key=f"branches.{name}.backbone",
                weights=self.weights,
                frames=1 if branch.fps else branch.frames,
                scale=None if branch.whole_frame else branch.crop_scale,
                precision=self.precision,
                quantize=self.quantize,
                micro_batch=self.micro_batch,
                token_grid=(branch.frames // 2, 1, 1) if branch.chunk else None,
                **branch.model_dump(exclude={"frames", "crop_scale", "whole_frame", "class_names"}),
            )
            for name, branch in self.branches.items()
        }

    @property
    def text_encoders(self) -> dict[str, TextEncoderSpec]:
        """Text model of each branch that has `class_names`."""
        return {
            name: TextEncoderSpec(branch.backbone, self.weights)
            for name, branch in self.branches.items()
            if branch.class_names
        }

    @property
    def model_locations(self) -> dict[str, str]:
        encoders = {spec.model_key: spec.backbone for spec in self.features.values()}
        return {"weights": self.weights} | encoders

    @property
    def training_models(self) -> list[Self | FeatureSpec | TextEncoderSpec]:
        return [*self.text_encoders.values()]

    @property
    def summary(self) -> list[str]:
        return [", ".join(self.branches), self.fusion, ""]

    @property
    def requires_clip_store(self) -> bool:
        branches = self.branches.values()
        # Stored runs that have only image encoders identify their videos by the clip store.
        has_video_encoder = not all(branch.fps for branch in branches)
        return not (has_video_encoder and all(branch.from_video for branch in branches))

    @property
    def timeline_branch(self) -> str | None:
        if not self.timeline or self.anticipation is not None:
            return None
        return min(name for name, branch in self.branches.items() if branch.chunk)

    def get_fingerprint(self) -> dict[str, Any]:
        return self._dump_effective_settings({"weights", "micro_batch"}) | {
            "branches": sorted(self.branches),
            **{
                f"branches.{name}.{key}": value
                for name, branch in self.branches.items()
                for key, value in branch
            },
        }

    @classmethod
    def is_supported_setting(cls, key: str, value: object) -> bool:
        return value == "random" if key == "weights" else key in cls.model_fields

    def _list_inactive_settings(self) -> dict[str, str]:
        return {} if self.timeline else {"gaps": "it requires timeline = true"}

    @model_validator(mode="after")
    def _check_branches(self) -> Self:
        branches = self.branches.values()
        if not branches:
            raise ValueError("a stack requires `branches`: see `epic init --preset own-data`")
        are_all_branches_dense = all(branch.chunk or branch.fps for branch in branches)
        if self.timeline and not (
            are_all_branches_dense and any(branch.chunk for branch in branches)
        ):
            raise ValueError(
                "`timeline` requires a branch with a `chunk`, and `chunk` or `fps` in every other "
                "branch. Add these keys, or set timeline = false"
            )
        return self
