"""The gated nonlinearity, described for one channel.

Scalars pass through an activation. Every other irrep is multiplied by an activated scalar, its gate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpcalc.kernels.expression import Expr, apply, gradient, symbol, total
from gpcalc.kernels.irreps import Irreps, offsets

_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu": lambda x: x * apply("sigmoid", x),
    "tanh": lambda x: 2.0 * apply("sigmoid", 2.0 * x) - 1.0,
}
GATE_FUNCTIONS = frozenset(_FUNCTIONS)


class Activation(NamedTuple):
    name: str
    scale: float  # the makers' normaliser


class GateGroup(NamedTuple):
    """One output block: where its channels' inputs start in a row, and what is done to them."""

    activation: Activation
    scalar: int
    gated: int | None  # None: the activated scalar is the output


@dataclass(frozen=True)
class GateSpec:
    inputs: Irreps
    outputs: Irreps
    groups: tuple[GateGroup, ...]  # one for each output block

    @cached_property
    def columns(self) -> list[tuple[list[int], list[int]]]:
        """For each group, the row offsets of its input and output components."""
        result = []
        for group, block, start in zip(self.groups, self.outputs, offsets(self.outputs), strict=True):
            steps = [component * block.channels for component in range(block.irrep.size)]
            gated = [] if group.gated is None else [group.gated + step for step in steps]
            result.append(([group.scalar, *gated], [start + step for step in steps]))
        return result

    def forward(self, index: int) -> list[Expr]:
        """A group's outputs, from its `input` symbols."""
        activation = self.groups[index].activation
        scalar, *gated = self._symbols(index)
        gate = activation.scale * _FUNCTIONS[activation.name](scalar)
        return [gate * component for component in gated] or [gate]

    def reverse(self, index: int) -> list[Expr]:
        """dE/d input, from the `input` and `adjoint` symbols."""
        energy = total(symbol("adjoint", c) * output for c, output in enumerate(self.forward(index)))
        return gradient(energy, self._symbols(index))

    def _symbols(self, index: int) -> list[Expr]:
        return [symbol("input", component) for component in range(len(self.columns[index][0]))]
