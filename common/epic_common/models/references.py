"""References to the location and identity of a model's weights or code, without loading them."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from epic_common.config import WEIGHT_SUFFIXES
from epic_common.errors import EpicError
from epic_common.files import compute_digest, compute_file_digest

DETECTOR = "detections.detector"
DETECTOR_WEIGHTS = "detections.weights"


class ModelRef(BaseModel):
    """A reference to a model. Local models compare equal by content, regardless of their path."""

    model_config = ConfigDict(frozen=True)

    location: str
    """A built-in name, a hub id, a URL, or a path. A record stores a path as `./name`."""
    digest: str = ""
    """Digest of the content of a local file or directory. It is empty for a remote model."""
    revision: str = ""
    """Commit of a Hugging Face model, if known. It is checked on loading, and not by `==`."""

    @classmethod
    def from_location(cls, location: str) -> Self:
        """Return a reference to `location`, with a content digest if it is an absolute path."""
        path = Path(location)
        if not path.is_absolute():
            return cls(location=location)
        if not path.exists():
            raise EpicError(f"{path}: no such file. Correct the path in the config.")
        if path.is_dir():
            files = sorted(
                file for file in path.iterdir() if file.suffix in (".json", *WEIGHT_SUFFIXES)
            )
        else:
            files = _list_config_files(path) if path.suffix == ".py" else [path]
        return cls(
            location=location, digest=compute_digest([compute_file_digest(file) for file in files])
        )

    @property
    def identity(self) -> str:
        """Value that equality compares: `digest` for a local model, and otherwise `location`."""
        return self.digest or self.location

    @property
    def label(self) -> str:
        """Name for messages and directory names. For a local model, it is `name@digest`."""
        name = self.to_portable().location.removeprefix("./")
        return f"{name}@{self.digest}" if self.digest else name

    def to_portable(self) -> Self:
        """Return a copy without an absolute path, so that stored files can be moved or shared."""
        path = Path(self.location)
        return self.model_copy(update={"location": f"./{path.stem}"} if path.is_absolute() else {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelRef) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return repr(self.label)


Models = dict[str, ModelRef | None]
"""References by config key. None denotes the model's default published weights."""


def create_references(**locations: str | None) -> Models:
    """Return a reference for each of `locations`, by key. None remains None."""
    return {
        key: None if location is None else ModelRef.from_location(location)
        for key, location in locations.items()
    }


def to_portable_references(models: Mapping[str, ModelRef | None]) -> Models:
    return {key: ref and ref.to_portable() for key, ref in models.items()}


def _list_config_files(config_path: Path) -> list[Path]:
    """Return the mmdetection config `config_path` and the local files that it inherits from."""
    files = [config_path.resolve()]
    for file in files:
        try:
            statements = ast.parse(file.read_bytes()).body
        except (SyntaxError, ValueError) as error:
            raise EpicError(f"{file} is not a valid mmdetection config: {error}") from error
        for statement in statements:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "_base_":
                names = [
                    node.value
                    for node in ast.walk(statement.value)
                    if isinstance(node, ast.Constant)
                ]
                base_paths = [(file.parent / str(name)).resolve() for name in names]
                files.extend(
                    base_path
                    for base_path in base_paths
                    if base_path.is_file() and base_path not in files
                )
    return files
