"""Lazy import of OpenCV, whose desktop build requires libGL (often missing on servers)."""

import importlib
from typing import Any

from epic_common.errors import EpicError


def import_opencv() -> Any:
    """Return the `cv2` module, or raise `EpicError` with installation instructions."""
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise EpicError(
            f"OpenCV cannot be imported ({error}). On a server without libGL, run: "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
