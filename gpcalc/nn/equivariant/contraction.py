"""The symmetric contraction of MACE's product basis (Batatia et al., arXiv 2206.07697)."""

import torch
from torch import Tensor

from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.equivariant.weights import as_weight


class Contraction(NodeOperation):
    """For each channel, a polynomial in that channel's components, with coefficients that depend on the element.

    An atom's row is first multiplied by the atom's multiplier, so the block must be called with multipliers.
    """

    basis: Tensor
    slots: Tensor

    def __init__(
        self,
        spec: ContractionSpec,
        basis: Tensor,  # [terms, couplings]: each coupling as a sum of the spec's monomials
        weights: Tensor,  # [elements, couplings, channels]
        slots: Tensor,  # [atomic number]: which weights
    ) -> None:
        super().__init__(width(spec.inputs), width(spec.outputs))
        self.spec = spec
        self.weights = as_weight(weights)
        self.register_buffer("basis", basis)
        self.register_buffer("slots", slots)

        # All terms get the same number of factors: shorter ones are padded with a last component that is always one.
        longest = max(len(term.factors) for term in spec.terms)
        always_one = self.input_width // spec.channels
        padded = [term.factors + (always_one,) * (longest - len(term.factors)) for term in spec.terms]
        self._factors = torch.tensor(padded).T  # [factor, term]
        self._outputs = torch.tensor([term.output for term in spec.terms])

    def coefficients(self, numbers: Tensor) -> Tensor:
        """[..., terms, channels], for these atomic numbers."""
        return self.basis @ self.weights[self.slots[numbers]]

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        assert atoms.multipliers is not None, "a block with a contraction needs multipliers"
        return self.polynomial(rows * atoms.multipliers[:, None], atoms.numbers)

    def polynomial(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """The contraction of rows that have already been multiplied."""
        channels = self.spec.channels
        components = torch.cat([rows, rows.new_ones(len(rows), channels)], dim=1).unflatten(1, (-1, channels))
        elements, element_of_atom = numbers.unique(return_inverse=True)
        terms = self.coefficients(elements)[element_of_atom]  # [atoms, terms, channels]
        for factor in self._factors:
            terms = terms * components.index_select(1, factor)
        sums = rows.new_zeros(len(rows), self.output_width // channels, channels)
        return sums.index_add(1, self._outputs, terms).flatten(1)
