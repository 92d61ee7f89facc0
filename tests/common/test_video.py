import bisect
import multiprocessing
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.video.file import VideoFile
from epic_common.video.pixels import ACCURATE_SCALING, FrameConverter
from epic_common.video.reader import VideoReader, read_frames
from helpers.videos import draw_timestamp, read_timestamp, steady, texture, write_video

VFR_TIMES = np.cumsum([0, *np.random.default_rng(0).choice([0.01, 0.03, 0.05, 0.4], 80)]).tolist()
HEVC_OPTIONS = {
    "x265-params": "keyint=8:min-keyint=8:log-level=none:pools=none",
    "preset": "ultrafast",
}


def compute_expected_times(frame_times, query_times):
    """Return the time of the frame that is displayed at each of `query_times`."""
    return [
        round(frame_times[bisect.bisect_right(frame_times, time + 1e-6) - 1], 3)
        for time in query_times
    ]


def read_frame_timestamps(path, query_times):
    """Return the timestamp encoded in the frame that is read at each of `query_times`."""
    return [read_timestamp(frame) for frame in read_frames(path, query_times)]


@pytest.mark.parametrize("frame_rate", [30000 / 1001, 50, 60000 / 1001, 90])
def test_read_frames_returns_displayed_frame_at_any_frame_rate(tmp_path, frame_rate):
    times = steady(frame_rate, 7)
    query_times = [6.5, 0, 3.21, 0.5, 3.21, times[100], 6.99]
    assert read_frame_timestamps(
        write_video(tmp_path / "v.mp4", times), query_times
    ) == compute_expected_times(times, query_times)


def test_read_frames_does_not_drift_after_30_minutes(tmp_path):
    frame_rate = 60000 / 1001
    times = [index / frame_rate for index in [*range(0, 107_880, 240), *range(107_880, 108_000)]]
    query_times = [1800.0, 1800.5, 900.1]
    assert read_frame_timestamps(
        write_video(tmp_path / "v.mp4", times), query_times
    ) == compute_expected_times(times, query_times)


@pytest.fixture(
    scope="module",
    params=[
        ("v.mp4", {}),
        ("late.mp4", {"start": 2}),
        ("v.mkv", {"start": 2}),
        ("v.ts", {}),
        ("hevc.mp4", {"codec": "libx265", "options": HEVC_OPTIONS}),
        ("hevc.ts", {"codec": "libx265", "options": HEVC_OPTIONS}),
        ("b_frames.mkv", {"options": {"x264-params": "bframes=7:b-adapt=0:scenecut=0"}}),
        ("v.webm", {"codec": "libvpx"}),
        ("open_gop.mp4", {"options": {"x264-params": "open-gop=1:keyint=9:scenecut=0"}}),
    ],
    ids=lambda param: param[0],
)
def vfr_video(request, tmp_path_factory):
    file_name, options = request.param
    return write_video(tmp_path_factory.mktemp("video") / file_name, VFR_TIMES, **options)


@given(st.lists(st.integers(0, int(VFR_TIMES[-1] * 200)), min_size=1, max_size=4))
def test_read_frames_accepts_unordered_times(vfr_video, ticks):
    query_times = [tick / 200 for tick in ticks]
    assert read_frame_timestamps(vfr_video, query_times) == compute_expected_times(
        VFR_TIMES, query_times
    )


@pytest.mark.parametrize("name", ["v.mp4", "hevc.mp4", "v.mkv", "v.ts"])
@pytest.mark.parametrize("pause_index", [1, 2, 20, 37, 38, 39])
def test_duration_includes_long_pause(tmp_path, name, pause_index):
    times = [time + 5 * (index >= pause_index) for index, time in enumerate(steady(20, 2))]
    options = {"codec": "libx265", "options": HEVC_OPTIONS} if "hevc" in name else {}
    path = write_video(tmp_path / name, times, **options)
    for file in (VideoFile(path, enable_probing=False), VideoReader(path)):
        with file:
            file.check_complete()
            assert file.duration == pytest.approx(7, abs=0.2)
    assert read_frame_timestamps(path, [4, 6.96]) == compute_expected_times(times, [4, 6.96])


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_final_still_frame_is_not_reported_as_truncation(tmp_path, name):
    options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
    source = write_video(tmp_path / "source.mp4", steady(20, 1.9), options=options)
    with av.open(str(source)) as reader, av.open(str(tmp_path / name), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams[0])
        packets = [packet for packet in reader.demux() if packet.size]
        assert packets[-1].pts < max(packet.pts for packet in packets)
        packets[-1].duration = int(5 / packets[-1].time_base)
        for packet in packets:
            packet.stream = stream
            writer.mux(packet)
    assert read_frame_timestamps(tmp_path / name, [1, 6.5]) == [1, 1.85]


def test_read_frames_selects_main_stream_over_preview(tmp_path):
    with av.open(str(tmp_path / "v.mkv"), "w") as container:
        streams = [
            container.add_stream("libx264", 25, width=3 * size, height=2 * size)
            for size in (16, 32)
        ]
        for stream in streams:
            image = draw_timestamp(1, stream.cctx.height, stream.cctx.width)
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(image)), *stream.encode()])
    assert read_frames(tmp_path / "v.mkv", [0]).shape == (1, 64, 96, 3)


def test_rounded_matroska_timestamps_do_not_shift_frames(tmp_path):
    times = steady(30, 1)
    assert read_frame_timestamps(
        write_video(tmp_path / "v.mkv", times), times
    ) == compute_expected_times(times, times)


@pytest.mark.parametrize("degrees", [90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_read_frames_applies_display_matrix(tmp_path, degrees, is_mirrored):
    stored_image = texture(48, 80, grain=16)
    path = write_video(
        tmp_path / "v.mp4", [0, 0.1], lambda _: stored_image, rotation=(degrees, is_mirrored)
    )
    expected = np.rot90(stored_image, degrees // 90)[:, :: -1 if is_mirrored else 1]
    (frame,) = read_frames(path, [0])
    assert frame.shape == expected.shape
    assert np.abs(frame.astype(int) - expected).mean() < 5


@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
@pytest.mark.parametrize("colour_range", ["MPEG", "JPEG"])
@pytest.mark.parametrize(("size", "pixel_format"), [((48, 64), "yuv420p"), ((47, 65), "yuv444p")])
def test_read_frames_preserves_colours(tmp_path, matrix, colour_range, size, pixel_format):
    image = np.full((*size, 3), (200, 60, 30), np.uint8)
    path = write_video(
        tmp_path / "v.mp4",
        [0, 0.1],
        lambda _: image,
        colour_tags=(matrix, colour_range),
        pixel_format=pixel_format,
    )
    assert np.abs(read_frames(path, [0])[0].astype(int) - image).max() <= 3


def compute_hdr_signal(colour, transfer):
    """Convert a BT.709 `colour` to BT.2020 in 0-1, with white at 203 cd/m² (BT.2087, BT.2100)."""
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    linear_light = to_2020 @ (np.array(colour) / 255) ** 2.4
    if transfer == "bt709":
        return linear_light ** (1 / 2.4)
    if transfer == "smpte2084":
        power = (linear_light * 203 / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    display_light = linear_light * 203 / 1000
    scene_light = display_light * (display_light @ [0.2627, 0.678, 0.0593]) ** (1 / 1.2 - 1)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


def round_trip_hdr_colour(path, colour, transfer, extra_params=""):
    """Return the pixels (N, 3) that the detector and clip store read from a flat 10-bit video."""
    red, _, blue = signal = compute_hdr_signal(colour, transfer)
    luma = signal @ [0.2627, 0.678, 0.0593]
    levels = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    frame = av.VideoFrame(64, 48, "yuv420p10le")
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, np.uint16)[:] = round(level)
    tags = f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}:log-level=none:pools=none"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265", 30, {"x265-params": f"qp=0:{tags}{extra_params}"})
        stream.cctx.width = 64
        stream.cctx.height = 48
        stream.cctx.pix_fmt = "yuv420p10le"
        for index in range(5):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    with VideoReader(path) as reader:
        stored_frame = FrameConverter(reader.first_frame, 1.5).to_yuv(reader.first_frame, 48, 24)
    reformat_options = {
        "src_colorspace": "ITU709",
        "interpolation": Interpolation.BILINEAR | ACCURATE_SCALING,
    }
    images = read_frames(path, [0]), stored_frame.to_ndarray(format="rgb24", **reformat_options)
    return np.concatenate([image.reshape(-1, 3) for image in images]).astype(int)


MASTERING_METADATA = (
    ":master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,1)"
)


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084", "bt709"])
@pytest.mark.parametrize("metadata", ["", MASTERING_METADATA], ids=["bare", "mastered"])
@pytest.mark.parametrize("colour", [(190, 110, 70), (40, 60, 150)])
def test_hdr_and_wide_gamut_colours_map_to_bt709(tmp_path, transfer, metadata, colour):
    assert (
        np.abs(round_trip_hdr_colour(tmp_path / "v.mp4", colour, transfer, metadata) - colour).max()
        <= 3
    )


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_tone_mapping_does_not_clip_highlights(tmp_path, transfer):
    grey_levels = [
        round_trip_hdr_colour(tmp_path / "v.mp4", [level] * 3, transfer).mean()
        for level in (255, 320, 480)
    ]
    assert grey_levels[0] > 220
    assert np.diff([*grey_levels, 255]).min() > 4


@pytest.mark.parametrize("name", ["index_last.mp4", "index_first.mp4", "v.mkv"])
def test_truncated_video_error_names_file(tmp_path, name):
    options = {"movflags": "faststart"} if "first" in name else None
    path = write_video(tmp_path / name, steady(30, 8), container_options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(EpicError, match=rf"{name}.*truncated"):
        read_frames(path, [7.5])
    with pytest.raises(EpicError, match=rf"{name}.*truncated"), VideoReader(path) as reader:
        reader.check_complete()


def test_check_complete_accepts_complete_video(vfr_video):
    with VideoReader(vfr_video) as reader:
        reader.check_complete()
        (frame,) = reader.read_frames_at([1])
    assert [read_timestamp(frame.to_ndarray(format="rgb24"))] == compute_expected_times(
        VFR_TIMES, [1]
    )


@pytest.mark.parametrize("thread_count", [1, 3])
def test_unrequested_non_reference_frames_are_not_decoded(tmp_path, thread_count, monkeypatch):
    times = steady(60, 2)
    options = {"x264-params": "bframes=3:b-adapt=0:b-pyramid=none:scenecut=0"}
    decoded_frames = []
    decode = VideoReader._decode_frames
    monkeypatch.setattr(
        VideoReader,
        "_decode_frames",
        lambda self: (decoded_frames.append(frame) or frame for frame in decode(self)),
    )
    query_times = [0.02, 0.5, 0.52, 1.04, 1.99]
    with VideoReader(
        write_video(tmp_path / "v.mp4", times, options=options), thread_count
    ) as reader:
        actual = [
            read_timestamp(frame.to_ndarray(format="rgb24"))
            for frame in reader.read_frames_at(query_times)
        ]
    assert actual == compute_expected_times(times, query_times)
    assert len(decoded_frames) < len(times) / 2


def write_cfr_video(path, codec, images, options=None, audio_seconds=0, **settings):
    """Write `images` at a constant 25 fps, for containers that support no fine time base."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options or {})
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.bit_rate = 2_000_000
        for name, value in settings.items():
            setattr(stream.cctx, name, value)
        audio = audio_seconds and container.add_stream("wmav2", 8000, layout="mono", bit_rate=32000)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode(None))
        if audio:
            frame = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio_seconds), "f4"), "fltp", "mono"
            )
            frame.sample_rate = 8000
            frame.pts = 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("h264.avi", "libx264", {"options": {"g": "20", "x264-params": "b-adapt=0:scenecut=0"}}),
        ("xvid.avi", "mpeg4", {"options": {"bf": "2", "sc_threshold": "1000000000"}}),
        ("plain.avi", "mpeg4", {}),
        ("v.mpg", "mpeg2video", {"options": {"bf": "2"}}),
        ("v.flv", "libx264", {}),
        ("longer_sound.wmv", "wmv2", {"audio_seconds": 8}),
    ],
)
def test_read_frames_supports_legacy_containers(tmp_path, name, codec, settings):
    times = steady(25, 6)
    path = write_cfr_video(
        tmp_path / name, codec, [draw_timestamp(time) for time in times], **settings
    )
    for query_times in (times, [5.99], [2.5, 5.1]):
        assert read_frame_timestamps(path, query_times) == compute_expected_times(
            times, query_times
        )
    with VideoReader(path) as reader:
        reader.check_complete()
        assert reader.duration == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(4, 3), 128), (Fraction(81, 80), 96)])
def test_pixel_aspect_is_corrected_unless_nearly_square(tmp_path, aspect, width):
    path = write_cfr_video(
        tmp_path / "v.mp4", "libx264", [draw_timestamp(1)], sample_aspect_ratio=aspect
    )
    (frame,) = read_frames(path, [0])
    assert (frame.shape, read_timestamp(frame)) == ((64, width, 3), 1)


def test_interlaced_video_has_no_combing(tmp_path):
    fields = np.full((64, 96, 3), 200, np.uint8)
    fields[1::2] = 40
    path = write_cfr_video(
        tmp_path / "v.ts", "libx264", [fields] * 5, {"x264-params": "interlaced=1:tff=1"}
    )
    (frame,) = read_frames(path, [0.1])
    assert frame.shape == fields.shape
    assert np.abs(frame.astype(int) - 200).max() <= 4


@pytest.mark.parametrize(("matrix", "message"), [(3, None), (8, "colours cannot be converted")])
def test_unusual_colour_matrix_is_converted_or_reported(tmp_path, matrix, message):
    path = write_cfr_video(tmp_path / "v.mp4", "libx264", [draw_timestamp(1)], colorspace=matrix)
    if message:
        with pytest.raises(EpicError, match=message):
            read_frames(path, [0])
    else:
        assert read_frame_timestamps(path, [0]) == [1]


def test_read_frames_rejects_timestamp_reset_and_aspect_change(tmp_path):
    def concatenate_videos(*specs):
        contents = [write_video(tmp_path / "part.ts", **spec).read_bytes() for spec in specs]
        (tmp_path / "v.ts").write_bytes(b"".join(contents))
        return tmp_path / "v.ts"

    landscape_spec = {"times": steady(25, 1), "start": 1}
    with pytest.raises(EpicError, match="decreasing timestamps"):
        read_frames(
            concatenate_videos(landscape_spec, landscape_spec | {"times": steady(25, 3)}), [0, 1.5]
        )
    portrait_spec = landscape_spec | {
        "start": 2,
        "draw_image": lambda time: draw_timestamp(time, 96, 64),
    }
    with pytest.raises(EpicError, match="aspect ratio changes mid-stream, to 64×96"):
        read_frames(concatenate_videos(landscape_spec, portrait_spec), [0, 1.5])


@pytest.mark.parametrize("damaged_count", [1, 30])
def test_one_damaged_frame_warns_and_many_raise(tmp_path, caplog, damaged_count):
    times = steady(30, 3)
    path = write_video(tmp_path / "v.mp4", times, options={"g": "1"})
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    video_bytes = bytearray(path.read_bytes())
    for offset in offsets[30 : 30 + damaged_count]:
        video_bytes[offset : offset + 8] = b"\xff" * 8
    path.write_bytes(video_bytes)
    assert read_frame_timestamps(path, [0, 2]) == [0, 2]  # A seek skips the damaged frames.
    query_times = [round(0.1 + step / 5, 1) for step in range(11)]
    if damaged_count == 1:
        assert read_frame_timestamps(path, query_times) == query_times
        assert "has a damaged frame near 1." in caplog.text
    else:
        with pytest.raises(EpicError, match="is damaged"):
            read_frames(path, query_times)


def test_non_video_file_error_names_file_and_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("hello")
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    expected_messages = {
        "empty": "is empty",
        "text": "is not a video",
        "sound": "no video stream",
        "gone": "no such",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(EpicError, match=rf"{name}\.mp4.*{expected_message}"):
            read_frames(tmp_path / f"{name}.mp4", [0])


@pytest.mark.parametrize("time", [-0.1, 11, float("nan")])
def test_read_frames_rejects_out_of_range_time(tmp_path, time):
    with pytest.raises(EpicError, match=r"its duration is 1\.00 s"):
        read_frames(write_video(tmp_path / "v.mp4", steady(30, 1)), [0, time])


def test_read_frames_returns_empty_array_for_empty_times(tmp_path):
    frames = read_frames(write_video(tmp_path / "v.mp4", [0]), [])
    assert frames.shape == (0, *draw_timestamp(0).shape)


def test_read_frames_does_not_deadlock_in_forked_child(tmp_path):
    path = write_video(tmp_path / "v.mp4", steady(30, 1))
    expected = read_frames(path, [0.5])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(
            pool.apply_async(read_frames, (path, [0.5])).get(30), expected
        )
