"""The flow store: a clip store whose frames have u in the left half and v in the right half.

For every method, frame i is the motion from i / 30 s on, in pixels of a 256-line frame per 50 ms.
"""

import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from epic_common.config import FlowMethod
from epic_common.stores.clips import ClipStore, StoreRecord
from epic_common.video.pixels import create_yuv_frame

FLOW_INTERVAL_SECONDS = 0.05
MAX_DISPLACEMENT = 25
ZERO_LEVEL = 128
LEVELS_PER_PIXEL = 127 / MAX_DISPLACEMENT


class FlowRecord(StoreRecord):
    FORMAT = "epic-flow"

    method: FlowMethod


class FlowStore(ClipStore):
    """The store of optical flow from one `method`."""

    kind = "flow"
    _record_class = FlowRecord

    def __init__(self, method: FlowMethod) -> None:
        self.name = self.method = method
        self._source_kind = "flow" if method == "official" else None


def encode_flow_frame(flow: NDArray[np.floating]) -> VideoFrame:
    """Quantise `flow` (H, W, 2) into the luma plane of a frame of height H and width 2W."""
    levels = np.rint(
        np.clip(flow, -MAX_DISPLACEMENT, MAX_DISPLACEMENT) * LEVELS_PER_PIXEL + ZERO_LEVEL
    ).astype(np.uint8)
    height, width, _ = levels.shape
    neutral_chroma = np.full((height // 2, width), 128, np.uint8)
    return create_yuv_frame(
        [np.hstack([levels[..., 0], levels[..., 1]]), neutral_chroma, neutral_chroma]
    )
