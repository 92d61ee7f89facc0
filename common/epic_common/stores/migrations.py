"""Migration of records from earlier releases. docs/formats.md lists each version's changes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epic_common.models.references import DETECTOR, DETECTOR_WEIGHTS, ModelRef

_Fields = dict[str, Any]

_MODEL_KEYS = {
    "epic-detections": ("detector", "weights"),
    "epic-detector": ("detector", "weights"),
    "epic-embeddings": ("encoder",),
}
"""Keys of version 1's `settings` that later versions store in `models`, by format."""
_NEWER_SETTING_DEFAULTS = [
    ("timeline", False),
    ("gaps", "auto"),
    ("chunk", None),
    ("quantize", False),
    ("from_video", False),
    ("fixed_grid", False),
    ("position_scale", 1),
]
"""Default values of the settings that are newer than the first stored folds."""


def migrate_record(format_name: str, fields: _Fields) -> _Fields:
    """Return the fields of a stored record of any version in the current layout."""
    if "code_revision" not in fields:
        fields = {"code_revision": 2} | _migrate_version_1(format_name, fields)
    return _migrate_run_version_2(fields) if format_name == "epic-run" else fields


def migrate_tensor_name(tensor_name: str, task: str) -> str:
    """Rename a tensor of version 1, which had one `classifier`, and `aggregator` for `fusion`."""
    renamed_layers = {"aggregator": "fusion", "classifier": f"heads.{task}"}
    return re.sub(
        r"^(momentum\.)?(\w+)",
        lambda match: (match[1] or "") + renamed_layers.get(match[2], match[2]),
        tensor_name,
    )


def get_fold_name_settings(inputs: Mapping[str, Any]) -> _Fields:
    """Return the values whose digest names a fold's directory, identically in every release.

    `inputs` are the run's fingerprint and the identities of its models.
    """
    return {"backbone": "branches" if "branches" in inputs else "clip features"} | {
        key: value
        for key, value in inputs.items()
        if (key.rpartition(".")[2], value) not in _NEWER_SETTING_DEFAULTS
    }


def is_first_release_store(container: Any) -> bool:
    """Return whether release 0.1.0 wrote this clip store, from its x264 settings."""
    return b"stitchable=1" not in bytes(next(container.demux(video=0)))


def _migrate_version_1(format_name: str, fields: _Fields) -> _Fields:
    if format_name == "epic-run":
        return _migrate_run_version_1(fields)
    if format_name == "epic-scores":
        return fields | {
            "code_revision": 2 if "pairs" in fields["model"] else 1,
            "segments": fields["inputs"],
            "videos": {Path(path).stem: source for path, source in fields["stores"].items()},
        }
    if format_name not in _MODEL_KEYS:
        return fields
    settings = dict(fields["settings"])
    models = {key: _parse_label(settings.pop(key)) for key in _MODEL_KEYS[format_name]}
    boxes = {"boxes": settings.pop("boxes")} if format_name == "epic-detector" else {}
    return fields | boxes | {"settings": settings, "models": models}


def _migrate_run_version_1(fields: _Fields) -> _Fields:
    settings = dict(fields["settings"])
    detections = settings["detections"] = dict(settings["detections"])
    models = {key: _parse_label(settings.pop(key)) for key in ("backbone", "weights")}
    detector_models = {
        DETECTOR: _parse_label(detections.pop("detector"), fields["cache_revision"]),
        DETECTOR_WEIGHTS: _parse_label(detections.pop("weights")),
    }
    return fields | {
        "code_revision": 2 if "pairs" in fields else 1,
        "settings": settings,
        "models": models | (detector_models if fields["cache"] else {}),
        "classes": {settings["task"]: fields["classes"]},
        "labels": {settings["task"]: fields["labels"]},
        "clip_width": fields["encoder"]["layout"]["hidden_size"] if fields.get("embeddings") else 0,
    }


def _migrate_run_version_2(fields: _Fields) -> _Fields:
    """Remove the placeholder of a run with no backbone, and add the encoder's revision."""
    models = dict(fields["models"])
    if fields["settings"].get("branches") or fields["settings"].get("clip_features"):
        models.pop("backbone", None)
    elif encoder := fields.get("encoder"):
        models["backbone"] = dict(models["backbone"]) | {"revision": encoder["revision"]}
    return fields | {"models": models}


def _parse_label(label: str | None, revision: str = "") -> ModelRef | None:
    """Parse version 1's reference to a model: a name, a URL, or `name@digest` for a local file."""
    if label is None:
        return None
    if "://" not in label and (match := re.fullmatch(r"(.*)@([0-9a-f]{16})", label)):
        return ModelRef(location=f"./{match[1]}", digest=match[2])
    return ModelRef(location=label, revision=revision)
