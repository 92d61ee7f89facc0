"""The output directory of `epic predict --out`. A file that the user edited is never replaced."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import (
    compute_file_digest,
    compute_text_digest,
    fingerprint,
    read_text,
    remove_temporary_files,
    write_text,
)
from epic_common.runtime.cluster import acquire_lock
from epic_common.stores.artifacts import Artifact
from epic_common.video.identity import (
    compute_video_identity,
    get_file_fingerprint,
    match_recorded_identity,
)
from epic_common.video.ids import get_file_stem
from epic_manifests.predicted_labels import RECORD_DIRECTORY, WrittenTimeline
from epic_workflow.predict.collection import ProtectedLabelsError
from epic_workflow.predict.label_formats import format_elan, format_split_csv, format_webvtt
from epic_workflow.predict.prediction import Prediction
from epic_workflow.predict.project_labels import VideoName

_VIDEO_KEY = "the video"
_FORMATS = ("csv", "eaf", "json", "vtt")


class TimelineRecord(Artifact):
    """The record of one video's timeline: its inputs, its prediction and its files."""

    FORMAT = WrittenTimeline.FORMAT

    made_from: dict[str, Any]
    prediction: Prediction
    files: dict[str, str] = {}
    """The digest of each file as it was written, by format."""

    @property
    def inputs(self) -> dict[str, Any]:
        # A record without this key has a timeline with no gaps.
        return {"everywhere": True} | self.made_from


class TimelineDirectory:
    """A directory of timelines, each stored in every format with a `TimelineRecord`.

    Args:
        directory: The output directory.
        inputs: The identity of the models and the options that determine a timeline.
        overwrite: Whether to replace stale timelines that were not edited.
        label_files: The resolved paths that the splits read, which are never replaced.
    """

    def __init__(
        self,
        directory: Path,
        inputs: Mapping[str, Any],
        overwrite: bool,
        label_files: Collection[Path],
    ) -> None:
        self._directory = directory
        self._record_directory = directory / RECORD_DIRECTORY
        self._inputs = inputs
        self._overwrite = overwrite
        self._label_files = label_files

    def load_or_predict(
        self,
        video_path: Path,
        default_id: str,
        video_name: VideoName,
        predict: Callable[[Path], Prediction],
    ) -> Prediction:
        """Return the stored timeline of `video_path`, or call `predict` if it is missing or stale.

        Missing files are written. `default_id` sets their stem, and `video_name` their video id.
        """
        identity = compute_video_identity(video_path, fingerprint(video_path))
        stem = self._select_stem(video_path, identity, default_id, video_name.video_id)
        paths = {suffix: self._directory / suffix / f"{stem}.{suffix}" for suffix in _FORMATS}
        inputs = {**self._inputs, _VIDEO_KEY: identity}
        record_path = self._record_directory / f"{stem}.json"
        with acquire_lock(self._record_directory, stem, wait=True):
            record = _read_record(record_path)
            # An earlier release's identity omits the rotation, so --overwrite treats it as stale.
            if record and (not self._overwrite or _list_edited_files(paths, record)):
                inputs[_VIDEO_KEY] = match_recorded_identity(identity, record.made_from[_VIDEO_KEY])
            if record is None or record.get_stale_reasons(inputs):
                self._check_replaceable(paths, record, inputs)
                prediction = predict(video_path)
                self._check_replaceable(paths, record, inputs)  # A prediction can take hours.
                for path in paths.values():
                    path.unlink(missing_ok=True)
                record = TimelineRecord(
                    made_from=inputs | {_VIDEO_KEY: identity}, prediction=prediction
                )
            prediction = replace(record.prediction, video=str(video_path))
            texts = {
                "csv": format_split_csv(prediction, video_name),
                "eaf": format_elan(prediction, video_path, video_name, paths["eaf"].parent),
                "json": json.dumps(prediction.as_dict(), indent=2) + "\n",
                "vtt": format_webvtt(prediction),
            }
            if texts := {
                suffix: text for suffix, text in texts.items() if not paths[suffix].exists()
            }:
                digests = record.files | {
                    suffix: compute_text_digest(text) for suffix, text in texts.items()
                }
                # Write the record first, so that a crash leaves no file that appears to be edited.
                contents = {record_path: record.model_copy(update={"files": digests}).to_json()}
                contents |= {paths[suffix]: text for suffix, text in texts.items()}
                for path, text in contents.items():
                    remove_temporary_files(path)
                    write_text(path, text)
        return prediction

    def _select_stem(
        self, video_path: Path, video_identity: str, default_id: str, video_id: str
    ) -> str:
        """Return the file stem of `default_id`, or of `video_id` if another video has that stem."""
        stem = get_file_stem(default_id)
        unique_stem = get_file_stem(video_id)
        record = _read_record(self._record_directory / f"{stem}.json")
        has_collision = record and not (
            get_file_fingerprint(record.made_from[_VIDEO_KEY])
            == get_file_fingerprint(video_identity)
            or Path(record.prediction.video).resolve() == video_path.resolve()
        )
        return (
            unique_stem
            if has_collision or (self._record_directory / f"{unique_stem}.json").exists()
            else stem
        )

    def _check_replaceable(
        self, paths: Mapping[str, Path], record: TimelineRecord | None, inputs: Mapping[str, Any]
    ) -> None:
        """Raise `EpicError` if one of `paths` is read by a split, edited, or needs --overwrite."""
        existing_paths = [path for path in paths.values() if path.exists()]
        if protected_paths := [
            path for path in existing_paths if path.resolve() in self._label_files
        ]:
            raise ProtectedLabelsError(
                "skipped, because a split reads its label file in "
                f"{protected_paths[0].parent.parent}. "
                "For a new timeline, pass another --out directory."
            )
        if edited_paths := _list_edited_files(paths, record):
            raise EpicError(
                "the new timeline would overwrite edited files: "
                f"{format_truncated_list(edited_paths)}. "
                "Move those files, or pass another --out directory."
            )
        if existing_paths and record and not self._overwrite:
            raise EpicError(
                f"the timeline in {self._directory} is stale: "
                f"{format_truncated_list(record.get_stale_reasons(inputs))}. "
                "Pass --overwrite, or pass another --out directory."
            )


def _read_record(path: Path) -> TimelineRecord | None:
    """Return the record in the file `path`, or None if it does not exist."""
    return TimelineRecord.from_json(read_text(path), path) if path.exists() else None


def _list_edited_files(paths: Mapping[str, Path], record: TimelineRecord | None) -> list[Path]:
    """Return the existing `paths` whose digests differ from those in `record`."""
    digests = record.files if record else {}
    return [
        path
        for suffix, path in paths.items()
        if path.exists() and compute_file_digest(path) != digests.get(suffix)
    ]
