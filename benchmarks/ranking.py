"""Benchmark of re-weighting and metrics on in-memory scores of EK-55's validation size."""

import functools
import importlib
import sys
import types

import numpy as np

from benchmarks.harness import PEERS_DIRECTORY, Job

VERB_COUNT = 125
NOUN_COUNT = 352
TRAIN_SIZE = 23_191
VAL_SIZE = 5_281
_MANY_SHOT_COUNTS = {"verb": 26, "noun": 71, "action": 819}


def create_job(_directory, _inputs):
    variants = {"ours": _set_up_product, "shipped": _set_up_peer}
    return Job("re-weighting and metrics", "validation set", variants, _compare_accuracies)


@functools.cache
def _generate_labels_and_scores():
    """Return the training pairs, validation targets, scores and many-shot classes.

    The labels are long-tailed, with about as many distinct pairs as EK-55. The scores are biased
    towards the targets.
    """
    rng = np.random.default_rng(0)

    def sample_labels(class_count, exponent):
        weights = 1 / np.arange(2, class_count + 2) ** exponent
        return rng.choice(class_count, TRAIN_SIZE + VAL_SIZE, p=weights / weights.sum())

    pairs = np.stack([sample_labels(VERB_COUNT, 1.8), sample_labels(NOUN_COUNT, 1.4)], axis=1)
    training_pairs = pairs[:TRAIN_SIZE]
    targets = pairs[TRAIN_SIZE:]
    scores = {
        task: rng.normal(size=(VAL_SIZE, class_count)) + 4 * np.eye(class_count)[targets[:, column]]
        for column, (task, class_count) in enumerate(
            {"verb": VERB_COUNT, "noun": NOUN_COUNT}.items()
        )
    }
    # The peer re-weights only the top 100 classes, so all others are made negligible.
    for logits in scores.values():
        logits[logits < np.sort(logits)[:, -100, None]] -= 100
    unique_pairs, pair_counts = np.unique(training_pairs, axis=0, return_counts=True)
    many_shot_classes = {
        task: [(index,) for index in range(_MANY_SHOT_COUNTS[task])] for task in scores
    }
    many_shot_classes["action"] = list(
        map(tuple, unique_pairs[np.argsort(-pair_counts)[: _MANY_SHOT_COUNTS["action"]]].tolist())
    )
    return training_pairs, targets, scores, many_shot_classes


def _set_up_product():
    from epic_common.accuracy import get_top_classes
    from epic_common.segments import Segment
    from epic_ensemble.actions import create_count_prior, rank_actions
    from epic_ensemble.fusion import to_log_probabilities
    from epic_ensemble.metrics import compute_metrics
    from epic_manifests.dataset import count_pairs
    from epic_manifests.subsets import Subsets

    training_pairs, targets, scores, many_shot_classes = _generate_labels_and_scores()
    training_pairs, targets = (
        [Segment("", "", "", 0, 1, *pair) for pair in pairs.tolist()]
        for pairs in (training_pairs, targets)
    )
    prior = create_count_prior(count_pairs(training_pairs), "frequency")

    def run_workload():
        log_probabilities = {task: to_log_probabilities(logits) for task, logits in scores.items()}
        ranking = rank_actions(log_probabilities["verb"], log_probabilities["noun"], prior, 5)
        predictions = {
            task: get_top_classes(rows, 5)[..., None] for task, rows in log_probabilities.items()
        }
        predictions["action"] = np.stack([ranking.verbs, ranking.nouns], axis=2)
        metrics = compute_metrics(predictions, targets, Subsets(many_shot_classes))
        return 1, [task_metrics["top1"] for task_metrics in metrics.values()]

    return run_workload


def _set_up_peer():
    """Import the metrics of the `epic-kitchens` package, and return the workload that uses them."""
    import pandas

    # The package predates NumPy 2, and its __init__ imports modules that are not needed here.
    np.float = float
    np.in1d = np.isin
    sys.modules["epic_kitchens"] = package = types.ModuleType("epic_kitchens")
    package.__path__ = [str(PEERS_DIRECTORY / "epic_kitchens")]
    peer_metrics = importlib.import_module("epic_kitchens.metrics")
    training_pairs, targets, scores, many_shot_classes = _generate_labels_and_scores()
    prior = np.zeros((VERB_COUNT, NOUN_COUNT))
    np.add.at(prior, tuple(training_pairs.T), 1 / TRAIN_SIZE)
    many_shot_lists = [np.ravel(many_shot_classes["verb"]), np.ravel(many_shot_classes["noun"])]
    many_shot_lists.append(
        [peer_metrics.ActionClass(*pair) for pair in many_shot_classes["action"]]
    )
    original_function = peer_metrics.precision_recall_fscore_support
    peer_metrics.precision_recall_fscore_support = lambda *args, **kwargs: original_function(
        *args, **kwargs | {"warn_for": ()}
    )

    def run_workload():
        table = pandas.DataFrame(targets, columns=["verb_class", "noun_class"])
        metrics = peer_metrics.compute_metrics(
            table, dict(scores), *many_shot_lists, action_priors=prior
        )
        return 1, [100 * accuracies[0] for accuracies in metrics["accuracy"].values()]

    return run_workload


def _compare_accuracies(accuracies, reference):
    """Return a description, and whether the top-1 `accuracies` equal those in `reference`."""
    max_difference = np.abs(np.subtract(accuracies, reference)).max()
    return f"top-1 within {max_difference:.2f} points", bool(max_difference < 1e-6)
