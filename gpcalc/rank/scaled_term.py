"""A term times a number, as each member of a committee is."""

import numpy as np

from gpcalc.rank.terms import Contribution, Frame, HeldBytes, Term


class ScaledTerm:
    def __init__(self, term: Term, factor: float) -> None:
        self.term = term
        self.cutoff = term.cutoff
        self.hops = term.hops
        self.elements = term.elements
        self.info_keys = term.info_keys
        self._factor = factor

    def evaluate(self, frame: Frame) -> Contribution:
        energies, forces, virials, edges, heat_flux = self.term.evaluate(frame)
        factor = self._factor
        heat_flux = None if heat_flux is None else factor * heat_flux
        return Contribution(factor * energies, factor * forces, factor * virials, edges, heat_flux)

    def hessian_products(self, frame: Frame, directions: np.ndarray) -> np.ndarray:
        return self._factor * self.term.hessian_products(frame, directions)

    def held_bytes(self, fused: bool, bytes_per_real: int) -> HeldBytes:
        return self.term.held_bytes(fused, bytes_per_real)
