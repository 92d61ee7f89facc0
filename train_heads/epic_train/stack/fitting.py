"""Fitting a stack. Its penalties and its combiner are fitted on folds of the training split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from epic_common.config import Task
from epic_common.models.weights import StateDict
from epic_common.segments import Segment
from epic_train.stack.combiner import MASKED_LOGIT, HeldOutScores, LabelCounts, LogLinearCombiner
from epic_train.stack.model import Stack
from epic_train.stack.probes import (
    PENALTIES,
    RidgeSolver,
    compute_balanced_weights,
    compute_mean_std,
    fit_name_classifier,
    normalize_features,
)

_FOLD_COUNT = 5
_MIN_HELD_OUT_SEGMENTS = 2000
"""The number of held-out segments after which the remaining inner folds are not fitted."""
_MAX_HELD_OUT_SCORES = 4_000_000
"""The limit on held-out segments × classes. The combiner has too few parameters to use more."""


class Examples(NamedTuple):
    """The training data of a stack."""

    features: dict[str, Tensor]  # (N, width) for each branch
    labels: dict[Task, Tensor]  # (N,)
    class_counts: dict[Task, int]
    name_embeddings: dict[str, dict[Task, Tensor]]
    """The text embeddings (classes, width) of each branch that has `class_names`."""


def assign_inner_folds(
    segments: Sequence[Segment], tasks: Sequence[Task], seed: int
) -> NDArray[np.intp]:
    """Return the inner fold (N,) of each of `segments`, which are sorted by video and time.

    The folds are grouped by participant, or else by video, which best approximates new videos. A
    grouping is skipped if at most 25% of the segments have a label that occurs in another fold.
    The fallback divides the segments of each class into contiguous blocks.
    """
    labels = [np.array([segment.get_label(task) for segment in segments]) for task in tasks]
    for keys in (
        [segment.participant for segment in segments],
        [segment.video_id for segment in segments],
    ):
        groups, group_indices = np.unique(keys, return_inverse=True)
        folds = np.random.default_rng(seed).permutation(len(groups))[group_indices] % _FOLD_COUNT
        if all(
            4 * _count_labels_in_other_folds(classes, folds) > len(segments) for classes in labels
        ):
            return folds
    _, actions, counts = np.unique(labels, return_inverse=True, return_counts=True, axis=1)
    order = np.argsort(actions, kind="stable")
    folds = np.empty(len(segments), np.intp)
    ranks = np.arange(len(segments)) - (np.cumsum(counts) - counts)[actions[order]]
    # Consecutive segments are correlated, so they go to the same fold.
    folds[order] = (ranks * _FOLD_COUNT // counts[actions[order]] + actions[order]) % _FOLD_COUNT
    return folds


def _count_labels_in_other_folds(labels: NDArray[np.intp], folds: NDArray[np.intp]) -> int:
    """Return the number of segments whose label also occurs in another fold."""
    return sum(
        int(np.isin(labels[folds == fold], labels[folds != fold]).sum())
        for fold in range(_FOLD_COUNT)
    )


def fit_stack(examples: Examples, folds: NDArray[np.intp], seed: int = 0) -> Stack:
    """Fit a stack to `examples`. `folds` (N,) is each segment's inner fold.

    `seed` selects the held-out segments that are scored, if there are too many to score all.
    """
    features, labels, class_counts, name_embeddings = examples
    counts = LabelCounts.from_labels(labels, class_counts)
    max_scored_count = _MAX_HELD_OUT_SCORES // sum(class_counts.values())
    is_scored = np.random.default_rng(seed).permutation(len(folds)) < max_scored_count
    splits = [(folds != fold, (folds == fold) & is_scored) for fold in np.unique(folds)]
    held_out_scores = []
    scored_count = 0
    for train_mask, test_mask in splits:
        if train_mask.any() and test_mask.any() and scored_count < _MIN_HELD_OUT_SEGMENTS:
            held_out_scores.append(_score_fold(examples, train_mask, test_mask))
            scored_count += int(test_mask.sum())
    penalty_indices = {
        task: _select_penalties(held_out_scores, task, len(features)) for task in labels
    }
    selected_scores = [
        _select_terms(fold, penalty_indices, len(name_embeddings)) for fold in held_out_scores
    ]
    # A class with no example is never a fold's target. Masking it keeps the fit from penalising it.
    is_seen = {task: frequencies > 0 for task, frequencies in counts.classes.items()}
    combiner = LogLinearCombiner(list(labels), len(features), len(name_embeddings))
    combiner.fit(selected_scores, is_seen)
    combiner.requires_grad_(False)
    tensors: StateDict = {}
    for index, (name, rows) in enumerate(features.items()):
        mean, std = compute_mean_std(rows)
        tensors |= {f"branches.{name}.mean": mean, f"branches.{name}.std": std}
        solver = RidgeSolver(normalize_features(rows, mean, std))
        for task, targets in labels.items():
            penalty = PENALTIES[penalty_indices[task][index]]
            (weights,) = solver.fit_weights(targets, class_counts[task], [penalty])
            tensors[f"branches.{name}.{task}"] = weights * combiner.compute_weights(task)[index]
    for task in labels:
        biases = combiner.compute_biases(task, counts)
        for scale, name in zip(
            combiner.compute_weights(task)[len(features) :], name_embeddings, strict=True
        ):
            weights, offsets = fit_name_classifier(features[name], name_embeddings[name][task])
            tensors[f"branches.{name}.{task}_names"] = scale * weights
            biases += scale * offsets
        tensors[f"biases.{task}"] = (
            biases if name_embeddings else biases.masked_fill(~is_seen[task], MASKED_LOGIT)
        )
    if counts.pairs is not None:
        tensors["pairs"] = combiner.compute_pair_logits(counts.pairs)
    return Stack({name: tensor.float().contiguous() for name, tensor in tensors.items()})


def _score_fold(
    examples: Examples, train_mask: NDArray[np.bool_], test_mask: NDArray[np.bool_]
) -> HeldOutScores:
    """Fit on `train_mask` and score `test_mask`, with a ridge term for each branch and penalty."""
    features, labels, class_counts, name_embeddings = examples
    is_train = torch.from_numpy(train_mask)
    is_test = torch.from_numpy(test_mask)
    terms: dict[Task, list[Tensor]] = {task: [] for task in labels}
    for raw_rows in features.values():
        rows = normalize_features(raw_rows, *compute_mean_std(raw_rows[is_train]))
        solver = RidgeSolver(rows[is_train])
        for task, targets in labels.items():
            weights = solver.fit_weights(targets[is_train], class_counts[task], PENALTIES)
            terms[task].extend(rows[is_test] @ weights)
    for name, embeddings in name_embeddings.items():
        for task in labels:
            weights, biases = fit_name_classifier(features[name][is_train], embeddings[task])
            terms[task].append(functional.normalize(features[name][is_test]) @ weights + biases)
    return HeldOutScores(
        {task: torch.stack(scores, dim=2) for task, scores in terms.items()},
        {task: targets[is_test] for task, targets in labels.items()},
        LabelCounts.from_labels(
            {task: targets[is_train] for task, targets in labels.items()}, class_counts
        ),
    )


def _select_penalties(folds: Sequence[HeldOutScores], task: Task, branch_count: int) -> list[int]:
    """Return each branch's index into `PENALTIES` that minimises the held-out squared error."""
    if not folds:
        return [len(PENALTIES) // 2] * branch_count
    scores = torch.cat([fold.terms[task][..., : branch_count * len(PENALTIES)] for fold in folds])
    labels = torch.cat([fold.labels[task] for fold in folds])
    errors = scores.square().sum(dim=1) - 2 * scores[torch.arange(len(labels)), labels]
    return (compute_balanced_weights(labels) @ errors).view(branch_count, -1).argmin(dim=1).tolist()


def _select_terms(
    fold: HeldOutScores, penalty_indices: Mapping[Task, Sequence[int]], name_term_count: int
) -> HeldOutScores:
    """Return `fold` with the ridge terms at `penalty_indices` and the name classifier terms."""
    terms = {}
    for task, indices in penalty_indices.items():
        ridge_terms = [branch * len(PENALTIES) + index for branch, index in enumerate(indices)]
        terms[task] = fold.terms[task][..., [*ridge_terms, *range(-name_term_count, 0)]].double()
    return fold._replace(terms=terms)
