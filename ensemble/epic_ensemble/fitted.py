"""The fitted prior: weights, temperatures and a smoothed pair prior, fitted by the Brier score.

Like the log-likelihood, the Brier score is a proper scoring rule. But it is bounded, so outlier
segments cannot dominate the fit.
"""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Task
from epic_common.errors import EpicError
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_ensemble.actions import PairPrior
from epic_ensemble.combiner import Combiner, Predictions, concatenate_predictions
from epic_ensemble.fusion import Scores

MAX_PAIRS = 4_000_000
_FOLD_COUNT = 5
_L2_PENALTY = 0.5
# Initial values and bounds of the strength, log((1 − s) / s), and the powers of μ(v) and μ(n).
_INITIAL_PRIOR = (1.0, 2.0, 0.0, 0.0)
_PRIOR_BOUNDS = [(0, 4), (-5, 12), (-2, 2), (-2, 2)]
_MEMBER_BOUNDS = (-5, 5)


@dataclass(frozen=True)
class FittedParameters:
    """The fitted member weights and temperatures, and the parameters of the smoothed prior.

    An action's weight is (s + (1 − s) · μ(v, n) / (μ(v) · μ(n))) ^ strength · μ(v)^a · μ(n)^b,
    where s is `smoothing`, and a and b are `class_powers`. It generalises both count priors.
    """

    weights: dict[Task, list[float]]
    temperatures: dict[Task, list[float]]
    strength: float
    smoothing: float
    class_powers: dict[Task, float]

    def create_combiner(self, pair_counts: NDArray[np.float64]) -> Combiner:
        """Return a combiner whose μ comes from the training `pair_counts` (verbs, nouns)."""
        ratios, log_marginals = _compute_pair_ratios(pair_counts)
        verbs, nouns = np.nonzero(pair_counts)
        odds = (1 - self.smoothing) / self.smoothing
        verb_biases, noun_biases = (self.class_powers[task] * log_marginals[task] for task in TASKS)
        log_weights = self.strength * np.log1p(odds * ratios[verbs, nouns])
        return Combiner(
            self.weights,
            self.temperatures,
            PairPrior(verbs, nouns, log_weights, (verb_biases, noun_biases)),
        )


class ValidationData(NamedTuple):
    """The members' scores for labelled validation segments, and the training pair counts."""

    scores: Scores
    segments: Sequence[Segment]
    counts: NDArray[np.float64]  # (verbs, nouns)

    def select_rows(self, rows: NDArray[np.intp]) -> "ValidationData":
        scores = {task: [array[rows] for array in arrays] for task, arrays in self.scores.items()}
        return ValidationData(scores, [self.segments[row] for row in rows], self.counts)


def to_count_matrix(
    pair_counts: Mapping[tuple[int, int], int], classes: Mapping[Task, Sized]
) -> NDArray[np.float64]:
    """Convert `pair_counts` to a dense (verbs, nouns) matrix over `classes`."""
    verb_count, noun_count = (len(classes[task]) for task in TASKS)
    if verb_count * noun_count > MAX_PAIRS:
        raise EpicError(
            f"The fitted prior supports at most {MAX_PAIRS:,} verb × noun pairs, "
            f"but got {verb_count:,} × {noun_count:,}."
        )
    counts = np.zeros((verb_count, noun_count))
    for pair, pair_count in pair_counts.items():
        counts[pair] = pair_count
    if not counts.any():
        raise EpicError(
            "The fitted prior requires training segments with both verb and noun labels."
        )
    return counts


def fit_parameters(
    folds: Sequence[ValidationData], weights: dict[Task, list[float]]
) -> FittedParameters:
    """Return the parameters that minimise the actions' Brier score, summed over `folds`.

    Each fold can have different classes and pair counts. `weights` are the initial member weights.
    """
    from scipy.optimize import minimize

    loss_functions = [
        _BrierScore(*fold)
        for fold in folds
        if (_get_pair_labels(fold.segments) != UNKNOWN_LABEL).all(1).any()
    ]
    if not loss_functions:
        raise EpicError("The fitted prior requires verb and noun labels in several `val` videos.")
    segment_count = sum(len(fold.segments) for fold in folds)
    member_values = [
        np.log(np.array([weights[task], np.ones(len(weights[task]))])) for task in TASKS
    ]
    initial_values = np.concatenate([_INITIAL_PRIOR, *(values.ravel() for values in member_values)])

    def compute_objective(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        # The L2 penalty on the offset prevents extreme values on a small or separable split.
        loss, gradient = (
            np.sum(terms, 0)
            for terms in zip(
                *(loss_function(parameters) for loss_function in loss_functions), strict=True
            )
        )
        offset = parameters - initial_values
        regularized_loss = loss + _L2_PENALTY * offset @ offset / 2
        return regularized_loss / segment_count, (gradient + _L2_PENALTY * offset) / segment_count

    member_bounds = [
        tuple(value + np.array(_MEMBER_BOUNDS)) for value in initial_values[len(_INITIAL_PRIOR) :]
    ]
    options = {"ftol": 1e-6, "gtol": 1e-4}
    solution = minimize(
        compute_objective,
        initial_values,
        jac=True,
        bounds=_PRIOR_BOUNDS + member_bounds,
        options=options,
    ).x
    member_parameters = loss_functions[0].unpack_member_parameters(solution)
    return FittedParameters(
        weights={task: member_parameters[task][0].tolist() for task in TASKS},
        temperatures={task: (1 / member_parameters[task][1]).tolist() for task in TASKS},
        strength=float(solution[0]),
        smoothing=float(1 / (1 + np.exp(solution[1]))),
        class_powers=dict(zip(TASKS, solution[2:4].tolist(), strict=True)),
    )


def check_video_count(segments: Sequence[Segment]) -> None:
    """Raise an EpicError unless `segments` span the two videos that cross-validation requires."""
    if len({segment.video_id for segment in segments}) < 2:
        raise EpicError(
            "The fitted prior is cross-validated by video, but `val` has only one video. "
            "Add a video to `val`, or use --prior frequency."
        )


def predict_cross_validated(
    validation_data: ValidationData, weights: dict[Task, list[float]], rank_count: int
) -> Predictions:
    """Predict each segment of `validation_data` with parameters fitted on other videos."""
    check_video_count(validation_data.segments)
    _, video_indices, segment_counts = np.unique(
        [segment.video_id for segment in validation_data.segments],
        return_inverse=True,
        return_counts=True,
    )
    folds = (np.argsort(np.argsort(-segment_counts, kind="stable")) % _FOLD_COUNT)[video_indices]
    held_out_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
    predictions = []
    for rows in held_out_rows:
        fit_rows = np.setdiff1d(np.arange(len(folds)), rows)
        combiner = fit_parameters([validation_data.select_rows(fit_rows)], weights).create_combiner(
            validation_data.counts
        )
        predictions.append(
            combiner.combine_scores(validation_data.select_rows(rows).scores, rank_count)
        )
    return concatenate_predictions(predictions, held_out_rows)


class _BrierScore:
    """The actions' summed Brier score, minus a constant, as a function of a parameter vector.

    The vector has the prior's parameters in the order of `_INITIAL_PRIOR`, then each task's log
    weights and log inverse temperatures.
    """

    def __init__(
        self, scores: Scores, segments: Sequence[Segment], counts: NDArray[np.float64]
    ) -> None:
        labels = _get_pair_labels(segments)
        labelled_rows = np.flatnonzero((labels != UNKNOWN_LABEL).all(axis=1))
        self._labels = dict(zip(TASKS, labels[labelled_rows].T, strict=True))
        self._ratios, self._log_marginals = _compute_pair_ratios(counts)
        self._scores = {}  # (members, segments, classes), shifted so that each row's maximum is 0
        for task, arrays in scores.items():
            member_scores = np.stack([array[labelled_rows] for array in arrays], dtype=np.float32)
            self._scores[task] = member_scores - member_scores.max(axis=2, keepdims=True)

    def unpack_member_parameters(
        self, parameters: NDArray[np.float64]
    ) -> dict[Task, tuple[Any, Any]]:
        """Return each task's normalised weights and inverse temperatures from `parameters`."""
        chunks = np.split(
            np.exp(parameters[len(_INITIAL_PRIOR) :]), [2 * len(self._scores["verb"])]
        )
        matrices = {task: chunk.reshape(2, -1) for task, chunk in zip(TASKS, chunks, strict=True)}
        return {task: (rows[0] / rows[0].sum(), rows[1]) for task, rows in matrices.items()}

    def __call__(self, parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        """Return the loss and its gradient at the parameter vector `parameters`."""
        member_parameters = self.unpack_member_parameters(parameters)
        powers = dict(zip(TASKS, parameters[2:4], strict=True))
        member_probabilities = {}
        fused_probabilities = {}
        class_factors = {}
        for task, (weights, inverse_temperatures) in member_parameters.items():
            logits = self._scores[task] * inverse_temperatures.astype(np.float32)[:, None, None]
            # The lower bound avoids denormal floats, which are slow.
            softmax = np.exp(np.maximum(logits, -40, out=logits), out=logits)
            member_probabilities[task] = np.divide(
                softmax, softmax.sum(axis=2, keepdims=True), out=softmax
            )
            fused_probabilities[task] = np.tensordot(weights.astype(np.float32), softmax, 1)
            class_factors[task] = fused_probabilities[task] * np.exp(
                powers[task] * self._log_marginals[task]
            )
        excess = np.exp(parameters[1]) * self._ratios
        log_ratios = np.log1p(excess)
        pair_weights = np.exp(parameters[0] * log_ratios)  # (verbs, nouns)
        rows = np.arange(len(self._labels["verb"]))
        verbs, nouns = self._labels.values()
        joint_product = _FactoredProduct(class_factors["verb"], pair_weights, class_factors["noun"])
        squared_product = _FactoredProduct(
            class_factors["verb"] ** 2, pair_weights**2, class_factors["noun"] ** 2
        )
        target_probabilities = (
            class_factors["verb"][rows, verbs]
            * pair_weights[verbs, nouns]
            * class_factors["noun"][rows, nouns]
            / joint_product.totals
        )
        squared_norms = squared_product.totals / joint_product.totals**2
        loss = (squared_norms - 2 * target_probabilities).sum()
        # These gradients are with respect to the log of the verb, pair and noun factors.
        terms = zip(
            joint_product.compute_marginals(2 * (target_probabilities - squared_norms)),
            squared_product.compute_marginals(2 * squared_norms),
            strict=True,
        )
        verb_gradient, pair_gradient, noun_gradient = (left + right for left, right in terms)
        verb_gradient[rows, verbs] -= 2 * target_probabilities
        noun_gradient[rows, nouns] -= 2 * target_probabilities
        np.subtract.at(pair_gradient, (verbs, nouns), 2 * target_probabilities)
        prior_gradient = [
            (pair_gradient * log_ratios).sum(),
            parameters[0] * (pair_gradient * excess / (1 + excess)).sum(),
        ]
        member_gradients = []
        for (task, (weights, inverse_temperatures)), task_gradient in zip(
            member_parameters.items(), (verb_gradient, noun_gradient), strict=True
        ):
            prior_gradient.append(task_gradient.sum(axis=0) @ self._log_marginals[task])
            fused_gradient = (task_gradient / fused_probabilities[task]).astype(np.float32)
            softmax = member_probabilities[task]
            scores = self._scores[task]
            weight_terms = np.einsum("mnc,nc->mn", softmax, fused_gradient)
            temperature_terms = np.einsum("mnc,mnc,nc->mn", softmax, scores, fused_gradient)
            temperature_terms -= weight_terms * np.einsum("mnc,mnc->mn", softmax, scores)
            member_gradients += [
                weights * weight_terms.sum(axis=1),
                weights * inverse_temperatures * temperature_terms.sum(axis=1),
            ]
        return float(loss), np.concatenate([prior_gradient, *member_gradients])


class _FactoredProduct:
    """Each segment's verb_factor[v] · pair_factor[v, n] · noun_factor[n], never materialised."""

    def __init__(self, verb_factor: Any, pair_factor: Any, noun_factor: Any) -> None:
        self._verb_factor = verb_factor
        self._pair_factor = pair_factor
        self._noun_factor = noun_factor
        self._verb_sums = verb_factor * (noun_factor @ pair_factor.T)
        self.totals = self._verb_sums.sum(axis=1)

    def compute_marginals(self, weights: Any) -> tuple[Any, Any, Any]:
        """Return the marginals of the normalised product, scaled by `weights` (segments,).

        The shapes are (segments, verbs), (verbs, nouns) and (segments, nouns). The second is
        summed over the segments.
        """
        scale = (weights / self.totals)[:, None]
        scaled_verbs = self._verb_factor * scale
        return (
            self._verb_sums * scale,
            self._pair_factor * (scaled_verbs.T @ self._noun_factor),
            self._noun_factor * (scaled_verbs @ self._pair_factor),
        )


def _compute_pair_ratios(
    pair_counts: NDArray[np.float64],
) -> tuple[NDArray[np.float64], dict[Task, NDArray[np.float64]]]:
    """Return μ(v, n) / (μ(v) · μ(n)) and each task's log μ. An unseen class has a count of 0.5."""
    verb_marginal, noun_marginal = (
        np.maximum(pair_counts.sum(axis=axis), 0.5) / pair_counts.sum() for axis in (1, 0)
    )
    ratios = pair_counts / pair_counts.sum() / np.outer(verb_marginal, noun_marginal)
    return ratios, {"verb": np.log(verb_marginal), "noun": np.log(noun_marginal)}


def _get_pair_labels(segments: Sequence[Segment]) -> NDArray[np.intp]:
    """Return the verb and noun indices (segments, 2). Both are unknown if either is missing."""
    labels = [(segment.verb, segment.noun) for segment in segments]
    return np.array([(UNKNOWN_LABEL, UNKNOWN_LABEL) if None in pair else pair for pair in labels])
