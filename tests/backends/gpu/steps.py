"""Planned steps of tiny seeded networks on any device, in this process."""

import numpy as np
import torch
from ase import Atoms
from numpy.testing import assert_allclose

from gpcalc.backends.choice import make_workspace
from gpcalc.catalogue.source import resolve_model
from gpcalc.domain.lattice import Lattice
from gpcalc.models.contract import move
from gpcalc.models.load import load_model
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.planned_term import PlannedTerm
from gpcalc.rank.terms import ModelTerm
from gpcalc.transport.link import Link
from tests.helpers import RELEASED

FAMILIES = ["sevennet", "mace", "nequix"]  # this MACE has densities and repulsion
CPU = torch.device("cpu")


def path_of(family):
    """A path stands for itself."""
    if family not in FAMILIES:
        return family
    return RELEASED / f"{family}.safetensors"


def network(family, device=CPU):
    return move(load_model(resolve_model(path_of(family)), torch.float64), device)


def sparse_atoms(elements, cutoff):
    """A pair within the reach of any repulsion, one across the boundary just within the cutoff, and a lone atom."""
    positions = [(9, 9, 9), (9.5, 9.3, 9.1), (29.5, 20, 20), (cutoff - 0.6, 20, 20), (20, 0, 0)]
    return Atoms(np.resize(elements, len(positions)), positions, cell=[30, 30, 30], pbc=True)


def moved(atoms):
    """Within the skin: the second pair parts, the cell changes, and an atom is wrapped."""
    atoms = atoms.copy()
    atoms.set_cell(1.001 * atoms.cell.array, scale_atoms=True)
    atoms.positions[3, 0] += 0.2
    atoms.positions[0] += atoms.cell[1] + 0.03
    return atoms


class Rank:
    """A rank that is alone. Unless it is `planned`, it runs autograd on the plain layers."""

    def __init__(self, family, device=CPU, planned=True):
        self.model = network(family, device)
        workspace = make_workspace(fused=planned, device=device)
        self._term = (
            PlannedTerm(self.model, self.model.stack(), torch.float64, workspace, rank=0)
            if planned
            else ModelTerm(self.model, self.model.stack())
        )
        self._evaluator = Evaluator([self._term], 0.8, torch.float64, Link(None, workspace.meter), workspace)

    def rebuild(self, atoms):
        lattice = Lattice.from_cell(atoms.cell.array, atoms.pbc)
        composition = {int(number): int((atoms.numbers == number).sum()) for number in np.unique(atoms.numbers)}
        ids = np.arange(len(atoms))
        self._evaluator.rebuild(ids, atoms.numbers, atoms.positions, lattice, np.zeros(3), composition)

    @property
    def step(self):
        return self._term.step_for(self._evaluator.shard)

    def evaluate(self, atoms, velocities=None):
        return self._evaluator.evaluate(atoms.positions, atoms.cell.array, {}, velocities)

    def hessian_products(self, atoms, directions):
        return self._evaluator.hessian_products(atoms.positions, atoms.cell.array, {}, directions)


def assert_equals_autograd(found, family, atoms):
    oracle = Rank(family, planned=False)
    oracle.rebuild(atoms)
    expected = oracle.evaluate(atoms)
    assert np.array_equal(found.edge_counts, expected.edge_counts)
    for name in ("energies", "forces", "virials"):
        exact = getattr(expected, name)
        assert_allclose(getattr(found, name), exact, rtol=0, atol=3e-7 * max(abs(exact).max(), 1), err_msg=name)


def assert_derivatives_equal_autograds(family, device=CPU):
    """The heat flux and a Hessian product."""
    ranks = Rank(family, device), Rank(family, planned=False)
    atoms = sparse_atoms(ranks[0].model.elements, ranks[0].model.cutoff)
    atoms.positions[4] = (10.6, 9, 8.5)  # so that some chains of edges have two ends
    motion = np.random.default_rng(0).normal(size=(len(atoms), 3))
    for rank in ranks:
        rank.rebuild(atoms)
    fluxes = [rank.evaluate(atoms, motion).heat_flux for rank in ranks]
    products = [rank.hessian_products(atoms, motion[:, None]) for rank in ranks]
    for found, exact in (fluxes, products):
        assert_allclose(found, exact, rtol=0, atol=1e-6 * abs(exact).max())
