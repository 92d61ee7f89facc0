"""The ensemble's evaluation result, and its text and JSON representations."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from epic_common.accuracy import METRIC_HEADINGS
from epic_common.config import Prior
from epic_ensemble.combiner import Predictions
from epic_ensemble.fitted import FittedParameters
from epic_ensemble.intervals import Intervals
from epic_ensemble.metrics import Metrics
from epic_ensemble.timelines import TimelineEvaluation

_HEADINGS = {
    **METRIC_HEADINGS,
    "unseen_top1": "top-1, unseen participants",
    "tail_top1": "top-1, tail classes",
    "mean_top5_recall": "class-mean top-5 recall",
    "unseen_mean_top5_recall": "class-mean top-5 recall, unseen participants",
    "tail_mean_top5_recall": "class-mean top-5 recall, tail classes",
    "precision": "many-shot precision",
    "recall": "many-shot recall",
    "ece": "calibration error (0 to 1)",
}


@dataclass(frozen=True)
class Evaluation:
    """The ensemble's predictions and metrics on one split. `str()` formats them as a table.

    Attributes:
        split: The name of the evaluated split.
        segments: The number of segments in the split.
        members: The member weights by task and member name. The key "action" is present if a
            member has action scores.
        prior: The prior that was applied, or None.
        plain: The metrics without a prior, by target ("verb", "noun" or "action") and name:
            `top1`, `top5`, `mean_class_accuracy` and `macro_f1` in percent, and `ece` from 0 to 1.
        reweighted: The metrics with the prior, or None if `prior` is None.
        predictions: The path of the predictions CSV file.
        intervals: The 95% confidence intervals of top-1 accuracy, or None without labels.
        fit: The parameters of the fitted prior, or None if it was not used.
        unweighted: Each segment's fused scores and top actions without the prior.
        final: Each segment's fused scores and top actions with the prior, if there is one.
        anticipation: The members' anticipation time in seconds, or None for recognition.
        timeline: The evaluation on untrimmed videos, with separate `metrics`, if a member has a
            timeline model; otherwise None.
    """

    split: str
    segments: int
    members: dict[str, dict[str, float]]
    prior: Prior | None
    plain: Metrics
    reweighted: Metrics | None
    predictions: Path
    intervals: Intervals | None
    fit: FittedParameters | None
    unweighted: Predictions = field(repr=False, compare=False)
    final: Predictions = field(repr=False, compare=False)
    anticipation: float | None = None
    timeline: TimelineEvaluation | None = field(default=None, repr=False, compare=False)

    @property
    def metrics(self) -> Metrics:
        """The final metrics: `reweighted` if present, else `plain`. Empty without labels."""
        return self.reweighted or self.plain

    @property
    def prior_heading(self) -> str:
        """The column heading of the re-weighted metrics."""
        suffix = ", cross-validated" if self.fit and self.split == "val" else ""
        return f"re-weighted ({self.prior}{suffix})"

    @property
    def notes(self) -> list[str]:
        """Text lines that report the anticipation, confidence intervals and fitted parameters."""
        lines = []
        if self.anticipation is not None:
            lines.append(f"Each action is anticipated {self.anticipation:g} s before it starts.")
        if self.intervals:
            bounds = dict(self.intervals.bounds)
            gain = bounds.pop("action_top1_gain", None)
            ranges = (
                f"{name.removesuffix('_top1')} {low:.1f} to {high:.1f}"
                for name, (low, high) in bounds.items()
            )
            lines.append(
                f"95% intervals of top-1, resampling {self.intervals.resampling_unit}: "
                f"{', '.join(ranges)}."
            )
            if gain:
                change = self.metrics["action"]["top1"] - self.plain["action"]["top1"]
                remark = ", which is within noise" if gain[0] <= 0 <= gain[1] else ""
                lines.append(
                    f"Re-weighting changes action top-1 by {change:+.1f} "
                    f"({gain[0]:+.1f} to {gain[1]:+.1f}){remark}."
                )
        if self.prior and "action" in self.members:
            lines.append("Only verb × noun is re-weighted: action scores already include a prior.")
        if fit := self.fit:
            lines.append(
                f"Fitted on val: strength {fit.strength:.2f}, smoothing {fit.smoothing:.3f}."
            )
            for task, weights in fit.weights.items():
                member_parameters = zip(
                    self.members[task], weights, fit.temperatures[task], strict=True
                )
                lines += [
                    f"  {task} {name}: weight {weight:.2f}, temperature {temperature:.2f}"
                    for name, weight, temperature in member_parameters
                ]
        return lines

    def as_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serialisable dict, as `epic-ensemble --json` prints it.

        Returns:
            The final metrics under "verb", "noun" and "action" (for the targets that have labels),
            and the keys "without_reweighting", "split", "segments", "prior", "members",
            "intervals", "fit" and "predictions". "anticipation" and "timeline" are present if set.
        """
        return {
            **self.metrics,
            "without_reweighting": self.plain,
            "split": self.split,
            "segments": self.segments,
            "prior": self.prior,
            **({} if self.anticipation is None else {"anticipation": self.anticipation}),
            **({"timeline": self.timeline.metrics} if self.timeline else {}),
            "members": self.members,
            "intervals": self.intervals.bounds if self.intervals else {},
            "fit": asdict(self.fit) if self.fit else None,
            "predictions": str(self.predictions),
        }

    @property
    def columns(self) -> dict[str, Metrics]:
        """The metrics of each table column, by column heading."""
        unweighted_column = (
            {"no prior": self.plain} if self.prior or "action" not in self.members else {}
        )
        columns = unweighted_column | (
            {self.prior_heading: self.reweighted} if self.reweighted else {}
        )
        return columns or {"as scored": self.plain}

    def __str__(self) -> str:
        return self.format_table(format_metric_table(self.columns))

    def format_table(self, table: str, notes: Sequence[str] = ()) -> str:
        """Return the full text report around a metrics table.

        Args:
            table: The formatted metrics table.
            notes: Additional lines, which follow the result's `notes`.

        Returns:
            The split, the members, `table`, the notes, the timeline metrics and the predictions
            path.
        """
        lines = [
            f"{self.split}: {self.segments:,} segments",
            "Ensemble members (runs or score files):",
        ]
        for task, weights in self.members.items():
            labels = (
                name if weight == 1 else f"{name} × {weight:g}" for name, weight in weights.items()
            )
            lines.append(f"  {task} scores from: {', '.join(labels)}")
        footer = f"Predictions: {self.predictions}"
        timeline = ["", str(self.timeline), ""] if self.timeline else []
        return "\n".join([*lines, "", table, "", *self.notes, *notes, *timeline, footer])


def list_metric_rows(columns: Mapping[str, Metrics]) -> list[list[Any]]:
    """Return one row per metric: its heading, followed by its value in each of `columns`."""
    return [
        [f"{target} {_HEADINGS[name]}", *(column[target][name] for column in columns.values())]
        for target, values in next(iter(columns.values())).items()
        for name in values
    ]


def format_metric_table(columns: Mapping[str, Metrics]) -> str:
    if not (rows := list_metric_rows(columns)):
        return "The split has no verb or noun column."
    return tabulate(rows, ["%", *columns], floatfmt=".2f")
