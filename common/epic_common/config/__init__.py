"""The settings in `epic.toml`, as frozen and validated objects."""

from epic_common.config.features import ClipFeaturesConfig, FeatureSpec, TextEncoderSpec
from epic_common.config.fields import (
    DEFAULT_DETECTOR,
    FINETUNED,
    HEADS,
    TASKS,
    WEIGHT_SUFFIXES,
    Clock,
    Column,
    Count,
    Features,
    FlowMethod,
    Head,
    Members,
    Names,
    Precision,
    Prior,
    RateFormat,
    Section,
    Task,
    is_plugin,
)
from epic_common.config.network import CLIP, NetworkConfig
from epic_common.config.root import Config
from epic_common.config.runs import RunConfig
from epic_common.config.sections import DataConfig, DetectionsConfig, FinetuneConfig, HardwareConfig
from epic_common.config.stack import StackConfig

__all__ = [
    "CLIP",
    "DEFAULT_DETECTOR",
    "FINETUNED",
    "HEADS",
    "TASKS",
    "WEIGHT_SUFFIXES",
    "ClipFeaturesConfig",
    "Clock",
    "Column",
    "Config",
    "Count",
    "DataConfig",
    "DetectionsConfig",
    "FeatureSpec",
    "Features",
    "FinetuneConfig",
    "FlowMethod",
    "HardwareConfig",
    "Head",
    "Members",
    "Names",
    "NetworkConfig",
    "Precision",
    "Prior",
    "RateFormat",
    "RunConfig",
    "Section",
    "StackConfig",
    "Task",
    "TextEncoderSpec",
    "is_plugin",
]
