"""Decoding a source video once for all the encoders that read it, with no intermediate file."""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from epic_common.sampling import BLANK_SPAN, sample_frame_times
from epic_common.spans import Span
from epic_common.stores.thumbnails import FRAMES_PER_BLOCK
from epic_common.video.pixels import FrameConverter, Pixels
from epic_common.video.sources import Reader
from epic_common.video.static_frames import create_thumbnail


class FrameConsumer(Protocol):
    """An object that computes one row of a store from the frames of each span."""

    batch_size: int
    frame_count: int
    """The number of evenly spaced frames that it reads from each span."""

    def prepare_frame(self, converter: FrameConverter, frame: VideoFrame) -> Any:
        """Reduce the decoded `frame` to the pixels that `compute_rows` requires."""

    def compute_rows(self, clips: Any) -> NDArray[Any]:
        """Return a row for each of `clips`, which are lists of prepared frames.

        The list of a `BLANK_SPAN` is empty.
        """


class DecodedBatch(NamedTuple):
    """The decoded input of one call of `consumer.compute_rows`."""

    consumer: FrameConsumer
    spans: Sequence[Span]
    clips: Any


class Thumbnailer:
    """The `FrameConsumer` of the thumbnail store."""

    batch_size = 1
    frame_count = FRAMES_PER_BLOCK

    def prepare_frame(self, converter: FrameConverter, frame: VideoFrame) -> Pixels:
        return create_thumbnail(converter, frame)

    def compute_rows(self, clips: Sequence[Sequence[Pixels]]) -> Pixels:
        return np.array(clips)


def decode_source(
    reader: Reader, spans_by_consumer: Mapping[FrameConsumer, Sequence[Span]]
) -> Generator[DecodedBatch]:
    """Yield each consumer's spans in batches, from one forward pass over the video of `reader`."""
    pending_clips: dict[FrameConsumer, dict[Span, list[Any]]] = defaultdict(dict)
    for consumer, span, frames in _iter_clips(reader, spans_by_consumer):
        clips = pending_clips[consumer]
        clips[span] = frames
        if len(clips) == consumer.batch_size:
            del pending_clips[consumer]
            yield DecodedBatch(consumer, list(clips), list(clips.values()))
    for consumer, clips in pending_clips.items():
        yield DecodedBatch(consumer, list(clips), list(clips.values()))


def _iter_clips(
    reader: Reader, spans_by_consumer: Mapping[FrameConsumer, Sequence[Span]]
) -> Generator[tuple[FrameConsumer, Span, list[Any]]]:
    """Yield each span's prepared frames as soon as its last frame is decoded."""
    requests = []
    for consumer, spans in spans_by_consumer.items():
        for span in spans:
            if span == BLANK_SPAN:
                yield consumer, span, []
            else:
                times = sample_frame_times(span, consumer.frame_count).clip(max=reader.duration)
                requests += [(time, consumer, span) for time in times.tolist()]
    requests.sort(key=lambda request: request[0])
    converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
    clips: dict[tuple[FrameConsumer, Span], list[Any]] = defaultdict(list)
    # A frame is repeated if spans overlap, or if the video's frame rate is low.
    previous_frame = None
    prepared_frames: dict[FrameConsumer, Any] = {}
    frames = reader.read_frames_at(time for time, *_ in requests)
    for (_, consumer, span), frame in zip(requests, frames, strict=True):
        if frame is not previous_frame:
            previous_frame = frame
            prepared_frames = {}
        if consumer not in prepared_frames:
            prepared_frames[consumer] = consumer.prepare_frame(converter, frame)
        clips[consumer, span].append(prepared_frames[consumer])
        if len(clips[consumer, span]) == consumer.frame_count:
            yield consumer, span, clips.pop((consumer, span))
