"""Base classes and helpers of the two HDF5 caches, for detections and for embeddings."""

import copy
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import h5py

from epic_common.errors import EpicError
from epic_common.files import compute_digest
from epic_common.models.references import Models
from epic_common.stores.artifacts import Artifact, UnreadableError
from epic_common.stores.store import Store


class CacheRecord(Artifact):
    """The record of one HDF5 cache file."""

    settings: dict[str, Any]
    """Settings that determine the content of a row."""
    models: Models
    source: str
    """Identity of the video."""
    precision: str = ""
    """Precision in which the rows were computed. Several are joined, as in "bf16+fp32"."""

    @property
    def model_revision(self) -> str:
        """Hugging Face commit of the model that computed the rows, or "" if it has none."""
        return ""

    @classmethod
    def from_file(cls, file: h5py.File, path: Path) -> Self:
        """Parse the record of the open cache `file`. `path` is for error messages."""
        return cls.from_json(file.attrs.get("epic", ""), path)

    @property
    def inputs(self) -> dict[str, Any]:
        return {**self.settings, **self.models, "the video": self.source}


def merge_precisions(*precision_names: str) -> str:
    """Return the sorted union of the precisions in `precision_names`, joined by "+"."""
    return "+".join(
        sorted(
            {
                precision
                for precision_name in precision_names
                for precision in precision_name.split("+")
                if precision
            }
        )
    )


@contextmanager
def open_cache(path: Path, command: str = "detections") -> Iterator[h5py.File]:
    """Open the cache file `path` read-only. An error names the `command` that recreates it."""
    try:
        # Immutable files need no lock, and locks fail on some network file systems.
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UnreadableError(
            f"{path} cannot be read ({error}). Delete it and run `epic-extract {command}`."
        ) from error
    with file:
        yield file


class CacheStore(Store):
    """A store of HDF5 files, in a directory that its `settings` and `models` identify."""

    suffix = ".h5"
    _record_class: type[CacheRecord]
    settings: dict[str, Any]
    models: Models
    samplers: set[Any]
    """Samplers of the runs that read this cache. They determine the required rows."""

    def merge_requirements(self, other_store: Self) -> Self:
        merged_store = copy.copy(self)
        merged_store.samplers = self.samplers | other_store.samplers
        return merged_store

    @abstractmethod
    def get_revision(self, work_directory: Path) -> str:
        """Return the hub commit to load: the run's if it is pinned, else that of the cached files.

        This keeps rows from different commits out of one cache.
        """

    def read_source(self, path: Path) -> str:
        return self._read_record(path).source

    def can_reuse(self, path: Path, identity: str, work_directory: Path) -> bool:
        record = self._read_record(path)
        revision = record.model_revision
        return (
            (record.settings, record.models) == (self.settings, self.models)
            and (not revision or self.get_revision(work_directory) in ("", revision))
            and super().can_reuse(path, identity, work_directory)
        )

    def _read_record(self, path: Path) -> CacheRecord:
        with open_cache(path, self.kind) as file:
            return self._record_class.from_file(file, path)

    def _iter_records(self, directory: Path) -> Iterator[Any]:
        """Yield the record of each readable file in `directory`. `get_status` reports the rest."""
        for path in directory.glob("[!.]*.h5"):
            with suppress(EpicError):
                yield self._read_record(path)

    def _resolve_name(self, work_directory: Path, infix: str = "") -> str:
        """Return the name of the directory that contains this cache, or else a new name.

        An existing cache matches by content, so a local model file can be renamed.
        """
        parent_directory = work_directory / self.kind
        labels = {key: ref and ref.label for key, ref in self.models.items()}
        prefix = re.sub(r"[^\w.-]+", "-", next(iter(labels.values())) or "")[:60].strip(".-")
        directory_name = f"{prefix}{infix}_{compute_digest(labels | self.settings)[:8]}"
        if not (parent_directory / directory_name).exists() and any(
            ref and ref.digest for ref in self.models.values()
        ):
            for directory in sorted(parent_directory.glob("*/")):
                record = next(self._iter_records(directory), None)
                if record and (record.settings, record.models) == (self.settings, self.models):
                    return directory.name
        return directory_name
