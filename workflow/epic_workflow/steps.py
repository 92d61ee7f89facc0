"""The pipeline steps that a config's runs require, and their status. Nothing is written."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from epic_common.config import (
    Config,
    DetectionsConfig,
    FeatureSpec,
    FinetuneConfig,
    RunConfig,
    TextEncoderSpec,
)
from epic_common.errors import EpicError, ErrorCollector, format_count, format_truncated_list
from epic_common.files import format_size, get_free_bytes
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import DetectionStore
from epic_common.stores.embeddings import EmbeddingStore
from epic_common.stores.requirements import Requirements, collect_stores, resolve_requirements
from epic_common.stores.reuse import adopt_cached_files
from epic_common.stores.runs import get_run_directory, read_run_record
from epic_common.stores.store import CacheStatus, Store, VideoCollection
from epic_common.stores.thumbnails import THUMBNAILS
from epic_extract.finetune import job as finetuning
from epic_extract.job import create_video_collection
from epic_manifests.dataset import Dataset, load_dataset
from epic_train.job import find_resume_point
from epic_train.plan import TrainingPlan

_DETECTOR_BYTES = 1_200_000_000
_MODEL_BYTES = {
    "resnet18": 90e6,
    "i3d": 100e6,
    "resnet50": 190e6,
    "resnet50-slow": 210e6,
    "resnet50-hara": 270e6,
    "resnext101": 270e6,
}
_HEAD_BYTES = 50e6
_ENCODER_BYTES = 1.3e9
DONE = "done"


class PretrainedModel(NamedTuple):
    """The config of a detector, a fine-tuning's initial detector, a CNN backbone or an encoder."""

    config: DetectionsConfig | FinetuneConfig | RunConfig | FeatureSpec | TextEncoderSpec
    revision: str = ""
    """The Hugging Face commit that produced an existing cache."""


@dataclass(frozen=True)
class Step:
    """One fine-tuning, extraction or training step of `epic run`.

    Attributes:
        name: The step's name, such as "train verb".
        status: `DONE`, or a description of what is pending.
        bytes: The estimated size of the pending output.
        models: The models whose pretrained weights the step loads.
        requires_overwrite: Whether the step would replace a finished model.
        store: The store that an extraction step fills.
        statuses: The cache status of each video in `store`.
        errors: The error message for each video whose extraction would fail.
    """

    name: str
    status: str
    bytes: float = 0
    models: Sequence[PretrainedModel] = ()
    requires_overwrite: bool = False
    store: Store | None = None
    statuses: dict[str, CacheStatus] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def restrict_to_labelled_tasks(config: Config) -> Config:
    """Return `config` with its default runs restricted to the tasks that have labels."""
    if config.runs:
        return config
    tasks = [task for task, classes in load_dataset(config.data).classes.items() if classes]
    if len(tasks) != 1:
        return config
    return config.model_copy(update={"runs": {tasks[0]: config.get_default_run(tasks[0])}})


def list_required_splits(config: Config, dataset: Dataset) -> list[str]:
    """Return the splits to extract. EPIC's test splits are required only for a submission."""
    if config.ensemble.submission or dataset.name is None:
        return list(dataset.splits)
    training_splits = {split for run in config.get_runs().values() for split in run.splits}
    return [split for split in dataset.splits if split in {*training_splits, "val"}]


def list_required_stores(config: Config) -> list[Store]:
    runs = config.get_runs().values()
    return collect_stores(
        resolve_requirements(config, run, with_training_models=False) for run in runs
    )


def adopt_predicted_features(config: Config, collection: VideoCollection) -> None:
    """Adopt the cached files of `collection` before planning, so that no needless model loads."""
    if config.data.work.exists():
        with suppress(EpicError):  # Planning the steps reports an invalid model.
            adopt_cached_files(list_required_stores(config), collection)


def list_steps(
    config: Config, dataset: Dataset, collection: VideoCollection, errors: ErrorCollector
) -> list[Step]:
    """Return the steps in execution order. Errors in planning a step are appended to `errors`."""
    steps = []
    for variant in finetuning.list_required_variants(config):
        with errors.collect_errors():
            steps.append(_plan_finetuning_step(config, variant))
    steps += list_store_steps(config, collection, errors)
    are_inputs_ready = all(step.status == DONE for step in steps)
    for name, run in config.get_runs().items():
        models = list(map(PretrainedModel, run.training_models))
        step = Step(f"train {name}", "pending", _estimate_model_bytes(run), models)
        with errors.collect_errors():
            step = _plan_training_step(step, config, dataset, collection, name, are_inputs_ready)
        steps.append(step)
    return steps


def list_store_steps(
    config: Config, collection: VideoCollection, errors: ErrorCollector
) -> list[Step]:
    """Return one extraction step for each store that the runs read."""
    requirements_by_run: dict[str, Requirements] = {}
    for name, run in config.get_runs().items():
        # A run whose detector is unavailable still needs its clips.
        for with_detector in (True, False):
            with errors.collect_errors():
                if name not in requirements_by_run:
                    requirements_by_run[name] = resolve_requirements(
                        config, run, False, with_detector
                    )
    steps = []
    clip_statuses: dict[str, CacheStatus] = {}
    for store in collect_stores(requirements_by_run.values()):
        steps.append(step := _plan_store_step(store, collection, clip_statuses))
        clip_statuses = step.statuses if store in (CLIPS, THUMBNAILS) else clip_statuses
    return steps


def describe_steps(config: Config) -> str:
    """Return the table of `epic run --dry-run`, without loading a network or decoding video."""
    config = restrict_to_labelled_tasks(config)
    work_directory = config.data.work
    errors = ErrorCollector()
    dataset = load_dataset(config.data)
    steps = list_steps(
        config,
        dataset,
        create_video_collection(config, list_required_splits(config, dataset)),
        errors,
    )
    errors.raise_if_errors()
    steps.append(Step("submission" if config.ensemble.submission else "ensemble", "pending"))
    rows = [
        [step.name, step.status, format_size(step.bytes) if step.bytes else ""] for step in steps
    ]
    table = tabulate(rows, ["step", "status", "disk"], maxcolwidths=[None, 70, None])
    required_size = format_size(sum(step.bytes for step in steps))
    free_size = format_size(get_free_bytes(work_directory))
    return f"{table}\n\nDisk: about {required_size} required in {work_directory}, {free_size} free."


def _plan_finetuning_step(config: Config, variant: str) -> Step:
    """Return the step that fine-tunes the detector `variant`, where "" is the default."""
    name = f"finetune ({variant})" if variant else "finetune"
    if (reasons := finetuning.get_stale_reasons(config, variant)) == []:
        return Step(name, DONE)
    status = f"requires --overwrite: {format_truncated_list(reasons, 2)}" if reasons else "pending"
    initial_model = PretrainedModel(config.finetune.select_variant(variant))
    return Step(name, status, _DETECTOR_BYTES, [initial_model], bool(reasons))


def _plan_store_step(
    store: Store, collection: VideoCollection, clip_statuses: dict[str, CacheStatus]
) -> Step:
    """Return the step that fills `store`. `clip_statuses` has the clip store's status by video."""
    statuses = {}
    errors = {}
    for video_id in collection.videos:
        try:
            statuses[video_id] = status = store.get_status(
                collection, video_id, clip_statuses.get(video_id)
            )
            store.check_can_extract(collection, video_id, status)
        except EpicError as error:
            errors[video_id] = str(error)
    store_label = store.config.features if isinstance(store, DetectionStore) else store.name
    step = Step(f"{store.kind} ({store_label})" if store_label else store.kind, DONE, store=store)
    step = replace(step, statuses=statuses, errors=errors)
    if not (
        pending_video_ids := [
            video_id
            for video_id in collection.videos
            if video_id in errors or statuses[video_id].is_pending
        ]
    ):
        return step
    description = (
        f"{len(pending_video_ids)} of {format_count(len(collection.videos), 'video')} pending"
    )
    if stale_id := next(
        (
            video_id
            for video_id, status in statuses.items()
            if status.reasons and status.path.exists()
        ),
        None,
    ):
        description += f"; {stale_id} is stale: {format_truncated_list(statuses[stale_id].reasons)}"
    if errors:
        description += "; {} would fail, such as {}: {}".format(
            len(errors), *next(iter(errors.items()))
        )
    has_missing_rows = any(len(status.missing) for status in statuses.values())
    model = get_frozen_model(store, collection.work_directory) if has_missing_rows else None
    estimated_bytes = sum(
        store.estimate_bytes(collection.videos[video_id]) for video_id in pending_video_ids
    )
    return replace(step, status=description, bytes=estimated_bytes, models=[model] if model else [])


def get_frozen_model(store: Store | None, work_directory: Path) -> PretrainedModel | None:
    """Return the model that fills `store`, or None if it has none or fine-tuning is pending."""
    if isinstance(store, DetectionStore) and not store.is_detector_pending:
        return PretrainedModel(store.config, store.get_revision(work_directory))
    if isinstance(store, EmbeddingStore):
        return PretrainedModel(store.spec, store.get_revision(work_directory))
    return None


def _plan_training_step(
    step: Step,
    config: Config,
    dataset: Dataset,
    collection: VideoCollection,
    run_name: str,
    are_inputs_ready: bool,
) -> Step:
    """Return `step`, updated with the status of the stored model or checkpoint of run `run_name`.

    Unless `are_inputs_ready`, extraction is pending, and only the settings may be comparable.
    """
    run_directory = get_run_directory(config.data.work, run_name)
    run = config.get_runs()[run_name]
    stored_paths = [
        path for path in (run_directory.model_path, run_directory.checkpoint_path) if path.exists()
    ]
    if not stored_paths:
        return step
    plan = TrainingPlan(config, dataset, collection.sources, resolve_requirements(config, run))
    try:
        resume_point = find_resume_point(plan, run_directory)[1]
        path = resume_point.path
        reasons = resume_point.stale_reasons
    except EpicError:
        if are_inputs_ready:
            raise
        path = None
        reasons = plan.get_setting_differences(read_run_record(stored_paths[0]))
        if not reasons or plan.requirements.is_detector_pending:
            status = "trained before the pending extraction; may require --overwrite"
            return replace(step, status=status, models=[])
    if path == run_directory.model_path:
        return Step(step.name, DONE)
    status = (
        f"requires --overwrite: {format_truncated_list(reasons, 2)}" if reasons else "resumable"
    )
    return replace(
        step, status=status, models=[] if path else step.models, requires_overwrite=bool(reasons)
    )


def _estimate_model_bytes(run: RunConfig) -> float:
    if not run.decodes_clips:
        return _HEAD_BYTES
    return _MODEL_BYTES.get(run.model_locations["backbone"], _ENCODER_BYTES)
