"""The progress bar and the summary of an extraction job."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from epic_common.errors import format_count, raise_errors
from epic_common.runtime.progress import create_progress_bar
from epic_common.segments import Segment, estimate_duration

log = logging.getLogger("epic.extract")


@dataclass
class Summary:
    """The outcome of an extraction job for each video.

    Attributes:
        finished: The ids of the videos that the job extracted.
        up_to_date: The ids of the videos that needed no extraction.
        failed: The error message of each failed video, by video id.
        from_frames: The ids of the videos that were read from frame images.
        frames: The number of frames that the detector processed.
        boxes: The total number of boxes in those frames.
        directories: The directories of the stores.
    """

    finished: list[str] = field(default_factory=list)
    up_to_date: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    from_frames: set[str] = field(default_factory=set)
    frames: int = 0
    boxes: int = 0
    directories: list[str] = field(default_factory=list)
    logs_first_failure: bool = True
    """Whether to log the first failure immediately, as the job can run for hours."""
    start_time: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        elapsed_seconds = time.monotonic() - self.start_time
        lines = [
            f"{format_count(len(self.finished), 'video')} extracted, "
            f"{len(self.up_to_date)} up to date, {len(self.failed)} failed, "
            f"in {elapsed_seconds:.1f} s."
        ]
        if self.frames:
            lines.append(
                f"{self.frames:,} frames processed "
                f"({self.frames / elapsed_seconds:.1f} per second), "
                f"{self.boxes / self.frames:.1f} boxes per frame."
            )
        if self.from_frames:
            video_count = format_count(len(self.from_frames), "video")
            lines.append(f"{video_count} read from 256p frames instead of video files.")
        return "\n".join(
            [*lines, *(f"Output directory: {directory}" for directory in self.directories)]
        )

    def deduplicate_videos(self) -> None:
        """List each video once, even if several stores processed it."""
        self.finished = [
            video_id for video_id in dict.fromkeys(self.finished) if video_id not in self.failed
        ]
        processed_ids = {*self.finished, *self.failed}
        self.up_to_date = [
            video_id for video_id in dict.fromkeys(self.up_to_date) if video_id not in processed_ids
        ]

    def record_failure(self, video_id: str, error: Exception) -> None:
        if self.logs_first_failure and not self.failed:
            log.warning("Skipping %s: %s", video_id, error)
        self.failed[video_id] = str(error)

    def raise_if_failed(self) -> None:
        """Raise one `EpicError` that lists all failed videos, if there are any."""
        raise_errors(
            f"{format_count(len(self.failed), 'video')} failed. The other videos are saved. "
            "Fix these errors and rerun:",
            [f"{video_id}: {error_message}" for video_id, error_message in self.failed.items()],
            max_count=100,
        )


class VideoProgressBar:
    """A thread-safe progress bar over several videos, measured in seconds of video."""

    def __init__(self, title: str, segments_by_video: dict[str, list[Segment]]) -> None:
        self._durations = {
            video_id: math.ceil(estimate_duration(segments))
            for video_id, segments in segments_by_video.items()
        }
        self._completed_seconds = dict.fromkeys(segments_by_video, 0)
        self._lock = threading.Lock()
        total_seconds = sum(self._durations.values())
        self._bar = create_progress_bar(
            None, title, total_seconds, unit="s of video", measures_stage=True
        )

    def set_progress(self, video_id: str, fraction: float) -> None:
        """Record that `fraction` of the video `video_id` is complete."""
        increment = int(fraction * self._durations[video_id]) - self._completed_seconds[video_id]
        if increment > 0:
            self._completed_seconds[video_id] += increment
            with self._lock:
                self._bar.update(increment)

    def close(self) -> None:
        self._bar.close()


@contextmanager
def show_model_loading(model_location: str) -> Iterator[None]:
    """Show a progress bar with the elapsed time while the block loads a model."""
    title = f"load {Path(model_location).name}"
    with create_progress_bar(None, title, 1, unit="models", delay=1) as bar:
        yield
        bar.update()
