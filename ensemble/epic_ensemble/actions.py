"""Ranking of verb × noun pairs, with an optional prior, without materialising the full product."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.accuracy import get_top_classes
from epic_common.config import Prior
from epic_common.errors import EpicError
from epic_ensemble.fusion import compute_log_sum_exp

_SCORE_BATCH_SIZE = 2**16
_UNSEEN_MARGIN = np.log(1000)
"""The log-probability margin between the lowest seen pair and the highest unseen pair."""


@dataclass(frozen=True)
class PairPrior:
    """A sparse prior over the pairs seen in training. Its first three arrays are (pairs,)."""

    verbs: NDArray[np.intp]
    nouns: NDArray[np.intp]
    log_weights: NDArray[np.float64]
    class_biases: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
    """The verb and noun log biases of a smoothed prior, or None for a count-based prior.

    In a smoothed prior, an unseen pair has log weight 0, and a seen pair has at least 0.
    """


class Ranking(NamedTuple):
    """Each segment's top actions, by descending score. All arrays are (segments, ranks)."""

    verbs: NDArray[np.intp]
    nouns: NDArray[np.intp]
    scores: NDArray[np.float64]
    """The actions' log-probabilities."""

    @classmethod
    def from_rankings(cls, rankings: Iterable["Ranking"], axis: int) -> "Ranking":
        """Concatenate `rankings` along `axis`: 0 for segments, 1 for ranks."""
        return cls._make(np.concatenate(arrays, axis) for arrays in zip(*rankings, strict=True))

    def select_ranks(self, columns: NDArray[np.intp]) -> "Ranking":
        """Return each segment's actions at its row of `columns` (segments, ranks)."""
        return Ranking._make(np.take_along_axis(array, columns, axis=1) for array in self)


def create_count_prior(pair_counts: Mapping[tuple[int, int], int], prior_kind: Prior) -> PairPrior:
    """Return μ(v, n) from `pair_counts`: P(n | v) for a conditional prior, else the frequency."""
    if not pair_counts:
        raise EpicError(
            f"The {prior_kind} prior requires training segments with both verb and noun labels."
        )
    verbs, nouns, counts = np.array(sorted((*pair, count) for pair, count in pair_counts.items())).T
    totals = np.bincount(verbs, counts)[verbs] if prior_kind == "conditional" else counts.sum()
    return PairPrior(verbs, nouns, np.log(counts / totals))


def rank_actions(
    verb_scores: NDArray[np.float64],
    noun_scores: NDArray[np.float64],
    prior: PairPrior | None,
    rank_count: int,
) -> Ranking:
    """Return each segment's top pairs by μ(v, n) · P(v) · P(n).

    Args:
        verb_scores: Log-probabilities, (segments, verbs).
        noun_scores: Log-probabilities, (segments, nouns).
        prior: The pair weights μ, or None for uniform weights.
        rank_count: The number of pairs to return, which is capped at verbs × nouns.
    """
    rank_count = min(rank_count, verb_scores.shape[1] * noun_scores.shape[1])
    row_width = max(
        len(prior.verbs) if prior else 0, verb_scores.shape[1], noun_scores.shape[1], rank_count * 8
    )
    batch_size = max(_SCORE_BATCH_SIZE // row_width, 1)
    batches = [
        (verb_scores[start : start + batch_size], noun_scores[start : start + batch_size])
        for start in range(0, len(verb_scores), batch_size)
    ]
    rankings = [
        _rank_with_prior(*batch, prior, rank_count)
        if prior
        else _rank_without_prior(*batch, rank_count)
        for batch in batches
    ]
    return Ranking.from_rankings(rankings, axis=0)


def _rank_without_prior(
    verb_scores: NDArray[np.float64], noun_scores: NDArray[np.float64], rank_count: int
) -> Ranking:
    """Return the top `rank_count` pairs by P(v) · P(n)."""
    # At least i × j − 1 pairs outrank the i-th verb with the j-th noun, so few are candidates.
    verbs = get_top_classes(verb_scores, rank_count)
    nouns = get_top_classes(noun_scores, rank_count)
    min_ranks = np.outer(np.arange(1, verbs.shape[1] + 1), np.arange(1, nouns.shape[1] + 1))
    verb_ranks, noun_ranks = np.nonzero(min_ranks <= rank_count)
    verbs = verbs[:, verb_ranks]
    nouns = nouns[:, noun_ranks]
    scores = _take_columns(verb_scores, verbs) + _take_columns(noun_scores, nouns)
    return Ranking(verbs, nouns, scores).select_ranks(get_top_classes(scores, rank_count))


def _rank_with_prior(
    verb_scores: NDArray[np.float64],
    noun_scores: NDArray[np.float64],
    prior: PairPrior,
    rank_count: int,
) -> Ranking:
    """Return the top `rank_count` pairs by μ(v, n) · P(v) · P(n), with normalised scores.

    If a count-based `prior` has too few pairs, unseen pairs fill the remaining ranks.
    """
    if prior.class_biases:
        verb_scores = verb_scores + prior.class_biases[0]
        noun_scores = noun_scores + prior.class_biases[1]
    scores = verb_scores.take(prior.verbs, axis=1)
    scores += noun_scores.take(prior.nouns, axis=1)
    scores += prior.log_weights
    columns = get_top_classes(scores, rank_count)
    seen_ranking = Ranking(
        prior.verbs[columns], prior.nouns[columns], _take_columns(scores, columns)
    )
    max_scores = seen_ranking.scores[:, :1]
    # The normaliser only scales the scores, so float32 is precise enough, and twice as fast.
    masses = np.exp(np.maximum(scores - max_scores, -80).astype(np.float32))
    if prior.class_biases:
        # The normaliser is the mass of all pairs at weight 1, plus the seen pairs' excess mass.
        log_excess = np.log(masses @ -np.expm1(-prior.log_weights)[:, None] + 1e-300) + max_scores
        log_total = np.logaddexp(
            compute_log_sum_exp(verb_scores) + compute_log_sum_exp(noun_scores), log_excess
        )
        # An unseen pair outside the unweighted ranking scores below every pair in that ranking.
        unweighted_ranking, is_seen = _rank_and_mark_seen(
            verb_scores, noun_scores, prior, rank_count
        )
        unweighted_ranking.scores[is_seen] = -np.inf
        merged_ranking = Ranking.from_rankings([seen_ranking, unweighted_ranking], axis=1)
        merged_ranking = merged_ranking.select_ranks(
            get_top_classes(merged_ranking.scores, rank_count)
        )
        return merged_ranking._replace(scores=merged_ranking.scores - log_total)
    seen_ranking = seen_ranking._replace(
        scores=seen_ranking.scores - max_scores - np.log(masses.sum(axis=1, keepdims=True))
    )
    missing_count = rank_count - columns.shape[1]
    if not missing_count:
        return seen_ranking
    unweighted_ranking, is_seen = _rank_and_mark_seen(verb_scores, noun_scores, prior, rank_count)
    unseen_ranking = unweighted_ranking.select_ranks(
        np.argsort(is_seen, axis=1, kind="stable")[:, :missing_count]
    )
    scores = (
        unseen_ranking.scores
        - unseen_ranking.scores[:, :1]
        + seen_ranking.scores[:, -1:]
        - _UNSEEN_MARGIN
    )
    return Ranking.from_rankings([seen_ranking, unseen_ranking._replace(scores=scores)], axis=1)


def _rank_and_mark_seen(
    verb_scores: NDArray[np.float64],
    noun_scores: NDArray[np.float64],
    prior: PairPrior,
    rank_count: int,
) -> tuple[Ranking, NDArray[np.bool_]]:
    """Return the ranking without a prior, and a mask of its pairs that `prior` contains."""
    ranking = _rank_without_prior(verb_scores, noun_scores, rank_count)
    noun_count = noun_scores.shape[1]
    return ranking, np.isin(
        ranking.verbs * noun_count + ranking.nouns, prior.verbs * noun_count + prior.nouns
    )


def _take_columns(values: NDArray[Any], columns: NDArray[np.intp]) -> NDArray[Any]:
    return np.take_along_axis(values, columns, axis=1)
