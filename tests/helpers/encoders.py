"""Tiny seeded encoders, saved as Hugging Face model directories."""

import json

import h5py
import tokenizers
import torch
import transformers

SIZES = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
FIXED_INPUT_SETTINGS = {"num_frames": 2, "image_size": 32, "intermediate_size": 32}
NORMALISATION = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def save_encoder(directory, family="VJEPA2", auto_class="AutoModel", **settings):
    """Save and return a tiny encoder of `family`, whose config also has `settings`."""
    torch.manual_seed(0)
    predictor = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **SIZES,
        **(predictor if family == "VJEPA2" else FIXED_INPUT_SETTINGS),
        **settings,
        initializer_range=0.2,
    )
    return _save_model(getattr(transformers, auto_class).from_config(config), directory)


def save_siglip(directory):
    """Save and return a tiny SigLIP, with a text model whose tokens are single letters."""
    torch.manual_seed(0)
    vocabulary = {
        letter: index for index, letter in enumerate(["?", *"abcdefghijklmnopqrstuvwxyz"])
    }
    text_config = {"vocab_size": 27, "max_position_embeddings": 24, "intermediate_size": 32}
    text_config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.SiglipConfig(
        text_config=SIZES | text_config, vision_config=SIZES | FIXED_INPUT_SETTINGS
    )
    model = _save_model(transformers.SiglipModel(config), directory)
    bpe_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe_tokenizer, pad_token="?")
    tokenizer.save_pretrained(directory)
    return model


def save_xclip(directory):
    torch.manual_seed(0)
    mit_settings = {
        "mit_hidden_size": 16,
        "mit_intermediate_size": 16,
        "mit_num_attention_heads": 2,
    }
    config = transformers.XCLIPConfig(
        text_config=SIZES | {"intermediate_size": 32},
        vision_config=SIZES | FIXED_INPUT_SETTINGS | mit_settings,
        projection_dim=16,
        prompt_num_attention_heads=2,
    )
    return _save_model(transformers.XCLIPModel(config), directory)


def save_family(directory, model_type):
    """Save and return a tiny encoder of `model_type`, a key of `FAMILIES`."""
    if model_type == "siglip":
        return save_siglip(directory)
    if model_type == "xclip":
        return save_xclip(directory)
    config_name = type(transformers.AutoConfig.for_model(model_type)).__name__
    return save_encoder(directory, config_name.removesuffix("Config"))


def _save_model(model, directory):
    """Save `model` and a preprocessor config in `directory`, and return it in evaluation mode."""
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(NORMALISATION))
    return model.eval()


def read_embedding_rows(project, video_id, cache="*"):
    """Return the cached embeddings of `video_id` by span. `cache` is a glob for the directory."""
    (path,) = project.work.glob(f"embeddings/{cache}/{video_id}.h5")
    with h5py.File(path) as file:
        spans = map(tuple, file["span"][:].round(6).tolist())
        return dict(zip(spans, file["features"][:], strict=True))
