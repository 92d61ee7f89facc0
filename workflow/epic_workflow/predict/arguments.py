"""Validating the arguments of `Predictor`, which Python callers can pass with any type."""

import functools
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictBool, TypeAdapter, ValidationError

from epic_common.config import Clock, Count, HardwareConfig, Members, Names
from epic_common.errors import EpicError
from epic_common.spans import Span
from epic_manifests.timestamps import parse_timestamp
from epic_workflow.choices import PriorChoice

Time = float | str | Span | tuple[str, str]
"""A timestamp or a segment, in seconds or as text such as "1:02" and "3.5-5.2"."""

_POSITIVE_SECONDS = Annotated[float, Field(gt=0)] | None, "a number of seconds above 0"
_ARGUMENT_TYPES: dict[str, tuple[Any, str]] = {
    "source": (Path, "a Config, a config file, or a bundle directory"),
    "prior": (PriorChoice, '"frequency", "conditional", "fitted" or "none"'),
    "runs": (Members | None, "a list of run names, or a dict from name to a weight above 0"),
    "hardware": (HardwareConfig | None, 'a HardwareConfig, or a dict such as {"device": "cpu"}'),
    "cache": (StrictBool | Path, "True, False, or the path of a directory"),
    "video": (Path, "the path of a video file"),
    "videos": (list[Path], "a list of video files and directories"),
    "out": (Path | None, "the path of a directory"),
    "folder": (Path, "the path of a directory"),
    "top": (Count, "an integer above 0"),
    "window": _POSITIVE_SECONDS,
    "stride": _POSITIVE_SECONDS,
    "render": (Path | None, "the path of an MP4 file to write"),
    "font": (Path | None, "the path of a font file"),
    "features": (Path | None, "the path of a .npy file"),
    "allow_code": (Names, 'a list of names such as "my_module:MyFusion"'),
    "boxes": (bool, "True or False"),
    "everywhere": (bool, "True or False"),
    "overwrite": (bool, "True or False"),
    "clock": (Clock | None, '"player" or "first-frame"'),
}
"""Each argument's type, and its description for error messages."""


def validate_argument(argument_name: str, value: object) -> Any:
    """Return `value` converted to the type of `argument_name`, or raise `EpicError`."""
    try:
        return _get_type_adapter(argument_name).validate_python(value)
    except ValidationError as error:
        raise EpicError(
            f"{argument_name} must be {_ARGUMENT_TYPES[argument_name][1]}, "
            f"not {reprlib.repr(value)}."
        ) from error


@functools.cache
def _get_type_adapter(argument_name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_ARGUMENT_TYPES[argument_name][0], config={"allow_inf_nan": False})


def validate_video_path(video: object) -> Path:
    """Return `video` as a path. Raise `EpicError` if it is not a path, or is a directory."""
    path: Path = validate_argument("video", video)
    if path.is_dir():
        raise EpicError(f"{path} is a directory. Pass a video file, such as {path / 'NAME.mp4'}.")
    return path


def to_time_list(times: Any) -> list[Any]:
    """Convert `times`, which is one time or an iterable or array of times, to a list."""
    if isinstance(times, tuple) and len(times) == 2 and all(map(np.isscalar, times)):
        raise EpicError(
            "Pass `times` as a list: [(3.5, 5.2)] is one segment, and [3.5, 5.2] is two timestamps."
        )
    if hasattr(times, "__array__"):  # Iterating over a data frame would yield its column names.
        times = np.asarray(times).tolist()
    is_single_time = isinstance(times, str | bytes | Mapping) or not isinstance(times, Iterable)
    return [times] if is_single_time else list(times)


def parse_span(time: Any, window_seconds: float, duration: float) -> Span:
    """Return the segment `time`, or `window_seconds` centred on the timestamp `time`.

    A window is clipped to the video's `duration`.
    """
    timestamps = _parse_seconds(time)
    if len(timestamps) == 2:
        start, stop = timestamps
    elif 0 <= timestamps[0] <= duration:
        start = max(timestamps[0] - window_seconds / 2, 0)
        stop = min(timestamps[0] + window_seconds / 2, duration)
    else:
        raise EpicError(f"The time {time} is outside the video's range of 0 to {duration:.2f} s.")
    if not 0 <= start < stop:
        raise EpicError(f"The segment {start:g}-{stop:g} must satisfy 0 <= start < stop.")
    return start, stop


def parse_onset(time: Any) -> Span:
    """Return the segment `time`, or a zero-length span at the timestamp `time`."""
    timestamps = _parse_seconds(time)
    if len(timestamps) == 2:
        return parse_span(time, 0, 0)
    if not 0 <= timestamps[0] < np.inf:
        raise EpicError(f"The time {time} must be finite and at least 0.")
    return timestamps[0], timestamps[0]


def _parse_seconds(time: Any) -> list[float]:
    """Return the seconds in `time`: one value for a timestamp, and two for a segment."""
    values = (
        time.split("-", 1) if isinstance(time, str) else np.array(time, object).ravel().tolist()
    )
    has_valid_type = (
        isinstance(value, str | Real) and not isinstance(value, bool) for value in values
    )
    if len(values) not in (1, 2) or not all(has_valid_type):
        raise EpicError(
            f"{reprlib.repr(time)} is not a time. Pass seconds, a (start, stop) pair, or "
            '"1:02-1:05".'
        )
    try:
        return [
            parse_timestamp(value.strip()) if isinstance(value, str) else float(value)
            for value in values
        ]
    except ValueError as error:
        raise EpicError(f"{error}.") from error
