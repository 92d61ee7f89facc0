"""A test that `epic demo` reaches a minimum accuracy, on half of its videos."""

import re

import pytest

from helpers.projects import invoke

# In percent. Chance is 25 for verbs and 17 for nouns.
MIN_METRICS = {"verb top-1": 50, "noun top-1": 50, "mAP50": 20, "frame accuracy": 45}


@pytest.mark.slow
def test_demo_reaches_minimum_accuracy(tmp_path, monkeypatch):
    monkeypatch.setattr("epic_workflow.demo.job._VIDEO_COUNTS", {"train": 6, "val": 2})
    result = invoke("epic", "demo", "--dir", tmp_path / "demo")
    assert result.exit_code == 0, result.output
    for name, min_value in MIN_METRICS.items():
        assert float(re.search(rf"{name} +(\d+\.\d+)", result.stdout)[1]) >= min_value, name
