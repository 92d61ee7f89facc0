"""Reading of `.npz` files, whose ids are often pickled objects, without executing code."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from epic_common.errors import EpicError
from epic_common.files import check_is_file
from epic_common.stores.artifacts import UnreadableError
from epic_common.stores.pickles import RestrictedUnpickler

MAX_ARRAY_BYTES = 8 * 2**30


def read_npz(path: Path, keys: Iterable[str]) -> dict[str, NDArray[Any]]:
    """Return the arrays of the file `path` by key, omitting the `keys` that it does not contain."""
    check_is_file(path)
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for key in (key for key in keys if f"{key}.npy" in archive.namelist()):
                if archive.getinfo(f"{key}.npy").file_size > MAX_ARRAY_BYTES:
                    raise EpicError(
                        f"{path}: {key} exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB."
                    )
                with archive.open(f"{key}.npy") as file:
                    arrays[key] = _read_array(file)
    except pickle.UnpicklingError as error:
        raise UnreadableError(
            f"{path} contains Python objects other than text and numbers ({error}), and was not "
            "loaded."
        ) from error
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise UnreadableError(f"{path} is damaged, or is not an .npz file ({error}).") from error
    return arrays


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    is_version_1 = npy.read_magic(file) == (1, 0)
    _, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    if not dtype.hasobject:
        file.seek(0)
        return npy.read_array(file)
    array = np.array(np.asarray(RestrictedUnpickler(file).load()).tolist())
    if array.dtype.hasobject:
        raise pickle.UnpicklingError("the array has dtype object")
    return array
