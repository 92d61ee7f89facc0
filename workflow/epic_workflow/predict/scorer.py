"""Scoring a video's extracted features with each member, and combining the scores."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, HardwareConfig, Head
from epic_common.models.plugins import Plugins
from epic_common.spans import Span
from epic_common.stores.runs import RunRecord
from epic_ensemble.action_scores import ActionScores
from epic_ensemble.combiner import Predictions
from epic_ensemble.fusion import apply_temperature, to_log_probabilities
from epic_train.data.feature_reader import FeatureReader
from epic_train.estimator import Estimator, HeadScores, create_estimator
from epic_workflow.predict.prediction import PredictedSegment, create_predicted_segments
from epic_workflow.predict.spec import BundleSpec, MemberSpec

_HeadScores = dict[Head, NDArray[np.float64]]
MemberScores = dict[str, _HeadScores]
"""Log-probabilities of shape (spans, classes), by run name and head."""


class Scorer:
    """The members' estimators and their combiner. Each estimator is loaded on first use."""

    def __init__(
        self,
        spec: BundleSpec,
        records: Mapping[str, RunRecord],
        hardware: HardwareConfig,
        plugins: Plugins,
    ) -> None:
        self._spec = spec
        self.records = records
        self._hardware = hardware
        self._plugins = plugins
        self._members = {member.name: member for member in spec.parts}
        self._estimators: dict[str, Estimator] = {}

    def get_estimator(self, member_name: str) -> Estimator:
        """Return the estimator of the member `member_name`, loading it if necessary."""
        if member_name not in self._estimators:
            estimator = create_estimator(
                self.records[member_name].run, self._hardware, self._plugins, joins_ranks=False
            )
            estimator.load(Path(self._members[member_name].model))
            self._estimators[member_name] = estimator
        return self._estimators[member_name]

    def score_member(
        self, member_name: str, reader: FeatureReader, row_indices: list[int]
    ) -> _HeadScores:
        """Return the log-probabilities that `member_name` predicts for `reader`'s `row_indices`."""
        scores = self.get_estimator(member_name).predict_log_proba(
            reader, self._members[member_name].views, member_name
        )
        return normalize_scores({head: values[row_indices] for head, values in scores.items()})

    def combine_scores(
        self, member_scores: MemberScores, spans: list[Span], top_k: int, merge: bool
    ) -> list[PredictedSegment]:
        """Combine `member_scores` into one segment with `top_k` actions for each of `spans`.

        With `merge`, `spans` are sliding windows, and neighbours with equal top actions merge.
        """
        spec = self._spec
        combiner = spec.combiner

        def combine_members(member_scores: MemberScores) -> Any:
            scores: Any = {task: [] for task in spec.classes}
            actions: Any = {task: [] for task in spec.classes}
            for member in spec.parts:
                task_scores, action_scores = self._split_scores(member, member_scores[member.name])
                scores[member.task].append(task_scores)
                actions[member.task].append(action_scores if member.scores_actions else None)
            return combiner.combine_scores(scores, top_k, actions)

        predictions = combine_members(member_scores)
        if merge:
            spans, pool_scores = merge_windows(spans, predictions)
            if any(member.scores_actions for member in spec.parts):
                predictions = combine_members(
                    {
                        name: {head: pool_scores(scores) for head, scores in heads.items()}
                        for name, heads in member_scores.items()
                    }
                )
            else:
                predictions = combiner.rank_actions(
                    {task: pool_scores(scores) for task, scores in predictions.fused.items()}, top_k
                )
        return create_predicted_segments(spans, predictions, spec.classes, top_k)

    def _split_scores(
        self, member: MemberSpec, scores: _HeadScores
    ) -> tuple[NDArray[np.float64], ActionScores | None]:
        """Return the `scores` for `member.task`, and the action scores if the run has that head."""
        record = self.records[member.name]
        if "action" not in scores:
            return scores[member.task], None
        verb_count, noun_count = (len(record.classes[task]) for task in TASKS)
        actions = ActionScores.from_head(scores["action"], record.action_classes, noun_count)
        if member.task in scores:
            return scores[member.task], actions
        marginal = actions.compute_marginal(member.task, verb_count, noun_count)
        return to_log_probabilities(marginal), actions


def merge_windows(
    windows: list[Span], predictions: Predictions
) -> tuple[list[Span], Callable[[NDArray[np.float64]], NDArray[np.float64]]]:
    """Assign each time to the nearest of `windows`, and merge neighbours with equal top actions.

    Returns the merged spans, and a function that pools the windows' log-probabilities into the
    spans' by the geometric mean, which preserves the top action.
    """
    top_classes: NDArray[np.intp] = np.stack(
        [scores.argmax(axis=1) for scores in predictions.fused.values()], axis=1
    )
    if predictions.actions:
        top_classes = np.stack(
            [predictions.actions.verbs[:, 0], predictions.actions.nouns[:, 0]], axis=1
        )
    start_indices = np.flatnonzero(np.r_[True, (top_classes[1:] != top_classes[:-1]).any(axis=1)])
    window_counts = np.diff(start_indices, append=len(windows))[:, None]
    boundaries = [
        (sum(windows[index - 1]) + sum(windows[index])) / 4 for index in start_indices[1:]
    ]
    spans = list(itertools.pairwise([0.0, *boundaries, windows[-1][1]]))
    return spans, lambda scores: apply_temperature(
        np.add.reduceat(scores, start_indices) / window_counts, 1
    )


def normalize_scores(scores: HeadScores) -> _HeadScores:
    """Convert each head's `scores` to float64, and renormalise them as log-probabilities."""
    return {
        head: apply_temperature(values.astype(np.float64), 1) for head, values in scores.items()
    }
