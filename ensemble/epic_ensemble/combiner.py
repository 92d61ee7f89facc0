"""Combination of the members' scores into verb, noun and action predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Task
from epic_ensemble.action_fusion import Actions, fuse_actions
from epic_ensemble.actions import PairPrior, Ranking, rank_actions
from epic_ensemble.fusion import Scores, apply_temperature, average_probabilities


@dataclass(frozen=True)
class Predictions:
    """The ensemble's output for a sequence of segments."""

    fused: dict[Task, NDArray[np.float64]]
    """The fused log-probabilities of each task: (segments, classes)."""
    actions: Ranking | None
    """The top actions, or None if there is only one task."""

    def select_rows(self, rows: NDArray[np.intp]) -> "Predictions":
        actions = self.actions and Ranking._make(array[rows] for array in self.actions)
        return Predictions({task: scores[rows] for task, scores in self.fused.items()}, actions)


@dataclass(frozen=True)
class Combiner:
    """The fusion parameters: each member's weight and temperature by task, and the pair prior."""

    weights: dict[Task, list[float]]
    temperatures: dict[Task, list[float]] | None = None
    prior: PairPrior | None = None

    def rank_actions(
        self, fused_scores: dict[Task, NDArray[np.float64]], rank_count: int
    ) -> Predictions:
        """Return `fused_scores` with the top `rank_count` actions, if it has both tasks."""
        if len(fused_scores) < len(TASKS):
            return Predictions(fused_scores, None)
        return Predictions(
            fused_scores,
            rank_actions(fused_scores["verb"], fused_scores["noun"], self.prior, rank_count),
        )

    def combine_scores(
        self, scores: Scores, rank_count: int, actions: Actions | None = None
    ) -> Predictions:
        """Fuse the members' `scores` and `actions`, and rank the top `rank_count` actions."""
        scaled_scores = scores
        if temperatures := self.temperatures:
            scaled_scores = {
                task: list(map(apply_temperature, task_scores, temperatures[task]))
                for task, task_scores in scores.items()
            }
        fused_scores = {
            task: average_probabilities(task_scores, self.weights[task])
            for task, task_scores in scaled_scores.items()
        }
        if not actions or not any(actions.get("verb", ())):
            return self.rank_actions(fused_scores, rank_count)
        return Predictions(
            fused_scores, fuse_actions(self.weights, scores, actions, self.prior, rank_count)
        )


def concatenate_predictions(
    batches: Sequence[Predictions], rows: Sequence[NDArray[np.intp]]
) -> Predictions:
    """Concatenate `batches` in row order, where `rows` has the row indices of each batch."""
    fused_scores = {
        task: np.concatenate([batch.fused[task] for batch in batches]) for task in batches[0].fused
    }
    rankings = [batch.actions for batch in batches if batch.actions]
    actions = Ranking.from_rankings(rankings, axis=0) if rankings else None
    return Predictions(fused_scores, actions).select_rows(np.argsort(np.concatenate(rows)))
