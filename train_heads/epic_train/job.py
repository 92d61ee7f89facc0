"""Training and scoring of one run, resumed from the state of its directory."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from epic_common.accuracy import METRIC_HEADINGS
from epic_common.config import Config, Head, RunConfig
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import remove_temporary_files
from epic_common.models.plugins import Plugins
from epic_common.runtime.cluster import acquire_lock, get_torchrun_rank
from epic_common.stores.runs import (
    RunDirectory,
    RunRecord,
    check_same_classes,
    get_run_directory,
    read_run_record,
)
from epic_common.stores.scores import read_scores, write_scores
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import Dataset, load_dataset
from epic_train.data.feature_reader import FeatureReader
from epic_train.data.labels import compute_accuracy, group_accuracy_by_head
from epic_train.estimator import create_estimator
from epic_train.plan import TrainingPlan, choose_run


@dataclass(frozen=True)
class TrainedRun:
    """The result of `train`.

    Attributes:
        folder: The run's directory.
        trained: Whether this call trained the model. False if it was already finished.
        accuracy: For each scored split, `top1`, `top5`, `mean_class_accuracy` and `macro_f1` in
            percent, or None if the split has no labels. With several heads, these keys describe
            the last head, and each head also has prefixed keys such as `verb_top1`.
        notes: Messages on how the timeline model, if any, treated the gaps between labels, and
            on the videos that have both training and held-out segments.
    """

    folder: Path
    trained: bool
    accuracy: dict[str, dict[str, float] | None]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [f"{self.folder}: {'trained' if self.trained else 'already trained'}."]
        for split, metrics in self.accuracy.items():
            if not metrics:
                lines.append(f"  {split}: scored")
                continue
            for head, values in group_accuracy_by_head(metrics).items():
                texts = map("{} {:.2f}".format, METRIC_HEADINGS.values(), values)
                lines.append(f"  {split}: {head and head + ' '}{', '.join(texts)}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


class ResumePoint(NamedTuple):
    """The stored state from which a run continues."""

    path: Path | None
    """Path of the finished model or of a checkpoint. None if training starts at step 0."""
    stale_reasons: list[str]
    """Differences from another run that the directory contains. Empty if there is none."""


def train(
    config: Config,
    task: Head | Sequence[Head] | None = None,
    name: str | None = None,
    *,
    overwrite: bool = False,
    score_only: bool = False,
) -> TrainedRun:
    """Train a run, then score the splits that it did not train on.

    An interrupted run resumes from its checkpoint. For a finished run, only the splits with
    missing or stale scores are scored.

    Args:
        config: The project's config, from `load_config`.
        task: "verb", "noun" or "action", or a sequence of them for several heads on one backbone.
            Optional if the config defines the run `name`.
        name: The name of the run's directory and of its `[runs.NAME]` table. Defaults to the
            task's name.
        overwrite: Whether to replace a run with other settings or data. Its model remains
            until the new model is finished.
        score_only: Whether to score the finished run with its stored settings, ignoring the
            training settings in `config`.

    Returns:
        The run's directory, and its accuracy on each scored split.

    Raises:
        EpicError: If neither `task` nor `name` identifies a run, the directory contains a run with
            other settings or data, a required store is missing or stale, or training diverges.
    """
    if not (task or name):
        raise EpicError("Specify --task, or the --name of a run in the config.")
    name = name or "-".join(config.get_default_run(task or ()).heads)
    work_directory = config.data.work
    dataset = load_dataset(config.data)
    directory = get_run_directory(work_directory, name)
    current_run = choose_run(config, task, name)
    sources = VideoSources.from_config(config.data)
    with (
        acquire_lock(work_directory, f"run-{name}")
        if get_torchrun_rank()[0] == 0
        else nullcontext()
    ):
        if score_only:
            plan = _create_scoring_plan(config, dataset, sources, current_run, directory)
            resume_point = ResumePoint(directory.model_path, [])
            if not plan.run.decodes_clips:  # Only the cached views can be scored.
                current_run = current_run.override({"views": plan.run.views})
        else:
            plan, resume_point = find_resume_point(
                TrainingPlan.from_config(config, dataset, sources, current_run), directory
            )
        if resume_point.stale_reasons and not overwrite:
            raise EpicError(
                f"{directory.path} contains a different run: "
                f"{format_truncated_list(resume_point.stale_reasons)}. Train under a new --name, "
                "replace it with --overwrite, or score it with `epic-train --score-only`."
            )
        result = finish_run(plan, current_run, directory, resume_point, keep_checkpoint=score_only)
        directory.superseded_marker.unlink(missing_ok=True)
        return result


def finish_run(
    plan: TrainingPlan,
    current_run: RunConfig,
    directory: RunDirectory,
    resume_point: ResumePoint,
    keep_checkpoint: bool = False,
) -> TrainedRun:
    """Complete a run's remaining training and scoring. The caller must hold the run's lock.

    Args:
        plan: The run to train or score.
        current_run: The config's run, which supplies `views`, `micro_batch` and `precision`.
        directory: The run's directory.
        resume_point: The result of `find_resume_point`.
        keep_checkpoint: Whether to skip deleting a remaining checkpoint of the finished model.

    Returns:
        The run's result. Its `accuracy` is empty on every rank but 0.
    """
    rank, rank_count = get_torchrun_rank()
    is_main_rank = rank == 0
    # Checked before torch is imported, so that invalid input or a finished run returns quickly.
    readers, unscored_readers = list_splits_to_score(plan, current_run, directory, resume_point)
    if (
        (must_train := resume_point.path != directory.model_path)
        or unscored_readers
        or rank_count > 1
    ):
        _run_estimator(plan, current_run, directory, resume_point, unscored_readers)
    checkpoint_path = directory.checkpoint_path
    # A killed process can leave the finished model's checkpoint. Another run's is not deleted.
    if (
        is_main_rank
        and checkpoint_path.exists()
        and not keep_checkpoint
        and not plan.get_stale_reasons(read_run_record(checkpoint_path))
    ):
        checkpoint_path.unlink()
    accuracy = {
        split: _read_accuracy(plan.dataset, directory.get_scores_path(split), split)
        for split in readers
        if is_main_rank
    }
    gaps = read_run_record(directory.model_path).gaps if is_main_rank else None
    notes = [*(gaps.notes if gaps else ()), *plan.describe_shared_videos()]
    return TrainedRun(directory.path, must_train, accuracy, notes)


def _run_estimator(
    plan: TrainingPlan,
    current_run: RunConfig,
    directory: RunDirectory,
    resume_point: ResumePoint,
    unscored_readers: dict[str, FeatureReader],
) -> None:
    """Fit or load the model, and write the scores of each split in `unscored_readers`.

    `current_run` supplies `views`, `micro_batch` and `precision`.
    """
    is_main_rank = get_torchrun_rank()[0] == 0
    run = plan.run.override(
        {"micro_batch": current_run.micro_batch, "precision": current_run.precision}
    )
    estimator = create_estimator(run, plan.config.hardware, Plugins.from_config(plan.config))
    if not (is_main_rank or estimator.IS_DISTRIBUTED):
        return
    if is_main_rank:
        for path in (
            directory.model_path,
            directory.checkpoint_path,
            *map(directory.get_scores_path, unscored_readers),
        ):
            remove_temporary_files(path)
    if resume_point.path == directory.model_path:
        estimator.load(directory.model_path)
    else:
        estimator.fit(plan, directory, resume_point.path, unscored_readers.get("val"))
    for split, reader in unscored_readers.items():
        scores = estimator.predict_log_proba(reader, current_run.views, f"score {split}")
        scores_record = plan.create_scores_record(estimator.record, reader, current_run.views)
        if timeline_model := estimator.timeline_model:
            from epic_train.timeline.scoring import predict_timelines

            timelines = predict_timelines(timeline_model, estimator.record, reader, plan.dataset)
            scores_record = scores_record.model_copy(update={"timelines": timelines})
        if is_main_rank:
            write_scores(directory.get_scores_path(split), scores_record, reader.segments, scores)
    estimator.synchronize_ranks()


def list_splits_to_score(
    plan: TrainingPlan, current_run: RunConfig, directory: RunDirectory, resume_point: ResumePoint
) -> tuple[dict[str, FeatureReader], dict[str, FeatureReader]]:
    """Return readers by split name: of all held-out splits, and of those without valid scores."""
    if resume_point.path != directory.model_path:
        training_keys = [segment.key for segment in plan.training.segments]
        readers = plan.open_held_out_splits(training_keys, plan.training.revisions)
        return readers, readers
    record = read_run_record(directory.model_path)
    readers = plan.open_held_out_splits(record.trained_on, record.revisions)
    unscored_readers = {}
    for split, reader in readers.items():
        path = directory.get_scores_path(split)
        scores_record = read_scores(path)[1] if path.exists() else None
        if not scores_record or plan.get_scores_stale_reasons(
            scores_record, record, reader, current_run.views
        ):
            unscored_readers[split] = reader
    return readers, unscored_readers


def find_resume_point(
    plan: TrainingPlan, directory: RunDirectory
) -> tuple[TrainingPlan, ResumePoint]:
    """Return the plan to continue with, and the model or checkpoint in `directory` that matches it.

    For a run from an earlier release, the plan has that run's classes and split isolation.
    """
    stale_reasons: list[str] = []
    for path in filter(Path.exists, (directory.model_path, directory.checkpoint_path)):
        record = read_run_record(path)
        dataset = _restore_legacy_classes(plan.dataset, record)
        isolates_splits = plan.isolates_splits and record.isolates_splits
        stored_plan = plan  # Reusing `plan` reuses its cached training reader.
        if dataset is not plan.dataset or isolates_splits != plan.isolates_splits:
            stored_plan = replace(plan, dataset=dataset, isolates_splits=isolates_splits)
        if not (reasons := stored_plan.get_stale_reasons(record)):
            return stored_plan, ResumePoint(path, stale_reasons)
        stale_reasons = stale_reasons or reasons
    return plan, ResumePoint(None, stale_reasons)


def _create_scoring_plan(
    config: Config,
    dataset: Dataset,
    sources: VideoSources,
    current_run: RunConfig,
    directory: RunDirectory,
) -> TrainingPlan:
    """Return the plan of the finished run in `directory`, after checking its heads and classes."""
    if not directory.model_path.exists():
        raise EpicError(f"{directory.path} contains no finished run to score.")
    record = read_run_record(directory.model_path)
    if record.run.heads != current_run.heads:
        raise EpicError(
            f"{directory.path} is a {record.run.title} run, but --task is {current_run.title}."
        )
    dataset = _restore_legacy_classes(dataset, record)
    for task, classes in record.classes.items():
        check_same_classes(task, classes, dataset.classes[task], directory.model_path)
    return TrainingPlan.from_record(config, dataset, sources, record, current_run)


def _restore_legacy_classes(dataset: Dataset, record: RunRecord) -> Dataset:
    """Return `dataset` with a class for each unused class number, if `record` has such classes.

    Releases up to 0.2.0 created these classes.
    """
    for task, classes in record.classes.items():
        if classes != dataset.classes[task]:
            padded_dataset = dataset.fill_class_gaps(task)
            if classes == padded_dataset.classes[task]:
                dataset = padded_dataset
    return dataset


def _read_accuracy(dataset: Dataset, path: Path, split: str) -> dict[str, float] | None:
    """Return the metrics of the score file at `path`, or None if `split` has no labels."""
    arrays, record = read_scores(path)
    assert record is not None
    segments_by_id = {segment.id: segment for segment in dataset.get_split(split)}
    segments = [segments_by_id[segment_id] for segment_id in arrays["narration_id"].tolist()]
    scores = {head: arrays[f"{head}_output"] for head in record.model.run.heads}
    return compute_accuracy(scores, segments, record.model) or None
