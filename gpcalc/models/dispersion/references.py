"""D3's reference tables for the elements present, in eV and Å."""

from collections.abc import Sequence

import torch
from ase.units import Bohr, Hartree
from torch import Tensor

from gpcalc.catalogue.functionals import Dispersion
from gpcalc.models.dispersion.tables import read_tables

ELEMENTS = range(1, 104)
_SHARPNESS = 4.0  # of a reference's Gaussian weight in the coordination number


class References:
    """The tables of some elements. An element's *kind* is its place in `numbers`.

    Each element has up to seven reference systems, with known coordination numbers and C6 coefficients. An atom's
    C6 is a mean of those, weighted by how close its own coordination number is to theirs.
    """

    def __init__(self, numbers: Sequence[int], parameters: Dispersion, device: torch.device) -> None:
        self.numbers = list(numbers)
        present = torch.tensor(numbers, dtype=torch.int64)
        radii, moments, coordination, c6 = map(torch.from_numpy, read_tables())
        radii = radii[present] * Bohr
        moments = moments[present] * Bohr
        ratios = 3 * moments[:, None] * moments  # C8 / C6
        damping = parameters.a1 * ratios.sqrt() + parameters.a2 * Bohr
        constants = [torch.full_like(ratios, parameters.s6), parameters.s8 * ratios, damping**6, damping**8]
        self._coordination = coordination[present].to(device)
        self._c6 = (c6[present[:, None], present] * (Hartree * Bohr**6)).to(device)
        self._constants = torch.stack(constants, dim=2).to(device)
        self.radius_sums = (radii[:, None] + radii)[:, :, None].to(device)

    def weights(self, kinds: Tensor, coordination: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of the references, [atoms, reference], and their slopes in the coordination number."""
        references = self._coordination[kinds]
        offsets = references - coordination[:, None]
        weights = (-_SHARPNESS * offsets.square()).masked_fill(references < 0, -torch.inf).softmax(dim=1)
        mean_offsets = (weights * offsets).sum(dim=1, keepdim=True)
        return weights, 2 * _SHARPNESS * weights * (offsets - mean_offsets)

    def attraction(self, kinds: Tensor, coordination: Tensor) -> Tensor:
        """[atoms, the sender's kind, the own values of `attraction_sum`]"""
        weights_and_slopes = torch.stack(self.weights(kinds, coordination), dim=1)
        c6_and_slopes = weights_and_slopes[:, None] @ self._c6[kinds]
        return torch.cat([c6_and_slopes.flatten(2), self._constants[kinds]], dim=2)
