"""Pooled metrics, confidence intervals and pairwise run comparisons from the folds' scores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from epic_common.config import HEADS, Config, Count, Prior, Section
from epic_common.segments import UNKNOWN_LABEL
from epic_common.video.sources import VideoSources
from epic_ensemble.combiner import Predictions
from epic_ensemble.intervals import Intervals, bootstrap_intervals
from epic_ensemble.metrics import Metrics, compute_outcomes, measure_predictions
from epic_ensemble.out_of_fold import ScoredFold, combine_folds
from epic_ensemble.priors import resolve_prior
from epic_ensemble.result import Evaluation
from epic_ensemble.selection import (
    Selection,
    get_common_anticipation,
    has_action_scores,
    list_run_names,
)
from epic_ensemble.timelines import TimelineEvaluation, find_timeline_member
from epic_manifests.dataset import Dataset
from epic_manifests.folds import Fold
from epic_manifests.holdout import Grouping
from epic_manifests.subsets import load_subsets
from epic_workflow.choices import PriorChoice, choose_prior
from epic_workflow.crossval.result import Comparison, CrossValidation, FoldResult, RunResult


class Options(Section):
    """The validated arguments of `cross_validate`, which are stored in `metrics.json`."""

    by: Grouping | None
    folds: Annotated[int, Field(ge=2)] | None
    seeds: Annotated[Count, Field(le=1000)]
    prior: PriorChoice


@dataclass(frozen=True)
class CrossValidationPlan:
    """The data, folds and ensemble members of a cross-validation."""

    config: Config
    options: Options
    dataset: Dataset
    """The labelled splits, with the union of their classes."""
    sources: VideoSources
    by: Grouping
    folds: list[Fold]
    members: Selection


class _EnsembleSpec(NamedTuple):
    """The members and prior of the ensemble, or of a single run."""

    selection: Selection
    scorers: set[str]
    """The names of the members whose action scores are used."""
    prior: Prior | None


class Summariser:
    """An aggregator of scored folds into a `CrossValidation`.

    Instantiate this class before training, so that an unavailable prior raises `EpicError` early.
    """

    def __init__(self, plan: CrossValidationPlan) -> None:
        self._plan = plan
        runs = plan.config.get_runs()
        self._segments = plan.dataset.get_segments(plan.dataset.splits)
        # A challenge split's unseen participants do not apply to folds, hence `train`.
        self._subsets = load_subsets(plan.config.data, "train")
        self._anticipation = get_common_anticipation(
            {name: runs[name] for name in list_run_names(plan.members)}
        )
        self._ensemble = self._create_ensemble_spec(plan.members)
        selections = {name: {task: {name: 1.0} for task in run.tasks} for name, run in runs.items()}
        self._runs = {
            name: self._create_ensemble_spec(selection)
            for name, selection in selections.items()
            if len(runs) > 1
        }

    def summarise(self, folds_by_seed: Sequence[Sequence[ScoredFold]]) -> CrossValidation:
        """Return the result for `folds_by_seed`, which has the scored folds of each seed."""
        plan = self._plan
        ensemble_spec = self._ensemble
        unweighted_predictions, seed_predictions = (
            self._combine_predictions(folds_by_seed, ensemble_spec, prior)
            for prior in (None, ensemble_spec.prior)
        )
        seed_metrics = list(map(self._compute_metrics, seed_predictions))
        selection = ensemble_spec.selection
        members = {str(task): weights for task, weights in selection.items()} | {
            "action": {
                name: weight
                for name, weight in selection.get("verb", {}).items()
                if name in ensemble_spec.scorers
            },
        }
        pooled_evaluation = Evaluation(
            "out-of-fold",
            len(self._segments),
            {target: weights for target, weights in members.items() if weights},
            ensemble_spec.prior,
            _reduce_metrics(list(map(self._compute_metrics, unweighted_predictions))),
            _reduce_metrics(seed_metrics) if ensemble_spec.prior else None,
            plan.config.data.work / "crossval" / "predictions.csv",
            self._bootstrap_intervals(
                self._compute_outcomes(
                    seed_predictions, unweighted_predictions if ensemble_spec.prior else ()
                )
            ),
            None,
            unweighted=unweighted_predictions[0],
            final=seed_predictions[0],
            anticipation=self._anticipation,
            timeline=self._evaluate_timelines(folds_by_seed),
        )
        folds = [
            FoldResult(
                fold.held_out,
                len(fold.val_indexes),
                _reduce_metrics(
                    [
                        self._compute_metrics(predictions, fold.val_indexes)
                        for predictions in seed_predictions
                    ]
                ),
            )
            for fold in plan.folds
        ]
        held_out_segments = [
            segment for fold in plan.folds for segment in fold.dataset.get_split("val")
        ]
        return CrossValidation(
            pooled_evaluation,
            plan.by,
            folds,
            seed_metrics,
            _reduce_metrics(seed_metrics, lambda values: np.std(values, ddof=1))
            if len(seed_metrics) > 1
            else None,
            {
                task: sum(segment.get_label(task) == UNKNOWN_LABEL for segment in held_out_segments)
                for task in selection
            },
            *self._compare_runs(folds_by_seed),
            dataset=plan.dataset,
            rows=[fold.val_indexes for fold in plan.folds],
            finals=seed_predictions,
        )

    def _evaluate_timelines(
        self, folds_by_seed: Sequence[Sequence[ScoredFold]]
    ) -> TimelineEvaluation | None:
        """Evaluate the out-of-fold timelines, or return None if no member has a timeline model."""
        plan = self._plan
        names = list_run_names(plan.members)
        member = find_timeline_member(folds_by_seed[0][0].members[name][0] for name in names)
        if not (member and (model := member.model) and model.gaps):
            return None
        records = (
            [fold.members[member.name][0].record for fold in folds] for folds in folds_by_seed
        )
        timelines = [
            {
                video_id: timeline
                for record in filter(None, seed_records)
                for video_id, timeline in record.timelines.items()
            }
            for seed_records in records
        ]
        # The first fold's video names would be mistaken for those of all folds.
        notes = model.gaps.remove_video_names().notes
        if len(names) > 1 or (self._ensemble.prior and not member.actions):
            notes.append(
                f"These timelines use only run {member.name!r}, with no prior. `epic predict` "
                "classifies with the full ensemble, whose timelines `epic run` evaluates."
            )
        classes = {task: plan.dataset.classes[task] for task in model.run.tasks}
        coverage = plan.dataset.coverage
        return TimelineEvaluation.from_timelines(
            f"run {member.name!r}",
            timelines,
            self._segments,
            classes,
            coverage,
            notes,
            model.run.step_seconds,
        )

    def _compare_runs(
        self, folds_by_seed: Sequence[Sequence[ScoredFold]]
    ) -> tuple[dict[str, RunResult], list[Comparison]]:
        """Return each run's result, and a comparison for each pair of runs and common target."""
        runs = {}
        outcomes = {}
        for name, ensemble_spec in self._runs.items():
            seed_predictions = self._combine_predictions(
                folds_by_seed, ensemble_spec, ensemble_spec.prior
            )
            outcomes[name] = self._compute_outcomes(seed_predictions)
            metrics = _reduce_metrics(list(map(self._compute_metrics, seed_predictions)))
            runs[name] = RunResult(metrics, self._bootstrap_intervals(outcomes[name]).bounds)
        comparisons = []
        for target, pair in itertools.product(HEADS, itertools.combinations(runs, 2)):
            if all(target in runs[name].metrics for name in pair):
                best_name, other_name = sorted(
                    pair, key=lambda name: -runs[name].metrics[target]["top1"]
                )
                gain = (
                    outcomes[best_name][f"{target}_top1"].astype(int)
                    - outcomes[other_name][f"{target}_top1"]
                )
                interval = self._bootstrap_intervals({"gain": gain}).bounds["gain"]
                comparisons.append(
                    Comparison(target, best_name, other_name, 100 * gain.mean(), interval)
                )
        return runs, comparisons

    def _create_ensemble_spec(self, selection: Selection) -> _EnsembleSpec:
        config = self._plan.config
        run_names = set(list_run_names(selection))
        runs = config.get_runs()
        action_scorer_names = {
            name for name in run_names if has_action_scores(selection, name, runs[name])
        }
        prior = choose_prior(config, self._plan.options.prior, selection)
        return _EnsembleSpec(
            selection,
            action_scorer_names,
            resolve_prior(prior, selection, run_names, action_scorer_names),
        )

    def _combine_predictions(
        self,
        folds_by_seed: Sequence[Sequence[ScoredFold]],
        ensemble_spec: _EnsembleSpec,
        prior: Prior | None,
    ) -> list[Predictions]:
        """Return each seed's out-of-fold predictions by `ensemble_spec`, with `prior` applied."""
        classes = self._plan.dataset.classes
        return [
            combine_folds(folds, classes, ensemble_spec.selection, ensemble_spec.scorers, prior)
            for folds in folds_by_seed
        ]

    def _compute_metrics(
        self, predictions: Predictions, segment_indices: NDArray[np.intp] | None = None
    ) -> Metrics:
        """Return the metrics of `predictions` on `segment_indices`, or on all segments."""
        segments = self._segments
        is_anticipation = self._anticipation is not None
        if segment_indices is not None:
            predictions = predictions.select_rows(segment_indices)
            segments = [segments[row] for row in segment_indices]
        return measure_predictions(predictions, segments, self._subsets, is_anticipation)

    def _compute_outcomes(
        self,
        seed_predictions: Sequence[Predictions],
        unweighted_predictions: Sequence[Predictions] = (),
    ) -> dict[str, NDArray[Any]]:
        """Return the top-1 hits of `seed_predictions`, and their gain over the unweighted ones.

        Each array has the shape (seeds, segments).
        """
        seed_outcomes = [
            compute_outcomes(*pair, self._segments)
            for pair in itertools.zip_longest(seed_predictions, unweighted_predictions)
        ]
        return {
            name: np.stack([outcomes[name] for outcomes in seed_outcomes])
            for name in seed_outcomes[0]
        }

    def _bootstrap_intervals(self, outcomes: dict[str, NDArray[Any]]) -> Intervals:
        return bootstrap_intervals(outcomes, self._segments, self._plan.by == "participant")


def _reduce_metrics(seed_metrics: Sequence[Metrics], statistic: Any = np.mean) -> Metrics:
    """Reduce each metric over the seeds with `statistic`."""
    return {
        target: {
            name: float(statistic([metrics[target][name] for metrics in seed_metrics]))
            for name in names
        }
        for target, names in seed_metrics[0].items()
    }
