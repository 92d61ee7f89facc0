"""The report's gallery of misclassified segments, with their frames and boxes."""

import io
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epic_common.config import Config
from epic_common.drawing import annotate_frame
from epic_common.errors import EpicError
from epic_common.fonts import check_font_coverage
from epic_common.sampling import sample_frame_times
from epic_common.segments import Segment
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import Box, DetectionStore, read_boxes, read_cache_index
from epic_common.video import read_frames
from epic_common.video.sources import VideoSources
from epic_workflow.report.analysis import Analysis
from epic_workflow.report.charts import to_data_url

_MAX_CARDS = 12
_CARDS_PER_ROUND = 2
_FRAMES_PER_CARD = 3
_IMAGE_HEIGHT = 256


class Card(NamedTuple):
    """One segment in the gallery, with its prediction and its frames."""

    segment: Segment
    true_name: str
    predicted_name: str
    score: float
    is_correct: bool
    image_urls: list[str]
    legend: dict[str, str]
    """For each box name that no font can draw, the number that replaces it in the images."""


def create_gallery(
    config: Config, analysis: Analysis, detections: DetectionStore | None
) -> list[Card]:
    """Return the most confident errors or, if there are none, the least confident predictions."""
    target = analysis.targets[-1]
    predictions = analysis.final
    segments = analysis.segments
    confidence = predictions.fused[analysis.tasks[-1]].max(axis=1)
    if predictions.actions and target == "action":
        confidence = predictions.actions.scores[:, 0]
    hits = analysis.hits[target]
    order = np.argsort(-confidence, kind="stable").tolist()
    rows = [row for row in order if not hits[row]] or order[::-1][: _MAX_CARDS // 2]
    # Select round-robin over the videos, so that one video cannot fill the gallery.
    video_counts = Counter[str]()
    round_by_row = {}
    for row in rows:
        round_by_row[row] = video_counts[segments[row].video_id] // _CARDS_PER_ROUND
        video_counts[segments[row].video_id] += 1
    selected_rows = set(sorted(rows, key=round_by_row.__getitem__)[:_MAX_CARDS])
    sources = VideoSources.from_config(config.data)
    cards = []
    for row in (row for row in rows if row in selected_rows):
        image_urls = []
        legend = dict[str, str]()
        with suppress(EpicError):  # A report does not require the videos.
            image_urls = _render_frames(config, sources, detections, segments[row], legend)
        names = analysis.true_names[target][row], analysis.predicted_names[target][row]
        score = float(np.exp(confidence[row]))
        cards.append(Card(segments[row], *names, score, hits[row], image_urls, legend))
    return cards


def _render_frames(
    config: Config,
    sources: VideoSources,
    detections: DetectionStore | None,
    segment: Segment,
    legend: dict[str, str],
) -> list[str]:
    """Return JPEG data URLs of sample frames of `segment`, with the boxes from `detections`.

    Box names that cannot be drawn are added to `legend`.
    """
    work_directory = config.data.work
    font = config.data.font
    clip_path = CLIPS.get_path(work_directory, segment.video_id)
    times = sample_frame_times((segment.start, segment.stop), _FRAMES_PER_CARD).tolist()
    cache_path = detections.get_path(work_directory, segment.video_id) if detections else None
    if cache_path and cache_path.exists():
        # Use the nearest frames that have detections, so that the boxes match the images.
        record, ticks = read_cache_index(cache_path)
        cached_times = ticks / record.settings["fps"]
        nearest_times = [
            float(cached_times[np.abs(cached_times - time).argmin()]) for time in times
        ]
        segment_times = [time for time in nearest_times if segment.start <= time <= segment.stop]
        times = sorted(set(segment_times)) or nearest_times[1:2]
    image_urls = []
    frames = (
        read_frames(clip_path, times)
        if clip_path.exists()
        else sources.read_frames(segment.video_id, times)
    )
    for time, frame in zip(times, frames, strict=True):
        buffer = io.BytesIO()
        boxes = read_boxes(cache_path, time) if cache_path and cache_path.exists() else []
        boxes = [_replace_unrenderable_name(box, font, legend) for box in boxes]
        annotate_frame(frame, _IMAGE_HEIGHT, boxes, f"{time:.2f} s", font).save(
            buffer, "JPEG", quality=85
        )
        image_urls.append(to_data_url("jpeg", buffer.getvalue()))
    return image_urls


def _replace_unrenderable_name(box: Box, font: Path | None, legend: dict[str, str]) -> Box:
    """Return `box`, with its name replaced by a number in `legend` if no font can draw it."""
    try:
        check_font_coverage([box.name], font)
    except EpicError:
        return Box(box.corners, legend.setdefault(box.name, f"#{len(legend) + 1}"), box.score)
    return box
