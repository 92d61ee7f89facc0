"""Submission zip files for the recognition, anticipation and detection challenges."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Task
from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.stores.scores import TimedAction, Timeline
from epic_ensemble.actions import Ranking
from epic_manifests.manifest import Manifest

ACTION_COUNT = 100


@dataclass(frozen=True)
class SplitResults:
    """One test split's results, as log-probabilities."""

    ids: list[str]
    verb: NDArray[np.float64]  # (segments, verbs)
    noun: NDArray[np.float64]  # (segments, nouns)
    actions: Ranking


def get_challenge_name(anticipation: float | None) -> str:
    """Return the challenge for members with this `anticipation`, in seconds.

    Raises:
        EpicError: If `anticipation` is below the challenge's minimum of 1 second.
    """
    if anticipation is None:
        return "action_recognition"
    if anticipation < 1:
        raise EpicError(
            f"The challenge forbids frames from the last second before an action, but the "
            f"members have anticipation = {anticipation:g}. Train them with anticipation = 1.0."
        )
    return "action_anticipation"


def write_submission(
    path: Path,
    manifest: Manifest,
    results: dict[str, SplitResults],
    supervision_levels: dict[str, int],
    challenge: str,
) -> None:
    """Validate each split's `results` against the rules in `manifest`, and write the zip."""
    rules = manifest.submission
    for split in rules.files:
        _check_results(results[split], split, manifest)
    header = {"version": rules.version, "challenge": challenge}
    header_json = json.dumps({**header, **(supervision_levels if rules.states_supervision else {})})
    with (
        stage_file(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=2) as archive,
    ):
        for split, file_name in rules.files.items():
            # Stream the JSON: as Python objects, EK-100's 6.5 million scores would take 1 GB.
            with archive.open(file_name, "w") as file:
                file.write(f'{header_json[:-1]}, "results": {{'.encode())
                for index, entry in enumerate(_serialize_results(results[split])):
                    file.write(f"{',' if index else ''}{entry}".encode())
                file.write(b"}}")


def write_detections(
    path: Path,
    manifest: Manifest,
    timelines: Mapping[str, Timeline],
    classes: Mapping[Task, Sequence[str]],
    supervision_levels: dict[str, int],
) -> None:
    """Write `timelines`, keyed by video id, to `path` as an action detection submission."""
    verb_indices, noun_indices = (
        {class_name: index for index, class_name in enumerate(classes[task])} for task in TASKS
    )

    def serialize_action(action: TimedAction) -> dict[str, object]:
        verb = verb_indices[action.verb or ""]
        noun = noun_indices[action.noun or ""]
        labels = {"verb": verb, "noun": noun, "action": f"{verb},{noun}"}
        return labels | {"score": action.score, "segment": [action.start, action.stop]}

    rules = manifest.submission
    results = {
        video_id: list(map(serialize_action, timeline.actions))
        for video_id, timeline in timelines.items()
    }
    header = {"version": rules.version, "challenge": "action_detection", **supervision_levels}
    (file_name,) = rules.files.values()
    with (
        stage_file(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.writestr(file_name, json.dumps(header | {"results": results}, allow_nan=False))


def _check_results(results: SplitResults, split: str, manifest: Manifest) -> None:
    """Check that `results` has the official class and segment counts, and finite scores."""
    rules = manifest.submission
    counts = {
        "verbs": results.verb.shape[1],
        "nouns": results.noun.shape[1],
        split: len(results.ids),
    }
    for key, actual_count in counts.items():
        if actual_count != rules.counts[key]:
            description = key if key != split else f"segments in {split}"
            raise EpicError(
                f"A submission to {manifest.title} requires {rules.counts[key]} {description}, "
                f"but the annotations have {actual_count}. "
                "Use the complete official annotation files."
            )
    if not all(
        np.isfinite(scores).all() for scores in (results.verb, results.noun, results.actions.scores)
    ):
        raise EpicError(f"The split {split!r} has non-finite scores; no submission was written.")


def _serialize_results(results: SplitResults) -> Iterator[str]:
    """Yield the JSON text `"id":{"verb":...,"noun":...,"action":...}` for each segment."""
    verb_format, noun_format = (
        ",".join(f'"{label}":%.8g' for label in range(scores.shape[1]))
        for scores in (results.verb, results.noun)
    )
    pair_format = ",".join(['"%d,%d":%.8g'] * ACTION_COUNT)
    template = (
        f'%s:{{"verb":{{{verb_format}}},"noun":{{{noun_format}}},"action":{{{pair_format}}}}}'
    )
    ranking = results.actions
    for row, segment_id in enumerate(results.ids):
        triples = np.stack([ranking.verbs[row], ranking.nouns[row], ranking.scores[row]], axis=1)
        values = np.concatenate([results.verb[row], results.noun[row], triples.ravel()]).tolist()
        yield template % (json.dumps(segment_id), *values)
