"""Weights in their published key layout, which differs from what current libraries save."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from epic_common.config import NetworkConfig
from epic_common.models.encoders import describe_encoder, load_encoder, save_encoder
from helpers.encoders import NORMALISATION

HIDDEN_SIZE = 16
HEAD_COUNT = 2
MLP_SIZE = 24
LAYER = "encoder.layer.0."


def write_published_videomae(directory, is_finetuned):
    """Write a one-layer VideoMAE with `q_bias` and `v_bias`, and return the encoder's tensors."""
    torch.manual_seed(0)
    weight_shapes = {
        "embeddings.patch_embeddings.projection": (HIDDEN_SIZE, 3, 2, 16, 16),
        f"{LAYER}attention.output.dense": (HIDDEN_SIZE, HIDDEN_SIZE),
        f"{LAYER}intermediate.dense": (MLP_SIZE, HIDDEN_SIZE),
        f"{LAYER}output.dense": (HIDDEN_SIZE, MLP_SIZE),
        f"{LAYER}layernorm_before": (HIDDEN_SIZE,),
        f"{LAYER}layernorm_after": (HIDDEN_SIZE,),
        **({} if is_finetuned else {"layernorm": (HIDDEN_SIZE,)}),
    }
    shapes = {f"{name}.weight": shape for name, shape in weight_shapes.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weight_shapes.items()}
    for name in ("query.weight", "key.weight", "value.weight", "q_bias", "v_bias"):
        shapes[f"{LAYER}attention.attention.{name}"] = (HIDDEN_SIZE,) * (
            1 + name.endswith("weight")
        )
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    state = {name: tensor / tensor[0].numel() ** 0.5 for name, tensor in state.items()}
    head_key = "classifier.bias" if is_finetuned else "mask_token"
    published_state = {f"videomae.{name}": tensor for name, tensor in state.items()} | {
        head_key: torch.ones(2)
    }
    save_file(published_state, directory / "model.safetensors", {"format": "pt"})
    model_config = {
        "model_type": "videomae", "hidden_size": HIDDEN_SIZE, "num_attention_heads": HEAD_COUNT,
        "intermediate_size": MLP_SIZE, "num_hidden_layers": 1, "image_size": 32, "patch_size": 16,
        "num_frames": 2, "tubelet_size": 2, "qkv_bias": True, "use_mean_pooling": is_finetuned,
    }  # fmt: skip
    (directory / "config.json").write_text(json.dumps(model_config))
    (directory / "preprocessor_config.json").write_text(json.dumps(NORMALISATION))
    return state


def compute_mean_token(state, clips):
    """Return VideoMAE's mean token for `clips` (B, 3, 2, 32, 32), computed in plain torch."""

    def get_parameters(layer_name):
        return state[f"{layer_name}.weight"], state[f"{layer_name}.bias"]

    def apply_norm(tokens, layer_name):
        return functional.layer_norm(tokens, [HIDDEN_SIZE], *get_parameters(layer_name), eps=1e-12)

    def project_heads(tokens, projection_name):
        prefix = f"{LAYER}attention.attention."
        weight = state[f"{prefix}{projection_name}.weight"]
        bias = state.get(f"{prefix}{projection_name[0]}_bias")
        return (
            functional.linear(tokens, weight, bias).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
        )

    patch_embeddings = functional.conv3d(
        clips, *get_parameters("embeddings.patch_embeddings.projection"), (2, 16, 16)
    )
    angles = torch.arange(4)[:, None] / 10000 ** (torch.arange(0, HIDDEN_SIZE, 2) / HIDDEN_SIZE)
    tokens = patch_embeddings.flatten(2).mT + torch.stack(
        [angles.sin(), angles.cos()], dim=2
    ).flatten(1)
    normalized_tokens = apply_norm(tokens, f"{LAYER}layernorm_before")
    attention_output = functional.scaled_dot_product_attention(
        *(project_heads(normalized_tokens, name) for name in ("query", "key", "value"))
    )
    tokens += functional.linear(
        attention_output.transpose(1, 2).flatten(2),
        *get_parameters(f"{LAYER}attention.output.dense"),
    )
    hidden_activations = functional.linear(
        apply_norm(tokens, f"{LAYER}layernorm_after"), *get_parameters(f"{LAYER}intermediate.dense")
    )
    tokens += functional.linear(
        functional.gelu(hidden_activations), *get_parameters(f"{LAYER}output.dense")
    )
    return (apply_norm(tokens, "layernorm") if "layernorm.bias" in state else tokens).mean(dim=1)


@pytest.mark.parametrize("is_finetuned", [False, True])
def test_published_videomae_matches_reference_before_and_after_export(tmp_path, is_finetuned):
    state = write_published_videomae(tmp_path, is_finetuned)
    clips = torch.randn(2, 3, 2, 32, 32)
    for directory in (tmp_path, tmp_path / "exported"):
        config = NetworkConfig(task="verb", backbone=str(directory), frames=2, crop=32).encoder
        metadata = describe_encoder(config)
        actual = load_encoder(config, metadata)(clips).mean(1)
        torch.testing.assert_close(actual, compute_mean_token(state, clips), atol=1e-4, rtol=1e-4)
        save_encoder(config, metadata, directory / "exported")
