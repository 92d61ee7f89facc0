"""Checks that the pretrained weights are available, and that they load."""

from collections.abc import Iterable
from pathlib import Path

from epic_common.config import (
    Config,
    DetectionsConfig,
    FeatureSpec,
    FinetuneConfig,
    NetworkConfig,
    RunConfig,
    TextEncoderSpec,
)
from epic_common.errors import ErrorCollector
from epic_common.models.downloads import HUB_ERROR_HINT, check_reachable
from epic_common.models.plugins import Plugins
from epic_common.models.published import resolve_weights
from epic_common.stores.requirements import resolve_requirements
from epic_extract import zoo
from epic_workflow.steps import PretrainedModel

_MODEL_KEYS = (
    *("detector", "weights", "backbone", "modality", "frames", "crop", "pooling", "chunk"),
    *("finetune_encoder", "position_scale"),
)
"""Settings that determine what is loaded and checked for a pretrained model."""


def list_pretrained_models(config: Config) -> list[PretrainedModel]:
    """Return the detectors and backbones that the runs would load in an empty work directory."""
    runs = config.get_runs().values()
    models = [
        PretrainedModel(_resolve_initial_detector(config, run.detector))
        for run in runs
        if run.detector
    ]
    for run in runs:
        models += map(PretrainedModel, (*run.features.values(), *run.training_models))
    return _deduplicate_models(models)


def check_weights(
    config: Config, models: Iterable[PretrainedModel], errors: ErrorCollector
) -> None:
    """Check that `models` and the user's modules are available. No weights are downloaded."""
    for settings, _ in _deduplicate_models(models):
        with errors.collect_errors():
            if isinstance(settings, DetectionsConfig | FinetuneConfig):
                _check_detector(settings)
            else:
                _check_backbone(settings)
    for run in config.get_runs().values():
        for call in run.plugin_calls:
            with errors.collect_errors():
                Plugins.from_config(config).load_class(*call)


def load_weights(
    config: Config, models: Iterable[PretrainedModel], errors: ErrorCollector
) -> list[str]:
    """Download and load each of `models` once. Return a description of each that loaded."""
    descriptions = []
    for model in _deduplicate_models(models):
        with errors.collect_errors():
            descriptions += _load_model(config, model)
    return list(dict.fromkeys(descriptions))


def require_weights(config: Config, models: list[PretrainedModel], errors: ErrorCollector) -> None:
    """Check and load `models` before extraction, so that an invalid weight file fails early.

    Raises:
        EpicError: If a check fails or `errors` has earlier messages, before any download; or if
            a model does not load.
    """
    check_weights(config, models, errors)
    errors.raise_if_errors()
    load_weights(config, (model for model in models if model.config.weights != "random"), errors)
    errors.raise_if_errors()


def has_local_weights(model: PretrainedModel) -> bool:
    """Return whether the config names the weights by a path that exists."""
    settings = model.config
    location = settings.weights
    if location != "random" and isinstance(settings, FeatureSpec):
        location = settings.backbone
    elif location is None and isinstance(settings, DetectionsConfig | FinetuneConfig):
        location = None if zoo.is_mmdetection(settings.detector) else settings.detector
    return location is not None and Path(location).is_absolute() and Path(location).exists()


def _resolve_initial_detector(
    config: Config, detections: DetectionsConfig
) -> DetectionsConfig | FinetuneConfig:
    """Return `detections`, with a fine-tuned detector replaced by its initial detector."""
    if detections.finetuned_variant is None:
        return detections
    variant = config.finetune.select_variant(detections.finetuned_variant)
    if variant.boxes:
        return variant
    return detections.override({"detector": variant.detector, "weights": variant.weights})


def _deduplicate_models(models: Iterable[PretrainedModel]) -> list[PretrainedModel]:
    """Return one of `models` for each distinct set of `_MODEL_KEYS` and `features`."""
    models_by_key = {}
    for model in models:
        key = tuple(getattr(model.config, name, None) for name in _MODEL_KEYS)
        models_by_key[key, vars(model.config).get("features")] = model
    return list(models_by_key.values())


def _load_model(config: Config, model: PretrainedModel) -> list[str]:
    """Load `model` on the CPU, and return [description], or [] for a text encoder."""
    import torch

    settings, revision = model
    if isinstance(settings, FinetuneConfig):
        from epic_extract.detectors.mmdet_models import build_model
        from epic_extract.finetune.model import create_model_config, load_initial_weights

        load_initial_weights(settings, build_model(create_model_config(settings, 1)))
        return [settings.weights or settings.detector]
    if isinstance(settings, DetectionsConfig):
        from epic_extract.detectors import load_detector

        load_detector(settings, (settings.features,), torch.device("cpu"), revision)
        return [settings.weights or settings.detector]
    if isinstance(settings, TextEncoderSpec):
        _check_backbone(settings)  # Downloads the tokenizer. The branch loads the weights.
        return []
    if isinstance(settings, FeatureSpec):
        from epic_common.models.encoders import describe_encoder, load_encoder

        load_encoder(settings, describe_encoder(settings, revision))
        return [settings.backbone]
    from epic_train.models.backbones import build_backbone
    from epic_train.models.backbones.pretrained import load_pretrained

    run = NetworkConfig.narrow_type(resolve_requirements(config, settings, with_detector=False).run)
    with torch.random.fork_rng(devices=[]):
        load_pretrained(build_backbone(run, plugins=Plugins.from_config(config)), run)
    return [f"{run.weights} for {run.backbone}"]


def _check_detector(config: DetectionsConfig | FinetuneConfig) -> None:
    """Raise `EpicError` if the detector's package, config or weights are unavailable."""
    weights = config.weights
    alternatives = HUB_ERROR_HINT
    if zoo.is_mmdetection(config.detector):
        zoo.find_package_directory("mmdet")
        alternatives = zoo.ALTERNATIVES
        if config.detector.endswith(zoo.CONFIG_SUFFIXES):
            check_reachable(config.detector, alternatives)
        else:
            features = config.features if isinstance(config, DetectionsConfig) else "backbone"
            zoo.get_zoo_entry(config.detector, features)
        weights = weights or zoo.get_weights_url(config.detector)
    else:
        check_reachable(config.detector, alternatives)
    if weights and weights != "random":
        check_reachable(weights, alternatives)


def _check_backbone(settings: RunConfig | FeatureSpec | TextEncoderSpec) -> None:
    """Raise `EpicError` if the config or weights of a backbone or encoder are unavailable."""
    if isinstance(settings, TextEncoderSpec):
        from epic_common.models.class_names import describe_text_encoder

        describe_text_encoder(settings)
    elif isinstance(settings, FeatureSpec):
        from epic_common.models.encoders import describe_encoder

        describe_encoder(settings)
        if settings.weights != "random":
            check_reachable(settings.backbone, HUB_ERROR_HINT)
    elif settings.model_locations["weights"] not in ("random", "own"):
        check_reachable(*resolve_weights(NetworkConfig.narrow_type(settings)))
