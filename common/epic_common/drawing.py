"""Drawing boxes and captions on frames."""

import colorsys
import functools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from epic_common.fonts import FontRun, load_font, split_font_runs
from epic_common.stores.detections import Box
from epic_common.video.pixels import Pixels

_MAX_LABELLED_BOXES = 5
_MIN_FONT_SIZE = 9
# Narrower images cannot fit a caption, and wider ones exceed the limits of video encoders.
_ASPECT_RANGE = (0.4, 4)

_Label = tuple[str, float, float, int, str, str]
"""A label's text, left and bottom coordinates, font size, text colour and background colour."""


def annotate_frame(
    frame: Pixels,
    height: int,
    boxes: Sequence[Box] = (),
    caption: str = "",
    font: Path | None = None,
    headline: str = "",
) -> Image.Image:
    """Return `frame` scaled to `height` and an even width, with `boxes` and text drawn on it.

    The first five boxes are labelled. `headline` is drawn large at the top, and `caption` at the
    bottom. A frame with an extreme aspect ratio is padded with black bars.

    Raises:
        EpicError: No available font covers the text.
    """
    aspect_ratio = frame.shape[1] / frame.shape[0]
    width = 2 * max(round(height * aspect_ratio / 2), 1)
    image_width = 2 * round(height * float(np.clip(aspect_ratio, *_ASPECT_RANGE)) / 2)
    frame_size = (
        (width, height)
        if width <= image_width
        else (image_width, max(round(image_width / aspect_ratio), 1))
    )
    offset = (image_width - frame_size[0]) // 2, (height - frame_size[1]) // 2
    image = Image.new("RGB", (image_width, height))
    image.paste(Image.fromarray(frame).resize(frame_size, Image.Resampling.BILINEAR), offset)
    canvas = ImageDraw.Draw(image)
    font_size = max(height // 30, 11)
    corners = [(np.multiply(box.corners, frame_size * 2) + offset * 2).tolist() for box in boxes]
    for box, box_corners in zip(reversed(boxes), reversed(corners), strict=True):
        if box.channel_fraction is None:
            line_width = max(height // 200, 1) + (box.score > 0.5)
        else:
            line_width = 1 + round(box.channel_fraction * height / 40)
        canvas.rectangle(box_corners, outline=get_class_colour(box.name), width=line_width)
    labels = [(caption, 0, height, round(1.4 * font_size), "white", "black")] if caption else []
    labels += [(headline, 0, 0, round(2.4 * font_size), "white", "black")] if headline else []
    for box, (left, top, _, _) in zip(boxes[:_MAX_LABELLED_BOXES], corners, strict=False):
        score_text = (
            f"{box.score:.2f}" if box.channel_fraction is None else f"{box.channel_fraction:.0%}"
        )
        labels.append(
            (f"{box.name} {score_text}", left, top, font_size, "black", get_class_colour(box.name))
        )
    _draw_labels(image, labels, font)
    return image


def _draw_labels(image: Image.Image, labels: Sequence[_Label], font: Path | None) -> None:
    """Draw `labels` within the bounds of `image`, skipping any that overlaps an earlier one."""
    canvas = ImageDraw.Draw(image)
    label_rectangles = list[tuple[float, float, float, float]]()
    for text, x, y, max_font_size, colour, background in labels:
        font_runs = split_font_runs(text, font)
        fitted_font_size = int(
            max_font_size * image.width / _measure_label(font_runs, max_font_size)[0]
        )
        font_size = min(max_font_size, max(fitted_font_size, _MIN_FONT_SIZE))
        width, ascent, descent = _measure_label(font_runs, font_size)
        left = max(min(x, image.width - width), 0)
        top = max(min(y, image.height) - ascent - descent, 0)
        right = left + width
        bottom = top + ascent + descent
        if not any(
            left < x2 and x1 < right and top < y2 and y1 < bottom
            for x1, y1, x2, y2 in label_rectangles
        ):
            label_rectangles.append((left, top, right, bottom))
            canvas.rectangle(label_rectangles[-1], background)
            cursor_x = left + font_size / 4
            for run_text, font_path in font_runs:
                canvas.text(
                    (cursor_x, top + ascent),
                    run_text,
                    colour,
                    load_font(font_path, font_size),
                    anchor="ls",
                )
                cursor_x += load_font(font_path, font_size).getlength(run_text)


@functools.lru_cache(256)
def _measure_label(font_runs: tuple[FontRun, ...], font_size: int) -> tuple[float, float, float]:
    """Return a label's width, ascent and descent in pixels, including stacked combining marks."""
    width = font_size / 2
    ascent = float(font_size)
    descent = 0.3 * font_size
    for run_text, font_path in font_runs:
        _, top, _, bottom = load_font(font_path, font_size).getbbox(run_text, anchor="ls")
        width += load_font(font_path, font_size).getlength(run_text)
        ascent = max(ascent, -top)
        descent = max(descent, bottom)
    return width, ascent, descent


def get_class_colour(class_name: str) -> str:
    """Return the "#rrggbb" colour for the class `class_name`, derived from its hash."""
    channels = colorsys.hsv_to_rgb(zlib.crc32(class_name.encode()) % 360 / 360, 0.55, 1)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
