"""Downloading and loading Hugging Face models, from a loopback server."""

import errno
import time

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

from epic_common.errors import EpicError
from epic_common.models.downloads import download_hub_file
from epic_common.models.hub import handle_hub_errors, load_hub_model
from helpers.encoders import save_encoder
from helpers.hub import COMMIT, serve_repository

REPOSITORY = "lab/encoder"


@pytest.fixture
def truncated_names():
    return set()


@pytest.fixture
def published_model(tmp_path, monkeypatch, truncated_names):
    """A model that the loopback Hub serves from `tmp_path / "model"`. The cache is empty."""
    model = save_encoder(tmp_path / "model", "VideoMAE")
    with serve_repository(REPOSITORY, tmp_path / "model", truncated_names) as endpoint:
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield model
    huggingface_hub.close_session()


@pytest.mark.parametrize("seconds", [1_500_000_000, 10**14])
@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.usefixtures("published_model")
def test_very_large_hub_timeout_does_not_overflow(tmp_path, monkeypatch, variable, seconds):
    monkeypatch.setattr(constants, variable, seconds)
    path = download_hub_file(REPOSITORY, "model.safetensors", "")
    assert path.read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()
    monkeypatch.setattr(constants, variable, seconds)
    with handle_hub_errors(REPOSITORY):
        assert transformers.AutoConfig.from_pretrained(REPOSITORY).model_type == "videomae"


@pytest.mark.parametrize("is_sharded", [False, True])
def test_truncated_download_reports_file_and_succeeds_on_retry(
    tmp_path, monkeypatch, published_model, truncated_names, is_sharded
):
    if is_sharded:
        (tmp_path / "model/model.safetensors").unlink()
        published_model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    file_name = max(tmp_path.glob("model/*.safetensors")).name
    truncated_names.add(file_name)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its retries.
    with pytest.raises(EpicError, match=f"Cannot download {file_name} .*closed connection"):
        load_hub_model(transformers.AutoModel, REPOSITORY, COMMIT)
    truncated_names.clear()
    model = load_hub_model(transformers.AutoModel, REPOSITORY, COMMIT)
    torch.testing.assert_close(model.state_dict(), published_model.state_dict())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (
        load_hub_model(transformers.AutoModel, REPOSITORY, COMMIT).config.model_type == "videomae"
    )


def test_full_disk_is_not_reported_as_network_error(monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_disk_full)
    with pytest.raises(EpicError, match=r"No space left on device\)\. Free disk space.*HF_HOME"):
        download_hub_file(REPOSITORY, "model.safetensors", "Check the network.")


def test_loaded_model_disables_hub_kernels(tmp_path):
    save_encoder(tmp_path, "VideoMAE")
    assert not load_hub_model(transformers.AutoModel, str(tmp_path), "").use_kernels
