"""Tests of the path from the stores to the network's input."""

import ctypes
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import active_children, current_process, get_context
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from epic_common.errors import EpicError
from epic_common.models import clip_batches
from epic_common.runtime.loader import handle_worker_failures
from epic_common.video import read_frames
from epic_extract.job import extract_clips, extract_detections
from epic_train.data.samples import Sample, SampleReader, load_batches
from epic_train.data.schedule import Schedule
from helpers.projects import read_h5
from helpers.training import open_split_reader, read_network_input
from helpers.videos import draw_timestamp, read_timestamp, steady, texture, write_video

CPU = torch.device("cpu")


def test_batch_matches_resized_crop_of_source_frames(project):
    images = {"A": texture(120, 200, 1, grain=24), "C": texture(80, 60, 2, grain=24)}
    for video_id, image in images.items():
        write_video(
            project.folder / f"videos/{video_id}.mp4", steady(2, 4), lambda _, frame=image: frame
        )
    config = project.config(train={"fusion": "none", "crop": 48})
    extract_clips(config)
    samples = [Sample(0, 0, scale=0.8, x=0.25, y=1), Sample(4, 0, scale=0.5, x=0, y=0.2, flip=True)]
    batch = read_network_input(config, samples)
    assert batch.is_contiguous(memory_format=torch.channels_last_3d)
    for clip, video_id, (top, left, crop_size) in zip(
        batch, "AC", [(24, 26, 96), (10, 0, 30)], strict=True
    ):
        source = torch.from_numpy(images[video_id]).permute(2, 0, 1).float() / 255
        expected = functional.resized_crop(
            source, top, left, crop_size, crop_size, [48, 48], antialias=True
        )
        expected = expected.flip(2) if video_id == "C" else expected
        assert (clip[:, 0] - expected).abs().mean() < 3 / 255


@pytest.mark.parametrize("colour_matrix", ["ITU601", "ITU709"])
@pytest.mark.parametrize("colour_range", ["MPEG", "JPEG"])
def test_clip_transform_preserves_colour_and_normalises(project, colour_matrix, colour_range):
    red_image = np.full((301, 401, 3), (210, 40, 20), np.uint8)
    path = project.folder / "videos/A.mp4"
    write_video(
        path,
        steady(1, 4),
        lambda _: red_image,
        colour_tags=(colour_matrix, colour_range),
        pixel_format="yuv444p",
    )
    config = project.config(train={"fusion": "none"})
    extract_clips(config)
    clip = read_network_input(config, [Sample(0, 0, 1)], mean=(0.1, 0.2, 0.3), std=(2, 1, 0.5))[0]
    colours = clip.permute(1, 2, 3, 0) * torch.tensor([2, 1, 0.5]) + torch.tensor([0.1, 0.2, 0.3])
    assert (colours * 255 - torch.tensor([210, 40, 20])).abs().max() <= 3


def test_object_window_is_centred_on_sampled_clip(project):
    write_video(
        project.folder / "videos/A.mp4",
        steady(30, 12),
        lambda timestamp: draw_timestamp(timestamp, 96, 96),
    )
    project.edit("train.csv", "A1,A,0.4,1.6", "A1,A,1,11")
    config = project.config(train={"frames": 12, "crop": 96})
    extract_detections(config)
    reader, _ = open_split_reader(config)
    cache = read_h5(project.find_detection_cache("A"))
    for position, start in [(0, 1), (0.25, 3.4), (1, 10.6)]:
        batch = SampleReader(reader)[[Sample(1, position, 1)]]
        timestamps = [read_timestamp(frame) for frame in batch.clips.planes[0][0, 0].numpy()]
        np.testing.assert_allclose(timestamps, start + np.arange(12) / 30, atol=1e-3)
        in_window = np.abs(cache["time"] - (start + 0.2)) <= 0.5
        np.testing.assert_array_equal(
            batch.objects.max()[0], cache["features"][in_window].max(axis=(0, 1))
        )


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_match_main_process_after_it_has_decoded(extracted, start_method):
    feature_reader, run = open_split_reader(extracted.config())
    read_frames(extracted.folder / "videos/A.mp4", [0])
    reader = SampleReader(feature_reader)
    samples = list(Schedule(run, 6, micro_batch=2).iter_samples(0))
    expected = list(load_batches(reader, samples, 0, CPU))
    worker_count = 4 if start_method == "fork" else 1
    torch.testing.assert_close(
        list(load_batches(reader, samples, worker_count, CPU, start_method)), expected
    )


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="requires Linux")
@pytest.mark.slow
def test_sample_reader_leaks_no_files_or_memory(extracted, monkeypatch):
    monkeypatch.setattr(clip_batches, "_MAX_OPEN_VIDEOS", 2)
    reader = SampleReader(open_split_reader(extracted.config())[0])

    def measure_resource_usage(clip_count):
        """Read `clip_count` clips, and return the open file count and the RSS in bytes."""
        for index in range(clip_count):
            reader[[Sample(2 * index % 6, 0.5, 1)]]
        # Free heap pages become resident again as they are reused, which is not a leak.
        ctypes.CDLL(None).malloc_trim(0)
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(list(Path("/proc/self/fd").iterdir())), resident_pages * 4096

    (file_count, memory_bytes) = measure_resource_usage(100)
    (final_file_count, final_memory_bytes) = measure_resource_usage(2000)
    assert final_file_count <= file_count
    assert final_memory_bytes - memory_bytes < 20 * 2**20


@pytest.mark.parametrize(
    ("segment_count", "batch_size", "micro_batch", "rank_count"),
    [(7, 4, 1, 1), (50, 32, 4, 3), (3, 32, 8, 2)],
)
def test_epoch_samples_each_segment_once_across_ranks(
    extracted_master, segment_count, batch_size, micro_batch, rank_count
):
    run = extracted_master.config(train={"batch_size": batch_size}).get_default_run("verb")
    schedules = [
        Schedule(run, segment_count, micro_batch, rank, rank_count) for rank in range(rank_count)
    ]
    steps_per_epoch = schedules[0].steps_per_epoch
    epochs = []
    for epoch in range(2):
        batches = [
            [schedule.get_batch(step)[index] for index in chunk.indexes]
            for schedule in schedules
            for step in range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch)
            for chunk in schedule.get_micro_batches(step)
        ]
        assert max(map(len, batches)) <= micro_batch
        epochs.append([sample for batch in batches for sample in batch])
        assert sorted(sample.segment_index for sample in epochs[-1]) == list(range(segment_count))
    assert not set(epochs[0]) & set(epochs[1])


def test_learning_rate_has_linear_warmup_and_cosine_decay(extracted_master):
    run = extracted_master.config(train={"epochs": 10}).get_default_run("verb")
    schedule = Schedule(run, 40, 4)
    rates = np.array([schedule.get_learning_rate(step) for step in range(100)])
    np.testing.assert_allclose(rates[:10], 0.0003 * np.arange(1, 11))
    np.testing.assert_allclose(rates[10:], 0.0015 * (1 + np.cos(np.pi * np.arange(90) / 90)))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="requires Linux")
def test_slow_consumer_accumulates_no_batches_or_files(extracted):
    # Use a new process. Forked workers inherit its heap, and would touch earlier tests' free pages.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(assert_loader_usage_is_bounded, extracted).result()


def assert_loader_usage_is_bounded(project):
    reader = SampleReader(open_split_reader(project.config())[0])
    requested_indices = []
    samples = (
        requested_indices.append(index) or [Sample(index % 6, 0.5, 1)] * 4 for index in range(500)
    )
    usage = []
    for consumed_count, _ in enumerate(load_batches(reader, samples, 2, CPU, "fork")):
        if consumed_count in (20, 480):
            time.sleep(0.3)
            assert len(requested_indices) <= consumed_count + 5
            directories = [
                Path(f"/proc/{process.pid}") for process in [current_process(), *active_children()]
            ]
            file_count = sum(len(list((directory / "fd").iterdir())) for directory in directories)
            page_count = sum(
                int((directory / "statm").read_text().split()[1]) for directory in directories
            )
            usage.append((file_count, page_count * 4096))
    (file_count, memory_bytes), (final_file_count, final_memory_bytes) = usage
    assert final_file_count <= file_count + 20  # Prefetched batches hold file descriptors.
    assert final_memory_bytes - memory_bytes < 30 * 2**20
    assert not active_children()


def test_worker_error_is_raised_without_traceback(extracted):
    reader = SampleReader(open_split_reader(extracted.config())[0])
    (extracted.work / "clips/A.mp4").write_bytes(b"")
    with pytest.raises(EpicError, match=r"^\S+A.mp4 is empty"):
        list(load_batches(reader, [[Sample(0, 0, 1)]], 1, CPU))


def test_shared_memory_exhaustion_raises_epic_error(extracted, monkeypatch):
    def read_with_size_limit(self, requests):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        return read_clips(self, requests)

    reader = SampleReader(open_split_reader(extracted.config())[0])
    read_clips = clip_batches.ClipReader.read_clips
    monkeypatch.setattr(clip_batches.ClipReader, "read_clips", read_with_size_limit)
    with pytest.raises(EpicError, match="Reduce --workers"), handle_worker_failures():
        list(load_batches(reader, [[Sample(0, 0, 1)]], 1, CPU, "fork"))


def test_killed_worker_raises_epic_error(extracted):
    batches = load_batches(
        SampleReader(open_split_reader(extracted.config())[0]), [[Sample(0, 0, 1)]] * 9, 1, CPU
    )
    next(batches)

    def kill_worker():
        active_children()[0].kill()
        time.sleep(10)

    with (
        closing(batches),
        pytest.raises(EpicError, match="Reduce --workers"),
        handle_worker_failures(),
    ):
        kill_worker()
