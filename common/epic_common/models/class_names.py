"""Text embeddings of class names, from the text model of an image-text encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from epic_common.config import Task, TextEncoderSpec
from epic_common.errors import EpicError
from epic_common.files import compute_digest, stage_file
from epic_common.models.encoders import get_family
from epic_common.models.hub import create_model, handle_hub_errors, resolve_hub_revision
from epic_common.models.references import ModelRef
from epic_common.runtime.hardware import select_device
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.npz import read_npz

_PROMPT_TEMPLATES = {
    "verb": ("{}", "hands {} something."),
    "noun": ("{}", "a photo of {}.", "a hand holding {}."),
}
_TEXT_BATCH_SIZE = 16


def describe_text_encoder(spec: TextEncoderSpec, revision: str = "") -> tuple[Any, Any, Any]:
    """Return the text model's class, its config and its tokenizer. No weights are downloaded."""
    model_name = spec.backbone
    options = {
        "revision": resolve_hub_revision(model_name, revision) or None,
        "trust_remote_code": False,
    }
    with handle_hub_errors(model_name):
        model_config = transformers.AutoConfig.from_pretrained(model_name, **options)
        class_name = get_family(model_config.model_type, model_name).TEXT_MODEL_CLASS
        if not (class_name and hasattr(model_config, "text_config")):
            raise EpicError(
                f"{model_name} has no text model. Set class_names = false for its branch."
            )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, **options)
        except ImportError as error:
            raise EpicError(
                f"The tokenizer of {model_name} requires `pip install sentencepiece`."
            ) from error
    return getattr(transformers, class_name), model_config.text_config, tokenizer


def embed_names(
    work_directory: Path,
    spec: TextEncoderSpec,
    revision: str,
    classes: Mapping[Task, Sequence[str]],
    device: str = "cpu",
) -> dict[Task, Tensor]:
    """Return a unit-length embedding of each name in `classes`, by task: (classes, width).

    Each embedding is the mean over several prompts that contain the name. The prompts' embeddings
    are cached in `work_directory`, because computing them takes far longer than fitting a stack.
    """
    prompts = {
        task: [
            template.format(_to_phrase(name))
            for name in names
            for template in _PROMPT_TEMPLATES[task]
        ]
        for task, names in classes.items()
    }
    cache_key = ModelRef.from_location(spec.backbone).identity, revision, spec.weights == "random"
    cache = _read_cache(path := work_directory / "class_names" / f"{compute_digest(cache_key)}.npz")
    if new_texts := sorted({text for texts in prompts.values() for text in texts} - cache.keys()):
        cache |= zip(
            new_texts, embed_texts(spec, revision, new_texts, select_device(device)), strict=True
        )
        with stage_file(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, texts=list(cache), rows=torch.stack(list(cache.values())).numpy())
    rows = {task: torch.stack([cache[text] for text in texts]) for task, texts in prompts.items()}
    return {
        task: functional.normalize(task_rows.unflatten(0, (len(classes[task]), -1)).mean(dim=1))
        for task, task_rows in rows.items()
    }


def _read_cache(path: Path) -> dict[str, Tensor]:
    """Return the cached embeddings by text, or an empty dict if `path` is missing or corrupt."""
    try:
        arrays = read_npz(path, ["texts", "rows"])
    except EpicError:
        return {}
    return dict(zip(arrays["texts"].tolist(), torch.tensor(arrays["rows"]), strict=True))


def _to_phrase(class_name: str) -> str:
    """Convert a class `class_name` to caption text: EPIC's "board:chopping" is "chopping board"."""
    return " ".join(reversed(class_name.split(":"))).replace("_", " ").replace("-", " ").lower()


@torch.no_grad()
def embed_texts(
    spec: TextEncoderSpec, revision: str, texts: list[str], device: torch.device
) -> Tensor:
    """Load the encoder's text model, and return unit-length rows (texts, width), in fp32."""
    model_class, model_config, tokenizer = describe_text_encoder(spec, revision)
    model = create_model(
        model_class, model_config, spec.backbone, revision, spec.weights == "random"
    )
    # The model pools the last position, and was trained with all texts padded to `max_length`.
    max_length = model.config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=max_length)
    model.eval().to(device)
    batches = torch.tensor(tokens["input_ids"], device=device).split(_TEXT_BATCH_SIZE)
    progress = create_progress_bar(batches, "class names", len(batches), unit="batches", delay=1)
    return functional.normalize(torch.cat([model(batch).pooler_output for batch in progress])).cpu()
