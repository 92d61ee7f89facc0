"""The report job, which collects the template's variables and renders the page."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from epic_common.accuracy import compute_top_k_accuracy
from epic_common.config import HEADS, TASKS, Config, Task
from epic_common.drawing import get_class_colour
from epic_common.errors import EpicError
from epic_common.files import check_output_path, write_text
from epic_common.fonts import check_font_coverage
from epic_common.stores.requirements import create_requirements, resolve_requirements
from epic_common.stores.runs import RunRecord, get_run_directory, read_finished_runs, read_metadata
from epic_ensemble.combiner import Predictions
from epic_ensemble.ensemble import Ensemble
from epic_ensemble.intervals import bootstrap_intervals
from epic_ensemble.job import measure_ensemble
from epic_ensemble.members import read_run_members
from epic_ensemble.metrics import compute_hits, get_ranked_classes
from epic_ensemble.result import list_metric_rows
from epic_manifests.dataset import Dataset
from epic_workflow.choices import PriorChoice, choose_prior
from epic_workflow.crossval.job import load_last_cross_validation
from epic_workflow.crossval.result import CrossValidation
from epic_workflow.init_config import read_template
from epic_workflow.report import charts
from epic_workflow.report.analysis import Analysis, Partition
from epic_workflow.report.gallery import create_gallery
from epic_workflow.steps import restrict_to_labelled_tasks

_MAX_TIMELINES = 40


def write_report(
    config: Config,
    out: Path | None = None,
    split: str = "val",
    prior: PriorChoice = None,
    scores: Sequence[Path] = (),
    runs: Mapping[str, float] = {},
    overwrite: bool = False,
    crossval: bool = False,
) -> Path:
    """Write a self-contained HTML report, which includes video frames.

    Args:
        config: The result of `load_config`.
        out: The HTML file to write. By default, `report.html` in the work directory.
        split: The labelled split to evaluate.
        prior: "frequency", "conditional", "fitted" or "none". By default, `ensemble.prior`.
        scores: Score files to use as members.
        runs: Finished runs to use as members, by name, with their weights. Without `scores` and
            `runs`, the config selects the members.
        overwrite: Whether to replace an existing `out`.
        crossval: Whether to report on the last cross-validation instead of a split. This is also
            the default if there are no finished runs and no members are selected.

    Returns:
        The path of the report.

    Raises:
        EpicError: If `out` is invalid or exists, a member is missing or stale, `split` has no
            labels, or `crossval` has no current result or is combined with `split`, `prior`,
            `scores` or `runs`.
    """
    if out:
        check_output_path(out, overwrite, ".html", ".htm")
    check_font_coverage((), config.data.font)
    work_directory = config.data.work
    records = read_finished_runs(work_directory)
    has_selection = bool(split != "val" or prior or scores or runs)
    if crossval and has_selection:
        raise EpicError("--crossval cannot be combined with --split, --prior, --scores or --run.")
    has_no_members = not (has_selection or records or any(map(config.ensemble.get_members, TASKS)))
    cross_validation = None
    crossval_error = ""
    try:
        cross_validation = None if has_selection else load_last_cross_validation(config)
    except EpicError as error:
        if crossval or has_no_members:
            raise
        crossval_error = _format_error(error, work_directory)
    if cross_validation and (crossval or has_no_members):
        variables = _collect_crossval_variables(config, cross_validation)
    elif crossval:
        raise EpicError(f"{work_directory} has no cross-validation result. Run `epic crossval`.")
    else:
        variables = _collect_split_variables(config, records, split, prior, scores, runs)
    analysis = variables["analysis"]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(read_template("report.html")).render(
        **variables,
        crossval=cross_validation,
        crossval_error=crossval_error,
        list_metric_rows=list_metric_rows,
        get_class_colour=get_class_colour,
        max_timelines=_MAX_TIMELINES,
        frequency_chart=charts.plot_accuracy_by_frequency(
            {task: analysis.group_by_class(task) for task in analysis.tasks}
        ),
    )
    out = out or work_directory / "report.html"
    write_text(out, page)
    return out


def _collect_crossval_variables(
    config: Config, cross_validation: CrossValidation
) -> dict[str, Any]:
    """Return the template's variables for the out-of-fold predictions of `cross_validation`."""
    result = cross_validation.pooled
    dataset = cross_validation.dataset
    segments = dataset.get_segments(dataset.splits)
    partitions = [
        Partition(
            rows.tolist(), [segments[index] for index in np.delete(range(len(segments)), rows)]
        )
        for rows in cross_validation.rows
    ]
    analysis = Analysis(dataset.classes, segments, partitions, result)
    stores = (
        resolve_requirements(config, run, with_training_models=False).detections
        for run in restrict_to_labelled_tasks(config).get_runs().values()
    )
    cards = create_gallery(config, analysis, next(filter(None, stores), None))
    return {
        "result": result,
        "runs": [],
        "training_charts": {},
        "analysis": analysis,
        "gallery": cards,
    }


def _collect_split_variables(
    config: Config,
    records: Mapping[str, RunRecord],
    split: str,
    prior: PriorChoice,
    score_paths: Sequence[Path],
    run_weights: Mapping[str, float],
) -> dict[str, Any]:
    """Return the template's variables for the ensemble's predictions on `split`."""
    trained_tasks = [
        task for task in TASKS if any(task in record.run.tasks for record in records.values())
    ]
    ensemble = Ensemble(config, score_paths, run_weights, trained_tasks)
    members = ensemble.load_members(split)
    dataset = ensemble.dataset
    if not any(dataset.is_labelled(split, task) for task in members):
        raise EpicError(f"The split {split!r} has no labels to evaluate.")
    result = measure_ensemble(config, ensemble, split, choose_prior(config, prior, members))
    training_segments = dataset.get_segments(
        name for name in ensemble.training_splits if name in dataset.splits
    )
    segments = dataset.get_split(split)
    work_directory = config.data.work
    partitions = [Partition(range(len(segments)), training_segments)]
    analysis = Analysis(dataset.classes, segments, partitions, result)
    models = (
        member.model for task_members in members.values() for member in task_members if member.model
    )
    stores = (
        create_requirements(work_directory, model.run, model.models).detections for model in models
    )
    return {
        "result": replace(result, members=_strip_directories(result.members)),
        "runs": [
            _create_run_row(work_directory, dataset, split, name, record, task)
            | {"is_member": name in ensemble.runs}
            for name, record in records.items()
            for task in record.run.tasks
        ],
        "training_charts": _plot_histories(work_directory, records),
        "analysis": analysis,
        "gallery": create_gallery(config, analysis, next(filter(None, stores), None)),
    }


def _format_error(error: EpicError, work_directory: Path) -> str:
    """Return the message of `error`, with its paths relative to `work_directory`."""
    return str(error).replace(f"{work_directory}{os.sep}", "")


def _plot_histories(work_directory: Path, records: Mapping[str, RunRecord]) -> dict[str, str]:
    """Return the data URL of a training chart for each head that has a run with a history."""
    histories: dict[str, dict[str, Any]] = {head: {} for head in HEADS}
    for name, record in records.items():
        progress = read_metadata(get_run_directory(work_directory, name).model_path).get("progress")
        if history := progress and json.loads(progress)["history"]:
            histories[record.run.heads[-1]][name] = history
    return {
        head: charts.plot_training_curves(run_histories)
        for head, run_histories in histories.items()
        if run_histories
    }


def _strip_directories(members: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return `members` with paths reduced to file names, which are numbered if they collide.

    A report may be shared, so it must not contain local directory paths.
    """
    short_members = {
        task: {Path(name).name: weight for name, weight in weights.items()}
        for task, weights in members.items()
    }
    return {
        task: weights
        if len(weights) == len(members[task])
        else {
            f"{Path(name).name} ({member_number})": weight
            for member_number, (name, weight) in enumerate(members[task].items(), 1)
        }
        for task, weights in short_members.items()
    }


def _create_run_row(
    work_directory: Path, dataset: Dataset, split: str, run_name: str, record: RunRecord, task: Task
) -> dict[str, Any]:
    """Return a run's row of the runs table: its accuracy on `split`, or an error message."""
    segments = dataset.get_split(split)
    row = {"name": run_name, "run": record.run, "task": task, "error": ""}
    try:
        members = read_run_members(work_directory, run_name, record, dataset, split)
        scores_by_task = {
            task: next(member for member in members if member.task == task).get_scores(segments)
        }
    except EpicError as error:
        return row | {"error": _format_error(error, work_directory)}
    if task not in (rankings := get_ranked_classes(Predictions(scores_by_task, None), segments)):
        return row | {"error": f"The split has no {task} labels."}
    hits = compute_hits(task, rankings[task], segments)
    interval = bootstrap_intervals({"top1": hits[:, 0]}, segments).bounds["top1"]
    return row | compute_top_k_accuracy(hits) | {"interval": interval}
