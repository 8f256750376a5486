"""A compiled kernel, and the arrays that it will run on."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpcalc.kernels.signature import Binding, Signature, SignatureError, Size, TileBuffer

ScratchMemory = Callable[[str, int], int]  # from a name and a size in bytes to an address


class _BufferPlace(NamedTuple):
    """What a launch needs to find a tile buffer."""

    position: int  # among the arguments
    name: str
    fixed_bytes: int
    row_bytes: int


@lru_cache(maxsize=1024)
def _place_of(buffer: TileBuffer, position: int) -> _BufferPlace:
    return _BufferPlace(position, buffer.name, buffer.bytes_for(0), buffer.bytes_for(1) - buffer.bytes_for(0))


class Kernel:
    """Machine code with a signature. `kernel.bind(name=array, ...)` gives something that can be called.

    Binding checks the arrays and works out their addresses. It may happen in several goes, each of which returns a
    new object. `bound(first, count, scratch)` then runs the code on `count` rows from row `first` on, with the GIL
    released. That costs little enough to be done for every tile, and several threads may do it at once.
    """

    def __init__(self, function: Callable[..., None], signature: Signature) -> None:
        self.signature = signature
        self._function = function
        self._binding = Binding(signature)
        self._positions = {argument.name: position for position, argument in enumerate(signature.arguments)}
        self._size_names = [argument.name for argument in signature.arguments if isinstance(argument, Size)]
        self._values = [0] * len(signature.arguments)  # addresses and sizes
        self._row_bytes: list[tuple[int, int]] = []  # the position and the bytes per row of each array of rows
        self._buffers: list[_BufferPlace] = []

    def bind(self, **arrays: Any) -> "Kernel":
        """The same code with these arrays too. They are NumPy arrays, tensors on the host, or tile buffers."""
        bound = object.__new__(Kernel)  # `copy.copy` would take longer than all the checks
        bound.__dict__.update(self.__dict__)
        bound._binding = self._binding.with_arrays(arrays)
        bound._values = self._values.copy()
        bound._row_bytes = self._row_bytes.copy()
        bound._buffers = self._buffers.copy()
        for name, array in arrays.items():
            bound._place(name, array)
        for name in self._size_names:
            bound._values[self._positions[name]] = bound._binding.sizes.get(name, 0)
        return bound

    def _place(self, name: str, array: Any) -> None:
        position = self._positions[name]
        if isinstance(array, TileBuffer):
            self._buffers.append(_place_of(array, position))
            return
        if isinstance(array, np.ndarray):
            self._values[position] = array.ctypes.data
        elif array.is_cpu:
            self._values[position] = array.data_ptr()
        else:
            raise SignatureError(f"the kernel {self.signature.kernel} runs on the CPU, but {name} is on {array.device}")
        if self.signature.arrays[name].has_rows:
            self._row_bytes.append((position, array.nbytes // max(array.shape[0], 1)))

    def __call__(self, first: int, count: int, scratch: ScratchMemory | None = None) -> None:
        """`scratch` holds the tile buffers, and is needed only if there are some."""
        self._binding.check_launch(first, count)
        values = self._values.copy()
        for position, row_bytes in self._row_bytes:
            values[position] += first * row_bytes
        for position, name, fixed_bytes, row_bytes in self._buffers:
            if scratch is None:
                raise SignatureError(f"the kernel {self.signature.kernel} has tile buffers, but no scratch memory")
            values[position] = scratch(name, fixed_bytes + count * row_bytes)
        self._function(count, *values)
