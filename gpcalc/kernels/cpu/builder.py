"""A small writer of LLVM IR: values with operators, typed pointers, variables, loops and branches.

No fast-math flags are set, so results do not depend on what the optimiser decides.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gpcalc.kernels.signature import Array, Dimension, Signature, Size
from gpcalc.runtime.alignment import CACHE_LINE

_REALS = ("float", "double")
_BITS = {"float": 32, "double": 64, "i1": 1, "i8": 8, "i32": 32, "i64": 64}
_ELEMENTS = {"float32": "float", "float64": "double", "uint8": "i8", "int32": "i32", "int64": "i64"}
_INTEGER_OPS = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "rem": "srem"}


def _type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. Scalars and Python numbers are broadcast where they meet a vector."""

    code: Function
    name: str  # in the IR: a register, or a constant
    element: str  # LLVM's type of one lane
    lanes: int = 1

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    @property
    def is_real(self) -> bool:
        return self.element in _REALS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _binary(self, op: str, other: Operand) -> Value:
        left, right = self.code.unify(self, other)
        instruction = f"f{op}" if self.is_real else _INTEGER_OPS.get(op, op)
        return self.code.emit(f"{instruction} {left}, {right.name}", left.element, left.lanes)

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("div", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("rem", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    __floordiv__ = __truediv__
    __radd__ = __add__
    __rmul__ = __mul__

    def _compare(self, real: str, integer: str, other: Operand) -> Value:
        left, right = self.code.unify(self, other)
        test = f"fcmp {real}" if self.is_real else f"icmp {integer}"
        return self.code.emit(f"{test} {left}, {right.name}", "i1", left.lanes)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("olt", "slt", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("ogt", "sgt", other)

    def differs(self, other: Operand) -> Value:
        return self._compare("une", "ne", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("oeq", "eq", other)

    def select(self, chosen: Value, otherwise: Operand) -> Value:
        """`chosen` in the lanes where this truth value holds, and `otherwise` in the others."""
        left, right = self.code.unify(chosen, otherwise)
        return self.code.emit(f"select {self}, {left}, {right}", left.element, left.lanes)

    def at_most(self, limit: Operand) -> Value:
        """The smaller of the two; `limit` if this is NaN."""
        return (self < limit).select(self, limit)

    def at_least(self, limit: Operand) -> Value:
        """The larger of the two; `limit` if this is NaN."""
        return (self > limit).select(self, limit)

    def to(self, element: str) -> Value:
        """The same number in another type. Integers here are never negative, and reals are rounded towards zero."""
        if element == self.element:
            return self
        wider = _BITS[element] > _BITS[self.element]
        if self.is_real and element in _REALS:
            instruction = "fpext" if wider else "fptrunc"
        elif self.is_real:
            instruction = "fptosi"
        elif element in _REALS:
            instruction = "sitofp"
        else:
            instruction = "zext" if wider else "trunc"
        return self.code.emit(f"{instruction} {self} to {_type(element, self.lanes)}", element, self.lanes)

    def to_index(self) -> Value:
        """As the type in which loops count and addresses are worked out. True becomes 1."""
        return self.to("i64")

    def reinterpret(self, element: str) -> Value:
        """The same bits as another type."""
        return self.code.emit(f"bitcast {self} to {_type(element, self.lanes)}", element, self.lanes)

    def resize(self, lanes: int) -> Value:
        """Drop lanes, or add lanes that are zero."""
        if lanes == self.lanes:
            return self
        if self.lanes == 1:
            zeros = f"{_type(self.element, lanes)} zeroinitializer"
            return self.code.emit(f"insertelement {zeros}, {self}, i32 0", self.element, lanes)
        if lanes == 1:
            return self.code.emit(f"extractelement {self}, i32 0", self.element)
        zero = Value(self.code, "zeroinitializer", self.element, self.lanes)
        return self.code.shuffle(self, zero, [min(lane, self.lanes) for lane in range(lanes)])

    def lane_sum(self) -> Value:
        """The sum of all lanes, as a scalar."""
        self.code.declare(f"{self.element} @llvm.vector.reduce.fadd.{self.suffix}({self.element}, {self.type})")
        call = f"call reassoc {self.element} @llvm.vector.reduce.fadd.{self.suffix}({self.element} -0.0, {self})"
        return self.code.emit(call, self.element)

    @property
    def suffix(self) -> str:
        """The type as it stands in the name of an intrinsic, such as v16f32."""
        scalar = f"f{_BITS[self.element]}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


Operand = Value | int | float


@dataclass(frozen=True)
class Pointer:
    """An address of elements of one type. Offsets count elements, not bytes."""

    code: Function
    name: str
    element: str

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.to_index() if isinstance(offset, Value) else f"i64 {offset}"
        address = self.code.emit(f"getelementptr {self.element}, ptr {self.name}, {index}", "ptr")
        return Pointer(self.code, address.name, self.element)

    @property
    def address(self) -> Value:
        """As an integer, which can be stored. `Function.pointer_at` turns it back."""
        return self.code.emit(f"ptrtoint ptr {self.name} to i64", "i64")

    def prefetch(self, count: int, level: int = 1) -> None:
        """Ask for `count` elements to be brought into the cache of this level. They need not exist."""
        self.code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for offset in range(0, count, 8 * CACHE_LINE // _BITS[self.element]):
            self.code.line(f"call void @llvm.prefetch.p0(ptr {(self + offset).name}, i32 0, i32 {4 - level}, i32 1)")

    def load(self, offset: Value | int, lanes: int = 1, volatile: bool = False) -> Value:
        """A volatile load stays where it is printed. LLVM would merge it with others, and spill the result."""
        address = f"ptr {(self + offset).name}, align {_BITS[self.element] // 8}"
        kind = "load volatile" if volatile else "load"
        return self.code.emit(f"{kind} {_type(self.element, lanes)}, {address}", self.element, lanes)

    def store(self, offset: Value | int, value: Value) -> None:
        address = self + offset
        self.code.line(f"store {value.to(self.element)}, ptr {address.name}, align {_BITS[self.element] // 8}")

    def add(self, offset: Value | int, value: Value) -> None:
        """Add to what is stored there."""
        self.store(offset, self.load(offset, value.lanes) + value)

    # For 64-bit integers that threads share. All threads see these operations in one order.

    def load_atomically(self, offset: Value | int) -> Value:
        return self.code.emit(f"load atomic i64, ptr {(self + offset).name} seq_cst, align 8", "i64")

    def add_atomically(self, offset: Value | int, number: int) -> Value:
        """It returns what was there before."""
        return self.code.emit(f"atomicrmw add ptr {(self + offset).name}, i64 {number} seq_cst", "i64")

    def swap_atomically(self, offset: Value | int, number: int) -> Value:
        """It returns what was there before."""
        return self.code.emit(f"atomicrmw xchg ptr {(self + offset).name}, i64 {number} seq_cst", "i64")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slot = initial.code.stack_slot(initial.type)
        self.set(initial)

    def get(self) -> Value:
        like = self._like
        return like.code.emit(f"load {like.type}, ptr {self._slot}", like.element, like.lanes)

    def set(self, value: Value) -> None:
        value.code.line(f"store {value}, ptr {self._slot}")


class Function:
    """One function, `kernel`. Its first argument is `count`, the number of rows. `array` and `size` declare others.

    The machine code takes the address of a list of its arguments, as 64-bit integers. So all kernels are called alike.
    """

    def __init__(self, name: str, dtype: str, vector_bytes: int) -> None:
        self.dtype = dtype
        self.real = _ELEMENTS[dtype]
        self.real_bytes = _BITS[self.real] // 8
        self.lanes = vector_bytes // self.real_bytes
        self.signature = Signature(name)
        self.count = Value(self, "%count", "i64")
        self._names = (f"v{number}" for number in itertools.count())
        self._declarations: dict[str, None] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []

    def array(self, name: str, *shape: Dimension, dtype: str | None = None) -> Pointer:
        """Declare an argument that is an array, by default of the kernel's reals. `signature.py` explains shapes."""
        dtype = dtype or self.dtype
        self.signature.declare(Array(name, dtype, shape))
        return Pointer(self, f"%{name}", _ELEMENTS[dtype])

    def size(self, dimension: str) -> Value:
        """Declare an argument that is the size of a named dimension of the arrays."""
        self.signature.declare(Size(dimension))
        return Value(self, f"%{dimension}", "i64")

    def pointer_at(self, address: Value, element: str | None = None) -> Pointer:
        """By default its elements are the kernel's reals."""
        return Pointer(self, self.emit(f"inttoptr {address} to ptr", "ptr").name, element or self.real)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, element: str, lanes: int = 1) -> Value:
        """Write an instruction, and return its result."""
        name = f"%{next(self._names)}"
        self.line(f"{name} = {text}")
        return Value(self, name, element, lanes)

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def stack_slot(self, type_name: str) -> str:
        name = f"%{next(self._names)}"
        self._slots.append(f"{name} = alloca {type_name}")
        return name

    def constant(self, number: float, element: str, lanes: int = 1) -> Value:
        if element == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        text = str(number)
        if element in _REALS:  # LLVM writes either as the bits of a double
            text = "0x" + struct.pack(">d", number).hex()
        return Value(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes)

    def zeros(self) -> Value:
        return self.constant(0, self.real, self.lanes)

    def unify(self, first: Value, *others: Operand) -> list[Value]:
        """All operands as values with the same number of lanes."""
        lanes = max(value.lanes for value in (first, *others) if isinstance(value, Value))
        return [
            self.broadcast(value, lanes) if isinstance(value, Value) else self.constant(value, first.element, lanes)
            for value in (first, *others)
        ]

    def broadcast(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane."""
        if value.lanes == lanes:
            return value
        vector = _type(value.element, lanes)
        first = self.emit(f"insertelement {vector} poison, {value}, i32 0", value.element, lanes)
        shuffle = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(shuffle, value.element, lanes)

    def call(self, intrinsic: str, first: Value, *others: Operand) -> Value:
        """An elementwise LLVM intrinsic, such as sqrt or fabs."""
        values = self.unify(first, *others)
        head = f"{values[0].type} @llvm.{intrinsic}.{values[0].suffix}"
        self.declare(f"{head}({', '.join(value.type for value in values)})")
        return self.emit(f"call {head}({', '.join(map(str, values))})", first.element, values[0].lanes)

    def call_library(self, function: str, result: str, *arguments: Value | Pointer) -> Value:
        """A function of the C library, whose result has LLVM's type `result`."""
        types = ["ptr" if isinstance(argument, Pointer) else argument.type for argument in arguments]
        self.declare(f"{result} @{function}({', '.join(types)})")
        listed = ", ".join(f"{kind} {argument.name}" for kind, argument in zip(types, arguments, strict=True))
        return self.emit(f"call {result} @{function}({listed})", result)

    def call_kernel(self, address: Value, arguments: Pointer) -> None:
        self.line(f"call void {self.pointer_at(address).name}(ptr {arguments.name})")

    def fma(self, left: Value, right: Operand, addend: Operand) -> Value:
        """left · right + addend, in one instruction where the CPU has it."""
        return self.call("fmuladd", left, right, addend)

    def dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        result = left[0] * right[0]
        for a, b in zip(left[1:], right[1:], strict=True):
            result = self.fma(a, b, result)
        return result

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """A vector of these lanes, whose numbers go on from the first vector's to the second's."""
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.emit(f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>", first.element, len(lanes))

    def lane_sums(self, x: Value, y: Value, z: Value) -> Value:
        """The sum of each vector's lanes, in three lanes. Together they take half the instructions."""
        lanes = max(x.lanes, 4)

        def interleaved(first: Value, second: Value, size: int) -> Value:
            """Add neighbouring groups of `size` lanes. The sums of the two vectors then take turns."""
            lower = [lane if lane // size % 2 == 0 else lanes + lane - size for lane in range(lanes)]
            return self.shuffle(first, second, lower) + self.shuffle(first, second, [lane + size for lane in lower])

        x, y, z = (vector.resize(lanes) for vector in (x, y, z))
        sums = interleaved(interleaved(x, y, 1), interleaved(z, z, 1), 2)  # parts of x, y, z, z, x, y, z, z, ...
        while sums.lanes > 4:
            half = sums.lanes // 2
            sums = sums.resize(half) + self.shuffle(sums, sums, range(half, 2 * half))
        return sums.resize(3)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """What is written inside the `with` block runs only if `condition` holds."""
        body = next(self._names)
        after = next(self._names)
        self.line(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """What is written inside the `with` block runs for each value of `range(start, stop, step)`."""
        counter = Variable(start if isinstance(start, Value) else self.constant(start, "i64"))
        head = next(self._names)
        self.line(f"br label %{head}\n{head}:")
        index = counter.get()
        body = next(self._names)
        after = next(self._names)
        self.line(f"br {index < stop}, label %{body}, label %{after}\n{body}:")
        yield index
        counter.set(index + step)
        self.line(f"br label %{head}\n{after}:")

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """What is written inside the `with` block runs again and again, for as long as `condition()` holds."""
        head = next(self._names)
        self.line(f"br label %{head}\n{head}:")
        body = next(self._names)
        after = next(self._names)
        self.line(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.line(f"br label %{head}\n{after}:")

    def text(self) -> str:
        """The whole module, as LLVM reads it."""
        loads = ["%count = load i64, ptr %all.arguments"]
        for position, argument in enumerate(self.signature.arguments, start=1):
            kind = "ptr" if isinstance(argument, Array) else "i64"
            loads.append(f"%place.{position} = getelementptr i64, ptr %all.arguments, i64 {position}")
            loads.append(f"%{argument.name} = load {kind}, ptr %place.{position}")
        bits = self.lanes * _BITS[self.real]
        # Without these attributes LLVM splits 512-bit vectors in two on many Intel CPUs.
        attributes = f'nounwind "no-builtins" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        head = f"define void @kernel(ptr %all.arguments) {attributes} {{"
        return "\n".join([*self._declarations, head, *self._slots, *loads, *self._lines, "ret void", "}"])


class ChannelRun(NamedTuple):
    """A loop over channels, whose step is the number of lanes in use."""

    start: int
    stop: int
    lanes: int


def channel_runs(channels: int, lanes: int) -> list[ChannelRun]:
    """At most two loops that cover `channels`: one over whole vectors, and one over a last, partly filled one."""
    rest = channels % lanes
    whole = channels - rest
    runs = []
    if whole:
        runs.append(ChannelRun(0, whole, lanes))
    if rest:
        runs.append(ChannelRun(whole, channels, rest))
    return runs
