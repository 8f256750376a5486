"""A compiled kernel, and the arrays that it will run on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gpcalc.kernels.signature import ArrayForm, Binding, Signature, SignatureError, Size, TileBuffer

ScratchMemory = Callable[[str, int], int]  # from a name and a size in bytes to an address


@dataclass(frozen=True, slots=True)
class _BufferPlace:
    """What a launch needs to find a tile buffer."""

    position: int  # among the arguments
    name: str
    fixed_bytes: int
    row_bytes: int


@dataclass(frozen=True, eq=False, slots=True)
class _Plan:
    """All about a launch that follows from the forms of its arrays, whatever their addresses."""

    binding: Binding
    sizes: tuple[tuple[int, int], ...] = ()  # the position and the value of each size that is known
    row_bytes: tuple[tuple[int, int], ...] = ()  # the position and the bytes per row of each array of rows
    buffers: tuple[_BufferPlace, ...] = ()


@lru_cache(maxsize=2048)
def _extend(plan: _Plan, forms: tuple[ArrayForm, ...]) -> _Plan:
    """Check further arrays. Most have the same forms on every step, and remembering that keeps small steps fast."""
    binding = plan.binding.with_forms(forms)
    signature = binding.signature
    row_bytes = list(plan.row_bytes)
    buffers = list(plan.buffers)
    for name, _, shape, buffer in forms:
        position = signature.positions[name]
        declared = signature.arrays[name]
        if buffer is not None:
            fixed_bytes = buffer.bytes_for(0)
            buffers.append(_BufferPlace(position, buffer.name, fixed_bytes, buffer.bytes_for(1) - fixed_bytes))
        elif declared.has_rows:
            row_bytes.append((position, prod(shape[1:]) * np.dtype(declared.dtype).itemsize))
    sizes = []
    for position, argument in enumerate(signature.arguments):
        if isinstance(argument, Size) and argument.name in binding.sizes:
            sizes.append((position, binding.sizes[argument.name]))
    return _Plan(binding, tuple(sizes), tuple(row_bytes), tuple(buffers))


class Kernel:
    """Machine code with a signature. `kernel.bind(name=array, ...)` gives something that can be called.

    Binding checks the arrays and works out their addresses. It may happen in several goes, each of which returns a
    new object. `bound(first, count, scratch)` then runs the code on `count` rows from row `first` on, with the GIL
    released. That costs little enough to be done for every tile, and several threads may do it at once.
    """

    def __init__(self, function: Callable[..., None], plan: _Plan, values: list[int], arrays: tuple[Any, ...]) -> None:
        self.signature = plan.binding.signature
        self._function = function
        self._plan = plan
        self._values = values  # of the arguments: sizes, and the addresses of row 0
        self._arrays = arrays  # held so that their memory lasts as long as this object

    @classmethod
    def unbound(cls, function: Callable[..., None], signature: Signature) -> "Kernel":
        """`function` takes the number of rows and then the signature's arguments, all as integers."""
        return cls(function, _Plan(Binding(signature)), values=[0] * len(signature.arguments), arrays=())

    def bind(self, **arrays: Any) -> "Kernel":
        """The same code with these arrays too. They are NumPy arrays, tensors on the host, or tile buffers."""
        signature = self.signature
        plan = _extend(self._plan, signature.forms_of(arrays))
        values = self._values.copy()
        for position, size in plan.sizes:
            values[position] = size
        for name, array in arrays.items():
            if isinstance(array, TileBuffer):
                continue
            if isinstance(array, np.ndarray):
                values[signature.positions[name]] = array.ctypes.data
            elif array.is_cpu:
                values[signature.positions[name]] = array.data_ptr()
            else:
                raise SignatureError(f"the kernel {signature.kernel} runs on the CPU, but {name} is on {array.device}")
        return Kernel(self._function, plan, values, (self._arrays, arrays))

    def __call__(self, first: int, count: int, scratch: ScratchMemory | None = None) -> None:
        """`scratch` holds the tile buffers, and is needed only if there are some."""
        plan = self._plan
        plan.binding.check_launch(first, count)
        values = self._values.copy()
        for position, row_bytes in plan.row_bytes:
            values[position] += first * row_bytes
        for buffer in plan.buffers:
            if scratch is None:
                raise SignatureError(f"the kernel {self.signature.kernel} has tile buffers, but no scratch memory")
            values[buffer.position] = scratch(buffer.name, buffer.fixed_bytes + count * buffer.row_bytes)
        self._function(count, *values)
