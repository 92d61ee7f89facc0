"""Readers for BORIS's project file and its exports of aggregated and tabular events."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, FiniteFloat

from epic_manifests import workbooks
from epic_manifests.entries import StatedRange
from epic_manifests.tables import open_tables, require_columns, split_headings, to_heading_sets
from epic_manifests.tools.base import Annotation, Export, Format, parse_seconds
from epic_manifests.tools.documents import (
    TEXT_SUFFIXES,
    FailFastList,
    JsonModel,
    parse_json,
    read_heads,
)
from epic_manifests.tools.events import pair_events
from epic_manifests.tools.tiers import is_configured_tier

_BEHAVIOR = "Behavior"
_Interval = tuple[FiniteFloat, FiniteFloat]
_TOLERANCE_SECONDS = 0.05  # The minimum overlap of an event with a video for a segment.
_MODIFIERS = [f"Modifier #{number}" for number in range(1, 33)]
_COLUMNS = {
    "observation": ["Observation id"],
    "type": ["Observation type"],
    "source": ["Source"],
    "file": ["Media file name", "Media file", "Media file path"],
    "offset": ["Time offset (s)"],
    "lengths": ["Media duration (s)"],
    "subject": ["Subject"],
    "behavior": [_BEHAVIOR],
    "category": ["Behavioral category"],
    "status": ["Behavior type", "Status"],
    "start": ["Start (s)", "Time"],
    "stop": ["Stop (s)"],
    "modifiers": ["Modifiers"],
    **{name: [name] for name in _MODIFIERS},
}


class _Playlist(NamedTuple):
    """The first player's video paths, and the observation time at the start and end of each."""

    paths: list[str]
    starts: list[float]
    ends: list[float]
    observation: str = ""


class _State(NamedTuple):
    """The fields that a start event and its stop event share."""

    subject: str
    behavior: str
    category: str
    modifiers: tuple[tuple[str, str], ...]


def _create_playlist(paths: list[str], durations: list[float], offset: float) -> _Playlist:
    """Return a playlist of consecutive videos, the first of which starts at `offset` seconds."""
    if len(paths) > 1 and not (
        len(durations) == len(paths) and all(duration > 0 for duration in durations)
    ):
        raise ValueError(
            "the observation has several consecutive videos, but no durations. Use the .boris "
            "project, saved by a current BORIS version"
        )
    starts = list(itertools.accumulate(durations[: len(paths) - 1], initial=offset))
    return _Playlist(paths, starts, [*starts[1:], math.inf])


def _add_event(
    export: Export, location: str, state: _State, start: float, stop: float, playlist: _Playlist
) -> None:
    """Add the event from `start` to `stop`, with a segment in each video of `playlist` it spans."""
    first_index = max(bisect.bisect_right(playlist.starts, start + _TOLERANCE_SECONDS) - 1, 0)
    last_index = max(
        bisect.bisect_left(playlist.starts, stop - _TOLERANCE_SECONDS) - 1, first_index
    )
    is_category_a_tier = is_configured_tier(state.category, export) or re.match(
        "(?i)(verb|noun)s?$", state.category
    )
    texts = [(state.category if is_category_a_tier else _BEHAVIOR, state.behavior)]
    for name, values in state.modifiers:
        texts += [(name, text) for text in values.split(",") if text.strip() not in ("", "None")]
    for index in range(first_index, last_index + 1):
        path = playlist.paths[index]
        video_start = playlist.starts[index]
        clipped_start = start if index == 0 else max(start, video_start)
        span = (
            round(clipped_start - video_start, 6),
            round(min(stop, playlist.ends[index]) - video_start, 6),
        )
        media = (export.resolve_path(path),)
        link = str(len(export.annotations))
        for tier, text in texts:
            export.add_annotation(
                Annotation(
                    location, tier, text, media, span, state.subject, link, (playlist.observation,)
                )
            )


def _add_paired_events(
    export: Export,
    location: str,
    state: _State,
    starts: list[float],
    stops: list[float],
    playlist: _Playlist,
) -> None:
    """Pair `starts` with `stops` and add the events, or record an error if pairing fails."""
    subject_suffix = f" of {state.subject}" if state.subject else ""
    with export.collect_errors(f"{location}, {state.behavior!r}{subject_suffix}"):
        try:
            spans = pair_events(starts, stops)
        except ValueError as error:
            raise ValueError(f'{error}; use "Fix unpaired events" in BORIS') from None
        for start, stop in spans:
            _add_event(export, f"{location} at {start:.3f} s", state, start, stop, playlist)


class _ModifierSet(JsonModel):
    name: str = ""


class _Behavior(JsonModel):
    code: str
    type: str
    category: str | None = None
    modifiers: dict[int, _ModifierSet] | str = ""


class _MediaInfo(JsonModel):
    length: dict[str, FiniteFloat] = {}
    media_creation_time: dict[str, FiniteFloat] = {}


def _truncate_event(event: object) -> object:
    """Return the first four fields of `event`: time, subject, behaviour and modifiers."""
    return event[:4] if isinstance(event, list) else event


class _Observation(JsonModel):
    file: dict[str, FailFastList[str]]
    events: FailFastList[
        Annotated[tuple[FiniteFloat, str, str, str], BeforeValidator(_truncate_event)]
    ]
    offset: Annotated[FiniteFloat | None, Field(alias="time offset")] = None
    interval: Annotated[_Interval, Field(alias="observation time interval")] = (0, 0)
    media_info: _MediaInfo = _MediaInfo()
    media_creation_date_as_offset: bool = False


class _Project(JsonModel):
    behaviors_conf: dict[str, _Behavior]
    observations: dict[str, dict[str, Any]]


def _read_project(export: Export) -> None:
    export.main_tier = _BEHAVIOR
    project = _Project.from_value(parse_json(export.read_text()))
    ethogram = {behavior.code: behavior for behavior in project.behaviors_conf.values()}
    for observation_id, content in project.observations.items():
        with export.collect_errors(f"observation {observation_id!r}"):
            if content.get("events") == []:
                continue
            if content.get("type", "MEDIA") != "MEDIA":
                export.skipped["observation", "with no video"].append(repr(observation_id))
            else:
                _read_observation(
                    export, observation_id, _Observation.from_value(content), ethogram
                )


def _read_observation(
    export: Export, observation_id: str, observation: _Observation, ethogram: dict[str, _Behavior]
) -> None:
    """Add the state events of `observation`, in which starts and stops alternate."""
    location = f"observation {observation_id!r}"
    playlist = _get_project_playlist(observation)._replace(observation=observation_id)
    if any(observation.interval):
        _add_interval(export, observation.interval, playlist)
    for player, paths in observation.file.items():
        if player != "1" and paths:
            export.skipped["player", "after the first"].append(location)
    times_by_state: dict[_State, list[float]] = defaultdict(list)
    for time, subject, code, modifier_text in sorted(observation.events):
        if not (behavior := ethogram.get(code)):
            export.errors.append(
                f"{location}: the behaviour {code!r} is not in the ethogram; add it."
            )
        elif "state" not in behavior.type.lower():
            export.skipped["point event", ""].append(f"{location} at {time:.3f} s")
        else:
            modifier_sets = {} if isinstance(behavior.modifiers, str) else behavior.modifiers
            modifiers = tuple(
                (
                    (index in modifier_sets and modifier_sets[index].name)
                    or f"Modifier #{index + 1}",
                    text,
                )
                for index, text in enumerate(modifier_text.split("|"))
            )
            times_by_state[_State(subject, code, behavior.category or "", modifiers)].append(time)
    for state, times in times_by_state.items():
        _add_paired_events(export, location, state, times[::2], times[1::2], playlist)


def _add_interval(export: Export, interval: _Interval, playlist: _Playlist) -> None:
    """Record `interval` as the labelled range of each video in `playlist`.

    BORIS measures the interval in media time, and an end of 0 means the end of the media.
    """
    start = playlist.starts[0] + interval[0]
    stop = playlist.starts[0] + (interval[1] or math.inf)
    for path, video_start in zip(playlist.paths, playlist.starts, strict=True):
        span = max(start - video_start, 0.0), max(stop - video_start, 0.0)
        export.ranges.append(
            StatedRange((export.resolve_path(path),), span, source=playlist.observation)
        )


def _get_project_playlist(observation: _Observation) -> _Playlist:
    """Return the playlist of the first player of a project's `observation`."""
    media_info = observation.media_info
    offset = observation.offset or 0
    if not (paths := observation.file.get("1")):
        raise ValueError("the first player has no video")
    if not observation.media_creation_date_as_offset:
        return _create_playlist(paths, [media_info.length.get(path, 0) for path in paths], offset)
    if not set(paths) <= media_info.media_creation_time.keys():
        raise ValueError("the times are relative to media_creation_time, which is missing")
    paths = sorted(paths, key=media_info.media_creation_time.__getitem__)
    starts = [media_info.media_creation_time[path] + offset for path in paths]
    ends = [
        start + media_info.length.get(path, math.inf)
        for start, path in zip(starts, paths, strict=True)
    ]
    return _Playlist(paths, starts, ends)


def _read_events(export: Export) -> None:
    """Read aggregated or tabular events. A workbook may have one sheet for each observation."""
    export.main_tier = _BEHAVIOR
    columns = to_heading_sets(_COLUMNS)
    list_missing = require_columns(("behavior", "status", "start"), _COLUMNS)
    rows_by_observation = defaultdict(list)
    with open_tables(export.path, columns, list_missing, export.config.encoding) as tables:
        for table in tables:
            # User-defined variables precede BORIS's columns, and may have the same name.
            for line, cells in table.iter_records(match_index=-1):
                rows_by_observation[table.sheet, cells.get("observation", "")].append((line, cells))
    heads = read_heads(export.path)
    for (sheet, observation_id), rows in rows_by_observation.items():
        with export.collect_errors(
            location := f"observation {observation_id or sheet or export.path.stem!r}"
        ):
            if playlist := _parse_playlist(
                export, location, [cells for _, cells in rows], heads[sheet]
            ):
                _read_rows(
                    export, location, rows, playlist._replace(observation=observation_id or sheet)
                )
            else:
                export.skipped["observation", "with no video"].append(repr(observation_id or sheet))


def _parse_playlist(
    export: Export, location: str, rows: list[dict[str, str]], head: str
) -> _Playlist | None:
    """Return the playlist of an observation's exported `rows`, or None if it has no video.

    `head` is the start of the sheet's text, including the lines above the header.
    """
    row = rows[0]
    paths = list(dict.fromkeys(cells.get("file", "") for cells in rows))
    offset = row.get("offset", "")
    if "observation" not in row:  # BORIS 7 writes the offset and players above the header.
        match = re.search(r"Time offset \(s\)\"?[,;\t] *\"?(-?[\d.:]+(,\d+(?=[\";\t]))?)", head)
        offset = match[1] if match else offset
        paths *= max(len(re.findall(r"(?m)^\"?Player #1\b", head)), 1)
    if source := row.get("source"):
        players = re.split(r"(?i)\|? ?player #\d: ?", source)
        source, *other_players = players[1:] or players
        paths = [path.strip() for path in source.split(";")]
        if other_players:
            export.skipped["player", "after the first"].append(location)
    if not row.get("type", "media").lower().startswith("media") or paths[0] in ("", "NA", "LIVE"):
        return None
    durations = row.get("lengths", "").partition("|")[0].split(";") if len(paths) > 1 else []
    return _create_playlist(
        paths, [parse_seconds(text) for text in durations if text], parse_seconds(offset or "0")
    )


def _read_rows(
    export: Export, location: str, rows: list[tuple[int, dict[str, str]]], playlist: _Playlist
) -> None:
    """Add the events in the `rows` of one observation, pairing START rows with STOP rows."""
    events: dict[_State, dict[str, list[float]]] = defaultdict(lambda: {"START": [], "STOP": []})
    for line, cells in rows:
        with export.collect_errors(line_location := f"{location}, line {line}"):
            texts = [cells[name] for name in _MODIFIERS if name in cells]
            modifiers = zip(
                _MODIFIERS, texts or cells.get("modifiers", "").split("|"), strict=False
            )
            state = _State(
                cells.get("subject", "").removeprefix("No focal subject"),
                cells["behavior"],
                cells.get("category", ""),
                (*modifiers,),
            )
            if (status := cells["status"].upper()) == "POINT":
                export.skipped["point event", ""].append(line_location)
            elif status in ("START", "STOP"):
                events[state][status].append(parse_seconds(cells["start"]))
            elif status == "STATE":
                start = parse_seconds(cells["start"])
                stop = parse_seconds(cells.get("stop", ""))
                _add_event(export, line_location, state, start, stop, playlist)
            else:
                raise ValueError(f"{cells['status']!r} is not STATE, START, STOP or POINT")
    for state, times in events.items():
        _add_paired_events(export, location, state, times["START"], times["STOP"], playlist)


def _has_event_header(head: str) -> bool:
    return any(
        "behavior" in cells
        and cells & {"behaviortype", "status"}
        and cells & {"observationid", "mediafilepath"}
        for cells in (set(split_headings(line)) for line in head.split("\n")[:100])
    )


PROJECT = Format(
    "BORIS", "project", (".boris", ".json"), re.compile('"behaviors_conf"').search, _read_project
)
EVENTS = Format(
    "BORIS",
    "aggregated or tabular events",
    (*TEXT_SUFFIXES, *workbooks.SUFFIXES),
    _has_event_header,
    _read_events,
)
