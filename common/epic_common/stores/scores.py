"""The `.npz` file of a run's scores for one split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from epic_common.config import Head
from epic_common.files import stage_file
from epic_common.segments import Segment
from epic_common.stores.artifacts import Artifact
from epic_common.stores.npz import read_npz
from epic_common.stores.runs import RunRecord

ARRAY_KEYS = (
    "narration_id",
    "uid",
    "verb_output",
    "noun_output",
    "action_output",
    "action_classes",
)
MODEL_INPUT = "the model"
SEGMENTS_INPUT = "the set of segments and their videos"


class TimedAction(NamedTuple):
    """One action of a predicted timeline. `verb` or `noun` is None if it has no model."""

    start: float
    stop: float
    verb: str | None
    noun: str | None
    score: float


class Timeline(BaseModel):
    """The predicted actions of one video, and its duration in seconds."""

    duration: float
    actions: list[TimedAction]


class ScoresRecord(Artifact):
    """The record of a score file: the model, the scored data and any predicted timelines."""

    FORMAT = "epic-scores"
    VERSION = RunRecord.VERSION

    model: RunRecord
    views: int
    segments: str
    """Digest of the scored segments and their videos."""
    videos: dict[str, str]
    """Source identity of the clips, flow or features, by video id."""
    timelines: dict[str, Timeline] = {}
    """Timeline of each untrimmed video that is only in this split, if the model predicts any."""

    @property
    def inputs(self) -> dict[str, Any]:
        sources = {f"the video {name}": source for name, source in self.videos.items()}
        return {
            "views": self.views,
            MODEL_INPUT: self.model.identity,
            SEGMENTS_INPUT: self.segments,
            **sources,
        }


def write_scores(
    path: Path,
    record: ScoresRecord,
    segments: Sequence[Segment],
    scores: Mapping[Head, NDArray[np.float32]],
) -> None:
    """Save each head's log-probabilities (segments, classes) under the official `.npz` keys."""
    arrays: dict[str, Any] = {
        "narration_id": [segment.id for segment in segments],
        "segment_key": [segment.key for segment in segments],
        **{f"{head}_output": head_scores for head, head_scores in scores.items()},
        **({"action_classes": record.model.action_classes} if "action" in scores else {}),
        "epic": np.bytes_(record.to_json()),
    }
    with stage_file(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def read_scores(path: Path) -> tuple[dict[str, NDArray[Any]], ScoresRecord | None]:
    """Return the arrays of the score file `path`, and its record, or None if it has none."""
    arrays = read_npz(path, (*ARRAY_KEYS, "segment_key", "epic"))
    header = arrays.pop("epic", None)
    return arrays, None if header is None else ScoresRecord.from_json(header.item(), path)
