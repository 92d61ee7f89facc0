"""Reading of score files, including third-party pickles: a dict of arrays or a list of dicts."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epic_common.errors import EpicError
from epic_common.stores.artifacts import UnreadableError
from epic_common.stores.npz import MAX_ARRAY_BYTES
from epic_common.stores.pickles import read_pickle
from epic_common.stores.scores import ARRAY_KEYS, ScoresRecord, read_scores

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".pyth")


def read_score_file(path: Path) -> tuple[dict[str, NDArray[Any]], ScoresRecord | None]:
    """Return the arrays in the score file at `path`, and its record (None if third-party)."""
    if path.suffix.lower() not in _PICKLE_SUFFIXES or not path.is_file():
        return read_scores(path)
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise EpicError(f"{path} exceeds the size limit of {MAX_ARRAY_BYTES >> 30} GiB.")
    try:
        content = read_pickle(path)
    except pickle.UnpicklingError as error:
        raise UnreadableError(
            f"{path} is damaged, or contains objects other than text and numbers ({error}), and "
            "was not loaded."
        ) from error
    except Exception as error:  # Unpickling a corrupt file can raise any exception type.
        raise UnreadableError(f"{path} is damaged, or is not a pickle ({error!r}).") from error
    try:
        if isinstance(content, list | tuple) and content and isinstance(content[0], dict):
            content = _collate_rows(content)
        if isinstance(content, dict) and isinstance(columns := content.get("action_output"), dict):
            content["action_classes"] = list(columns)
            content["action_output"] = _to_array(list(columns.values())).T
        keys = [key for key in ARRAY_KEYS if isinstance(content, dict) and key in content]
        return {key: _to_array(content[key]) for key in keys}, None
    except (KeyError, TypeError, ValueError) as error:
        raise EpicError(f"{path}: the rows differ in their keys or array shapes.") from error


def _collate_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Convert `rows`, one dict per segment, to a dict of lists.

    If `action_classes` differs between rows, each row's `action_output` becomes a dict by pair.
    """
    columns = {
        key: [row[key] for row in rows] for key in ARRAY_KEYS if any(key in row for row in rows)
    }
    if (tables := columns.pop("action_classes", None)) and "action_output" in columns:
        first_table = _to_array(tables[0])
        if all(
            table is tables[0] or np.array_equal(_to_array(table), first_table) for table in tables
        ):
            return columns | {"action_classes": first_table}
        columns["action_output"] = [
            dict(
                zip(map(tuple, _to_array(table).tolist()), _to_array(scores).tolist(), strict=True)
            )
            for table, scores in zip(tables, columns["action_output"], strict=True)
        ]
    return columns


def _to_array(value: Any) -> NDArray[Any]:
    """Convert `value`, a tensor, an array or a nested sequence of them, to a NumPy array."""
    if hasattr(value, "detach"):  # A tensor's dtype may have no NumPy equivalent, as for bfloat16.
        is_low_precision = value.is_floating_point() and value.element_size() < 4
        value = value.detach().float() if is_low_precision else value.detach()
    elif isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        value = [
            element if isinstance(element, str | int | float | dict) else _to_array(element)
            for element in value
        ]
    return np.asarray(value)
