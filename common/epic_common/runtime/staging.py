"""Atomic replacement of a directory, with cleanup after a killed writer."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from epic_common.runtime.cluster import BusyError, acquire_lock

_NEW = "new"
_OLD = "old"
_LOCK_NAME = "staging"


@contextmanager
def stage_directory(target_directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `target_directory` if the block succeeds."""
    target_directory.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_directories(target_directory)
    with (
        tempfile.TemporaryDirectory(
            prefix=f".{target_directory.name}.", dir=target_directory.parent
        ) as temporary_directory,
        acquire_lock(staging_directory := Path(temporary_directory), _LOCK_NAME),
    ):
        (staging_directory / _NEW).mkdir()
        yield staging_directory / _NEW
        try:
            if target_directory.exists():
                target_directory.rename(staging_directory / _OLD)
            (staging_directory / _NEW).rename(target_directory)
        finally:
            _restore_target(staging_directory, target_directory)
    # A writer that was killed between its two renames left the only copy of the previous target.
    _remove_abandoned_directories(target_directory)


def _remove_abandoned_directories(target_directory: Path) -> None:
    """Delete the staging directories of `target_directory` whose lock no process holds."""
    for directory in target_directory.parent.glob(
        f".{glob.escape(target_directory.name)}.????????/"
    ):
        entry_names = {path.name for path in directory.iterdir()} - {".locks"}
        has_only_backup = _OLD in entry_names and not target_directory.exists()
        if entry_names and entry_names <= {_NEW, _OLD} and not has_only_backup:
            with suppress(BusyError):
                with acquire_lock(directory, _LOCK_NAME):
                    pass  # Released first, as Windows cannot delete an open lock file.
                shutil.rmtree(directory)


def _restore_target(staging_directory: Path, target_directory: Path) -> None:
    if (staging_directory / _OLD).exists() and not target_directory.exists():
        (staging_directory / _OLD).rename(target_directory)
