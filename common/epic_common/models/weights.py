"""Reading and writing of weights. Reading a file never executes its code."""

import io
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from epic_common.errors import EpicError, format_truncated_list, raise_errors
from epic_common.files import check_is_file, stage_file
from epic_common.stores.pickles import is_legacy_checkpoint, read_legacy_checkpoint

StateDict = dict[str, torch.Tensor]


class _Stub:
    """A no-op replacement for the training logs that mmengine pickles with the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_IGNORED_GLOBALS = [
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    ),
]


def read_checkpoint(path: Path, suffix: str | None = None) -> dict[str, Any]:
    """Return the tensors and primitive values of the safetensors or PyTorch file `path`.

    `suffix` overrides the suffix of `path`, which selects the format.

    Raises:
        EpicError: The file is missing or damaged, or contains code or no dictionary.
    """
    check_is_file(path, "Correct the path in the config.")
    try:
        if (suffix or path.suffix) == ".safetensors":
            return read_safetensors(path)
        checkpoint = _unpickle_checkpoint(path)
    except OSError:
        raise
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise EpicError(
            f"{path} is damaged, or contains code or non-tensor objects, and was not loaded. "
            "Download it again, or save only its state dict."
        ) from error
    if not isinstance(checkpoint, dict):
        raise EpicError(f"{path} contains a {type(checkpoint).__name__}, not a state dict.")
    return checkpoint


def read_safetensors(path: Path) -> StateDict:
    """Read the tensors into memory. Windows cannot replace or delete a memory-mapped file."""
    return load_file(path, backend="pread")


def _unpickle_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        if is_legacy_checkpoint(file):
            return read_legacy_checkpoint(file, dict.fromkeys(_IGNORED_GLOBALS, _Stub))
        with torch.serialization.safe_globals([(_Stub, name) for name in _IGNORED_GLOBALS]):
            return torch.load(file, map_location="cpu", weights_only=True)


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Write `contents` to `path` atomically, in the format of `torch.save`."""
    buffer = io.BytesIO()  # With Python's file I/O, a full disk raises OSError.
    torch.save(contents, buffer)
    with stage_file(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def extract_state_dict(checkpoint: dict[str, Any]) -> StateDict:
    """Return the tensors of `checkpoint`, unwrapping a nested state dict and "module." prefixes."""
    for key in ("state_dict", "model_state", "model"):
        if isinstance(checkpoint.get(key), dict):
            checkpoint = checkpoint[key]
            break
    return {
        str(key).removeprefix("module."): value
        for key, value in checkpoint.items()
        if isinstance(value, torch.Tensor)
    }


def load_state_strictly(model: torch.nn.Module, state: StateDict, source: object) -> None:
    """Load `state` into `model`, or raise `EpicError` naming `source` if keys or shapes differ.

    Batch norm's `num_batches_tracked` counters are optional.
    """
    suffix = "num_batches_tracked"
    model_state = model.state_dict()
    expected_state = {key: value for key, value in model_state.items() if not key.endswith(suffix)}
    state = {
        key: value for key, value in state.items() if key in model_state or not key.endswith(suffix)
    }
    mismatches = {
        "missing": [key for key in expected_state if key not in state],
        "not in the model": [key for key in state if key not in model_state],
        "shape mismatch": [
            key
            for key in expected_state
            if key in state and state[key].shape != expected_state[key].shape
        ],
    }
    raise_errors(
        f"The weights in {source} do not match the model:",
        [
            f"{reason}: {format_truncated_list(keys, 3)}"
            for reason, keys in mismatches.items()
            if keys
        ],
    )
    model.load_state_dict(state, strict=False)
