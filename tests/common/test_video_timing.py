"""Video timestamps and durations. Each frame encodes its time, which is the test oracle."""

import itertools
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.video.file import VideoFile
from epic_common.video.packets import reorder_timestamps
from epic_common.video.reader import VideoReader, read_frames
from helpers.exports import create_region, format_label_studio_json
from helpers.labels import list_rows, load_labels, write_file
from helpers.videos import draw_timestamp, read_timestamp, steady, write_video

TIMES = steady(25, 4)
X264_PARAMS = "keyint=20:scenecut=0:b-adapt=0:bframes=3:repeat-headers=1"
X265_PARAMS = "keyint=20:scenecut=0:b-adapt=0:bframes=3:log-level=none:pools=none"
MPEG_OPTIONS = {"bf": "2", "g": "15", "sc_threshold": "1000000000"}
CODECS = {
    "h264": ("libx264", {"x264-params": X264_PARAMS}),
    "h264-open": ("libx264", {"x264-params": f"{X264_PARAMS}:open-gop=1"}),
    "h264-plain": ("libx264", {"bf": "0", "g": "20"}),
    "hevc": ("libx265", {"x265-params": X265_PARAMS, "preset": "ultrafast"}),
    "mpeg4": ("mpeg4", MPEG_OPTIONS),
    "mpeg2": ("mpeg2video", MPEG_OPTIONS),
    "vp8": ("libvpx", {"g": "20"}),
}
FRAGMENTED_MP4 = {"movflags": "frag_keyframe+empty_moov"}


def encode_video(
    path, codec="h264", edit_packets=None, audio_seconds=None, options=None, times=TIMES
):
    """Write a 25 fps video with `audio_seconds` of silence from time 0, and return `path`.

    `edit_packets` transforms the list of video packets, whose timestamps are in frames.
    """
    encoder_name, encoder_options = CODECS[codec]
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(encoder_name, 25, dict(encoder_options), width=96, height=64)
        stream.cctx.bit_rate = 400_000
        stream.cctx.thread_count = 1
        audio = audio_seconds and container.add_stream("aac", 48000, layout="mono")
        packets = []
        for time in times:
            frame = av.VideoFrame.from_ndarray(draw_timestamp(time), "rgb24")
            frame.pts = round(time * 25)
            frame.time_base = Fraction(1, 25)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        for packet in packets:
            packet.duration = 1
        packets = list(edit_packets(packets)) if edit_packets else packets
        if audio:
            silence = np.zeros((1, 48000 * audio_seconds), "f4")
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate = 48000
            frame.pts = 0
            packets += [*audio.encode(frame), *audio.encode(None)]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def create_timestamp_shift(frame_offset, is_decoding_order=False, skip_count=0):
    """Return a function that drops `skip_count` packets and shifts the rest by `frame_offset`."""

    def edit_packets(packets):
        for packet in packets[skip_count:]:
            packet.pts = (packet.dts if is_decoding_order else packet.pts) + frame_offset
            packet.dts += frame_offset
            yield packet

    return edit_packets


def read_frame_timestamps(path, times, **options):
    with VideoReader(path, **options) as reader:
        return [
            read_timestamp(frame.to_ndarray(format="rgb24"))
            for frame in reader.read_frames_at(times)
        ]


def assert_video_timing(path, times, duration, start_offset=None):
    """Assert that `VideoFile` and `VideoReader` report `times`, and that all reads are exact."""
    relative_times = np.subtract(times, times[0])
    with VideoFile(path, enable_probing=False) as file, VideoReader(path) as reader:
        assert (file.duration, file.start_offset) == (reader.duration, reader.start_offset)
        for video in (file, reader):
            video.check_complete()
            np.testing.assert_allclose(video.read_frame_times(), relative_times, atol=1e-3)
    assert file.duration == pytest.approx(duration, abs=2e-3)
    assert start_offset is None or file.start_offset == pytest.approx(start_offset, abs=0.03)
    query_times = (relative_times + 0.01).tolist()
    assert read_frame_timestamps(path, query_times, thread_count=1) == times
    assert read_frame_timestamps(path, query_times[2::7], thread_count=3) == times[2::7]
    for index in (*range(36, 47), len(times) - 1):
        assert read_frame_timestamps(
            path, [query_times[index]], thread_count=1, seek_threshold=0
        ) == [times[index]]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *(
            (f"v.{suffix}", "h264-open", None)
            for suffix in ("mp4", "mkv", "ts", "flv", "avi", "asf")
        ),
        *((f"v.{suffix}", "mpeg4", None) for suffix in ("mov", "avi", "asf", "mpg")),
        *(("v.mpg", codec, None) for codec in ("mpeg2", "h264")),
        ("v.asf", "h264-plain", None),
        ("v.mp4", "h264-plain", None),
        ("v.mp4", "hevc", FRAGMENTED_MP4),
        ("v.webm", "vp8", {"live": "1"}),
    ],
)
def test_frame_times_are_correct_in_every_container(tmp_path, name, codec, options):
    assert_video_timing(
        encode_video(tmp_path / name, codec, options=options), TIMES, 4, start_offset=0
    )


@pytest.mark.parametrize("codec", ["h264", "h264-open", "hevc", "mpeg4", "mpeg2"])
@pytest.mark.parametrize(
    ("name", "start"), [("v.mp4", 2), ("from_raw.mp4", 0), ("v.mkv", 2), ("v.ts", 2)]
)
def test_timestamps_in_decoding_order_are_corrected(tmp_path, codec, name, start):
    assert_video_timing(
        encode_video(tmp_path / name, codec, create_timestamp_shift(start, True)), TIMES, 4
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.avi"])
@pytest.mark.parametrize("is_decoding_order", [False, True])
def test_variable_frame_rate_preserves_pauses(tmp_path, name, is_decoding_order):
    times = [time for index, time in enumerate(TIMES) if not 30 < index < 45 and index != 60]
    path = encode_video(
        tmp_path / name, edit_packets=create_timestamp_shift(2, is_decoding_order), times=times
    )
    assert_video_timing(path, times, 4)


@pytest.mark.parametrize("is_decoding_order", [False, True])
def test_video_trimmed_at_open_gop_starts_at_keyframe(tmp_path, is_decoding_order):
    def edit_packets(packets):
        keyframe_index = next(
            index for index, packet in enumerate(packets) if index and packet.is_keyframe
        )
        assert packets[keyframe_index + 1].pts < packets[keyframe_index].pts == 15
        return create_timestamp_shift(0, is_decoding_order, skip_count=keyframe_index)(packets)

    assert_video_timing(encode_video(tmp_path / "v.mkv", "mpeg2", edit_packets), TIMES[15:], 3.4)


@pytest.mark.parametrize("codec", ["h264", "h264-plain", "hevc", "mpeg4", "mpeg2"])
def test_edit_list_excludes_frames(tmp_path, codec):
    assert_video_timing(
        encode_video(tmp_path / "v.mp4", codec, create_timestamp_shift(-7)),
        TIMES[7:],
        3.72,
        start_offset=0,
    )


@pytest.mark.parametrize(
    ("codec", "keyframe_index"), [("h264", 20), ("h264-plain", 20), ("mpeg4", 15)]
)
def test_packets_before_first_keyframe_count_as_start_offset(tmp_path, codec, keyframe_index):
    path = encode_video(
        tmp_path / "v.mp4", codec, create_timestamp_shift(0, skip_count=4), audio_seconds=4
    )
    assert_video_timing(
        path, TIMES[keyframe_index:], 4 - keyframe_index / 25, start_offset=keyframe_index / 25
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts", "v.flv"])
def test_player_clock_starts_with_audio_stream(tmp_path, name):
    path = encode_video(tmp_path / name, edit_packets=create_timestamp_shift(40), audio_seconds=7)
    assert_video_timing(path, TIMES, 4, start_offset=1.6)
    with VideoReader(path, clock="player") as reader, VideoFile(path, clock="player") as file:
        offset = reader.start_offset
        assert reader.get_frame_time(reader.first_frame) == offset == file.start_offset
        assert reader.duration == file.duration == pytest.approx(4 + offset)
        np.testing.assert_allclose(file.read_frame_times(), np.add(TIMES, offset), atol=1e-3)
    query_times = [0, 1, offset, offset + 0.05, offset + 3.97]
    assert read_frame_timestamps(path, query_times, clock="player") == [0, 0, 0, 0.04, 3.96]
    assert read_timestamp(read_frames(path, [1])[0]) == 1


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts"])
def test_audio_encoder_delay_is_not_a_start_offset(tmp_path, name):
    with VideoFile(encode_video(tmp_path / name, audio_seconds=4)) as file:
        assert file.start_offset == 0


def overwrite_header_duration(video_bytes, suffix, duration_seconds):
    if suffix == ".mkv":
        video_bytes[:], match_count = re.subn(
            rb"00:00:0[46]\.", b"00:00:%02d." % duration_seconds, video_bytes
        )
        assert match_count == 1
        struct.pack_into(
            ">d", video_bytes, video_bytes.index(b"\x44\x89\x88") + 3, duration_seconds * 1000
        )
    elif suffix == ".avi":
        struct.pack_into("<I", video_bytes, video_bytes.index(b"strh") + 40, duration_seconds * 25)
        struct.pack_into("<I", video_bytes, video_bytes.index(b"avih") + 24, duration_seconds * 25)
    elif suffix == ".flv":
        struct.pack_into(">d", video_bytes, video_bytes.index(b"duration") + 9, duration_seconds)
    else:
        timescale, _ = struct.unpack_from(
            ">II", video_bytes, offset := video_bytes.index(b"mdhd") + 16
        )
        struct.pack_into(">I", video_bytes, offset + 4, duration_seconds * timescale)


@pytest.mark.parametrize("seconds", [1, 3, 5, 40])
@pytest.mark.parametrize(
    ("name", "start"), [("v.mkv", 0), ("v.mkv", 50), ("v.avi", 0), ("v.flv", 0), ("v.mp4", 0)]
)
def test_duration_ignores_incorrect_header(tmp_path, name, start, seconds):
    path = encode_video(tmp_path / name, "h264-plain", create_timestamp_shift(start))
    overwrite_header_duration(video_bytes := bytearray(path.read_bytes()), path.suffix, seconds)
    path.write_bytes(video_bytes)
    assert_video_timing(path, TIMES, 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.mp4", FRAGMENTED_MP4),
        ("v.mp4", {"movflags": "dash+global_sidx"}),
        ("v.mkv", None),
        ("v.mkv", {"live": "1"}),
        ("v.avi", None),
        ("v.flv", None),
        ("v.asf", None),
    ],
)
@pytest.mark.parametrize("is_padded", [False, True], ids=["short", "zeros"])
def test_truncation_is_detected_in_every_container(tmp_path, name, options, is_padded):
    path = encode_video(tmp_path / name, "h264-plain", options=options, times=steady(25, 12))
    with av.open(str(path)) as container:
        packet = [packet for packet in container.demux() if packet.size][150]
    video_bytes = path.read_bytes()
    byte_count = packet.pos + 9
    path.write_bytes(video_bytes[:byte_count] + bytes((len(video_bytes) - byte_count) * is_padded))
    for video_class in (VideoFile, VideoReader):
        with pytest.raises(EpicError, match="is truncated"), video_class(path) as video:
            video.check_complete()
    with pytest.raises(EpicError, match="truncated"):
        read_frames(path, [11])


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.ts"])
def test_open_reads_only_first_and_last_packets(tmp_path, name, monkeypatch):
    path = encode_video(tmp_path / name, times=steady(25, 60))
    packets = []
    read_packets = VideoFile._read_raw_packets
    monkeypatch.setattr(
        VideoFile,
        "_read_raw_packets",
        lambda self: (packets.append(packet) or packet for packet in read_packets(self)),
    )
    with VideoFile(path) as file:
        file.check_complete()
        if name in ("v.mp4", "v.avi"):  # Their index lists every frame.
            assert len(file.read_frame_times()) == 1500
    assert len(packets) < 300


@pytest.mark.parametrize("name", ["v.mov", "v.mkv"])
@pytest.mark.parametrize("timecode", [None, "01:02:03:04"])
def test_start_timecode_is_read_from_metadata(tmp_path, name, timecode):
    with av.open(str(tmp_path / name), "w") as container:
        container.metadata.update({"timecode": timecode} if timecode else {})
        stream = container.add_stream("libx264", 25, width=96, height=64)
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(draw_timestamp(0))), *stream.encode()]
        )
    with VideoFile(tmp_path / name) as file:
        assert file.timecode == timecode


@given(st.lists(st.integers(0, 16), min_size=1, max_size=6), st.integers(0, 8))
def test_reorder_timestamps_sorts_any_b_frame_pattern(b_frame_counts, latency):
    # Packet indices in display order: a run of B-frames, then their reference frame.
    order = [0]
    for b_frame_count in b_frame_counts:
        order += [*range(len(order) + 1, len(order) + b_frame_count + 1), len(order)]
    frames = [av.VideoFrame(2, 2) for _ in order]
    for frame, packet_index in zip(frames, order, strict=True):
        frame.pts = packet_index
    outputs = [[]] * (latency + 1) + [[frame] for frame in frames]
    result = list(reorder_timestamps(itertools.zip_longest(range(len(order)), outputs)))
    assert [(id(frame), frame.pts) for frame in result] == [
        (id(frame), index) for index, frame in enumerate(frames)
    ]


@pytest.mark.parametrize(
    "times", [None, "1", b"1", ["0.5"], [None], [[0, 1]], [[0], [0, 1]], [True], {0: 1}, [1j], len]
)
def test_read_frames_rejects_non_numeric_times(tmp_path, times):
    with pytest.raises(EpicError, match="`times` must be a list of seconds"):
        read_frames(write_video(tmp_path / "v.mp4", [0]), times)


@pytest.mark.parametrize("times", [1, np.float32(1), (1,), range(1, 2), [Fraction(1)], iter([1])])
def test_read_frames_accepts_scalars_and_iterables(tmp_path, times):
    (frame,) = read_frames(str(write_video(tmp_path / "v.mp4", TIMES[:30])), times)
    assert read_timestamp(frame) == 1


@pytest.mark.parametrize("path", [None, 3, ["v.mp4"], "", "a\0b", "v" * 5000], ids=range(6))
def test_read_frames_rejects_invalid_path(path):
    with pytest.raises(EpicError, match=r"must be a video file's path|no such file"):
        read_frames(path, [0])


@pytest.mark.parametrize(
    ("times", "seek_threshold", "max_decoded"), [([0.1, 1.7], 2, 10), ([0.9, 1.5], 0.3, 20)]
)
def test_reader_seeks_only_if_it_skips_frames(
    tmp_path, monkeypatch, times, seek_threshold, max_decoded
):
    """Key frames are 0.8 s apart, and each requested time also decodes the following frame."""
    timestamps = []
    decode = VideoReader._decode_frames

    def decode_and_record(reader):
        for frame in decode(reader):
            timestamps.append(frame.pts)
            yield frame

    path = encode_video(tmp_path / "v.mp4", "h264")
    monkeypatch.setattr(VideoReader, "_decode_frames", decode_and_record)
    actual = read_frame_timestamps(path, times, thread_count=1, seek_threshold=seek_threshold)
    assert actual == pytest.approx(np.subtract(times, 0.02))
    assert len(timestamps) <= max_decoded


@pytest.mark.parametrize(("clock_name", "start"), [("player", 3), ("first-frame", 1.4)])
def test_label_studio_frame_numbers_use_player_clock(tmp_path, clock_name, start):
    (tmp_path / "videos").mkdir()
    encode_video(
        tmp_path / "videos/day 1.mp4", edit_packets=create_timestamp_shift(40), audio_seconds=7
    )
    write_file(
        tmp_path,
        "a.json",
        format_label_studio_json({"result": [create_region("action", 76, 100, "lift")]}),
    )
    dataset = load_labels(tmp_path, splits={"train": "a.json"}, frame_rate=25, clock=clock_name)
    assert list_rows(dataset)[0][1:3] == pytest.approx((start, start + 1), abs=0.03)
