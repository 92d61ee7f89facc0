"""Resolution of detector names to configs and weights, without importing PyTorch."""

import functools
import importlib.util
from contextlib import AbstractContextManager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from epic_common.config import Features
from epic_common.errors import EpicError, format_suggestion, wrap_load_errors
from epic_extract.detector_layout import check_components, check_two_stage

ALTERNATIVES = (
    "Download the file manually and set `weights` to its path, "
    'or set detector = "facebook/detr-resnet-50", whose weights are on Hugging Face.'
)
CONFIG_SUFFIXES = (".py", ".json")


def is_mmdetection(detector: str) -> bool:
    """Return whether `detector` is an mmdetection config or zoo name, not a Hugging Face model."""
    return detector.endswith(CONFIG_SUFFIXES) or not (
        "/" in detector or Path(detector).is_absolute()
    )


def find_package_directory(package: str) -> str:
    """Return the directory of the installed `package`, or raise `EpicError` if it is missing."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise EpicError(
            f"mmdetection detectors require {package}. "
            "Install epic-actions with the [mmdet] extra, "
            'or set detector = "facebook/detr-resnet-50".'
        )
    return str(Path(spec.origin).parent)


def read_config(path: Path, import_custom_modules: bool = True) -> Any:
    """Execute the .py config at `path`, and return it merged with its base configs."""
    find_package_directory("mmengine")
    from mmengine.config import config

    # mmengine finds `mmdet::` bases with pkg_resources, which setuptools no longer ships.
    config.is_installed = lambda name: bool(importlib.util.find_spec(name))
    config.get_installed_path = find_package_directory
    with wrap_config_errors(path):
        return config.Config.fromfile(str(path), import_custom_modules=import_custom_modules)


def wrap_config_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that converts errors from loading `path` to `EpicError`."""
    return wrap_load_errors(f"The mmdetection config {path}")


def get_zoo_entry(detector: str, features: Features = "backbone") -> tuple[Path, str | None]:
    """Return the config path and weights URL of `detector` in mmdetection's zoo.

    Raises:
        EpicError: If `detector` is unknown, cannot run with the installed packages, or cannot
            output `features`.
    """
    entries = _load_zoo_index()
    if detector not in entries:
        raise EpicError(
            f"mmdetection's zoo has no detector {detector!r}."
            f"{format_suggestion(detector, entries)} "
            "Config files end in .py, and Hugging Face ids have the form facebook/detr-resnet-50."
        )
    mmdet_config = read_config(entries[detector][0], import_custom_modules=False)
    check_two_stage(detector, mmdet_config.get("model", {}))
    has_compiled_mmcv = PathFinder.find_spec("_ext", [find_package_directory("mmcv")]) is not None
    check_components(detector, mmdet_config.model, has_compiled_mmcv, features)
    for module in mmdet_config.get("custom_imports", {}).get("imports", ()):
        if importlib.util.find_spec(package := module.partition(".")[0]) is None:
            raise EpicError(
                f"{detector} requires {package}. Install it, or choose another detector."
            )
    return entries[detector]


@functools.cache
def _load_zoo_index() -> dict[str, tuple[Path, str | None]]:
    """Return each detector's config path and weights URL, by file stem and by metafile name."""
    config_directory = Path(find_package_directory("mmdet")) / ".mim" / "configs"
    config_paths = {path.stem: path for path in config_directory.glob("*/*.py")}
    published_entries: dict[str, tuple[Path, str | None]] = {}
    for metafile in sorted(config_directory.glob("*/metafile.yml")):
        metadata = yaml.load(metafile.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        for entry in metadata["Models"] if isinstance(metadata, dict) else metadata:
            # Match by file name only: some directories are outdated or percent-encoded.
            if (stem := Path(entry["Config"]).stem) in config_paths:
                for name in (entry["Name"], stem):
                    published_entries.setdefault(name, (config_paths[stem], entry.get("Weights")))
    return {stem: (path, None) for stem, path in config_paths.items()} | published_entries


def get_weights_url(detector: str) -> str:
    """Return the URL of the published weights of `detector`, or raise `EpicError`."""
    url = None if detector.endswith(CONFIG_SUFFIXES) else get_zoo_entry(detector)[1]
    if url is None:
        raise EpicError(
            f'{detector} has no published weights. Set `weights` to a file, or "random".'
        )
    return url
