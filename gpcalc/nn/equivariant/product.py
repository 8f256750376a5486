"""MACE's product basis in plain torch: a polynomial of each channel's components, then a linear map."""

import torch
from torch import Tensor, nn

from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec
from gpcalc.nn.equivariant.linear import Linear


class Product(nn.Module):
    basis: Tensor
    slots: Tensor

    def __init__(
        self,
        spec: ContractionSpec,
        basis: Tensor,  # [terms, couplings]
        weights: Tensor,  # [elements, couplings, channels]
        slots: Tensor,  # [atomic number]: which weights
        linear: Linear,
    ) -> None:
        super().__init__()
        self.spec, self.weights, self.linear = spec, nn.Parameter(weights), linear
        self.register_buffer("basis", basis)
        self.register_buffer("slots", slots)
        # Shorter terms are padded with a component that is always one.
        order, one = max(len(term.factors) for term in spec.terms), width(spec.inputs) // spec.channels
        self._factors = torch.tensor([(*term.factors, *[one] * order)[:order] for term in spec.terms]).T
        self._outputs = torch.tensor([term.output for term in spec.terms])

    def coefficients(self, numbers: Tensor) -> Tensor:
        """[..., terms, channels]"""
        return self.basis @ self.weights[self.slots[numbers]]

    def forward(self, rows: Tensor, numbers: Tensor) -> Tensor:
        return self.linear(self.polynomial(rows, numbers), numbers)

    def polynomial(self, rows: Tensor, numbers: Tensor) -> Tensor:
        channels = self.spec.channels
        components = torch.cat([rows, rows.new_ones(len(rows), channels)], dim=1).unflatten(1, (-1, channels))
        present, inverse = numbers.unique(return_inverse=True)
        terms = self.coefficients(present)[inverse]
        for factor in self._factors:
            terms = terms * components.index_select(1, factor)
        sums = rows.new_zeros(len(rows), width(self.spec.outputs) // channels, channels)
        return sums.index_add(1, self._outputs, terms).flatten(1)
