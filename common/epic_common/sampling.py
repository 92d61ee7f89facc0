"""Temporal sampling: the clips, frames, chunks and detection windows of a segment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from epic_common.config import DetectionsConfig, FeatureSpec, RunConfig
from epic_common.segments import Segment
from epic_common.spans import UNBOUNDED, Span
from epic_common.stores.h264 import FPS, GOP_SIZE

# Times are sums of decimal fractions; this keeps a boundary point inside its interval.
_EPSILON = 1e-6
_FRAME_TOLERANCE = 1e-4
"""Tolerance in seconds within which a video reader rounds a time up to a frame's timestamp."""

BLANK_SPAN: Span = (-1.0, -1.0)
"""Span of a view that has no frames before its horizon. Its clip is all zeros."""


class View(NamedTuple):
    """The time ranges of a model's input for one position in a segment."""

    span: Span
    """Start and stop of the clip, in seconds."""
    window: range
    """Ticks of the detections. Tick k is at k / fps seconds."""


@dataclass(frozen=True)
class Cutoff:
    """The end of the video interval that can be used to anticipate a segment."""

    anticipation: float
    """Seconds between the horizon and the segment's start."""
    lookahead: float = 0
    """Seconds after its timestamp on which a stored frame or feature row can depend."""
    gop_seconds: float = 0
    """Duration of a group of pictures, in which each frame depends on all the others."""
    first_frame_time: float = 0
    """Time in seconds of the first frame or feature row."""

    @classmethod
    def from_run(cls, run: RunConfig) -> Self | None:
        """Return the cutoff of `run`, or None if it has no `anticipation`."""
        if run.anticipation is None:
            return None
        if features := run.external_features:
            # An interval with no row uses the nearest row, up to half a row period later.
            lookahead = (features.seconds or 0) / 2 + 0.5 / features.rate
            return cls(
                run.anticipation, lookahead, first_frame_time=max(features.first_row_time, 0)
            )
        gop_seconds = GOP_SIZE / FPS
        return cls(run.anticipation, gop_seconds if run.flow_method else 0, gop_seconds)

    def get_horizon(self, segment: Segment) -> float:
        """Return the latest time, in seconds, that the input for `segment` can include."""
        return segment.start - self.anticipation

    def get_latest_span(self, segment: Segment, max_seconds: float) -> Span:
        """Return the latest span of up to `max_seconds` that depends on no frame after the horizon.

        Return `BLANK_SPAN` if there is none.
        """
        stop = self.get_horizon(segment) - self.lookahead
        if self.gop_seconds:
            stop = math.floor(stop / self.gop_seconds + _EPSILON) * self.gop_seconds
        return (max(stop - max_seconds, 0), stop) if stop > self.first_frame_time else BLANK_SPAN


RowReader = Callable[[Sequence[Span]], NDArray[Any]]
"""A function that returns the cached encoder output of each span: (spans, ...)."""


class TemporalSampler(ABC):
    """A strategy that selects a segment's spans for an encoder, and pools their outputs."""

    @abstractmethod
    def sample_spans(self, segment: Segment, duration: float) -> list[Span]:
        """Return the spans to encode for `segment`, in a video of `duration` seconds."""

    def pool_rows(
        self,
        read_rows: RowReader,
        cached_spans: Collection[Span],
        segment: Segment,
        duration: float,
    ) -> NDArray[np.float32]:
        """Return the feature (channels,) of `segment`. `read_rows` can read `cached_spans`."""
        mean: NDArray[np.float32] = read_rows(self.sample_spans(segment, duration)).mean(
            0, dtype=np.float32
        )
        return mean

    def snap_to_grid(self) -> Self:
        """Return a sampler that selects only spans that a dense cache contains."""
        return self


@dataclass(frozen=True)
class ClipSampler(TemporalSampler):
    """The sampler of clips and detection windows for extraction, training and prediction."""

    clip_seconds: float
    views: int
    """Maximum number of scored views of a segment."""
    window: float
    """Duration in seconds of the detection window."""
    fps: float
    """Number of detection ticks per second."""
    cutoff: Cutoff | None = None

    @classmethod
    def from_run(cls, run: RunConfig, detections: DetectionsConfig | None = None) -> Self:
        """Return the sampler of `run`. `detections`, if given, replaces its detector settings."""
        settings = detections or run.detector or DetectionsConfig()
        return cls(run.clip_seconds, run.views, settings.window, settings.fps, Cutoff.from_run(run))

    def sample_view(self, segment: Segment, position: float, duration: float) -> View:
        """Return the view at `position` (0 to 1) in `segment`, in a video of `duration` seconds.

        If `segment` is shorter than `clip_seconds`, the clip is the whole segment.
        """
        if cutoff := self.cutoff:
            horizon = cutoff.get_horizon(segment)
            preceding_ticks = get_window_ticks(
                horizon - self.window / 2, self.window, self.fps, horizon
            )
            span = cutoff.get_latest_span(segment, self.clip_seconds)
            return View(span, preceding_ticks if horizon > 0 else range(0))
        start = segment.start
        stop = min(segment.stop, duration)
        if (excess_seconds := stop - start - self.clip_seconds) > 0:
            start += position * excess_seconds
            stop = start + self.clip_seconds
        window = get_window_ticks((start + stop) / 2, self.window, self.fps, duration)
        if segment.visible_span != UNBOUNDED:
            ticks = [tick for tick in window if segment.is_visible(tick / self.fps)]
            window = range(ticks[0], ticks[-1] + 1) if ticks else range(0)
        return View((start, stop), window)

    def list_positions(self, segment: Segment) -> list[float]:
        """Return up to `views` evenly spaced positions, at least a tenth of a clip apart."""
        excess_seconds = (
            0 if self.cutoff else max(segment.stop - segment.start - self.clip_seconds, 0)
        )
        view_count = min(
            self.views, 1 + math.floor(excess_seconds / (self.clip_seconds / 10) + _EPSILON)
        )
        return (
            [0.5] if view_count == 1 else [index / (view_count - 1) for index in range(view_count)]
        )

    def list_scored_views(self, segment: Segment, duration: float) -> list[View]:
        """Return the views at `list_positions`, for which a frozen backbone's output is cached."""
        return [
            self.sample_view(segment, position, duration)
            for position in self.list_positions(segment)
        ]

    def sample_spans(self, segment: Segment, duration: float) -> list[Span]:
        return [view.span for view in self.list_scored_views(segment, duration)]

    def get_tick_range(self, segment: Segment, duration: float) -> range:
        """Return the range of ticks that covers the window of every view of `segment`."""
        segment = segment._replace(visible_span=UNBOUNDED)
        first_window, last_window = (
            self.sample_view(segment, position, duration).window for position in (0, 1)
        )
        # A window shorter than the tick interval can use the tick before the earliest centre.
        is_window_below_tick_interval = self.window * self.fps < 1
        return range(max(first_window.start - is_window_below_tick_interval, 0), last_window.stop)


@dataclass(frozen=True)
class FrameSampler(TemporalSampler):
    """A sampler of single frames on a fixed grid, so that overlapping segments reuse frames."""

    fps: float
    context: float
    """Seconds before and after the segment whose frames are included."""
    cutoff: Cutoff | None = None
    clip_seconds: float = 0
    """Seconds before the `cutoff`, if there is one, that are sampled instead of the segment."""
    is_grid_only: bool = False
    """Whether only ticks are sampled, so that any span can be scored from a dense cache."""

    def sample_spans(self, segment: Segment, duration: float) -> list[Span]:
        """Return a zero-length span for each sampled frame.

        A segment between two ticks gets the frame at its centre or, if `is_grid_only`, a tick
        near it.
        """
        if not self.cutoff:
            start = segment.start - self.context
            stop = min(segment.stop, duration) + self.context
            centre = (start + stop) / 2
            nearest_time = get_window_ticks(centre, 1 / self.fps, self.fps, duration)[0] / self.fps
            times = self._list_grid_times(start, stop, duration) or [
                nearest_time if self.is_grid_only else centre
            ]
        elif (
            observed_span := self.cutoff.get_latest_span(segment, self.clip_seconds + self.context)
        ) == BLANK_SPAN:
            return [BLANK_SPAN]
        else:  # The last frame is the best predictor of the next action, so it is always sampled.
            times = sorted(
                {*self._list_grid_times(*observed_span, duration), observed_span[1] - 1 / FPS}
            )
        return [(time, time) for time in times]

    def pool_rows(
        self,
        read_rows: RowReader,
        cached_spans: Collection[Span],
        segment: Segment,
        duration: float,
    ) -> NDArray[np.float32]:
        """Return the mean over the frames of `segment` and of its visible context."""
        spans = self.sample_spans(segment, duration)
        visible_spans = [
            span
            for span in spans
            if segment.visible_span == UNBOUNDED or segment.is_visible(span[0])
        ]
        # The frame of a segment between two ticks is cached only if a branch has no context.
        visible_spans = visible_spans or [
            span
            for span in replace(self, context=0).sample_spans(segment, duration)
            if span in cached_spans
        ]
        mean: NDArray[np.float32] = read_rows(visible_spans or spans).mean(axis=0, dtype=np.float32)
        return mean if visible_spans else np.zeros_like(mean)

    def snap_to_grid(self) -> Self:
        return replace(self, is_grid_only=True)

    def _list_grid_times(self, start: float, stop: float, duration: float) -> list[float]:
        """Return the times in seconds of the ticks from `start` up to, but excluding, `stop`."""
        ticks = get_window_ticks((start + stop) / 2, stop - start, self.fps, duration)
        times = (tick / self.fps for tick in ticks)
        # The frame at `stop` is the first frame of the next action.
        return [time for time in times if start - _EPSILON <= time < stop - _FRAME_TOLERANCE]


@dataclass(frozen=True)
class GridSampler(TemporalSampler):
    """A sampler of only the frames at multiples of 1 / `fps` seconds, whatever the labels.

    Each frame represents the interval that is nearer to it than to any other frame.
    """

    fps: float
    context: float
    """Seconds before and after the segment whose intervals are included."""

    def sample_spans(self, segment: Segment, duration: float) -> list[Span]:
        """Return a zero-length span for each interval that overlaps `segment` or its context."""
        return [(time, time) for time in self._compute_overlaps(segment, duration)]

    def pool_rows(
        self,
        read_rows: RowReader,
        cached_spans: Collection[Span],
        segment: Segment,
        duration: float,
    ) -> NDArray[np.float32]:
        """Return the mean over the visible frames, weighted by the overlap of their intervals."""
        overlaps = self._compute_overlaps(segment, duration)
        weights = np.array(
            [seconds * segment.is_visible(time) for time, seconds in overlaps.items()], np.float32
        )
        rows = read_rows([(time, time) for time in overlaps])
        mean: NDArray[np.float32] = weights @ rows / max(weights.sum(), _EPSILON)
        return mean

    def _compute_overlaps(self, segment: Segment, duration: float) -> dict[float, float]:
        """Return the seconds of each interval within `segment` and its context, by frame time."""
        start = max(segment.start - self.context, 0)
        stop = min(segment.stop + self.context, duration)
        last_tick = max(math.ceil(duration * self.fps - _EPSILON) - 1, 0)
        start_tick = min(math.floor(start * self.fps + 0.5 + _EPSILON), last_tick)
        stop_tick = min(math.ceil(stop * self.fps + 0.5 - _EPSILON), last_tick + 1)
        overlaps = {}
        for tick in range(start_tick, max(stop_tick, start_tick + 1)):
            interval_stop = duration if tick == last_tick else (tick + 0.5) / self.fps
            overlap = min(stop, interval_stop) - max(start, (tick - 0.5) / self.fps)
            overlaps[tick / self.fps] = max(overlap, _FRAME_TOLERANCE)
        return overlaps


@dataclass(frozen=True)
class ChunkSampler(TemporalSampler):
    """A sampler of consecutive chunks of `seconds`, so that each frame is encoded once."""

    seconds: float
    cutoff: Cutoff | None = None

    def sample_spans(self, segment: Segment, duration: float) -> list[Span]:
        """Return the chunks that overlap `segment`. The video's last chunk can exceed its end."""
        if self.cutoff:  # A chunk of the grid would include frames after the cutoff.
            return [self.cutoff.get_latest_span(segment, self.seconds)]
        first_index = math.floor(segment.start / self.seconds)
        stop = max(
            math.ceil(min(segment.stop, duration) / self.seconds - _EPSILON), first_index + 1
        )
        return [
            (index * self.seconds, (index + 1) * self.seconds) for index in range(first_index, stop)
        ]

    def pool_rows(
        self,
        read_rows: RowReader,
        cached_spans: Collection[Span],
        segment: Segment,
        duration: float,
    ) -> NDArray[np.float32]:
        """Return the mean over the segment's steps, and its second half minus its first half."""
        spans = self.sample_spans(segment, duration)
        rows = read_rows(spans)  # (chunks, steps, width)
        steps = rows.reshape(-1, rows.shape[2])
        edges = np.arange(len(steps) + 1.0)
        if self.cutoff:
            start = 0.0
            stop = float(len(steps))
        else:
            origin = spans[0][0]
            step_rate = rows.shape[1] / self.seconds
            start, stop = (
                (time - origin) * step_rate for time in (segment.start, min(segment.stop, duration))
            )
        half_length = max(stop - start, _FRAME_TOLERANCE) / 2
        first_half, second_half = (
            np.diff(edges.clip(half_start, half_start + half_length)).astype(np.float32)
            @ steps
            / half_length
            for half_start in (start, start + half_length)
        )
        return np.concatenate([(first_half + second_half) / 2, second_half - first_half])


def create_sampler(run: RunConfig, spec: FeatureSpec) -> TemporalSampler:
    """Return the sampler for `spec`, which is one of `run.features`."""
    if spec.chunk:
        return ChunkSampler(spec.chunk, Cutoff.from_run(run))
    if spec.fps and spec.fixed_grid and run.anticipation is None:
        return GridSampler(spec.fps, spec.context)
    if spec.fps:
        return FrameSampler(spec.fps, spec.context, Cutoff.from_run(run), run.clip_seconds)
    return ClipSampler.from_run(run)


def sample_frame_times(span: Span, frame_count: int) -> NDArray[np.float64]:
    """Return the midpoints of `frame_count` equal intervals of `span`: (frame_count,)."""
    start, stop = span
    return start + (np.arange(frame_count, dtype=np.float64) + 0.5) * ((stop - start) / frame_count)


def get_window_ticks(centre: float, window: float, fps: float, horizon: float) -> range:
    """Return the ticks at rate `fps` within `window / 2` seconds of `centre`, before `horizon`.

    A window that contains no tick gets the preceding tick, so the range is never empty.
    """
    max_tick = max(math.ceil(horizon * fps - _EPSILON) - 1, 0)
    last_tick = min(math.floor((centre + window / 2) * fps + _EPSILON), max_tick)
    first_tick = max(math.ceil((centre - window / 2) * fps - _EPSILON), 0)
    return range(min(first_tick, last_tick), last_tick + 1)
