"""Reuse of cached features by a video's content, whatever its name or the command that read it.

A store names its files by video id. Two directories in the work directory add a lookup by content:
`prediction_cache` has the stores' files for videos that were predicted, named by fingerprint, and
`content_index` maps each fingerprint to a video id of the project.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.stores.clips import ClipStore
from epic_common.stores.store import Store, VideoCollection
from epic_common.video.identity import get_file_fingerprint

log = logging.getLogger("epic.extract")

PREDICTION_CACHE = "prediction_cache"
_CONTENT_INDEX = "content_index"


def adopt_cached_files(stores: Sequence[Store], collection: VideoCollection) -> None:
    """Give each video in `collection` the files that were computed from the same content.

    They come from a prediction of the video, or from another id such as its previous name. A video
    that has a valid file keeps it. The videos are also added to the content index.
    """
    work_directory = collection.work_directory
    stores = [store for store in stores if store.is_reusable]
    for video_id in collection.videos:
        # Extraction reports an unreadable video. Another process can move a file first.
        with suppress(EpicError, FileNotFoundError):
            if not (identity := collection.sources.get_identity(video_id)):
                continue
            indexed_id = _read_indexed_id(work_directory, identity)
            other_ids = [indexed_id] if indexed_id not in ("", video_id) else []
            for store in stores:
                _adopt_file(store, work_directory, identity, video_id, other_ids)
            if indexed_id not in collection.videos:
                index_path = _get_index_path(work_directory, identity)
                index_path.parent.mkdir(parents=True, exist_ok=True)
                index_path.write_bytes(video_id.encode(errors="surrogateescape"))


@contextmanager
def share_cached_files(
    stores: Sequence[Store],
    cache_directory: Path,
    get_session_path: Callable[[Store], Path],
    identity: str,
    likely_id: str,
) -> Iterator[None]:
    """Copy a video's cached files to a temporary work directory, and on exit save the changed ones.

    The project's own files are never modified. A failure to save is logged and not raised.

    Args:
        stores: The stores whose files are shared. Clip and flow stores are large, so they are not
            saved.
        cache_directory: The work directory that has the cached files.
        get_session_path: A function that returns the video's temporary file in a store.
        identity: The identity of the video.
        likely_id: The id that the video would have in the project, in case it is not indexed.
    """
    project_ids = {_read_indexed_id(cache_directory, identity), likely_id} - {""}
    session_paths = {store: get_session_path(store) for store in stores if store.is_reusable}
    for store, session_path in session_paths.items():
        with suppress(FileNotFoundError):  # Another process can move a file first.
            if path := _find_reusable_file(store, cache_directory, identity, project_ids):
                _copy_file(path, session_path)
    versions = {store: _get_file_version(path) for store, path in session_paths.items()}
    try:
        yield
    finally:
        try:
            for store, path in session_paths.items():
                if not isinstance(store, ClipStore) and _get_file_version(path) != versions[store]:
                    _copy_file(path, _get_prediction_path(store, cache_directory, identity))
        except OSError as error:
            log.info("The features are not cached in %s: %s.", cache_directory, error.strerror)


def _adopt_file(
    store: Store, work_directory: Path, identity: str, video_id: str, other_ids: Iterable[str]
) -> None:
    """Move or copy a reusable file to the path of `video_id`, unless that has a valid file."""
    if not (path := _find_reusable_file(store, work_directory, identity, other_ids, video_id)):
        return
    target_path = store.get_path(work_directory, video_id)
    _copy_file(path, target_path)  # The store's directory can be on another file system.
    if path == _get_prediction_path(store, work_directory, identity):
        path.unlink(missing_ok=True)


def _find_reusable_file(
    store: Store, work_directory: Path, identity: str, video_ids: Iterable[str], owner_id: str = ""
) -> Path | None:
    """Return the largest file of `identity` in the prediction cache or under one of `video_ids`.

    The result is None if there is no such file, or if `owner_id` already has a valid file.
    """

    def is_reusable(path: Path) -> bool:
        with suppress(EpicError):  # A damaged file is a cache miss.
            return store.can_reuse(path, identity, work_directory)
        return False

    paths = [
        _get_prediction_path(store, work_directory, identity),
        *(store.get_path(work_directory, video_id) for video_id in sorted(video_ids)),
    ]
    if not (paths := [path for path in paths if path.exists()]):
        return None
    owner_path = store.get_path(work_directory, owner_id) if owner_id else None
    if owner_path and owner_path.exists() and is_reusable(owner_path):
        return None
    return max(filter(is_reusable, paths), key=lambda path: path.stat().st_size, default=None)


def _get_prediction_path(store: Store, work_directory: Path, identity: str) -> Path:
    return store.get_path(work_directory / PREDICTION_CACHE, get_file_fingerprint(identity))


def _get_index_path(work_directory: Path, identity: str) -> Path:
    return work_directory / _CONTENT_INDEX / get_file_fingerprint(identity)


def _read_indexed_id(work_directory: Path, identity: str) -> str:
    """Return the id of a video of the project that has `identity`, or ""."""
    path = _get_index_path(work_directory, identity)
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def _get_file_version(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file `path` is replaced, or None if it is missing."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _copy_file(source_path: Path, target_path: Path) -> None:
    with stage_file(target_path) as temporary_path:
        shutil.copyfile(source_path, temporary_path)
