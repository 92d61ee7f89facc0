"""The CSV file of per-segment predictions, with class names."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epic_common.config import Task
from epic_common.files import stage_file
from epic_common.segments import Segment
from epic_ensemble.combiner import Predictions


def write_predictions(
    path: Path,
    segments: list[Segment],
    classes: dict[Task, tuple[str, ...]],
    predictions: Predictions,
    extra_columns: Mapping[str, Sequence[object]] = {},
) -> None:
    """Write one CSV row per segment: its top-1 predictions, its labels and `extra_columns`."""
    scores = predictions.fused
    actions = predictions.actions
    columns: dict[str, Sequence[object]] = {
        "narration_id": [escape_formula(segment.id) for segment in segments],
        "video_id": [escape_formula(segment.video_id) for segment in segments],
        "start": [segment.start for segment in segments],
        "stop": [segment.stop for segment in segments],
    }
    names = {task: [escape_formula(name) for name in classes[task]] for task in scores}
    for task, task_scores in scores.items():
        columns[task] = [names[task][label] for label in task_scores.argmax(axis=1)]
        columns[f"{task}_score"] = _to_rounded_probabilities(task_scores.max(axis=1))
    if actions:
        columns["action_verb"] = [names["verb"][label] for label in actions.verbs[:, 0]]
        columns["action_noun"] = [names["noun"][label] for label in actions.nouns[:, 0]]
        columns["action_score"] = _to_rounded_probabilities(actions.scores[:, 0])
    for task in scores:
        if segments[0].get_label(task) is not None:
            columns[f"true_{task}"] = [
                escape_formula(segment.get_class_name(task, classes[task])) for segment in segments
            ]
    columns |= extra_columns
    with (
        stage_file(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def _to_rounded_probabilities(log_probabilities: NDArray[np.float64]) -> list[float]:
    return [round(value, 5) for value in np.exp(log_probabilities).tolist()]


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
