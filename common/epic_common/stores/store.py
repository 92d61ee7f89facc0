"""The `Store` interface: one artifact per video, and a check of whether it is up to date."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_common.spans import Span
from epic_common.video.identity import is_frames_identity, match_recorded_identity
from epic_common.video.ids import get_file_stem
from epic_common.video.sources import SourceKind, VideoSources
from epic_common.video.static_frames import ThumbnailReader


@dataclass(frozen=True)
class VideoCollection:
    """The videos of one job, with their sources, their segments and the work directory."""

    work_directory: Path
    sources: VideoSources
    videos: dict[str, list[Segment]]
    """Segments by video id."""
    is_complete: bool = True
    """Whether the stores cover whole videos. If not, they are partial and must be discarded."""
    extra_spans: Sequence[Span] = ()
    """Spans that partial clip and flow stores cover in addition to the segments."""


@dataclass(frozen=True)
class CacheStatus:
    """The status of one video's file in one store."""

    path: Path
    source: str
    """Identity of the video. It is empty if neither the video nor a record of it exists."""
    duration: float
    """Duration in seconds, from a valid record or else estimated from the segments."""
    reasons: list[str] = field(default_factory=list)
    """Reasons why a run cannot read the file. The list is empty if the file is up to date."""
    record: Any = None
    """Record of the file if its existing rows are valid, even if others are missing."""
    cached: Any = ()
    """Keys of the rows in the file: ticks or spans."""
    missing: Any = ()
    """Keys of the required rows that are not in the file."""
    has_stale_pooling: bool = False
    """Whether the pooled segment features, which no run reads, are out of date."""

    @property
    def is_pending(self) -> bool:
        """Whether extraction has to write the file."""
        return bool(self.reasons) or self.has_stale_pooling


class Store(ABC):
    """A directory with one file per video. Stores with the same directory can be merged."""

    kind: ClassVar[str]
    """Name of the store's directory in `data.work`, and of its `epic-extract` command."""
    suffix: ClassVar[str]
    is_reusable: ClassVar[bool] = True
    """Whether the files depend only on a video's content, so that other ids can have copies."""
    name: str = ""
    """Name of the subdirectory that distinguishes stores of the same `kind`."""

    def get_directory(self, work_directory: Path) -> Path:
        return work_directory / self.kind / self.name

    def get_path(self, work_directory: Path, video_id: str) -> Path:
        return self.get_directory(work_directory) / f"{get_file_stem(video_id)}{self.suffix}"

    @abstractmethod
    def get_status(
        self, collection: VideoCollection, video_id: str, clip_status: CacheStatus | None = None
    ) -> CacheStatus:
        """Return the status of the file of `video_id`, without extracting or writing anything.

        `clip_status` is the video's status in its `FrameStore`, if the caller has it already.
        """

    @abstractmethod
    def estimate_bytes(self, segments: Sequence[Segment]) -> float:
        """Return an upper estimate of the file size in bytes for the video of `segments`."""

    @abstractmethod
    def read_source(self, path: Path) -> str:
        """Return the identity of the source that the existing file `path` was computed from."""

    def can_reuse(self, path: Path, identity: str, work_directory: Path) -> bool:
        """Return whether the existing file `path` is valid for the video that has `identity`.

        Raises:
            EpicError: If the file is unreadable.
        """
        source = self.read_source(path)
        return match_recorded_identity(identity, source) == source

    def check_can_extract(  # noqa: B027
        self, collection: VideoCollection, video_id: str, status: CacheStatus
    ) -> None:
        """Raise `EpicError` if a source that is required to update the file is unavailable."""

    def merge_requirements(self, other_store: Any) -> "Store":
        """Return a store that also covers the rows of `other_store`, in the same directory."""
        return self


class FrameStore(Store):
    """A store of downscaled frames. It records the identity and duration of each video."""

    @abstractmethod
    def open_thumbnails(self, path: Path) -> AbstractContextManager[ThumbnailReader]:
        """Open the file `path` to detect blank and frozen frames."""


def check_has_source(
    collection: VideoCollection, video_id: str, status: CacheStatus, operation: str
) -> None:
    """Raise `EpicError` if rows are missing and the source of the existing rows is unavailable.

    All rows of a file must come from the same kind of source: a video or extracted frames.
    `operation` is the verb for the error message, such as "detect".
    """
    source_kind: SourceKind = "rgb" if is_frames_identity(status.source) else "video"
    if len(status.missing) and not collection.sources.has_source(video_id, source_kind):
        root = collection.sources.root
        raise EpicError(
            f"the video is missing from {root}, and the {operation} step requires more frames."
        )
