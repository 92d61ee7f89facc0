"""Atomic file writes, checks of paths, and digests that detect changed files."""

import errno
import functools
import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bs4 import UnicodeDammit

from epic_common.errors import EpicError

VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".dv", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
}
MAX_TEXT_BYTES = 256 * 2**20
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SAMPLED_BLOCK_COUNT = 4
_BLOCK_BYTES = 2**18


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    if path.is_dir():
        raise EpicError(f"{path} is a directory. Specify a file path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if is_disk_full(error) and not error.filename:  # A failed write sets no filename.
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files of killed writers of `path`. The caller must hold its lock."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"):
        temporary_path.unlink(missing_ok=True)


def get_free_bytes(path: Path) -> int:
    """Return the free bytes on the file system of `path`, which need not exist yet."""
    return shutil.disk_usage(next(entry for entry in (path, *path.parents) if entry.exists())).free


def format_size(byte_count: float) -> str:
    """Format `byte_count`, in bytes, as GB or MB."""
    return (
        f"{byte_count / 1e9:.1f} GB"
        if byte_count >= 1e9
        else f"{max(byte_count / 1e6, 0.1):.1f} MB"
    )


def check_disk_space(path: Path, required_bytes: float) -> None:
    """Raise `EpicError` if the file system of `path` has less than `required_bytes` free."""
    if required_bytes > (free_bytes := get_free_bytes(path)):
        raise EpicError(
            f"{path} requires about {format_size(required_bytes)} more, but only "
            f"{format_size(free_bytes)} are free. Free disk space, or set --work to another disk."
        )


def check_output_path(path: Path, overwrite: bool, *suffixes: str) -> None:
    """Raise `EpicError` if `path` has none of `suffixes`, or exists and `overwrite` is false.

    This keeps a mistyped output path from overwriting one of the user's files.
    """
    if path.suffix.lower() not in suffixes:
        raise EpicError(f"{path}: the file name must end in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise EpicError(f"{path} exists. Pass --overwrite to replace it.")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with stage_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def check_is_file(path: Path, hint: str = "") -> None:
    """Raise `EpicError` if `path` is not a file. `hint` is appended to the message."""
    if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a long name.
        raise EpicError(f"{path}: no such file. {hint}".rstrip())


def check_file_size(path: Path) -> None:
    """Raise `EpicError` if the file `path` is missing or larger than `MAX_TEXT_BYTES`."""
    check_is_file(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise EpicError(f"{path}: the file exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB.")


def decode_text_file(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return the text of the user's file `path` and its detected encoding.

    `encoding` is the fallback for a file that is not Unicode, and defaults to cp1252.
    """
    check_file_size(path)
    decode_result = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", encoding or "cp1252"])
    return decode_result.unicode_markup or "", decode_result.original_encoding or "utf-8"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the text of `path`. `encoding` is the fallback for a file that is not Unicode."""
    return decode_text_file(path, encoding)[0]


def check_file_name(file_name: str, description: str) -> str:
    """Return `file_name` if it is safe to use in the work directory, else raise `EpicError`."""
    if (
        not file_name
        or file_name.startswith(".")
        or re.search(r"[/\\\x00-\x1f]", file_name)
        or len(file_name) > 120
    ):
        raise EpicError(
            f"{description} {file_name!r} is not a valid file name: use 1 to 120 characters, "
            "with no slash and no leading dot."
        )
    return file_name


def compute_digest(value: object) -> str:
    """Return a stable 16-digit hexadecimal hash of the JSON-serialisable `value`."""
    return compute_text_digest(json.dumps(value, sort_keys=True))


def compute_text_digest(text: str) -> str:
    """Return the digest that `compute_file_digest` returns for a UTF-8 file containing `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cache_by_file_version(hash_file: Callable[[Path], str]) -> Callable[[Path], str]:
    """Cache the result of `hash_file` by the file's path, inode, size, mtime and ctime.

    Small files are not cached, because they can change twice within the timestamp resolution.
    """
    hash_cached = functools.lru_cache(4096)(lambda path, *_version: hash_file(path))

    @functools.wraps(hash_file)
    def get_digest(path: Path) -> str:
        file_stat = path.stat()
        if file_stat.st_size <= _BLOCK_BYTES:
            return hash_file(path)
        version = file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
        return hash_cached(path, *version)

    return get_digest


@cache_by_file_version
def compute_file_digest(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@cache_by_file_version
def fingerprint(path: Path) -> str:
    """Return the size of the file `path` and a hash of four evenly spaced blocks.

    The cost does not depend on the file size, and a copy has the same fingerprint.
    """
    size = path.stat().st_size
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLED_BLOCK_COUNT):
            file.seek(max(size - _BLOCK_BYTES, 0) * index // (_SAMPLED_BLOCK_COUNT - 1))
            hasher.update(file.read(_BLOCK_BYTES))
    return f"{size}-{hasher.hexdigest()[:16]}"
