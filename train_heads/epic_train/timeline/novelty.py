"""Novelty detection: PCA reconstruction error, and cosine similarity to the class centroids.

Both thresholds are measured on training videos by cross-validation.
"""

import torch
from torch import Tensor
from torch.nn import functional

from epic_common.models.weights import StateDict
from epic_train.stack.probes import compute_mean_std

_COMPONENT_COUNT = 32
_MAX_STEPS = 2000
_FOLD_COUNT = 5
_ERROR_QUANTILE = 0.95
_ERROR_MARGIN = 1.5
_SIMILARITY_FRACTION = 0.5


def fit_novelty(rows: Tensor, video_indices: Tensor) -> StateDict:
    """Fit a PCA to the appearance `rows` (N, width), with folds by `video_indices` (N,).

    `limit` is 1.5 times the 95th percentile of the held-out reconstruction error. It is infinite
    with one video, which gives no estimate of the variation between videos.
    """
    stride = -(-len(rows) // _MAX_STEPS)
    rows = rows[::stride]
    folds = _assign_folds(video_indices[::stride])
    errors = [
        compute_reconstruction_error(rows[folds == fold], _fit_subspace(rows[folds != fold]))
        for fold in folds.unique().tolist()
        if folds.any()
    ]
    limit = _ERROR_MARGIN * torch.cat(errors).quantile(_ERROR_QUANTILE) if errors else torch.inf
    return _fit_subspace(rows) | {"limit": torch.as_tensor(limit)}


def compute_reconstruction_error(rows: Tensor, pca_state: StateDict) -> Tensor:
    """Return the mean squared PCA residual (N,) of the standardised `rows` (N, width)."""
    standardised_rows = (rows - pca_state["centre"]) / pca_state["spread"]
    basis = pca_state["basis"]
    return (standardised_rows - standardised_rows @ basis.T @ basis).square().mean(dim=1)


def fit_centroids(rows: Tensor, labels: Tensor, video_indices: Tensor) -> StateDict:
    """Fit unit-length class centroids to the pooler's `rows` (N, width) and their `labels` (N,).

    `min_similarity` is half of the median held-out cosine similarity to the nearest centroid. It is
    0 if `video_indices` (N,) contains only one video.
    """
    rows = functional.normalize(rows, dim=1)
    folds = _assign_folds(video_indices)

    def compute_centroids(mask: Tensor | slice) -> Tensor:
        sums = torch.zeros(int(labels.max()) + 1, rows.shape[1])
        return functional.normalize(sums.index_add_(0, labels[mask], rows[mask]), dim=1)

    similarities = [
        compute_class_similarity(rows[folds == fold], compute_centroids(folds != fold))
        for fold in folds.unique().tolist()
    ]
    return {
        "centroids": compute_centroids(slice(None)),
        "min_similarity": _SIMILARITY_FRACTION * torch.cat(similarities).median(),
    }


def compute_class_similarity(rows: Tensor, centroids: Tensor) -> Tensor:
    """Return the cosine (N,) between each of `rows` (N, width) and its nearest centroid."""
    return (functional.normalize(rows, dim=1) @ centroids.T).amax(dim=1)


def _assign_folds(video_indices: Tensor) -> Tensor:
    """Return the fold (N,) of each step, grouped by its video index in `video_indices` (N,)."""
    folds: Tensor = video_indices.unique(return_inverse=True)[1] % _FOLD_COUNT
    return folds


def _fit_subspace(rows: Tensor) -> StateDict:
    """Return the mean, the standard deviation and the principal axes of `rows` (N, width)."""
    mean, std = compute_mean_std(rows)
    directions = torch.linalg.svd((rows - mean) / std, full_matrices=False)[2]
    component_count = min(_COMPONENT_COUNT, len(directions) // 4)
    return {"centre": mean, "spread": std, "basis": directions[:component_count]}
