"""A small writer of Triton source, and the printer of expression graphs.

A program is one warp, so that sums over its lanes need neither shared memory nor barriers.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from gpcalc.kernels.expression import Expr
from gpcalc.kernels.signature import Array, Dimension, Signature, Size

WARP = 32
_INTERPRETED_ROWS = 64  # the interpreter pays for each operation, whatever its size
_POINTER_TYPES = {"float32": "*fp32", "float64": "*fp64", "int32": "*i32", "int64": "*i64"}
_FORMS = {
    "exp": "tl.exp({0})",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "1.0 / tl.sqrt({0})",
    "saturate": "tl.minimum(tl.maximum({0}, 0.0), 1.0)",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
}


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Source:
    """One function, `kernel`, whose first argument is `count`. Its grid is [count / rows, jobs]."""

    def __init__(self, name: str, dtype: str, for_interpreter: bool) -> None:
        self.dtype, self.real, self._for_interpreter = dtype, f"tl.{dtype}", for_interpreter
        self.rows = self.lanes = self.jobs = 1
        self.signature = Signature(name)
        self._lines: list[str] = []
        self._depth, self._names = 1, (f"v{number}" for number in itertools.count())

    def array(self, name: str, *shape: Dimension, dtype: str | None = None) -> None:
        """Declare an argument that is an array, by default of the kernel's reals. `signature.py` explains shapes."""
        self.signature.declare(Array(name, dtype or self.dtype, shape))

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

    def tile(self, columns: int) -> None:
        """Programs take [rows, lanes] tiles. It defines `row`, clamped to those that are `present`, and `lane`."""
        self.lanes = power_of_two(columns) if self._for_interpreter else min(power_of_two(columns), WARP)
        self.rows = _INTERPRETED_ROWS if self._for_interpreter else WARP // self.lanes
        self.line(f"place = tl.program_id(0).to(tl.int64) * {self.rows} + tl.arange(0, {self.rows})[:, None]")
        self.line("present = place < count")
        self.line("row = tl.minimum(place, count - 1)")
        self.line(f"lane = tl.arange(0, {self.lanes})[None, :]")

    def channels(self, count: int) -> None:
        """After `tile`: a job for each run of channels. It defines `channel`, clamped to those that `exist`."""
        self.jobs = -(-count // self.lanes)
        self.line(f"exist = tl.program_id(1) * {self.lanes} + lane < {count}")
        self.line(f"channel = tl.minimum(tl.program_id(1) * {self.lanes} + lane, {count - 1})")

    def zeros(self) -> str:
        return self.let(f"tl.zeros([{self.rows}, {self.lanes}], {self.real})")

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, text: str) -> str:
        name = next(self._names)
        self.line(f"{name} = {text}")
        return name

    def accumulate(self, sums: dict[int, str], key: int, value: str) -> None:
        sums[key] = self.let(f"{sums[key]} + {value}") if key in sums else value

    def load(self, address: str, mask: str = "") -> str:
        return self.let(f"tl.load({address}, mask={mask}, other=0.0)" if mask else f"tl.load({address})")

    def store(self, address: str, value: str, mask: str) -> None:
        self.line(f"tl.store({address}, {value}, mask={mask})")

    def add_atomically(self, address: str, value: str, mask: str) -> None:
        self.line(f'tl.atomic_add({address}, {value}, mask={mask}, sem="relaxed")')

    def row_sum(self, value: str) -> str:
        return self.let(f"tl.sum({value}, axis=1, keep_dims=True)")

    @contextmanager
    def loop(self, start: object, stop: object, step: int = 1) -> Iterator[str]:
        index = next(self._names)
        self.line(f"for {index} in range({start}, {stop}, {step}):")
        self._depth += 1
        yield index
        self._depth -= 1

    def text(self) -> str:
        return "\n".join([f"def kernel({', '.join(self.argument_types)}):", *self._lines, ""])


class Module:
    """Kernels with the same arguments, launched one after another.

    Triton's time to compile a kernel grows with the cube of its length, so long operations come in pieces.
    """

    def __init__(self, name: str, dtype: str, for_interpreter: bool) -> None:
        self._name = name
        self.dtype, self._for_interpreter, self.sources = dtype, for_interpreter, list[Source]()

    def kernel(self) -> Source:
        self.sources.append(Source(self._name, self.dtype, self._for_interpreter))
        return self.sources[-1]


class Printer:
    """Prints each node once. `inputs` are names, or functions that load a value when it is first needed."""

    def __init__(self, code: Source, inputs: Mapping[Expr, str | Callable[[], str]]) -> None:
        self._code, self._inputs = code, inputs
        self._printed: dict[Expr, str] = {}

    def __call__(self, node: Expr) -> str:
        """A constant stays a literal: Triton would round a variable that holds it to float32."""
        if node.op == "constant":
            return repr(node.value)
        if node not in self._printed:
            given = self._inputs.get(node)
            self._printed[node] = self._print(node) if given is None else given if isinstance(given, str) else given()
        return self._printed[node]

    def _print(self, node: Expr) -> str:
        if node.op == "add":  # term by term, so that each load comes just before its use
            running = self(node.args[0])
            for term in node.args[1:]:
                running = self._code.let(f"{running} + {self(term)}")
            return running
        arguments = [self(argument) for argument in node.args]
        return self._code.let(" * ".join(arguments) if node.op == "mul" else _FORMS[node.op].format(*arguments))
