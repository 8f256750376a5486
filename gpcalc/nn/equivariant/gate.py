"""The gate."""

import torch
from torch import Tensor, nn

from gpcalc.kernels.ops.gate import GateSpec
from gpcalc.nn.equivariant.norm import Norm
from gpcalc.nn.equivariant.perceptron import activate


class Gate(nn.Module):
    def __init__(self, spec: GateSpec, norm: Norm | None = None) -> None:
        """`norm` comes first."""
        super().__init__()
        self.spec, self.norm = spec, norm

    def forward(self, rows: Tensor) -> Tensor:
        rows, outputs = rows if self.norm is None else self.norm(rows), []
        for group, block in zip(self.spec.groups, self.spec.outputs, strict=True):
            output = activate(group.activation, rows.narrow(1, group.scalar, block.channels))
            if group.gated is not None:
                output = output.repeat(1, block.irrep.size) * rows.narrow(1, group.gated, block.width)
            outputs.append(output)
        return torch.cat(outputs, dim=1)
