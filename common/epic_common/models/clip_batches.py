"""Reading of clips from a store as cropped uint8 planes, to minimise the transfer size."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from epic_common.sampling import BLANK_SPAN, sample_frame_times
from epic_common.spans import Span
from epic_common.stores.clips import open_store
from epic_common.video.pixels import Pixels, get_planes
from epic_common.video.reader import VideoReader

_MAX_OPEN_VIDEOS = 32


class ClipRequest(NamedTuple):
    """The time span and crop of one clip in a stored video."""

    path: Path
    span: Span
    scale: float | None
    """Side of the crop as a fraction of the frame's short side, or None for the whole frame."""
    x: float = 0.5
    """Horizontal position of the crop, from 0 (left) to 1 (right)."""
    y: float = 0.5
    """Vertical position of the crop, from 0 (top) to 1 (bottom)."""
    flip: bool = False


class ClipBatch(NamedTuple):
    """A batch of decoded clips, cropped but not yet resized or normalised."""

    planes: list[Tensor]
    """The uint8 planes Y (B, 1, T, H, W) and UV (B, 2, T, H/2, W/2), or flow (B, 2, T, H, W).

    Each crop is at the top left, and zero-padded to the largest crop's size.
    """
    crop_sizes: Tensor  # (B, 2): the height and width of each crop in the first plane
    flips: Tensor  # (B,)

    def to(self, device: torch.device, non_blocking: bool = True) -> "ClipBatch":
        *planes, crop_sizes, flips = (
            tensor.to(device, non_blocking=non_blocking)
            for tensor in (*self.planes, self.crop_sizes, self.flips)
        )
        return ClipBatch(planes, crop_sizes, flips)


class ClipReader:
    """A reader of clips from clip or flow stores, with an LRU cache of open videos."""

    def __init__(self, frame_count: int, is_flow: bool = False) -> None:
        self._frame_count = frame_count
        self._is_flow = is_flow
        self._readers: OrderedDict[tuple[int, Path], VideoReader] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers": OrderedDict()}

    def read_clips(self, requests: Sequence[ClipRequest]) -> ClipBatch:
        """Decode and crop the clip of each of `requests`. The clip of a `BLANK_SPAN` is zeros."""
        regions = [self._compute_crop_region(request) for request in requests]
        half_sizes = np.array(regions)[:, 2:]
        # Each plane's channel count, and its size as a multiple of the chroma size.
        plane_formats = [(2, 2)] if self._is_flow else [(1, 2), (2, 1)]
        planes = [
            torch.zeros(
                len(requests),
                channels,
                self._frame_count,
                *size_factor * half_sizes.max(0),
                dtype=torch.uint8,
            )
            for channels, size_factor in plane_formats
        ]
        size_factors = [
            size_factor for channels, size_factor in plane_formats for _ in range(channels)
        ]
        for index, (request, (top, left, height, width)) in enumerate(
            zip(requests, regions, strict=True)
        ):
            if request.span == BLANK_SPAN:
                continue
            outputs = [channel for plane in planes for channel in plane[index].numpy()]
            crops = [
                (
                    slice(size_factor * top, size_factor * (top + height)),
                    slice(size_factor * left, size_factor * (left + width)),
                )
                for size_factor in size_factors
            ]
            reader = self._get_reader(request.path)
            times = (
                sample_frame_times(request.span, self._frame_count)
                .clip(max=reader.duration)
                .tolist()
            )
            # Copy each frame immediately: it is still in the CPU cache, and its buffer is reused.
            for frame_index, frame in enumerate(reader.read_frames_at(times)):
                channels = self._split_channels(get_planes(frame))
                for output, channel, crop, size_factor in zip(
                    outputs, channels, crops, size_factors, strict=True
                ):
                    output[frame_index, : size_factor * height, : size_factor * width] = channel[
                        crop
                    ]
        return ClipBatch(
            planes,
            torch.from_numpy(2 * half_sizes),
            torch.tensor([request.flip for request in requests]),
        )

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _split_channels(self, planes: list[Pixels]) -> list[Pixels]:
        """Return Y, U and V or, for flow, the left and right halves of the luma plane."""
        return np.hsplit(planes[0], 2) if self._is_flow else planes

    def _compute_crop_region(self, request: ClipRequest) -> tuple[int, int, int, int]:
        """Return top, left, height and width in units of 2 pixels, so luma and chroma align."""
        frame = self._get_reader(request.path).first_frame
        height = frame.height // 2
        width = frame.width // (4 if self._is_flow else 2)
        if request.scale is None:
            return 0, 0, height, width
        crop_size = max(round(request.scale * min(height, width)), 1)
        return (
            round(request.y * (height - crop_size)),
            round(request.x * (width - crop_size)),
            crop_size,
            crop_size,
        )

    def _get_reader(self, path: Path) -> VideoReader:
        """Return this process's reader of `path`, and evict the least recently used if needed."""
        key = os.getpid(), path  # A forked worker must not share its parent's file position.
        reader = self._readers.pop(key, None) or open_store(path)
        self._readers[key] = reader
        if len(self._readers) > _MAX_OPEN_VIDEOS:
            self._readers.popitem(last=False)[1].close()
        return reader
