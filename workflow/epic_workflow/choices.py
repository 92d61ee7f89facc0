"""Selection of the ensemble's members and prior from a config, before its runs are trained."""

from collections.abc import Collection
from typing import Literal

from epic_common.config import TASKS, Config, Prior, Task
from epic_common.stores.runs import read_finished_runs
from epic_ensemble.selection import Selection, choose_members

PriorChoice = Prior | Literal["none"] | None


def choose_prior(config: Config, choice: PriorChoice, tasks: Collection[Task]) -> Prior | None:
    """Return the prior that `choice` names, or None for "none".

    If `choice` is None, return `ensemble.prior` if `tasks` has both tasks, and None otherwise.
    """
    if choice is None:
        return config.ensemble.reweighting if set(tasks) == set(TASKS) else None
    return None if choice == "none" else choice


def select_planned_members(config: Config) -> Selection:
    """Return the members that the ensemble will use once the config's runs are finished."""
    finished_tasks = {
        name: record.run.tasks for name, record in read_finished_runs(config.data.work).items()
    }
    configured_tasks = {name: run.tasks for name, run in config.get_runs().items()}
    tasks = [
        task
        for task in TASKS
        if config.ensemble.get_members(task)
        or any(task in run_tasks for run_tasks in configured_tasks.values())
    ]
    return choose_members(config, finished_tasks | configured_tasks, tasks)
