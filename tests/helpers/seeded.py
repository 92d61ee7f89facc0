"""Pseudorandom arrays seeded by a name, which replace weights too large to commit.

Stored outputs depend on these functions, so their results must never change.
"""

import zlib

import numpy as np


def generate_noise(name, shape):
    """Return uniform float32 in [-1, 1], seeded by `name`. `RandomState` is stable in NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("<f4")


def generate_kernel(name, shape):
    """Return weights of `shape` (outputs, inputs, ...) with He uniform initialisation."""
    return generate_noise(name, shape) * np.float32(np.sqrt(6 / np.prod(shape[1:])))


def generate_layer_weights(name, shape):
    """Return the convolution or batch norm tensor `name`, with values far from its defaults."""
    if len(shape) > 1:
        return generate_kernel(name, shape)
    return generate_noise(name, shape) / 4 + np.float32(name.endswith(("weight", "running_var")))
