"""Rendering a video with its actions, a timestamp, a timeline bar and any detected boxes."""

import functools
import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from epic_common.drawing import annotate_frame, get_class_colour
from epic_common.files import stage_file
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.clips import count_frames
from epic_common.stores.detections import read_boxes, read_cache_index
from epic_common.stores.h264 import FPS
from epic_common.video.pixels import BT709, FrameConverter
from epic_common.video.sources import Reader
from epic_workflow.predict.prediction import PredictedSegment, format_timestamp

_HEIGHT_RANGE = (360, 720)
_BAR_HEIGHT_FRACTION = 1 / 18
_GAP_COLOUR = "#202020"


def render_video(
    reader: Reader,
    segments: list[PredictedSegment],
    detections_path: Path | None,
    output_path: Path,
    font: Path | None = None,
    all_frames: bool = False,
) -> None:
    """Write the annotated frames of `segments` to `output_path`, at 30 fps and with no audio.

    With `all_frames`, every frame is written. Boxes are read from the cache `detections_path`,
    if given. This closes `reader`.
    """
    detector_fps = read_cache_index(detections_path)[0].settings["fps"] if detections_path else 1
    get_boxes = functools.lru_cache(1)(
        lambda tick: (
            read_boxes(detections_path, tick / detector_fps, with_channel_fractions=True)
            if detections_path
            else []
        )
    )
    captions = dict.fromkeys(range(count_frames(reader.duration) if all_frames else 0), "")
    for segment in sorted(segments, key=lambda segment: segment.start):
        start_index, stop_index = (
            math.ceil(time * FPS - 1e-6) for time in (segment.start, segment.stop)
        )
        for index in range(start_index, max(stop_index, start_index + 1)):
            captions[index] = f"{segment.caption}  {segment.actions[0].score:.2f}"
    with (
        reader,
        stage_file(output_path) as temporary_path,
        av.open(str(temporary_path.absolute()), "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
        height = int(np.clip(converter.height // 2 * 2, *_HEIGHT_RANGE))
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast"})
        width = annotate_frame(converter.to_rgb(reader.first_frame), height).width
        bar = _draw_timeline_bar(
            segments, reader.duration, width, 2 * round(height * _BAR_HEIGHT_FRACTION / 2)
        )
        stream.cctx.width = width
        stream.cctx.height = height + bar.height
        stream.cctx.colorspace = BT709
        frames = reader.read_frames_at(index / FPS for index in captions)
        progress = create_progress_bar(
            zip(captions.items(), frames, strict=True), "render", len(captions)
        )
        for pts, ((source_index, caption), source_frame) in enumerate(progress):
            time = source_index / FPS
            boxes = get_boxes(round(time * detector_fps))
            image = Image.new("RGB", (width, height + bar.height))
            image.paste(
                annotate_frame(
                    converter.to_rgb(source_frame),
                    height,
                    boxes,
                    format_timestamp(time),
                    font,
                    caption,
                )
            )
            image.paste(bar, (0, height))
            cursor_x = round(time / reader.duration * (width - 1))
            image.paste("white", (cursor_x - 1, height, cursor_x + 2, image.height))
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", threads=1)
            frame.pts = pts
            frame.time_base = Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _draw_timeline_bar(
    segments: list[PredictedSegment], duration: float, width: int, height: int
) -> Image.Image:
    """Return a bar that spans `duration`, with each of `segments` in its top action's colour."""
    bar = Image.new("RGB", (width, height), _GAP_COLOUR)
    for segment in segments:
        left, right = (round(time / duration * width) for time in (segment.start, segment.stop))
        bar.paste(
            get_class_colour(segment.actions[0].name), (left, 0, max(right, left + 1), height)
        )
    return bar
