"""Checks of each video and its segments. A stale store passes, as `epic run` rebuilds it."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing

from epic_common.config import Config
from epic_common.errors import ErrorCollector, format_truncated_list
from epic_common.runtime.cluster import get_cpu_count
from epic_common.runtime.progress import create_progress_bar
from epic_common.runtime.threads import iterate_in_threads
from epic_common.segments import clamp_segments
from epic_common.stores.clips import ClipStore, open_store
from epic_common.stores.store import CacheStatus, FrameStore, VideoCollection
from epic_common.video.file import VideoFile
from epic_common.video.image_sets import check_tar_end
from epic_common.video.pixels import FrameConverter
from epic_common.video.sources import Reader
from epic_extract.producers.optical_flow import read_official_flow
from epic_workflow.steps import Step

_Cancellable = Iterator[None]
"""A long operation that can be cancelled at each yield."""


def check_videos(
    config: Config,
    collection: VideoCollection,
    steps: list[Step],
    decode_all_frames: bool,
    errors: ErrorCollector,
) -> None:
    """Append the video errors of `steps`, and those of unreadable sources, to `errors`.

    With `decode_all_frames`, every frame is decoded. Videos with the same error share a message.
    """

    def check_video(video_id: str) -> Generator[tuple[str, ErrorCollector] | None, None, None]:
        video_errors = ErrorCollector()
        for step in steps:
            if video_id in step.errors:
                # Every store of a missing video fails, so only the first error is reported.
                if not video_errors or step.name == "flow (official)":
                    video_errors.append(step.errors[video_id])
            elif isinstance(step.store, FrameStore):
                with video_errors.collect_errors():
                    check_source = (
                        _check_official_flow if step.store.name == "official" else _check_rgb_source
                    )
                    yield from check_source(
                        collection, video_id, step.statuses[video_id], decode_all_frames
                    )
        yield video_id, video_errors

    # Opening a file is I/O-bound, and decoding is CPU-bound.
    thread_count = config.hardware.workers or get_cpu_count() * (1 if decode_all_frames else 2)
    with closing(
        iterate_in_threads(check_video, list(collection.videos), thread_count, thread_count)
    ) as results:
        errors_by_video = dict(
            iter(
                create_progress_bar(filter(None, results), "check", len(collection.videos), delay=3)
            )
        )
    videos_by_error: dict[str, list[str]] = {}
    for video_id, messages in sorted(errors_by_video.items()):
        for message in messages:
            videos_by_error.setdefault(message, []).append(video_id)
    errors += [
        f"{format_truncated_list(video_ids, 100)}: {message}"
        for message, video_ids in videos_by_error.items()
    ]


def _check_rgb_source(
    collection: VideoCollection, video_id: str, clip_status: CacheStatus, decode_all_frames: bool
) -> _Cancellable:
    """Raise `EpicError` if the video's source is truncated, or shorter than its segments.

    With `decode_all_frames`, the source and its clip store are decoded too.
    """
    sources = collection.sources
    segments = collection.videos[video_id]
    if sources.has_source(video_id, "video") or sources.has_source(video_id, "rgb"):
        path = sources.find_path(video_id)
        if path.suffix == ".tar":
            check_tar_end(path)
        if decode_all_frames or (clip_status.reasons and path.is_dir()):
            with sources.open_reader(video_id) as reader:
                reader.check_complete()
                clamp_segments(segments, reader.duration)
                yield from _decode_frames(reader) if decode_all_frames else ()
        elif (
            clip_status.reasons and path.suffix != ".tar"
        ):  # The packets suffice, without decoding.
            with VideoFile(path, enable_probing=False, clock=sources.get_clock(video_id)) as file:
                file.check_complete()
                clamp_segments(segments, file.duration)
    if (
        decode_all_frames
        and clip_status.path.suffix == ClipStore.suffix
        and clip_status.path.exists()
    ):
        with open_store(clip_status.path) as reader:
            yield from _decode_frames(reader)


def _check_official_flow(
    collection: VideoCollection, video_id: str, flow_status: CacheStatus, decode_all_frames: bool
) -> _Cancellable:
    """Raise `EpicError` if the video's official flow frames are pending import and incomplete."""
    if not flow_status.reasons:
        return
    path = collection.sources.find_path(video_id, "flow")
    if path.is_file() and not decode_all_frames:
        check_tar_end(path)
        return
    duration, flows = read_official_flow(path, video_id)
    clamp_segments(collection.videos[video_id], duration)
    for _ in flows if decode_all_frames else ():
        yield None


def _decode_frames(reader: Reader) -> _Cancellable:
    """Decode and convert every frame of `reader`, and yield after each."""
    converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
    times = [
        index / reader.frame_rate for index in range(math.ceil(reader.duration * reader.frame_rate))
    ]
    for _, (frame, *_) in itertools.groupby(reader.read_frames_at(times), reader.get_frame_time):
        converter.to_yuv(frame, 32, 32)
        yield None
