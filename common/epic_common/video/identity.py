"""Content-based video identities, which do not depend on a file's name, path or mtime.

A video's identity is `<size>-<hash of four blocks>+<hash of its header and index>`. Files of
format version 1 store only the prefix before the plus sign, which is the file's fingerprint.
"""

import hashlib
import re
from pathlib import Path

from epic_common.files import cache_by_file_version
from epic_common.video.chunks import read_index_bytes

FRAMES_PREFIX = "frames-"
REDECODED_SUFFIX = "*"
"""Suffix of the identity of a video that an earlier release decoded to different frames."""


def compute_video_identity(path: Path, fingerprint: str, is_player_clock: bool = False) -> str:
    """Return the identity of the video file `path`, whose `files.fingerprint` is `fingerprint`.

    `is_player_clock` marks a video whose timestamps are shifted to a media player's clock.
    """
    return f"{fingerprint}+{_compute_index_digest(path)}{'-player' if is_player_clock else ''}"


@cache_by_file_version
def _compute_index_digest(path: Path) -> str:
    """Return a hash of the container's header and index."""
    hasher = hashlib.sha256()
    for block in read_index_bytes(path) if path.stat().st_size else ():
        hasher.update(block)
    return hasher.hexdigest()[:16]


def to_version_1_identity(identity: str) -> str:
    """Return `identity` without its index hash, unless a suffix marks its frames as different."""
    return re.sub(r"\+[0-9a-f]+$", "", identity)


def get_file_fingerprint(identity: str) -> str:
    """Return the prefix of `identity` that is common to all identities of one file."""
    return identity.partition("+")[0]


def match_recorded_identity(identity: str, recorded_identity: str) -> str:
    """Return `recorded_identity` if it denotes the same video as `identity`, else `identity`.

    The result can be compared with `recorded_identity` for equality. An empty `identity` always
    matches.
    """
    is_same_video = recorded_identity in (
        identity + REDECODED_SUFFIX,
        to_version_1_identity(identity),
    )
    return recorded_identity if is_same_video or not identity else identity


def is_frames_identity(identity: str) -> bool:
    """Return whether `identity` denotes EPIC-KITCHENS' extracted frames, and not a video file."""
    return identity.startswith(FRAMES_PREFIX)


def to_revision_identity(identity: str, code_revision: int) -> str:
    """Return the identity that an artifact of `code_revision` has if its frames were the same.

    Revision 2 stored the same frames as the current code. Revision 1 encoded them differently.
    """
    return to_version_1_identity(identity) if code_revision == 2 else identity
