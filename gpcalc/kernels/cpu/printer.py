"""Print expression graphs as LLVM IR."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gpcalc.kernels.cpu.builder import Function, Value
from gpcalc.kernels.expression import ZERO, Expr, constant


class _Format(NamedTuple):
    """What `_exp` needs to know of a floating-point type."""

    integer: str  # the type with as many bits
    mantissa_bits: int
    exponent_bias: int
    series_terms: int  # that reach its precision within ±ln(2) / 2


_FORMATS = {"float32": _Format("i32", 23, 127, 8), "float64": _Format("i64", 52, 1023, 14)}
# ln 2 = high - low. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = 2.1219444005469058e-4


class Printer:
    """Prints each node once. `inputs` load symbols and hoisted sub-expressions when they are first needed."""

    def __init__(self, code: Function, inputs: Mapping[Expr, Callable[[], Value]], lanes: int | None = None) -> None:
        """Constants get `lanes` lanes, which by default are those of a whole vector."""
        self._code = code
        self._lanes = lanes or code.lanes
        self._inputs = inputs
        self._printed: dict[Expr, Value] = {}

    def __call__(self, node: Expr) -> Value:
        """Write the instructions that `node` still needs, and return its value."""
        if node not in self._printed:
            self._printed[node] = self._inputs[node]() if node in self._inputs else self._print(node)
        return self._printed[node]

    def forget(self, nodes: Iterable[Expr]) -> None:
        """Load these inputs again at their next use. That is cheaper than a register that has to be spilled."""
        for node in nodes:
            self._printed.pop(node, None)

    def accumulate(self, running: Value, node: Expr) -> Value:
        """running + node, as a chain of fused multiply-adds."""
        if node is ZERO:
            return running
        if node not in self._inputs and node not in self._printed:
            if node.op == "add":
                for term in node.args:
                    running = self.accumulate(running, term)
                return running
            if node.op == "mul" and node.args[0] is constant(-1):
                return running - self(node.args[1])
            if node.op == "mul":
                return self._code.fma(self(node.args[0]), self(node.args[1]), running)
        return running + self(node)

    def _print(self, node: Expr) -> Value:
        code = self._code
        if node.op == "constant":
            return code.constant(node.value, code.real, self._lanes)
        first = self(node.args[0])
        match node.op:
            case "add":
                for term in node.args[1:]:
                    first = self.accumulate(first, term)
                return first
            case "mul":
                return first * self(node.args[1])
            case "rsqrt":
                return code.constant(1, code.real) / code.call("sqrt", first)
            case "reciprocal":
                return code.constant(1, code.real) / first
            case "saturate":
                return first.at_least(0).at_most(1)
            case "step":
                return (first > 0).select(code.constant(1, code.real, first.lanes), 0)
            case "floor":
                return code.call("floor", first)
            case "log":  # only a rare readout has it, so the C library's will do
                return code.call("log", first)
            case "exp":
                return _exp(code, first)
            case "sigmoid":
                return code.constant(1, code.real) / (_exp(code, first * -1) + 1)
        raise NotImplementedError(f"the CPU printer has no rule for {node.op}")


def _exp(code: Function, x: Value) -> Value:
    """exp(x) = 2ⁿ · exp(x - n ln 2), with the second factor as a series. LLVM's own would call libm once per lane."""
    integer, mantissa, bias, terms = _FORMATS[code.dtype]
    limit = 0.6 * bias  # less than ln 2 · bias, so that 2ⁿ is a normal number
    x = (x > limit).select(code.constant(limit, code.real, x.lanes), x)  # these comparisons let NaN through
    vanishes = x < -limit
    x = vanishes.select(code.zeros().resize(x.lanes), x)
    # Adding 1.5 × 2^mantissa rounds to an integer and leaves it in the low bits, here as the biased exponent of 2ⁿ.
    shifter = 1.5 * 2**mantissa + bias
    shifted = code.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = code.fma(n, _LN2_LOW, code.fma(n, -_LN2_HIGH, x))
    series = code.constant(1 / math.factorial(terms - 1), code.real, x.lanes)
    for power in reversed(range(terms - 1)):
        series = code.fma(series, rest, 1 / math.factorial(power))
    power_of_two = (shifted.reinterpret(integer) << mantissa).reinterpret(code.real)
    result = series * power_of_two
    return vanishes.select(code.zeros().resize(x.lanes), result)


def given(value: Value) -> Callable[[], Value]:
    """A printer's input that is already loaded."""
    return lambda: value
