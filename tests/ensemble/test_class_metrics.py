"""Tests of the per-class metrics and the calibration error, against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import f1_score, recall_score

from epic_common.accuracy import ClassCounts
from epic_ensemble.job import evaluate
from epic_ensemble.metrics import compute_calibration_error
from helpers.scores import compute_softmax


def compute_expected_means(targets, predictions):
    recall = recall_score(targets, predictions, labels=np.unique(targets), average="macro")
    f1 = f1_score(targets, predictions, average="macro")
    return pytest.approx({"mean_class_accuracy": 100 * recall, "macro_f1": 100 * f1})


@given(st.lists(st.tuples(*[st.integers(-3, 2)] * 4), min_size=1, max_size=30))
def test_class_means_over_pairs_match_sklearn(rows):
    targets, predictions = np.hsplit(np.array(rows), 2)
    assert ClassCounts.from_predictions(
        predictions, targets
    ).compute_means() == compute_expected_means(targets @ [9, 1], predictions @ [9, 1])


def test_classes_absent_from_training_remain_distinct(data):
    targets = data.pairs["val"][:, 0].copy()
    logits = data.generate_logits(1)
    data.edit("val.csv", "val0,val-0,0,1,v0", "val0,val-0,0,1,stir")
    data.edit("val.csv", "val1,val-0,1,2,v1", "val1,val-0,1,2,fold")
    targets[:2] = 50, 51
    metrics = evaluate(data.config(), scores=data.save_scores(**logits)).metrics["verb"]
    means = {name: metrics[name] for name in ("mean_class_accuracy", "macro_f1")}
    assert means == compute_expected_means(targets, logits["verb_output"].argmax(axis=1))


def test_calibration_error_matches_sklearn_calibration_curve(data):
    logits = data.generate_logits(2)
    actual = evaluate(data.config(), scores=data.save_scores(**logits)).metrics["action"]["ece"]
    verbs, nouns = map(compute_softmax, logits.values())
    confidences = verbs.max(axis=1) * nouns.max(axis=1)
    hits = (np.c_[verbs.argmax(axis=1), nouns.argmax(axis=1)] == data.pairs["val"]).all(axis=1)
    accuracy, mean_confidence = calibration_curve(hits, confidences, n_bins=15)
    bin_sizes = np.histogram(confidences, 15, (0, 1))[0]
    assert actual == pytest.approx(
        np.average(abs(accuracy - mean_confidence), weights=bin_sizes[bin_sizes > 0])
    )
    assert compute_calibration_error(np.ones(4), np.arange(4) < 3) == 0.25
