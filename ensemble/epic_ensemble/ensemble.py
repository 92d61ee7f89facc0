"""The `Ensemble`: its member runs and score files, and the combiner for each prior."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from epic_common.config import TASKS, Config, Prior, Task
from epic_common.errors import EpicError, format_truncated_list
from epic_common.stores.runs import (
    RunRecord,
    check_same_classes,
    list_superseded_runs,
    read_finished_runs,
)
from epic_ensemble.actions import create_count_prior
from epic_ensemble.combiner import Combiner, Predictions
from epic_ensemble.fitted import (
    FittedParameters,
    ValidationData,
    fit_parameters,
    predict_cross_validated,
    to_count_matrix,
)
from epic_ensemble.members import (
    Member,
    Members,
    SourceVideoValidator,
    gather_scores,
    read_members,
    read_run_members,
)
from epic_ensemble.priors import add_pair_counts, resolve_prior, select_pair_counts
from epic_ensemble.selection import (
    Selection,
    choose_members,
    get_common_anticipation,
    has_action_scores,
    list_run_names,
)
from epic_manifests.dataset import Dataset, count_pairs, load_dataset

log = logging.getLogger("epic.ensemble")


class Ensemble:
    """A set of member runs and score files.

    Args:
        config: The project's config.
        scores: The score files to use as members.
        runs: The finished runs to use as members, as a mapping from name to weight.
        tasks: The tasks for which the config's members are used if `scores` and `runs` are empty.
        for_prediction: Whether the ensemble will predict on new videos. If so, the classes come
            from the runs, and the annotations are read only to fit a prior.

    Raises:
        EpicError: If a member is missing, invalid or repeated, or the members differ in
            `anticipation`.
    """

    def __init__(
        self,
        config: Config,
        scores: Sequence[Path] = (),
        runs: Mapping[str, float] = {},
        tasks: Collection[Task] = (),
        for_prediction: bool = False,
    ) -> None:
        self._config = config
        self._for_prediction = for_prediction
        if len({path.resolve() for path in scores}) < len(scores):
            raise EpicError(
                f"--scores has a duplicate file: {format_truncated_list(scores)}. "
                "Specify each file once."
            )
        self._file_members = [
            member
            for path in scores
            for member in read_members(path, self._full_dataset, str(path))
        ]
        self.records = read_finished_runs(config.data.work) if runs or not scores else {}
        """The records of all finished runs by name, including runs that are not members."""
        self.selection: Selection = {}
        if runs or not scores:
            tasks_by_run = {name: record.run.tasks for name, record in self.records.items()}
            current_names = tasks_by_run.keys() - list_superseded_runs(config.data.work)
            trained_tasks = {task for name in current_names for task in tasks_by_run[name]} or TASKS
            if not tasks:
                tasks = (
                    trained_tasks
                    if for_prediction
                    else [task for task in TASKS if self._full_dataset.classes[task]]
                )
            self.selection = choose_members(config, tasks_by_run, tasks, runs)
        run_configs = {name: self.records[name].run for name in self.runs}
        run_configs |= {
            member.name: member.model.run for member in self._file_members if member.model
        }
        self.anticipation = get_common_anticipation(run_configs or {"": config.train})
        """The members' anticipation in seconds, or the config's if all are third-party files."""
        for name in self.runs:
            if reasons := self.records[name].get_stale_reasons({}, self.records[name].fixes):
                log.warning(
                    "The run %r is stale: %s. Retrain it with --overwrite.",
                    name,
                    format_truncated_list(reasons),
                )

    @cached_property
    def _full_dataset(self) -> Dataset:
        return load_dataset(self._config.data)

    @cached_property
    def dataset(self) -> Dataset:
        """The annotations, with unreviewed labels excluded outside the training splits."""
        return self._full_dataset.exclude_unreviewed(self.training_splits)

    @property
    def runs(self) -> list[str]:
        """The names of the member runs."""
        return list_run_names(self.selection)

    @cached_property
    def classes(self) -> dict[Task, tuple[str, ...]]:
        """The class names by task: from the runs for prediction, otherwise from the annotations."""
        if not self._for_prediction:
            return self.dataset.classes
        classes: dict[Task, tuple[str, ...]] = {}
        for task, names in self.selection.items():
            for name in names:
                run_classes = self.records[name].classes[task]
                check_same_classes(
                    task, run_classes, classes.setdefault(task, run_classes), f"The run {name!r}"
                )
        return classes

    def has_action_scores(self, run_name: str) -> bool:
        """Return whether the ensemble uses the action scores of `run_name`."""
        return has_action_scores(self.selection, run_name, self.records[run_name].run)

    def resolve_prior(self, prior: Prior | None) -> Prior | None:
        """Return `prior`, or None if the members have no verb × noun scores to re-weight."""
        action_members = {member.name for member in self._file_members if member.actions}
        action_members.update(filter(self.has_action_scores, self.runs))
        members = {*self.runs, *(member.name for member in self._file_members)}
        tasks = [task for task, names in self.classes.items() if names] if prior else []
        return resolve_prior(prior, tasks, members, action_members)

    def check_split_coverage(self, splits: Sequence[str], prior: Prior | None) -> None:
        """Check that each score file covers one of `splits`, and all have equal member counts.

        The fitted `prior` also requires files for `val`, with the models in the same order.
        """
        splits = list(dict.fromkeys([*splits, *(["val"] if prior == "fitted" else [])]))
        segments = self.dataset.get_segments(splits)
        for member in self._file_members:
            if not member.has_any_segment(segments):
                raise EpicError(
                    f"{member.path} has no scores for {format_truncated_list(splits)}: "
                    f"{format_truncated_list((segment.id for segment in segments), 3)}. "
                    "Specify its split with --split."
                )
        for task in TASKS:
            counts = {split: len(self._get_file_members(task, split)) for split in splits}
            if len(set(counts.values())) > 1:
                raise EpicError(
                    f"The splits have different numbers of {task} score files: {counts}. "
                    "Provide each model's scores for every split, in the same model order."
                )
            for split in splits if prior == "fitted" else ():
                for pair in zip(
                    self._get_file_members(task, "val"),
                    self._get_file_members(task, split),
                    strict=True,
                ):
                    self._check_same_model(*pair, split)

    def load_members(self, split: str, selection: Selection | None = None) -> Members:
        """Load the score files and the runs in `selection`, with their scores for `split`.

        `selection` defaults to the ensemble's runs.

        Raises:
            EpicError: If a run's scores are missing or stale, or it was trained on `split`.
        """
        selection = self.selection if selection is None else selection
        members = {task: self._get_file_members(task, split) for task in TASKS}
        members_by_run: dict[str, list[Member]] = {}
        for task, weights in selection.items():
            for name, weight in weights.items():
                members_by_run[name] = members_by_run.get(name) or read_run_members(
                    self._config.data.work, name, self.records[name], self.dataset, split
                )
                run_member = next(member for member in members_by_run[name] if member.task == task)
                actions = run_member.actions if self.has_action_scores(name) else None
                members[task].append(replace(run_member, weight=weight, actions=actions))
        for member in {
            member.path: member for group in members.values() for member in group
        }.values():
            self._video_validator(member)
        return {task: group for task, group in members.items() if group}

    @cached_property
    def _video_validator(self) -> SourceVideoValidator:
        return SourceVideoValidator(self._config, self.dataset)

    @property
    def training_splits(self) -> list[str]:
        """The splits that any member was trained on."""
        return _list_training_splits(self.member_records)

    @property
    def member_records(self) -> list[RunRecord | None]:
        """The run record of each member, or None for a third-party score file."""
        return [*(member.model for member in self._file_members), *map(self.records.get, self.runs)]

    def create_combiner(self, weights: dict[Task, list[float]], prior: Prior | None) -> Combiner:
        """Return the combiner for `prior`. The fitted prior replaces `weights` with fitted ones."""
        if prior is None:
            return Combiner(weights)
        check_both_tasks(weights, "Re-weighting")
        pair_counts = self._count_pairs(self.runs, self.training_splits)
        if prior == "fitted":
            return self.fitted_parameters.create_combiner(
                to_count_matrix(pair_counts, self.classes)
            )
        return Combiner(weights, prior=create_count_prior(pair_counts, prior))

    @cached_property
    def fitted_parameters(self) -> FittedParameters:
        """The parameters of the fitted prior, optimised on all of `val`."""
        validation_data, weights = self._fit_inputs
        return fit_parameters([validation_data], weights)

    def predict_cross_validated(self, rank_count: int) -> Predictions:
        """Predict each segment of `val` with parameters that were fitted on other videos."""
        return predict_cross_validated(*self._fit_inputs, rank_count)

    @cached_property
    def _fit_inputs(self) -> tuple[ValidationData, dict[Task, list[float]]]:
        """The validation data and initial member weights for the fitted prior."""
        try:
            segments = self.dataset.get_split("val")
        except EpicError as error:
            raise EpicError(f"{error}\nOnly the fitted prior requires the split `val`.") from error
        counterparts = {name: self._find_validation_counterpart(name) for name in self.runs}
        if len(set(counterparts.values())) < len(counterparts):
            raise EpicError(
                f"Two of the runs {format_truncated_list(self.runs)} would use the fitted "
                "parameters of the same run. Remove one of them."
            )
        for task, classes in self.classes.items():
            check_same_classes(task, classes, self.dataset.classes[task], f"The {task} run")
        selection = {
            task: {counterparts[name]: weight for name, weight in weights.items()}
            for task, weights in self.selection.items()
        }
        members = self.load_members("val", selection)
        splits = _list_training_splits(
            [member.model for group in members.values() for member in group]
        )
        counts = to_count_matrix(
            self._count_pairs(list(counterparts.values()), splits), self.classes
        )
        return ValidationData(gather_scores(members, segments)[0], segments, counts), get_weights(
            members
        )

    def _find_validation_counterpart(self, run_name: str) -> str:
        """Return `run_name` or, if it trained on `val`, an equivalent run that excludes `val`."""
        if "val" not in self.records[run_name].run.splits:
            return run_name
        for candidate, record in self.records.items():
            if is_validation_counterpart(record.fingerprint, self.records[run_name].fingerprint):
                log.info("%s uses the parameters fitted for %s.", run_name, candidate)
                return candidate
        raise create_counterpart_error(run_name)

    def _check_same_model(self, val_member: Member, member: Member, split: str) -> None:
        """Check that `val_member` and `member`, paired by file order, come from the same model."""
        if val_member is member:
            return
        is_mismatch = val_member.has_any_segment(
            self.dataset.get_split(split)
        ) or member.has_any_segment(self.dataset.get_split("val"))
        if val_member.model and member.model:
            is_mismatch |= not is_validation_counterpart(
                val_member.model.fingerprint, member.model.fingerprint
            )
        if is_mismatch:
            raise EpicError(
                f"{member.name} would use the fitted parameters of another model, "
                f"{val_member.name}. List the score files in the same model order for each split."
            )
        log.info("%s uses the parameters fitted for %s.", member.name, val_member.name)

    def _count_pairs(
        self, run_names: Sequence[str], splits: Sequence[str]
    ) -> Counter[tuple[int, int]]:
        """Return the training pair counts that `run_names` recorded.

        A score file does not record them, so if any member is a file, `splits` are counted instead.
        """
        if self._file_members:
            return count_pairs(self.dataset.get_segments(splits))
        records = [
            add_pair_counts(self._config, name, self.records[name]) for name in sorted(run_names)
        ]
        return select_pair_counts(records, self.classes)

    def _get_file_members(self, task: Task, split: str) -> list[Member]:
        """Return the score-file members for `task` that cover any segment of `split`."""
        return [
            member
            for member in self._file_members
            if member.task == task and member.has_any_segment(self.dataset.get_split(split))
        ]


def is_validation_counterpart(
    candidate_fingerprint: Mapping[str, Any], fingerprint: Mapping[str, Any]
) -> bool:
    """Return whether `candidate_fingerprint` equals `fingerprint` without the `val` split."""
    expected = {**fingerprint, "splits": sorted(set(fingerprint["splits"]) - {"val"})}
    return {**candidate_fingerprint, "splits": sorted(candidate_fingerprint["splits"])} == expected


def create_counterpart_error(run_name: str) -> EpicError:
    """Return the error for `run_name`, which trains on `val` and has no counterpart."""
    return EpicError(
        f"The run {run_name!r} trains on `val`, so the prior cannot be fitted on that split. "
        "Train a run with the same settings that excludes `val`, or use --prior frequency."
    )


def check_both_tasks(tasks: Collection[Task], operation: str) -> None:
    """Raise an EpicError that names `operation` unless `tasks` has both verb and noun."""
    for task in TASKS:
        if task not in tasks:
            raise EpicError(f"{operation} requires {task} scores. Add a {task} member.")


def get_weights(members: Members) -> dict[Task, list[float]]:
    return {task: [member.weight for member in group] for task, group in members.items()}


def _list_training_splits(records: Sequence[RunRecord | None]) -> list[str]:
    """Return the training splits of all `records`, or ["train"] if none is recorded."""
    return sorted({split for record in records if record for split in record.run.splits}) or [
        "train"
    ]
