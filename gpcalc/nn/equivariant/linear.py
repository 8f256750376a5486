"""The equivariant linear map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpcalc.kernels.irreps import SCALAR, Irreps, width
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.equivariant.weights import as_weight


def split_blocks(irreps: Irreps, rows: Tensor) -> list[Tensor]:
    """Views of [rows, width], one of shape [rows, component, channel] for each block."""
    parts = rows.split([block.width for block in irreps], dim=1)
    return [part.unflatten(1, (block.irrep.size, block.channels)) for part, block in zip(parts, irreps, strict=True)]


class Linear(NodeOperation):
    """Mixes the channels of each irrep by one matrix, which is the same for all of the irrep's components."""

    slots: Tensor | None

    def __init__(
        self,
        spec: LinearSpec,
        matrices: Sequence[Tensor],  # [input channels, output channels] for each of the spec's pairs
        bias: Tensor | None = None,  # of the scalars
        slots: Tensor | None = None,  # [atomic number]; with it, matrices are stacks from which an element takes one
    ) -> None:
        super().__init__(width(spec.inputs), width(spec.outputs))
        self.spec = spec
        self.matrices = nn.ParameterList(map(as_weight, matrices))
        self.bias = None if bias is None else as_weight(bias)
        self.register_buffer("slots", slots)

    @classmethod
    def zero(cls, inputs: Irreps, outputs: Irreps) -> "Linear":
        """The map whose output is always zero."""
        spec = LinearSpec(inputs, outputs)
        shapes = [(inputs[source].channels, outputs[target].channels) for source, target in spec.block_pairs]
        return cls(spec, [torch.zeros(shape, dtype=torch.float64) for shape in shapes])

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        if self.slots is None:
            return self.multiply(rows, list(self.matrices))
        return self.multiply(rows, [stack[self.slots[atoms.numbers]] for stack in self.matrices])

    def multiply(self, rows: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        """Apply these matrices, which may also be stacks with one for each row."""
        blocks = split_blocks(self.spec.inputs, rows)
        outputs = [rows.new_zeros(len(rows), block.width) for block in self.spec.outputs]
        for (source, target), matrix in zip(self.spec.block_pairs, matrices, strict=True):
            outputs[target] = (blocks[source] @ matrix).flatten(1)
        if self.bias is not None:
            scalars = [block.irrep for block in self.spec.outputs].index(SCALAR)
            outputs[scalars] = outputs[scalars] + self.bias
        return torch.cat(outputs, dim=1)
