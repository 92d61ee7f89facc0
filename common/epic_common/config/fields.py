"""Validated types of config values, and the base class of all config sections."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from epic_common.errors import EpicError

Task = Literal["verb", "noun"]
TASKS: tuple[Task, ...] = ("verb", "noun")
Features = Literal["backbone", "head"]
Head = Literal["verb", "noun", "action"]
HEADS: tuple[Head, ...] = ("verb", "noun", "action")
STACK = "stack"
FUSIONS = ("none", "concat", "gfa-a", "gfa-b", STACK)
CNNS = ("resnet50", "resnet50-slow", "resnet50-hara", "resnext101", "resnet18", "i3d")
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Pooling = Literal["mean", "trained"]
FlowMethod = Literal["dis", "official"]
Prior = Literal["frequency", "conditional", "fitted"]
Clock = Literal["player", "first-frame"]
RateFormat = Literal["table", "text", "per-frame", "label-studio", "elan"]
Column = Literal[
    "video_id",
    "narration_id",
    "participant_id",
    "rater",
    "split",
    "start_timestamp",
    "stop_timestamp",
    "duration",
    "start_ms",
    "stop_ms",
    "start_frame",
    "stop_frame",
    "verb",
    "noun",
    "action",
    "verb_class",
    "noun_class",
]

DEFAULT_DETECTOR = "faster-rcnn_x101-64x4d_fpn_ms-3x_coco"
FINETUNED = "finetuned"
WEIGHT_SUFFIXES = (".pth", ".pt", ".pyth", ".safetensors", ".bin", ".ckpt")


RESOLVED = {"is_resolved": True}
"""Validation context for values whose paths are final, such as those of a stored run."""


def set_nested_value(table: dict[str, Any], key: str, value: object) -> None:
    """Set a dotted `key`, such as "detections.size", to `value` in the nested dict `table`."""
    *table_names, leaf_key = key.split(".")
    for table_name in table_names:
        table = table.setdefault(table_name, {})
        if not isinstance(table, dict):
            raise EpicError(f"Cannot set {key}: {table_name} is not a table.")
    table[leaf_key] = value


def resolve_config_path(path: Path, validation_info: ValidationInfo) -> Path:
    """Expand `~` in `path`, and resolve it against the config file's directory."""
    if validation_info.context == RESOLVED:
        return path
    directory: Path = (validation_info.context or {}).get("directory") or Path.cwd()
    # Path.expanduser raises for an unknown user.
    return directory / os.path.expanduser(path)  # noqa: PTH111


def _resolve_name_or_path(name_or_path: str, validation_info: ValidationInfo) -> str:
    """Resolve `name_or_path` if it is a path. Return a zoo name or hub id unchanged."""
    if validation_info.context == RESOLVED:
        return name_or_path
    path = resolve_config_path(Path(name_or_path), validation_info)
    is_file_name = (
        name_or_path.endswith((".py", ".json", *WEIGHT_SUFFIXES)) and "://" not in name_or_path
    )
    return (
        str(path)
        if is_file_name or path.is_file() or (path / "config.json").is_file()
        else name_or_path
    )


def is_plugin(name: str) -> bool:
    """Return whether `name` refers to a user-defined class, such as "my_module:MyFusion"."""
    module_name, _, class_name = name.partition(":")
    return all(identifier.isidentifier() for identifier in (*module_name.split("."), class_name))


def check_backbone(backbone: str, validation_info: ValidationInfo) -> str:
    """Return `backbone` if it is a built-in CNN, a plugin, a hub id or a model directory."""
    if backbone in CNNS or is_plugin(backbone):
        return backbone
    backbone = _resolve_name_or_path(backbone, validation_info)
    if not {"/", os.sep} & {*backbone}:
        raise ValueError(
            f"expected one of {', '.join(CNNS)}, an encoder's id or directory, or module:Class"
        )
    return backbone


def check_encoder(encoder: str, validation_info: ValidationInfo) -> str:
    """Return `encoder` if it is a hub id or a model directory. A directory is made absolute."""
    if not {"/", os.sep} & {*(encoder := _resolve_name_or_path(encoder, validation_info))}:
        raise ValueError("expected an encoder's Hugging Face id or directory")
    return encoder


def check_fusion(fusion: str) -> str:
    """Return `fusion` if it is a built-in fusion or a plugin, else raise `ValueError`."""
    if fusion not in FUSIONS and not is_plugin(fusion):
        raise ValueError("expected 'none', 'concat', 'gfa-a', 'gfa-b', 'stack', or module:Class")
    return fusion


def _to_member_weights(members: object) -> object:
    """Convert one name or a list of names to a dict in which each has the weight 1."""
    names = [members] if isinstance(members, str) else members
    return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else names


def _wrap_in_list(value: object) -> object:
    """Wrap a single string or path in a list. Return any other `value` unchanged."""
    return [value] if isinstance(value, str | Path) else value


def _to_string_list(value: object) -> object:
    return [str(element) for element in (value if isinstance(value, list | tuple) else [value])]


def normalize_encoding(encoding: str) -> str:
    """Return Python's canonical name for the text encoding `encoding`."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError('expected an encoding, such as "cp1252", "cp932" or "gbk"') from None
    return codecs.lookup(encoding).name


Location = Annotated[Path, AfterValidator(resolve_config_path)]
NameOrPath = Annotated[str, Field(min_length=1), AfterValidator(_resolve_name_or_path)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_wrap_in_list), Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]
Identifiers = Annotated[tuple[str, ...], BeforeValidator(_to_string_list)]
"""Names that can be written as numbers, such as Label Studio's user ids."""
FrameRate = Annotated[float, Field(gt=0, le=1000)]
Count = Annotated[int, Field(gt=0)]
Frames = Annotated[int, Field(ge=2, le=1024)]
Crop = Annotated[int, Field(ge=32, le=1024)]
Positive = Annotated[float, Field(gt=0)]
UnitInterval = Annotated[float, Field(ge=0, lt=1)]
Level = Annotated[int, Field(ge=0, le=5)]
Members = Annotated[dict[str, Positive], BeforeValidator(_to_member_weights)]


class Section(BaseModel):
    """Base class of config sections: immutable, and with no unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with some values replaced.

        Args:
            changes: New values by dotted key, such as `{"detections.size": 600}`. Relative paths
                are not resolved.

        Returns:
            A new instance of this class.

        Raises:
            pydantic.ValidationError: If a key is unknown or a value is invalid.
            EpicError: If a prefix of a dotted key is not a table.
        """
        table = self.model_dump()
        for key, value in changes.items():
            set_nested_value(table, key, value)
        return self.model_validate(table, context=RESOLVED)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: object, validation_info: ValidationInfo) -> object:
        """Reject a boolean for a field of another type, which pydantic would convert to 0 or 1."""
        annotation = cls.model_fields[validation_info.field_name or ""].annotation
        if isinstance(value, bool) and annotation not in (bool, bool | None):
            raise ValueError("this setting does not accept a boolean")
        return value
