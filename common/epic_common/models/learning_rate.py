"""The learning-rate schedule that all training loops use."""

import math


def compute_lr_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning-rate factor at `step`: linear warm-up, then cosine decay to zero."""
    warmup_steps = math.ceil(warmup_fraction * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps))) / 2
