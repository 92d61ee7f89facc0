"""Builders of labelling tools' exports, from a list of segments that is the tests' oracle."""

import csv
import io
import json
import zipfile
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

FRAME_RATE = 25


class Segment(NamedTuple):
    """A labelled segment. `start` and `stop` are 0-based frame numbers, and `stop` is exclusive."""

    start: int
    stop: int
    verb: str
    noun: str

    @property
    def seconds(self):
        return self.start / FRAME_RATE, self.stop / FRAME_RATE


def format_csv(rows, delimiter=",", **options):
    """Return `rows` as delimited text. `options` are passed to `csv.writer`."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, **options).writerows(rows)
    return buffer.getvalue()


def create_zip(members, compression=zipfile.ZIP_DEFLATED):
    """Return the bytes of a zip archive of `members`, which maps file names to texts."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text, compression)
    return buffer.getvalue()


def format_eaf(tiers, media=('MEDIA_URL="file:///C:/lab/day%201.mp4"',), participant=""):
    """Return an ELAN document with `tiers`, which maps tier names to lists of annotations.

    An annotation is (start, stop, text) in ms, or (parent id, text). Ids count from a1.
    """
    slots = []
    body = ""
    annotation_count = 0
    for name, annotations in tiers.items():
        body += f"<TIER TIER_ID={quoteattr(name)} PARTICIPANT={quoteattr(participant)}>\n"
        for *times_or_parent, text in annotations:
            annotation_count += 1
            if len(times_or_parent) == 1:
                tag = "REF_ANNOTATION"
                references = f'ANNOTATION_REF="{times_or_parent[0]}"'
            else:
                slots += times_or_parent
                tag = "ALIGNABLE_ANNOTATION"
                references = f'TIME_SLOT_REF1="ts{len(slots) - 1}" TIME_SLOT_REF2="ts{len(slots)}"'
            body += (
                f'<ANNOTATION><{tag} ANNOTATION_ID="a{annotation_count}" {references}>'
                f"<ANNOTATION_VALUE>{escape(text)}</ANNOTATION_VALUE></{tag}></ANNOTATION>\n"
            )
        body += "</TIER>\n"
    slot_attributes = ["" if ms is None else f' TIME_VALUE="{ms}"' for ms in slots]
    time_order = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="ts{slot_number}"{attribute}/>\n'
        for slot_number, attribute in enumerate(slot_attributes, 1)
    )
    header = "".join(f"<MEDIA_DESCRIPTOR {attributes}/>" for attributes in media)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT FORMAT="3.0">\n'
        f'<HEADER MEDIA_FILE="" TIME_UNITS="milliseconds">{header}</HEADER>\n'
        f"<TIME_ORDER>\n{time_order}</TIME_ORDER>\n{body}</ANNOTATION_DOCUMENT>\n"
    )


def _to_eaf(segments):
    verbs = [(segment.start * 40, segment.stop * 40, segment.verb) for segment in segments]
    return format_eaf(
        {
            "verb": verbs,
            "noun": [
                (f"a{annotation_number}", segment.noun)
                for annotation_number, segment in enumerate(segments, 1)
            ],
        }
    )


ELAN_FORMATS = {
    "hh:mm:ss.ms": lambda ms: f"{ms // 3600000:02}:{ms // 60000 % 60:02}:{ms % 60000 / 1000:06.3f}",
    "ss.msec": lambda ms: str(ms / 1000),
    "msec": str,
    "PAL": lambda ms: f"00:{ms // 60000:02}:{ms // 1000 % 60:02}:{ms % 1000 // 40:02}",
}
ELAN_MEDIA = '"#file:///lab/day 1.mp4 -- offset: 0, duration: 00:05:00.000 / 300.000 / 300000"\n'


def _format_elan_times(segment, formats, has_duration):
    frames = [segment.start, segment.stop, segment.stop - segment.start][: 2 + has_duration]
    return [ELAN_FORMATS[name](frame * 40) for frame in frames for name in formats]


def format_elan_rows(
    segments, formats=("hh:mm:ss.ms", "ss.msec"), has_duration=True, prefix=("",), suffix=()
):
    """Return ELAN text with a row for each annotation, and no header.

    The cells in `prefix` precede the times, and those in `suffix` follow the label.
    """
    rows = [
        [
            tier,
            *prefix,
            *_format_elan_times(segment, formats, has_duration),
            getattr(segment, tier),
            *suffix,
        ]
        for tier in ("verb", "noun")
        for segment in segments
    ]
    return "".join("\t".join(row) + "\n" for row in rows)


def format_elan_columns(segments, formats=("ss.msec",), has_duration=True, delimiter="\t"):
    """Return ELAN text with a header, and a column for each tier."""
    names = ["Begin Time", "End Time", "Duration"][: 2 + has_duration]
    header = [
        *(f"{name} - {time_format}" for name in names for time_format in formats),
        "verb",
        "noun",
    ]
    rows = [
        [*_format_elan_times(segment, formats, has_duration), segment.verb, segment.noun]
        for segment in segments
    ]
    return format_csv([header, *rows], delimiter)


def format_boris_project(events, media_paths=("day 1.mp4",), modifier="noun", **observation):
    """Return a BORIS project with one observation, whose fields `observation` overrides.

    Each of `events` is (time, subject, behaviour, modifiers). Only "blink" is a point event.
    """
    ethogram = {
        str(index): {
            "type": "Point event" if code == "blink" else "State event",
            "code": code,
            "category": "",
            "modifiers": {"0": {"name": modifier, "type": 0, "values": []}},
        }
        for index, code in enumerate(sorted({event[2] for event in events}))
    }
    observation = {
        "type": "MEDIA",
        "file": {"1": list(media_paths), "2": []},
        "time offset": 0.0,
        "events": [[*event, "", 0] for event in events],
        "media_info": {"length": dict.fromkeys(media_paths, 100.0)},
    } | observation
    return json.dumps({"behaviors_conf": ethogram, "observations": {"first": observation}})


def _to_boris_project(segments):
    return format_boris_project(
        [(time, "", segment.verb, segment.noun) for segment in segments for time in segment.seconds]
    )


def format_boris_events(
    rows, is_tabular=False, source="player #1:day 1.mp4", durations="100.000", offset=0
):
    """Return a BORIS export of `rows`, each (behaviour, modifier, type, and one or two times)."""
    header = ["Observation id", "Observation type", "Source", "Time offset (s)"]
    header += ["Media duration (s)", "Subject", "Behavior", "Modifier #1", "Behavior type"]
    header += ["Time"] if is_tabular else ["Start (s)", "Stop (s)"]
    common_cells = ["first", "Media file", source, offset, durations, "No focal subject"]
    return format_csv(
        [header, *([*common_cells, *row] for row in rows)], "\t" if is_tabular else ","
    )


def _to_boris_aggregated(segments):
    return format_boris_events(
        [(segment.verb, segment.noun, "STATE", *segment.seconds) for segment in segments]
    )


def _to_boris_tabular(segments):
    events = [
        (segment, *event)
        for segment in segments
        for event in zip(("START", "STOP"), segment.seconds, strict=True)
    ]
    return format_boris_events(
        [(segment.verb, segment.noun, status, time) for segment, status, time in events], True
    )


def create_region(
    control, first_frame, last_frame, text, result_type="timelinelabels", region_id=None
):
    """Return a Label Studio result of `control`, for a 1-based, inclusive frame range."""
    value = {"ranges": [{"start": first_frame, "end": last_frame}], result_type: [text]}
    return {
        "id": region_id or f"{control}{first_frame}",
        "from_name": control,
        "type": result_type,
        "value": value,
    }


def format_label_studio_json(*annotations, video="/data/upload/3/0a1b2c3d-day 1.mp4", **task_data):
    """Return a Label Studio JSON export of one task with `annotations`."""
    full_annotations = [{"was_cancelled": False} | annotation for annotation in annotations]
    return json.dumps(
        [{"id": 7, "annotations": full_annotations, "data": {"video": video, **task_data}}]
    )


def _create_regions(segments, control):
    return [
        create_region(control, segment.start + 1, segment.stop, getattr(segment, control))
        for segment in segments
    ]


def _to_label_studio_json(segments):
    return format_label_studio_json(
        {"result": _create_regions(segments, "verb") + _create_regions(segments, "noun")}
    )


def _create_json_min_row(segments):
    row = {"video": "/data/local-files/?d=lab/" + quote("day 1.mp4"), "id": 7}
    row |= {
        name: [result["value"] for result in _create_regions(segments, name)]
        for name in ("verb", "noun")
    }
    return row | {"annotator": 1, "annotation_id": 3, "lead_time": 9.5}


def _to_label_studio_csv(segments):
    row = dict(sorted(_create_json_min_row(segments).items()))
    cells = [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()]
    return format_csv([row, cells], quoting=csv.QUOTE_NONNUMERIC)


def format_cvat_task(source="day 1.mp4", **fields):
    """Return a CVAT `<task>` element for the video `source`, with a child for each of `fields`."""
    fields = {"id": 1, "name": "a task", "size": 9000, "mode": "interpolation"} | fields
    children = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return f"<task>{children}<source>{source}</source></task>"


def format_cvat_xml(body, meta=None):
    """Return a CVAT document that contains `body`. `meta` defaults to a single task."""
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta>{meta or format_cvat_task()}</meta>\n{body}</annotations>\n"
    )


def _format_attributes(attribute_values):
    return "".join(
        f'<attribute name="{name}">{escape(value)}</attribute>'
        for name, value in attribute_values.items()
    )


def format_cvat_track(label, shapes, xml_attributes=""):
    """Return a CVAT track of `shapes`, each (frame, attributes), or (frame, None) if outside."""
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(values is None)}">'
        f"{_format_attributes(values or {})}</box>\n"
        for frame, values in shapes
    )
    return f'<track id="0" label={quoteattr(label)} {xml_attributes}>\n{boxes}</track>\n'


def _to_cvat_video(segments):
    def list_shapes(segment):
        return [
            *((frame, {"noun": segment.noun}) for frame in range(segment.start, segment.stop)),
            (segment.stop, None),
        ]

    return format_cvat_xml(
        "".join(format_cvat_track(segment.verb, list_shapes(segment)) for segment in segments)
    )


def _to_cvat_images(segments):
    images = (
        f'<image id="{frame}" name="frame_{frame:06}"><tag label="action">'
        f"{_format_attributes({'verb': segment.verb, 'noun': segment.noun})}</tag></image>\n"
        for segment in segments
        for frame in range(segment.start, segment.stop)
    )
    return format_cvat_xml("".join(images))


def format_via_project(attributes, regions, file_names=("day 1.mp4",)):
    """Return a VIA project. Each of `regions` is (file number, times, shape, attribute values)."""
    name_by_id = {str(file_number): name for file_number, name in enumerate(file_names, 1)}
    project = {
        "project": {"vid_list": list(name_by_id)},
        "attribute": attributes,
        "file": {
            file_id: {"fid": file_id, "fname": name, "loc": 1, "src": ""}
            for file_id, name in name_by_id.items()
        },
        "metadata": {
            f"m{index}": {"vid": str(view_id), "z": times, "xy": shape, "av": values}
            for index, (view_id, times, shape, values) in enumerate(regions)
        },
        "view": {file_id: {"fid_list": [int(file_id)]} for file_id in name_by_id},
    }
    return json.dumps(project)


def _create_via_metadata(segments):
    """Return the attributes and regions of a VIA project with `segments`."""
    nouns = sorted({segment.noun for segment in segments})
    attributes = {
        "1": {"aname": "Verb", "type": 1, "options": {}},
        "2": {"aname": "Object", "type": 4, "options": dict(enumerate(nouns))},
    }
    values = [{"1": segment.verb, "2": str(nouns.index(segment.noun))} for segment in segments]
    return attributes, [
        (1, segment.seconds, [], value) for segment, value in zip(segments, values, strict=True)
    ]


def _to_via_csv(segments):
    attributes, regions = _create_via_metadata(segments)
    rows = [["m", '["day 1.mp4"]', 0, *map(json.dumps, fields)] for _, *fields in regions]
    return (
        f"# Exported using VGG Image Annotator\n# ATTRIBUTE = {json.dumps(attributes)}\n"
        "# CSV_HEADER = metadata_id,file_list,flags,temporal_coordinates,spatial_coordinates,"
        f"metadata\n{format_csv(rows)}"
    )


def format_via_segments(segments):
    """Return `segments` as VIA's "only temporal segments" CSV."""
    values = [json.dumps({"verb": segment.verb, "noun": segment.noun}) for segment in segments]
    rows = [
        ["m", '["day 1.mp4"]', *segment.seconds, value]
        for segment, value in zip(segments, values, strict=True)
    ]
    return (
        "# Exported using VGG Image Annotator\n# CSV_HEADER = metadata_id,file_list,"
        f"temporal_segment_start,temporal_segment_end,metadata\n{format_csv(rows)}"
    )


WRITERS = {
    "elan.eaf": _to_eaf,
    "elan-rows.txt": lambda segments: ELAN_MEDIA + "\n" + format_elan_rows(segments),
    "elan-columns.txt": lambda segments: ELAN_MEDIA + format_elan_columns(segments),
    "elan-columns.csv": lambda segments: ELAN_MEDIA + format_elan_columns(segments, delimiter=","),
    "project.boris": _to_boris_project,
    "boris-aggregated.csv": _to_boris_aggregated,
    "boris-tabular.tsv": _to_boris_tabular,
    "label-studio.json": _to_label_studio_json,
    "label-studio-min.json": lambda segments: json.dumps([_create_json_min_row(segments)]),
    "label-studio.csv": _to_label_studio_csv,
    "cvat-video.xml": _to_cvat_video,
    "cvat-images.xml": _to_cvat_images,
    "cvat.zip": lambda segments: create_zip({"annotations.xml": _to_cvat_video(segments)}),
    "via.json": lambda segments: format_via_project(*_create_via_metadata(segments)),
    "via.csv": _to_via_csv,
    "via-segments.csv": format_via_segments,
}
