"""Unit tests of the benchmarks' output comparisons and target checks, without timing."""

import numpy as np
import pytest

from benchmarks.baseline import BASELINE
from benchmarks.detection import compare_detections
from benchmarks.harness import Job, Timing
from benchmarks.own_data import compare_accuracy
from benchmarks.tables import build_summary_row

JOB = Job(
    "title", "job", dict.fromkeys(("ours", "tuned, fp32", "tuned, int8")), None, target_seconds=2
)


@pytest.mark.parametrize(
    ("is_ours_equal", "is_int8_equal", "expected_peer", "expected_target"),
    [
        (True, False, "3.00 s (3.00×)", "2× met, 2.00 s met"),
        (True, True, "1.50 s (1.50×)", "2× missed, 2.00 s met"),
        (False, False, "3.00 s (3.00×)", "2× missed, 2.00 s missed"),
    ],
)
def test_summary_uses_fastest_equal_peer_and_targets_require_equal_output(
    is_ours_equal, is_int8_equal, expected_peer, expected_target
):
    variants = zip(JOB.variants, (1, 3, 1.5), (is_ours_equal, True, is_int8_equal), strict=True)
    timings = {
        name: Timing([duration_seconds], is_equal=is_variant_equal)
        for name, duration_seconds, is_variant_equal in variants
    }
    _, _, tuned_cell, _, _, output_cell, target_cell = build_summary_row(JOB, timings)
    assert (tuned_cell, target_cell, "NOT EQUAL" not in output_cell) == (
        expected_peer,
        expected_target,
        is_ours_equal,
    )


def test_detections_are_unequal_if_one_frame_or_two_of_ten_boxes_differ():
    boxes = np.arange(10.0)[:, None] + [0, 0, 1, 1]
    frame = (boxes, np.eye(10))
    shifted_boxes = boxes + (np.arange(10) < 2)[:, None] / 2
    assert compare_detections([frame] * 2, [frame] * 2)[1]
    assert not compare_detections([frame, (boxes, np.diag(np.arange(10.0)))], [frame] * 2)[1]
    assert not compare_detections([(shifted_boxes, np.eye(10))], [frame])[1]


@pytest.mark.parametrize(("baseline_seconds", "expected"), [(5, "met"), (4.9, "missed")])
def test_summary_compares_with_the_baseline_release(baseline_seconds, expected):
    timings = {"ours": Timing([1], is_equal=True), BASELINE: Timing([baseline_seconds])}
    job = Job("title", "job", timings, None, target_speedup=None, target_baseline_speedup=5)
    assert build_summary_row(job, timings)[-1] == f"5× {BASELINE} {expected}"


@pytest.mark.parametrize(("correct_count", "expected"), [(90, True), (48, True), (47, False)])
def test_accuracy_is_equal_above_the_reference_or_within_the_margin(correct_count, expected):
    outcomes, reference = (
        {index: index < count for index in range(100)} for count in (correct_count, 50)
    )
    assert compare_accuracy(outcomes, reference, margin=2)[1] == expected
