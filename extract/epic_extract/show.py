"""The `epic-extract show` command, which draws one segment's cached boxes."""

import glob
import math
from pathlib import Path

import numpy as np
from PIL import Image

from epic_common.config import Config
from epic_common.drawing import annotate_frame
from epic_common.errors import EpicError, format_suggestion
from epic_common.files import check_output_path, compute_digest, stage_file
from epic_common.sampling import ClipSampler
from epic_common.stores.clips import CLIPS
from epic_common.stores.detections import read_boxes
from epic_common.stores.requirements import create_detection_store
from epic_common.stores.store import VideoCollection
from epic_common.video import read_frames
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import load_dataset

_MAX_FRAMES = 12
_TILE_HEIGHT = 360


def show_segment(
    config: Config,
    segment_id: str,
    output_path: Path | None = None,
    run_name: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Draw the cached boxes on the frames of the window at a segment's centre.

    Args:
        config: The result of `load_config`.
        segment_id: The id of a segment in any split.
        output_path: The PNG file to write. By default, it is under `shown/` in the work directory.
        run_name: The run whose detections to draw. By default, the first that uses objects.
        overwrite: Whether to replace an existing `output_path`.

    Returns:
        The path of the PNG file.

    Raises:
        EpicError: If the segment or the run is unknown, or the cache is missing or stale.
    """
    dataset = load_dataset(config.data)
    work_directory = config.data.work
    segments = {segment.id: segment for segment in dataset.get_segments(dataset.splits)}
    if segment_id not in segments:
        raise EpicError(
            f"Unknown segment {segment_id!r}. An example id is {next(iter(segments))!r}."
            + format_suggestion(segment_id, list(segments)[:5000])
        )
    if output_path:
        check_output_path(output_path, overwrite, ".png")
    segment = segments[segment_id]
    runs = config.get_runs()
    if run_name and run_name not in runs:
        raise EpicError(f"The config has no run {run_name!r}.{format_suggestion(run_name, runs)}")
    object_runs = (run for run in runs.values() if run.detector)
    selected_run = runs[run_name] if run_name else next(object_runs, config.train)
    store = create_detection_store(config, selected_run)
    sources = VideoSources.from_config(config.data)
    video_id = segment.video_id
    status = store.get_status(
        VideoCollection(work_directory, sources, {video_id: [segment]}), video_id
    )
    cache_path = status.path
    record = status.record
    settings = store.config
    if not cache_path.exists():
        has_other_cache = any(work_directory.glob(f"detections/*/{glob.escape(cache_path.name)}"))
        raise EpicError(
            f"The detection cache {cache_path} does not exist. Run `epic-extract detections`"
            + (
                ", or use the [detections] settings of an existing cache."
                if has_other_cache
                else "."
            )
        )
    if status.reasons:
        raise EpicError(
            f"{cache_path} is stale: {status.reasons[0]}. Run `epic-extract detections`."
        )
    window = (
        ClipSampler.from_run(selected_run, settings)
        .sample_view(segment, 0.5, record.duration)
        .window
    )
    if not window:
        raise EpicError(f"Segment {segment_id} has no frames or boxes before its cut-off time.")
    has_video = record.source_kind == "video" and sources.has_source(video_id, "video")
    indices = np.linspace(0, len(window) - 1, min(len(window), _MAX_FRAMES)).round().astype(int)
    times = [window[index] / settings.fps for index in indices]
    images = []
    frames = (
        sources.read_frames(video_id, times)
        if has_video
        else read_frames(CLIPS.get_path(work_directory, video_id), times)
    )
    for time, frame in zip(times, frames, strict=True):
        action = " ".join(segment.label_texts) if segment.start <= time <= segment.stop else ""
        caption = f"{time:.2f} s  {action}".strip()
        images.append(
            annotate_frame(
                frame, _TILE_HEIGHT, read_boxes(cache_path, time), caption, config.data.font
            )
        )
    file_stem = (
        segment_id
        if segment_id.replace("_", "").replace(".", "").isalnum()
        else compute_digest(segment_id)
    )
    output_path = output_path or work_directory / "shown" / f"{file_stem[:100]}.png"
    with stage_file(output_path) as temporary_path:
        _tile_images(images).save(temporary_path, "PNG")
    return output_path


def _tile_images(images: list[Image.Image]) -> Image.Image:
    """Return a grid of the equally sized `images`, with at most three columns."""
    column_count = min(len(images), 3)
    width, height = images[0].size
    grid = Image.new("RGB", (column_count * width, math.ceil(len(images) / column_count) * height))
    for index, image in enumerate(images):
        grid.paste(image, (index % column_count * width, index // column_count * height))
    return grid
