"""Linear classifiers on one branch's features, fitted in closed form."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from epic_train.models.backbones.standardiser import Standardiser

PENALTIES = (0.1, 0.25, 0.5)
"""The candidate ridge penalties. The features have unit length, so these suit any encoder."""
_GRAM_BLOCK_SIZE = 512
_MAX_KERNEL_WIDTHS = 1.5
"""The row count, as a multiple of the width, above which the rows' products are not retained."""


def compute_mean_std(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation (width,) of the training `features` (N, width)."""
    standardiser = Standardiser(features.shape[1])
    standardiser.fit(features[:, None])
    return standardiser.mean, standardiser.std


def normalize_features(features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Standardise `features` (N, width) with `mean` and `std`, then scale rows to unit length."""
    return functional.normalize((features - mean) / std, dim=1)


def compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return sample weights (N,) of mean 1 that give each class in `labels` the same total."""
    weights = 1 / labels.bincount()[labels]
    return weights / weights.mean()


class RidgeSolver:
    """Class-balanced ridge regression on `rows` (N, width), or on subsets of them.

    The products between the rows are most of a fit's cost. They are computed once, for all tasks,
    subsets and penalties.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def fit_weights(
        self,
        labels: Tensor,
        class_count: int,
        penalties: Sequence[float],
        mask: Tensor | None = None,
    ) -> Tensor:
        """Regress the centred one-hot `labels` (N,) on the rows in `mask` (N,), by default all.

        Returns weights (penalties, width, classes), which are zero for a class with no example.
        """
        indices = torch.arange(len(labels)) if mask is None else mask.nonzero()[:, 0]
        labels = labels[indices]
        scale = compute_balanced_weights(labels).sqrt()[:, None]
        is_present = labels.bincount(minlength=class_count) > 0
        targets = (-1 / is_present.sum() * is_present).repeat(len(labels), 1)
        targets[torch.arange(len(labels)), labels] += 1
        targets.mul_(scale)
        rows = self.rows[indices].mul_(scale)
        # The primal and dual forms give the same weights, so solve the one with the smaller matrix.
        width = rows.shape[1]
        if len(rows) >= width:
            return _solve_shifted(_compute_gram(rows.T), rows.T @ targets, penalties)
        if len(self.rows) < _MAX_KERNEL_WIDTHS * width:
            gram = self._kernel[indices][:, indices].mul_(scale).mul_(scale.T)
        else:
            gram = _compute_gram(rows)
        return rows.T @ _solve_shifted(gram, targets, penalties)

    @cached_property
    def _kernel(self) -> Tensor:
        return _compute_gram(self.rows)


def _compute_gram(rows: Tensor) -> Tensor:
    """Return `rows` (N, width) times its transpose, computing each symmetric block only once."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), _GRAM_BLOCK_SIZE):
        stop = start + _GRAM_BLOCK_SIZE
        gram[start:stop, :stop] = block = rows[start:stop] @ rows[:stop].T
        gram[:start, start:stop] = block[:, :start].T
    return gram


def _solve_shifted(gram: Tensor, right_side: Tensor, penalties: Sequence[float]) -> Tensor:
    """Solve (`gram` + penalty × I) x = `right_side` (N, classes): (penalties, N, classes)."""
    solutions = []
    for penalty in penalties:
        matrix = gram.to(torch.float64, copy=True)
        matrix.diagonal().add_(penalty)
        solutions.append(torch.cholesky_solve(right_side.double(), torch.linalg.cholesky(matrix)))
    return torch.stack(solutions).float()


def fit_name_classifier(features: Tensor, name_embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights (width, classes) and biases (classes,) for features of unit length.

    `name_embeddings` (classes, width) are the text embeddings of the class names. An object that
    is always visible is similar to every frame, so each class's cosine similarity is centred on
    the training `features`, and then scaled.
    """
    weights = (name_embeddings - name_embeddings.mean(dim=0)).T
    cosines = functional.normalize(features, dim=1) @ weights
    mean = cosines.mean(dim=0)
    std = (cosines - mean).std(correction=0).clamp(min=1e-3)
    return weights / std, -mean / std
