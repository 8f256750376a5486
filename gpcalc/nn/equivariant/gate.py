"""The gated nonlinearity (Weiler et al., arXiv 1807.02547)."""

import torch
from torch import Tensor

from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.gate import GateSpec
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.equivariant.perceptron import activate


class Gate(NodeOperation):
    """Scalars pass through an activation. Each channel of another irrep is multiplied by an activated scalar."""

    def __init__(self, spec: GateSpec) -> None:
        super().__init__(width(spec.inputs), width(spec.outputs))
        self.spec = spec

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        outputs = []
        for group, block in zip(self.spec.groups, self.spec.outputs, strict=True):
            output = activate(group.activation, rows.narrow(1, group.scalar, block.channels))
            if group.gated is not None:
                output = output.repeat(1, block.irrep.size) * rows.narrow(1, group.gated, block.width)
            outputs.append(output)
        return torch.cat(outputs, dim=1)
