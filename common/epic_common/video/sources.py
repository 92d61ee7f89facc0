"""Lookup of each video's source in the user's directory: a video file, or EPIC's frames."""

import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from epic_common.config import Clock, DataConfig
from epic_common.errors import EpicError, format_suggestion, format_truncated_list
from epic_common.files import VIDEO_SUFFIXES, compute_digest, fingerprint
from epic_common.video.file import VideoFile
from epic_common.video.frame_reader import FrameReader, is_extension_video
from epic_common.video.identity import (
    FRAMES_PREFIX,
    compute_video_identity,
    is_frames_identity,
    match_recorded_identity,
)
from epic_common.video.ids import split_video_path
from epic_common.video.image_sets import list_images
from epic_common.video.pixels import FrameConverter, Pixels
from epic_common.video.reader import VideoReader

# Marks output directories, whose files are also named by video id and are not sources.
OUTPUT_MARKER = ".epic-output"
EPIC_ID = re.compile(r"P\d\d_\d{2,3}")
MAX_IGNORED_OFFSET = 0.125
"""The largest start offset, in seconds, at which the player and first-frame clocks are equal."""
_MAX_HINTS = 20

SourceKind = Literal["video", "rgb", "flow", "object_detection_images"]
Reader = VideoReader | FrameReader


def walk_directories(
    root: Path, *excluded_directories: Path
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk `root` as `os.walk` does, in sorted order, following symbolic links without cycles.

    Hidden directories, output directories and `excluded_directories` are skipped.
    """
    visited_directories = set(map(Path.resolve, excluded_directories))
    for parent, subdirectories, files in os.walk(root, followlinks=True):
        if (
            OUTPUT_MARKER in files
            or (resolved_path := Path(parent).resolve()) in visited_directories
        ):
            subdirectories.clear()
            continue
        visited_directories.add(resolved_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield Path(parent), subdirectories, sorted(files)


class VideoSources:
    """An index of the sources under `root`, by kind and video id. The tree is walked once.

    An id is a file's stem, or any longer suffix of its path. `clock` selects the origin of times.
    """

    def __init__(self, root: Path, clock: Clock | None = None) -> None:
        self.root = root
        self._clock = clock
        self._paths: dict[SourceKind, dict[str, list[Path]]] = defaultdict(dict)
        self._other_files: dict[str, Path] = {}
        self._hints: dict[str, str] = {}
        for directory, subdirectories, files in walk_directories(root):
            paths = [directory / file for file in files]
            stem_counts = Counter(
                path.stem for path in paths if path.suffix.lower() in VIDEO_SUFFIXES
            )
            for path in paths:
                if path.suffix.lower() in VIDEO_SUFFIXES:
                    components = split_video_path(os.path.normpath(path))
                    self._add_source("video", components, path)
                    if stem_counts[path.stem] > 1:
                        self._add_source(
                            "video", [*components[:-1], components[-1] + path.suffix.lower()], path
                        )
                elif path.suffix == ".tar" and EPIC_ID.fullmatch(path.stem):
                    self._add_source(self._infer_image_kind(path), [path.stem], path)
                elif path.suffix.lower() not in (".jpg", ".png"):
                    self._other_files |= dict.fromkeys((path.stem, path.name), path)
            for path in filter(_is_frame_directory, [directory / name for name in subdirectories]):
                self._add_source(self._infer_image_kind(path), [path.name], path)
                subdirectories.remove(path.name)

    @classmethod
    def from_config(cls, config: DataConfig) -> Self:
        """Return the index of `config.videos`, with the configured clock."""
        # EPIC's labels count from the first frame.
        return cls(config.videos, config.clock or ("first-frame" if config.dataset else None))

    @classmethod
    def from_file(cls, path: Path, video_id: str, clock: Clock | None = None) -> Self:
        """Return an index that contains the file `path` as `video_id`."""
        sources = cls(path, clock)
        sources._add_source("video", [video_id], path)
        return sources

    def list_video_files(self) -> list[Path]:
        """Return all video files except hidden ones, such as the `._` files that macOS creates."""
        video_paths = {path for paths in self._paths["video"].values() for path in paths}
        return sorted(path for path in video_paths if not path.name.startswith("."))

    def has_source(self, video_id: str, kind: SourceKind) -> bool:
        return video_id in self._paths[kind]

    def match_path_suffix(self, components: Sequence[str]) -> tuple[int, str]:
        """Return how many trailing `components` of a path match a video's, and that video's id.

        The path may be from another host. The id is the shortest that identifies the video
        uniquely. Without a match, the result is (0, "").
        """
        paths_by_id = self._paths["video"]
        suffixes = [
            "/".join(components[-suffix_length:])
            for suffix_length in range(1, min(len(components), 32) + 1)
        ]
        if not (matches := list(itertools.takewhile(paths_by_id.__contains__, suffixes))):
            return 0, ""
        paths = paths_by_id[matches[-1]]
        depth = len(paths[0].relative_to(self.root).parts)
        return min(len(matches), depth), next(
            suffix for suffix in matches if len(paths_by_id[suffix]) == len(paths)
        )

    def select_by_extension(self, video_id: str, file_name: str) -> str:
        """Return `video_id`, with the extension of `file_name` if it is ambiguous without it."""
        extended_id = video_id + Path(file_name.strip()).suffix.lower()
        if extended_id != video_id and self.has_source(extended_id, "video"):
            try:
                self.find_path(video_id)
            except EpicError:
                return extended_id
        return video_id

    def find_path(self, video_id: str, kind: SourceKind | None = None) -> Path:
        """Return the path of a source of `video_id`: by default the file, else the RGB frames.

        Raises:
            EpicError: There is no source of that `kind`, or several with different content.
        """
        if not self._paths["video"] and not self.root.is_dir():
            raise EpicError(f"{self.root} is not a directory. Set data.videos in the config.")
        kind = kind or self._get_default_kind(video_id)
        if not self.has_source(video_id, kind):
            subject = "the video is" if kind == "video" else f"its {kind} frames are"
            match_description = "no file with a video's extension" if kind == "video" else "nothing"
            raise EpicError(
                f"{subject} missing: {match_description} under {self.root} has that name. "
                f"Add the file, or correct the id or data.videos.{self._format_hint(video_id)}"
            )
        paths = self._paths[kind][video_id]
        if len(paths) == 1:
            return paths[0]
        if "/" in video_id:
            paths = [path for path in paths if self._get_video_id(path) == video_id] or paths
        # Prefer a tar to its extracted copy, as its truncation is detectable. A GIF is a preview.
        paths = [
            path for path in paths if not path.is_dir() and path.suffix.lower() != ".gif"
        ] or paths
        if any(_hash_source(path) != _hash_source(paths[0]) for path in paths[1:]):
            ids = [other_id for other_id in map(self._get_video_id, paths) if other_id != video_id]
            ids = ids or [path.name for path in paths if path.suffix != paths[0].suffix]
            hint = f"Use a path as the id, such as {ids[0]}, or rename" if ids else "Rename"
            raise EpicError(
                f"several different files have that name: {format_truncated_list(paths)}. "
                f"{hint} the other files."
            )
        return paths[0]

    def open_reader(
        self, video_id: str, thread_count: int = 1, gpu_index: int | None = None
    ) -> Reader:
        """Return a reader for `video_id`, with times on the selected clock."""
        path = self.find_path(video_id)
        if self._get_default_kind(video_id) != "video":
            return FrameReader(path, 50 if is_extension_video(video_id) else 60)
        return VideoReader(path, thread_count, gpu_index=gpu_index, clock=self.get_clock(video_id))

    def read_frames(self, video_id: str, times: Sequence[float]) -> list[Pixels]:
        """Return the upright RGB frames (H, W, 3) of `video_id` at the ascending `times`."""
        with self.open_reader(video_id) as reader:
            converter = FrameConverter(reader.first_frame, reader.pixel_aspect)
            return [converter.to_rgb(frame) for frame in reader.read_frames_at(times)]

    def get_clock(self, video_id: str) -> Clock:
        """Return the clock of `video_id`, or raise `EpicError` if it is ambiguous and unset."""
        if self._clock == "first-frame" or not self.has_source(video_id, "video"):
            return "first-frame"
        path = self.find_path(video_id)
        if (
            offset := _read_start_offset(path, compute_video_identity(path, _hash_source(path)))
        ) <= MAX_IGNORED_OFFSET:
            return "first-frame"
        if self._clock is None:
            raise EpicError(
                f"The first frame of {path} is at {offset:.2f} s on a player's clock, so "
                'timestamps are ambiguous. Set data.clock = "player" if times are as a '
                'player or labelling tool shows them, or "first-frame" (`epic predict` also '
                "accepts --clock)."
            )
        return "player"

    def get_identity(
        self, video_id: str, previous_identity: str = "", kind: SourceKind | None = None
    ) -> str:
        """Return the source's identity, or `previous_identity` if it still matches or none exists.

        If `previous_identity` identifies a video file, official frames are ignored: deleting the
        video must not cause its artifacts to be rebuilt at 256p.
        """
        if kind is None:
            is_from_file = previous_identity and not is_frames_identity(previous_identity)
            kind = "video" if is_from_file else self._get_default_kind(video_id)
        if not self.has_source(video_id, kind):
            return previous_identity
        path = self.find_path(video_id, kind)
        if kind != "video":
            return FRAMES_PREFIX + _hash_source(path)
        is_player_clock = self._clock == "player" and self.get_clock(video_id) == "player"
        return match_recorded_identity(
            compute_video_identity(path, _hash_source(path), is_player_clock), previous_identity
        )

    def _get_default_kind(self, video_id: str) -> SourceKind:
        return (
            "rgb"
            if self.has_source(video_id, "rgb") and not self.has_source(video_id, "video")
            else "video"
        )

    def _add_source(self, source_kind: SourceKind, components: list[str], path: Path) -> None:
        """Register `path` under every suffix of `components`."""
        for start in range(len(components)):
            self._paths[source_kind].setdefault("/".join(components[start:]), []).append(path)

    def _get_video_id(self, path: Path) -> str:
        return "/".join(split_video_path(str(path.relative_to(self.root))))

    def _format_hint(self, video_id: str) -> str:
        """Return a suggestion for the error about the missing `video_id`, or ""."""
        if other_file := self._other_files.get(video_id.rpartition("/")[2]):
            return f" If {other_file.name} is a video, copy it into an MP4 file with ffmpeg."
        # Fuzzy matching is slow, and a few suggestions suffice to diagnose the error.
        if not EPIC_ID.fullmatch(video_id) and len(self._hints) < _MAX_HINTS:
            known_ids = (
                other_id
                for other_id in self._paths["video"]
                if other_id.count("/") == video_id.count("/")
            )
            self._hints[video_id] = format_suggestion(video_id, known_ids)
        return self._hints.get(video_id, "")

    def _infer_image_kind(self, path: Path) -> SourceKind:
        directories = {self.root.name, *path.relative_to(self.root).parts}
        if "object_detection_images" in directories:
            return "object_detection_images"
        return "flow" if directories & {"flow", "flow_frames"} or (path / "u").is_dir() else "rgb"


@functools.lru_cache(2**16)
def _read_start_offset(path: Path, _identity: str) -> float:
    """Return the start offset of `path`, in seconds. `_identity` only extends the cache key."""
    with VideoFile(path, enable_probing=False) as file:
        return file.start_offset


def _is_frame_directory(directory: Path) -> bool:
    if not EPIC_ID.fullmatch(directory.name):
        return False
    with os.scandir(directory) as entries:  # The directory may have 200,000 files.
        names = [entry.name.lower() for entry in itertools.islice(entries, 20)]
    has_video = any(Path(name).suffix in VIDEO_SUFFIXES for name in names)
    return not has_video and any(name in ("u", "v") or name.endswith(".jpg") for name in names)


def _hash_source(path: Path) -> str:
    """Return the fingerprint of a file, or a digest of sampled frames for a directory."""
    if not path.is_dir():
        if not path.exists():
            raise EpicError(f"{path}: no such file, or a broken symbolic link.")
        return fingerprint(path)
    samples = []
    for _, images in sorted(list_images(path).items()):
        frame_numbers = sorted(images)
        sampled_frame_numbers = (
            frame_numbers[0],
            frame_numbers[len(frame_numbers) // 2],
            frame_numbers[-1],
        )
        samples.append(
            [
                len(frame_numbers),
                *(
                    fingerprint(Path(images[frame_number].path))
                    for frame_number in sampled_frame_numbers
                ),
            ]
        )
    return compute_digest(samples)
