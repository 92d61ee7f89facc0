"""Synthetic videos whose frames encode their timestamp in their pixels."""

from fractions import Fraction

import av
import numpy as np

from epic_common.stores.h264 import X264_DETERMINISTIC

TIMESTAMP_BITS = 24
TICKS_PER_SECOND = 90_000


def draw_timestamp(time_seconds, height=64, width=96):
    """Return an image that encodes `time_seconds` in milliseconds, as 4 × 6 binary cells."""
    bits = (round(time_seconds * 1000) >> np.arange(TIMESTAMP_BITS)) & 1
    cells = (bits.reshape(4, 6) * 255).astype(np.uint8)
    grey_image = cells[np.arange(height) * 4 // height][:, np.arange(width) * 6 // width]
    return np.repeat(grey_image[..., None], 3, axis=2)


def read_timestamp(image):
    """Return the seconds that `draw_timestamp` encoded in `image`."""
    height, width = image.shape[:2]
    rows = (np.arange(4) * 2 + 1) * height // 8
    columns = (np.arange(6) * 2 + 1) * width // 12
    cells = np.atleast_3d(image)[rows][:, columns, 0] > 127
    return int((cells.ravel() << np.arange(TIMESTAMP_BITS)).sum()) / 1000


def steady(frame_rate, duration_seconds):
    """Return the frame times of a video of `duration_seconds` at a constant `frame_rate`."""
    return [index / frame_rate for index in range(round(duration_seconds * frame_rate))]


def write_video(
    path,
    times,
    draw_image=draw_timestamp,
    codec="libx264",
    options=None,
    start=0.0,
    pixel_format="yuv420p",
    colour_tags=None,
    rotation=None,
    container_options=None,
):
    """Write one frame `draw_image(time)` at each of `times`, and return `path`.

    `colour_tags` is FFmpeg's (matrix, range) to encode with.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    x264_options = {"crf": "12", "preset": "veryfast", "g": "30", "x264-params": X264_DETERMINISTIC}
    defaults = x264_options if codec == "libx264" else {}
    with av.open(str(path), "w", container_options=container_options) as container:
        frame_rate = Fraction((len(times) - 1) / times[-1] if len(times) > 1 else 30)
        stream = container.add_stream(
            codec, frame_rate.limit_denominator(1001), {**defaults, **(options or {})}
        )
        stream.cctx.height, stream.cctx.width = draw_image(0).shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.thread_count = 1
        stream.cctx.time_base = Fraction(1, TICKS_PER_SECOND)
        colour_options = {}
        if colour_tags:
            matrix, colour_range = colour_tags
            stream.cctx.colorspace = {"ITU709": 1, "ITU601": 6}[matrix]
            stream.cctx.color_range = {"MPEG": 1, "JPEG": 2}[colour_range]
            colour_options = {"dst_colorspace": matrix, "dst_color_range": colour_range}
        if rotation:
            stream.set_display_rotation(*rotation)
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(draw_image(time)), "rgb24")
            frame = frame.reformat(format=pixel_format, threads=1, **colour_options)
            frame.pts = round((start + time) * TICKS_PER_SECOND)
            frame.time_base = Fraction(1, TICKS_PER_SECOND)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def texture(height, width, seed=0, grain=8):
    """Return a smooth random RGB image whose features are about `grain` pixels wide."""
    from PIL import Image

    shape = (height // grain + 1, width // grain + 1, 3)
    low_resolution_noise = np.random.default_rng(seed).integers(30, 226, shape, dtype=np.uint8)
    return np.array(
        Image.fromarray(low_resolution_noise).resize((width, height), Image.Resampling.BICUBIC)
    )


def write_truncated_video(path):
    """Write the first three quarters of a 20 s MP4 file, whose index precedes its frames."""
    write_video(path, steady(30, 20), container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
