"""The project's label files and video ids, for consistent label files under `--out`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from epic_common.config import DataConfig
from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_common.video.ids import split_video_path
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import list_split_paths, read_dataset
from epic_manifests.participants import infer_participant, normalize_name


class VideoName(NamedTuple):
    """The identifiers by which a written label file refers to its video."""

    video_id: str
    participant: str = ""
    is_external: bool = False
    """Whether the video is outside `data.videos`, where another video has its file name."""


def list_label_files(config: DataConfig | None, output_directory: Path) -> set[Path]:
    """Return the resolved paths that the splits read.

    A bundle has no `config`, so every `epic.toml` in the current directory or above
    `output_directory` is used instead.
    """
    configs = [config] if config else []
    for directory in () if config else (Path.cwd(), *output_directory.absolute().parents):
        with suppress(EpicError, OSError):
            configs.append(load_config(directory / "epic.toml").data)
    return {path.resolve() for data_config in configs for path in list_split_paths(data_config)}


class VideoNamer:
    """A resolver of video names that the project maps back to the same file and participant."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._sources = VideoSources.from_config(config)

    def get_name(self, video_path: Path, default_id: str) -> VideoName:
        """Return the id and the participant to write in the label files of `video_path`.

        `default_id` is the video's path relative to the directory that the user passed.
        """
        resolved_path = video_path.resolve()
        if segment := self._labelled_videos.get(resolved_path):
            return VideoName(segment.video_id, segment.participant)
        if path := self._project_videos.get(resolved_path):
            components = split_video_path(os.path.normpath(path))
            candidates = self._sources.match_path_suffix(components)[1], default_id
            video_id = max(
                filter(lambda name: self._sources.has_source(name, "video"), candidates), key=len
            )
            video_id = self._sources.select_by_extension(video_id, path.name)
            relative_components = split_video_path(str(path.relative_to(self._sources.root)))
            return VideoName(video_id, self._find_participant([video_id, *relative_components]))
        components = split_video_path(str(video_path.absolute()))
        participant = self._find_participant(default_id.split("/"))
        if self._sources.has_source(components[-1], "video"):
            suffixes = ("/".join(components[-depth:]) for depth in range(2, len(components) + 1))
            unused_ids = (name for name in suffixes if not self._sources.has_source(name, "video"))
            return VideoName(next(unused_ids, default_id), participant, is_external=True)
        return VideoName(default_id, participant)

    def _find_participant(self, names: Iterable[str]) -> str:
        """Return the first known participant that one of `names` refers to, or ""."""
        keys = (normalize_name(text) for name in names for text in (infer_participant(name), name))
        return next((self._participants[key] for key in keys if key in self._participants), "")

    @cached_property
    def _segments(self) -> list[Segment]:
        """One segment of each labelled video, or none if the labels are invalid."""
        with suppress(EpicError, OSError):
            return [
                group[0] for group in read_dataset(self._config, True)[0].group_by_video().values()
            ]
        return []

    @cached_property
    def _participants(self) -> dict[tuple[str, ...], str]:
        """The labelled participants, by normalised name."""
        return {
            normalize_name(segment.participant): segment.participant for segment in self._segments
        }

    @cached_property
    def _project_videos(self) -> dict[Path, Path]:
        """The video files under `data.videos`, by resolved path."""
        return {path.resolve(): path for path in self._sources.list_video_files()}

    @cached_property
    def _labelled_videos(self) -> dict[Path, Segment]:
        """One segment of each labelled video, by the resolved path of its file."""
        segments_by_path = {}
        for segment in self._segments:
            with suppress(EpicError):
                segments_by_path[self._sources.find_path(segment.video_id).resolve()] = segment
        return segments_by_path
