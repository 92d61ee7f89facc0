"""The generator of the demo's labelled videos.

A hand moves one small object among distractors of the same colours. Opposite verbs have the same
frames in reverse order, so only motion distinguishes them. Each video has a different background,
and pauses that show only the background.
"""

import csv
import io
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from epic_common.files import stage_file, write_text
from epic_common.stores.h264 import X264_DETERMINISTIC

WIDTH = 192
HEIGHT = 144
FPS = 30
_ACTION_SECONDS = 1.5
_PAUSE_SECONDS = 2.0
_ACTIONS_PER_VIDEO = 12
_ACTIONS_BETWEEN_PAUSES = 4
VERBS = {"lift": (0, -1), "lower": (0, 1), "push-left": (-1, 0), "push-right": (1, 0)}
_RED = (215, 45, 40)
_GREEN = (50, 175, 60)
_BLUE = (60, 80, 220)
NOUNS = {
    "tomato": (_RED, "disc"),
    "pepper": (_RED, "triangle"),
    "lime": (_GREEN, "disc"),
    "leaf": (_GREEN, "triangle"),
    "plum": (_BLUE, "disc"),
    "napkin": (_BLUE, "triangle"),
}
_MOTION_PIXELS = 70
_HAND_RADIUS = 20
_DISTRACTOR_COUNT = 6

Colour = tuple[int, int, int]
Point = tuple[float, float]


def generate_videos(directory: Path, video_counts: dict[str, int]) -> None:
    """Write `videos/`, a CSV for each split, and `boxes.json` with one frame of each action.

    `video_counts` has the number of videos in each split. The output is deterministic.
    """
    rng = np.random.default_rng(0)
    # As in real data, some verb-noun pairs never occur, so that the prior is informative.
    pairs = [
        (verb, noun)
        for verb_index, verb in enumerate(VERBS)
        for noun_index, noun in enumerate(NOUNS)
        if (verb_index + noun_index) % 3
    ]
    categories = [{"id": index, "name": noun} for index, noun in enumerate(NOUNS)]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for split, video_count in video_counts.items():
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(
            ["narration_id", "video_id", "start_timestamp", "stop_timestamp", "verb", "noun"]
        )
        pair_indices_by_video = rng.permutation(video_count * _ACTIONS_PER_VIDEO).reshape(
            video_count, _ACTIONS_PER_VIDEO
        ) % len(pairs)
        for video_index, pair_indices in enumerate(pair_indices_by_video):
            video_id = f"{split}{video_index:02}"
            background = _create_background(rng)
            frames: list[Image.Image] = []
            for action_index, (verb, noun) in enumerate(pairs[index] for index in pair_indices):
                segment_id = f"{video_id}_{action_index}"
                start = len(frames) / FPS
                times = f"{start + 0.2:.2f}", f"{start + _ACTION_SECONDS - 0.2:.2f}"
                writer.writerow([segment_id, video_id, *times, verb, noun])
                action_frames, boxes = _render_action(rng, background, verb, noun)
                frames += action_frames
                if action_index % _ACTIONS_BETWEEN_PAUSES == 1:
                    frames += [background] * round(_PAUSE_SECONDS * FPS)
                frame_index = rng.integers(len(action_frames))
                file_name = f"images/{segment_id}.png"
                action_frames[frame_index].save(directory / file_name)
                box = {"image_id": len(images), "category_id": list(NOUNS).index(noun)}
                annotations.append({"id": len(images), **box, "bbox": boxes[frame_index]})
                images.append(
                    {"id": len(images), "file_name": file_name, "width": WIDTH, "height": HEIGHT}
                )
            _write_video(directory / "videos" / f"{video_id}.mp4", frames)
        write_text(directory / f"{split}.csv", buffer.getvalue())
    coco = {"images": images, "annotations": annotations, "categories": categories}
    write_text(directory / "boxes.json", json.dumps(coco))


def _create_background(rng: np.random.Generator) -> Image.Image:
    """Return an image of a random colour with low-frequency noise."""
    low_resolution_noise = rng.uniform(70, 170, 3) + rng.normal(0, 14, (6, 8, 1))
    noise_image = Image.fromarray(low_resolution_noise.clip(0, 255).astype(np.uint8))
    return noise_image.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)


def _render_action(
    rng: np.random.Generator, background: Image.Image, verb: str, noun: str
) -> tuple[list[Image.Image], list[list[float]]]:
    """Return the frames of one action, and the object's box (left, top, width, height) in each."""
    scene = background.copy()
    for _ in range(_DISTRACTOR_COUNT):
        colour = (_RED, _GREEN, _BLUE)[rng.integers(3)]
        position = rng.uniform(8, WIDTH - 8), rng.uniform(8, HEIGHT - 8)
        shape = ("cross", "bar")[rng.integers(2)]
        _draw_shape(ImageDraw.Draw(scene), shape, colour, position, rng.uniform(7, 10))
    midpoint = np.array([WIDTH, HEIGHT]) / 2 + rng.uniform(-22, 22, 2)
    radius = rng.uniform(8, 11)
    angle = rng.uniform(0, 2 * np.pi)
    hand_offset = _HAND_RADIUS * np.array([np.cos(angle), np.sin(angle)])
    colour, shape = NOUNS[noun]
    frames = []
    boxes = []
    for fraction in np.linspace(-0.5, 0.5, round(_ACTION_SECONDS * FPS)):
        x, y = (midpoint + fraction * _MOTION_PIXELS * np.array(VERBS[verb])).tolist()
        frame = scene.copy()
        canvas = ImageDraw.Draw(frame)
        hand_centre = (x + hand_offset[0], y + hand_offset[1])
        for ring_index, ring_radius in enumerate(range(_HAND_RADIUS, 0, -5)):
            _draw_shape(
                canvas,
                "disc",
                (90, 55, 35) if ring_index % 2 else (240, 205, 170),
                hand_centre,
                ring_radius,
            )
        _draw_shape(canvas, shape, colour, (x, y), radius)
        frames.append(frame)
        boxes.append(
            [round(value, 1) for value in (x - radius, y - radius, 2 * radius, 2 * radius)]
        )
    return frames, boxes


def _draw_shape(
    canvas: ImageDraw.ImageDraw, shape: str, colour: Colour, centre: Point, radius: float
) -> None:
    x, y = centre
    if shape == "disc":
        canvas.circle(centre, radius, colour)
    elif shape == "triangle":
        canvas.polygon(
            [(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], colour
        )
    else:
        canvas.rectangle((x - radius, y - radius / 3, x + radius, y + radius / 3), colour)
        if shape == "cross":
            canvas.rectangle((x - radius / 3, y - radius, x + radius / 3, y + radius), colour)


def _write_video(path: Path, frames: list[Image.Image]) -> None:
    with stage_file(path) as temporary_path, av.open(str(temporary_path), "w", "mp4") as container:
        options = {"crf": "16", "preset": "veryfast", "x264-params": X264_DETERMINISTIC}
        stream = container.add_stream("libx264", FPS, options)
        stream.cctx.width = WIDTH
        stream.cctx.height = HEIGHT
        stream.cctx.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode(None))
