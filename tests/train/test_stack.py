"""Tests of the stack's classifiers and combiner, on synthetic features."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional

from epic_common.segments import Segment
from epic_ensemble.metrics import compute_calibration_error
from epic_train.stack.combiner import HeldOutScores, LabelCounts, LogLinearCombiner
from epic_train.stack.fitting import Examples, assign_inner_folds, fit_stack
from epic_train.stack.probes import RidgeSolver


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("row_count", "width"), [(30, 50), (80, 10), (80, 50), (700, 600)])
def test_ridge_weights_of_a_subset_match_scikit_learn(row_count, width):
    rows = torch.randn(row_count, width) / width**0.5
    labels = torch.tensor([0, 0, 2, 1, 3]).repeat(row_count // 5)
    mask = (labels != 2) & (torch.rand(row_count) < 0.7)
    weights = RidgeSolver(rows).fit_weights(labels, 4, (0.3, 5), mask)
    rows = rows[mask]
    labels = labels[mask]
    targets = np.eye(4)[labels] - 1 / 3
    sample_weights = compute_sample_weight("balanced", labels)
    for penalty, actual in zip((0.3, 5), weights, strict=True):
        expected = Ridge(penalty, fit_intercept=False).fit(rows, targets, sample_weights).coef_.T
        expected[:, 2] = 0
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_combiner_loss_equals_cross_entropy_over_all_pairs():
    class_counts = {"verb": 3, "noun": 4}
    labels = {task: torch.randint(size, (20,)) for task, size in class_counts.items()}
    terms = {task: torch.randn(20, size, 3).double() for task, size in class_counts.items()}
    combiner = LogLinearCombiner(list(class_counts), 2, 1).requires_grad_(False)
    counts = LabelCounts.from_labels(labels, class_counts)
    for shift in combiner.parameters():
        shift.normal_(0, 0.3)
    verbs, nouns = (
        terms[task] @ combiner.compute_weights(task) + combiner.compute_biases(task, counts)
        for task in class_counts
    )
    pairs = verbs[:, :, None] + nouns[:, None] + combiner.compute_pair_logits(counts.pairs)
    targets = 4 * labels["verb"] + labels["noun"]
    is_seen = {task: torch.ones(size, dtype=torch.bool) for task, size in class_counts.items()}
    torch.testing.assert_close(
        combiner.compute_loss(HeldOutScores(terms, labels, counts), is_seen),
        functional.cross_entropy(pairs.flatten(1), targets, reduction="sum"),
    )


def sample_features(centres, labels, noise_std):
    """Return the `centres` of `labels`, plus Gaussian noise scaled by `noise_std`."""
    return centres[labels] + noise_std * torch.randn(len(labels), centres.shape[1])


def fit_noun_stack(features, labels, class_count, name_embeddings=None):
    examples = Examples(features, {"noun": labels}, {"noun": class_count}, name_embeddings or {})
    return fit_stack(examples, np.arange(len(labels)) % 5)


@pytest.mark.parametrize("noise_std", [2, 4, 10])
def test_held_out_scores_are_calibrated_at_any_noise_level(noise_std):
    centres = torch.randn(8, 40)
    labels = torch.randint(8, (3600,))
    rows = sample_features(centres, labels, noise_std)
    stack = fit_noun_stack({"a": rows[:600]}, labels[:600], 8)
    scores, predictions = stack.compute_logits("noun", {"a": rows[600:]}).softmax(dim=1).max(dim=1)
    assert compute_calibration_error(scores.numpy(), (predictions == labels[600:]).numpy()) < 0.06


def test_noise_branch_reduces_accuracy_by_under_2_points():
    centres = torch.randn(8, 40)
    labels = torch.randint(8, (2400,))
    features = {"signal": sample_features(centres, labels, 3), "noise": torch.randn(2400, 200)}

    def compute_accuracy(*branch_names):
        stack = fit_noun_stack(
            {name: features[name][:400] for name in branch_names}, labels[:400], 8
        )
        predictions = stack.compute_logits(
            "noun", {name: features[name][400:] for name in branch_names}
        ).argmax(dim=1)
        return (predictions == labels[400:]).float().mean()

    assert compute_accuracy("signal", "noise") > compute_accuracy("signal") - 0.02 > 0.4


def test_name_classifier_predicts_class_with_no_example():
    centres = functional.normalize(torch.randn(30, 64))
    # Most classes are rare, so the inner folds determine the weight of the name classifier.
    labels = torch.cat([torch.arange(29), torch.randint(5, (40,))])
    features = {"a": sample_features(centres, labels, 0.1)}
    new_features = {"a": sample_features(centres, torch.full((50,), 29), 0.1)}
    for name_embeddings, expected in (({"a": {"noun": centres}}, 1), ({}, 0)):
        predictions = (
            fit_noun_stack(features, labels, 30, name_embeddings)
            .compute_logits("noun", new_features)
            .argmax(dim=1)
        )
        assert (predictions == 29).float().mean() == pytest.approx(expected, abs=0.2)


def test_fit_stack_accepts_one_segment():
    rows = {"a": torch.randn(1, 8)}
    assert (
        fit_noun_stack(rows, torch.tensor([1]), 2).compute_logits("noun", rows).softmax(dim=1)[0, 1]
        == 1
    )


def create_segments(participant_count, get_noun):
    """Return ten segments for each of six videos, labelled by `get_noun(video, index)`."""
    return [
        Segment(
            f"{video}-{index}",
            f"v{video}",
            f"P{video % participant_count}",
            index,
            index + 1,
            0,
            get_noun(video, index),
        )
        for video in range(6)
        for index in range(10)
    ]


@pytest.mark.parametrize(("participant_count", "group_key"), [(3, "participant"), (1, "video_id")])
def test_inner_folds_are_grouped_by_participant_or_video(participant_count, group_key):
    segments = create_segments(participant_count, lambda _, index: index % 4)
    folds = assign_inner_folds(segments, ["noun"], 0)
    groups = [getattr(segment, group_key) for segment in segments]
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert len(set(folds)) > 2


def test_inner_folds_are_contiguous_blocks_when_each_video_has_one_class():
    folds = assign_inner_folds(create_segments(1, lambda video, _: video), ["noun"], 0).reshape(
        6, 10
    )
    assert all(len(set(video_folds)) == 5 for video_folds in folds)
    assert (folds[:, ::2] == folds[:, 1::2]).all()
