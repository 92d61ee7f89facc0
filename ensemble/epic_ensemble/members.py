"""Reading and validation of the members' scores."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Config, Task
from epic_common.errors import EpicError, format_truncated_list
from epic_common.segments import Segment
from epic_common.stores.requirements import create_frame_store
from epic_common.stores.runs import RunRecord, check_same_classes, get_run_directory
from epic_common.stores.scores import MODEL_INPUT, ScoresRecord
from epic_common.stores.store import CacheStatus, VideoCollection
from epic_common.video.identity import match_recorded_identity, to_revision_identity
from epic_common.video.sources import VideoSources
from epic_ensemble.action_fusion import Actions
from epic_ensemble.action_scores import ActionScores, read_actions
from epic_ensemble.fusion import Scores, to_log_probabilities
from epic_ensemble.score_files import read_score_file
from epic_manifests.dataset import Dataset
from epic_manifests.leaks import check_data_leakage

log = logging.getLogger("epic.ensemble")

_RESCORE_HINT = "Recompute the scores with `epic-train --score-only`."


@dataclass(frozen=True)
class Member:
    """One model's scores for one task."""

    name: str
    path: Path
    task: Task
    weight: float
    row_by_id: dict[str, int]
    scores: NDArray[np.float64]  # (rows, classes), log-probabilities
    segment_keys: list[str] | None
    record: ScoresRecord | None
    actions: ActionScores | None = None
    """The model's action scores, if it has any. Its verb and noun members both refer to them."""

    @property
    def model(self) -> RunRecord | None:
        """The record of the run that produced the scores, or None for a third-party file."""
        return self.record.model if self.record else None

    def has_any_segment(self, segments: Sequence[Segment]) -> bool:
        return any(segment.id in self.row_by_id for segment in segments)

    def get_scores(self, segments: Sequence[Segment]) -> NDArray[np.float64]:
        """Return the log-probabilities of `segments`, in their order: (segments, classes).

        Raises:
            EpicError: If a segment has no scores, has changed since it was scored, or overlaps the
                model's training data.
        """
        if missing_ids := [segment.id for segment in segments if segment.id not in self.row_by_id]:
            raise EpicError(
                f"{self.path} has no scores for {format_truncated_list(missing_ids)}. "
                f"{_RESCORE_HINT if self.record else ''}"
            )
        rows = [self.row_by_id[segment.id] for segment in segments]
        if self.segment_keys:
            pairs = zip(segments, rows, strict=True)
            if changed_ids := [
                segment.id for segment, row in pairs if self.segment_keys[row] != segment.key
            ]:
                raise EpicError(
                    f"{self.path} is stale: the video or times of "
                    f"{format_truncated_list(changed_ids)} have changed. " + _RESCORE_HINT
                )
        if self.model:
            check_data_leakage(
                segments, self.model.trained_on, self.model.detector_origins, self.name
            )
        return self.scores[rows]

    def get_action_scores(self, segments: Sequence[Segment]) -> ActionScores | None:
        return self.actions and self.actions.select_rows(
            [self.row_by_id[segment.id] for segment in segments]
        )


Members = dict[Task, list[Member]]


def gather_scores(members: Members, segments: Sequence[Segment]) -> tuple[Scores, Actions]:
    """Return the verb and noun scores and the action scores of `members` for `segments`."""
    return (
        {
            task: [member.get_scores(segments) for member in group]
            for task, group in members.items()
        },
        {
            task: [member.get_action_scores(segments) for member in group]
            for task, group in members.items()
        },
    )


def read_members(path: Path, dataset: Dataset, member_name: str) -> list[Member]:
    """Read a score file as one member for each task that it covers.

    Args:
        path: The .npz, .pt or .pkl score file.
        dataset: The annotations that the file's segment ids and classes must match.
        member_name: The name of the returned members.

    Raises:
        EpicError: If the file is unreadable or malformed, or does not match `dataset`.
    """
    arrays, record = read_score_file(path)
    tasks = [task for task in TASKS if f"{task}_output" in arrays]
    raw_ids = arrays.get("narration_id", arrays.get("uid"))
    if raw_ids is None or raw_ids.ndim != 1 or not (tasks or "action_output" in arrays):
        raise EpicError(
            f"{path} must contain a list of ids, as narration_id or uid, "
            "and verb_output, noun_output or action_output."
        )
    has_float_ids = raw_ids.dtype.kind == "f" and bool(np.all(raw_ids % 1 == 0))
    ids: list[str] = (raw_ids.astype(np.int64) if has_float_ids else raw_ids).astype(str).tolist()
    scores = {}
    for task in tasks:
        padded_dataset = dataset.fill_class_gaps(task)
        output = arrays[f"{task}_output"]
        # Third-party tools, and releases up to 0.2.0, also write columns for unused class numbers.
        is_padded = output.shape[1:] == (len(padded_dataset.classes[task]),)
        if record:
            classes = (padded_dataset if is_padded else dataset).classes[task]
            check_same_classes(task, record.model.classes[task], classes, path)
        if is_padded and padded_dataset is not dataset:
            output = _select_columns(output, dataset.class_numbers[task])
        _check_scores(output, ids, task, dataset, path)
        scores[task] = to_log_probabilities(output)
    if duplicate_ids := [segment_id for segment_id, count in Counter(ids).items() if count > 1]:
        raise EpicError(
            f"{path} contains the ids {format_truncated_list(duplicate_ids)} more than once. "
            "Keep one row for each id."
        )
    known_ids = {segment.id for segment in dataset.get_segments(dataset.splits)}
    if unknown_ids := [segment_id for segment_id in ids if segment_id not in known_ids]:
        raise EpicError(
            f"{path} has scores for segments that are not in the annotations: "
            f"{format_truncated_list(unknown_ids)}. " + (_RESCORE_HINT if record else "")
        )
    row_by_id = {segment_id: row for row, segment_id in enumerate(ids)}
    segment_keys = arrays["segment_key"].tolist() if record else None
    actions = None
    if "action_output" in arrays:
        for task, classes in record.model.classes.items() if record else ():
            check_same_classes(task, classes, dataset.classes[task], path)
        if not record and any(dataset.fill_class_gaps(task) is not dataset for task in TASKS):
            raise EpicError(
                f"{path} indexes actions by class number, but the annotations' numbers have gaps. "
                "Set data.verb_classes and data.noun_classes to lists numbered contiguously from 0."
            )
        verb_count, noun_count = (len(dataset.classes[task]) for task in TASKS)
        actions = read_actions(arrays, ids, verb_count, noun_count, path)
        for task in (task for task in TASKS if task not in tasks):
            scores[task] = to_log_probabilities(
                actions.compute_marginal(task, verb_count, noun_count)
            )
    return [
        Member(member_name, path, task, 1, row_by_id, task_scores, segment_keys, record, actions)
        for task, task_scores in scores.items()
    ]


def _select_columns(scores: NDArray[Any], columns: Sequence[int]) -> NDArray[Any]:
    """Return the given `columns` of `scores`, as log-probabilities if `scores` is valid.

    The conversion comes first: a subset of probabilities does not sum to 1, so it would be
    interpreted as logits.
    """
    has_finite_scores = scores.dtype.kind in "fiu" and np.isfinite(scores.max(axis=1)).all()
    return (to_log_probabilities(scores) if has_finite_scores else scores)[:, list(columns)]


def _check_scores(
    scores: NDArray[Any], ids: list[str], task: Task, dataset: Dataset, path: Path
) -> None:
    """Check that `scores` is numeric, has the shape (ids, classes) and finite row maxima."""
    if scores.ndim != 2 or len(scores) != len(ids) or scores.dtype.kind not in "fiu":
        raise EpicError(
            f"{path}: {task}_output is {scores.dtype} {scores.shape}; "
            f"expected a 2D numeric array with one row for each of the {len(ids)} ids."
        )
    classes = dataset.classes[task]
    if scores.shape[1] != len(classes):
        raise EpicError(
            f"{path} has {scores.shape[1]} {task}s, but the annotations "
            f"({dataset.name or 'custom'}) have {len(classes)}: "
            f"{format_truncated_list(classes, 3)}. "
            "EK-55 has 125 verbs and 352 nouns, EK-100 has 97 and 300; the class ids differ."
        )
    # -inf is the log of a zero probability, so it is valid in a row that has a finite score.
    if len(invalid_rows := np.flatnonzero(~np.isfinite(scores.max(axis=1)))):
        raise EpicError(
            f"{path} has NaN or infinite {task} scores for "
            f"{format_truncated_list(ids[row] for row in invalid_rows)}."
        )


def read_run_members(
    work_directory: Path, run_name: str, record: RunRecord, dataset: Dataset, split: str
) -> list[Member]:
    """Read the scores of `run_name` for `split`, as one member for each of its tasks.

    Raises:
        EpicError: If the run was trained on `split`, or its scores are missing or were not produced
            by the model that `record` describes.
    """
    path = get_run_directory(work_directory, run_name).get_scores_path(split)
    run = record.run
    if split in run.splits:
        raise EpicError(
            f"The run {run_name!r} was trained on {split!r}, "
            "so it cannot be evaluated on that split."
        )
    command = (
        f"`epic-train {' '.join(f'--task {head}' for head in run.heads)} "
        f"--name {run_name} --score-only`"
    )
    if not path.exists():
        raise EpicError(
            f"The run {run_name!r} has no scores for {split!r}. "
            f"Extract its videos, then run {command}."
        )
    members = read_members(path, dataset, run_name)
    if (scores_record := members[0].record) and (
        reasons := scores_record.get_stale_reasons({MODEL_INPUT: record.identity})
    ):
        raise EpicError(f"{path} is stale: {format_truncated_list(reasons)}. Run {command}.")
    training_splits = [split for split in run.splits if split in dataset.splits]
    for task in run.tasks:
        digests = (
            variant.compute_labels_digest(training_splits, task)
            for variant in (dataset, dataset.fill_class_gaps(task))
        )
        if record.labels[task] not in digests:
            log.warning("The training annotations have changed since %r was trained.", run_name)
            break
    return members


class SourceVideoValidator:
    """A validator that rejects scores of videos whose content or read settings changed."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._config = config
        self._segments_by_video = dataset.group_by_video()
        self._statuses: dict[tuple[Path, str], CacheStatus] = {}

    @cached_property
    def _collection(self) -> VideoCollection:
        return VideoCollection(
            self._config.data.work,
            VideoSources.from_config(self._config.data),
            self._segments_by_video,
        )

    def __call__(self, member: Member) -> None:
        """Raise an EpicError if a video has changed since `member` scored it."""
        if (record := member.record) is None:
            return
        run = record.model.run
        current_inputs = {}
        if run.external_features:
            features = self._config.runs.get(member.name, self._config.train).external_features
            if not features:
                return
            run = run.override({"clip_features": features})
        store = create_frame_store(run)
        for video_id in record.videos.keys() & self._segments_by_video.keys():
            recorded_identity = record.videos[video_id]
            key = (store.get_directory(self._collection.work_directory), video_id)
            with suppress(EpicError):  # Scores remain usable when the source video is unavailable.
                if key not in self._statuses:
                    self._statuses[key] = store.get_status(self._collection, video_id)
                status = self._statuses[key]
                # Without a cache file, only the source video's identity can be compared.
                is_unchanged = (
                    not status.path.exists()
                    and match_recorded_identity(status.source, recorded_identity)
                    == recorded_identity
                )
                identity = to_revision_identity(status.source, record.code_revision)
                current_inputs[f"the video {video_id}"] = (
                    recorded_identity if is_unchanged else identity
                )
        if reasons := record.get_stale_reasons(current_inputs):
            raise EpicError(
                f"{member.path} is stale: {format_truncated_list(reasons)}. "
                "Re-extract the videos, then run `epic run`."
            )
