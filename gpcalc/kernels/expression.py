"""Small expression graphs: the language in which kernels are described, and its reverse mode.

Equal expressions are the same object, so a printer computes each once. Nothing here knows about
loops, vectors or targets.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True, eq=False)
class Expr:
    """One node of an expression. Make them with `symbol`, `constant`, `apply`, `total` and the operators."""

    op: str  # constant, symbol, add (any number of terms), mul, or a key of _SLOPES
    args: tuple[Expr, ...]
    value: float  # of a constant
    kind: str  # of a symbol: which of the kernel's inputs it reads ...
    index: int  # ... and which component
    kinds: frozenset[str]  # of all symbols below

    def __add__(self, other: Expr | float) -> Expr:
        return total([self, _lift(other)])

    def __sub__(self, other: Expr | float) -> Expr:
        return self + -1.0 * _lift(other)

    def __rsub__(self, other: float) -> Expr:
        return _lift(other) - self

    def __mul__(self, other: Expr | float) -> Expr:
        return _product(self, _lift(other))

    def __str__(self) -> str:
        """As a formula, for people. A sub-expression that is used twice is written twice."""
        match self.op:
            case "constant":
                return f"{self.value:.4g}"
            case "symbol":
                return f"{self.kind}[{self.index}]"
            case "add":
                return f"({' + '.join(map(str, self.args))})"
            case "mul":
                return " * ".join(map(str, self.args))
        return f"{self.op}({self.args[0]})"

    __radd__ = __add__
    __rmul__ = __mul__


@cache
def _node(op: str, args: tuple[Expr, ...] = (), value: float = 0.0, kind: str = "", index: int = 0) -> Expr:
    """The cache is what makes equal expressions the same object."""
    kinds = frozenset([kind] if kind else []).union(*(arg.kinds for arg in args))
    return Expr(op, args, value, kind, index, kinds)


def constant(value: float) -> Expr:
    # Rounding lets coefficients that differ only by floating-point noise share their products.
    return _node("constant", value=float(f"{value:.15g}") + 0.0)


ZERO = constant(0)
ONE = constant(1)


def symbol(kind: str, index: int = 0) -> Expr:
    """An input of an expression. A printer is told how to load each one."""
    return _node("symbol", kind=kind, index=index)


def _lift(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else constant(value)


def _product(left: Expr, right: Expr) -> Expr:
    """A constant goes to the left, and factors of zero and one vanish."""
    if right.op == "constant":
        left, right = right, left
    if left.op == "constant":
        if right.op == "constant":
            return constant(left.value * right.value)
        if left.value == 0:
            return ZERO
        if abs(left.value - 1) < 1e-14:
            return right
    return _node("mul", (left, right))


def total(terms: Iterable[Expr]) -> Expr:
    """The sum of `terms`, which a printer adds up in this order."""
    kept = tuple(term for term in terms if term is not ZERO)
    if not kept:
        return ZERO
    if len(kept) == 1:
        return kept[0]
    return _node("add", kept)


def summands(node: Expr) -> tuple[Expr, ...]:
    """The inverse of `total`."""
    return node.args if node.op == "add" else (node,)


def product(factors: Iterable[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        result = result * factor
    return result


def apply(function: str, argument: Expr) -> Expr:
    """One of the functions in `_SLOPES`."""
    return _node(function, (argument,))


# Each function's derivative, in terms of its result.
_SLOPES = {
    "exp": lambda result: result,
    "floor": lambda result: ZERO,
    "log": lambda result: apply("exp", -1.0 * result),
    "reciprocal": lambda result: -1.0 * result * result,
    "saturate": lambda result: ONE,  # clamps to [0, 1], for a step whose own slope vanishes at both ends
    "rsqrt": lambda result: -0.5 * result * result * result,
    "sigmoid": lambda result: result * (1.0 - result),
    "step": lambda result: ZERO,  # one above zero, and otherwise zero
}


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node below `roots`, arguments before their users."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def digest(roots: Sequence[Expr]) -> str:
    """A short text that stands for these expressions, and is the same in every process."""
    numbers = {node: number for number, node in enumerate(walk(roots))}
    nodes = [(node.op, [numbers[arg] for arg in node.args], node.value, node.kind, node.index) for node in numbers]
    return hashlib.sha256(repr((nodes, [numbers[root] for root in roots])).encode()).hexdigest()


def gradient(root: Expr, inputs: Sequence[Expr]) -> list[Expr]:
    """The derivative of `root` with respect to each input, by reverse accumulation.

    Nodes are visited users first. Each adds up what its users passed to it, and passes that on to its arguments.
    """
    pending: defaultdict[Expr, list[Expr]] = defaultdict(list, {root: [ONE]})
    gradients = {}
    for node in reversed(walk([root])):
        gradients[node] = total(pending[node])
        for position, arg in enumerate(node.args):
            if node.op == "add":
                slope = ONE
            elif node.op == "mul":
                slope = node.args[1 - position]
            else:
                slope = _SLOPES[node.op](node)
            pending[arg].append(gradients[node] * slope)
    return [gradients.get(item, ZERO) for item in inputs]


Polynomial = list[tuple[float, tuple[Expr, ...]]]  # a sum of coefficient × product of symbols


def factorise(polynomial: Polynomial, levels: Sequence[tuple[str, ...]]) -> Expr:
    """Nest a polynomial, pulling out the symbols of each level's kinds in turn.

    What is left innermost depends on few inputs, so a printer can lift it out of its loops.
    """
    if not levels:
        return total(coefficient * product(factors) for coefficient, factors in polynomial)
    groups: defaultdict[Expr, Polynomial] = defaultdict(list)
    for coefficient, factors in polynomial:
        outer = product([factor for factor in factors if factor.kind in levels[0]])
        groups[outer].append((coefficient, tuple(factor for factor in factors if factor.kind not in levels[0])))
    return total(outer * factorise(inner, levels[1:]) for outer, inner in groups.items())


def invariants(roots: Iterable[Expr], kinds: set[str]) -> list[Expr]:
    """The largest sub-expressions that read only symbols of `kinds`. A printer computes those outside its loops."""

    def is_invariant(node: Expr) -> bool:
        return bool(node.kinds) and node.kinds <= kinds

    roots = list(roots)
    candidates = roots.copy()
    for node in walk(roots):
        if not is_invariant(node):
            candidates += node.args
    return list(dict.fromkeys(filter(is_invariant, candidates)))
