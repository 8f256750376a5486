"""Read objects that `torch.save` pickled whole, as inert records. Nothing that the file names is imported or called.

Such a file is a zip archive:

    <folder>/data.pkl     the pickle, in which a tensor is a shape and strides over a storage that it names by key
    <folder>/data/<key>   the bytes of each storage

torch's own safe loader refuses classes that it does not know. Allowing them would need their packages to be installed,
and would run their code.
"""

import codecs
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpcalc.catalogue.recognise import archive_folder
from gpcalc.catalogue.view_file import ViewFile
from gpcalc.models.io.record import Record, record_class

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
}
_SCALAR_CODES = ("f4", "f8", "i4", "i8", "b1")  # NumPy's names for plain numbers and booleans


class ForeignName(Exception):
    """The file names a class or function that its reader does not allow."""


def read_records(
    content: bytes | memoryview, allowed: re.Pattern | None = None, select: Callable[[Any], Any] | None = None
) -> Any:
    """Return what the file holds, with a `Record` in the place of each object. Damaged bytes can raise anything.

    Args:
        content: A file that `torch.save` wrote, or a TorchScript archive.
        allowed: If given, it must match the full name of every class and function, or `ForeignName` is raised.
        select: If given, it picks what is returned, as nested dicts and lists. The other tensors are then never read,
            which spares gigabytes for a large checkpoint.
    """
    with zipfile.ZipFile(ViewFile(content)) as archive:
        unpickler = _Unpickler(archive, allowed)
        data = unpickler.load()
        if select is None:
            unpickler.fill_storages(addresses=None)
            return data
        selected = select(data)
        unpickler.fill_storages(_storage_addresses(selected))
        return selected


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds only containers, numbers, tensors and records.

    After `load`, every tensor is zero, which takes no memory. `fill_storages` then reads those that are wanted.
    """

    def __init__(self, archive: zipfile.ZipFile, allowed: re.Pattern | None) -> None:
        self._archive = archive
        self._allowed = allowed
        self._folder = archive_folder(archive)
        self._storages: dict[str, Tensor] = {}  # by their names in the archive
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        """Return what stands for a class or function that the pickle names. This is where pickle would import it."""
        origin = f"{module}.{name}"
        # Each function is a fresh lambda, since a pickle can set attributes on whatever it is given.
        match origin:
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda values, *_: values
            case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar":
                return lambda dtype, content: _numpy_scalar(dtype, content)
            case "_codecs.encode":  # how old pickles hold bytes
                return lambda text, _: codecs.encode(text, "latin1")
        if self._allowed is not None and not self._allowed.fullmatch(origin):
            raise ForeignName(origin)
        return record_class(origin)

    def persistent_load(self, identity: Any) -> Tensor:
        """Return the storage that a tensor refers to, as a flat tensor of zeros."""
        _, storage_class, key, *_ = identity  # ("storage", class, key, device, length)
        _, _, class_name = storage_class.origin.rpartition(".")
        dtype = _STORAGE_DTYPES[class_name]
        name = f"{self._folder}/data/{key}"
        if name not in self._storages:
            size = self._archive.getinfo(name).file_size
            if size == 0:  # `frombuffer` refuses an empty buffer
                self._storages[name] = torch.empty(0, dtype=dtype)
            else:
                self._storages[name] = torch.frombuffer(np.zeros(size, np.uint8), dtype=dtype)
        return self._storages[name]

    def fill_storages(self, addresses: set[int] | None) -> None:
        """Read the bytes of the storages that lie at these addresses in memory, or for None, of all."""
        for name, storage in self._storages.items():
            is_wanted = addresses is None or storage.data_ptr() in addresses
            if is_wanted and len(storage) > 0:
                storage.view(torch.uint8).numpy()[:] = np.frombuffer(self._archive.read(name), np.uint8)


def _tensor(storage: Tensor, offset: int, shape: tuple, strides: tuple, *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)  # torch checks the bounds


def _numpy_scalar(dtype: Record, content: bytes) -> Any:
    """Return a NumPy scalar as a Python number, or None if it is not a number."""
    code, *_ = dtype.arguments
    if code not in _SCALAR_CODES:
        return None
    return np.frombuffer(content, code)[0].item()


def _storage_addresses(data: Any) -> set[int]:
    """Return where in memory the storages of all tensors in nested dicts and lists lie."""
    if isinstance(data, Tensor):
        return {data.untyped_storage().data_ptr()}
    if isinstance(data, dict):
        return _storage_addresses(list(data.values()))
    addresses: set[int] = set()
    if isinstance(data, list):
        for item in data:
            addresses |= _storage_addresses(item)
    return addresses
