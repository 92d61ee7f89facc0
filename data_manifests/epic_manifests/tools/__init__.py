"""Readers for the exports of labelling tools. See docs/labelling-tools.md.

An entry has the cell "tier" if its tier was inferred, as the only non-empty one in its file.
Pass files that are read together to `check_same_tiers`, which compares the inferred tiers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from epic_common.config import DataConfig
from epic_common.errors import (
    EpicError,
    ErrorCollector,
    format_count,
    format_truncated_list,
    raise_errors,
)
from epic_common.files import check_file_size
from epic_manifests.entries import Entry, LabelFile
from epic_manifests.tools import (
    activitynet,
    boris,
    cvat,
    elan,
    elan_text,
    events,
    label_studio,
    per_frame,
    segment_text,
    via,
)
from epic_manifests.tools.base import Export, Format
from epic_manifests.tools.documents import read_heads
from epic_manifests.tools.tiers import check_inferred_tiers, create_entries

__all__ = ["SUFFIXES", "check_same_tiers", "is_export", "read_export"]


_FORMATS = (
    per_frame.LINES,  # Tested first, because a data set has thousands of these files.
    *(elan.EAF, boris.PROJECT, boris.EVENTS, cvat.XML, via.PROJECT, via.CSV),
    *(label_studio.JSON, label_studio.CSV, activitynet.JSON, per_frame.FERAL, events.EVENT_LOG),
    *(per_frame.TABLE, segment_text.TEXT, elan_text.TEXT),
)
_FORMAT_BY_SUFFIX = {".eaf": elan.EAF, ".boris": boris.PROJECT}
_NON_TABLE_SUFFIXES = (".json", ".xml", ".zip")
SUFFIXES = frozenset(suffix for file_format in _FORMATS for suffix in file_format.suffixes)


def is_export(path: Path) -> bool:
    """Return whether `path` is a file in a known export format. An unreadable file gives False."""
    try:
        return path.is_file() and _detect_format(path) is not None
    except (EpicError, OSError):
        return False


def read_export(
    path: Path,
    config: DataConfig,
    errors: ErrorCollector,
    warnings: list[str],
    is_prediction: bool = False,
) -> LabelFile | None:
    """Read the valid segments of a labelling tool's export.

    Args:
        path: The file to read.
        config: The data settings, such as `columns`, `encoding` and `frame_rate`.
        errors: Receives one message that lists the invalid annotations, if there are any.
        warnings: Receives warnings, one of which lists the skipped items.
        is_prediction: Whether `--out` wrote the file, so that `data.columns` does not apply.

    Returns:
        The file's entries and metadata, or None if the file may be a plain table.

    Raises:
        EpicError: The entire file is unreadable or exceeds a limit, or its label tiers are
            missing or ambiguous.
    """
    check_file_size(path)
    if not (file_format := _detect_format(path)):
        if path.suffix.lower() in _NON_TABLE_SUFFIXES:
            names = "; ".join(
                f"{file_format.tool}'s {file_format.name}" for file_format in _FORMATS
            )
            raise EpicError(f"{path} is not in a supported export format. Use one of: {names}.")
        return None
    export = Export(
        path, config, warnings, has_fixed_tiers=is_prediction or not file_format.has_tiers
    )
    try:
        file_format.read(export)
    except ValueError as error:
        raise EpicError(f"{path}: {str(error).rstrip('.')}.") from None
    entries = create_entries(export)
    if export.skipped:
        summaries = (
            f"{format_count(len(locations), noun)} {reason}".strip()
            + f" ({format_truncated_list(locations, 3)})"
            for (noun, reason), locations in export.skipped.items()
        )
        warnings.append(f"{path}: skipped {format_truncated_list(summaries, 12)}.")
    with errors.collect_errors():
        raise_errors(f"{path} has invalid annotations:", list(dict.fromkeys(export.errors)))
    return LabelFile(
        path,
        entries,
        export.has_video_ids,
        ranges=tuple(export.ranges),
        rate_format=export.rate_format,
        infers_frames=export.infers_frames,
        background_names=frozenset(export.background_names),
    )


def check_same_tiers(entries_by_path: Mapping[Path, Sequence[Entry]]) -> None:
    """Raise `EpicError` if a file's inferred tier differs from that of the tool's other files."""
    if any(entries and "tier" in entries[0].cells for entries in entries_by_path.values()):
        paths_by_tool: dict[str, dict[str, Path]] = defaultdict(dict)
        for path, entries in entries_by_path.items():
            if (
                entries
                and "prediction" not in entries[0].cells
                and (file_format := _detect_format(path))
                and file_format.has_tiers
            ):
                paths_by_tool[file_format.tool][entries[0].cells.get("tier", "")] = path
        for path_by_tier in paths_by_tool.values():
            check_inferred_tiers(path_by_tier)


def _detect_format(path: Path) -> Format | None:
    """Return the format that matches the suffix and first bytes of `path`, or None."""
    if (suffix := path.suffix.lower()) in _FORMAT_BY_SUFFIX or suffix not in SUFFIXES:
        return _FORMAT_BY_SUFFIX.get(suffix)
    head = "\n".join(read_heads(path).values())
    return next(
        (
            candidate
            for candidate in _FORMATS
            if suffix in candidate.suffixes and candidate.matches_head(head)
        ),
        None,
    )
