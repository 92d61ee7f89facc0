"""A small temporal convolutional network: one stage of MS-TCN (Abu Farha and Gall, 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

IGNORED_LABEL = -100
SEQUENCE_LENGTH = 64
"""The number of consecutive steps in a training sequence."""
_HIDDEN_WIDTH = 64
_LAYER_COUNT = 4
_BATCH_SIZE = 8
_UPDATES = (150, 1500)
"""The minimum and maximum number of optimizer updates."""
_STEPS_PER_UPDATE = 10
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.1
_CHANNEL_DROPOUT = 0.6
_LABEL_SMOOTHING = 0.1
_SMOOTHNESS_WEIGHT = 0.15
_MAX_SQUARED_DIFFERENCE = 16


class TemporalNetwork(nn.Module):
    """Dilated residual convolutions over a video's steps.

    The input projection `narrow` acts on each step alone, so it can process a long video in blocks.
    """

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(width, _HIDDEN_WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(_HIDDEN_WIDTH, _HIDDEN_WIDTH, 3, padding=2**depth, dilation=2**depth),
                nn.ReLU(),
                nn.Conv1d(_HIDDEN_WIDTH, _HIDDEN_WIDTH, 1),
                nn.Dropout(),
            )
            for depth in range(_LAYER_COUNT)
        )
        self.head = nn.Linear(_HIDDEN_WIDTH, class_count)

    def forward(self, projected_features: Tensor) -> Tensor:
        """Return log-probabilities (B, steps, classes) for `narrow`'s output (B, steps, 64)."""
        hidden_state = projected_features.mT
        for layer in self.layers:
            hidden_state = hidden_state + layer(hidden_state)
        return functional.log_softmax(self.head(hidden_state.mT), dim=2)


def train_network(rows: Tensor, labels: Tensor, class_count: int, seed: int) -> TemporalNetwork:
    """Train a network on the standardised `rows` (N, width) and their `labels` (N,).

    The rows must be in temporal order, apart from a few discontinuities. The loss is a weighted
    cross-entropy plus MS-TCN's truncated squared difference between consecutive steps.
    """
    update_count = min(max(len(rows) // _STEPS_PER_UPDATE, _UPDATES[0]), _UPDATES[1])
    class_weights = (
        labels[labels != IGNORED_LABEL].bincount(minlength=class_count).clamp(min=1) ** -0.5
    )
    sequence_length = min(SEQUENCE_LENGTH, len(rows))
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        network = TemporalNetwork(rows.shape[1], class_count)
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, update_count)
        for _ in range(update_count):
            starts = torch.randint(len(rows) - sequence_length + 1, (_BATCH_SIZE, 1))
            indices = starts + torch.arange(sequence_length)
            mask = functional.dropout(torch.ones(len(indices), 1, rows.shape[1]), _CHANNEL_DROPOUT)
            scores = network(network.narrow(rows[indices] * mask))
            targets = labels[indices]
            if (targets != IGNORED_LABEL).any():
                loss = functional.cross_entropy(
                    scores.mT,
                    targets,
                    class_weights,
                    ignore_index=IGNORED_LABEL,
                    label_smoothing=_LABEL_SMOOTHING,
                )
                differences = (
                    (scores[:, 1:] - scores[:, :-1].detach())
                    .square()
                    .clamp(max=_MAX_SQUARED_DIFFERENCE)
                )
                (loss + _SMOOTHNESS_WEIGHT * differences.sum() / scores.numel()).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return network.eval().requires_grad_(False)
