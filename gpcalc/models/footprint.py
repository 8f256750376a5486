"""An estimate of a built-in network's memory."""

from typing import NamedTuple

from torch import nn

from gpcalc.kernels.irreps import width
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.convolution import plain_values_per_edge
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.linear import Linear


class Footprint(NamedTuple):
    """How many reals a model holds at its peak, for each owned atom, ghost and edge."""

    owned: int
    ghost: int
    edge: int


def footprint_of(network: nn.Module, fused: bool) -> Footprint:
    blocks = [block for block in network.modules() if isinstance(block, Interaction)]
    products = [module.spec for module in network.modules() if isinstance(module, Contraction)]
    outputs = [width(block.skip.spec.outputs) for block in blocks]
    local = [width(block.convolution.inputs) * (not isinstance(block.entry, nn.Embedding)) for block in blocks]
    owned = sum(outputs) + max(outputs) + 2 * max(local) + sum(width(spec.inputs) for spec in products)
    ghost = sum(local) + 3 * max(local)
    if fused:
        return Footprint(owned, ghost, edge=0)
    owned += sum(width(block.convolution.messages) for block in blocks)
    owned += sum(3 * len(spec.terms) * spec.channels for spec in products)
    by_element = [linear for linear in network.modules() if isinstance(linear, Linear) and linear.slots is not None]
    owned += sum(matrix[0].numel() for linear in by_element for matrix in linear.matrices) // 2
    return Footprint(2 * owned, ghost, sum(plain_values_per_edge(block.convolution) for block in blocks))
