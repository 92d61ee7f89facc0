"""Parity of `InceptionI3d` with the model of the published checkpoints.

The stored features came from `InceptionI3d` of github.com/piergiaj/pytorch-i3d at 05783d1, on a CPU
in float32 and in eval mode. Every float tensor of its state was
`generate_layer_weights(name, shape)`, and its input was `create_clip(case)`. Its last pooling needs
a 224 × 224 input, so the output of `Mixed_5c` was averaged over time, height and width instead.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from epic_train.models.backbones.inception import InceptionI3d
from helpers.seeded import generate_layer_weights, generate_noise

# Each shape is (channels, T, H, W). Every stride preserves the parity of these sizes.
CLIP_SHAPES = {
    "rgb-even": (3, 16, 64, 64),
    "rgb-odd": (3, 9, 33, 65),
    "flow-even": (2, 16, 64, 64),
    "flow-odd": (2, 9, 65, 33),
}


def create_clip(case):
    return torch.from_numpy(generate_noise(case, (1, *CLIP_SHAPES[case])))


@pytest.mark.parametrize("case", CLIP_SHAPES)
def test_i3d_matches_reference_features(case):
    model = InceptionI3d(CLIP_SHAPES[case][0]).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(generate_layer_weights(name, tensor.shape)))
    with np.load(Path(__file__).parent / "i3d_features.npz") as reference, torch.no_grad():
        expected = reference[case]
        np.testing.assert_allclose(
            model(create_clip(case))[0].mean(dim=(1, 2, 3)), expected, atol=1e-5 * expected.max()
        )
