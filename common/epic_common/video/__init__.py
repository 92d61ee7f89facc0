"""Video input: lookup by id, timestamps, frame decoding and colour conversion."""

from epic_common.video.reader import read_frames

__all__ = ["read_frames"]
