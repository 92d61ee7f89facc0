"""Reader for event logs with one row for each start and stop, such as Noldus Observer XT's."""

import re
from collections import defaultdict
from typing import NamedTuple

from epic_common.errors import format_count
from epic_manifests import workbooks
from epic_manifests.headings import get_accepted_headings
from epic_manifests.tables import (
    normalize_heading,
    open_tables,
    require_columns,
    split_headings,
    to_heading_sets,
)
from epic_manifests.timestamps import parse_timestamp
from epic_manifests.tools.base import Annotation, Export, Format
from epic_manifests.tools.documents import TEXT_SUFFIXES

_BEHAVIOR = "Behavior"
_OBSERVER_TIME_HEADING = "Time_Relative_sf"
_MODIFIERS = [f"Modifier_{number}" for number in range(1, 33)]
_HEADINGS = {
    "time": [
        _OBSERVER_TIME_HEADING,
        "Time_Relative_hmsf",
        "time",
        "time (s)",
        "timestamp",
        "seconds",
    ],
    "type": ["Event_Type", "status", "state", "type", "event"],
    "behavior": [_BEHAVIOR, "behaviour", "action", "label"],
    "duration": ["Duration_sf"],
    "observation": ["Observation"],
    "log": ["Event_Log"],
    **{name: [name] for name in _MODIFIERS},
}
_REQUIRED_COLUMNS = ("time", "type", "behavior")
_EVENT_TYPES = {
    **dict.fromkeys(("start", "begin", "onset"), "start"),
    **dict.fromkeys(("stop", "end", "offset"), "stop"),
    **dict.fromkeys(("point", ""), "point"),
}


class _State(NamedTuple):
    """The cells that a start row and its stop row share."""

    video: str
    source: tuple[str, ...]
    subject: str
    rater: str
    texts: tuple[tuple[str, str], ...]
    """The behaviour and the modifiers, each with its tier."""


def pair_events(starts: list[float], stops: list[float]) -> list[tuple[float, float]]:
    """Pair the sorted `starts` and `stops` of one behaviour into spans.

    Raise `ValueError` unless they alternate, because one missing stop would shift every later pair.
    """
    pairs = list(zip(sorted(starts), sorted(stops), strict=False))
    times = [time for pair in pairs for time in pair]
    if len(starts) != len(stops) or times != sorted(times):
        raise ValueError(
            f"{format_count(len(starts), 'start')} and {format_count(len(stops), 'stop')} cannot "
            "be paired"
        )
    return pairs


def _read_events(export: Export) -> None:
    export.main_tier = _BEHAVIOR
    table_headings = get_accepted_headings(export.config.columns)
    list_missing = require_columns(_REQUIRED_COLUMNS, _HEADINGS)
    columns = to_heading_sets(_HEADINGS) | {
        name: table_headings.get(name, []) for name in ("video_id", "participant_id", "rater")
    }
    rows_by_state = defaultdict(list)
    with open_tables(export.path, columns, list_missing, export.config.encoding) as tables:
        for table in tables:
            is_observer_export = normalize_heading(
                table.header[table.column_indexes["time"][0]]
            ).startswith("timerelative")
            for line, cells in table.iter_records():
                if (
                    is_observer_export
                ):  # Observer writes no thousands separator, so 3,957 is a decimal.
                    cells |= {
                        name: cells.get(name, "").replace(",", ".") for name in ("time", "duration")
                    }
                location = table.format_position(line)
                default_video = table.sheet if len(tables) > 1 else ""
                rows_by_state[_get_state(cells, default_video)].append((location, cells))
    for state, rows in rows_by_state.items():
        _add_state(export, state, rows)


def _get_state(cells: dict[str, str], default_video: str) -> _State:
    modifiers = [(name, cells[name]) for name in _MODIFIERS if cells.get(name)]
    return _State(
        cells.get("video_id") or cells.get("observation") or default_video,
        (cells.get("observation", ""), cells.get("log", "")),
        cells.get("participant_id", ""),
        cells.get("rater", ""),
        ((_BEHAVIOR, cells["behavior"]), *modifiers),
    )


def _add_state(export: Export, state: _State, rows: list[tuple[str, dict[str, str]]]) -> None:
    """Add a segment for each start row in `rows`, ending at its stop row or after its duration."""
    starts: dict[float, tuple[str, str]] = {}
    stops = set()
    for location, cells in rows:
        with export.collect_errors(location):
            event_type = _EVENT_TYPES.get(normalize_heading(cells["type"]).removeprefix("state"))
            if event_type is None:
                raise ValueError(f"the event type {cells['type']!r} is not start, stop or point")
            if event_type == "start":
                starts[parse_timestamp(cells["time"])] = location, cells.get("duration", "")
            elif event_type == "stop":
                stops.add(parse_timestamp(cells["time"]))
            else:
                export.skipped["point event", ""].append(location)
    with export.collect_errors(f"{rows[0][0]}, {state.texts[0][1]!r}"):
        # A filtered export may omit stop rows, and each start row states its duration.
        if len(stops) != len(starts) and all(duration for _, duration in starts.values()):
            spans = [
                (start, round(start + parse_timestamp(text), 6))
                for start, (_, text) in starts.items()
            ]
        else:
            spans = pair_events(list(starts), list(stops))
        media = (state.video,) if state.video else ()
        for span in spans:
            link = str(len(export.annotations))
            for tier, text in state.texts:
                annotation = Annotation(
                    starts[span[0]][0], tier, text, media, span, state.subject, link
                )
                export.add_annotation(annotation._replace(source=state.source, rater=state.rater))


def _has_event_header(head: str) -> bool:
    lines = head.split("\n")[:100]
    for index, line in enumerate(lines):
        cells = set(split_headings(line))
        if all(
            not cells.isdisjoint(map(normalize_heading, _HEADINGS[name]))
            for name in _REQUIRED_COLUMNS
        ):
            has_start_row = re.search(r"(?i)\b(start|begin|onset)\b", "\n".join(lines[index + 1 :]))
            return bool(has_start_row) or normalize_heading(_OBSERVER_TIME_HEADING) in cells
    return False


EVENT_LOG = Format(
    "Noldus Observer",
    "start and stop rows",
    (*TEXT_SUFFIXES, *workbooks.SUFFIXES),
    _has_event_header,
    _read_events,
)
