"""The runner that plans, locks, retries and shows progress for every kind of store."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epic_common.errors import EpicError, format_count
from epic_common.files import check_disk_space, remove_temporary_files
from epic_common.runtime.cluster import BusyError, acquire_lock
from epic_common.runtime.eta import track_stage
from epic_common.runtime.signals import defer_stop_signals
from epic_common.runtime.threads import iterate_in_threads
from epic_common.stores.requirements import iter_statuses
from epic_common.stores.store import CacheStatus, Store, VideoCollection
from epic_common.video.identity import is_frames_identity
from epic_common.video.ids import get_file_stem
from epic_extract.progress import Summary, VideoProgressBar

log = logging.getLogger("epic.extract")

_MAX_QUEUED_ITEMS = 64


@dataclass
class VideoTask:
    """A video in progress. `stack` owns the video's lock and open files until completion."""

    collection: VideoCollection
    video_id: str
    statuses: list[CacheStatus]
    """The video's planned status in each of the producer's stores."""
    stack: ExitStack
    sent_count: int = 0
    """The number of items that the worker thread has yielded."""
    consumed_count: int = 0
    """The number of those items that the main thread has finished processing."""
    is_produced: bool = False
    error: EpicError | None = None


class Producer(ABC):
    """The base class of objects that write one or more stores, one video at a time."""

    lock_prefix: str
    title: str
    """The label of the progress bar."""
    stores: Sequence[Store]

    @abstractmethod
    def start_job(
        self, collection: VideoCollection, pending_statuses: dict[str, list[CacheStatus]]
    ) -> int:
        """Load the models for the videos in `pending_statuses`, and return the thread count.

        Loading here reports a failure once, instead of once for each video.
        """

    @abstractmethod
    def produce_items(self, task: VideoTask) -> Generator[Any]:
        """Process one video in a worker thread, yielding progress fractions and items.

        A float is the completed fraction, and any other value is passed to `consume_item`. The
        generator can be closed at any yield.
        """

    def consume_item(self, item: Any, summary: Summary) -> Iterator[VideoTask]:
        """Process `item` in the main thread, or flush buffered items if it is None.

        Yield the task of each item whose processing has finished.
        """
        yield from ()

    def finish_video(self, task: VideoTask) -> None:  # noqa: B027 (optional hook)
        """Finalise the video of `task` in the main thread, after all its items are consumed."""


def run_producer(producer: Producer, collection: VideoCollection, summary: Summary) -> None:
    """Update the stores of `producer` for each video in `collection`.

    A video that fails is recorded in `summary`, and does not stop the others.
    """
    with track_stage(*(store.get_directory(Path()) for store in producer.stores)):
        _Runner(producer, collection, summary).process_videos()
    summary.deduplicate_videos()
    directories = (str(store.get_directory(collection.work_directory)) for store in producer.stores)
    summary.directories += [
        directory for directory in directories if directory not in summary.directories
    ]


class _Runner:
    def __init__(self, producer: Producer, collection: VideoCollection, summary: Summary) -> None:
        self._producer = producer
        self._collection = collection
        self._summary = summary
        self._active_tasks: list[VideoTask] = []
        self._locked_video_ids: list[str] = []

    def process_videos(self) -> None:
        """Process each pending video, retrying every second those that another process locks."""
        segments_by_video = self._collection.videos
        producer = self._producer
        video_ids = (
            video_id for video_id in segments_by_video if video_id not in self._summary.failed
        )
        pending_statuses = {
            video_id: statuses for video_id in video_ids if (statuses := self._plan_video(video_id))
        }
        if not pending_statuses:
            return
        self._check_disk_space(pending_statuses)
        thread_count = producer.start_job(self._collection, pending_statuses)
        with closing(
            VideoProgressBar(
                producer.title,
                {video_id: segments_by_video[video_id] for video_id in pending_statuses},
            )
        ) as self._bar:
            self._process_unlocked_videos(list(pending_statuses), thread_count)
            if self._locked_video_ids:
                video_count = format_count(len(self._locked_video_ids), "video")
                log.info("Waiting for %s that another process is extracting.", video_count)
            while self._locked_video_ids:
                time.sleep(1)
                self._process_unlocked_videos(self._locked_video_ids, thread_count)

    def _plan_video(self, video_id: str) -> list[CacheStatus] | None:
        """Return the video's status in each store, or None if it is up to date or has failed."""
        try:
            statuses = list(iter_statuses(self._producer.stores, self._collection, video_id))
            for store, status in zip(self._producer.stores, statuses, strict=True):
                store.check_can_extract(self._collection, video_id, status)
        except EpicError as error:
            self._summary.record_failure(video_id, error)
            return None
        if any(status.is_pending for status in statuses):
            return statuses
        self._summary.up_to_date.append(video_id)
        return None

    def _check_disk_space(self, pending_statuses: dict[str, list[CacheStatus]]) -> None:
        """Log a warning if the videos in `pending_statuses` may not fit on the disk.

        No error is raised, because the estimate is conservative and a full disk loses no results.
        """
        required_bytes = sum(
            store.estimate_bytes(self._collection.videos[video_id])
            for video_id, statuses in pending_statuses.items()
            for store, status in zip(self._producer.stores, statuses, strict=True)
            if status.record is None
        )
        try:
            check_disk_space(self._collection.work_directory, required_bytes)
        except EpicError as error:
            log.warning("%s", error)

    def _process_unlocked_videos(self, video_ids: list[str], thread_count: int) -> None:
        """Process `video_ids`, and list in `_locked_video_ids` those that another process locks."""
        self._locked_video_ids = []
        try:
            with closing(
                iterate_in_threads(self._produce_video, video_ids, thread_count, _MAX_QUEUED_ITEMS)
            ) as items:
                for item in items:
                    self._close_completed_tasks(
                        () if item is None else self._producer.consume_item(item, self._summary)
                    )
            self._close_completed_tasks(self._producer.consume_item(None, self._summary))
        finally:
            while self._active_tasks:
                self._discard_task(self._active_tasks.pop())

    def _produce_video(self, video_id: str) -> Generator[Any]:
        """Lock and produce one video in a worker thread, yielding the producer's items.

        A yielded None signals the main thread to check for completed videos.
        """
        with ExitStack() as stack:
            try:
                lock_name = f"{self._producer.lock_prefix}-{get_file_stem(video_id)}"
                stack.enter_context(acquire_lock(self._collection.work_directory, lock_name))
            except BusyError:
                self._locked_video_ids.append(video_id)
                return
            # Plan again under the lock: another process may have extracted the video by now.
            if (statuses := self._plan_video(video_id)) is None:
                return
            self._active_tasks.append(
                task := VideoTask(self._collection, video_id, statuses, stack.pop_all())
            )
        for status in statuses:
            if status.is_pending:
                remove_temporary_files(status.path)
        try:
            with closing(self._producer.produce_items(task)) as items:
                for item in items:
                    if not isinstance(item, float):
                        task.sent_count += 1
                        yield item
                    else:
                        self._bar.set_progress(video_id, item)
                        yield None
        except EpicError as error:
            task.error = error
        self._bar.set_progress(video_id, 1)
        task.is_produced = True
        yield None

    def _close_completed_tasks(self, consumed_item_tasks: Iterable[VideoTask]) -> None:
        """Count one item for each of `consumed_item_tasks`, and close the completed tasks."""
        for task in consumed_item_tasks:
            task.consumed_count += 1
        for task in [
            task
            for task in self._active_tasks
            if task.is_produced and task.consumed_count == task.sent_count
        ]:
            with defer_stop_signals():  # Defer SIGINT and SIGTERM until the files are committed.
                self._active_tasks.remove(task)
                self._close_task(task)

    def _close_task(self, task: VideoTask) -> None:
        """Commit the files of `task`, or discard them if it failed, and record the outcome."""
        if task.error:
            self._discard_task(task)
            self._summary.record_failure(task.video_id, task.error)
            return
        with task.stack:
            self._producer.finish_video(task)
        self._summary.finished.append(task.video_id)
        if is_frames_identity(task.statuses[0].source):
            self._summary.from_frames.add(task.video_id)

    def _discard_task(self, task: VideoTask) -> None:
        """Unwind the stack of `task` with an error, which deletes its temporary files."""
        error = task.error or EpicError("stopped")
        task.stack.__exit__(type(error), error, None)
