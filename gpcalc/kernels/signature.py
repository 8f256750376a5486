"""The arguments of a kernel: their names, dtypes and shapes, and the check of the arrays that are given for them.

Generated code sees nothing but addresses, so a wrong array would corrupt memory. Each generator therefore declares
its arguments, and every array is checked against that declaration when it is bound, before any code runs. The
values in an array are not checked: an array of indices must hold valid ones.

A kernel works on a number of rows, such as atoms or receivers, which is its first argument. In a declared shape,
each dimension is one of these:

- an integer, which the array must match;
- `ROWS` or `ROWS_AND_ONE`, only as the first dimension: the array needs at least that many rows;
- any other name, such as "edges", which stands for one size in all the arrays whose shapes have it.
"""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

ROWS = "rows"
ROWS_AND_ONE = "rows + 1"  # for the starts of each row's edges, where one more entry marks the end of the last row

Dimension = int | str


class SignatureError(Exception):
    """A kernel was given arguments that it was not generated for. This is a bug in the caller, not bad input."""


class Array(NamedTuple):
    """An argument that is a contiguous array."""

    name: str
    dtype: str
    shape: tuple[Dimension, ...]

    @property
    def has_rows(self) -> bool:
        return self.shape[0] in (ROWS, ROWS_AND_ONE)


class Size(NamedTuple):
    """An integer argument that callers never pass: it is the size that the arrays have in the named dimension."""

    name: str


class TileBuffer(NamedTuple):
    """Stands for an array that exists for one tile at a time, in the scratch memory of the thread that runs the tile.

    A tile is the rows of one launch. The shape may begin with `ROWS`, and row 0 is then the tile's first. Launches
    that name the same buffer get the same memory, which is how one hands its result to the next inside the cache.
    """

    name: str
    shape: tuple[Dimension, ...]
    dtype: str
    in_parcel: bool = False  # if so, it lasts for a whole run of tiles, has a fixed shape, and was zero when new

    def shape_for(self, count: int) -> tuple[int, ...]:
        """Its shape in a tile of `count` rows."""
        return tuple(count if dimension == ROWS else int(dimension) for dimension in self.shape)

    def bytes_for(self, count: int) -> int:
        return math.prod(self.shape_for(count)) * np.dtype(self.dtype).itemsize


# All that a check needs to know of an array: the argument's name, the dtype, the shape, and the array itself if it is a
# tile buffer. It is a plain tuple because a step makes hundreds.
ArrayForm = tuple[str, Any, tuple[Any, ...], TileBuffer | None]


class ScratchNeed(NamedTuple):
    """The reals that a kernel's `scratch` must hold, where that depends on how many edges a row has."""

    fixed: int = 0
    per_edge: int = 0

    def values_for(self, most_edges: int) -> int:
        return self.fixed + self.per_edge * most_edges


class Signature:
    """A kernel's arguments after the number of rows, in the order in which the generated function takes them."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.arguments: list[Array | Size] = []
        self.arrays: dict[str, Array] = {}
        self.positions: dict[str, int] = {}  # of the arguments, by name
        self.most_rows = sys.maxsize  # in one launch
        self.scratch = ScratchNeed()

    def declare(self, argument: Array | Size) -> None:
        if argument.name in self.positions:
            raise self.error(f"declares {argument.name!r} twice")
        self.positions[argument.name] = len(self.arguments)
        self.arguments.append(argument)
        if isinstance(argument, Array):
            self.arrays[argument.name] = argument

    def need_scratch(self, fixed: int, per_edge: int) -> None:
        """Called by the generator for each use of the scratch memory. The largest need stands."""
        self.scratch = ScratchNeed(max(self.scratch.fixed, fixed), max(self.scratch.per_edge, per_edge))

    def forms_of(self, arrays: Mapping[str, Any]) -> tuple[ArrayForm, ...]:
        """Raise unless each is a tile buffer, or a contiguous array of NumPy or torch. `Binding` checks the rest."""
        forms: list[ArrayForm] = []
        for name, array in arrays.items():
            if isinstance(array, TileBuffer):
                forms.append((name, array.dtype, array.shape, array))
                continue
            if isinstance(array, np.ndarray):
                contiguous = array.flags.c_contiguous
            elif hasattr(array, "is_contiguous"):
                contiguous = array.is_contiguous()
            else:
                raise self.error(f"needs an array as {name}, but got {type(array).__name__}")
            if not contiguous:
                raise self.error(f"needs {name} to be contiguous")
            forms.append((name, array.dtype, array.shape, None))
        return tuple(forms)

    def error(self, complaint: str) -> SignatureError:
        return SignatureError(f"the kernel {self.kernel} {complaint}")

    def to_json(self) -> str:
        arguments = [argument._asdict() for argument in self.arguments]
        stored = {"kernel": self.kernel, "most_rows": self.most_rows, "scratch": self.scratch, "arguments": arguments}
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Signature":
        stored = json.loads(text)
        signature = cls(stored["kernel"])
        signature.most_rows = stored["most_rows"]
        signature.scratch = ScratchNeed(*stored["scratch"])
        for fields in stored["arguments"]:
            if "shape" in fields:
                signature.declare(Array(fields["name"], fields["dtype"], tuple(fields["shape"])))
            else:
                signature.declare(Size(fields["name"]))
        return signature

    def __str__(self) -> str:
        lines = [f"{self.kernel}:"]
        for array in self.arrays.values():
            lines.append(f"    {array.name}: {array.dtype} {_shape_text(array.shape)}")
        return "\n".join(lines)


class Binding:
    """The forms of some arrays, which have been checked against a signature and against each other."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._unbound = set(signature.arrays)
        self.sizes: dict[str, int] = {}  # of the named dimensions
        self._rows = sys.maxsize  # that every array of rows has

    def with_forms(self, forms: Iterable[ArrayForm]) -> "Binding":
        """A binding of these arrays too. Weights can so be checked once, and only the other arrays on each step."""
        other = Binding(self.signature)
        other._unbound = self._unbound.copy()
        other.sizes = self.sizes.copy()
        other._rows = self._rows
        for name, dtype, shape, buffer in forms:
            other._add(name, dtype_name(dtype), shape, is_tile_buffer=buffer is not None)
        return other

    def check_launch(self, first: int, count: int) -> None:
        """Raise unless every argument is bound, and has the `count` rows from row `first` on."""
        if self._unbound:
            raise self.signature.error(f"lacks its argument {', '.join(sorted(self._unbound))}")
        if first < 0 or count < 0 or first + count > self._rows:
            raise self.signature.error(f"cannot run on rows {first} to {first + count}: an array has only {self._rows}")
        if count > self.signature.most_rows:
            raise self.signature.error(f"takes at most {self.signature.most_rows} rows at once, not {count}")

    def _add(self, name: str, dtype: str, shape: tuple[Any, ...], is_tile_buffer: bool) -> None:
        declared = self.signature.arrays.get(name)
        if declared is None:
            raise self.signature.error(f"has no argument {name}")
        if name not in self._unbound:
            raise self.signature.error(f"was given {name} twice")
        if dtype != declared.dtype:
            raise self.signature.error(f"needs {name} in {declared.dtype}, but got {dtype}")
        if is_tile_buffer and declared.has_rows:
            if shape[0] != declared.shape[0]:
                raise self._shape_error(declared, shape)
            self._check_shape(declared, (sys.maxsize, *shape[1:]), shown=shape)  # it gets as many rows as a tile has
        else:
            self._check_shape(declared, shape, shown=shape)
        self._unbound.remove(name)

    def _check_shape(self, declared: Array, shape: tuple[int, ...], shown: tuple[Dimension, ...]) -> None:
        if len(shape) != len(declared.shape):
            raise self._shape_error(declared, shown)
        for dimension, size in zip(declared.shape, shape, strict=True):
            if isinstance(dimension, int):
                if size != dimension:
                    raise self._shape_error(declared, shown)
            elif dimension == ROWS:
                self._rows = min(self._rows, size)
            elif dimension == ROWS_AND_ONE:
                self._rows = min(self._rows, size - 1)
            elif self.sizes.setdefault(dimension, size) != size:
                raise self._shape_error(declared, shown)

    def _shape_error(self, declared: Array, shape: tuple[Dimension, ...]) -> SignatureError:
        expected = [f"{name} = {self.sizes[name]}" if name in self.sizes else name for name in map(str, declared.shape)]
        return self.signature.error(
            f"needs {declared.name} of shape [{', '.join(expected)}], but got {_shape_text(shape)}"
        )


@cache
def dtype_name(dtype: object) -> str:
    """Such as "float32", for a dtype of NumPy or of torch."""
    return str(dtype).removeprefix("torch.")


def _shape_text(shape: tuple[Dimension, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
