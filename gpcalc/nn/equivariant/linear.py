"""The equivariant linear map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpcalc.kernels.irreps import SCALAR, Irreps
from gpcalc.kernels.ops.linear import LinearSpec


def split_blocks(irreps: Irreps, rows: Tensor) -> list[Tensor]:
    """[rows, width] → one [rows, component, channel] for each block."""
    parts = rows.split([block.width for block in irreps], dim=1)
    return [part.unflatten(1, (b.irrep.size, b.channels)) for part, b in zip(parts, irreps, strict=True)]


class Linear(nn.Module):
    slots: Tensor | None

    def __init__(
        self,
        spec: LinearSpec,
        matrices: Sequence[Tensor],  # [input channels, output channels] for each of the spec's pairs
        bias: Tensor | None = None,  # of the scalars
        slots: Tensor | None = None,  # [atomic number]; with it, matrices are stacks from which an element takes one
    ) -> None:
        super().__init__()
        self.spec = spec
        self.matrices = nn.ParameterList(matrices)
        self.bias = None if bias is None else nn.Parameter(bias)
        self.register_buffer("slots", slots)

    @classmethod
    def zero(cls, inputs: Irreps, outputs: Irreps) -> "Linear":
        spec = LinearSpec(inputs, outputs)
        return cls(spec, [torch.zeros(inputs[i].channels, outputs[o].channels).double() for i, o in spec.pairs])

    def forward(self, rows: Tensor, numbers: Tensor) -> Tensor:
        blocks = split_blocks(self.spec.inputs, rows)
        outputs = [rows.new_zeros(len(rows), block.width) for block in self.spec.outputs]
        for (source, target), matrix in zip(self.spec.pairs, self.matrices, strict=True):
            outputs[target] = (
                blocks[source] @ (matrix if self.slots is None else matrix[self.slots[numbers]])
            ).flatten(1)
        if self.bias is not None:
            scalars = [block.irrep for block in self.spec.outputs].index(SCALAR)
            outputs[scalars] = outputs[scalars] + self.bias
        return torch.cat(outputs, dim=1)
