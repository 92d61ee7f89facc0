"""Manifests of the official datasets, loaded from this package's TOML files."""

import tomllib
from importlib.resources import files

from epic_common.config import Section, Task


class SplitManifest(Section):
    """The annotation file of an official split, and its filter on participants."""

    file: str
    participants: tuple[str, ...] | None = None
    without_participants: tuple[str, ...] = ()
    unseen_participants: str | None = None

    def has_participant(self, participant: str) -> bool:
        is_included = self.participants is None or participant in self.participants
        return is_included and participant not in self.without_participants


class SubmissionManifest(Section):
    """The submission format of a dataset's challenge server."""

    version: str
    files: dict[str, str]
    """The JSON file in the zip for each test split."""
    counts: dict[str, int]
    """The numbers of verbs, nouns and each split's segments that the server expects."""
    states_supervision: bool = False


class Manifest(Section):
    """The annotation files and submission format of an official dataset."""

    title: str
    classes: dict[Task, str]
    splits: dict[str, SplitManifest]
    submission: SubmissionManifest
    many_shot: dict[str, str] = {}
    tail: dict[Task, str] = {}


def load_manifest(dataset: str) -> Manifest:
    text = files("epic_manifests").joinpath(f"{dataset}.toml").read_text(encoding="utf-8")
    return Manifest.model_validate(tomllib.loads(text))
