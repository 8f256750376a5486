"""The gated nonlinearity, described for one channel.

Scalars pass through an activation. Every other irrep is multiplied by an activated scalar, its gate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpcalc.kernels.expression import Expr, apply, gradient, symbol, total
from gpcalc.kernels.irreps import Irreps, offsets


def _relu(x: Expr) -> Expr:
    return x * apply("step", x)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "abs": lambda x: _relu(x) + _relu(-1.0 * x),
    "elu": lambda x: _relu(x) + apply("exp", x - _relu(x)) - 1.0,
    "reciprocal": lambda x: apply("reciprocal", x),
    "relu": _relu,
    "sigmoid": lambda x: apply("sigmoid", x),
    "silu": lambda x: x * apply("sigmoid", x),
    "ssp": lambda x: _relu(x) + apply("log", 0.5 + 0.5 * apply("exp", x - 2.0 * _relu(x))),  # the shifted softplus
    "tanh": lambda x: 2.0 * apply("sigmoid", 2.0 * x) - 1.0,
}
GATE_FUNCTIONS = frozenset({"silu", "tanh"})  # those that a reader accepts in a gate; the others are for readouts


class Activation(NamedTuple):
    """A function by its name, times a constant."""

    name: str
    scale: float  # the makers' normaliser


class GateGroup(NamedTuple):
    """One output block: where its channels' inputs start in a row, and what is done to them."""

    activation: Activation
    scalar: int
    gated: int | None  # None: the activated scalar is the output


class GroupColumns(NamedTuple):
    """Where the first channel of each of a group's components lies in a row."""

    inputs: list[int]  # the scalar, and then the gated components
    outputs: list[int]


@dataclass(frozen=True)
class GateSpec:
    """The layout of a gate's rows, and what it does to them."""

    inputs: Irreps
    outputs: Irreps
    groups: tuple[GateGroup, ...]  # one for each output block

    @cached_property
    def columns(self) -> list[GroupColumns]:
        """Those of each group."""
        result = []
        for group, block, start in zip(self.groups, self.outputs, offsets(self.outputs), strict=True):
            steps = [component * block.channels for component in range(block.irrep.size)]
            gated = [] if group.gated is None else [group.gated + step for step in steps]
            result.append(GroupColumns(inputs=[group.scalar, *gated], outputs=[start + step for step in steps]))
        return result

    def forward(self, index: int) -> list[Expr]:
        """A group's outputs, from its `input` symbols."""
        activation = self.groups[index].activation
        scalar, *gated = self._symbols(index)
        gate = activation.scale * _FUNCTIONS[activation.name](scalar)
        if not gated:
            return [gate]
        return [gate * component for component in gated]

    def reverse(self, index: int) -> list[Expr]:
        """The gradients of a group's inputs, derived from `forward`, in its `input` and `grad output` symbols."""
        energy = total(symbol("grad output", c) * output for c, output in enumerate(self.forward(index)))
        return gradient(energy, self._symbols(index))

    def _symbols(self, index: int) -> list[Expr]:
        return [symbol("input", component) for component in range(len(self.columns[index].inputs))]
