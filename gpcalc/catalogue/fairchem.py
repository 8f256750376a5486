"""A fairchem checkpoint as plain data, whose arrays are views of the file.

The driver reads this family itself, because a file may be gigabytes of which the ranks need a small part. The contents
are a dict of the three fields that inference uses. A converted file stores them, so their layout must not change.
"""

import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpcalc.catalogue.converted import array_from
from gpcalc.catalogue.mapped import MappedFile, pieces
from gpcalc.catalogue.record import Record
from gpcalc.catalogue.unpickle import InertUnpickler, Storage
from gpcalc.catalogue.view_file import ViewFile
from gpcalc.errors import ModelError

FAMILY = "uma"
WEIGHTS = "ema_state_dict"  # inference uses the averaged ones
_FIELDS = ("model_config", "tasks_config", WEIGHTS)

_MEMBER_HEAD = struct.Struct("<26xHH")  # in a zip archive; it ends with the lengths of the two fields that follow it
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")  # how OmegaConf writes a value that stands elsewhere in the configuration


def read_fairchem(content: bytes | memoryview, file: MappedFile | None = None) -> dict[str, Any]:
    """Return the file's contents. It runs no code from the file, and checks the checksum of each array."""
    try:
        with zipfile.ZipFile(ViewFile(content)) as archive:
            reader = _Reader(archive, memoryview(content), file)
            checkpoint = reader.load()
            return {name: reader.plain(checkpoint.state[name]) for name in _FIELDS}
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(f"it is a truncated or damaged fairchem checkpoint ({error!r:.200})") from error


@dataclass(frozen=True)
class _Tensor:
    """One that has not been looked at. Most of those in the file never are."""

    storage: Storage
    offset: int
    shape: tuple
    strides: tuple


class _Reader(InertUnpickler):
    def __init__(self, archive: zipfile.ZipFile, content: memoryview, file: MappedFile | None) -> None:
        super().__init__(archive)
        self._content = content
        self._file = file
        self._storages: dict[Storage, np.ndarray] = {}

    def tensor(self, storage: Storage, offset: int, shape: tuple, strides: tuple) -> _Tensor:
        return _Tensor(storage, offset, shape, strides)

    def plain(self, value: Any) -> Any:
        """Turn OmegaConf's containers into dicts and lists, tensors into arrays, and any other object into its name."""
        match value:
            case _Tensor():
                return self._array(value)
            case dict():
                return {key: self.plain(item) for key, item in value.items()}
            case list() | tuple():
                return [self.plain(item) for item in value]
            case Record() if value.origin.startswith("omegaconf."):
                return self.plain(_value_of(value))
            case Record() | type():
                return f"<{getattr(value, 'origin', value)}>"
        return value

    def _array(self, tensor: _Tensor) -> np.ndarray:
        storage = tensor.storage
        if storage not in self._storages:
            self._storages[storage] = array_from(self._bytes_of(storage.member), storage.dtype)
        flat = self._storages[storage]
        strides = [stride * flat.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, flat.dtype, flat, tensor.offset * flat.itemsize, strides)  # it checks bounds

    def _bytes_of(self, member: str) -> bytes | memoryview:
        """torch never compresses, so unless someone has zipped the file anew, they lie in it as they are."""
        entry = self.archive.getinfo(member)
        if entry.compress_type != zipfile.ZIP_STORED:
            return self.archive.read(member)
        start = entry.header_offset + _MEMBER_HEAD.size
        start += sum(_MEMBER_HEAD.unpack_from(self._content, entry.header_offset))
        view = self._content[start : start + entry.file_size]
        checksum = 0
        for piece in pieces(view, self._file):
            checksum = zlib.crc32(piece, checksum)
        if checksum != entry.CRC:
            raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
        return view


def _value_of(node: Record) -> Any:
    """What one of OmegaConf's nodes holds. A plain reference to another node is followed."""
    value = node.state["_content" if node.kind.endswith("Config") else "_val"]
    reference = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    if reference is None:
        return value
    found = node
    ancestors = set()
    while found.state.get("_parent") is not None and id(found) not in ancestors:
        ancestors.add(id(found))
        found = found.state["_parent"]
    for key in reference[1].split("."):
        children = _value_of(found)
        if not isinstance(children, dict) or key not in children:
            return value  # the reader refuses it, if it matters
        found = children[key]
    return _value_of(found)
