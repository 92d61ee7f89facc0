"""Resolution and download of weights by path, URL or Hugging Face id."""

import hashlib
import json
import urllib.request
from pathlib import Path
from urllib.parse import urlparse

from epic_common.errors import EpicError
from epic_common.files import check_is_file, is_disk_full, stage_file

HUB_ERROR_HINT = "Check the id and the network, or specify a directory that contains a copy."
_HUB_WEIGHTS = "model.safetensors"
_HUB_WEIGHT_FILES = (_HUB_WEIGHTS, f"{_HUB_WEIGHTS}.index.json", "pytorch_model.bin")
"""The names of weight files, in transformers' order of preference."""
_PROBE_TIMEOUT_SECONDS = 10
_MAX_HUB_TIMEOUT_SECONDS = 86_400


def limit_hub_timeouts() -> None:
    """Cap the Hugging Face client's timeouts at one day. Call it before any request to the Hub.

    Sites set HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT to years to disable them. The system's
    poll call takes 32-bit milliseconds, so the client raises OverflowError above 24 days.
    """
    from huggingface_hub import constants

    for constant_name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(
            constants,
            constant_name,
            min(getattr(constants, constant_name), _MAX_HUB_TIMEOUT_SECONDS),
        )


def resolve_weights_path(weights: str, hint: str) -> Path:
    """Return the local file for `weights`: a path, or a URL or Hugging Face id to download.

    `hint` is appended to the message of the `EpicError` that is raised on failure.
    """
    if _is_url(weights):
        return download_weights(weights, hint)
    if Path(weights).is_absolute():
        return Path(weights) / _HUB_WEIGHTS if Path(weights).is_dir() else Path(weights)
    if weights.count("/") != 1:
        raise EpicError(f"Unknown weights {weights!r}. {hint}")
    return download_hub_file(weights, _HUB_WEIGHTS, hint)


def check_reachable(weights: str, hint: str) -> None:
    """Raise `EpicError` if `weights` is neither local nor downloadable, without downloading it."""
    if _is_url(weights):
        try:
            if not _get_cache_path(weights).exists():
                urllib.request.urlopen(weights, timeout=_PROBE_TIMEOUT_SECONDS).close()
        except OSError as error:
            raise EpicError(f"Cannot reach {weights} ({error}). {hint}") from error
    elif Path(weights).is_absolute() or weights.count("/") != 1:
        if not Path(weights).is_dir():
            check_is_file(resolve_weights_path(weights, hint), "Correct the path in the config.")
    else:
        _check_hub_repository(weights, hint)


def _check_hub_repository(repository: str, hint: str) -> None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    if _list_cached_weight_files(repository):
        return
    for file_name in _HUB_WEIGHT_FILES:
        try:
            url = hub.hf_hub_url(repository, file_name)
            hub.get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_SECONDS)
        except EntryNotFoundError:
            continue
        except Exception as error:  # The client raises its HTTP library's errors too.
            error_type = type(error).__name__
            raise EpicError(
                f"Cannot reach {repository!r} on Hugging Face ({error_type}). {hint}"
            ) from error
        return
    raise EpicError(f"Hugging Face has no weights in {repository!r}. {hint}")


def download_weights(url: str, hint: str) -> Path:
    """Download `url` to PyTorch's cache (`TORCH_HOME`) unless it is cached, and return its path."""
    import torch

    from epic_common.models.weights import read_checkpoint

    path = _get_cache_path(url)
    if not path.exists():
        try:
            with stage_file(path) as temporary_path:
                torch.hub.download_url_to_file(url, str(temporary_path))
                # A dropped connection can truncate the download without an error.
                read_checkpoint(temporary_path, path.suffix)
        except (OSError, RuntimeError, EpicError) as error:
            error_hint = "Free disk space, or set TORCH_HOME." if is_disk_full(error) else hint
            raise EpicError(f"Cannot download {url} ({error}). {error_hint}") from error
    return path


def download_hub_file(
    repository: str, file_name: str, hint: str, revision: str | None = None
) -> Path:
    """Download `file_name` from a Hugging Face `repository`, and return its path in the cache."""
    from huggingface_hub import hf_hub_download

    limit_hub_timeouts()
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # The client raises its HTTP library's errors too.
        error_message = f"{type(error).__name__}: {error}".splitlines()[0]
        error_hint = "Free disk space, or set HF_HOME." if is_disk_full(error) else hint
        raise EpicError(
            f"Cannot download {file_name} of {repository!r} from Hugging Face ({error_message}). "
            f"{error_hint}"
        ) from error


def download_hub_weights(repository: str, revision: str | None) -> None:
    """Download a Hugging Face model's weight files to the cache, unless they are cached.

    transformers ignores a failed download, and then reports its last fallback file as missing.
    """
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for file_name in _list_cached_weight_files(repository, revision) or _HUB_WEIGHT_FILES:
        try:
            path = download_hub_file(repository, file_name, HUB_ERROR_HINT, revision)
        except EpicError as error:
            if isinstance(error.__cause__, RemoteEntryNotFoundError):
                continue
            raise
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                download_hub_file(repository, shard, HUB_ERROR_HINT, revision)
        return


def _list_cached_weight_files(repository: str, revision: str | None = None) -> list[str]:
    from huggingface_hub import try_to_load_from_cache

    return [
        file_name
        for file_name in _HUB_WEIGHT_FILES
        if isinstance(try_to_load_from_cache(repository, file_name, revision=revision), str)
    ]


def _is_url(weights: str) -> bool:
    return weights.startswith(("https://", "http://"))


def _get_cache_path(url: str) -> Path:
    import torch

    # Unrelated URLs often end in the same name, such as model.pth.
    prefix = hashlib.sha256(url.encode()).hexdigest()[:8]
    return Path(torch.hub.get_dir()) / "checkpoints" / f"{prefix}-{Path(urlparse(url).path).name}"
