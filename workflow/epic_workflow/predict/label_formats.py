"""Formatting a timeline as labels: a split's CSV table, an ELAN file, or WebVTT subtitles."""

import html
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from epic_common.config import TASKS
from epic_ensemble.predictions import escape_formula
from epic_manifests.predicted_labels import STAMP_COLUMN, compute_stamp
from epic_manifests.tools.elan import PREDICTION_PROPERTY, VIDEO_PROPERTY
from epic_manifests.vocabulary import CONTROL_CHARACTERS
from epic_workflow.predict.prediction import Prediction, format_csv
from epic_workflow.predict.project_labels import VideoName

_SCHEMA = "http://www.mpi.nl/tools/elan/EAFv3.0.xsd"
_SCHEMA_ATTRIBUTE = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"
# The ELAN format requires a date. A constant one makes the output deterministic.
_DATE = "2000-01-01T00:00:00Z"


def format_split_csv(prediction: Prediction, video_name: VideoName) -> str:
    """Return the top actions of `prediction` as a split's CSV table, for the video `video_name`."""
    tasks = _list_tasks(prediction)
    label_digest = _compute_stamp(prediction)
    rows = [
        [
            escape_formula(video_name.video_id),
            *map(_format_time, (segment.start, segment.stop)),
            *(escape_formula(getattr(segment.actions[0], task)) for task in tasks),
            f"{segment.actions[0].score:.5f}",
            escape_formula(video_name.participant),
            label_digest,
        ]
        for segment in prediction.segments
    ]
    headings = ["video_id", "start_timestamp", "stop_timestamp", *tasks, "score"]
    return format_csv([[*headings, "participant_id", STAMP_COLUMN], *rows])


def format_webvtt(prediction: Prediction) -> str:
    """Return the top actions of `prediction` and their scores as WebVTT subtitles."""
    cues = (
        f"{_format_time(segment.start)} --> {_format_time(segment.stop)}\n"
        f"{html.escape(segment.actions[0].name, quote=False)} ({segment.actions[0].score:.2f})\n"
        for segment in prediction.segments
    )
    return "\n".join(["WEBVTT\n", *cues])


def format_elan(
    prediction: Prediction, video_path: Path, video_name: VideoName, output_directory: Path
) -> str:
    """Return `prediction` as ELAN XML that links to `video_path` relative to `output_directory`.

    The noun tier depends on the verb tier, so moving a verb in ELAN also moves its noun.
    """
    version = {"FORMAT": "3.0", "VERSION": "3.0", _SCHEMA_ATTRIBUTE: _SCHEMA}
    root = Element("ANNOTATION_DOCUMENT", version, AUTHOR="", DATE=_DATE)
    header = SubElement(root, "HEADER", TIME_UNITS="milliseconds")
    media = SubElement(
        header,
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=video_path.absolute().as_uri(),
        MIME_TYPE="video/mp4" if video_path.suffix.lower() == ".mp4" else "video/*",
    )
    with suppress(ValueError):  # Windows has no relative path between two drives.
        url = f"./{Path(os.path.relpath(video_path, output_directory)).as_posix()}"
        media.set("RELATIVE_MEDIA_URL", CONTROL_CHARACTERS.sub(lambda match: quote(match[0]), url))
    SubElement(header, "PROPERTY", NAME=PREDICTION_PROPERTY).text = _compute_stamp(prediction)
    if (
        video_name.is_external
    ):  # The media URL alone would match the project's video of the same name.
        SubElement(header, "PROPERTY", NAME=VIDEO_PROPERTY).text = _to_xml_text(video_name.video_id)
    slots = SubElement(root, "TIME_ORDER")
    primary_task, *dependent_tasks = _list_tasks(prediction)
    tiers = {
        primary_task: SubElement(root, "TIER", TIER_ID=primary_task, LINGUISTIC_TYPE_REF="timed")
    }
    for task in dependent_tasks:
        attributes = {"LINGUISTIC_TYPE_REF": "dependent", "PARENT_REF": primary_task}
        tiers[task] = SubElement(root, "TIER", attributes, TIER_ID=task)
    if video_name.participant:
        for tier in tiers.values():
            tier.set("PARTICIPANT", _to_xml_text(video_name.participant))
    for index, segment in enumerate(prediction.segments):
        slot_refs = {f"TIME_SLOT_REF{end}": f"ts{2 * index + end}" for end in (1, 2)}
        for slot, time in zip(slot_refs.values(), (segment.start, segment.stop), strict=True):
            SubElement(slots, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(round(1000 * time)))
        for tier_index, (task, tier) in enumerate(tiers.items()):
            parent = {"ANNOTATION_REF": f"a{2 * index + 1}"}
            tag, refs = (
                ("REF_ANNOTATION", parent) if tier_index else ("ALIGNABLE_ANNOTATION", slot_refs)
            )
            annotation_id = f"a{2 * index + 1 + tier_index}"
            annotation = SubElement(
                SubElement(tier, "ANNOTATION"), tag, refs, ANNOTATION_ID=annotation_id
            )
            text = _to_xml_text(getattr(segment.actions[0], task))
            SubElement(annotation, "ANNOTATION_VALUE").text = text
    SubElement(root, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="timed", TIME_ALIGNABLE="true")
    constraint = {"CONSTRAINTS": "Symbolic_Association", "TIME_ALIGNABLE": "false"}
    SubElement(root, "LINGUISTIC_TYPE", constraint, LINGUISTIC_TYPE_ID="dependent")
    SubElement(root, "CONSTRAINT", STEREOTYPE=constraint["CONSTRAINTS"], DESCRIPTION="One to one")
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'


def _compute_stamp(prediction: Prediction) -> str:
    """Return the digest of the labels in `prediction`, which identifies an unedited file."""
    pairs = ((segment, segment.actions[0]) for segment in prediction.segments)
    return compute_stamp(
        (segment.start, segment.stop, [action.verb, action.noun]) for segment, action in pairs
    )


def _to_xml_text(text: str) -> str:
    """Return `text` without the control characters that XML forbids."""
    return CONTROL_CHARACTERS.sub("", text)


def _list_tasks(prediction: Prediction) -> list[str]:
    """Return the tasks that `prediction` has labels for, or both if it has no segment."""
    actions = [segment.actions[0] for segment in prediction.segments[:1]]
    return [task for task in TASKS if all(getattr(action, task) for action in actions)]


def _format_time(seconds: float) -> str:
    """Format `seconds` as HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
