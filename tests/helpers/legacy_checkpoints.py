"""A writer for the format of PyTorch 0.3 on Python 2, which the published I3D and Hara files have.

Current `torch.save` cannot write this format. The opcodes match piergiaj/pytorch-i3d's files.
"""

import collections
import pickle
import struct

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_FORMAT_VERSION = 1001


class _Storage:
    def __init__(self, tensor):
        self.values = tensor.detach().float().contiguous().flatten()
        self.key = str(id(self))


class _Python2Pickler(pickle._Pickler):
    """The pure Python pickler, as the C one cannot be made to write Python 2's `str`."""

    dispatch = pickle._Pickler.dispatch.copy()

    def __init__(self, file, device="cpu"):
        super().__init__(file, protocol=2)
        self.storages = []
        self._device = device

    def _save_string(self, text):
        self.write(pickle.SHORT_BINSTRING + bytes([len(text)]) + text.encode("ascii"))

    dispatch[str] = _save_string

    def reducer_override(self, value):
        if isinstance(value, collections.OrderedDict):
            return collections.OrderedDict, ([list(pair) for pair in value.items()],)
        if isinstance(value, torch.Tensor):
            self.storages.append(_Storage(value))
            arguments = self.storages[-1], 0, tuple(value.shape), value.contiguous().stride()
            return torch._utils._rebuild_tensor, arguments
        return NotImplemented

    def persistent_id(self, value):
        if isinstance(value, _Storage):
            return "storage", torch.FloatStorage, value.key, self._device, len(value.values), None
        return None


def save_as_pytorch_0_3(checkpoint, path, device="cpu"):
    system_info = {
        "protocol_version": _FORMAT_VERSION,
        "little_endian": True,
        "type_sizes": {"short": 2, "int": 4, "long": 8},
    }
    with path.open("wb") as file:
        for header in (_MAGIC_NUMBER, _FORMAT_VERSION, system_info):
            _Python2Pickler(file).dump(header)
        pickler = _Python2Pickler(file, device)
        pickler.dump(checkpoint)
        _Python2Pickler(file).dump([storage.key for storage in pickler.storages])
        for storage in pickler.storages:
            file.write(struct.pack("<q", len(storage.values)) + storage.values.numpy().tobytes())
    return path
