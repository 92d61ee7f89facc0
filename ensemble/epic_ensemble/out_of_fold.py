"""Combination of the scores of cross-validation folds, whose class lists can differ."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Prior, Task
from epic_ensemble.action_fusion import Actions
from epic_ensemble.actions import Ranking, create_count_prior
from epic_ensemble.combiner import Combiner, Predictions, concatenate_predictions
from epic_ensemble.fitted import ValidationData, fit_parameters, to_count_matrix
from epic_ensemble.fusion import Scores
from epic_ensemble.members import Member, gather_scores
from epic_ensemble.metrics import RANK_COUNT
from epic_ensemble.selection import Selection
from epic_manifests.dataset import count_pairs
from epic_manifests.folds import Fold


@dataclass(frozen=True)
class ScoredFold:
    """A cross-validation fold and the scores of the runs that were trained on it."""

    fold: Fold
    members: Mapping[str, Sequence[Member]]
    """The members by run name, with their scores for the fold's `val` split."""

    def get_scores(
        self, selection: Selection, action_members: Collection[str]
    ) -> tuple[Scores, Actions]:
        """Return the scores of the runs in `selection`, and action scores of `action_members`."""
        members = {
            task: [
                member if name in action_members else replace(member, actions=None)
                for name in names
                for member in self.members[name]
                if member.task == task
            ]
            for task, names in selection.items()
        }
        return gather_scores(members, self.fold.dataset.get_split("val"))


def combine_folds(
    folds: Sequence[ScoredFold],
    classes: Mapping[Task, Sequence[str]],
    selection: Selection,
    action_members: Collection[str],
    prior: Prior | None,
) -> Predictions:
    """Return the out-of-fold prediction of every segment, in the dataset's order.

    Args:
        folds: The folds of one seed.
        classes: The class names of the full dataset, which the predictions index.
        selection: The runs to fuse, with their weights.
        action_members: The names of the runs whose action scores are used.
        prior: The prior. Each fold counts pairs in its training split, and the fitted prior's
            parameters are optimised on the other folds' scores.
    """
    weights = {task: list(run_weights.values()) for task, run_weights in selection.items()}
    fold_scores = [scored_fold.get_scores(selection, action_members) for scored_fold in folds]
    datasets = [scored_fold.fold.dataset for scored_fold in folds]
    pair_counts = [count_pairs(dataset.get_split("train")) for dataset in datasets]
    combiners = [Combiner(weights) for _ in folds]
    if prior == "fitted":
        validation_folds = [
            ValidationData(
                scores, dataset.get_split("val"), to_count_matrix(counts, dataset.classes)
            )
            for (scores, _), dataset, counts in zip(fold_scores, datasets, pair_counts, strict=True)
        ]
        combiners = [
            fit_parameters(
                validation_folds[:index] + validation_folds[index + 1 :], weights
            ).create_combiner(fold_data.counts)
            for index, fold_data in enumerate(validation_folds)
        ]
    elif prior:
        combiners = [
            Combiner(weights, prior=create_count_prior(counts, prior)) for counts in pair_counts
        ]
    predictions = [
        _expand_classes(
            combiner.combine_scores(scores, RANK_COUNT, actions),
            scored_fold.fold.class_indexes,
            classes,
        )
        for combiner, (scores, actions), scored_fold in zip(
            combiners, fold_scores, folds, strict=True
        )
    ]
    return concatenate_predictions(
        predictions, [scored_fold.fold.val_indexes for scored_fold in folds]
    )


def _expand_classes(
    predictions: Predictions,
    class_indices: Mapping[Task, NDArray[np.intp]],
    classes: Mapping[Task, Sequence[str]],
) -> Predictions:
    """Map a fold's `predictions` onto all `classes`, with -inf for missing classes and ranks."""
    fused_scores = {}
    for task, scores in predictions.fused.items():
        fused_scores[task] = np.full((len(scores), len(classes[task])), -np.inf)
        fused_scores[task][:, class_indices[task]] = scores
    if not (actions := predictions.actions):
        return Predictions(fused_scores, None)
    padding = (0, 0), (0, RANK_COUNT - actions.scores.shape[1])
    verbs, nouns = (
        np.pad(class_indices[task][labels], padding)
        for task, labels in zip(TASKS, actions[:2], strict=True)
    )
    scores = np.pad(actions.scores, padding, constant_values=-np.inf)
    return Predictions(fused_scores, Ranking(verbs, nouns, scores))
