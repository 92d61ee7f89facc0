"""Generation of the videos and projects that the benchmarks read."""

import functools
import itertools
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from epic_common.config import TASKS
from epic_common.config_file import load_config
from epic_common.stores.clips import StoreRecord, open_store_writer
from epic_common.video import read_frames
from epic_common.video.pixels import create_yuv_frame, get_planes
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import load_dataset
from epic_workflow.demo import videos as demo_videos
from epic_workflow.init_config import write_config

RECORDING_SECONDS = 27
"""Duration of the recording, which gives a detector over 50 frames at 2 fps."""
_GOPRO_CODEC_OPTIONS = {"preset": "veryfast", "b": "30M", "g": "30"}
HEADER = "video_id,start_timestamp,stop_timestamp,verb,noun"


class Label(NamedTuple):
    start: float
    stop: float
    verb: str
    noun: str


class Recording(NamedTuple):
    """A video, and the `Label` of each of its actions."""

    path: Path
    labels: list[Label]


class BenchmarkInputs:
    """Inputs of the jobs. A missing input is generated in `temporary_directory` on first access."""

    def __init__(self, temporary_directory, data_directory, video, annotations, is_seeded):
        self.temporary_directory = temporary_directory
        self._data_directory = data_directory
        self._video = video
        self.annotations = annotations
        self.is_seeded = is_seeded

    @functools.cached_property
    def data_directory(self):
        """Directory of labelled videos."""
        if not self._data_directory:
            demo_videos.generate_videos(
                self.temporary_directory / "generated", {"train": 2, "val": 1}
            )
        return self._data_directory or self.temporary_directory / "generated"

    @functools.cached_property
    def data_config(self):
        """The `[data]` settings that `epic init` selects for `data_directory`."""
        write_config(path := self.temporary_directory / "data.toml", data=self.data_directory)
        return load_config(path).data

    @functools.cached_property
    def recording(self):
        """A `Recording` of the segments that the labelled videos hold out for validation."""
        return write_recording(self.data_config, self.temporary_directory / "recording.mp4")

    @property
    def video(self):
        """Path of the video for the jobs that need no labels. By default it is the recording."""
        return self._video or self.recording.path


def write_recording(data_config, path):
    """Concatenate the segments of `val`, repeated if necessary, into a `Recording` at `path`.

    The video is 1080p60 at 30 Mbit/s, like a GoPro's output, and has low-amplitude noise.
    """
    noise = np.random.default_rng(0).integers(8, size=(1100, 1920), dtype=np.uint8)
    dataset = load_dataset(data_config)
    sources = VideoSources.from_config(data_config)
    labels = []

    def iter_frames():
        remaining_frame_count = RECORDING_SECONDS * 60
        for segment in itertools.cycle(dataset.get_split("val")):
            times = np.arange(segment.start, segment.stop, 1 / 60)[:remaining_frame_count]
            start = RECORDING_SECONDS - remaining_frame_count / 60
            names = (segment.get_class_name(task, dataset.classes[task]) for task in TASKS)
            labels.append(Label(start, start + len(times) / 60, *names))
            with sources.open_reader(segment.video_id) as reader:
                for index, frame in enumerate(reader.read_frames_at(times.tolist())):
                    luma, *chroma = get_planes(frame.reformat(1920, 1080, "yuv420p"))
                    yield create_yuv_frame(
                        [luma.clip(max=247) + noise[index * 7 % 20 :][:1080], *chroma]
                    )
            if not (remaining_frame_count := remaining_frame_count - len(times)):
                return

    encode_video(path, iter_frames(), 60, (1920, 1080), _GOPRO_CODEC_OPTIONS)
    return Recording(path, labels)


def generate_video(path, duration_seconds):
    """Write a panning texture with low-amplitude noise, at 1080p60 and a GoPro's 30 Mbit/s."""
    rng = np.random.default_rng(0)
    scene = np.zeros((1400, 2600, 3), np.float32)
    for cell_size in (400, 90, 20):
        low_resolution_noise = rng.integers(
            256, size=(1400 // cell_size, 2600 // cell_size, 3), dtype=np.uint8
        )
        scene += (
            np.asarray(Image.fromarray(low_resolution_noise).resize((2600, 1400), Image.BICUBIC))
            / 510
            * cell_size
        )
    scene = scene.clip(0, 247).astype(np.uint8)
    noise = rng.integers(8, size=(1100, 1920, 1), dtype=np.uint8)

    def iter_frames():
        for index in range(round(duration_seconds * 60)):
            top = round(150 + 150 * np.sin(index / 50))
            left = round(330 + 330 * np.sin(index / 70))
            frame_noise = noise[index * 7 % 20 :][:1080]
            yield av.VideoFrame.from_ndarray(
                scene[top : top + 1080, left : left + 1920] + frame_noise, "rgb24"
            )

    encode_video(path, iter_frames(), 60, (1920, 1080), _GOPRO_CODEC_OPTIONS)


def encode_video(path, frames, frame_rate, frame_size, codec_options):
    """Write `frames` to `path` as H.264, with `frame_size` as (width, height)."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", frame_rate, codec_options)
        stream.cctx.width, stream.cctx.height = frame_size
        for index, frame in enumerate(frames):
            frame.pts = index
            frame.time_base = Fraction(1, frame_rate)
            frame.pict_type = 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def trim_video(input_path, output_path, duration_seconds):
    """Copy the first `duration_seconds` of `input_path` to `output_path`, without re-encoding."""
    with av.open(str(input_path)) as reader, av.open(str(output_path), "w") as writer:
        stream = reader.streams.video[0]
        output_stream = writer.add_stream_from_template(stream)
        packets = (packet for packet in reader.demux(stream) if packet.dts is not None)
        for packet in itertools.islice(packets, round(duration_seconds * stream.average_rate)):
            packet.stream = output_stream
            writer.mux(packet)


def repeat_video(input_path, output_path, repeat_count):
    """Remux `repeat_count` consecutive copies of the video `input_path` to `output_path`."""
    with av.open(str(output_path), "w") as writer:
        for index in range(repeat_count):
            with av.open(str(input_path)) as reader:
                stream = reader.streams.video[0]
                output_stream = (
                    writer.streams[0] if index else writer.add_stream_from_template(stream)
                )
                for packet in (packet for packet in reader.demux(stream) if packet.size):
                    packet.pts += index * stream.duration
                    packet.dts += index * stream.duration
                    packet.stream = output_stream
                    writer.mux(packet)


def repeat_recording(recording, output_path, repeat_count):
    """Return a `Recording` at `output_path` of `repeat_count` consecutive copies of `recording`."""
    repeat_video(recording.path, output_path, repeat_count)
    offsets = range(0, repeat_count * RECORDING_SECONDS, RECORDING_SECONDS)
    labels = [
        label._replace(start=label.start + offset, stop=label.stop + offset)
        for offset in offsets
        for label in recording.labels
    ]
    return Recording(output_path, labels)


def downsample_video(input_path, output_path, frame_size):
    """Transcode the 60 fps video `input_path` to 30 fps and `frame_size` (width, height)."""
    with av.open(str(input_path)) as reader:
        frames = itertools.islice(reader.decode(video=0), 0, None, 2)
        encode_video(
            output_path,
            (frame.reformat(*frame_size) for frame in frames),
            30,
            frame_size,
            {"g": "30"},
        )


def read_first_frame(path):
    return read_frames(path, [0])[0]


def write_project(directory, source, max_duration, segment_count=1, video_count=1):
    """Write a project whose `videos/v.mp4` is the first `max_duration` seconds of `source`.

    The other `video_count` - 1 videos are hard links to it. Each video has `segment_count`
    segments, which all span its full duration.

    Returns:
        The duration of each video, in seconds.
    """
    (directory / "videos").mkdir(parents=True)
    trim_video(source, directory / "videos/v.mp4", max_duration)
    with av.open(str(directory / "videos/v.mp4")) as container:
        duration = min(max_duration, container.duration / av.time_base)
    video_ids = ["v", *(f"v{index}" for index in range(1, video_count))]
    for video_id in video_ids[1:]:
        (directory / f"videos/{video_id}.mp4").hardlink_to(directory / "videos/v.mp4")
    rows = [
        f"{video_id},0,{duration},verb{index % 2},noun"
        for video_id in video_ids
        for index in range(segment_count)
    ]
    (directory / "train.csv").write_text("\n".join([HEADER, *rows]))
    (directory / "epic.toml").write_text('[data]\nsplits = { train = "train.csv" }\n')
    return duration


def write_placeholder_clips(path, source, duration):
    """Write a one-frame clip store whose record has the video identity `source` and `duration`.

    A cache must refer to a clip store, even if a benchmark fills it without one.
    """
    record = StoreRecord(source=source, duration=duration, width=16, height=16)
    with open_store_writer(path, record) as append_frame:
        append_frame(0, create_yuv_frame([np.zeros((size, size), np.uint8) for size in (16, 8, 8)]))


def load_project_config(directory, **overrides):
    """Load the config in `directory`. In a key of `overrides`, `__` is replaced with `.`."""
    return load_config(
        directory / "epic.toml", {key.replace("__", "."): value for key, value in overrides.items()}
    )
