"""Fitting a timeline model. Its logit scales are fitted on folds of the training split."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from epic_common.config import StackConfig, Task
from epic_common.errors import format_truncated_list
from epic_common.models.weights import StateDict
from epic_common.segments import Segment
from epic_common.stores.embeddings import MOTION_CHANNELS, StepChannels
from epic_common.stores.runs import GapSummary
from epic_manifests.dataset import Dataset
from epic_train.data.feature_reader import FeatureReader
from epic_train.stack.combiner import MASKED_LOGIT
from epic_train.stack.probes import RidgeSolver, compute_mean_std
from epic_train.timeline.examples import GAP, collect_step_examples
from epic_train.timeline.network import IGNORED_LABEL, train_network
from epic_train.timeline.novelty import fit_centroids, fit_novelty
from epic_train.timeline.steps import normalize_steps

_RIDGE_PENALTY = 1.0
_PRIOR_SCALE = 10.0
_CORRELATION_STEPS = 10
"""The number of consecutive steps that count as one independent sample."""
_MIN_CALIBRATION_STEPS = 2000
_MIN_RECALL = 0.75
_TRANSITION_WEIGHT = 0.5
_TRANSITION_PSEUDOCOUNT = 0.5
_MOTION_VARIANCE_FRACTION = 1 / 8


class _StepClassifier(NamedTuple):
    """A calibrated ridge classifier of steps, whose last class is the background."""

    weights: Tensor  # (3 × width, classes + 1)
    biases: Tensor  # (classes + 1,)
    can_detect_gaps: bool
    """Whether its held-out recall exceeds `_MIN_RECALL` for both gaps and actions."""


def fit_timeline(reader: FeatureReader, dataset: Dataset) -> tuple[StateDict, GapSummary]:
    """Fit a timeline model to the videos in `reader`.

    Returns its tensors, keyed by the names in docs/formats.md, and how the gaps were treated.
    """
    run = StackConfig.narrow_type(reader.requirements.run)
    examples = collect_step_examples(reader, dataset)
    class_counts = {task: len(dataset.classes[task]) for task in run.tasks}
    primary_task = run.tasks[0]
    is_action_step = examples.labels[primary_task] != GAP
    features = examples.blocks[:, 0]
    mean, std = compute_mean_std(features)
    channels = StepChannels.from_width(len(mean))
    _, motion_std = compute_mean_std(features[:, channels.motion])
    std[channels.motion] = motion_std / _compute_motion_scale(std)
    solver = RidgeSolver(normalize_steps(examples.blocks, mean, std))

    def fit_task(task: Task, mask: Tensor) -> _StepClassifier:
        return _fit_classifier(
            solver, examples.labels[task], examples.folds, mask, class_counts[task]
        )

    certain_fraction, uncertain_fraction = examples.gap_fractions
    certain_video_ids, uncertain_video_ids = examples.gap_videos
    formatted_video_ids = format_truncated_list(sorted(certain_video_ids + uncertain_video_ids))
    training_mask = torch.ones_like(is_action_step)
    gaps = GapSummary(
        background=certain_fraction + uncertain_fraction, background_videos=formatted_video_ids
    )
    if run.gaps == "unlabelled":
        training_mask = is_action_step
        gaps = GapSummary(
            background=0,
            unlabelled=certain_fraction + uncertain_fraction,
            unlabelled_videos=formatted_video_ids,
        )
    primary_classifier = fit_task(primary_task, training_mask)
    # A classifier cannot separate gaps from labelled actions if they contain unlabelled actions.
    if run.gaps == "auto" and uncertain_fraction and not primary_classifier.can_detect_gaps:
        training_mask = ~examples.is_uncertain
        gaps = GapSummary(
            background=certain_fraction,
            unlabelled=uncertain_fraction,
            background_videos=format_truncated_list(certain_video_ids),
            unlabelled_videos=format_truncated_list(uncertain_video_ids),
        )
        primary_classifier = fit_task(primary_task, training_mask)
    step_classes = examples.labels[primary_task].where(is_action_step, class_counts[primary_task])
    targets = step_classes.where(training_mask, IGNORED_LABEL)
    network = train_network(
        (features - mean) / std, targets, class_counts[primary_task] + 1, run.seed
    )
    tensors = {
        "mean": mean,
        "std": std,
        "order": _fit_transitions(reader.segments, primary_task, class_counts[primary_task]),
        **network.state_dict(prefix="network."),
        **fit_novelty(features[:, channels.appearance], examples.videos),
        **fit_centroids(features[:, channels.pooler], step_classes, examples.videos),
    }
    for task in run.tasks:
        classifier = primary_classifier if task == primary_task else fit_task(task, is_action_step)
        tensors |= {task: classifier.weights, f"{task}_biases": classifier.biases}
    return {name: tensor.float().contiguous() for name, tensor in tensors.items()}, gaps


def _compute_motion_scale(std: Tensor) -> float:
    """Return the scale that gives the motion channels 1/8 of the standardised features' variance.

    Without it, the encoder's far more numerous channels would dominate them.
    """
    return math.sqrt(_MOTION_VARIANCE_FRACTION * len(std) / MOTION_CHANNELS)


def _fit_classifier(
    solver: RidgeSolver, labels: Tensor, folds: Tensor, mask: Tensor, class_count: int
) -> _StepClassifier:
    """Fit a ridge classifier to the steps in `mask` (N,), and calibrate it on `folds` (N,)."""
    labels = labels.where(labels != GAP, class_count)
    is_seen = labels[mask].bincount(minlength=class_count + 1) > 0

    def fit_weights(is_train: Tensor) -> Tensor:
        return solver.fit_weights(labels, class_count + 1, [_RIDGE_PENALTY], is_train)[0]

    fold_scores = [torch.zeros(0, class_count + 1)]
    fold_targets = [labels[:0]]
    for fold in folds[mask].unique().tolist():
        is_train = mask & (folds != fold)
        is_test = mask & (folds == fold)
        if is_train.any() and sum(map(len, fold_targets)) < _MIN_CALIBRATION_STEPS:
            fold_scores.append(solver.rows[is_test] @ fit_weights(is_train))
            fold_targets.append(labels[is_test])
    scores = torch.cat(fold_scores)
    targets = torch.cat(fold_targets)
    scale, biases = _calibrate_scores(scores, targets, is_seen)
    is_predicted_gap = (scale * scores + biases).argmax(dim=1) == class_count
    is_gap = targets == class_count
    recalls = is_predicted_gap[is_gap].float().mean(), (~is_predicted_gap[~is_gap]).float().mean()
    return _StepClassifier(
        scale * fit_weights(mask), biases, all(recall > _MIN_RECALL for recall in recalls)
    )


def _calibrate_scores(scores: Tensor, targets: Tensor, is_seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale of `scores` and the class biases that best predict `targets`.

    Only the background bias is fitted. A bias for each action would learn its frequency, and
    suppress the rare actions at every step. Classes outside `is_seen` are masked.
    """
    shifts = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([shifts], max_iter=50, line_search_fn="strong_wolfe")
    is_background_class = torch.arange(len(is_seen)) == len(is_seen) - 1

    def compute_parameters() -> tuple[Tensor, Tensor]:
        return _PRIOR_SCALE * shifts[0].exp(), (shifts[1] * is_background_class).where(
            is_seen, MASKED_LOGIT
        )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        scale, biases = compute_parameters()
        loss = functional.cross_entropy(scale * scores + biases, targets, reduction="sum")
        loss = (loss + _CORRELATION_STEPS * shifts.square().sum() / 2) / max(len(targets), 1)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_objective)
    shifts.requires_grad_(False)
    return compute_parameters()


def _fit_transitions(segments: Sequence[Segment], task: Task, class_count: int) -> Tensor:
    """Return the weighted log-ratios (classes, classes) of transition to uniform probabilities."""
    counts = torch.full((class_count, class_count), _TRANSITION_PSEUDOCOUNT)
    for previous_segment, next_segment in itertools.pairwise(segments):
        if previous_segment.video_id == next_segment.video_id:
            counts[previous_segment.get_label(task), next_segment.get_label(task)] += 1
    return _TRANSITION_WEIGHT * (class_count * counts / counts.sum(dim=1, keepdim=True)).log()
