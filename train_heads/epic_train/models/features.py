"""The inputs of a fusion: a clip's tokens, and the objects detected in its window."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class ClipFeatures(NamedTuple):
    """A backbone's output for B clips, in fp32.

    Attributes:
        tokens: (B, N, width). Cached features that are pooled have N = 1.
        grid: The (T, H, W) shape of the N tokens in row-major order, or None if they have no grid.
    """

    tokens: Tensor
    grid: tuple[int, ...] | None = None

    @classmethod
    def from_output(cls, output: Tensor, grid: tuple[int, ...] | None = None) -> Self:
        """Convert a backbone's output to fp32 tokens.

        Args:
            output: Maps (B, width, T, H, W), tokens (B, N, width) or vectors (B, width).
            grid: The (T, H, W) shape of the tokens. Ignored for maps, whose shape determines it.

        Returns:
            The features, with one token per map position, token or vector.
        """
        if output.ndim == 5:
            return cls(output.flatten(2).mT.float(), tuple(output.shape[2:]))
        return cls((output[:, None] if output.ndim == 2 else output).float(), grid)

    def mean(self) -> Tensor:
        """Average the tokens of each clip.

        Returns:
            The paper's clip feature `v`: (B, width).
        """
        return self.tokens.mean(dim=1)


class Objects(NamedTuple):
    """The detections in each clip's window, in M slots. Empty slots contain zeros.

    Attributes:
        features: The detector's feature of each box: (B, M, width).
        boxes: x1, y1, x2, y2 in 0-1 of the uncropped frame, mirrored with the clip: (B, M, 4).
        times: The time of each box, in seconds from the clip's centre: (B, M).
        scores: The detector's confidence: (B, M).
        mask: Whether each slot contains a box: (B, M). A window may have no box.
    """

    features: Tensor
    boxes: Tensor
    times: Tensor
    scores: Tensor
    mask: Tensor

    @classmethod
    def from_pooled(cls, features: Tensor) -> Self:
        """Wrap max-pooled object features.

        Args:
            features: The maximum over each clip's boxes: (B, width).

        Returns:
            Objects with one occupied slot per clip, whose boxes, times and scores are zero.
        """
        zeros = features.new_zeros(len(features), 1)
        return cls(features[:, None], zeros[..., None].expand(-1, -1, 4), zeros, zeros, zeros == 0)

    def max(self) -> Tensor:
        """Compute the element-wise maximum over the box features of each clip.

        Returns:
            The paper's object feature `o`: (B, width). It is zero for a clip with no box.
        """
        if self.features.shape[1] == 1:
            return self.features[:, 0]
        max_features = self.features.masked_fill(~self.mask[..., None], -torch.inf).amax(dim=1)
        return max_features.where(self.mask.any(dim=1, keepdim=True), 0)

    def to(self, device: torch.device) -> "Objects":
        """Copy all tensors to a device without blocking.

        Args:
            device: The target device.

        Returns:
            The objects on `device`, with `features` in fp32.
        """
        features, *other_fields = (tensor.to(device, non_blocking=True) for tensor in self)
        return Objects(features.float(), *other_fields)
