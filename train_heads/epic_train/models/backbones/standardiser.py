"""The module that replaces a backbone whose output is cached."""

import torch
from torch import Tensor, nn


class Standardiser(nn.Module):
    """A per-channel standardisation, which removes the large offset common to all mean tokens."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, embeddings: Tensor) -> None:
        """Compute `mean` and `std` from the training split's `embeddings` (N, tokens, width)."""
        statistics = [
            torch.std_mean(chunk.float(), dim=0, correction=0)
            for chunk in embeddings.flatten(0, 1).split(64, 1)
        ]
        std, mean = (torch.cat(values) for values in zip(*statistics, strict=True))
        self.mean.copy_(mean)
        # The lower bound limits the gain of channels that are nearly constant in training.
        self.std.copy_(std.clamp(min=max(0.1 * float(std.mean()), 1e-3)))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.std
