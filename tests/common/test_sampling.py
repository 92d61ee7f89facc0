import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.sampling import ClipSampler, GridSampler, get_window_ticks, sample_frame_times
from epic_common.segments import Segment

CLIP_SECONDS = 64 / 30
SAMPLER = ClipSampler(CLIP_SECONDS, views=5, window=6, fps=2)


def create_segment(start, stop):
    return Segment("", "", "", start, stop, None, None)


def create_time_strategy(min_seconds, max_seconds):
    """Return a Hypothesis strategy for times in this range that are multiples of 0.01 s."""
    return st.integers(round(min_seconds * 100), round(max_seconds * 100)).map(
        lambda centiseconds: centiseconds / 100
    )


@pytest.mark.parametrize("frame_count", [1, 5, 63])
def test_short_segment_is_one_clip_with_repeated_frames(frame_count):
    span = SAMPLER.sample_view(create_segment(10, 10 + frame_count / 30), 0.8, 100).span
    frame_indices = np.floor(sample_frame_times(span, 64) * 30).astype(int)
    assert set(frame_indices) == set(range(300, 300 + frame_count))
    assert np.ptp(np.bincount(frame_indices - 300)) <= 1
    assert SAMPLER.list_positions(create_segment(*span)) == [0.5]


def test_views_of_long_segment_are_evenly_spaced():
    spans = [view.span for view in SAMPLER.list_scored_views(create_segment(5, 205), 300)]
    np.testing.assert_allclose([start for start, _ in spans], np.linspace(5, 205 - CLIP_SECONDS, 5))
    np.testing.assert_allclose(np.diff(sample_frame_times(spans[1], 64)), 1 / 30)


@given(
    create_time_strategy(0, 20),
    create_time_strategy(1, 8),
    st.sampled_from([1, 2, 3, 7.5]),
    create_time_strategy(20, 21),
)
def test_get_window_ticks_returns_ticks_inside_window(centre, window, fps, duration):
    grid = [tick for tick in range(200) if tick / fps < duration - 1e-9]
    expected = [tick for tick in grid if abs(tick / fps - centre) <= window / 2 + 1e-9]
    assert list(get_window_ticks(centre, window, fps, duration)) == (expected or grid[-1:])


@given(
    create_time_strategy(0, 10),
    create_time_strategy(0.01, 10),
    st.floats(0, 1),
    create_time_strategy(0.01, 6),
    st.sampled_from([0.5, 2, 3]),
    create_time_strategy(0, 1),
)
def test_tick_range_covers_window_of_every_view(
    start, segment_seconds, position, window, fps, trailing_seconds
):
    stop = start + segment_seconds
    duration = start + segment_seconds + trailing_seconds
    sampler = ClipSampler(CLIP_SECONDS, 1, window, fps)
    segment = create_segment(start, stop)
    view = sampler.sample_view(segment, position, duration)
    assert len(view.window) > 0
    assert set(view.window) <= set(sampler.get_tick_range(segment, duration))
    assert max(view.span[1] - 1e-9, view.window[-1] / fps) <= duration


@given(
    st.integers(1, 200),
    st.integers(0, 199),
    st.integers(1, 99),
    st.sampled_from([0.4, 0.5, 2]),
    st.integers(0, 3),
)
def test_grid_sampler_averages_the_nearest_frame_over_time(tenths, start, length, fps, context):
    duration = tenths / 10
    segment = Segment("", "v", "", start % tenths / 10, (start % tenths + length) / 10, None, None)
    sampler = GridSampler(fps, context)
    whole_video = segment._replace(start=0, stop=duration)
    frame_times = np.array([tick / fps for tick in range(50) if tick / fps < duration])
    assert sampler.sample_spans(whole_video, duration) == [(time, time) for time in frame_times]
    (actual,) = sampler.pool_rows(lambda spans: np.array(spans)[:, :1], (), segment, duration)
    times = np.arange(0.005, duration, 0.01)
    times = times[(times > segment.start - context) & (times < segment.stop + context)]
    expected = frame_times[abs(times[:, None] - frame_times).argmin(axis=1)].mean()
    assert actual == pytest.approx(expected, abs=1e-3)


def test_grid_sampler_excludes_the_frames_of_another_split():
    segment = Segment("", "v", "", 4, 6, None, None, visible_span=(3.5, 7))
    (mean_time,) = GridSampler(0.5, 4).pool_rows(
        lambda spans: np.array(spans)[:, :1], (), segment, 20
    )
    assert mean_time == 5
