"""The remaining time of a job with several stages, which every progress bar shows."""

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

_PRIOR_SECONDS = 30
"""The weight of the initial estimates against the measured speed, as a duration."""
_MIN_MEASURED_SECONDS = 1
"""A stage that finishes sooner was up to date, so it does not measure the speed."""

_active_jobs: list["JobClock"] = []


class JobClock:
    """The progress of one job, from the estimated cost of each stage and the measured speed.

    If `are_seconds`, `costs` are estimated durations. Otherwise only their ratios are known.
    """

    def __init__(self, costs: Mapping[Hashable, float], are_seconds: bool) -> None:
        self._pending_costs = dict(costs)
        self._measured_cost = self._measured_seconds = _PRIOR_SECONDS if are_seconds else 0.0
        self._stage_cost = 0.0
        self._stage_start_time = time.monotonic()
        self._stage_fraction = 0.0
        self._fraction_time = self._stage_start_time

    def has_stage(self, key: Hashable) -> bool:
        return key in self._pending_costs

    def start_stage(self, keys: tuple[Hashable, ...]) -> None:
        """Start the stages `keys`, which run together."""
        self._stage_cost = sum(self._pending_costs.pop(key, 0) for key in keys)
        self._stage_start_time = self._fraction_time = time.monotonic()
        self._stage_fraction = 0.0

    def finish_stage(self) -> None:
        if (seconds := time.monotonic() - self._stage_start_time) >= _MIN_MEASURED_SECONDS:
            self._measured_cost += self._stage_cost
            self._measured_seconds += seconds
        self.start_stage(())

    def set_fraction(self, fraction: float) -> None:
        """Record that `fraction` of the current stage is complete."""
        if fraction != self._stage_fraction:
            self._stage_fraction = fraction
            self._fraction_time = time.monotonic()

    def estimate_remaining_seconds(self) -> float | None:
        """Return the time until the last stage ends, or None if the speed is still unknown."""
        completed_cost = self._stage_cost * self._stage_fraction
        if not (measured_cost := self._measured_cost + completed_cost):
            return None
        stage_seconds = self._fraction_time - self._stage_start_time
        seconds_per_cost = (self._measured_seconds + stage_seconds) / measured_cost
        stage_remainder = (self._stage_cost - completed_cost) * seconds_per_cost
        stage_remainder = max(stage_remainder - (time.monotonic() - self._fraction_time), 0)
        return stage_remainder + sum(self._pending_costs.values()) * seconds_per_cost


@contextmanager
def track_job(costs: Mapping[Hashable, float], are_seconds: bool = True) -> Iterator[None]:
    """Make progress bars show the remaining time of a job whose stages have the given `costs`."""
    _active_jobs.append(job := JobClock(costs, are_seconds))
    try:
        yield
    finally:
        _active_jobs.remove(job)


@contextmanager
def track_stage(*keys: Hashable) -> Iterator[None]:
    """Attribute the block to the stages `keys` of the active job, if it has any of them."""
    if not ((job := get_active_job()) and any(map(job.has_stage, keys))):
        yield
        return
    job.start_stage(keys)
    try:
        yield
    finally:
        job.finish_stage()


def get_active_job() -> JobClock | None:
    """Return the outermost job that is being tracked, if there is one."""
    return next(iter(_active_jobs), None)
