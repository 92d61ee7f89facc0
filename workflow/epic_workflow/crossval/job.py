"""The cross-validation job, which extracts once and then trains each run on each fold."""

import json
import logging
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from epic_common.config import TASKS, Config, RunConfig
from epic_common.errors import EpicError, ErrorCollector, format_count, format_truncated_list
from epic_common.files import compute_digest, remove_temporary_files, write_text
from epic_common.runtime.cluster import acquire_lock, get_torchrun_rank
from epic_common.runtime.eta import track_job, track_stage
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.detector import RECORD_FILE, get_detector_directory, read_detector_record
from epic_common.stores.migrations import get_fold_name_settings
from epic_common.stores.runs import RunDirectory
from epic_common.video.sources import VideoSources
from epic_ensemble.members import Member, read_members
from epic_ensemble.out_of_fold import ScoredFold
from epic_extract.finetune.job import list_required_variants
from epic_extract.job import create_video_collection, extract_stores
from epic_manifests.dataset import Dataset, load_pooled_dataset
from epic_manifests.folds import Fold, choose_grouping, make_folds
from epic_manifests.holdout import Grouping
from epic_manifests.leaks import get_content_ids
from epic_train.job import find_resume_point, finish_run, list_splits_to_score
from epic_train.plan import TrainingPlan, check_labels
from epic_workflow.check.weights import require_weights
from epic_workflow.choices import PriorChoice, select_planned_members
from epic_workflow.crossval.result import CrossValidation
from epic_workflow.crossval.summary import CrossValidationPlan, Options, Summariser
from epic_workflow.steps import (
    PretrainedModel,
    adopt_predicted_features,
    list_required_stores,
    list_store_steps,
    restrict_to_labelled_tasks,
)
from epic_workflow.time_estimate import estimate_stage_seconds, estimate_training_seconds

log = logging.getLogger("epic.crossval")


def cross_validate(
    config: Config,
    by: Grouping | None = None,
    folds: int | None = None,
    seeds: int = 1,
    prior: PriorChoice = None,
) -> CrossValidation:
    """Train the config's runs on grouped folds of all labelled splits, and evaluate them.

    It extracts missing features, and resumes after an interruption. It writes `predictions.csv`
    and `metrics.json` under `crossval/` in the work directory. The runs of `epic run` are not
    modified.

    Args:
        config: The result of `load_config`.
        by: The grouping, "participant" or "video". By default, participants if there are several.
        folds: The number of folds. By default, one for each group, up to ten.
        seeds: The number of seeds per fold, counting up from `train.seed`. The folds are the same
            for every seed.
        prior: "frequency", "conditional", "fitted" or "none". By default, `ensemble.prior`.

    Returns:
        The pooled out-of-fold metrics, and the metrics of each fold, seed and run.

    Raises:
        EpicError: If an argument, the data or the weights are invalid, there are too few groups,
            a video cannot be extracted, or the process was started by torchrun.
    """
    if get_torchrun_rank()[1] > 1:
        raise EpicError("`epic crossval` runs as a single process. Start it without torchrun.")
    try:
        options = Options(by=by, folds=folds, seeds=seeds, prior=prior)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise EpicError(
            f"{first_error['loc'][0]} = {first_error['input']!r}: {first_error['msg']}."
        ) from error
    plan = _create_plan(config, options)
    work_directory = config.data.work
    stage_seconds = _prepare_extraction(plan)
    summariser = Summariser(plan)
    with acquire_lock(work_directory, "crossval"), track_job(stage_seconds):
        summary = extract_stores(
            plan.config, list_required_stores(plan.config), list(plan.dataset.splits)
        )
        log.info("%s", summary)
        summary.raise_if_failed()
        result = summariser.summarise(_score_folds(plan, allow_training=True))
        metrics_path = _get_metrics_path(work_directory)
        for path in (result.pooled.predictions, metrics_path):
            remove_temporary_files(path)
        # Delete first, so that a kill cannot leave old metrics beside new predictions.
        metrics_path.unlink(missing_ok=True)
        result.write_predictions()
        content = result.as_dict() | {"options": options.model_dump()}
        write_text(metrics_path, json.dumps(content, indent=2) + "\n")
    return result


def load_last_cross_validation(config: Config) -> CrossValidation | None:
    """Recompute the last cross-validation's result from its stored scores, or return None.

    Raises:
        EpicError: If `crossval/metrics.json` is corrupt, or the runs or data have changed.
    """
    if not (path := _get_metrics_path(config.data.work)).exists():
        return None
    try:
        options = Options.model_validate(json.loads(path.read_bytes())["options"])
    except (ValueError, KeyError, TypeError) as error:
        raise EpicError(f"{path} is corrupt. Run `epic crossval` again.") from error
    plan = _create_plan(config, options)
    return Summariser(plan).summarise(_score_folds(plan, allow_training=False))


def _get_metrics_path(work_directory: Path) -> Path:
    return work_directory / "crossval" / "metrics.json"


def _create_plan(config: Config, options: Options) -> CrossValidationPlan:
    """Return the plan of folds and members. Invalid annotations or settings raise here."""
    config, dataset = restrict_to_labelled_tasks(config), load_pooled_dataset(config.data)
    runs = config.get_runs()
    members = select_planned_members(config)
    if undefined_runs := sorted(
        {name for weights in members.values() for name in weights} - runs.keys()
    ):
        raise EpicError(
            "[ensemble] lists undefined runs, which cannot be trained on the folds: "
            f"{format_truncated_list(undefined_runs)}. Add a [runs.NAME] for each, or remove them."
        )
    for run in runs.values():
        check_labels(dataset, _create_fold_run(run))
    tasks = [task for task in TASKS if dataset.is_labelled("train", task)]
    splits = {}
    for name, segments in dataset.splits.items():
        if all(has_labels := [dataset.is_labelled(name, task) for task in tasks]):
            splits[name] = segments
        elif any(has_labels):
            log.warning("Split %r is skipped: a label column of `train` is missing from it.", name)
    dataset = replace(dataset, splits=splits)
    _check_detector(config, dataset)
    segments = dataset.get_segments(splits)
    sources = VideoSources.from_config(config.data)
    content_ids = get_content_ids(config.data.work, sources, dataset.group_by_video())
    grouping = options.by or choose_grouping(segments)
    folds = make_folds(dataset.classes, segments, grouping, options.folds, content_ids)
    folds = [
        replace(fold, dataset=replace(fold.dataset, coverage=dataset.coverage)) for fold in folds
    ]
    return CrossValidationPlan(config, options, dataset, sources, grouping, folds, members)


def _prepare_extraction(plan: CrossValidationPlan) -> dict[Hashable, float]:
    """Load the weights that extraction and the folds need, and return each stage's duration."""
    config = plan.config
    errors = ErrorCollector()
    collection = create_video_collection(config, list(plan.dataset.splits))
    adopt_predicted_features(config, collection)
    steps = list_store_steps(config, collection, errors)
    models = [model for step in steps for model in step.models]
    for run in config.get_runs().values():
        # With nothing to extract, a text model's error is immediate, so it is not preloaded.
        models += map(PretrainedModel, run.training_models if run.decodes_clips or models else ())
    require_weights(config, models, errors)
    stage_seconds = estimate_stage_seconds(config, plan.dataset, collection, steps)
    for name, run in config.get_runs().items():
        fold_seconds = estimate_training_seconds(
            config, plan.folds[0].dataset, _create_fold_run(run)
        )
        stage_seconds[f"train {name}"] = fold_seconds * len(plan.folds) * plan.options.seeds
    return stage_seconds


def _check_detector(config: Config, dataset: Dataset) -> None:
    """Raise `EpicError` if a fine-tuned detector is missing, or trained on `dataset`'s videos."""
    hint = "Set detections.detector to a pretrained detector, or fine-tune on other videos."
    for variant in list_required_variants(config):
        directory = get_detector_directory(config.data.work, variant)
        if not (directory / RECORD_FILE).exists():
            raise EpicError(
                f"The fine-tuned detector in {directory} is missing. All folds share one detector, "
                f"which must not be trained on their videos. {hint}"
            )
        if leaked_videos := sorted(
            dataset.group_by_video().keys() & read_detector_record(directory).origins
        ):
            raise EpicError(
                "The detector was fine-tuned on images from "
                f"{format_truncated_list(leaked_videos)}. {hint}"
            )


def _create_fold_run(run: RunConfig, seed_offset: int = 0) -> RunConfig:
    """Return `run` for a fold's `train` split, with `seed_offset` added to its seed."""
    return run.override({"splits": ("train",), "seed": (run.seed + seed_offset) % 2**31})


def _score_folds(plan: CrossValidationPlan, allow_training: bool) -> list[list[ScoredFold]]:
    """Return the scored folds, indexed by seed and then by fold.

    With `allow_training`, missing runs are trained. Otherwise they raise `EpicError`.
    """
    seed_offsets = range(plan.options.seeds)
    folds = plan.folds
    if allow_training:
        count_texts = (
            format_count(len(plan.config.get_runs()), "run"),
            format_count(len(seed_offsets), "seed"),
        )
        log.info("%d folds by %s, %s, %s.", len(folds), plan.by, *count_texts)
    members = {}
    for name, run in plan.config.get_runs().items():
        with track_stage(f"train {name}"):
            progress = create_progress_bar(
                _iter_fold_members(plan, name, run, allow_training),
                f"cross-validate {name}",
                len(folds) * len(seed_offsets),
                allow_training,
                unit="folds",
                measures_stage=True,
            )
            members[name] = dict(iter(progress))
    return [
        [
            ScoredFold(
                fold,
                {
                    name: run_members[seed_offset, fold_index]
                    for name, run_members in members.items()
                },
            )
            for fold_index, fold in enumerate(folds)
        ]
        for seed_offset in seed_offsets
    ]


def _iter_fold_members(
    plan: CrossValidationPlan, run_name: str, run: RunConfig, allow_training: bool
) -> Iterator[tuple[tuple[int, int], list[Member]]]:
    """Yield `((seed_offset, fold_index), members)` with the out-of-fold scores of `run_name`."""
    config = plan.config
    dataset = plan.dataset
    sources = plan.sources
    # Folds hold out whole videos, so the original splits need no isolation.
    pooled_plan = replace(
        TrainingPlan.from_config(config, dataset, sources, run), isolates_splits=False
    )
    reader = pooled_plan.open_reader(*dataset.splits)
    for seed_offset in range(plan.options.seeds):
        seed_plan = TrainingPlan.from_config(
            config, dataset, sources, current_run := _create_fold_run(run, seed_offset)
        )
        for fold_index, fold in enumerate(plan.folds):
            directory = _get_fold_run_directory(plan, fold, run_name, seed_plan)
            fold_plan, resume_point = find_resume_point(
                replace(seed_plan, dataset=fold.dataset, pooled_reader=reader), directory
            )
            if not allow_training:
                if list_splits_to_score(fold_plan, current_run, directory, resume_point)[1]:
                    raise EpicError(
                        "The labels, the videos or the runs have changed since the "
                        "cross-validation. Run `epic crossval` again."
                    )
            elif (result := finish_run(fold_plan, current_run, directory, resume_point)).trained:
                top1 = (result.accuracy["val"] or {})["top1"]
                log_arguments = run_name, current_run.seed, fold_index + 1, len(plan.folds)
                log.info("%s, seed %d, fold %d of %d: top-1 %.1f.", *log_arguments, top1)
            yield (
                (seed_offset, fold_index),
                read_members(directory.get_scores_path("val"), fold.dataset, run_name),
            )


def _get_fold_run_directory(
    plan: CrossValidationPlan, fold: Fold, run_name: str, training_plan: TrainingPlan
) -> RunDirectory:
    """Return the directory of run `run_name` on `fold`.

    The path contains digests of the fold and the settings, so no finished run is overwritten.
    """
    models = {key: ref and ref.identity for key, ref in training_plan.requirements.models.items()}
    fold_directory = (
        plan.config.data.work / "crossval" / f"{plan.by}-{compute_digest(fold.held_out)[:8]}"
    )
    settings = get_fold_name_settings(training_plan.run.get_fingerprint() | models)
    return RunDirectory(fold_directory / f"{run_name}-{compute_digest(settings)[:8]}")
