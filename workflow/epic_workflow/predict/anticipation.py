"""Predicting with anticipation models, for which an action may start after the video ends."""

from epic_common.errors import EpicError
from epic_common.spans import Span
from epic_common.stores.runs import RunRecord

_EPSILON_SECONDS = 1e-5


def remove_anticipation_offset(record: RunRecord) -> RunRecord:
    """Return `record` with an anticipation of 0, for spans that `get_cutoff_span` has shifted."""
    return record.model_copy(update={"settings": record.settings | {"anticipation": 0}})


def get_cutoff_span(start: float, anticipation: float, duration: float) -> Span:
    """Return a minimal span at `start - anticipation`, clamped to the video's `duration`.

    Raises:
        EpicError: If that time is after the end of the video.
    """
    if (cutoff := start - anticipation) > duration + _EPSILON_SECONDS:
        raise EpicError(
            f"The video's duration is {duration:.2f} s, and `anticipation` is {anticipation:g} s. "
            f"Pass a time of at most {duration + anticipation:.2f}."
        )
    cutoff = max(min(cutoff, duration - _EPSILON_SECONDS), 0)
    return cutoff, cutoff + _EPSILON_SECONDS
