"""Int8 quantisation of a frozen transformer's linear layers, which is twice as fast with AVX2.

A trained transformer has a few outlier channels, and quantising to their scale would round the
others to zero. Inputs and weights are therefore both rotated first, which spreads the outliers over
the channels and preserves the product. The method requires no calibration data, and each clip's
result is independent of the other clips.
"""

import functools

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

_BLOCK_SIZE = 64
"""The number of channels per rotation. Larger blocks are slower and barely reduce the error."""
_MAX_LEVEL = 127
_ZERO_POINT = 128


def has_int8() -> bool:
    """Return whether oneDNN has fast int8 kernels for this CPU."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def quantize_encoder(encoder: nn.Module) -> None:
    """Replace the linear layers in the transformer blocks of `encoder` with `Int8Linear`, in place.

    The first block stays in fp32, because it would cause as much error as all the others together.
    """
    block_lists = [module for module in encoder.modules() if isinstance(module, nn.ModuleList)]
    for block in [block for block_list in block_lists for block in block_list][1:]:
        for name, layer in list(block.named_modules()):
            if type(layer) is nn.Linear and layer.in_features % _BLOCK_SIZE == 0:
                block.set_submodule(name, Int8Linear(layer))


class Int8Linear(nn.Module):
    """An int8 linear layer with one scale for each output channel and one for each token."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = _rotate_rows(layer.weight.detach())
        # AVX2 sums each pair of adjacent products in 16 bits, which must not saturate.
        pair_sums = weight[:, ::2] + weight[:, 1::2]
        scales = torch.maximum(_compute_scales(weight), _compute_scales(pair_sums))
        quantized_weight = weight.div_(scales).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
        self._scales = scales.flatten()
        self._zero_points = torch.zeros(layer.out_features, dtype=torch.long)
        self._bias = (
            self._zero_points.float() if layer.bias is None else layer.bias.detach().clone()
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Map fp32 `tokens` (..., in_features) to fp32 outputs (..., out_features)."""
        rows = _rotate_rows(tokens.flatten(0, -2))
        scales = _compute_scales(rows)
        quantized_rows = rows.mul_(1 / scales).add_(_ZERO_POINT + 0.5).to(torch.uint8)
        output = torch.ops.onednn.qlinear_pointwise(
            *(quantized_rows, 1.0, _ZERO_POINT),
            *(self._weight, self._scales, self._zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return torch.addcmul(self._bias, output, scales, out=output).view(*tokens.shape[:-1], -1)


def _rotate_rows(rows: Tensor) -> Tensor:
    """Multiply each block of `_BLOCK_SIZE` channels in `rows` by the rotation matrix."""
    return (rows.reshape(-1, _BLOCK_SIZE) @ _create_rotation_matrix()).view(rows.shape)


def _compute_scales(rows: Tensor) -> Tensor:
    """Return the divisors (N, 1) that scale the peak of each of `rows` (N, width) to ±127."""
    max_magnitude = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return max_magnitude.clamp_(min=1e-30) / _MAX_LEVEL


@functools.cache
def _create_rotation_matrix() -> Tensor:
    """Return an orthonormal Hadamard matrix with random row signs.

    The signs prevent a constant block from being concentrated in one channel.
    """
    signs = 2 * torch.randint(2, (_BLOCK_SIZE, 1), generator=torch.Generator().manual_seed(0)) - 1
    return (
        torch.tensor(hadamard(_BLOCK_SIZE), dtype=torch.float32).mul_(signs).div_(_BLOCK_SIZE**0.5)
    )
