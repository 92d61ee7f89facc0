"""In-place access to EPIC's numbered JPEGs, in a tar or a directory."""

import functools
import os
import re
import tarfile
from pathlib import Path
from typing import NamedTuple

from epic_common.errors import EpicError

_IMAGE_NAME = re.compile(r"(?:^|/)(?:([uv])/)?(?!\.)[^/]*?(\d+)\.jpe?g$", re.IGNORECASE)


class Blob(NamedTuple):
    """A file, or a byte range of a tar."""

    path: str
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


ImageSet = dict[str, dict[int, Blob]]
"""Images by number, for each channel: "" for colour, "u" and "v" for flow."""


def list_images(path: Path) -> ImageSet:
    """Return the images in the tar or directory `path`, by channel and frame number."""
    file_stat = path.stat()
    return (
        _list_tar(path, file_stat.st_size, file_stat.st_mtime_ns)
        if path.is_file()
        else _list_directory(path)
    )


def check_tar_end(path: Path) -> None:
    """Raise `EpicError` if the tar `path` is truncated, without listing it, which takes seconds."""
    marker_size = 2 * tarfile.BLOCKSIZE
    _check_end_marker(path, max(path.stat().st_size - marker_size, 0), marker_size)


def _check_end_marker(path: Path, offset: int, marker_size: int) -> None:
    """Raise `EpicError` unless `path` has `marker_size` zero bytes at an aligned `offset`."""
    if offset % tarfile.BLOCKSIZE or Blob(str(path), offset, marker_size).read() != bytes(
        marker_size
    ):
        raise EpicError(f"{path} is truncated. Download it again.")


def _index_images(named_blobs: list[tuple[str, Blob]]) -> ImageSet:
    images: ImageSet = {}
    for name, blob in named_blobs:
        if match := _IMAGE_NAME.search(name):
            images.setdefault(match[1] or "", {})[int(match[2])] = blob
    return images


@functools.lru_cache(maxsize=16)
def _list_tar(path: Path, _size: int, _mtime_ns: int) -> ImageSet:
    """Return the images in the tar `path`. `_size` and `_mtime_ns` only extend the cache key."""
    try:
        with tarfile.open(path, "r:") as tar:
            tar_path = str(path)
            named_blobs = [
                (member.name, Blob(tar_path, member.offset_data, member.size))
                for member in tar
                if member.isfile()
            ]
            end_offset = tar.offset
    except tarfile.TarError as error:
        raise EpicError(
            f"{path} is truncated or is not a tar ({error}). Download it again."
        ) from error
    # tarfile treats truncation between two members as the end. A complete tar ends in zeros.
    _check_end_marker(path, end_offset, tarfile.BLOCKSIZE)
    return _index_images(named_blobs)


def _list_directory(path: Path) -> ImageSet:
    named_blobs = []
    for prefix in ("", "u/", "v/"):
        if (path / prefix).is_dir():
            with os.scandir(path / prefix) as entries:
                named_blobs += [(prefix + entry.name, Blob(entry.path)) for entry in entries]
    return _index_images(named_blobs)
