"""The top-level config, and the conversion of its run tables to each estimator's settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, SerializeAsAny, ValidationInfo, model_validator

from epic_common.config.fields import STACK, Head, Section
from epic_common.config.network import NetworkConfig
from epic_common.config.runs import RunConfig
from epic_common.config.sections import (
    DataConfig,
    DetectionsConfig,
    EnsembleConfig,
    FinetuneConfig,
    FlowConfig,
    HardwareConfig,
)
from epic_common.config.stack import StackConfig

RUN_KEYS = NetworkConfig.model_fields | StackConfig.model_fields
"""Keys of a `[runs.NAME]` table."""
INHERITED_SECTIONS = ("detections", "flow")


def parse_run(table: Mapping[str, Any], context: Mapping[str, Any] | None) -> RunConfig:
    """Validate `table` as the config of its estimator, and drop other estimators' keys."""
    run_type = StackConfig if table.get("fusion") == STACK else NetworkConfig
    settings = {
        key: value
        for key, value in table.items()
        if key not in RUN_KEYS or run_type.is_supported_setting(key, value)
    }
    return run_type.model_validate(settings, context=context)


def _validate_run(value: object, validation_info: ValidationInfo) -> object:
    return parse_run(value, validation_info.context) if isinstance(value, dict) else value


def _merge_tables(base_table: object, changes: Any) -> Any:
    """Return `base_table` updated by `changes`. If either is not a dict, return `changes`."""
    return (
        base_table | changes
        if isinstance(base_table, dict) and isinstance(changes, dict)
        else changes
    )


_Run = Annotated[SerializeAsAny[RunConfig], BeforeValidator(_validate_run)]


class Config(Section):
    """All settings, as `load_config` returns them. docs/commands.md describes each key.

    Attributes:
        data: Locations of the videos, the labels and the work directory.
        hardware: Device and worker count.
        detections: Default detector settings of all runs.
        flow: Default optical flow settings of all runs.
        finetune: Settings for fine-tuning the detector.
        train: Run that `[train]` describes. `get_default_run` sets its task.
        runs: Each `[runs.NAME]` by name, including the settings inherited from `[train]`.
        ensemble: Members, prior and submission settings of the ensemble.
    """

    data: DataConfig
    hardware: HardwareConfig = HardwareConfig()
    detections: DetectionsConfig = DetectionsConfig()
    flow: FlowConfig = FlowConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    train: _Run
    runs: dict[str, _Run] = {}
    ensemble: EnsembleConfig = EnsembleConfig()

    _directory: Path = PrivateAttr(default_factory=Path.cwd)

    def model_post_init(self, context: Any) -> None:
        self._directory = (context or {}).get("directory") or self._directory

    @property
    def directory(self) -> Path:
        """Directory that contains the config file."""
        return self._directory

    @model_validator(mode="before")
    @classmethod
    def _apply_inheritance(cls, config_table: Any) -> Any:
        """Merge `[train]`, `[detections]` and `[flow]` into each run table of `config_table`."""

        def inherit_settings(table: Any) -> Any:
            table = _merge_tables(config_table.get("train", {}), table)
            for name in INHERITED_SECTIONS if isinstance(table, dict) else ():
                table = table | {
                    name: _merge_tables(config_table.get(name, {}), table.get(name, {}))
                }
            return table

        runs = config_table.get("runs", {})
        if isinstance(runs, dict):
            runs = {name: inherit_settings(table) for name, table in runs.items()}
        train = inherit_settings(_merge_tables({"task": "action"}, config_table.get("train", {})))
        return config_table | {"train": train, "runs": runs}

    @model_validator(mode="after")
    def _check_submission(self) -> Self:
        path = self.ensemble.submission
        if path and (self.data.dataset is None or path.suffix.lower() != ".zip"):
            raise ValueError("ensemble.submission requires data.dataset and the extension .zip")
        return self

    @model_validator(mode="after")
    def _check_finetuned_variants(self) -> Self:
        for detections in (self.detections, *(run.detector for run in self.runs.values())):
            variant = detections and detections.finetuned_variant
            if variant and variant not in self.finetune.variants:
                raise ValueError(
                    f'detector = "finetuned:{variant}" requires [finetune.variants.{variant}]'
                )
        return self

    def list_finetuned_variants(self) -> list[str]:
        """List the fine-tuned detectors that the runs read.

        Returns:
            The sorted variant names. The empty string is the detector of `[finetune]` itself.
        """
        detectors = filter(None, (run.detector for run in self.get_runs().values()))
        variants = {detector.finetuned_variant for detector in detectors}
        return sorted(variant for variant in variants if variant is not None)

    def get_default_run(self, task: Head | Sequence[Head]) -> RunConfig:
        """Return the run that `[train]` describes.

        Args:
            task: "verb", "noun" or "action", or several of them for a model with several heads.

        Returns:
            The settings of `[train]`, with `task` set.

        Raises:
            pydantic.ValidationError: If `task` has any other value.
        """
        return self.train.override({"task": task})

    def get_runs(self) -> dict[str, RunConfig]:
        """Return the runs that `epic run` trains.

        Returns:
            The `[runs]` by name or, if there are none, the default runs of `[train]` by head.
        """
        return dict(self.runs) or {
            head: self.get_default_run(head) for head in self.train.DEFAULT_HEADS
        }
