"""The `epic run` command, which runs each stage in order and skips up-to-date outputs."""

import logging
from dataclasses import dataclass, field

from epic_common.config import Config
from epic_common.errors import EpicError, ErrorCollector, format_count
from epic_common.runtime.cluster import get_torchrun_rank
from epic_common.runtime.eta import track_job, track_stage
from epic_common.stores.clips import CLIPS
from epic_common.stores.runs import get_run_directory, read_finished_runs
from epic_common.stores.thumbnails import THUMBNAILS
from epic_common.video.identity import is_frames_identity
from epic_ensemble.ensemble import Ensemble
from epic_ensemble.job import submit, write_evaluation
from epic_ensemble.timelines import TimelineSource
from epic_extract.finetune.job import FinetunedDetector, finetune_detector, list_required_variants
from epic_extract.job import create_video_collection, extract_stores
from epic_manifests.dataset import Dataset, load_dataset
from epic_train.job import TrainedRun, train
from epic_workflow.check.runs import check_runs
from epic_workflow.check.weights import require_weights
from epic_workflow.choices import choose_prior, select_planned_members
from epic_workflow.steps import (
    adopt_predicted_features,
    list_required_splits,
    list_required_stores,
    list_steps,
    restrict_to_labelled_tasks,
)
from epic_workflow.study import format_paper_table, format_runs_table
from epic_workflow.time_estimate import estimate_stage_seconds

log = logging.getLogger("epic.run")


@dataclass
class PipelineResult:
    """The result of `run_stages`.

    Attributes:
        detectors: The fine-tuned detectors that the runs use.
        runs: The result of each run, by name.
        from_frames: The number of videos that were read from EPIC's 256p frames.
    """

    detectors: list[FinetunedDetector] = field(default_factory=list)
    runs: dict[str, TrainedRun] = field(default_factory=dict)
    from_frames: int = 0


def run_stages(config: Config, overwrite: bool = False) -> PipelineResult:
    """Run fine-tuning, extraction and training, skipping the outputs that are up to date.

    Args:
        config: The result of `load_config`.
        overwrite: Whether to replace a detector or run whose settings or data have changed.

    Returns:
        The fine-tuned detectors (`detectors`), and each `TrainedRun` by name (`runs`).

    Raises:
        EpicError: If the data or weights are invalid, a video cannot be extracted, a stale model
            requires `overwrite`, or the process was started by torchrun.
    """
    if get_torchrun_rank()[1] > 1:
        raise EpicError(
            "`epic run` does not support torchrun. Launch each stage's command instead."
        )
    config, dataset = restrict_to_labelled_tasks(config), load_dataset(config.data)
    result = PipelineResult()
    splits = list_required_splits(config, dataset)
    errors = ErrorCollector()
    # Validate before extraction, which can take hours. An unreadable video is not an error here,
    # so that the other videos are still extracted.
    check_runs(config, dataset, errors)
    collection = create_video_collection(config, splits)
    adopt_predicted_features(config, collection)
    steps = list_steps(config, dataset, collection, errors)
    feature_errors = (step.errors for step in steps if step.store and step.store.kind == "features")
    errors += [
        f"{video_id}: {message}"
        for step_errors in feature_errors
        for video_id, message in list(step_errors.items())[:5]
    ]
    require_weights(config, [model for step in steps for model in step.models], errors)
    for variant in list_required_variants(config):
        result.detectors.append(finetune_detector(config, overwrite, variant))
    if result.detectors:  # A fine-tuned detector's cache has another directory.
        steps = list_steps(config, dataset, collection, ErrorCollector())
    with track_job(estimate_stage_seconds(config, dataset, collection, steps)):
        log.info("%s", summary := extract_stores(config, list_required_stores(config), splits))
        summary.raise_if_failed()
        for name, run in config.get_runs().items():
            with track_stage(f"train {name}"):
                result.runs[name] = train(config, run.heads, name, overwrite=overwrite)
            log.info("%s", result.runs[name])
    frame_statuses = {
        video_id: status
        for step in steps
        if step.store in (CLIPS, THUMBNAILS)
        for video_id, status in step.statuses.items()
    }
    result.from_frames = sum(
        is_frames_identity(status.source) for status in frame_statuses.values()
    )
    _mark_superseded_runs(config, dataset)
    return result


def _mark_superseded_runs(config: Config, dataset: Dataset) -> None:
    """Mark runs whose task no longer has labels, to exclude them from the default members."""
    for name, record in read_finished_runs(config.data.work).items():
        if not all(dataset.classes[task] for task in record.run.tasks):
            get_run_directory(config.data.work, name).superseded_marker.touch()


def run_pipeline(config: Config, overwrite: bool = False, timelines: bool = False) -> str:
    """Call `run_stages`, evaluate the ensemble, and return the results as text.

    With `timelines`, the timelines of `val` are evaluated even if no run has a timeline model.
    """
    config = restrict_to_labelled_tasks(config)
    members = select_planned_members(config)
    prior = choose_prior(config, None, members)
    result = run_stages(config, overwrite)
    sections = _describe_provenance(config, result)
    if config.runs:
        sections.append(format_runs_table(result.runs))
    ensemble = Ensemble(config, tasks=list(members))
    scored_splits = [
        set(result.runs[name].accuracy) for name in ensemble.runs if name in result.runs
    ]
    held_out_splits = sorted(set.intersection(*scored_splits)) if scored_splits else ["val"]
    has_timeline_model = any(ensemble.records[name].gaps for name in ensemble.runs)
    for split in held_out_splits if has_timeline_model else ():
        try:
            if (source := TimelineSource(config, ensemble, split)).read_timelines() is None:
                # Importing the predictor takes a sixth of the time of an up-to-date `epic run`.
                from epic_workflow.predict.timeline_evaluation import update_joint_timelines

                update_joint_timelines(config, source)
        except EpicError as error:  # The other results do not need the source videos.
            log.warning("The timelines of %r cannot be predicted. %s", split, error)
    if "val" in held_out_splits:
        sections.append(str(evaluation := write_evaluation(config, ensemble, "val", prior)))
        if timelines and not evaluation.timeline:
            from epic_workflow.predict.timeline_evaluation import evaluate_sliding_windows

            sections.append(str(evaluate_sliding_windows(config)))
        sections.append(format_paper_table(config, result.runs, evaluation))
    if path := config.ensemble.submission:
        sections.append(f"{path}: {submit(config, path, prior):,} segments.")
    elif config.data.dataset is None:
        sections += [
            str(write_evaluation(config, ensemble, split, prior))
            for split in held_out_splits
            if split != "val"
        ]
    if not held_out_splits:
        sections.append(
            "Ensemble evaluation is skipped: no split is held out from all of its members."
            if any(run.accuracy for run in result.runs.values())
            else "Training finished. Evaluation is skipped: the runs have no held-out split."
        )
    return "\n\n".join(filter(None, sections))


def _describe_provenance(config: Config, result: PipelineResult) -> list[str]:
    """Return notes on the detectors and frame sources, which affect comparability."""
    notes = [f"Detector {detector.name}: {detector.description}" for detector in result.detectors]
    for variant in () if config.finetune.boxes else config.list_finetuned_variants():
        notes.append(
            f"Detector: finetune.boxes is not set, so "
            f"{config.finetune.select_variant(variant).detector} was used unchanged. "
            "The paper's detector was fine-tuned."
        )
    if result.from_frames:
        count_text = format_count(result.from_frames, "video")
        notes.append(f"The source of {count_text} was EPIC's 256p frames, not video files.")
    return notes
