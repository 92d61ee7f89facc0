"""The directory of a training run, and the record of its model."""

import copy
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from epic_common.config import Head, NetworkConfig, RunConfig, Task
from epic_common.config.fields import RESOLVED, set_nested_value
from epic_common.config.root import parse_run
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import check_file_name, compute_digest
from epic_common.models.references import DETECTOR, Models
from epic_common.stores.artifacts import Artifact, BugFix, UnreadableError
from epic_common.stores.embeddings import EncoderMetadata
from epic_common.video.static_frames import StaticLimits

LISTS_TENSOR = "epic.lists"
"""Name of the tensor with the fields that grow with the data. The header is limited to 100 MB."""
TRAINING_DATA = "the training segments, their labels, videos or detections"
_MIN_BATCH_NORM_SIZE = 4
_LIST_FIELDS = ("trained_on", "detector_origins", "pairs")
_GRADIENT_FIX = BugFix(2, "could compute wrong gradients for short clips in bf16 on a CPU")

Pairs = tuple[tuple[str, str, int], ...]
"""Verb, noun and training segment count of each action class."""


class GapSummary(BaseModel):
    """The fractions of a timeline model's training videos that lie between labelled segments."""

    background: float
    """Fraction that is trained as background."""
    unlabelled: float = 0
    """Fraction that is excluded from training."""
    background_videos: str = ""
    """Truncated list of the videos that have background gaps."""
    unlabelled_videos: str = ""
    """Truncated list of the videos that have excluded gaps."""

    def remove_video_names(self) -> "GapSummary":
        """Return a copy without the lists of videos."""
        return GapSummary(background=self.background, unlabelled=self.unlabelled)

    @property
    def notes(self) -> list[str]:
        """Messages with the `background` and `unlabelled` fractions and `train.gaps` options."""
        background_videos, unlabelled_videos = (
            f" in {video_names}" if video_names else ""
            for video_names in (self.background_videos, self.unlabelled_videos)
        )
        background_note = (
            f"The gaps between labels{background_videos}, {self.background:.0%} of the training "
            "video, are learnt as no action. If they contain unlabelled actions, set "
            'train.gaps = "unlabelled".'
        )
        unlabelled_note = (
            f"The gaps{unlabelled_videos}, {self.unlabelled:.0%} of the training video, may "
            "contain unlabelled actions, so training skips them. If they contain none, set "
            'train.gaps = "background".'
        )
        return [background_note] * (self.background > 0) + [unlabelled_note] * (self.unlabelled > 0)


class RunRecord(Artifact):
    """The record of a trained model: its settings, classes and training data."""

    FORMAT = "epic-run"
    VERSION = 4

    settings: dict[str, Any]
    """The serialised `RunConfig`, without the keys of `models`."""
    models: Models
    classes: dict[Task, tuple[str, ...]]
    clip_width: int = 0
    """Channel count of the cached clip features."""
    object_width: int
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    frozen_batch_norm: bool = False
    reference_batch: int = 0
    """Hardware-independent default micro-batch size, or 0 if the model has no batch norm."""
    has_video_statistics: bool = False
    """Whether the pretrained batch-norm statistics are from video, and so frozen by default."""
    training_data: str
    """Digest of the training segments, their labels and their videos."""
    labels: dict[Task, str]
    """Digest of only the training segments and their labels, for each labelled task."""
    trained_on: tuple[str, ...] = ()
    """The `Segment.key` of each training segment."""
    detector_origins: tuple[str, ...] = ()
    """Videos that the run's detector may have been fine-tuned on."""
    pairs: Pairs = ()
    """Classes of an action head: each verb-noun pair in the training data, with its count.

    A stack's record also has some pairs that are not in the training data.
    """
    median_seconds: float = 0
    """Median duration of a stack's training segments."""
    gaps: GapSummary | None = None
    """Summary of the gaps between labels, if the run has a timeline model."""
    static_limits: StaticLimits | None = None
    isolates_splits: bool = False
    """Whether each segment's context excluded the spans of its video that are in other splits."""
    encoder: EncoderMetadata | None = None
    weights_digest: str = ""
    """Digest of the model's tensors. It is empty until they are saved."""

    @property
    def run(self) -> RunConfig:
        """Config of the run, rebuilt from `settings` and `models`."""
        table = copy.deepcopy(self.settings)
        for key, ref in self.models.items():
            set_nested_value(table, key, ref and ref.location)
        return parse_run(table, RESOLVED)

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Settings and models that determine the trained weights, by config key."""
        return get_run_inputs(self.run, self.models)

    @property
    def inputs(self) -> dict[str, Any]:
        return self.fingerprint | {
            "batch_norm_batch": get_batch_norm_size(self.run, self),
            "the classes": self.classes,
            TRAINING_DATA: self.training_data,
        }

    @property
    def identity(self) -> str:
        """Digest of the weights or, if that is not recorded, of the settings and the data."""
        return self.weights_digest or compute_digest(
            [self.settings, self.classes, self.training_data]
        )

    @property
    def revisions(self) -> tuple[str, str]:
        """Hugging Face commit of the detector, and the concatenated commits of the encoders."""
        keys = [DETECTOR, *(spec.model_key for _, spec in sorted(self.run.features.items()))]
        detector_revision, *encoder_revisions = (
            ref.revision if (ref := self.models.get(key)) else "" for key in keys
        )
        return detector_revision, "".join(encoder_revisions)

    @property
    def fixes(self) -> list[BugFix]:
        """Bug fixes after `code_revision` that apply to a run with these settings."""
        if self.code_revision >= _GRADIENT_FIX.revision:
            return []
        run = NetworkConfig.narrow_type(self.run)  # No earlier revision had another estimator.
        has_short_clips = run.uses_cnn and run.frames < (17 if run.backbone == "i3d" else 6)
        return [_GRADIENT_FIX] if has_short_clips and run.precision in ("auto", "bf16") else []

    @property
    def head_sizes(self) -> dict[Head, int]:
        """Class count of each head."""
        heads = self.run.heads
        return {head: len(self.pairs if head == "action" else self.classes[head]) for head in heads}

    @property
    def action_classes(self) -> NDArray[np.intp]:
        """Verb index and noun index of each of `pairs`: (pairs, 2)."""
        verbs, nouns = (
            {name: index for index, name in enumerate(names)} for names in self.classes.values()
        )
        return np.array([(verbs[verb], nouns[noun]) for verb, noun, _ in self.pairs])

    def to_safetensors(self) -> tuple[str, NDArray[np.uint8]]:
        """Return the JSON for the safetensors header, and the bytes of `LISTS_TENSOR`."""
        list_fields_json = json.dumps({name: getattr(self, name) for name in _LIST_FIELDS}).encode()
        return self.to_json(_LIST_FIELDS), np.frombuffer(
            zlib.compress(list_fields_json, 1), np.uint8
        ).copy()


def get_run_inputs(run: RunConfig, models: Models) -> dict[str, Any]:
    """Return the settings of `run` and the `models` that determine its weights, by config key."""
    return run.get_fingerprint() | models


def get_batch_norm_size(run: RunConfig, record: RunRecord) -> int:
    """Return the clip count of a batch-norm batch, or 0 if batch norm is frozen or absent.

    `record` describes the network and its pretrained weights, and `run` has the settings.
    """
    if not record.reference_batch:
        return 0
    run = NetworkConfig.narrow_type(run)
    micro_batch_size = min(run.micro_batch or record.reference_batch, run.batch_size)
    is_batch_norm_frozen = run.freeze_batch_norm
    if is_batch_norm_frozen is None:
        # Below `_MIN_BATCH_NORM_SIZE` clips, batch mean and variance are high-variance estimates.
        is_batch_too_small = micro_batch_size < _MIN_BATCH_NORM_SIZE and run.weights != "random"
        # Replacing video-pretrained running statistics with batch statistics shifts the feature
        # distribution: see docs/results.md.
        is_batch_norm_frozen = is_batch_too_small or (
            record.has_video_statistics and run.micro_batch is None
        )
    return 0 if is_batch_norm_frozen and run.decodes_clips else micro_batch_size


def serialize_run_settings(run: RunConfig) -> dict[str, Any]:
    """Return the settings of `run` for its record, without model locations or local paths."""
    excluded_fields: dict[str, Any] = {"backbone": True, "detections": {"detector", "weights"}}
    for key in run.model_locations:
        set_nested_value(excluded_fields, key, True)
    settings = run.model_dump(mode="json", exclude=excluded_fields)
    if run.external_features:
        settings["clip_features"]["folder"] = "."
    return settings


@dataclass(frozen=True)
class RunDirectory:
    """The paths of one training run's files."""

    path: Path

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        """Checkpoint of the run in progress. An older model is kept until that run finishes."""
        return self.path / "checkpoint.safetensors"

    @property
    def superseded_marker(self) -> Path:
        """Marker file of a run that `epic run` replaced because one of its tasks has no labels."""
        return self.path / "superseded"

    def get_scores_path(self, split: str) -> Path:
        return self.path / "scores" / f"{split}.npz"


def get_run_directory(work_directory: Path, run_name: str) -> RunDirectory:
    return RunDirectory(work_directory / "runs" / check_file_name(run_name, "The run name"))


def read_finished_runs(work_directory: Path) -> dict[str, RunRecord]:
    """Return the record of each run in `work_directory` that has a model, by run name."""
    model_paths = sorted(work_directory.glob("runs/[!.]*/model.safetensors"))
    return {path.parent.name: read_run_record(path) for path in model_paths}


def list_superseded_runs(work_directory: Path) -> set[str]:
    """Return the names of the runs that have a `superseded_marker`."""
    return {
        path.name
        for path in work_directory.glob("runs/*")
        if RunDirectory(path).superseded_marker.exists()
    }


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata in the header of the safetensors file `path`."""
    return _read_model_header(path, with_lists=False)[0]


def read_run_record(path: Path) -> RunRecord:
    metadata, list_fields = _read_model_header(path, with_lists=True)
    return RunRecord.from_json(metadata.get("epic", ""), path, list_fields)


def _read_model_header(path: Path, with_lists: bool) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the header's metadata and, if `with_lists`, the fields in `LISTS_TENSOR`."""
    try:
        with safe_open(path, "np") as file:
            has_lists = with_lists and LISTS_TENSOR in file.keys()  # noqa: SIM118 (not a dict)
            text = zlib.decompress(file.get_tensor(LISTS_TENSOR).tobytes()) if has_lists else "{}"
            return file.metadata() or {}, json.loads(text)
    except (SafetensorError, zlib.error, ValueError) as error:
        raise UnreadableError(f"{path} is damaged ({error}).") from error


def check_same_classes(
    task: Task, stored_classes: tuple[str, ...], current_classes: tuple[str, ...], origin: object
) -> None:
    """Raise `EpicError` if the `stored_classes` of `origin` differ from `current_classes`."""
    if stored_classes != current_classes:
        mismatch_indices = (
            index
            for index, pair in enumerate(zip(stored_classes, current_classes, strict=False))
            if len({*pair}) > 1
        )
        first_mismatch_index = next(mismatch_indices, 0)
        raise EpicError(
            f"{origin} has {len(stored_classes)} {task}s, and the annotations have "
            f"{len(current_classes)}. The class lists differ from index {first_mismatch_index}: "
            f"stored {format_truncated_list(stored_classes[first_mismatch_index:], 3)}; "
            f"current {format_truncated_list(current_classes[first_mismatch_index:], 3)}. "
            "Use the annotations that the model was trained with, or retrain."
        )
