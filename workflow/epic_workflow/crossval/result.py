"""The result of a cross-validation, and its table, JSON and CSV formats."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from epic_common.errors import format_count, format_truncated_list
from epic_ensemble.combiner import Predictions, concatenate_predictions
from epic_ensemble.metrics import Metrics
from epic_ensemble.predictions import write_predictions
from epic_ensemble.result import Evaluation, format_metric_table
from epic_manifests.dataset import Dataset
from epic_manifests.holdout import Grouping

Table = tuple[list[str], list[list[Any]]]
"""A table's headings and rows."""


@dataclass(frozen=True)
class FoldResult:
    """One fold's held-out participants or videos, their segment count, and their metrics."""

    held_out: list[str]
    segments: int
    metrics: Metrics


@dataclass(frozen=True)
class RunResult:
    """The metrics of a single run, and the 95% intervals of its top-1 accuracies."""

    metrics: Metrics
    intervals: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Comparison:
    """The top-1 gain of `run` over `other` on `target`, in points, with its 95% interval."""

    target: str
    run: str
    other: str
    gain: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`. With several seeds, each metric is their mean.

    Attributes:
        pooled: The ensemble's evaluation on the out-of-fold predictions of all segments.
        by: The grouping of the folds: "participant" or "video".
        folds: Each fold's `held_out` groups, number of `segments`, and `metrics`.
        seeds: The pooled metrics of each seed.
        sd: The standard deviation of `seeds`, or None if there is only one seed.
        unlearnable: For each task, the number of segments whose class is absent from their fold's
            training set.
        runs: The `metrics` and `intervals` of each run by name. It is empty if there is one run.
        comparisons: The top-1 gain within each pair of runs, on each target that both score.
        dataset: The labelled splits that were divided into folds.
        rows: For each fold, the indices of its held-out segments among all of `dataset`'s.
        finals: For each seed, the out-of-fold predictions, with the prior applied.
    """

    pooled: Evaluation
    by: Grouping
    folds: list[FoldResult]
    seeds: list[Metrics]
    sd: Metrics | None
    unlearnable: dict[str, int]
    runs: dict[str, RunResult]
    comparisons: list[Comparison]
    dataset: Dataset = field(repr=False, compare=False)
    rows: list[NDArray[np.intp]] = field(repr=False, compare=False)
    finals: list[Predictions] = field(repr=False, compare=False)

    @property
    def metrics(self) -> Metrics:
        """The pooled metrics by target and name, such as `metrics["verb"]["top1"]`."""
        return self.pooled.metrics

    @property
    def columns(self) -> dict[str, Metrics]:
        """The columns of the metric table by heading, including `sd` if there is one."""
        sd_column = {f"± sd of {len(self.seeds)} seeds": self.sd} if self.sd else {}
        return self.pooled.columns | sd_column

    @property
    def notes(self) -> list[str]:
        """A note on the `unlearnable` segments, if there are any."""
        phrases = [
            f"the {task} of {format_count(segment_count, 'segment')}"
            for task, segment_count in self.unlearnable.items()
            if segment_count
        ]
        note = (
            f"The fold's training set does not contain {' and '.join(phrases)}, so these "
            "predictions count as errors."
        )
        return [note] if phrases else []

    @property
    def tables(self) -> dict[str, Table]:
        """The per-fold table and, with several runs, the per-run and pairwise tables, by title."""
        targets = list(self.metrics)
        fold_rows = [
            [
                fold_number,
                format_truncated_list(fold.held_out, 3),
                fold.segments,
                *(fold.metrics[target]["top1"] for target in targets),
            ]
            for fold_number, fold in enumerate(self.folds, start=1)
        ]
        run_rows = [
            [
                *(name, target, metrics["top1"], _format_interval(run.intervals[f"{target}_top1"])),
                *(metrics["mean_class_accuracy"], metrics["macro_f1"]),
            ]
            for name, run in self.runs.items()
            for target, metrics in run.metrics.items()
        ]
        comparison_rows = [
            [
                comparison.target,
                comparison.run,
                comparison.other,
                comparison.gain,
                _format_interval(comparison.interval),
                _format_significance(comparison.interval),
            ]
            for comparison in self.comparisons
        ]
        tables = {
            "Per-fold top-1 accuracy": (["fold", f"{self.by}s", "segments", *targets], fold_rows),
            "Per-run metrics": (
                ["run", "target", "top-1", "95% interval", "mean class accuracy", "macro-F1"],
                run_rows,
            ),
            "Pairwise comparisons": (
                ["target", "run", "baseline", "top-1 gain", "95% interval", ""],
                comparison_rows,
            ),
        }
        return {title: table for title, table in tables.items() if table[1]}

    def write_predictions(self) -> None:
        """Write a CSV row for each segment and seed to the path `pooled.predictions`."""
        segments = self.dataset.get_segments(self.dataset.splits)
        seed_count = len(self.finals)
        fold_numbers = np.empty(len(segments), int)
        for fold_number, rows in enumerate(self.rows, start=1):
            fold_numbers[rows] = fold_number
        predictions = concatenate_predictions(
            self.finals, list(np.arange(seed_count * len(segments)).reshape(seed_count, -1))
        )
        extra_columns = {
            "fold": fold_numbers.tolist() * seed_count,
            "repeat": [index + 1 for index in range(seed_count) for _ in segments],
        }
        path = self.pooled.predictions
        classes = self.dataset.classes
        write_predictions(path, segments * seed_count, classes, predictions, extra_columns)

    def as_dict(self) -> dict[str, Any]:
        """Convert the result to the JSON object that `epic crossval --json` prints.

        Returns:
            The keys of `Evaluation.as_dict` for `pooled`, and `by`, `folds`, `seeds`, `sd`,
            `unlearnable`, `runs` and `comparisons`.
        """
        return self.pooled.as_dict() | {
            "by": self.by,
            "folds": [
                {"held_out": fold.held_out, "segments": fold.segments, **fold.metrics}
                for fold in self.folds
            ],
            "seeds": self.seeds,
            "sd": self.sd,
            "unlearnable": self.unlearnable,
            "runs": {
                name: {**run.metrics, "intervals": run.intervals} for name, run in self.runs.items()
            },
            "comparisons": list(map(asdict, self.comparisons)),
        }

    def __str__(self) -> str:
        tables = []
        for title, (headings, rows) in self.tables.items():
            text_columns = [index for index, cell in enumerate(rows[0]) if isinstance(cell, str)]
            table = tabulate(rows, headings, floatfmt=".1f", disable_numparse=text_columns)
            tables.append(f"{title}:\n{table}")
        return self.pooled.format_table(
            "\n\n".join([*tables, format_metric_table(self.columns)]), self.notes
        )


def _format_interval(interval: tuple[float, float]) -> str:
    return "{:.1f} to {:.1f}".format(*interval)


def _format_significance(interval: tuple[float, float]) -> str:
    """Return "significant" if the gain's `interval` is above zero, or "not significant"."""
    return "not significant" if interval[0] <= 0 else "significant"
