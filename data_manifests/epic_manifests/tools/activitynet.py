"""Reader for the JSON of ActivityNet and THUMOS, which ActionFormer and OpenTAD train on."""

import re
from typing import Annotated, Any

from pydantic import AliasChoices, Field, FiniteFloat, TypeAdapter

from epic_manifests.entries import StatedRange
from epic_manifests.headings import get_split_name
from epic_manifests.tools.base import Export, Format
from epic_manifests.tools.documents import FailFastList, JsonModel, parse_json, validate_value

_AMBIGUOUS_LABEL = "ambiguous"


class _Annotation(JsonModel):
    segment: tuple[FiniteFloat, FiniteFloat]
    label: Annotated[str, Field(validation_alias=AliasChoices("label", "label_id"))]


class _Video(JsonModel):
    annotations: FailFastList[_Annotation] = []
    subset: str = ""
    duration: Annotated[
        FiniteFloat | None, Field(validation_alias=AliasChoices("duration", "duration_second"))
    ] = None


_OBJECT_ADAPTER = TypeAdapter(dict[str, Any])


def _read_database(export: Export) -> None:
    content = validate_value(_OBJECT_ADAPTER.validate_python, parse_json(export.read_text()))
    if "database" not in content and "results" in content:
        raise ValueError("the file contains a model's `results`, but no `database` of labels")
    video_by_name = {}
    for video_name, fields in validate_value(
        _OBJECT_ADAPTER.validate_python, content.get("database", content)
    ).items():
        with export.collect_errors(f"video {video_name!r}"):
            video_by_name[video_name] = _Video.from_value(fields)
    splits = {get_split_name(video.subset) for video in video_by_name.values()}
    split_mapping = {"val": "train", "test": "val"} if splits == {"val", "test"} else {}
    if split_mapping:
        export.warnings.append(
            f"{export.path} has no training subset. As in THUMOS, its validation subset is read "
            "as `train`, and its test subset as `val`."
        )
    for video_name, video in video_by_name.items():
        split = get_split_name(video.subset)
        _add_video(export, video_name, video, split_mapping.get(split, split))


def _add_video(export: Export, video_name: str, video: _Video, split: str) -> None:
    """Add the annotations of `video`, clipped to its duration, and its ignored ranges."""
    media = (video_name, f"v_{video_name}")  # ActivityNet's downloads have this prefix.
    for annotation_number, annotation in enumerate(video.annotations, start=1):
        location = f"video {video_name!r}, annotation {annotation_number}"
        start, stop = annotation.segment
        # The published files have segments that exceed their video's stated duration.
        if video.duration and start >= video.duration:
            export.skipped["annotation", "starting after the video's stated duration"].append(
                location
            )
            continue
        span = max(start, 0), min(stop, video.duration or stop)
        if annotation.label.casefold() == _AMBIGUOUS_LABEL:
            export.skipped["annotation", "marked Ambiguous, whose time range is ignored"].append(
                location
            )
            export.ranges.append(StatedRange(media, span, "ignored"))
        else:
            export.add_action(location, annotation.label, media, span, split)


def _is_database(head: str) -> bool:
    has_segments = re.search(r'"segment"\s*:\s*\[', head) and '"annotations"' in head
    return bool(has_segments or re.search(r'"database"\s*:\s*\{', head) or '"taxonomy"' in head)


JSON = Format("ActivityNet", "or THUMOS' JSON", (".json",), _is_database, _read_database, False)
