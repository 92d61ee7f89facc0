"""Loading of Hugging Face models: complete, at one revision, and without remote code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from epic_common.errors import EpicError, format_truncated_list
from epic_common.models.downloads import (
    HUB_ERROR_HINT,
    download_hub_file,
    download_hub_weights,
    limit_hub_timeouts,
)


def resolve_hub_revision(model_name: str, pinned_revision: str = "") -> str:
    """Return the commit of `model_name` to load: `pinned_revision` if it is set, else the latest.

    Return "" if `model_name` is a local directory.
    """
    if Path(model_name).is_absolute():
        return ""
    return (
        pinned_revision or download_hub_file(model_name, "config.json", HUB_ERROR_HINT).parent.name
    )


@contextmanager
def handle_hub_errors(model_name: str) -> Iterator[None]:
    """Silence transformers while it loads `model_name`, and convert errors to `EpicError`."""
    limit_hub_timeouts()
    try:
        with _silence_transformers():
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        error_message = str(error).strip().splitlines()[0]
        raise EpicError(f"Cannot load {model_name!r}: {error_message} {HUB_ERROR_HINT}") from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    has_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


def save_pretrained(component: Any, directory: Path) -> None:
    """Write a transformers model or processor to `directory`."""
    try:
        with _silence_transformers():
            component.save_pretrained(directory)
    except SafetensorError as error:  # safetensors does not raise its I/O errors as OSError.
        raise EpicError(f"Cannot write the weights to {directory}: {error}") from error


def load_hub_model(model_class: Any, model_name: str, revision: str, **options: Any) -> Any:
    """Load the pretrained model `model_name` at `revision` in fp32.

    `options` are passed to `model_class.from_pretrained`. If they include `state_dict`, no weights
    are downloaded, and `model_name` is used only in error messages.

    Raises:
        EpicError: If the model cannot be loaded, or a parameter is missing from the checkpoint.
    """
    if "state_dict" not in options and not Path(model_name).is_absolute():
        download_hub_weights(model_name, revision or None)
    with handle_hub_errors(model_name):
        model, loading_info = model_class.from_pretrained(
            None if "state_dict" in options else model_name,
            revision=revision or None,
            trust_remote_code=False,
            use_kernels=False,  # By default, it downloads and runs compiled code on a GPU.
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    # transformers initialises missing parameters randomly instead of raising an error.
    if loading_info["missing_keys"]:
        raise EpicError(
            f"{model_name} is not a trained {type(model).__name__}: "
            f"it is missing {format_truncated_list(sorted(loading_info['missing_keys']))}."
        )
    return model


def create_model(
    model_class: Any, config: Any, model_name: str, revision: str, use_random_weights: bool
) -> Any:
    """Load `model_name` or, if `use_random_weights`, initialise the model with a fixed seed."""
    if not use_random_weights:
        return load_hub_model(model_class, model_name, revision, config=config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model_class(config)
