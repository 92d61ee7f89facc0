"""Hugging Face video and image encoders. Each family is one module and one entry of `FAMILIES`."""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from epic_common.config import FeatureSpec
from epic_common.errors import EpicError
from epic_common.models.encoders.base import Encoder
from epic_common.models.hub import (
    create_model,
    handle_hub_errors,
    resolve_hub_revision,
    save_pretrained,
)
from epic_common.stores.embeddings import EncoderMetadata

FAMILIES = {
    "dinov2": "dinov2:Dinov2",
    "siglip": "siglip:Siglip",
    "timesformer": "timesformer:Timesformer",
    "videomae": "videomae:VideoMae",
    "vjepa2": "vjepa2:Vjepa2",
    "xclip": "xclip:XClip",
}
"""The `module:class` of each family in this package, by transformers' `model_type`."""
_PROCESSOR_FILES = ("video_preprocessor_config.json", "preprocessor_config.json")


def get_family(model_type: str, model_name: str = "The encoder") -> type[Encoder]:
    """Return the encoder class for `model_type`, which can have the suffix "_vision_model"."""
    if not (family := FAMILIES.get(model_type.removesuffix("_vision_model"))):
        raise EpicError(f"{model_name} is a {model_type} model. Supported: {', '.join(FAMILIES)}.")
    encoder_class: type[Encoder] = resolve_name(f"{__name__}.{family}")
    return encoder_class


def describe_encoder(spec: FeatureSpec, revision: str = "") -> EncoderMetadata:
    """Read the config of the encoder that `spec` names, and check `spec` against it.

    No weights are downloaded.
    """
    model_name = spec.backbone
    revision = resolve_hub_revision(model_name, revision)
    with handle_hub_errors(model_name):
        model_config = transformers.AutoConfig.from_pretrained(
            model_name, revision=revision or None, trust_remote_code=False
        )
        paths = (
            cached_file(
                model_name,
                file_name,
                revision=revision or None,
                _raise_exceptions_for_missing_entries=False,
            )
            for file_name in _PROCESSOR_FILES
        )
        path = next(filter(None, paths), None)
        processor = json.loads(Path(path).read_bytes()) if path else {}
    family = get_family(model_config.model_type, model_name)
    model_config = getattr(model_config, "vision_config", model_config)
    family.adapt_config(model_config, spec)
    if not processor.keys() >= {"image_mean", "image_std"}:
        raise EpicError(f"{model_name} has no image_mean and image_std in {_PROCESSOR_FILES[0]}.")
    settings = json.loads(model_config.to_json_string(use_diff=False))
    settings.pop("_name_or_path", None)
    return EncoderMetadata(
        revision=revision, mean=processor["image_mean"], std=processor["image_std"], layout=settings
    )


def load_encoder(
    spec: FeatureSpec, metadata: EncoderMetadata, use_random_weights: bool = False
) -> Encoder:
    """Return the encoder in evaluation mode. If `use_random_weights`, its weights are random."""
    family = get_family(metadata.layout["model_type"])
    return family(_load_model(spec, metadata, use_random_weights), spec).eval()


def save_encoder(spec: FeatureSpec, metadata: EncoderMetadata, directory: Path) -> None:
    """Save the encoder's weights and configs to `directory`, which can replace `spec.backbone`."""
    save_pretrained(_load_model(spec, metadata), directory)
    normalisation = {"image_mean": metadata.mean, "image_std": metadata.std}
    (directory / _PROCESSOR_FILES[0]).write_text(json.dumps(normalisation), encoding="utf-8")


def _load_model(
    spec: FeatureSpec, metadata: EncoderMetadata, use_random_weights: bool = False
) -> Any:
    model_config = transformers.AutoConfig.for_model(**metadata.layout)
    model_class = get_family(model_config.model_type).get_model_class(spec)
    use_random_weights = use_random_weights or spec.weights == "random"
    return create_model(
        model_class, model_config, spec.backbone, metadata.revision, use_random_weights
    )
