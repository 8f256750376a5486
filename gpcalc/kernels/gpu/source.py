"""A small writer of Triton source, and the printer of expression graphs.

A launch runs many *programs*. Each is one warp of 32 threads, the lanes, so that sums over the lanes need neither
shared memory nor barriers. Only a matrix product takes several warps. Generators handle most values as the names of
variables in the source.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from gpcalc.kernels.expression import Expr
from gpcalc.kernels.signature import Array, Dimension, Signature, Size

WARP = 32
WIDEST = 16  # bytes that a thread can load at once
BYTES = {"float32": 4, "float64": 8}
_INTERPRETED_ROWS = 64  # the interpreter pays for each operation, whatever its size
_POINTER_TYPES = {"float32": "*fp32", "float64": "*fp64", "int32": "*i32", "int64": "*i64"}
_FORMS = {
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "mul": "{0} * {1}",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "1.0 / tl.sqrt({0})",
    "saturate": "tl.minimum(tl.maximum({0}, 0.0), 1.0)",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "step": "({0} > 0).to({0}.dtype)",
}


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`. Triton's blocks have no other sizes."""
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Value:
    """A variable with operators, for the descriptions that both printers share. It may be a number or a pointer."""

    code: Source
    name: str

    def __str__(self) -> str:
        return self.name

    def _new(self, text: str) -> Value:
        return Value(self.code, self.code.let(text))

    def __add__(self, other: Value | int) -> Value:
        return self._new(f"{self} + {other}")

    def __sub__(self, other: Value | int) -> Value:
        return self._new(f"{self} - {other}")

    def __mul__(self, other: Value | int) -> Value:
        return self._new(f"{self} * {other}")

    def __gt__(self, other: Value | int) -> Value:
        return self._new(f"{self} > {other}")

    def at_most(self, limit: Value) -> Value:
        return self._new(f"tl.minimum({self}, {limit})")

    def to_index(self) -> Value:
        return self._new(f"{self}.to(tl.int32)")

    def load(self, offset: Value | int, lanes: int = 1) -> Value:
        assert lanes == 1, "each lane has an address of its own, and loads one element"
        return self._new(f"tl.load({self} + {offset})")


class Source:
    """One function, whose first argument is `count`, the number of rows.

    A program takes `rows` rows, and `programs_per_row` programs share those, each with other channels.
    """

    def __init__(self, name: str, dtype: str, for_interpreter: bool) -> None:
        self.name = f"gpcalc_{name}"  # as profilers show it
        self.dtype = dtype
        self.real = f"tl.{dtype}"
        self._for_interpreter = for_interpreter
        self.rows = 1
        self.lanes = 1
        self._per_thread = 1
        self.programs_per_row = 1
        self.options = {"num_warps": 1, "enable_fp_fusion": True}  # for Triton's compiler
        self.signature = Signature(name)
        self.aligned_arrays: set[str] = set()  # the arguments that must begin on a multiple of `WIDEST` bytes
        self._lines: list[str] = []
        self._depth = 1  # of the indentation
        self._names = (f"v{number}" for number in itertools.count())

    def array(self, name: str, *shape: Dimension, dtype: str | None = None) -> Value:
        """Declare an argument that is an array, by default of the kernel's reals. `signature.py` explains shapes."""
        self.signature.declare(Array(name, dtype or self.dtype, shape))
        return Value(self, name)

    def size(self, dimension: str) -> None:
        """Declare an argument that is the size of a named dimension of the arrays."""
        self.signature.declare(Size(dimension))

    @property
    def argument_types(self) -> dict[str, str]:
        """By name and in order, as Triton writes them."""
        types = {"count": "i32"}
        for argument in self.signature.arguments:
            types[argument.name] = _POINTER_TYPES[argument.dtype] if isinstance(argument, Array) else "i32"
        return types

    def tile(self, columns: int, per_thread: int = 1) -> None:
        """Give each program a block of [rows, lanes]. With few `columns`, one warp takes several rows.

        Each thread has `per_thread` consecutive lanes, which it loads at once from an address that `at_channels` gives.
        In the source it defines `lane` and `row`. Rows past the last are not `present`, and repeat the last.
        """
        self._per_thread = per_thread
        most_lanes = WARP * per_thread
        self.lanes = power_of_two(columns) if self._for_interpreter else min(power_of_two(columns), most_lanes)
        self.rows = _INTERPRETED_ROWS if self._for_interpreter else most_lanes // self.lanes
        self.line(f"place = tl.program_id(0).to(tl.int64) * {self.rows} + tl.arange(0, {self.rows})[:, None]")
        self.line("present = place < count")
        self.line("row = tl.minimum(place, count - 1)")
        self.line(f"lane = tl.arange(0, {self.lanes})[None, :]")

    def channels(self, count: int) -> None:
        """After `tile`: share `count` channels among as many programs as they need.

        In the source it defines `channel`. Channels past the last do not `exist`, and repeat the last.
        """
        self.programs_per_row = math.ceil(count / self.lanes)
        self.line(f"exist = tl.program_id(1) * {self.lanes} + lane < {count}")
        self.line(f"channel = tl.program_id(1) * {self.lanes} + lane")
        if count % self.lanes:  # after this, Triton no longer knows that they are consecutive
            self.line(f"channel = tl.minimum(channel, {count - 1})")

    def at_channels(self, first: str) -> str:
        """After `channels`: each lane's address. That of channel 0 must be aligned for a thread's lanes."""
        address = f"{first} + channel"
        if self._per_thread == 1:
            return address
        size = self._per_thread * BYTES[self.dtype]
        return f"tl.multiple_of({address}, [{size}, {size}])"

    def zeros(self, triton_type: str | None = None) -> str:
        return self.let(f"tl.zeros([{self.rows}, {self.lanes}], {triton_type or self.real})")

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, text: str) -> str:
        """Assign an expression to a new variable, and return its name."""
        name = next(self._names)
        self.line(f"{name} = {text}")
        return name

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        return Value(self, self.let(f"{left} * {right} + {addend}"))

    def accumulate(self, sums: dict[int, str], key: int, value: str) -> None:
        """Add `value` to the sum under `key`, or begin that sum with it."""
        sums[key] = self.let(f"{sums[key]} + {value}") if key in sums else value

    def load(self, address: str, mask: str = "") -> str:
        return self.let(f"tl.load({address}, mask={mask}, other=0.0)" if mask else f"tl.load({address})")

    def store(self, address: str, value: str, mask: str) -> None:
        self.line(f"tl.store({address}, {value}, mask={mask})")

    def add_atomically(self, address: str, value: str, mask: str) -> None:
        self.line(f'tl.atomic_add({address}, {value}, mask={mask}, sem="relaxed")')

    def thread_sum(self, value: str) -> str:
        """The sum over each thread's own lanes, which needs no other thread. `row_sum` can finish it."""
        if self._per_thread == 1 or self._for_interpreter:
            return value
        return self.let(f"tl.sum(tl.reshape({value}, [{self.rows}, {WARP}, {self._per_thread}]), axis=2)")

    def row_sum(self, value: str) -> str:
        """The sum over the lanes of each row."""
        return self.let(f"tl.sum({value}, axis=1, keep_dims=True)")

    @contextmanager
    def loop(self, start: object, stop: object, step: object = 1) -> Iterator[str]:
        index = next(self._names)
        with self.block(f"for {index} in range({start}, {stop}, {step})"):
            yield index

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Such as "while a < b", "if a" or "else"."""
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def text(self) -> str:
        return "\n".join([f"def {self.name}({', '.join(self.argument_types)}):", *self._lines, ""])


class Module:
    """Kernels with the same arguments, launched one after another.

    Triton's time to compile a kernel grows with the cube of its length, so long operations come in pieces.
    """

    def __init__(self, name: str, dtype: str, for_interpreter: bool) -> None:
        self._name = name
        self.dtype = dtype
        self.for_interpreter = for_interpreter
        self.sources: list[Source] = []

    def kernel(self) -> Source:
        """Begin the next piece."""
        self.sources.append(Source(self._name, self.dtype, self.for_interpreter))
        return self.sources[-1]


class Printer:
    """Prints each node once. `inputs` are names, or functions that load a value when it is first needed."""

    def __init__(self, code: Source, inputs: Mapping[Expr, str | Callable[[], str]]) -> None:
        self._code = code
        self._inputs = inputs
        self._printed: dict[Expr, str] = {}

    def __call__(self, node: Expr) -> str:
        """A constant stays a literal: Triton would round a variable that holds it to float32."""
        if node.op == "constant":
            return repr(node.value)
        if node not in self._printed:
            self._printed[node] = self._print(node)
        return self._printed[node]

    def _print(self, node: Expr) -> str:
        if node in self._inputs:
            given = self._inputs[node]
            return given if isinstance(given, str) else given()
        if node.op == "add":  # term by term, so that each load comes just before its use
            running = self(node.args[0])
            for term in node.args[1:]:
                running = self._code.let(f"{running} + {self(term)}")
            return running
        arguments = [self(argument) for argument in node.args]
        return self._code.let(_FORMS[node.op].format(*arguments))
