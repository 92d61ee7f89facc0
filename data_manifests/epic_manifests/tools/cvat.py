"""Reader for CVAT's XML, "for video 1.1" and "for images 1.1", plain or zipped."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element

from epic_common.video.ids import normalize_text
from epic_manifests.entries import Frame, StatedRange
from epic_manifests.tools.base import Annotation, Export, Format, FrameRun, merge_run
from epic_manifests.tools.documents import parse_xml, read_zipped_xml
from epic_manifests.tools.tiers import has_standard_name, is_label_tier

_LABEL = "label"
_NO_STOP_FRAME = 10**15

_TierTexts = tuple[tuple[str, str], ...]
_FrameRun = FrameRun[_TierTexts]


class _Task(NamedTuple):
    """The video and frame numbering of a CVAT task or job."""

    media: tuple[str, ...]
    step: int
    offset: int
    """The offset that a project's export adds to the task's frame numbers."""
    frames: range
    is_video: bool

    def to_video_frame(self, text: str | None) -> int:
        """Convert the export's frame number in `text` to the video's frame number."""
        if not self.is_video:
            raise ValueError("the task is a set of images; only video tasks have times")
        if (frame := _parse_frame_number(text) - self.offset) not in self.frames:
            raise ValueError(f"frame {text} is outside the task's frame range")
        return frame

    def get_stop_frame(self, frame: int) -> int:
        """Return the exclusive stop of a labelled `frame`, which covers `step` frames."""
        return min(frame + self.step, self.frames.stop)


def _parse_frame_number(text: str | None) -> int:
    if not re.fullmatch(r"\d{1,15}", (text or "").strip()):
        raise ValueError(f"{(text or '')[:40]!r} is not a frame number")
    return int(text or "")


def _parse_tasks(root: Element, export: Export) -> dict[str | None, _Task]:
    """Return the tasks, keyed by id in a project's export, or by None in a task's or job's."""
    project_tasks = root.findall("meta/project/tasks/task")
    single_task = [*root.iterfind("meta/task"), *root.iterfind("meta/job"), Element("task")][:1]
    tasks = {}
    outer_source = root.findtext("meta/source")
    offsets: dict[str, int] = defaultdict(int)
    for task in project_tasks or single_task:
        match = re.search(r"step\s*=\s*([1-9]\d{0,8})", task.findtext("frame_filter") or "")
        step = int(match[1]) if match else 1
        subset = task.findtext("subset") or ""
        start = _parse_frame_number(task.findtext("start_frame") or "0")
        last_frame = _parse_frame_number(task.findtext("stop_frame") or "0") or _NO_STOP_FRAME
        source = task.findtext("source") or outer_source
        media = tuple(filter(None, [source, task.findtext("name")]))
        if not media and export.path.name == "annotations.xml":  # A job has no video name.
            media = (export.path.absolute().parent.name,)
        is_video = bool(source) or task.findtext("mode") != "annotation"
        key = task.findtext("id") if project_tasks else None
        tasks[key] = _Task(media, step, offsets[subset], range(start, last_frame + 1), is_video)
        if project_tasks:
            offsets[subset] += start + step * _parse_frame_number(task.findtext("size"))
    return tasks


def _get_task(tasks: dict[str | None, _Task], element: Element) -> _Task:
    if task := tasks.get(None) or tasks.get(element.get("task_id")):
        return task
    raise ValueError(
        f"task_id {element.get('task_id')!r} matches no task in the project; export each task "
        "separately"
    )


def _parse_tier_texts(label: str, shape: Element) -> _TierTexts:
    """Return the (tier, text) pairs of `shape`.

    A `label` with a standard tier name, such as `verb`, is the tier of its only attribute.
    """
    values = {
        element.get("name", ""): normalize_text(element.text or "")
        for element in shape.iterfind("attribute")
    }
    if len(values) == 1 and has_standard_name(label) and not any(map(has_standard_name, values)):
        return tuple((label, text) for text in values.values())
    return (_LABEL, normalize_text(label)), *values.items()


def _add_runs(export: Export, task: _Task, runs: Iterable[_FrameRun]) -> None:
    """Merge adjacent `runs` that have the same texts on the label tiers, and add the results."""
    is_label = functools.cache(lambda tier: tier == _LABEL or is_label_tier(tier, export))
    runs_by_texts: dict[_TierTexts, list[_FrameRun]] = defaultdict(list)
    for run in sorted(runs):
        key = tuple(sorted(pair for pair in run.labels if is_label(pair[0])))
        merge_run(runs_by_texts[key], run)
    for start, stop, description, texts in sorted(itertools.chain(*runs_by_texts.values())):
        location = f"{description} at frame {start}"
        link = str(len(export.annotations))
        if stop == start + 1:
            export.skipped["annotation", "of a single frame"].append(location)
            continue
        for tier, text in texts:
            if text not in ("", "__undefined__"):
                span = Frame(start), Frame(stop)
                export.add_annotation(Annotation(location, tier, text, task.media, span, link=link))


def _is_outside(shape: Element) -> bool:
    """Return whether `shape` is marked `outside`. A skeleton has the flag only on its points."""
    elements = [shape] if "outside" in shape.attrib else shape.findall("points") or [shape]
    return all(element.get("outside") == "1" for element in elements)


def _parse_track(track: Element, task: _Task, description: str) -> Iterable[_FrameRun]:
    """Yield the frame run from each shape of `track` to the next, skipping `outside` shapes."""
    shapes = {
        task.to_video_frame(shape.get("frame")): shape
        for shape in track
        if shape.tag != "attribute"
    }
    frames = sorted(shapes)
    for start, stop in itertools.pairwise([*frames, *map(task.get_stop_frame, frames[-1:])]):
        if not _is_outside(shapes[start]):
            texts = _parse_tier_texts(track.get("label", ""), shapes[start])
            yield FrameRun(start, stop, description, texts)


def _read_xml(export: Export) -> None:
    export.main_tier = _LABEL
    is_zip = export.path.suffix.lower() == ".zip"
    root = parse_xml(read_zipped_xml(export.path) if is_zip else export.read_text(), export.path)
    tasks = _parse_tasks(root, export)
    for task in tasks.values():
        stop = math.inf if _NO_STOP_FRAME in task.frames else Frame(task.frames.stop)
        export.ranges.append(StatedRange(task.media, (Frame(task.frames.start), stop)))
    for track in root.iterfind("track"):
        with export.collect_errors(description := f"track {track.get('id')}"):
            task = _get_task(tasks, track)
            _add_runs(export, task, _parse_track(track, task, description))
    tag_runs: dict[_Task, list[_FrameRun]] = defaultdict(list)
    for image in root.iterfind("image"):
        with export.collect_errors(location := f"image {image.get('id')}"):
            for shape in image:
                if shape.tag == "tag":
                    task = _get_task(tasks, image)
                    frame = task.to_video_frame(image.get("id"))
                    texts = _parse_tier_texts(shape.get("label", ""), shape)
                    description = " of ".join(["tag", *task.media[:1]])
                    run = FrameRun(frame, task.get_stop_frame(frame), description, texts)
                    tag_runs[task].append(run)
                else:
                    reason = 'on single frames; export tracks as "CVAT for video"'
                    export.skipped["shape", reason].append(location)
    for task, runs in tag_runs.items():
        _add_runs(export, task, runs)


XML = Format(
    "CVAT",
    "XML for video or for images",
    (".xml", ".zip"),
    lambda head: re.search(r"<annotations\b", head) and re.search(r"<(meta|version)>", head),
    _read_xml,
)
