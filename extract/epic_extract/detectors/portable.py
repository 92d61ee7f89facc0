"""Export of a detector to portable files that contain no executable code."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save

from epic_common.config import DetectionsConfig
from epic_common.errors import EpicError
from epic_extract.zoo import is_mmdetection

_TRAINING_KEYS = ("init_cfg", "pretrained", "train_cfg")


def save_detector(
    config: DetectionsConfig, revision: str, directory: Path
) -> tuple[Path, Path | None]:
    """Save the detector of `config` into a new `directory`.

    Args:
        config: The detector's settings.
        revision: The commit of a Hugging Face detector.
        directory: The output directory, which must not exist.

    Returns:
        The values of the `detector` and `weights` settings that load the saved files.

    Raises:
        EpicError: If the detector requires custom code, or the saved config does not load.
    """
    directory.mkdir(parents=True)
    if not is_mmdetection(config.detector):
        from epic_common.models.hub import save_pretrained
        from epic_extract.detectors.hugging_face import load_model_and_processor

        for component in load_model_and_processor(config, revision):
            save_pretrained(component, directory)
        return directory, None
    from epic_extract.detectors import mmdet_models

    mmdet_config = mmdet_models.read_model_config(config.detector)
    if mmdet_config.get("custom_imports"):
        raise EpicError(f"{config.detector} sets custom_imports, but a bundle cannot contain code.")
    model, classes = mmdet_models.load_model(mmdet_config, config)
    exported_config = {
        "model": _clear_training_settings(mmdet_config.to_dict()["model"]),
        "metainfo": {"classes": classes},
    }
    (directory / "detector.json").write_text(
        json.dumps(exported_config, indent=1), encoding="utf-8"
    )
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (directory / "weights.safetensors").write_bytes(save(state))
    # Rebuild the model, so that an invalid config fails at export and not after deployment.
    mmdet_models.build_model(mmdet_models.read_model_config(str(directory / "detector.json")))
    return directory / "detector.json", directory / "weights.safetensors"


def _clear_training_settings(settings: Any) -> Any:
    """Return `settings` with None for each of `_TRAINING_KEYS`, which may contain paths."""
    if isinstance(settings, dict):
        return {
            key: None if key in _TRAINING_KEYS else _clear_training_settings(value)
            for key, value in settings.items()
        }
    return (
        list(map(_clear_training_settings, settings))
        if isinstance(settings, list | tuple)
        else settings
    )
