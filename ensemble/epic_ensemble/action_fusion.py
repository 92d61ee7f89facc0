"""Fusion of members that have action scores with members that have only verb and noun scores."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from epic_common.accuracy import get_top_classes
from epic_common.config import TASKS, Task
from epic_ensemble.action_scores import ActionScores
from epic_ensemble.actions import PairPrior, Ranking, rank_actions
from epic_ensemble.fusion import MIN_PROBABILITY, Scores, average_probabilities

Actions = Mapping[Task, Sequence[ActionScores | None]]
"""Each member's action scores, or None, with the same member and row order as `Scores`."""


def get_product_weight(weights: Mapping[Task, Sequence[float]], actions: Actions) -> float:
    """Return the weight of the verb × noun product in the fused action scores.

    It sums the `weights` of the members that have no `actions`. One verb member and one noun
    member together count as one model.
    """
    members = (pair for task in weights for pair in zip(weights[task], actions[task], strict=True))
    return sum(weight for weight, action_scores in members if not action_scores) / len(TASKS)


def fuse_actions(
    weights: Mapping[Task, Sequence[float]],
    scores: Scores,
    actions: Actions,
    prior: PairPrior | None,
    rank_count: int,
) -> Ranking:
    """Return the top `rank_count` pairs by the weighted mean of the members' action probabilities.

    Members without action scores contribute μ(v, n) · P(v) · P(n), so `prior` applies only to them.
    """
    verb_scores, noun_scores = (
        _fuse_task_scores(weights[task], scores[task], actions[task]) for task in TASKS
    )
    noun_count = noun_scores.shape[1]
    product_weight = get_product_weight(weights, actions)
    action_members = [
        (weight, member)
        for weight, member in zip(weights["verb"], actions["verb"], strict=True)
        if member
    ]
    total_weight = product_weight + sum(weight for weight, _ in action_members)
    # A pair without action scores can rank in the top k only if it does so by verb × noun.
    ranking = rank_actions(verb_scores, noun_scores, prior, rank_count)
    seen_pairs = prior.verbs * noun_count + prior.nouns if prior else None
    for row in range(len(verb_scores)):
        member_pairs = [member.pairs[row] for _, member in action_members]
        weighted_probabilities = [
            weight * member.compute_probabilities(row) for weight, member in action_members
        ]
        top_pairs = ranking.verbs[row] * noun_count + ranking.nouns[row]
        pairs, inverse = np.unique(np.concatenate([*member_pairs, top_pairs]), return_inverse=True)
        mean_probabilities = np.bincount(
            inverse[: -len(top_pairs)], np.concatenate(weighted_probabilities), len(pairs)
        )
        product = unweighted_product = (
            verb_scores[row, pairs // noun_count] + noun_scores[row, pairs % noun_count]
        )
        if prior and seen_pairs is not None:
            # A prior's pairs are sorted, which allows a binary search.
            indices = np.searchsorted(seen_pairs, pairs).clip(max=len(seen_pairs) - 1)
            product = np.where(
                seen_pairs[indices] == pairs,
                unweighted_product + prior.log_weights[indices],
                -np.inf,
            )
            product += ranking.scores[row, 0] - product.max()  # Normalise like `ranking`.
        mean_probabilities = (mean_probabilities + product_weight * np.exp(product)) / total_weight
        # Pairs with zero probability rank last, ordered by verb × noun.
        fused_scores = (
            np.log(np.maximum(mean_probabilities, MIN_PROBABILITY))
            + (mean_probabilities <= MIN_PROBABILITY) * unweighted_product
        )
        (top_indices,) = get_top_classes(fused_scores[None], len(top_pairs))
        ranking.verbs[row], ranking.nouns[row] = np.divmod(pairs[top_indices], noun_count)
        ranking.scores[row] = fused_scores[top_indices]
    return ranking


def _fuse_task_scores(
    weights: Sequence[float],
    scores: Sequence[NDArray[np.float64]],
    actions: Sequence[ActionScores | None],
) -> NDArray[np.float64]:
    """Fuse the `scores` of the members without `actions`, or of all members if each has them."""
    indices = [index for index, member in enumerate(actions) if not member] or range(len(scores))
    return average_probabilities(
        [scores[index] for index in indices], [weights[index] for index in indices]
    )
