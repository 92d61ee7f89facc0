"""The accepted spellings of column headings and of split names."""

from collections.abc import Mapping, Sequence

from epic_common.config import Column
from epic_manifests.tables import normalize_heading

_START_WORDS = ("start", "begin", "onset", "from", "in", "first")
_STOP_WORDS = ("stop", "end", "offset", "to", "out", "last", "finish")
_TIME_WORDS = ("", "time", "timestamp", "t", "timecode", "tc")
_SECOND_UNITS = ("", "s", "sec", "secs", "second", "seconds", "hhmmss", "mmss")
_MILLISECOND_UNITS = ("ms", "msec", "millis", "milliseconds")


def _generate_headings(
    boundaries: Sequence[str], words: Sequence[str], units: Sequence[str]
) -> list[str]:
    """Return each concatenation of a boundary and a word, in both orders, followed by a unit."""
    pairs = [
        text
        for boundary in boundaries
        for word in words
        for text in (boundary + word, word + boundary)
    ]
    return [pair + unit for pair in pairs for unit in units]


_VIDEO_WORDS = ("video", "file", "clip", "recording", "media", "movie", "videofile", "mediafile")
_RATER_WORDS = ("rater", "coder", "annotator", "observer", "scorer", "labeler", "labeller")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SYNONYMS: dict[Column, Sequence[Sequence[str]]] = {
    "video_id": [
        [word + suffix for word in _VIDEO_WORDS for suffix in ("", "name", "path")] + ["path"],
        [word + suffix for word in _VIDEO_WORDS for suffix in ("id", "uid")],
    ],
    "narration_id": [["uid"]],
    "participant_id": [["participant", "subject_id", "person_id"], ["subject", "person"]],
    "rater": [[word + suffix for word in _RATER_WORDS for suffix in ("", "id", "name")]],
    "split": [["subset", "partition"]],
    "start_timestamp": [_generate_headings(_START_WORDS, _TIME_WORDS, _SECOND_UNITS)],
    "stop_timestamp": [
        ["end_timestamp"],
        _generate_headings(_STOP_WORDS, _TIME_WORDS, _SECOND_UNITS),
    ],
    "duration": [_generate_headings(["duration", "length"], [""], _SECOND_UNITS)],
    "start_ms": [_generate_headings(_START_WORDS, _TIME_WORDS, _MILLISECOND_UNITS)],
    "stop_ms": [_generate_headings(_STOP_WORDS, _TIME_WORDS, _MILLISECOND_UNITS)],
    "start_frame": [_generate_headings(_START_WORDS, ["frame"], ["", "s", "number", "index"])],
    "stop_frame": [_generate_headings(_STOP_WORDS, ["frame"], ["", "s", "number", "index"])],
    "verb": [["verbs", "verb_label", "verb_name"]],
    "noun": [["nouns", "noun_label", "noun_name"], ["object", "objects", "object_name"]],
    "action": [
        [
            *("actions", "action_label", "action_name", "label", "labels", "label_name"),
            *("activity", "behavior", "behaviour", "class_name", "gesture"),
        ],
        ["class", "category", "annotation", "event", "step", "phase"],
    ],
    "verb_class": [],
    "noun_class": [],
}


def get_accepted_headings(overrides: Mapping[Column, Sequence[str]]) -> dict[str, list[set[str]]]:
    """Return the sets of normalised headings that match each column, by descending priority.

    `overrides` is `data.columns`. An overridden column has no synonyms, and a column that is
    mapped to "" is not read.
    """
    reserved_headings = {normalize_heading(name) for names in overrides.values() for name in names}
    accepted_headings: dict[str, list[set[str]]] = {}
    for column, synonyms in _SYNONYMS.items():
        canonical_headings = {normalize_heading(column)} - reserved_headings
        if column not in overrides:
            accepted_headings[column] = [
                canonical_headings,
                *({*map(normalize_heading, names)} - reserved_headings for names in synonyms),
            ]
        elif any(overrides[column]):
            accepted_headings[column] = [
                *({normalize_heading(name)} for name in overrides[column] if name),
                canonical_headings,
            ]
    return accepted_headings


def get_split_name(text: str) -> str:
    """Return the canonical split name for `text`, which is a cell, file name or directory name."""
    return _SPLIT_NAMES.get(text.casefold(), text.casefold())


def is_split_name(text: str) -> bool:
    return text.casefold() in _SPLIT_NAMES
