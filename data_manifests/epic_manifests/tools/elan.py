"""Reader for ELAN's native file format, `.eaf`."""

import math
import re
from collections import Counter
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

from epic_common.errors import EpicError
from epic_common.video.ids import normalize_text
from epic_manifests.entries import StatedRange
from epic_manifests.tools.base import Annotation, Export, Format, Span, get_url_paths
from epic_manifests.tools.documents import parse_xml

PREDICTION_PROPERTY = "epic-actions:prediction"
VIDEO_PROPERTY = "epic-actions:video_id"
_AUDIO_SUFFIXES = (".wav", ".mp3", ".m4a", ".aac", ".aif", ".aiff", ".flac", ".ogg", ".wma")


class LinkedMedia(NamedTuple):
    """A media file's candidate paths, and the media time (ms) at which ELAN's timeline starts."""

    paths: tuple[str, ...]
    origin: int


def select_video(linked_media: list[LinkedMedia], export: Export) -> LinkedMedia:
    """Return the paths of the first video in `linked_media` and of those with the same origin.

    If only audio is linked, return the paths of the audio files and the export, without suffixes.
    """
    linked_media = [media for media in linked_media if media.paths]
    videos = [
        media for media in linked_media if not media.paths[0].lower().endswith(_AUDIO_SUFFIXES)
    ]
    for extra_video in videos[1:]:
        export.skipped["linked video", "after the first"].append(
            PurePosixPath(extra_video.paths[0]).name
        )
    if not videos:
        videos = [
            LinkedMedia(tuple(path.rpartition(".")[0] for path in paths), origin)
            for paths, origin in linked_media
        ]
        videos.append(
            LinkedMedia((export.resolve_path(export.path.stem),) if linked_media else (), 0)
        )
    origin = videos[0].origin
    paths = (path for media in videos if media.origin == origin for path in media.paths)
    return LinkedMedia(tuple(dict.fromkeys(paths)), origin)


def _read_eaf(export: Export) -> None:
    root = parse_xml(export.read_text(), export.path)
    if root.tag != "ANNOTATION_DOCUMENT":
        raise EpicError(
            f"{export.path} is not an ELAN file: the root element is <{root.tag[:40]}>."
        )
    for header in root.iterfind("HEADER"):
        if (units := header.get("TIME_UNITS", "milliseconds")) != "milliseconds":
            raise ValueError(f"TIME_UNITS is {units}, but only milliseconds are supported")
    video = select_video(_parse_linked_media(root, export), export)
    properties = {
        element.get("NAME"): element.text or "" for element in root.iterfind("HEADER/PROPERTY")
    }
    if PREDICTION_PROPERTY in properties:
        export.common_cells["prediction"] = properties[PREDICTION_PROPERTY].strip()
        export.has_fixed_tiers = True
    if video_name := properties.get(VIDEO_PROPERTY):
        export.has_video_ids = True
        video = video._replace(paths=(video_name,))
    if video.origin > 0:  # ELAN's timeline excludes the video before the origin.
        export.ranges.append(StatedRange(video.paths, (video.origin / 1000, math.inf)))
    # Scripts omit the ids of unreferenced annotations.
    for annotation_number, element in enumerate(root.iterfind("TIER/ANNOTATION/*"), start=1):
        element.set("ANNOTATION_ID", element.get("ANNOTATION_ID") or f"number {annotation_number}")
    spans = _resolve_spans(root, video.origin)
    for tier in root.iterfind("TIER"):
        tier_name = tier.get("TIER_ID", "")
        participant = tier.get("PARTICIPANT", "")
        source = (tier.get("ANNOTATOR", ""),)
        export.tiers.add(normalize_text(tier_name))
        for element in tier.iterfind("ANNOTATION/*"):
            annotation_id = element.get("ANNOTATION_ID", "")
            text = element.findtext("ANNOTATION_VALUE")
            link, span = spans[annotation_id]
            # ELAN does not show ids, so the location includes the start time.
            start = None if isinstance(span, str) else span[0]
            time_suffix = (
                f" at {start - video.origin / 1000:.3f} s" if isinstance(start, float) else ""
            )
            location = f"annotation {annotation_id}{time_suffix}"
            export.add_annotation(
                Annotation(
                    location, tier_name, text or "", video.paths, span, participant, link, source
                )
            )


def _parse_linked_media(root: Element, export: Export) -> list[LinkedMedia]:
    """Return the header's media. With no video, add the audio's sources and legacy `MEDIA_FILE`."""
    linked_media = []
    sources = []
    for descriptor in root.iterfind("HEADER/MEDIA_DESCRIPTOR"):
        origin = _parse_milliseconds(descriptor.get("TIME_ORIGIN") or "0")
        relative_paths = get_url_paths(
            re.sub(r"^file:/*(?=\.)", "", descriptor.get("RELATIVE_MEDIA_URL", ""))
        )
        paths = (
            *map(export.resolve_path, relative_paths),
            *get_url_paths(descriptor.get("MEDIA_URL", "")),
        )
        linked_media.append(LinkedMedia(paths, origin))
        sources.append(LinkedMedia(get_url_paths(descriptor.get("EXTRACTED_FROM", "")), origin))
    has_video = any(
        not path.lower().endswith(_AUDIO_SUFFIXES) for media in linked_media for path in media.paths
    )
    legacy_paths = get_url_paths(
        next((header.get("MEDIA_FILE", "") for header in root.iter("HEADER")), "")
    )
    return linked_media if has_video else [*linked_media, *sources, LinkedMedia(legacy_paths, 0)]


def _parse_milliseconds(text: str) -> int:
    if not re.fullmatch(r"-?\d{1,18}", text.strip()):
        raise ValueError(f"{text[:40]!r} is not an integer time in milliseconds")
    return int(text)


def _resolve_spans(root: Element, origin_ms: int) -> dict[str, tuple[str, Span | str]]:
    """Map each annotation id to the id of its aligned ancestor and its span or error message."""
    slots = {slot.get("TIME_SLOT_ID"): slot.get("TIME_VALUE") for slot in root.iter("TIME_SLOT")}
    spans: dict[str, tuple[str, Span | str]] = {}
    parent_ids: dict[str, str] = {}
    for tier in root.iterfind("TIER"):
        elements = tier.findall("ANNOTATION/*")
        child_counts = Counter(element.get("ANNOTATION_REF") for element in elements)
        for element in elements:
            if (
                annotation_id := element.get("ANNOTATION_ID", "")
            ) in spans or annotation_id in parent_ids:
                raise ValueError(f"two annotations have the id {annotation_id!r}")
            if (parent_id := element.get("ANNOTATION_REF")) is None:
                slot_values = [slots.get(element.get(f"TIME_SLOT_REF{digit}")) for digit in "12"]
                spans[annotation_id] = annotation_id, _parse_span(slot_values, origin_ms)
            elif child_counts[parent_id] > 1:
                spans[annotation_id] = (
                    annotation_id,
                    "the annotation subdivides its parent and has no times; align it",
                )
            else:
                parent_ids[annotation_id] = parent_id
    while parent_ids:
        annotation_id, parent_id = parent_ids.popitem()
        chain = [annotation_id]
        while parent_id in parent_ids:
            chain.append(parent_id)
            parent_id = parent_ids.pop(parent_id)
        missing_parent = annotation_id, "the parent annotation is missing"
        spans.update(dict.fromkeys(chain, spans.get(parent_id, missing_parent)))
    return spans


def _parse_span(slot_values: list[str | None], origin_ms: int) -> Span | str:
    """Convert two `slot_values` in ms plus `origin_ms` to seconds, or return an error message."""
    try:
        start, stop = (
            _parse_milliseconds(value) + origin_ms for value in slot_values if value is not None
        )
    except ValueError as error:
        return (
            "the annotation is not time-aligned; set its times"
            if None in slot_values
            else str(error)
        )
    return start / 1000, stop / 1000


EAF = Format(
    "ELAN", ".eaf", (".eaf", ".xml"), lambda head: "<ANNOTATION_DOCUMENT" in head, _read_eaf
)
