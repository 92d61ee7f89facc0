"""Tests of the progress output, and of a job's remaining time on a simulated clock."""

import logging
import time
from types import SimpleNamespace

import pytest

from epic_common.runtime import eta, progress


@pytest.fixture
def clock(monkeypatch):
    """The clock of `eta`, whose `seconds` a test sets."""
    simulated_clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(eta, "time", SimpleNamespace(monotonic=lambda: simulated_clock.seconds))
    return simulated_clock


def test_remaining_time_covers_later_stages_at_the_measured_speed(clock):
    with eta.track_job({"extract": 3000, "train": 1000}), eta.track_stage("extract"):
        job = eta.get_active_job()
        assert job.estimate_remaining_seconds() == 4000
        clock.seconds = 3000  # The machine is half as fast as estimated.
        job.set_fraction(0.5)
        assert job.estimate_remaining_seconds() == pytest.approx(5000, rel=0.02)
        clock.seconds += 100
        assert job.estimate_remaining_seconds() == pytest.approx(4900, rel=0.02)
    assert eta.get_active_job() is None


def test_relative_costs_give_no_estimate_until_a_stage_is_measured(clock):
    with eta.track_job(dict.fromkeys("abcd", 7), are_seconds=False):
        job = eta.get_active_job()
        with eta.track_stage("a"):  # It is up to date, and takes no time.
            pass
        assert job.estimate_remaining_seconds() is None
        with eta.track_stage("b"), eta.track_stage("not a stage of the job"):
            clock.seconds += 60
        assert job.estimate_remaining_seconds() == pytest.approx(120)


def test_redirected_bar_prints_plain_lines_without_updates(monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "epic")
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    output = ""
    with (
        eta.track_job({"later stage": 600}),
        progress.create_progress_bar(None, "load", 2, unit="models") as bar,
    ):
        deadline = time.monotonic() + 30
        while not (output := capsys.readouterr().err) and time.monotonic() < deadline:
            time.sleep(0.01)
        bar.update(2)
    first_line, last_line = (output + capsys.readouterr().err).split("\n")[:-1]
    assert first_line.startswith("load: 0%, 0/2 models, ")
    assert last_line.startswith("load: 100%, 2/2 models, ")
    assert first_line.endswith("elapsed, 10:00 left in total")
    assert (first_line + last_line).isprintable()
