"""The combiner: a log-linear model of verb and noun, fitted by maximum likelihood on inner folds.

An action's logit is the sum of its verb logit, its noun logit and a pair logit, so the sum over
all pairs is one matrix product. Maximising the held-out likelihood calibrates the scores.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from epic_common.config import TASKS, Task

MASKED_LOGIT = -1e4
"""The logit of a class that cannot be predicted."""
# The prior means, which are also the initial values. They dominate when there are few labels.
_TOTAL_RIDGE_WEIGHT = 8.0
_NAME_WEIGHT = 0.15
_UNSEEN_BIAS = -1.0
_SEEN_PAIR_BIAS = 2.0
_MAX_ITERATIONS = 100


class LabelCounts(NamedTuple):
    """The class and pair frequencies of the segments that the classifiers were fitted on."""

    classes: dict[Task, Tensor]  # (classes,)
    pairs: Tensor | None  # (verbs, nouns)

    @classmethod
    def from_labels(
        cls, labels: Mapping[Task, Tensor], class_counts: Mapping[Task, int]
    ) -> "LabelCounts":
        """Count the `labels` (N,) of each task. `class_counts` is the number of classes."""
        classes = {task: labels[task].bincount(minlength=class_counts[task]) for task in labels}
        if len(labels) < len(TASKS):
            return cls(classes, None)
        pair_indices = labels["verb"] * class_counts["noun"] + labels["noun"]
        pairs = pair_indices.bincount(minlength=class_counts["verb"] * class_counts["noun"])
        return cls(classes, pairs.view(class_counts["verb"], class_counts["noun"]))


class HeldOutScores(NamedTuple):
    """The held-out scores and labels of one inner fold, with its training label counts."""

    terms: dict[Task, Tensor]
    """The scores of each ridge classifier, then of each name classifier: (N, classes, terms)."""
    labels: dict[Task, Tensor]
    counts: LabelCounts


class LogLinearCombiner(nn.Module):
    """A weighted sum of classifier scores, plus biases that depend on the label counts.

    Each parameter is a shift from its prior mean, and has a standard normal prior.
    """

    def __init__(self, tasks: Sequence[Task], ridge_count: int, name_classifier_count: int) -> None:
        super().__init__()
        weights = [_TOTAL_RIDGE_WEIGHT / ridge_count] * ridge_count + [
            _NAME_WEIGHT
        ] * name_classifier_count
        self._prior_weights = torch.tensor(weights, dtype=torch.float64)
        parameter_counts = {str(task): len(weights) + 2 for task in tasks} | {"pairs": 2}
        self.shifts = nn.ParameterDict(
            {
                name: torch.zeros(size, dtype=torch.float64)
                for name, size in parameter_counts.items()
            }
        )

    def compute_weights(self, task: Task) -> Tensor:
        """Return the weights (terms,) of `task`. They are positive, so no term is inverted."""
        weights: Tensor = self._prior_weights * self.shifts[task][2:].exp()
        return weights

    def compute_biases(self, task: Task, counts: LabelCounts) -> Tensor:
        """Return the class biases (classes,) of `task`, from its class frequencies in `counts`."""
        totals = counts.classes[task]
        slope, shift = self.shifts[task][:2]
        biases: Tensor = slope * totals.double().log1p() + (_UNSEEN_BIAS + shift) * (totals == 0)
        return biases

    def compute_pair_logits(self, pair_counts: Tensor) -> Tensor:
        """Return the pair logits (verbs, nouns) for `pair_counts` of the same shape."""
        shift, slope = self.shifts["pairs"]
        logits: Tensor = slope * pair_counts.double().clamp(min=1).log()
        logits += (_SEEN_PAIR_BIAS + shift) * (pair_counts > 0)
        return logits

    def compute_loss(self, fold: HeldOutScores, is_seen: Mapping[Task, Tensor]) -> Tensor:
        """Return the summed negative log-likelihood of `fold`, over the classes in `is_seen`."""
        logits = {
            task: (terms @ self.compute_weights(task) + self.compute_biases(task, fold.counts))
            .masked_fill(~is_seen[task], MASKED_LOGIT)
            .log_softmax(dim=1)
            for task, terms in fold.terms.items()
        }
        summands = [logits[task].gather(1, fold.labels[task][:, None]).sum() for task in logits]
        if fold.counts.pairs is not None:
            pairs = self.compute_pair_logits(fold.counts.pairs)
            totals = (logits["verb"].exp() @ pairs.exp() * logits["noun"].exp()).sum(dim=1)
            summands.append((pairs[fold.labels["verb"], fold.labels["noun"]] - totals.log()).sum())
        return -torch.stack(summands).sum()

    def fit(self, folds: Sequence[HeldOutScores], is_seen: Mapping[Task, Tensor]) -> None:
        """Maximise the posterior on `folds` with L-BFGS. `is_seen` masks each task's classes."""
        optimizer = torch.optim.LBFGS(
            self.parameters(),
            1,
            _MAX_ITERATIONS,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )
        segment_count = max(sum(len(next(iter(fold.labels.values()))) for fold in folds), 1)

        def compute_objective() -> Tensor:
            optimizer.zero_grad()
            penalty = torch.cat(list(self.parameters())).square().sum() / 2
            loss = (
                sum((self.compute_loss(fold, is_seen) for fold in folds), penalty) / segment_count
            )
            loss.backward()
            return loss.detach()

        optimizer.step(compute_objective)
