"""The subsets of classes and participants that the official metrics report separately."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epic_common.config import TASKS, DataConfig
from epic_common.errors import EpicError
from epic_manifests.manifest import load_manifest
from epic_manifests.tables import read_table
from epic_manifests.vocabulary import parse_class_number

log = logging.getLogger("epic.data")


@dataclass(frozen=True)
class Subsets:
    """The many-shot classes, tail classes and unseen participants of an official split.

    A class is `(verb,)`, `(noun,)` or, for actions, `(verb, noun)`.
    """

    many_shot: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    tail: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    unseen_participants: set[str] = field(default_factory=set)


def load_subsets(config: DataConfig, split: str) -> Subsets:
    """Return the subsets of `split`, which are empty for a custom dataset or a missing file."""
    if config.dataset is None or config.annotations is None:
        return Subsets()
    manifest = load_manifest(config.dataset)
    directory = config.annotations
    unseen_file = manifest.splits[split].unseen_participants
    file_names = [
        *manifest.many_shot.values(),
        *manifest.tail.values(),
        *filter(None, [unseen_file]),
    ]
    if missing_names := [name for name in file_names if not (directory / name).is_file()]:
        log.warning(
            "The challenge-specific metrics are omitted: %s is missing.",
            directory / missing_names[0],
        )
        return Subsets()
    rows = (
        read_table(directory / unseen_file, {"id": ["participant_id"]}, ["id"])
        if unseen_file
        else []
    )
    return Subsets(
        many_shot={
            target: _read_class_numbers(directory / name, TASKS if target == "action" else [target])
            for target, name in manifest.many_shot.items()
        },
        tail={
            task: _read_class_numbers(directory / name, [task])
            for task, name in manifest.tail.items()
        },
        unseen_participants={row["id"] for _, row in rows},
    )


def _read_class_numbers(path: Path, tasks: Sequence[str]) -> list[tuple[int, ...]]:
    """Read one tuple of class numbers, in the order of `tasks`, from each row of `path`."""
    rows = read_table(path, {task: (f"{task}_class", task) for task in tasks}, tasks)
    try:
        return [tuple(parse_class_number(row[task]) for task in tasks) for _, row in rows]
    except ValueError as error:
        raise EpicError(f"{path}: {error}.") from error
