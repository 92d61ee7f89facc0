"""Canonical video ids, and the file names derived from them."""

import functools
import re
import unicodedata

from epic_common.errors import EpicError
from epic_common.files import VIDEO_SUFFIXES, compute_digest

MAX_ID_LENGTH = 1024
# File systems allow 255 bytes, and temporary files and locks add up to 19 to a stem.
_MAX_STEM_BYTES = 236
_MAX_SLUG_LENGTH = 40


@functools.lru_cache(4096)
def normalize_text(text: str) -> str:
    """Return `text` in NFC, with whitespace collapsed and zero-width characters removed."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", re.sub("[\0\ufeff\u200b]", "", text))
    return " ".join(text.split())


def split_video_path(video_path: str) -> list[str]:
    """Return the normalised components of a POSIX or Windows path, without a video extension."""
    components = [
        component
        for component in map(normalize_text, re.split(r"[/\\]", video_path))
        if component not in ("", ".")
    ]
    if components:
        stem, dot, suffix = components[-1].rpartition(".")
        if stem and dot + suffix.lower() in VIDEO_SUFFIXES:
            components[-1] = stem.rstrip()
    return components


@functools.lru_cache(4096)
def to_video_id(video_name: str) -> str:
    """Return the canonical id for `video_name` (or a path). Raise `EpicError` if it is invalid."""
    if not (components := split_video_path(video_name)):
        raise EpicError("the video's name is empty; remove the row if it is not a segment.")
    if len(video_name) > MAX_ID_LENGTH:
        raise EpicError(f"the video's name exceeds the limit of {MAX_ID_LENGTH:,} characters.")
    return "/".join(components)


def get_file_stem(video_id: str) -> str:
    """Return a file stem for `video_id` that cannot escape its directory on any platform."""
    is_safe_file_name = not re.search(r"^\.|[/\\\x00-\x1f]", video_id)
    if is_safe_file_name and len(video_id.encode(errors="replace")) <= _MAX_STEM_BYTES:
        return video_id
    slug = re.sub(r"\W+", "-", video_id)[-_MAX_SLUG_LENGTH:].strip("-")
    return f"{slug}~{compute_digest(video_id)}"
