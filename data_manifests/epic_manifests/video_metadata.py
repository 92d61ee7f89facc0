"""The video metadata that labels depend on: video ids, durations and frame times.

Extraction stores the metadata, so that the videos can be deleted and are not scanned again.
"""

import functools
import math
import re
from pathlib import Path, PurePath

import numpy as np
from pydantic import BaseModel

from epic_common.config import DataConfig
from epic_common.errors import EpicError
from epic_common.files import VIDEO_SUFFIXES, compute_digest, write_text
from epic_common.stores.artifacts import Record
from epic_common.video.file import END_TOLERANCE, VideoFile
from epic_common.video.ids import split_video_path, to_video_id
from epic_common.video.sources import MAX_IGNORED_OFFSET, VideoSources
from epic_manifests.entries import Frame, Time, Timecode
from epic_manifests.timestamps import parse_timecode

_MAX_SHEET_NAME_LENGTH = 31
_NTSC_FACTOR = 1000 / 1001
_EXTERNAL_PATH = re.compile(r"[/\\]|\w+:[/\\]|\.\.")


class Timing(BaseModel):
    """The duration, start offsets, frame rate and frame times of one video. Times are seconds."""

    source: str
    duration: float
    lead: float
    """The time of the video's first frame."""
    player_lead: float | None = None
    """The time of the first frame on a player's clock, regardless of the clock of `lead`."""
    rate: float
    """The frame rate, measured from the frame times if labels refer to frame numbers."""
    timecode: str | None
    frames: dict[int, float] = {}
    """The time of each frame number that labels refer to."""


_NO_VIDEO = Timing(source="", duration=math.inf, lead=0, rate=1, timecode=None)


class VideoMetadataRecord(Record):
    """The video ids and timings that are stored in the work directory."""

    FORMAT = "epic-video-facts"
    VERSION = 1

    ids: dict[str, str] = {}
    """The resolved video id of each list of media paths, by the digest of the list."""
    timings: dict[str, Timing] = {}

    def save(self, work_directory: Path) -> None:
        """Merge this record into the one stored in `work_directory`."""
        stored_record = _read_record(work_directory)
        merged_record = VideoMetadataRecord(
            ids=stored_record.ids | self.ids, timings=stored_record.timings | self.timings
        )
        if merged_record != stored_record:
            write_text(_get_record_path(work_directory), merged_record.to_json())


def _get_record_path(work_directory: Path) -> Path:
    return work_directory / "video_facts.json"


def _read_record(work_directory: Path) -> VideoMetadataRecord:
    path = _get_record_path(work_directory)
    return (
        VideoMetadataRecord.from_json(path.read_text("utf-8"), path)
        if path.exists()
        else VideoMetadataRecord()
    )


class VideoMetadata:
    """A lazy reader of video ids and timings, which opens a video only if a label requires it."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self.record = VideoMetadataRecord()
        self._matches: dict[str, tuple[int, str]] = {}
        self.has_accessed_videos = False

    @functools.cached_property
    def sources(self) -> VideoSources:
        self.has_accessed_videos = True
        return VideoSources.from_config(self._config)

    @functools.cached_property
    def _stored_record(self) -> VideoMetadataRecord:
        return _read_record(self._config.work)

    def resolve_id(self, media: tuple[str, ...], has_video_ids: bool) -> str:
        """Return the id of the video that a label file refers to by the paths in `media`.

        If `has_video_ids`, a relative path is a video id, and is not searched for.
        """
        if has_video_ids and not _EXTERNAL_PATH.match(media[0].strip()):
            return self._resolve_relative_path(media[0].strip())
        key = compute_digest(media)
        if key not in self.record.ids:
            video_id = self._stored_record.ids.get(key)
            if video_id is None or self.sources.has_source(video_id, "video"):
                video_id = self._match_by_suffix(media)
                if (
                    has_video_ids
                    and ".." in split_video_path(media[0])
                    and not self.sources.has_source(video_id, "video")
                ):
                    raise EpicError(f"{media[0]!r} is not a valid path under {self.sources.root}.")
            self.record.ids[key] = video_id
        return self.record.ids[key]

    def resolve_sheet(self, sheet_name: str) -> str | None:
        """Return the id of the video that a workbook's sheet is named after, if there is one."""
        key = compute_digest(["sheet", sheet_name])
        candidate_ids = {to_video_id(sheet_name)} if split_video_path(sheet_name) else set()
        if len(sheet_name) == _MAX_SHEET_NAME_LENGTH:  # Excel truncates a longer name.
            stems = (to_video_id(path.name) for path in self.sources.list_video_files())
            candidate_ids |= {stem for stem in stems if stem.startswith(sheet_name)}
        existing_ids = [name for name in candidate_ids if self.sources.has_source(name, "video")]
        video_id = existing_ids[0] if len(existing_ids) == 1 else self._stored_record.ids.get(key)
        if video_id:
            self.record.ids[key] = video_id
        return video_id

    def _resolve_relative_path(self, relative_path: str) -> str:
        """Return the video id for `relative_path`, using its extension to disambiguate."""
        video_id = to_video_id(relative_path)
        if PurePath(relative_path).suffix.lower() not in VIDEO_SUFFIXES:
            return video_id
        key = compute_digest([relative_path])
        selected_id = self.sources.select_by_extension(video_id, relative_path)
        if not self.sources.has_source(video_id, "video"):
            selected_id = self._stored_record.ids.get(key, video_id)
        if selected_id != video_id:
            self.record.ids[key] = selected_id
        return selected_id

    def _match_by_suffix(self, media: tuple[str, ...]) -> str:
        """Return the id of the video whose path has the longest common suffix with `media`."""
        matches = [
            (self.sources.match_path_suffix(split_video_path(media_path)), media_path)
            for media_path in media
        ]
        (match_length, video_id), media_path = max(matches, key=lambda match: match[0][0])
        if not match_length:
            return to_video_id(media[0]).rpartition("/")[2]
        other_length, other_path = self._matches.setdefault(video_id, (match_length, media_path))
        if (
            match_length != other_length
            and min(len(split_video_path(media_path)), len(split_video_path(other_path))) > 1
        ):
            raise EpicError(
                f"{media_path} and {other_path} both resolve to the video {video_id}. Move each "
                f"video to a subdirectory of {self.sources.root} that matches the path in its "
                "labels."
            )
        return self.sources.select_by_extension(video_id, media_path)

    def has_timing(self, video_id: str) -> bool:
        """Return whether the video is present, or has a stored timing."""
        is_present = self.sources.has_source(video_id, "video") or self.sources.has_source(
            video_id, "rgb"
        )
        return is_present or video_id in self._stored_record.timings

    def get_timing(
        self, video_id: str, frame_numbers: set[int] | None = None, with_player_lead: bool = False
    ) -> Timing:
        """Return the timing of `video_id`. Open the file only if the stored timing is unusable.

        A stored timing is unusable if it is stale or incomplete.
        The result includes the time of each of `frame_numbers`. `with_player_lead`
        requests `Timing.player_lead`, which may be missing from a stored timing.
        """
        timing = self.record.timings.get(video_id) or self._stored_record.timings.get(video_id)
        source = self.sources.get_identity(video_id, timing.source if timing else "")
        frame_numbers = frame_numbers or set()
        is_lead_missing = with_player_lead and timing and timing.player_lead is None
        should_read_player_lead = is_lead_missing and self.sources.has_source(video_id, "video")
        if (
            not timing
            or source != timing.source
            or frame_numbers - timing.frames.keys()
            or should_read_player_lead
        ):
            frame_numbers = frame_numbers.union(timing.frames if timing else ())
            with self.sources.open_reader(video_id) as reader:
                reader.check_complete()
                times, rate = [0.0], reader.frame_rate  # EPIC's frames have a constant rate.
                if frame_numbers and isinstance(reader, VideoFile):
                    times = [*reader.read_frame_times().tolist(), reader.duration]
                    deltas = np.diff(times)  # A header's rate may be a default or span pauses.
                    rate = float(1 / deltas[deltas < 1.5 * np.median(deltas)].mean())
                timing = Timing(
                    source=source,
                    duration=reader.duration,
                    lead=reader.start_offset if self.sources.get_clock(video_id) == "player" else 0,
                    player_lead=reader.start_offset
                    if reader.start_offset > MAX_IGNORED_OFFSET
                    else 0,
                    rate=rate,
                    timecode=getattr(reader, "timecode", None),
                    frames={
                        frame_number: _get_frame_time(frame_number, times, rate)
                        for frame_number in frame_numbers
                    },
                )
        self.record.timings[video_id] = timing
        return timing

    def to_seconds(self, video_id: str, times: list[Time]) -> list[float]:
        """Convert `times`, which are from one file's labels of `video_id`, to seconds."""
        if all(isinstance(time, float) for time in times):
            return times  # type: ignore[return-value]
        frames = [time for time in times if isinstance(time, Frame)]
        native_frames = {frame.number for frame in frames if not frame.rate}
        timecodes = [time for time in times if isinstance(time, Timecode)]
        if native_frames and not self.has_timing(video_id):
            raise EpicError(
                f"the video is missing from {self.sources.root}, and its labels use frame numbers. "
                "Add the video or, with `clip_features` and no videos, set data.frame_rate."
            )
        timing = _NO_VIDEO
        if timecodes or self.has_timing(video_id):
            on_player_clock = any(frame.on_player_clock for frame in frames)
            timing = self.get_timing(
                video_id, native_frames | ({0} if timecodes else set()), on_player_clock
            )
        origin = self._resolve_timecode_origin(timecodes, timing) if timecodes else 0

        def convert_time(time: Time) -> float:
            if isinstance(time, Timecode):
                return timing.lead + _convert_timecode(time, time.rate or timing.rate) - origin
            if isinstance(time, Frame):
                if not time.rate:
                    return timing.frames[time.number]
                player_lead = (timing.player_lead or 0) if time.on_player_clock else 0
                return timing.lead + max(time.number / time.rate - player_lead, 0)
            return time

        return [round(convert_time(time), 6) for time in times]

    def _resolve_timecode_origin(self, timecodes: list[Timecode], timing: Timing) -> float:
        """Return the timecode of the video's first frame in seconds, on the clock of `timecodes`.

        Without `data.timecode_start`, the origin is zero or the video's start timecode, whichever
        puts all `timecodes` within the video.
        """
        rate = timecodes[0].rate or timing.rate
        configured_start = self._config.timecode_start
        if configured_start:
            start = parse_timecode(configured_start)
            assert start is not None, "the config is validated"
            return _convert_timecode(start._replace(drops_frames=timecodes[0].drops_frames), rate)
        start_timecode = parse_timecode(timing.timecode or "")
        timecode_seconds = [_convert_timecode(timecode, rate) for timecode in timecodes]
        valid_origins = {
            origin
            for origin in (
                0,
                _convert_timecode(start_timecode, timing.rate) if start_timecode else 0,
            )
            if origin <= min(timecode_seconds)
            and max(timecode_seconds) <= origin + timing.duration + END_TOLERANCE
        }
        if len(valid_origins) != 1:
            raise EpicError(
                "the timecodes could be relative to 00:00:00:00 or to the video's start timecode "
                f"{timing.timecode}. Set data.timecode_start to the timecode of the first frame."
                if valid_origins
                else f"the timecodes are outside the video's duration of {timing.duration:.2f} s. "
                "If the first frame is not at 00:00:00:00, set data.timecode_start to its "
                'timecode, such as "01:00:00:00".'
            )
        return valid_origins.pop()


def _get_frame_time(frame_index: int, times: list[float], frame_rate: float) -> float:
    """Return the time of `frame_index`, extrapolated at `frame_rate` past the end of `times`.

    A segment that ends after the video is then clamped or rejected by the duration check.
    """
    last_index = len(times) - 1
    return times[min(frame_index, last_index)] + max(frame_index - last_index, 0) / frame_rate


def _convert_timecode(timecode: Timecode, frame_rate: float) -> float:
    """Convert `timecode` to seconds at `frame_rate`, accounting for NTSC and drop-frame."""
    nominal_rate = max(round(frame_rate), 1)
    if timecode.frames >= nominal_rate:
        raise EpicError(
            f"a timecode's frame field is {timecode.frames}, but the frame rate is {nominal_rate} "
            "fps. Set data.frame_rate to the rate of the timecodes."
        )
    frame_number = timecode.seconds * nominal_rate + timecode.frames
    minutes = timecode.seconds // 60
    if timecode.drops_frames:
        if nominal_rate % 30:
            raise EpicError(
                "drop-frame timecodes require 29.97 or 59.94 fps, but the frame rate is "
                f"{frame_rate:.2f}. Set data.frame_rate to the rate of the timecodes."
            )
        frame_number -= nominal_rate // 15 * (minutes - minutes // 10)
    is_ntsc = timecode.drops_frames or abs(frame_rate / (nominal_rate * _NTSC_FACTOR) - 1) < 3e-4
    return frame_number / (nominal_rate * _NTSC_FACTOR if is_ntsc else nominal_rate)
