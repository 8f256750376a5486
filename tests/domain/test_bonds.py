"""Pairs against brute force, and the molecules that bonds make."""

import numpy as np
import pytest
from ase.build import bulk

from benchmarks.structures import argyrodite, water
from gpcalc.calculator import structure_of
from gpcalc.domain.bonds import bonds_of, groups_of, pairs_within
from tests.helpers import brute_force_edges, sheared


@pytest.mark.parametrize("pbc", [True, False, (True, False, True)])
def test_pairs(pbc):
    atoms = sheared(water(3, 2, 1))
    atoms.pbc = pbc
    atoms.positions += [40, -7, 3]
    pairs = pairs_within(structure_of(atoms), 4.0)
    rows, vectors = brute_force_edges(atoms, 4.0)
    found = np.column_stack([pairs.first, pairs.second, pairs.vectors]).round(6)
    assert sorted(found.tolist()) == sorted(np.column_stack([rows[:, :2], vectors]).round(6).tolist())


@pytest.mark.parametrize(
    ("atoms", "sizes"), [(water(3), {3}), (argyrodite(), {1, 5}), (bulk("Si").repeat(2), {16}), (bulk("Cu"), {1})]
)
def test_molecules(atoms, sizes):
    atoms.wrap()
    assert set(np.bincount(groups_of(len(atoms), bonds_of(structure_of(atoms))))) == sizes
