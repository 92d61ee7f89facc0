"""Reading of pickled arrays, from `pickle.dump` or `torch.save`, without executing code."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

_NUMPY_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *(
        (f"numpy.{core}.{module}", name)
        for core in ("core", "_core")
        for module, name in [
            ("multiarray", "_reconstruct"),
            ("multiarray", "scalar"),
            ("numeric", "_frombuffer"),
        ]
    ),
}
_CONTAINER_GLOBALS = {
    *(("builtins", name) for name in ("dict", "list", "set")),
    # A checkpoint's MultiStepLR state has a Counter.
    *(("collections", name) for name in ("Counter", "OrderedDict", "defaultdict")),
}
# PyTorch 0.3 and earlier wrote `_rebuild_tensor`. The first arguments of both functions are
# (storage, offset, shape, strides).
_TENSOR_CONSTRUCTORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"
_STORAGE_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that allows only arrays, tensors and built-in containers.

    `overrides` maps the qualified names of other classes and functions to their replacements.
    """

    def __init__(self, file: IO[bytes], overrides: Mapping[str, Any] = {}) -> None:
        super().__init__(file, encoding="latin-1")  # Python 2's arrays require latin-1.
        self._overrides = overrides

    def find_class(self, module: str, name: str) -> Any:
        # Pickle protocol 2, which torch.save uses, writes Python 2's name for `builtins`.
        module = "builtins" if module == "__builtin__" else module
        if (qualified_name := f"{module}.{name}") in self._overrides:
            return self._overrides[qualified_name]
        if (module, name) in _NUMPY_GLOBALS | _CONTAINER_GLOBALS:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if qualified_name == "_codecs.encode":  # Protocol 2 encodes bytes with this call.
            return lambda text, _encoding: text.encode("latin-1")
        if qualified_name in _TENSOR_CONSTRUCTORS:
            return lambda storage, offset, shape, strides, *_: storage.as_strided(
                shape, strides, offset
            )
        if qualified_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        # PyTorch's implementation of this function would execute code.
        if qualified_name == "torch.storage._load_from_bytes":
            return lambda storage_bytes: read_legacy_checkpoint(io.BytesIO(storage_bytes))
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"the pickle calls {qualified_name}")


class _LegacyUnpickler(RestrictedUnpickler):
    """An unpickler that allocates storages as zeroed 1-D tensors, up to `max_bytes` in total."""

    def __init__(self, file: IO[bytes], overrides: Mapping[str, Any], max_bytes: int) -> None:
        super().__init__(file, overrides)
        self._remaining_bytes = max_bytes
        self.storages = dict[str, Any]()

    def persistent_load(self, persistent_id: Any) -> Any:
        import torch

        id_type, type_name, key, _device, element_count, view = persistent_id
        if id_type != "storage" or view is not None or type_name not in _STORAGE_DTYPES.values():
            raise pickle.UnpicklingError("a persistent id is not a tensor storage")
        if key not in self.storages:
            dtype = getattr(torch, type_name)
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError("the file is truncated")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]


def is_legacy_checkpoint(file: IO[bytes]) -> bool:
    """Return whether `file` is in the format of `torch.save` before PyTorch 1.6."""
    return _read_magic(file) == _LEGACY_MAGIC


def read_legacy_checkpoint(file: IO[bytes], overrides: Mapping[str, Any] = {}) -> Any:
    """Read a checkpoint in the format before PyTorch 1.6, without executing its code.

    Many published weights use this format, which PyTorch only loads by executing code. It consists
    of three header pickles, the object, the keys of its storages, and then each storage's length
    and values.
    """
    import torch

    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    for _ in range(3):
        RestrictedUnpickler(file).load()
    unpickler = _LegacyUnpickler(file, overrides, file_size)
    checkpoint = unpickler.load()
    for key in RestrictedUnpickler(file).load():
        storage = unpickler.storages.pop(key)
        element_count = int.from_bytes(file.read(8), "little")
        storage_bytes = file.read(storage.nbytes)
        if (element_count, len(storage_bytes)) != (len(storage), storage.nbytes):
            raise pickle.UnpicklingError("the file is truncated")
        storage.view(torch.uint8).numpy()[:] = np.frombuffer(storage_bytes, np.uint8)
    if unpickler.storages:
        raise pickle.UnpicklingError("the data of some tensor storages is missing")
    return checkpoint


def read_pickle(path: Path) -> Any:
    """Read the pickle or PyTorch file `path`, detecting the format from its magic bytes.

    The suffix is unreliable: the official baselines name a plain pickle `.pt`.
    """
    with path.open("rb") as file:
        if _read_magic(file).startswith(_ZIP_MAGIC):
            return _load_zip_checkpoint(file)
        return (
            read_legacy_checkpoint(file)
            if is_legacy_checkpoint(file)
            else RestrictedUnpickler(file).load()
        )


def _read_magic(file: IO[bytes]) -> bytes:
    magic_bytes = file.read(len(_LEGACY_MAGIC))
    file.seek(0)
    return magic_bytes


def _load_zip_checkpoint(file: IO[bytes]) -> Any:
    import torch

    unpickler = RestrictedUnpickler(io.BytesIO())
    safe_globals: list[Any] = [
        (unpickler.find_class(*entry), ".".join(entry)) for entry in _NUMPY_GLOBALS
    ]
    safe_globals += [getattr(np.dtypes, name) for name in np.dtypes.__all__]
    try:
        with torch.serialization.safe_globals(safe_globals):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # Its message advises disabling `weights_only`.
        raise pickle.UnpicklingError("PyTorch's weights-only loader rejects the file") from error
