"""Descriptions of the features that a run reads."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from epic_common.config.fields import Location, Pooling, Positive, Precision, Section


class ClipFeaturesConfig(Section):
    """Features computed by another tool: one `.npy` array (rows, width) for each video."""

    folder: Location
    rate: Positive
    """Number of rows per second."""
    offset: float | None = None
    """Time in seconds at which the first row is centred. Defaults to half a row."""
    seconds: Annotated[float, Field(ge=0)] | None = None
    """Duration of the video span that each row was computed from."""

    @property
    def first_row_time(self) -> float:
        """Time in seconds at which the first row is centred: `offset`, or its default."""
        return 0.5 / self.rate if self.offset is None else self.offset


@dataclass(frozen=True)
class FeatureSpec:
    """A Hugging Face encoder and its input: a network's backbone, or one branch of a stack.

    Fields without a docstring have the meaning of the config keys of the same name.
    """

    model_key: str
    """Config key that names the encoder, such as "branches.scene.backbone"."""
    backbone: str
    weights: str
    pooling: Pooling
    frames: int
    """Number of frames in one input, which is 1 if `fps` is set."""
    crop: int
    scale: float | None
    """Side of the centre crop as a fraction of the short side, or None for the whole frame."""
    precision: Precision
    quantize: bool
    micro_batch: int | None
    token_grid: tuple[int, int, int] | None = None
    finetune_encoder: bool = False
    fps: float | None = None
    chunk: float | None = None
    context: float = 0
    from_video: bool = False
    fixed_grid: bool = False
    position_scale: float = 1

    @property
    def step_seconds(self) -> float:
        """Duration of one output step of a `chunk`, which is two frames. 0 without a `chunk`."""
        return self.chunk / (self.frames // 2) if self.chunk else 0


@dataclass(frozen=True)
class TextEncoderSpec:
    """The text model of an image-text encoder, which embeds class names."""

    backbone: str
    weights: str
