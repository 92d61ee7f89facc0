"""Progress bars, which are disabled when the "epic" logger's level is above INFO."""

import io
import logging
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

from epic_common.runtime.eta import get_active_job

_REFRESH_SECONDS = 1.0
_FIRST_LINE_SECONDS = 3.0
_LINE_INTERVAL_SECONDS = 30.0
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{unit}, {timing}{postfix}"
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {n_fmt}/{total_fmt}{unit}, {timing}{postfix}"


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar that is refreshed even without updates. If stderr is redirected, it prints lines."""

    def __init__(self, *arguments: Any, measures_stage: bool, **options: Any) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._has_printed_line = False
        self._closed_event = threading.Event()
        self._job = get_active_job()
        # A bar that is nested in another one measures only a part of the stage.
        self._measures_stage: bool = measures_stage and not any(
            bar._measures_stage for bar in _open_bars
        )
        options |= {
            "bar_format": _BAR_FORMAT if self._is_terminal else _LINE_FORMAT,
            "dynamic_ncols": self._is_terminal,
            "leave": None,
            "file": sys.stderr if self._is_terminal else io.StringIO(),  # For control characters.
        }
        super().__init__(*arguments, **options)
        if not self.disable:
            _open_bars.append(self)
            threading.Thread(target=self._refresh_until_closed, daemon=True).start()

    @property
    def format_dict(self) -> Any:
        values = super().format_dict
        return {**values, "timing": self._format_timing(values)}

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._job and self._measures_stage and self.total:
            self._job.set_fraction((self.n - self.initial) / max(self.total - self.initial, 1))
        return super().display(msg, pos) if self._is_terminal else None

    def close(self) -> None:
        if not self.disable:
            self._closed_event.set()
            _open_bars[:] = [bar for bar in _open_bars if bar is not self]
            if self._has_printed_line:
                self._print_line()
        super().close()

    def _refresh_until_closed(self) -> None:
        next_line_seconds = _FIRST_LINE_SECONDS
        while not self._closed_event.wait(_REFRESH_SECONDS):
            if (elapsed_seconds := self.format_dict["elapsed"]) >= (self.delay or 0):
                self.refresh()
            if not self._is_terminal and elapsed_seconds >= next_line_seconds:
                next_line_seconds += _LINE_INTERVAL_SECONDS
                self._print_line()

    def _print_line(self) -> None:
        self._has_printed_line = True
        sys.stderr.write(f"{self}\n")

    def _format_timing(self, values: Mapping[str, Any]) -> str:
        """Return the elapsed time, and the remaining time of the job or else of this bar."""
        text = f"{self.format_interval(values['elapsed'])} elapsed"
        completed_count = values["n"] - values["initial"]
        remaining_count = (values["total"] or 0) - values["n"]
        if self._job and (seconds := self._job.estimate_remaining_seconds()) is not None:
            return f"{text}, {self.format_interval(seconds)} left in total"
        if self._job or completed_count <= 0 or remaining_count <= 0:
            return text
        seconds = values["elapsed"] * remaining_count / completed_count
        return f"{text}, {self.format_interval(seconds)} left"


_open_bars: list[_ProgressBar] = []


class ProgressLogHandler(logging.Handler):
    """A handler that prints each message to stderr above any open progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            tqdm.write(self.format(record), sys.stderr)
        else:
            print(self.format(record), file=sys.stderr)


def create_progress_bar(
    items: Iterable[Any] | None,
    title: str,
    total: int,
    is_enabled: bool = True,
    unit: str = "",
    measures_stage: bool = False,
    **options: Any,
) -> Any:
    """Return a tqdm bar, which the caller must exhaust or close.

    Args:
        items: The items to iterate over, or None if the caller calls `update`.
        title: The text before the bar.
        total: The count at which the bar is complete.
        is_enabled: Whether to show the bar.
        unit: The plural noun that follows the count.
        measures_stage: Whether the bar's fraction is that of the active job's current stage.
        options: Other options of tqdm.
    """
    is_disabled = not is_enabled or logging.getLogger("epic").level > logging.INFO
    return _ProgressBar(
        items,
        title,
        total,
        disable=is_disabled,
        unit=unit and f" {unit}",
        measures_stage=measures_stage,
        **options,
    )
