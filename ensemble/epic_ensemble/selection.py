"""Selection of member runs, for `epic-ensemble`, `epic run`, `epic predict` and the report."""

import logging
from collections.abc import Collection, Mapping

from epic_common.config import TASKS, Config, RunConfig, Task
from epic_common.errors import EpicError, format_suggestion, format_truncated_list
from epic_common.stores.runs import list_superseded_runs

log = logging.getLogger("epic.ensemble")

Selection = dict[Task, dict[str, float]]
"""Member weights by task and run name. Tasks without members are omitted."""


def choose_members(
    config: Config,
    tasks_by_run: Mapping[str, Collection[Task]],
    tasks: Collection[Task],
    requested_runs: Mapping[str, float] = {},
) -> Selection:
    """Return the member runs of each task, with their weights.

    The order of precedence is `requested_runs`, the `[ensemble]` section, the runs that the config
    defines, and the task's only finished run.

    Args:
        config: The project's config.
        tasks_by_run: The tasks of each run that is finished or scheduled for training.
        tasks: The tasks to choose members for if `requested_runs` is empty.
        requested_runs: Explicitly requested runs, as a mapping from name to weight.

    Raises:
        EpicError: If a named run is unavailable or has the wrong task, or if a task has no
            candidate run or an ambiguous choice.
    """
    runs_directory = config.data.work / "runs"
    configured_weights = {
        task: config.ensemble.get_members(task) for task in TASKS if task in tasks
    }
    for name in requested_runs or [
        name for weights in configured_weights.values() for name in weights
    ]:
        if name not in tasks_by_run:
            hint = format_suggestion(name, tasks_by_run)
            raise EpicError(f"There is no finished run {name!r} in {runs_directory}.{hint}")
    if requested_runs:
        weights_by_task = {
            task: {
                name: weight
                for name, weight in requested_runs.items()
                if task in tasks_by_run[name]
            }
            for task in TASKS
        }
        return {task: weights for task, weights in weights_by_task.items() if weights}
    selection = {}
    superseded_names = list_superseded_runs(config.data.work) - config.runs.keys()
    for task, weights in configured_weights.items():
        candidates = [name for name in tasks_by_run if task in tasks_by_run[name]]
        if invalid_names := [name for name in weights if name not in candidates]:
            raise EpicError(
                f"ensemble.{task} lists {format_truncated_list(invalid_names)}, "
                f"which is not a {task} run."
            )
        candidates = [name for name in candidates if name not in superseded_names] or candidates
        selection[task] = weights or dict.fromkeys(
            _choose_default_runs(config, task, candidates), 1.0
        )
    return selection


def _choose_default_runs(config: Config, task: Task, candidates: list[str]) -> list[str]:
    """Return the `candidates` that the config defines for `task`, or else the only candidate."""
    configured_names = [name for name, run in config.get_runs().items() if task in run.tasks]
    names = [name for name in configured_names if name in candidates] or candidates
    if not names:
        raise EpicError(
            f"{config.data.work / 'runs'} has no finished {task} run. "
            f"Run `epic-train --task {task}`."
        )
    if len(names) > 1 and names[0] not in configured_names:
        raise EpicError(
            f"There are several {task} runs: {format_truncated_list(names, 50)}. "
            f'Select the members with --run, or under [ensemble], as in {task} = ["{names[0]}"].'
        )
    excluded_names = [
        name for name in dict.fromkeys(candidates + configured_names) if name not in names
    ]
    if excluded_names and (config.runs or set(excluded_names) & set(candidates)):
        log.info(
            "Runs used for %ss: %s. Excluded: %s.",
            task,
            format_truncated_list(names),
            format_truncated_list(excluded_names),
        )
    return names


def list_run_names(selection: Selection) -> list[str]:
    """Return the distinct run names in `selection`, in order of first occurrence."""
    return list(dict.fromkeys(name for names in selection.values() for name in names))


def get_common_anticipation(runs: Mapping[str, RunConfig]) -> float | None:
    """Return the `anticipation` that all `runs` have, in seconds.

    Raises:
        EpicError: If they differ, because a run with a smaller value would leak later frames into
            the result.
    """
    name_by_anticipation = {run.anticipation: name for name, run in runs.items()}
    if len(name_by_anticipation) > 1:
        descriptions = (
            f"{name} has {'none' if anticipation_seconds is None else f'{anticipation_seconds:g}'}"
            for anticipation_seconds, name in name_by_anticipation.items()
        )
        raise EpicError(
            f"The members differ in `anticipation`: {format_truncated_list(descriptions)}. "
            "Select members with the same value, with --run or under [ensemble]."
        )
    return next(iter(name_by_anticipation))


def has_action_scores(selection: Selection, run_name: str, run: RunConfig) -> bool:
    """Return whether `run` has an action head and is in `selection` for both verbs and nouns."""
    return "action" in run.heads and all(run_name in selection.get(task, ()) for task in TASKS)
