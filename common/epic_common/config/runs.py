"""The interface through which all stages read a run's settings, whatever its estimator."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator

from epic_common.config.features import ClipFeaturesConfig, FeatureSpec, TextEncoderSpec
from epic_common.config.fields import (
    HEADS,
    TASKS,
    Count,
    FlowMethod,
    Head,
    Positive,
    Precision,
    Section,
    Task,
)
from epic_common.config.sections import DetectionsConfig


class RunConfig(Section):
    """Settings of one model: `[train]`, with the changes of its `[runs.NAME]`.

    This class has the keys that all estimators take. `NetworkConfig` and `StackConfig` add more.
    """

    DEFAULT_HEADS: ClassVar[tuple[Head, ...]]
    """Heads for which `epic run` trains one run each if there is no `[runs]`."""
    MAX_PAIR_COUNT: ClassVar[float] = math.inf
    """Maximum product of the verb count and the noun count."""
    UNSUPPORTED_KEY_REASON: ClassVar[str]
    """Reason in the "has no effect" error for a key that this estimator does not support."""

    task: Task | tuple[Head, ...]
    fusion: str
    weights: str
    clip_seconds: Positive = 64 / 30
    anticipation: Annotated[float, Field(ge=0, le=3600)] | None = None
    """Seconds before a segment's start after which no frame is input to the model."""
    micro_batch: Count | None = None
    views: Annotated[int, Field(gt=0, le=100)] = 5
    splits: Annotated[tuple[str, ...], Field(min_length=1)] = ("train",)
    precision: Precision = "auto"
    quantize: bool = False
    """Whether frozen encoders compute in int8 on a CPU where "auto" would mean fp32."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @field_validator("task", mode="before")
    @classmethod
    def _normalize_task(cls, task: object) -> object:
        """Return `task` as "verb" or "noun", or else as a tuple in the order of `HEADS`."""
        names = list(task) if isinstance(task, list | tuple) else [task]
        if not names or not all(head in HEADS for head in names):
            raise ValueError("expected 'verb', 'noun' or 'action', or a list of them")
        heads = tuple(head for head in HEADS if head in names)
        return heads[0] if len(heads) == 1 and heads[0] in TASKS else heads

    @property
    def heads(self) -> tuple[Head, ...]:
        return (self.task,) if isinstance(self.task, str) else self.task

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Tasks that the run scores. An action head scores both."""
        return tuple(task for task in TASKS if task in self.heads or "action" in self.heads)

    @property
    def title(self) -> str:
        """Names of the heads for display, such as "verb + noun"."""
        return " + ".join(self.heads)

    @property
    @abstractmethod
    def features(self) -> dict[str, FeatureSpec]:
        """Frozen encoders whose cached output the run reads, by name."""

    @property
    @abstractmethod
    def model_locations(self) -> dict[str, str]:
        """Name or path of each pretrained model except the detector, by config key."""

    @property
    @abstractmethod
    def training_models(self) -> list["Self | FeatureSpec | TextEncoderSpec"]:
        """Pretrained models that training loads, as opposed to extraction."""

    @property
    @abstractmethod
    def summary(self) -> list[str]:
        """Backbone, fusion and epoch count, as the report's table of runs shows them."""

    @abstractmethod
    def get_fingerprint(self) -> dict[str, Any]:
        """Return the settings that determine the trained weights, by config key."""

    @property
    def detector(self) -> DetectionsConfig | None:
        """Settings of the detections that the run reads, if it reads any."""
        return None

    @property
    def external_features(self) -> ClipFeaturesConfig | None:
        """Settings of the precomputed `clip_features` that the run reads, if it reads any."""
        return None

    @property
    def flow_method(self) -> FlowMethod | None:
        """Source of the optical flow that the run reads, if it reads any."""
        return None

    @property
    def decodes_clips(self) -> bool:
        """Whether training reads pixels. If not, it reads stored features."""
        return False

    @property
    def requires_clip_store(self) -> bool:
        """Whether the run's frames are transcoded. If not, its encoders decode the source video."""
        return True

    @property
    def has_context(self) -> bool:
        """Whether a segment's features can include frames from outside the segment."""
        return True

    @property
    def timeline_branch(self) -> str | None:
        """Key in `features` that the timeline model reads, if the run has one."""
        return None

    @property
    def step_seconds(self) -> float:
        """Time resolution of the timeline model, or 0 if the run has none."""
        return (
            self.features[branch_name].step_seconds if (branch_name := self.timeline_branch) else 0
        )

    @property
    def plugin_calls(self) -> list[tuple[str, int, Mapping[str, Any]]]:
        """Name, positional argument count and options of each user-defined class."""
        return []

    @classmethod
    def narrow_type(cls, run: "RunConfig") -> Self:
        """Assert that `run` is an instance of this class, and return it with that static type."""
        assert isinstance(run, cls)
        return run

    @classmethod
    def is_supported_setting(cls, key: str, value: object) -> bool:
        """Return whether this estimator's config accepts `key` with the unvalidated `value`."""
        return key in cls.model_fields

    def get_unused_reason(self, key: str, value: object) -> str | None:
        """Return why setting `key` to `value` has no effect on this run, or None if it has one."""
        if not self.is_supported_setting(key, value):
            return self.UNSUPPORTED_KEY_REASON
        is_default = getattr(self, key) == type(self).model_fields[key].default
        return None if is_default else self._list_inactive_settings().get(key)

    def _dump_effective_settings(self, exclude: Any) -> dict[str, Any]:
        """Return the settings as JSON values, with each inactive key at its default."""
        settings = self.model_dump(mode="json", exclude=exclude)
        inactive_keys = settings.keys() & self._list_inactive_settings().keys()
        return settings | {key: type(self).model_fields[key].default for key in inactive_keys}

    @abstractmethod
    def _list_inactive_settings(self) -> dict[str, str]:
        """Return the keys that other settings of this run disable, each with the reason."""
