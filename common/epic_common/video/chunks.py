"""Detection of truncated files, as opposed to files whose header overstates the duration.

Most containers are a sequence of chunks that each declare their size in bytes. An interrupted copy
ends inside a chunk. FFmpeg reads such a file to its last complete packet without an error.
"""

import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_ZERO_BLOCK_BYTES = 1024
_END_BYTES = 2**20
_MAX_INDEX_BYTES = 2**28


def is_last_chunk_truncated(path: Path, format_name: str) -> bool | None:
    """Return whether `path` ends inside a chunk, or None if `format_name` declares no sizes."""
    if format_name not in _SIZE_PARSERS:
        return None
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as file_bytes,
    ):
        try:
            return _SIZE_PARSERS[format_name](file_bytes) > len(file_bytes)
        except (struct.error, IndexError):  # The file ends inside a chunk header.
            return True


def has_zero_tail(path: Path) -> bool:
    """Return whether `path` ends in zeros, as an interrupted, preallocated download does."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _ZERO_BLOCK_BYTES, 0))
        return not any(file.read())


def _is_zero_block(file_bytes: mmap.mmap, offset: int) -> bool:
    return file_bytes[offset : offset + _ZERO_BLOCK_BYTES] == bytes(_ZERO_BLOCK_BYTES)


def read_index_bytes(path: Path) -> Iterator[bytes]:
    """Yield the container metadata of `path`: an MP4's `moov` box, else the first and last MiB."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as file_bytes,
    ):
        with suppress(struct.error):
            for box_type, offset, size in _iter_mp4_boxes(file_bytes):
                if box_type == b"moov":
                    yield file_bytes[offset : offset + min(size, _MAX_INDEX_BYTES)]
                    return
        yield from (file_bytes[:_END_BYTES], file_bytes[-_END_BYTES:])


def _iter_mp4_boxes(file_bytes: mmap.mmap) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, offset and size of each top-level box."""
    offset = 0
    while offset < len(file_bytes):
        size, box_type = struct.unpack_from(">I4s", file_bytes, offset)
        if size == 1:
            (size,) = struct.unpack_from(">Q", file_bytes, offset + 8)
        # The last box may extend to the end of the file, or be followed by vendor-specific data.
        if size < 8 or (
            offset + size > len(file_bytes) and box_type not in (b"moov", b"moof", b"mdat")
        ):
            break
        yield box_type, offset, size
        offset += size


def _parse_mp4_size(file_bytes: mmap.mmap) -> int:
    """Return the file size that boxes declare, or more than `len(file_bytes)` if zeros follow."""
    end = declared_end = 0
    for box_type, offset, size in _iter_mp4_boxes(file_bytes):
        end = offset + size
        if box_type == b"sidx":  # This box lists the sizes of the following fragments.
            header = struct.Struct(">28xQ2xH" if file_bytes[offset + 8] else ">24xI2xH")
            first_offset, fragment_count = header.unpack_from(file_bytes, offset)
            sizes = struct.unpack_from(
                ">" + "I8x" * fragment_count, file_bytes, offset + header.size
            )
            declared_end = max(
                declared_end,
                offset + size + first_offset + sum(entry & 0x7FFFFFFF for entry in sizes),
            )
    return len(file_bytes) + 1 if _is_zero_block(file_bytes, end) else max(end, declared_end)


def _parse_avi_size(file_bytes: mmap.mmap) -> int:
    offset = end = 0
    while offset < len(file_bytes):
        chunk_id, size = struct.unpack_from("<4sI", file_bytes, offset)
        if not chunk_id.strip().isalnum():
            break
        if chunk_id in (b"RIFF", b"LIST") and size in (0, 0xFFFFFFFF):
            size = 4  # In piped output, only the nested chunks declare sizes.
        end = offset + 8 + size
        offset = end + size % 2
    return end


def _parse_matroska_size(file_bytes: mmap.mmap) -> int:
    offset = 0
    while offset < len(file_bytes) and file_bytes[offset]:
        # The leading zero bits of an element's id and of its size encode the byte length of each.
        size_offset = offset + 9 - file_bytes[offset].bit_length()
        size_field_bytes = 9 - file_bytes[size_offset].bit_length()
        unknown_size = (1 << 7 * size_field_bytes) - 1
        size = (
            int.from_bytes(file_bytes[size_offset : size_offset + size_field_bytes]) & unknown_size
        )
        if size != unknown_size and file_bytes[offset:size_offset] == _MATROSKA_SEGMENT_ID:
            return size_offset + size_field_bytes + size
        # In a live recording, only the nested elements declare sizes.
        offset = size_offset + size_field_bytes + (0 if size == unknown_size else size)
    return len(file_bytes) + 1 if _is_zero_block(file_bytes, offset) else offset


def _parse_asf_size(file_bytes: mmap.mmap) -> int:
    (header_size,) = struct.unpack_from("<Q", file_bytes, 16)
    (data_size,) = struct.unpack_from("<Q", file_bytes, header_size + 16)
    return int(header_size + data_size)


def _parse_flv_size(file_bytes: mmap.mmap) -> int:
    """Return the size of `file_bytes`, plus 1 if its last tag is incomplete.

    Each tag is followed by its size, so the last tag can be located from the end of the file.
    """
    tag_size = int.from_bytes(file_bytes[-4:])
    start = len(file_bytes) - 4 - tag_size
    is_last_tag_complete = (
        start > 0 and int.from_bytes(file_bytes[start + 1 : start + 4]) + 11 == tag_size
    )
    return len(file_bytes) + (not is_last_tag_complete)


_SIZE_PARSERS: dict[str, Callable[[mmap.mmap], int]] = {
    "mov": _parse_mp4_size,
    "avi": _parse_avi_size,
    "matroska": _parse_matroska_size,
    "asf": _parse_asf_size,
    "flv": _parse_flv_size,
}
