"""Loading of `epic.toml`, with overrides from the command line."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from epic_common.config import Config, DataConfig, HardwareConfig, Section
from epic_common.config.fields import set_nested_value
from epic_common.config.root import INHERITED_SECTIONS, RUN_KEYS
from epic_common.errors import EpicError, format_suggestion, raise_errors
from epic_common.files import check_file_name, read_text

_TRAIN_KEYS = RUN_KEYS.keys() - {"task", *INHERITED_SECTIONS}


def load_config(path: str | Path = "epic.toml", overrides: Mapping[str, Any] = {}) -> Config:
    """Read and validate a config file.

    Args:
        path: Path of the TOML file. Relative paths in it are resolved against its directory.
        overrides: Values by dotted key, such as `{"train.epochs": 10}`. They take precedence over
            the file, including its `[runs]`.

    Returns:
        The validated, immutable settings.

    Raises:
        EpicError: If the file is missing or is not valid TOML, or if a setting is unknown, is
            invalid or has no effect.
    """
    path = Path(path)
    if not path.is_file():
        raise EpicError(f"{path}: no such file. Create it with `epic init`, or pass --config.")
    try:
        config_table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise EpicError(
            f"{path} is not valid TOML: {error}. Use plain spaces and straight quotes, "
            "and put a path with backslashes in 'single' quotes."
        ) from error
    for key, value in overrides.items():
        _apply_override(config_table, key, value)
    heading = f"{path} has invalid settings:"
    try:
        config = Config.model_validate(config_table, context={"directory": path.absolute().parent})
    except ValidationError as error:
        # An error is repeated in [train] and in each run that inherits its setting.
        validation_errors = error.errors()
        root_errors = [
            error_details
            for error_details in validation_errors
            if error_details["loc"][:1] != ("runs",)
            and not {*error_details["loc"][1:2]} & {*INHERITED_SECTIONS}
        ]
        raise_errors(
            heading,
            [_format_error(error_details) for error_details in root_errors or validation_errors],
        )
    raise_errors(heading, list(_list_unused_settings(config, config_table)))
    for name in config.runs:
        check_file_name(name, f"{path}: the run name")
    return config


def parse_hardware_config(overrides: Mapping[str, Any]) -> HardwareConfig:
    """Validate the `hardware.*` keys in `overrides`, for a command that reads no config file."""
    if other_keys := [key for key in overrides if not key.startswith("hardware.")]:
        raise EpicError(f"With a bundle, only [hardware] can be set, not {other_keys[0]}.")
    try:
        return HardwareConfig.model_validate(
            {key.partition(".")[2]: value for key, value in overrides.items()}
        )
    except ValidationError as error:
        raise EpicError(" ".join(map(_format_error, error.errors()))) from error


def parse_data_config(settings: Mapping[str, Any], directory: Path) -> DataConfig:
    """Validate `settings` as the `[data]` section of a config file in `directory`."""
    try:
        return DataConfig.model_validate(settings, context={"directory": directory})
    except ValidationError as error:
        raise EpicError(
            " ".join(f"data.{_format_error(error_details)}" for error_details in error.errors())
        ) from error


def nest_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the dotted keys of `overrides`, such as `data.columns.verb`, to nested dicts."""
    config_table: dict[str, Any] = {}
    for key, value in overrides.items():
        _apply_override(config_table, key, value)
    return config_table


def _list_unused_settings(config: Config, config_table: Mapping[str, Any]) -> Iterator[str]:
    """Yield an error for each key of `[train]` or `[runs]` that affects none of its runs."""
    run_tables = config_table.get("runs", {})
    for key, value in config_table.get("train", {}).items():
        inheriting_runs = (run for name, run in config.runs.items() if key not in run_tables[name])
        reasons = [run.get_unused_reason(key, value) for run in (config.train, *inheriting_runs)]
        if key not in _TRAIN_KEYS:
            yield f"train.{key} is not a setting. It belongs under [runs.NAME]."
        elif all(reasons):
            yield f"train.{key} has no effect: {reasons[0]}. Remove it."
    for name, table in run_tables.items():
        for key, value in table.items():
            if reason := config.runs[name].get_unused_reason(key, value):
                yield f"runs.{name}.{key} has no effect: {reason}. Remove it."


def _apply_override(config_table: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in `config_table`, and remove it from run tables that shadow it."""
    set_nested_value(config_table, key, value)
    *table_names, leaf_key = key.split(".")
    runs = config_table.get("runs")
    for run in runs.values() if isinstance(runs, dict) else ():
        if table_names == ["train"] and isinstance(run, dict):
            run.pop(leaf_key, None)
        elif (
            len(table_names) == 1
            and isinstance(run, dict)
            and isinstance(run.get(table_names[0]), dict)
        ):
            run[table_names[0]].pop(leaf_key, None)


def _format_error(error_details: ErrorDetails) -> str:
    """Format a pydantic error as a sentence that names the key and its value."""
    key = ".".join(map(str, error_details["loc"]))
    if error_details["type"] == "missing":
        return f"{key} is missing."
    if error_details["type"] == "extra_forbidden":
        return f"{key} is not a setting.{_format_key_hint(str(error_details['loc'][-1]))}"
    if error_details["loc"][-1:] == ("[key]",):
        return f"{key.removesuffix('.[key]')} is not a setting. {error_details['msg']}."
    value = "" if isinstance(error_details["input"], dict) else f" = {error_details['input']!r}"
    error_message = error_details["msg"].removeprefix("Value error, ")
    return f"{key}{value}: {error_message}." if key else f"{error_message}."


def _format_key_hint(key: str) -> str:
    """Return a sentence with the section of the unknown `key`, a similar key, or else ""."""
    sections = {
        name: field.annotation.model_fields.keys()
        for name, field in Config.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    } | {"train": _TRAIN_KEYS}
    if key in Config.model_fields:
        return f" [{key}] is a top-level section, which applies to all runs."
    section_names = [f"[{name}]" for name, fields in sections.items() if key in fields]
    if section_names:
        return f" It belongs under {' or '.join(section_names)}."
    known_keys = [name for fields in sections.values() for name in fields]
    return format_suggestion(key.lower(), [*known_keys, *Config.model_fields, "task"])
