"""Config sections for the data, the hardware, extraction and the ensemble."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from epic_common.config.fields import (
    DEFAULT_DETECTOR,
    FINETUNED,
    Clock,
    Column,
    Count,
    Features,
    FlowMethod,
    FrameRate,
    Identifiers,
    Level,
    Location,
    Locations,
    Members,
    NameOrPath,
    Names,
    Positive,
    Precision,
    Prior,
    RateFormat,
    Section,
    Task,
    UnitInterval,
    normalize_encoding,
)


class DataConfig(Section):
    """The `[data]` section: locations of the videos and labels, and how labels are parsed."""

    videos: Location = Path("videos")
    work: Location = Path("work")
    dataset: Literal["ek55", "ek100"] | None = None
    annotations: Location | None = None
    splits: dict[str, Location | Locations] | None = None
    verb_classes: Location | None = None
    noun_classes: Location | None = None
    val_participants: Names = ()
    val_videos: Names = ()
    accepted_videos: Identifiers = ()
    """Ids of the videos whose predicted labels the user has reviewed and left unchanged."""
    rater: Identifiers = ()
    """Raters whose labels are read if several raters labelled the same video."""
    background: Names | None = None
    """Per-frame labels that mean no action. None selects each format's default labels."""
    columns: dict[Column, Names] = {}
    """Headings or tier names of each column that has a non-standard name."""
    actions: Literal["verb-noun", "whole"] | None = None
    sheets: Names = ()
    encoding: Annotated[str, AfterValidator(normalize_encoding)] | None = None
    clock: Clock | None = None
    frame_rate: FrameRate | dict[RateFormat, FrameRate] | None = None
    timecode_start: Annotated[str, Field(pattern=r"^\d\d?(:[0-5]\d){2}[:;]\d\d$")] | None = None
    font: Location | None = None

    def get_frame_rate(self, rate_format: RateFormat) -> float | None:
        """Return the configured rate of the frame numbers in `rate_format` files, or None."""
        rates = self.frame_rate
        return rates.get(rate_format) if isinstance(rates, dict) else rates

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        has_dataset_keys = [self.dataset is not None, self.annotations is not None]
        if any(has_dataset_keys) if self.splits else not all(has_dataset_keys):
            raise ValueError("set either `dataset` and `annotations`, or `splits`")
        if self.dataset and (self.val_participants or self.val_videos):
            raise ValueError("`val_participants` and `val_videos` require `splits`, not `dataset`")
        store_directories = [(self.work / name).resolve() for name in ("clips", "flow")]
        if any(self.videos.resolve().is_relative_to(directory) for directory in store_directories):
            raise ValueError(
                "`videos` is inside the clip or flow store; set `work` to another directory"
            )
        return self


class HardwareConfig(Section):
    """The `[hardware]` section: the device and the degree of parallelism.

    Attributes:
        device: "auto", "cpu", "cuda", or a CUDA device with its index, such as "cuda:1".
        workers: Number of videos decoded or clips encoded concurrently, or of loader processes.
            None derives it from the CPU core count.
        compile: Whether to train with `torch.compile`.
        nvdec: Whether to decode source videos on the GPU, if it supports the codec.
    """

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    compile: bool = False
    nvdec: bool = False


class DetectionsConfig(Section):
    """The `[detections]` section: the detector, its input, and the selection of its boxes."""

    detector: NameOrPath = DEFAULT_DETECTOR
    weights: NameOrPath | None = None
    features: Features = "backbone"
    size: Annotated[int, Field(ge=32, le=4096)] = 800
    fps: Annotated[float, Field(gt=0, le=240)] = 2.0
    window: Positive = 6.0
    top_k: Annotated[int, Field(gt=0, le=300)] = 10
    top_k_scope: Literal["frame", "window"] = "frame"
    score_threshold: UnitInterval | None = None
    precision: Precision = "auto"
    batch_size: Count | None = None

    @property
    def finetuned_variant(self) -> str | None:
        """Variant name: NAME for "finetuned:NAME", "" for "finetuned", and otherwise None."""
        detector_prefix, _, variant = self.detector.partition(":")
        return variant if detector_prefix == FINETUNED else None

    @property
    def long_side(self) -> int:
        """Maximum length in pixels of the long side of the detector's input."""
        return round(self.size * 1333 / 800)


class FlowConfig(Section):
    """The `[flow]` section: the source of optical flow."""

    method: FlowMethod = "dis"


class FinetuneVariantConfig(Section):
    """The initial model of an additional detector, fine-tuned with the settings of `[finetune]`."""

    detector: NameOrPath
    weights: NameOrPath | None = None


class FinetuneConfig(Section):
    """The `[finetune]` section: the initial detector, its training data and hyperparameters."""

    detector: NameOrPath = DEFAULT_DETECTOR
    weights: NameOrPath | None = None
    boxes: Location | None = None
    images: Location | None = None
    epochs: Count = 4
    batch_size: Count = 4
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: Positive = 0.005
    precision: Literal["fp32", "bf16"] = "fp32"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    variants: dict[Annotated[str, Field(pattern=r"^[\w-]{1,60}$")], FinetuneVariantConfig] = {}

    def select_variant(self, variant: str) -> Self:
        """Return the settings of `[finetune.variants.<variant>]`, or `self` if `variant` is ""."""
        if not variant:
            return self
        initial_model = self.variants[variant]
        # Only "random" is inherited: any other `weights` are specific to one architecture.
        weights = initial_model.weights or ("random" if self.weights == "random" else None)
        return self.override({"detector": initial_model.detector, "weights": weights})


class EnsembleConfig(Section):
    """The `[ensemble]` section: the members of each task, the prior and the submission file."""

    verb: Members = {}
    noun: Members = {}
    prior: Prior | Literal["none"] = "frequency"
    submission: Location | None = None
    sls_pt: Level | None = None
    sls_tl: Level | None = None
    sls_td: Level | None = None

    @property
    def reweighting(self) -> Prior | None:
        """Prior that reweights the action scores, or None if `prior` is "none"."""
        return None if self.prior == "none" else self.prior

    def get_members(self, task: Task) -> dict[str, float]:
        """Return the weight of each configured member for `task`, by name."""
        return self.verb if task == "verb" else self.noun
