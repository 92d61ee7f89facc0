"""Label times that depend on the video: frames, timecodes, entire clips and the player clock."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.video import read_frames
from epic_manifests.dataset import load_dataset
from epic_manifests.timestamps import parse_timecode
from epic_manifests.video_metadata import _convert_timecode
from helpers.labels import TIME_HEADER, list_rows, load_labels, write_file
from helpers.videos import read_timestamp, steady, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")

FRAME_HEADER = "video,start_frame,stop_frame,verb"


def test_frame_numbers_use_actual_times_at_variable_frame_rate(tmp_path):
    times = np.cumsum([0, *np.random.default_rng(0).choice([0.02, 0.04, 0.2], 59)]).tolist()
    write_video(tmp_path / "videos/a.mp4", times)
    actual = list_rows(load_labels(tmp_path, f"{FRAME_HEADER}\na,0,17,x\na,30,30,x\na,41,59,x"))
    expected = [(times[start], times[stop]) for start, stop in [(0, 17), (30, 31), (41, 59)]]
    np.testing.assert_allclose([row[1:3] for row in actual], expected, atol=1e-4)
    assert list_rows(load_labels(tmp_path, f"{FRAME_HEADER}\na,10,25,x", frame_rate=10))[0][
        1:3
    ] == (1, 2.5)


@given(st.integers(0, 200_000), st.sampled_from([30, 60]))
def test_drop_frame_timecode_matches_frame_count(frame_index, nominal_rate):
    remainder = frame_index
    minute = 0
    while remainder >= (
        minute_frames := 60 * nominal_rate - (nominal_rate // 15 if minute % 10 else 0)
    ):
        remainder = remainder - minute_frames
        minute = minute + 1
    second, frame = divmod(remainder + 60 * nominal_rate - minute_frames, nominal_rate)
    timecode = parse_timecode(f"{minute // 60:02}:{minute % 60:02}:{second:02};{frame:02}")
    assert _convert_timecode(timecode, nominal_rate / 1.001) == pytest.approx(
        frame_index * 1.001 / nominal_rate
    )


def remux_video(source_path, target_path, timecode=None, delay=0):
    """Move the video stream of `source_path` to `target_path`, and delete `source_path`.

    `timecode` sets the start timecode. With `delay`, the video starts that many seconds after an
    audio stream.
    """
    with av.open(str(source_path)) as reader, av.open(str(target_path), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        if timecode:
            writer.metadata["timecode"] = timecode
        if delay:
            audio = writer.add_stream("aac", 8000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
            frame.sample_rate = 8000
            frame.pts = 0
            frame.time_base = Fraction(1, 8000)
            writer.mux([*audio.encode(frame), *audio.encode(None)])
        for packet in (packet for packet in reader.demux() if packet.size):
            shift = round(delay / packet.time_base)
            packet.stream = stream
            packet.pts = packet.pts + shift
            packet.dts = packet.dts + shift
            writer.mux(packet)
    source_path.unlink()


def test_timecodes_are_relative_to_video_start_timecode(tmp_path):
    write_video(tmp_path / "videos/a.mp4", steady(25, 4))
    remux_video(
        write_video(tmp_path / "b.mp4", steady(25, 4)), tmp_path / "videos/b.mkv", "10:00:00:05"
    )
    table = f"{TIME_HEADER},verb\na,00:00:01:05,00:00:02:24,x\nb,10:00:01:10,10:00:03:04,x"
    assert [row[1:3] for row in list_rows(load_labels(tmp_path, table))] == [(1.2, 2.96)] * 2
    offset_table = f"{TIME_HEADER},verb\na,01:00:01:05,01:00:02:24,x"
    with pytest.raises(EpicError, match=r"line 2: a: the timecodes are outside.*timecode_start"):
        load_labels(tmp_path, offset_table)
    assert list_rows(load_labels(tmp_path, offset_table, timecode_start="01:00:00:00"))[0][1:3] == (
        1.2,
        2.96,
    )
    with pytest.raises(EpicError, match=r"frame field is 29, but the frame rate is 25.*frame_rate"):
        load_labels(tmp_path, f"{TIME_HEADER},verb\na,00:00:01:29,00:00:02:00,x")


def test_times_without_hours_are_rejected_for_video_over_one_hour(tmp_path):
    write_video(tmp_path / "videos/long.mp4", steady(0.01, 4000))
    write_video(tmp_path / "videos/short.mp4", steady(0.01, 3000))
    table = f"{TIME_HEADER},verb\nlong,10:00.0,10:02.0,x\nlong,00:03.5,00:05.2,x"
    with pytest.raises(EpicError, match=r"line 2: long is longer than an hour.*mm:ss.0"):
        load_labels(tmp_path, table)
    assert list_rows(load_labels(tmp_path, table.replace("long", "short")))[0][1] == 600
    assert list_rows(load_labels(tmp_path, table.replace(",00:0", ",1:00:0")))[1][1] == 3603.5


def test_entire_video_clips_load_from_table_or_class_directories(tmp_path):
    write_video(tmp_path / "videos/cut onion/1.mp4", steady(25, 2))
    write_video(tmp_path / "videos/wash pan/1.mp4", steady(25, 1))
    expected = [("cut onion/1", 0, 2, "cut", "onion"), ("wash pan/1", 0, 1, "wash", "pan")]
    assert list_rows(load_labels(tmp_path, splits={"train": "videos"})) == expected
    table = "path,label\ncut onion/1.mp4,cut onion\nwash pan\\1.mp4,wash pan"
    assert list_rows(load_labels(tmp_path, table)) == expected
    write_video(tmp_path / "videos/stray.mp4", steady(25, 1))
    with pytest.raises(EpicError, match=r"Invalid paths: stray\.mp4"):
        load_labels(tmp_path, splits={"train": "videos"})


def test_table_file_name_identifies_video(tmp_path):
    write_video(tmp_path / "videos/monday.mp4", steady(25, 2))
    write_file(tmp_path, "labels/monday.csv", "start,end,label\n0,1,grooming")
    assert list_rows(load_labels(tmp_path, splits={"train": "labels"})) == [
        ("monday", 0, 1, "grooming")
    ]


def test_labels_load_without_videos_after_extraction(project):
    table = f"{FRAME_HEADER}\nC:\\films\\videos\\A.mp4,0,20,x\nB,25,50,y"
    (project.folder / "train.csv").write_text(table)
    project.edit("epic.toml", ', val = "val.csv", test = "test.csv"', "")
    expected = load_dataset(project.config().data)
    assert list_rows(expected) == [("A", 0, 0.8, "x"), ("B", 1, 2, "y")]
    assert project.invoke("epic-extract", "clips").exit_code == 0
    project.write_scene("B", 1, seconds=1.2)
    assert "B: the video lasts 1.20 s" in project.invoke("epic", "check").stderr
    shutil.rmtree(project.folder / "videos")
    assert load_dataset(project.config().data) == expected


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_video_with_leading_audio_requires_clock_setting(project, suffix):
    (project.folder / "videos/A.mp4").unlink()
    delayed_path = project.folder / f"videos/A{suffix}"
    remux_video(write_video(project.folder / "a.mp4", steady(25, 4)), delayed_path, delay=1.52)
    for command in (("epic", "check"), ("epic-extract", "clips")):
        result = project.invoke(*command)
        assert result.exit_code == 1
        assert "A: " in result.stderr
        assert "data.clock" in result.stderr
    for clock, expected_time in (("player", 1.0), ("first-frame", 2.52)):
        assert project.invoke("epic-extract", "clips", f"--set=data.clock={clock}").exit_code == 0
        frame = read_frames(project.work / "clips/A.mp4", [2.54])[0]
        assert read_timestamp(frame) == pytest.approx(expected_time, abs=0.001)
    options = ("--set=train.epochs=1", "--set=train.fusion=none")
    assert project.invoke("epic", "run", "--set=data.clock=player", *options).exit_code == 0
    assert "--clock" in project.invoke("epic", "predict", delayed_path, "--at=3").stderr
    results = [
        json.loads(
            project.invoke(
                "epic", "predict", delayed_path, "--json", *time_options, *options
            ).stdout
        )
        for time_options in (
            ["--at=3.52-4.52", "--clock=player"],
            ["--at=2-3", "--clock=first-frame"],
        )
    ]
    assert results[0]["duration"] == pytest.approx(results[1]["duration"] + 1.52, abs=0.001)
    assert "data.clock" in project.invoke("epic-train", "--task=verb", *options).stderr
    assert read_timestamp(read_frames(delayed_path, [1.01])[0]) == 1
    (frame_row,) = list_rows(
        load_labels(project.folder, f"{FRAME_HEADER}\nA,25,50,x", clock="player")
    )
    assert frame_row[1:3] == pytest.approx((2.52, 3.52), abs=0.001)
