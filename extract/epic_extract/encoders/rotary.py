"""V-JEPA 2's rotary position embedding, applied from precomputed tables.

transformers recomputes the angles in every layer, in the precision of the activations.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.vjepa2.modeling_vjepa2 import VJEPA2RopeAttention


def tabulate_rotations(encoder: nn.Module) -> None:
    """Replace the rotary embedding of each attention layer in `encoder` with a table lookup.

    `encoder` must be frozen, and must receive all of a clip's tokens in order.
    """
    layers: list[Any] = [
        module for module in encoder.modules() if isinstance(module, VJEPA2RopeAttention)
    ]
    if not layers:
        return
    first_layer = weakref.proxy(layers[0])  # A reference cycle would delay freeing the weights.
    get_tables = functools.cache(lambda *key: _compute_tables(first_layer, *key))

    def apply_rotation(heads: Tensor, _positions: object) -> Tensor:
        """Rotate each pair of channels in `heads` (B, heads, tokens, head_dim)."""
        self_weights, pair_weights = get_tables(*heads.shape[2:], heads.device, heads.dtype)
        return torch.addcmul(
            heads * self_weights, heads.unflatten(3, (-1, 2)).flip(4).flatten(3), pair_weights
        )

    for layer in layers:
        layer.apply_rotary_embeddings = apply_rotation


def _compute_tables(
    layer: Any, token_count: int, head_dim: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the weights (token_count, head_dim) of each channel and of its paired channel.

    They are derived by applying transformers' function to masks of the odd and the even channels.
    """
    is_odd = torch.arange(head_dim, device=device) % 2 == 1
    probes = torch.stack([is_odd, ~is_odd]).float()[:, None, None].expand(-1, 1, token_count, -1)
    positions = layer.get_position_ids(probes[0])
    odd_mask_output, even_mask_output = VJEPA2RopeAttention.apply_rotary_embeddings(
        layer, probes, positions
    )[:, 0]
    return odd_mask_output.where(is_odd, even_mask_output).to(dtype), even_mask_output.where(
        is_odd, odd_mask_output
    ).to(dtype)
