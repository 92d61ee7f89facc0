"""Parsing of timestamps, timecodes, milliseconds and frame numbers."""

import re

from epic_manifests.entries import Frame, Time, Timecode

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+[.,]?\d*|[.,]\d+) ?s?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d\.?\d*[eE][+-]\d\d?", re.ASCII)  # As numpy.savetxt writes.
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_TIMECODE = re.compile(r"(\d\d?)[:;]([0-5]\d)[:;]([0-5]\d)([:;])(\d\d)", re.ASCII)
_FRAME = re.compile(r"(\d{1,9})(?:[.,]0|\.00+)?", re.ASCII)
MAX_HOURS = 100


def parse_timestamp(text: str) -> float:
    """Parse `H:MM:SS.ff`, `M:SS.ff` or `S.ff` into seconds. A decimal comma is accepted."""
    if (total_seconds := _parse_seconds(text)) > MAX_HOURS * 3600:
        raise ValueError(f"{text!r} exceeds the limit of {MAX_HOURS} hours; times are in seconds")
    return round(total_seconds, 6)


def parse_time(text: str) -> Time:
    """Parse `text` as a timecode or, failing that, as a timestamp in seconds."""
    return (len(text) > 9 and parse_timecode(text)) or parse_timestamp(text)


def parse_timecode(text: str) -> Timecode | None:
    """Parse `HH:MM:SS:FF`, with `;FF` for drop-frame. Return None if `text` does not match."""
    if not (match := _TIMECODE.fullmatch(text)):
        return None
    total_seconds = int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    return Timecode(total_seconds, int(match[5]), drops_frames=match[4] == ";")


def parse_milliseconds(text: str) -> float:
    """Parse `text` as a number of milliseconds, and return it in seconds."""
    if not re.fullmatch(r"\d{1,9}([.,]\d+)?", text, re.ASCII) or _THOUSANDS.fullmatch(text):
        raise ValueError(
            f"{text!r} is not a number of milliseconds: expected a value such as 62500"
        )
    return parse_timestamp(f"{float(text.replace(',', '.')) / 1000:.6f}")


def parse_frame(text: str) -> Frame:
    # 1.000 is ambiguous: many European locales use the point as a thousands separator.
    if not (match := _FRAME.fullmatch(text)) or re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ValueError(f"{text!r} is not a frame number: expected a non-negative integer")
    return Frame(int(match[1]))


def _parse_seconds(text: str) -> float:
    match = _TIME.fullmatch(text)
    if not match:
        if _SCIENTIFIC.fullmatch(text):
            return float(text)
        raise ValueError(f"{text!r} is not a time: expected 00:01:02.50, 1:02.5 or 62.5")
    if "," in text and _THOUSANDS.fullmatch(text):
        raise ValueError(
            f"{text!r} could be {text.replace(',', '.')} or {text.replace(',', '')} seconds: use "
            "one of these forms"
        )
    hours = float(match[1] or 0)
    minutes = float(match[2] or 0)
    seconds = float(match[3].replace(",", "."))
    if (match[2] and seconds >= 60) or (match[1] and minutes >= 60):
        raise ValueError(f"{text!r} is not a time: minutes and seconds must be less than 60")
    return hours * 3600 + minutes * 60 + seconds
