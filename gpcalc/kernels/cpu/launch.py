"""A compiled kernel, and the arrays that it will run on."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gpcalc.kernels.signature import ArrayForm, Binding, Signature, SignatureError, Size, TileBuffer

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))  # it takes the count, then sizes and addresses


@dataclass(frozen=True, eq=False, slots=True)
class _Layout:
    """All about a launch that follows from the forms of its arrays, whatever their addresses."""

    binding: Binding
    row_bytes: tuple[int, ...]  # for each argument; zero unless it is an array of rows
    sizes: tuple[tuple[int, int], ...] = ()  # the position and the value of each size that is known
    buffers: tuple[tuple[int, TileBuffer], ...] = ()  # with their positions among the arguments


@lru_cache(maxsize=2048)
def _extend(layout: _Layout, forms: tuple[ArrayForm, ...]) -> _Layout:
    """Check further arrays. Most have the same forms in every plan, and remembering that keeps rebuilds fast."""
    binding = layout.binding.with_forms(forms)
    signature = binding.signature
    row_bytes = list(layout.row_bytes)
    buffers = list(layout.buffers)
    for name, _, shape, buffer in forms:
        position = signature.positions[name]
        declared = signature.arrays[name]
        if buffer is not None:
            buffers.append((position, buffer))
        elif declared.has_rows:
            row_bytes[position] = prod(shape[1:]) * np.dtype(declared.dtype).itemsize

    sizes = []
    for position, argument in enumerate(signature.arguments):
        if isinstance(argument, Size) and argument.name in binding.sizes:
            sizes.append((position, binding.sizes[argument.name]))
    return _Layout(binding, tuple(row_bytes), tuple(sizes), tuple(buffers))


class Kernel:
    """Machine code with a signature. `kernel.bind(name=array, ...)` gives something that can be launched.

    Binding checks the arrays and works out their addresses. It may happen in several goes, each of which returns a
    new object. A plan then copies the `address` and the `arguments` into its tables. Outside a plan,
    `bound(first, count)` runs the code on `count` rows from row `first` on, with the GIL released.
    """

    def __init__(self, function: Any, layout: _Layout, values: list[int], arrays: tuple[Any, ...]) -> None:
        self.signature = layout.binding.signature
        self._function = function
        self._layout = layout
        self._values = values  # of the arguments: sizes, and the addresses of row 0
        self._arrays = arrays  # held so that their memory lasts as long as this object

    @classmethod
    def unbound(cls, function: Any, signature: Signature) -> "Kernel":
        """`function` is a `KERNEL_TYPE`."""
        zeros = [0] * len(signature.arguments)
        return cls(function, _Layout(Binding(signature), tuple(zeros)), values=zeros, arrays=())

    def bind(self, **arrays: Any) -> "Kernel":
        """The same code with these arrays too. They are NumPy arrays, tensors on the host, or tile buffers."""
        signature = self.signature
        layout = _extend(self._layout, signature.forms_of(arrays))
        values = self._values.copy()
        for position, size in layout.sizes:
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
        return Kernel(self._function, layout, values, (self._arrays, arrays))

    @property
    def address(self) -> int:
        """That of the machine code."""
        return ctypes.c_int64.from_buffer(self._function).value

    def arguments(self) -> Iterator[tuple[int, int]]:
        """For each argument after the count: its value at row 0, and how much each row adds to that."""
        return zip(self._values, self._layout.row_bytes, strict=True)

    def tile_buffers(self) -> tuple[tuple[int, TileBuffer], ...]:
        """The arguments that are tile buffers, with their positions. A plan supplies their addresses."""
        return self._layout.buffers

    def check_sweep(self, rows: range, tile_size: int) -> None:
        """Raise unless the kernel can be launched on every tile of these rows."""
        count = min(tile_size, len(rows))
        self._layout.binding.check_launch(rows.start, count)
        self._layout.binding.check_launch(rows.stop - count, count)

    def __call__(self, first: int, count: int) -> None:
        self._layout.binding.check_launch(first, count)
        if self._layout.buffers:
            raise SignatureError(f"the kernel {self.signature.kernel} has tile buffers, which exist only in a plan")
        values = [value + first * row_bytes for value, row_bytes in self.arguments()]
        self._function((ctypes.c_int64 * (1 + len(values)))(count, *values))
