import io
import json
import re
import shutil

import av
import h5py
import numpy as np
import pytest
import torch
from av.video.reformatter import Interpolation
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.runtime.cluster import assign_shards, get_current_shard
from epic_common.stores import h264 as store_encoder
from epic_common.stores.detections import pool_objects
from epic_common.video.pixels import ACCURATE_SCALING
from epic_common.video.reader import VideoReader, read_frames
from epic_extract.detectors import load_detector
from epic_extract.job import extract_clips, extract_detections
from helpers.projects import read_h5
from helpers.videos import read_timestamp, steady, texture, write_truncated_video, write_video


def test_cache_rows_match_detections_at_their_timestamps(extracted):
    config = extracted.config()
    detector = load_detector(config.detections, ("backbone",), torch.device("cpu"))
    for video_id, last_time in {"A": 3.0, "B": 2.5, "C": 2.5}.items():
        cache = read_h5(extracted.find_detection_cache(video_id))
        np.testing.assert_array_equal(cache["time"], np.arange(0, last_time + 0.1, 0.5))
        frames = read_frames(extracted.folder / "videos" / f"{video_id}.mp4", cache["time"])
        expected = detector.detect_objects(
            torch.from_numpy(np.stack([detector.prepare(frame) for frame in frames]))
        )
        assert cache["count"].tolist() == expected.count.tolist() == [4] * len(frames)
        assert cache["features"].dtype == np.float16
        np.testing.assert_allclose(cache["boxes"], expected.boxes, atol=1e-4)
        np.testing.assert_allclose(
            cache["features"], expected.features["backbone"], rtol=2e-3, atol=1e-5
        )
        row = cache["segments/id"].tolist().index(f"{video_id}2".encode())
        in_window = np.abs(cache["time"] - 2.2) <= 0.5
        np.testing.assert_array_equal(
            cache["segments/feature"][row], cache["features"][in_window].max(axis=(0, 1))
        )


def test_pool_objects_ignores_empty_slots(tmp_path):
    with h5py.File(tmp_path / "cache.h5", "w") as file:
        file["count"] = [2, 0, 1]
        file["scores"] = [[0.9, 0.2], [0, 0], [0.5, 0]]
        file["features"] = np.float16([[[-3, -9], [-1, -8]], [[0, 0], [0, 0]], [[-2, -7], [0, 0]]])
        assert pool_objects(file, [slice(0, 3)], "frame").tolist() == [[-1, -7]]
        assert pool_objects(file, [slice(1, 2), slice(0, 3)], "window").tolist() == [
            [0, 0],
            [-2, -7],
        ]


@given(st.integers(0, 999), st.sampled_from(["frame", "window"]))
def test_pool_objects_returns_maximum_over_boxes_of_each_window(seed, scope):
    rng = np.random.default_rng(seed)
    box_counts = rng.integers(4, size=200)
    scores = rng.random((200, 3))
    features = (rng.normal(size=(200, 3, 5)) * 10.0 ** rng.integers(-7, 4, 5)).astype(np.float16)
    windows = [
        slice(start, min(start + rng.choice([1, 4, 90]), 200))
        for start in rng.integers(200, size=9)
    ]
    with h5py.File(io.BytesIO(), "w") as file:
        file["count"] = box_counts
        file["scores"] = scores
        file["features"] = features
        pooled_features = pool_objects(file, windows, scope)
    for actual, window in zip(pooled_features, windows, strict=True):
        slots = [(row, slot) for row in range(200)[window] for slot in range(box_counts[row])]
        slots = sorted(slots, key=lambda slot: -scores[slot])[: 3 if scope == "window" else None]
        assert (
            actual.tolist()
            == np.max([features[slot] for slot in slots] or [np.zeros(5)], axis=0).tolist()
        )


def test_each_video_is_decoded_once_for_clip_store_and_both_feature_kinds(project, monkeypatch):
    project.append(
        "epic.toml",
        '[runs.a]\ntask = "noun"\n[runs.b]\ntask = "noun"\ndetections.features = "head"',
    )
    decoded_files = []
    read_frames_at = VideoReader.read_frames_at
    monkeypatch.setattr(
        VideoReader,
        "read_frames_at",
        lambda self, times: decoded_files.append(self.path.name) or read_frames_at(self, times),
    )
    extract_detections(project.config())
    assert sorted(decoded_files) == ["A.mp4", "B.mp4", "C.mp4"]
    backbone_cache, head_cache = map(read_h5, sorted(project.work.glob("detections/*/A.h5")))
    assert (backbone_cache["features"].shape, head_cache["features"].shape) == (
        (7, 4, 64),
        (7, 4, 24),
    )


@pytest.mark.parametrize("frame_rate", [24, 50, 60000 / 1001])
def test_clip_store_resamples_source_to_30_fps(project, frame_rate):
    times = steady(frame_rate, 4)
    write_video(project.folder / "videos/A.mp4", times, start=2)
    extract_clips(project.config()).raise_if_failed()
    query_times = np.arange(120) / 30
    frame_times = [
        read_timestamp(frame) for frame in read_frames(project.work / "clips/A.mp4", query_times)
    ]
    np.testing.assert_allclose(
        frame_times, np.floor(query_times * frame_rate + 1e-4) / frame_rate, atol=6e-4
    )


def test_clip_store_applies_rotation_and_resizes_to_256p(project):
    image = texture(360, 640, grain=60)
    write_video(project.folder / "videos/A.mp4", steady(2, 4), lambda _: image, rotation=(90,))
    extract_clips(project.config()).raise_if_failed()
    (stored_frame,) = read_frames(project.work / "clips/A.mp4", [1])
    assert stored_frame.shape == (456, 256, 3)
    expected = np.rot90(image)[np.arange(456) * 640 // 456][:, np.arange(256) * 360 // 256]
    assert np.abs(stored_frame.astype(int) - expected).mean() < 4


@pytest.mark.parametrize("cell_size", [3, 12, 60])
def test_clip_store_error_is_unbiased_and_within_jpeg_error(project, cell_size):
    scene = texture(128 * 3, 192 * 3, grain=3 * cell_size)
    source = write_video(
        project.folder / "videos/A.mp4",
        steady(30, 4),
        lambda time: np.roll(scene, round(time * 140), axis=1)[::3, ::3],
    )
    extract_clips(project.config()).raise_if_failed()
    scaler_options = {"interpolation": Interpolation.BILINEAR | ACCURATE_SCALING}
    with av.open(str(source)) as reader, av.open(str(project.folder / "j.avi"), "w") as writer:
        stream = writer.add_stream("mjpeg", 30, {"qmin": "4", "qmax": "4"})
        stream.cctx.width = 192
        stream.cctx.height = 128
        stream.cctx.pix_fmt = "yuvj420p"
        for frame in reader.decode():
            writer.mux(stream.encode(frame.reformat(format="yuvj420p", **scaler_options)))

    def read_pixels(path):
        with av.open(str(path)) as file:
            return np.array(
                [frame.to_ndarray(format="rgb24", **scaler_options) for frame in file.decode()],
                float,
            )

    store_error, jpeg_error = (
        read_pixels(path) - read_pixels(source)
        for path in (project.work / "clips/A.mp4", project.folder / "j.avi")
    )
    assert np.abs(store_error.mean(axis=(0, 1, 2))).max() < 1
    assert np.mean(store_error**2) <= np.mean(jpeg_error**2)


def test_clip_store_is_identical_with_and_without_simd(project, monkeypatch):
    def extract_frames():
        extract_clips(project.config()).raise_if_failed()
        frames = read_frames(project.work / "clips/A.mp4", steady(30, 2))
        shutil.rmtree(project.work)
        return np.array(frames)

    scene = texture(90, 160, grain=12)
    write_video(
        project.folder / "videos/A.mp4",
        steady(30, 4),
        lambda time: np.roll(scene, round(time * 50), 1),
    )
    simd_frames = extract_frames()
    no_simd_params = store_encoder._X264_OPTIONS["x264-params"] + ":asm=0"
    monkeypatch.setitem(store_encoder._X264_OPTIONS, "x264-params", no_simd_params)
    assert np.array_equal(simd_frames, extract_frames())


def test_only_stale_rows_are_recomputed(extracted):
    original_caches = {
        video_id: read_h5(extracted.find_detection_cache(video_id)) for video_id in "ABC"
    }
    assert extract_detections(extracted.config()).up_to_date == ["A", "B", "C"]

    extracted.edit("train.csv", "B0,", "renamed,")
    extracted.append("val.csv", "C9,C,3.4,3.9,cut,door\n")
    summary = extract_detections(extracted.config())
    assert (sorted(summary.finished), summary.frames) == (["B", "C"], 1)
    assert b"renamed" in read_h5(extracted.find_detection_cache("B"))["segments/id"]
    extended_cache = read_h5(extracted.find_detection_cache("C"))
    assert extended_cache["time"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 3.5]
    np.testing.assert_array_equal(extended_cache["features"][:6], original_caches["C"]["features"])

    assert extract_detections(extracted.config(detections={"window": 2})).frames == 1 + 1 + 1
    assert extract_detections(extracted.config()).frames == 0

    extracted.write_scene("A", seed=9)
    summary = extract_detections(extracted.config())
    assert (summary.finished, summary.frames) == (["A"], 7)
    assert (
        read_h5(extracted.find_detection_cache("A"))["features"] != original_caches["A"]["features"]
    ).any()


def test_changed_detector_config_creates_separate_cache(extracted):
    old_path = extracted.find_detection_cache("A")
    original_bytes = old_path.read_bytes()
    (extracted.folder / "base.py").write_text((extracted.folder / "tiny.py").read_text())
    (extracted.folder / "tiny.py").write_text('_base_ = ["base.py"]')
    extract_detections(extracted.config(), ["test"])
    extracted.edit("base.py", "num_classes=3", "num_classes=2")
    assert extract_detections(extracted.config(), ["test"]).finished == ["A"]
    assert len(list(extracted.work.glob("detections/*/A.h5"))) == 3
    assert old_path.read_bytes() == original_bytes


def test_new_rows_use_detector_revision_of_existing_cache(extracted, monkeypatch):
    with h5py.File(extracted.find_detection_cache("B"), "r+") as file:
        file.attrs["epic"] = json.dumps(json.loads(file.attrs["epic"]) | {"revision": "abc"})

    def load_detector_with_fake_revision(config, feature_kinds, device, revision):
        detector = load_detector(config, feature_kinds, device)
        detector.revision = revision or "newest"
        return detector

    monkeypatch.setattr("epic_extract.detectors.load_detector", load_detector_with_fake_revision)
    extracted.append("val.csv", "C9,C,3.4,3.9,cut,door\n")
    extract_detections(extracted.config()).raise_if_failed()
    with h5py.File(extracted.find_detection_cache("C")) as file:
        assert json.loads(file.attrs["epic"])["revision"] == "abc"


def test_clip_store_with_several_chunks_returns_every_frame(project):
    write_video(project.folder / "videos/A.mp4", times := steady(30, 17))
    extract_clips(project.config()).raise_if_failed()
    for query_times in (times, [7.97, 8, 8.04], [16.99]):
        frame_times = [
            read_timestamp(frame)
            for frame in read_frames(project.work / "clips/A.mp4", query_times)
        ]
        np.testing.assert_allclose(
            frame_times, np.floor(np.multiply(query_times, 30) + 1e-4) / 30, atol=6e-4
        )


def test_caches_stay_up_to_date_after_videos_are_deleted(extracted):
    shutil.rmtree(extracted.folder / "videos")
    summary = extract_detections(extracted.config(data={"videos": "."}))
    assert (summary.up_to_date, summary.failed) == (["A", "B", "C"], {})


def test_invalid_videos_are_reported_and_valid_videos_are_extracted(project, extracted_master):
    video_directory = project.folder / "videos"
    write_truncated_video(video_directory / "B.mp4")
    project.write_scene("twice", 1).rename(
        project.write_scene("deeper/twice", 2).with_name("twice.mov")
    )
    project.write_scene("short", 1, seconds=1)
    project.append("test.csv", "s1,gone,0,1\ns2,twice,0,1\ns3,short,0,11\n")
    result = project.invoke("epic-extract", "detections")
    assert result.exit_code == 1
    for pattern in (
        "B: .*truncated",
        "gone: .*missing",
        "twice: several different files",
        r"short: .*s3 \(11",
    ):
        assert re.search(pattern, result.stderr)
    assert "2 videos extracted, 0 up to date, 4 failed" in result.stdout
    written_names = [path.name for path in project.work.glob("[cd]*/**/*.*") if path.is_file()]
    assert sorted(written_names) == [".epic-output", "A.h5", "A.mp4", "C.h5", "C.mp4"]
    np.testing.assert_allclose(
        read_h5(project.find_detection_cache("A"))["boxes"],
        read_h5(extracted_master.find_detection_cache("A"))["boxes"],
        atol=1e-4,
    )


def test_split_option_selects_videos_and_caches_segments_of_all_splits(project):
    assert project.invoke("epic-extract", "detections", "--split", "test").exit_code == 0
    assert [path.name for path in project.work.glob("detections/*/*")] == ["A.h5"]
    assert read_h5(project.find_detection_cache("A"))["segments/id"].tolist() == [
        b"A0",
        b"A1",
        b"A2",
        b"A3",
    ]


def test_cache_with_newer_format_version_is_rejected_and_unmodified(extracted):
    with h5py.File(extracted.find_detection_cache("A"), "r+") as file:
        file.attrs["epic"] = json.dumps(json.loads(file.attrs["epic"]) | {"version": 99})
    original_bytes = extracted.find_detection_cache("A").read_bytes()
    assert "format version 99" in extract_detections(extracted.config()).failed["A"]
    assert extracted.find_detection_cache("A").read_bytes() == original_bytes


def test_user_video_in_clips_directory_is_not_overwritten(project):
    user_video = shutil.copytree(project.folder / "videos", project.folder / "clips") / "A.mp4"
    original_bytes = user_video.read_bytes()
    with pytest.raises(EpicError, match="set `work` to another directory"):
        project.config(data={"work": ".", "videos": "clips"})
    summary = extract_clips(project.config(data={"work": "."}))
    assert "not written by epic-actions" in summary.failed["A"]
    assert user_video.read_bytes() == original_bytes


def test_detector_overflow_raises_error_and_writes_no_cache(project):
    project.append("tiny.py", "model['data_preprocessor'] = dict(std=[1e-38] * 3)")
    with pytest.raises(EpicError, match="not finite"):
        extract_detections(project.config())
    assert not list(project.work.glob("detections/*/*"))


@pytest.mark.slow
def test_two_rank_extraction_matches_single_process(project, tmp_path):
    reference = project.copy(tmp_path / "single_process")
    extract_detections(reference.config(detections={"batch_size": 1}))
    output = project.run_torchrun("epic-extract", "detections", "--batch-size", 1)
    assert "1 video extracted" in output
    assert "2 videos extracted" in output
    for video_id in "ABC":
        actual = read_h5(project.find_detection_cache(video_id))
        expected = read_h5(reference.find_detection_cache(video_id))
        assert actual.pop("segments/id").tolist() == expected.pop("segments/id").tolist()
        for name in actual:  # Each rank has fewer threads, which changes the summation order.
            np.testing.assert_allclose(actual[name], expected[name], rtol=2e-3, atol=1e-6)
        clip_path = f"clips/{video_id}.mp4"
        assert (project.work / clip_path).read_bytes() == (reference.work / clip_path).read_bytes()


def test_assign_shards_balances_shards_by_duration():
    durations = dict(enumerate(np.random.default_rng(0).exponential(400, 300).tolist()))
    shards = assign_shards(durations, 7)
    assert sorted(video_id for shard in shards for video_id in shard) == list(durations)
    shard_durations = [sum(durations[video_id] for video_id in shard) for shard in shards]
    assert max(shard_durations) / min(shard_durations) < 1.01


def test_shard_index_combines_slurm_array_task_and_torchrun_rank(monkeypatch):
    for name, value in {"ID": 5, "MIN": 1, "MAX": 7, "STEP": 2, "COUNT": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert get_current_shard() == (2, 4)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert get_current_shard() == (7, 12)
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "3")
    with pytest.raises(EpicError, match="gaps"):
        get_current_shard()
