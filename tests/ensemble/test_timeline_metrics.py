"""Tests of the timeline metrics, against the official evaluators' results on seeded input."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_ensemble.timeline_metrics import (
    Instance,
    TimelinePair,
    compute_detection_metrics,
    compute_segmentation_metrics,
    measure_timelines,
)

# From eval.py of yabufarha/ms-tcn, and evaluate_detection_json_ek100.py of
# epic-kitchens/C2-Action-Detection.
OFFICIAL_METRICS = {
    "frame_accuracy": 49.98725,
    "edit": 45.89795,
    "f1_10": 44.29066,
    "f1_25": 39.44637,
    "f1_50": 19.37716,
    "map_10": 36.90834,
    "map_20": 32.54118,
    "map_30": 25.49059,
    "map_40": 16.16853,
    "map_50": 9.75968,
    "map": 24.17367,
}


def generate_timeline_pairs(seed, video_count=5):
    """Return timelines with shifted, mislabelled, duplicate, missing and spurious predictions.

    Some ground-truth instances overlap.
    """
    rng = np.random.default_rng(seed)
    timeline_pairs = []
    for _ in range(video_count):
        starts = np.cumsum(rng.uniform(0.5, 4, 30))
        targets = [
            Instance(round(start, 2), round(start + rng.uniform(0.4, 3), 2), int(rng.integers(6)))
            for start in starts.tolist()
        ]
        predictions = []
        for target in (targets[index] for index in rng.integers(30, size=36)):
            start = max(target.start + rng.normal(0, 0.5), 0)
            label = target.label if rng.random() < 0.7 else int(rng.integers(7))
            predictions.append(Instance(start, start + rng.uniform(0.3, 3), label, rng.random()))
        timeline_pairs.append(TimelinePair(starts[-1] + 6, targets, predictions))
    return timeline_pairs


def flatten_instances(instances, duration):
    """Reduce `instances` to MS-TCN's one label per frame. The latest to start takes precedence."""
    labels = [None] * round(30 * duration)
    for start, stop, label, _ in sorted(instances, key=lambda instance: instance.start):
        for frame in range(len(labels)):
            labels[frame] = label if start <= (frame + 0.5) / 30 < stop else labels[frame]
    groups = [
        list(group) for _, group in itertools.groupby(enumerate(labels), lambda pair: pair[1])
    ]
    return [
        Instance(group[0][0] / 30, (group[-1][0] + 1) / 30, group[0][1])
        for group in groups
        if group[0][1] is not None
    ]


def test_timeline_metrics_match_official_evaluators():
    timeline_pairs = generate_timeline_pairs(0)
    flattened_pairs = [
        TimelinePair(
            timeline_pair.duration,
            *(
                flatten_instances(instances, timeline_pair.duration)
                for instances in timeline_pair[1:3]
            ),
        )
        for timeline_pair in timeline_pairs
    ]
    assert compute_segmentation_metrics(flattened_pairs) | compute_detection_metrics(
        timeline_pairs
    ) == pytest.approx(OFFICIAL_METRICS, abs=1e-4)


@pytest.mark.parametrize(
    ("targets", "expected_accuracy", "expected_edit_score", "expected_f1"),
    [
        ([(0, 6, "a"), (0, 6, "b")], 100 * 10 / 16, 50, 100 * 2 / 3),
        ([(0, 2, "a"), (2, 4, "a"), (4, 6, "a")], 100, 100 / 3, 50),
        ([(0, 6, "a"), (7.001, 7.002, "b")], 100 * 299 / 300, 50, 100 * 2 / 3),
    ],
)
def test_overlapping_adjacent_and_subframe_targets_count_as_false_negatives(
    targets, expected_accuracy, expected_edit_score, expected_f1
):
    timeline_pair = TimelinePair(
        10, [Instance(*fields) for fields in targets], [Instance(0, 6, "a")]
    )
    metrics = compute_segmentation_metrics([timeline_pair])
    actual = metrics["frame_accuracy"], metrics["edit"], metrics["f1_25"]
    assert actual == pytest.approx((expected_accuracy, expected_edit_score, expected_f1))


def test_adjacent_predictions_are_merged_within_one_target():
    timeline_pair = TimelinePair(
        9, [Instance(0, 6, "a")], [Instance(0, 2, "a"), Instance(2, 6, "a")]
    )
    assert set(compute_segmentation_metrics([timeline_pair]).values()) == {100}


def test_frame_accuracy_ignores_frames_outside_coverage():
    timeline_pair = TimelinePair(10, [Instance(0, 2, "a")], [], coverage=[(0, 4)])
    assert compute_segmentation_metrics([timeline_pair])["frame_accuracy"] == 50


@given(st.integers(0, 999))
def test_perfect_predictions_score_100_and_empty_ones_match_only_background(seed):
    (timeline_pair,) = generate_timeline_pairs(seed, 1)
    perfect_metrics = measure_timelines([timeline_pair._replace(predictions=timeline_pair.targets)])
    assert perfect_metrics == pytest.approx(dict.fromkeys(perfect_metrics, 100))
    empty_metrics = measure_timelines([timeline_pair._replace(predictions=[])])
    assert 0 < empty_metrics.pop("frame_accuracy") < 100
    assert set(empty_metrics.values()) == {0}
