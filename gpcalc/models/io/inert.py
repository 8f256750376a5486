"""Read a module that torch.save pickled whole, as inert records. Nothing that the file names is imported or called."""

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

from gpcalc.catalogue.view_file import ViewFile

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
}


class Record:
    """Stands for an instance of any class, or the result of any call. Each name in the file gets a subclass."""

    origin = ""  # that name, with its module
    arguments: tuple
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """A pickle fills subclasses of dict and list in this way and the next. No reader needs their items."""

    def extend(self, items: Any) -> None:
        pass

    @property
    def kind(self) -> str:
        return self.origin.rpartition(".")[2]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, submodule, parameter or buffer of the module that this stands for."""
        tables = [self.state, *(self.state.get(table, {}) for table in ("_modules", "_parameters", "_buffers"))]
        return next((table[name] for table in tables if name in table), default)

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise KeyError(f"{self.kind}.{name}")
        return value

    def children(self) -> dict[str, "Record"]:
        return dict(self.state["_modules"])


class ForeignName(Exception):
    """The file names something outside the allow-list that its reader gave."""


def record_class(origin: str) -> type[Record]:
    return type("Record", (Record,), {"origin": origin})


def _tensor(storage: Tensor, offset: int, shape: tuple, strides: tuple, *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)  # torch checks the bounds


def _numpy_scalar(dtype: Record, content: bytes) -> Any:
    code = dtype.arguments[0]
    return np.frombuffer(content, code)[0].item() if code in ("f4", "f8", "i4", "i8", "b1") else None


def _addresses(data: Any) -> set[int]:
    """Of the storages in nested dicts and lists."""
    if isinstance(data, Tensor):
        return {data.untyped_storage().data_ptr()}
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return set().union(*map(_addresses, items))


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, allowed: re.Pattern | None) -> None:
        self._allowed = allowed
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        self._storages: dict[str, Tensor] = {}  # zeros, which take no memory, until `fill`
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on whatever it is given.
        match module.replace("numpy._core", "numpy.core"), name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda values, *_: values
            case "numpy.core.multiarray", "scalar":
                return lambda *arguments: _numpy_scalar(*arguments)
            case "_codecs", "encode":
                return lambda text, _: codecs.encode(text, "latin1")  # how old pickles hold bytes
        if self._allowed and not self._allowed.fullmatch(f"{module}.{name}"):
            raise ForeignName(f"{module}.{name}")
        return record_class(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Tensor:
        _, kind, key, *_ = identity
        name, dtype = f"{self._folder}/data/{key}", _STORAGES[kind.origin.rpartition(".")[2]]
        if name not in self._storages:
            zeros = np.zeros(self._archive.getinfo(name).file_size, np.uint8)
            self._storages[name] = torch.frombuffer(zeros, dtype=dtype) if len(zeros) else torch.empty(0, dtype=dtype)
        return self._storages[name]

    def fill(self, addresses: set[int] | None) -> None:
        for name, storage in self._storages.items():
            if len(storage) and (addresses is None or storage.data_ptr() in addresses):
                storage.view(torch.uint8).numpy()[:] = np.frombuffer(self._archive.read(name), np.uint8)


def read_records(
    content: bytes | memoryview, allowed: re.Pattern | None = None, select: Callable[[Any], Any] | None = None
) -> Any:
    """It reads the modules of a TorchScript archive too. Damaged bytes can raise anything.

    `select` picks what is returned, as nested dicts and lists. Other tensors are then never read.
    """
    with zipfile.ZipFile(ViewFile(content)) as archive:
        unpickler = _Unpickler(archive, allowed)
        data = select(unpickler.load()) if select else unpickler.load()
        unpickler.fill(_addresses(data) if select else None)
        return data
