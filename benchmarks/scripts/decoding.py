"""Video decoding with PyAV."""

from itertools import chain, pairwise

import av


def iter_frames_at(path, times, is_tuned=True):
    """Yield the frame that is displayed at each of the ascending `times`, in seconds.

    With `is_tuned`, the decoder uses all cores, and seeks over gaps of more than a second.
    """
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_type = "AUTO" if is_tuned else "SLICE"
        start_time = (stream.start_time or 0) * float(stream.time_base)
        for previous_time, time in pairwise([None, *times]):
            if previous_time is None or (is_tuned and time - previous_time > 1):
                container.seek(int((start_time + time) / float(stream.time_base)), stream=stream)
                frame_pairs = pairwise(chain(container.decode(stream), [None]))
                frame, next_frame = next(frame_pairs)
            while next_frame and next_frame.time - start_time <= time + 1e-4:
                frame, next_frame = next(frame_pairs)
            yield frame


def to_downscaled_rgb(frame):
    """Return `frame` as uint8 (height, width, 3), with a height of at most 256."""
    height = min(frame.height, 256)
    width = 2 * round(height * frame.width / frame.height / 2)
    return frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
