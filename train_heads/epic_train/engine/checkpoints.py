"""Saving and loading of models and training checkpoints, as safetensors files."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.models.plugins import Plugins
from epic_common.models.weights import StateDict, load_state_strictly, read_safetensors
from epic_common.stores.artifacts import UnreadableError
from epic_common.stores.migrations import migrate_tensor_name
from epic_common.stores.runs import LISTS_TENSOR, RunRecord, read_metadata, read_run_record
from epic_train.models.model import ActionModel

_MOMENTUM_PREFIX = "momentum."


@dataclass
class Progress:
    """The state of the training loop that is saved with the weights."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    """Loss of each completed step in the current epoch."""
    history: list[dict[str, float]] = field(default_factory=list)
    """Mean loss and validation metrics of each finished epoch."""
    scaler: dict[str, Any] = field(default_factory=dict)


def save_model(
    path: Path, model: ActionModel, record: RunRecord, progress: Progress, momentum: StateDict
) -> None:
    """Write `model`, `record`, `progress` and the optimiser's `momentum` to `path`.

    Raises:
        EpicError: If a tensor is not finite. An existing file is then unchanged.
    """
    tensors = {
        **model.state_dict(),
        **{_MOMENTUM_PREFIX + name: tensor for name, tensor in momentum.items()},
    }
    # Copy them, because safetensors rejects tensors that share memory.
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise create_divergence_error("A weight", progress.step)
    write_tensors(path, record, tensors, json.dumps(asdict(progress)))


def write_tensors(path: Path, record: RunRecord, tensors: StateDict, progress_json: str) -> None:
    """Atomically write `tensors` to `path`, with their digest added to `record`."""
    record_json, serialized_lists = record.model_copy(
        update={"weights_digest": _hash_tensors(tensors)}
    ).to_safetensors()
    contents = tensors | {LISTS_TENSOR: torch.from_numpy(serialized_lists)}
    with stage_file(path) as temporary_path:
        temporary_path.write_bytes(save(contents, {"epic": record_json, "progress": progress_json}))


def read_tensors(path: Path) -> tuple[RunRecord, StateDict]:
    """Return the record and the tensors at `path`, with legacy tensor names migrated.

    Raises:
        UnreadableError: If the tensors do not match the record's `weights_digest`.
    """
    record = read_run_record(path)
    tensors = read_safetensors(path)
    tensors.pop(LISTS_TENSOR, None)
    if not record.weights_digest:
        task = record.settings["task"]
        return record, {migrate_tensor_name(name, task): tensor for name, tensor in tensors.items()}
    if record.weights_digest != _hash_tensors(tensors):
        raise UnreadableError(f"{path} is damaged: its weights do not match their stored digest.")
    return record, tensors


def load_model(
    path: Path, plugins: Plugins | None = None
) -> tuple[ActionModel, RunRecord, StateDict]:
    """Return the model at `path`, its record, and the SGD momentum if it is a checkpoint."""
    record, tensors = read_tensors(path)
    momentum = {
        name.removeprefix(_MOMENTUM_PREFIX): tensors.pop(name)
        for name in list(tensors)
        if name.startswith(_MOMENTUM_PREFIX)
    }
    plugins = plugins or Plugins()
    run = NetworkConfig.narrow_type(
        record.model_copy(update={"models": plugins.resolve_references(record.models)}).run
    )
    with torch.random.fork_rng(devices=[]):
        widths = record.object_width, record.clip_width
        model = ActionModel(run, record.head_sizes, *widths, record.encoder, plugins)
    load_state_strictly(model, tensors, path)
    model.has_frozen_statistics = record.frozen_batch_norm
    return model, record, momentum


def _hash_tensors(tensors: StateDict) -> str:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def read_progress(path: Path) -> Progress:
    return Progress(**json.loads(read_metadata(path)["progress"]))


def create_divergence_error(subject: str, step: int) -> EpicError:
    """Return the error for a non-finite `subject` ("The loss" or "A weight") at `step`."""
    hint = "Lower train.learning_rate, and train under a new --name or with --overwrite."
    if step == 1 and subject == "The loss":
        hint = 'No optimiser step has run: check the model, or try precision = "fp32".'
    return EpicError(
        f"{subject} is not finite at step {step}. Any earlier model or checkpoint is preserved. "
        f"{hint}"
    )
