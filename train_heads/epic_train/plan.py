"""A run's settings and input data, and the check of a stored model against them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from epic_common.config import TASKS, Config, Head, RunConfig, Task
from epic_common.errors import EpicError, format_suggestion, format_truncated_list
from epic_common.files import compute_digest
from epic_common.models.references import DETECTOR, to_portable_references
from epic_common.segments import UNKNOWN_LABEL
from epic_common.spans import UNBOUNDED
from epic_common.stores.artifacts import CODE_REVISION
from epic_common.stores.detector import get_detector_directory, read_detector_record
from epic_common.stores.requirements import Requirements, create_requirements, resolve_requirements
from epic_common.stores.runs import (
    TRAINING_DATA,
    RunRecord,
    get_batch_norm_size,
    get_run_inputs,
    serialize_run_settings,
)
from epic_common.stores.scores import MODEL_INPUT, SEGMENTS_INPUT, ScoresRecord
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import Dataset, count_named_pairs
from epic_manifests.isolation import isolate_splits
from epic_manifests.leaks import check_data_leakage, get_content_ids
from epic_train.data.feature_reader import FeatureReader, open_feature_reader
from epic_train.data.static_limits import measure_static_limits

log = logging.getLogger("epic.train")

_MAX_TIMELINE_CLASSES = 2000


def choose_run(config: Config, task: Head | Sequence[Head] | None, run_name: str) -> RunConfig:
    """Return the run `run_name`, or else the run that `[train]` describes for `task`.

    Raises:
        EpicError: If `run_name` is undefined and `task` is empty, or its heads are not `task`.
    """
    if not task:
        if run := config.get_runs().get(run_name):
            return run
        raise EpicError(
            f"The config has no [runs.{run_name}].{format_suggestion(run_name, config.runs)} "
            "Specify --task."
        )
    default_run = config.get_default_run(task)
    if run := config.runs.get(run_name):
        if run.heads != default_run.heads:
            raise EpicError(
                f"[runs.{run_name}] is a {run.title} run, but --task is {default_run.title}."
            )
        return run
    if config.runs:
        log.warning(
            "The config has no [runs.%s].%s This run uses [train] and [detections]; "
            "`epic-extract` writes only the caches of the runs in [runs].",
            run_name,
            format_suggestion(run_name, config.runs),
        )
    return default_run


def check_labels(dataset: Dataset, run: RunConfig) -> None:
    """Raise `EpicError` if `run` has too many classes, or a training split has invalid labels."""
    if math.prod(len(dataset.classes[task]) for task in run.tasks) > run.MAX_PAIR_COUNT:
        raise EpicError(
            f"A {run.fusion} supports at most {run.MAX_PAIR_COUNT:,} verb × noun pairs. "
            "Define a separate run for each task."
        )
    for task in run.tasks:
        if run.timeline_branch and len(dataset.classes[task]) > _MAX_TIMELINE_CLASSES:
            raise EpicError(
                f"A timeline model supports at most {_MAX_TIMELINE_CLASSES:,} {task}s. "
                "Set train.timeline = false."
            )
        for split in run.splits:
            if not dataset.is_labelled(split, task):
                raise EpicError(
                    f"The split {split!r} has no {task} column to train on. If the column has "
                    f"another name, set data.columns.{task}."
                )
            if any(
                segment.get_label(task) == UNKNOWN_LABEL for segment in dataset.get_split(split)
            ):
                raise EpicError(
                    f"The split {split!r} has {task}s that are missing from `train`. "
                    f"To train on it, list all classes in a file named by data.{task}_classes."
                )


@dataclass(frozen=True)
class TrainingPlan:
    """A run and its requirements, with the current annotations and stores."""

    config: Config
    dataset: Dataset
    sources: VideoSources
    requirements: Requirements
    detector_origins: tuple[str, ...] = ()
    pooled_reader: FeatureReader | None = None
    """A reader of all splits, if one is already open. `open_reader` selects from it."""
    isolates_splits: bool = True
    """Whether a segment's context excludes the spans of its video that are in other splits."""

    @classmethod
    def from_config(
        cls, config: Config, dataset: Dataset, sources: VideoSources, run: RunConfig
    ) -> Self:
        """Return the plan of `run`, with its models resolved from `config`."""
        requirements = resolve_requirements(config, run)
        origins = tuple[str, ...]()
        requirements.check_has_detector()
        variant = run.detector.finetuned_variant if run.detector else None
        if variant is not None and config.finetune.boxes:
            origins = read_detector_record(
                get_detector_directory(config.data.work, variant)
            ).origins
        return cls(config, dataset.exclude_unreviewed(run.splits), sources, requirements, origins)

    @classmethod
    def from_record(
        cls,
        config: Config,
        dataset: Dataset,
        sources: VideoSources,
        record: RunRecord,
        current_run: RunConfig,
    ) -> Self:
        """Return the plan of a finished run, with the settings in `record`.

        Only `clip_features.folder`, which records do not store, is taken from `current_run`.
        """
        run = record.run
        if run.external_features:
            if not current_run.external_features:
                raise EpicError("The run was trained on clip_features. Set clip_features.folder.")
            run = run.override({"clip_features.folder": current_run.external_features.folder})
        requirements = create_requirements(config.data.work, run, record.models)
        dataset = dataset.exclude_unreviewed(run.splits)
        return cls(
            config,
            dataset,
            sources,
            requirements,
            record.detector_origins,
            isolates_splits=record.isolates_splits,
        )

    @property
    def run(self) -> RunConfig:
        return self.requirements.run

    @property
    def classes(self) -> dict[Task, tuple[str, ...]]:
        return {task: self.dataset.classes[task] for task in self.run.tasks}

    @cached_property
    def _isolated_dataset(self) -> Dataset:
        """The dataset with the splits isolated, if the run reads context around a segment."""
        if not self.run.has_context or self.run.anticipation is not None:
            return self.dataset
        return isolate_splits(self.dataset, self.run.splits)

    def describe_shared_videos(self) -> list[str]:
        """Return a warning that lists the videos with training and held-out segments, if any."""
        segments = self._isolated_dataset.get_segments(self.run.splits)
        if not (
            video_ids := sorted(
                {segment.video_id for segment in segments if segment.visible_span != UNBOUNDED}
            )
        ):
            return []
        effect = (
            "Each split's context excludes the other's frames, so those segments have less context."
            if self.isolates_splits
            else "This model is from a release whose context included the other split's frames, "
            "which inflates its accuracy. Delete the run's directory, and retrain it."
        )
        return [
            "Training and held-out segments share the same video: "
            f"{format_truncated_list(video_ids)}. {effect}"
        ]

    def open_reader(self, *splits: str) -> FeatureReader:
        """Return a reader of the segments in `splits`. Raise `EpicError` if a store is stale."""
        segments = (self._isolated_dataset if self.isolates_splits else self.dataset).get_segments(
            splits
        )
        if self.pooled_reader:
            return self.pooled_reader.select_segments(self.requirements, segments)
        return open_feature_reader(self.config.data.work, self.sources, self.requirements, segments)

    @cached_property
    def training(self) -> FeatureReader:
        """The reader of the training splits, whose labels are validated first."""
        check_labels(self.dataset, self.run)
        return self.open_reader(*self.run.splits)

    def compute_training_digest(self, code_revision: int) -> str:
        """Return a digest of the training segments, labels and videos, as of `code_revision`."""
        coverage = self.dataset.coverage if self.run.timeline_branch else {}
        # Only videos with a coverage get a suffix, so that other runs keep their digests.
        suffixes = {video_id: f" {compute_digest(spans)}" for video_id, spans in coverage.items()}
        details = [
            " ".join(str(segment.get_label(task)) for task in self.run.tasks)
            + suffixes.get(segment.video_id, "")
            for segment in self.training.segments
        ]
        return self.training.compute_digest(details, code_revision)

    def open_held_out_splits(
        self, trained_on: Sequence[str], revisions: tuple[str, str]
    ) -> dict[str, FeatureReader]:
        """Return a reader for each split to score, by name.

        Only `val` must be extracted. Other unreadable splits are skipped with a warning, because
        test videos may be added later.

        Args:
            trained_on: The keys of the training segments, to check for data leakage.
            revisions: The detector and encoder revisions that the caches must match.
        """
        readers = {}
        content_ids = get_content_ids(
            self.config.data.work, self.sources, self.dataset.group_by_video()
        )
        for split, segments in self.dataset.splits.items():
            if split in self.run.splits:
                continue
            check_data_leakage(segments, trained_on, self.detector_origins, "A run", content_ids)
            try:
                reader = self.open_reader(split)
                if not reader.matches_revisions(revisions):
                    raise EpicError(
                        f"The cache of {split!r} has the (detector, encoder) revisions "
                        f"{reader.revisions}, but the run requires {revisions}."
                    )
                readers[split] = reader
            except EpicError as error:
                if split == "val":
                    raise
                log.warning("The split %r will not be scored. %s", split, error)
        return readers

    def get_setting_differences(self, record: RunRecord) -> list[str]:
        """Return the reasons of `get_stale_reasons` that require no store to be read."""
        return (
            record.get_stale_reasons(get_run_inputs(self.run, self.requirements.models))
            or record.get_stale_reasons({"batch_norm_batch": get_batch_norm_size(self.run, record)})
            or record.get_stale_reasons({"the classes": self.classes}, record.fixes)
        )

    def get_stale_reasons(self, record: RunRecord) -> list[str]:
        """Return the differences between `record` and this run that affect the weights."""
        if reasons := self.get_setting_differences(record):
            return reasons
        has_same_revisions = self.training.matches_revisions(record.revisions)
        digest = (
            self.compute_training_digest(record.code_revision)
            if has_same_revisions
            else "of other weights"
        )
        return record.get_stale_reasons({TRAINING_DATA: digest})

    def create_record(self) -> RunRecord:
        """Return a `RunRecord` with the fields that all estimators have in common."""
        run = self.run
        dataset = self.dataset
        segments = self.training.segments
        models = to_portable_references(self.requirements.models)
        revisions = {
            spec.model_key: self.training.get_encoder_metadata(name).revision
            for name, spec in run.features.items()
        }
        for key, revision in {**revisions, DETECTOR: self.training.revisions[0]}.items():
            if reference := models.get(key):
                models[key] = reference.model_copy(update={"revision": revision})
        labelled_tasks = [
            task for task in TASKS if all(dataset.is_labelled(split, task) for split in run.splits)
        ]
        return RunRecord(
            settings=serialize_run_settings(run),
            models=models,
            classes=self.classes,
            pairs=count_named_pairs(dataset, segments),
            labels={
                task: dataset.compute_labels_digest(run.splits, task) for task in labelled_tasks
            },
            detector_origins=self.detector_origins,
            training_data=self.compute_training_digest(CODE_REVISION),
            trained_on=tuple(segment.key for segment in segments),
            object_width=self.training.object_width,
            static_limits=measure_static_limits(
                self.requirements.thumbnail_store, self.config.data.work, segments, self.classes
            ),
            isolates_splits=self.isolates_splits,
        )

    def create_scores_record(
        self, run_record: RunRecord, reader: FeatureReader, view_count: int
    ) -> ScoresRecord:
        """Return the record for scores of `reader.segments`, from `view_count` views each."""
        return ScoresRecord(
            model=run_record,
            views=view_count,
            segments=reader.compute_digest(
                [segment.id for segment in reader.segments], CODE_REVISION
            ),
            videos={video_id: video.frames.source for video_id, video in reader.videos.items()},
        )

    def get_scores_stale_reasons(
        self,
        scores_record: ScoresRecord,
        run_record: RunRecord,
        reader: FeatureReader,
        view_count: int,
    ) -> list[str]:
        """Return how the views, model and segments of `scores_record` differ from the arguments."""
        segment_ids = [segment.id for segment in reader.segments]
        digest = reader.compute_digest(segment_ids, scores_record.code_revision)
        return scores_record.get_stale_reasons(
            {"views": view_count, MODEL_INPUT: run_record.identity, SEGMENTS_INPUT: digest}
        )
