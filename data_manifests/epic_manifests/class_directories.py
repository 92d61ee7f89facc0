"""Clips that are labelled by the name of their directory."""

import os
from pathlib import Path

from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import VIDEO_SUFFIXES
from epic_common.video.ids import normalize_text
from epic_manifests.entries import Entry, LabelFile


def read_class_directories(directory: Path, files: list[Path], video_root: Path) -> LabelFile:
    """Return an entry for each video in `files`, labelled by its subdirectory of `directory`.

    Videos directly in `directory` are clips without labels. Media paths are relative to
    `video_root`.
    """
    clips = [path.relative_to(directory) for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    if not clips:
        raise EpicError(
            f"{directory} has no label files, and no videos in per-class subdirectories."
        )
    depth = min(max(len(clip.parts) for clip in clips), 2)
    if invalid_clips := [clip for clip in clips if len(clip.parts) != depth]:
        raise EpicError(
            f"{directory} has no label files, so each video must be directly in its class "
            f"directory. Invalid paths: {format_truncated_list(invalid_clips)}. Move these videos, "
            "or list the clips in a table."
        )
    try:
        prefix = Path(os.path.normpath(directory)).relative_to(os.path.normpath(video_root))
    except ValueError:
        raise EpicError(
            f"{directory} contains the clips. Set data.videos to it, or to a parent directory."
        ) from None
    entries = [
        Entry(
            f"clip {clip}",
            (str(prefix / clip),),
            None,
            {"action": normalize_text(clip.parts[0])} if depth > 1 else {},
        )
        for clip in clips
    ]
    return LabelFile(directory, entries, has_video_ids=True)
