"""Structures that differ in everything, and what a batch must give for them."""

import numpy as np
from ase import Atoms
from numpy.testing import assert_array_equal

from tests.helpers import assert_same, results


def assortment(elements, count=24, seed=0):
    """Crystals, sheets, wires and clusters of 1 to 12 atoms. Some cells are very skewed, and some atoms far outside."""
    rng = np.random.default_rng(seed)
    found = []
    for index in range(count):
        counts = rng.integers(1, [3, 3, 4])
        grid = np.indices(counts).reshape(3, -1).T * 2.3
        kinds = rng.choice(list(elements), 2)
        atoms = Atoms(rng.choice(kinds, len(grid)), grid + rng.normal(0, 0.15, grid.shape), cell=2.3 * counts)
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.05, (3, 3))), scale_atoms=True)
        atoms.pbc = [(1, 1, 1), (1, 0, 1), (1, 1, 1), (0, 1, 0), (0, 0, 0)][index % 5]
        if index % 3 == 0:
            atoms.positions += (rng.integers(-9, 9, grid.shape) * atoms.pbc) @ atoms.cell
        if index % 4 == 0 and atoms.pbc[0]:
            atoms.cell[2] += 7 * atoms.cell[0]
        if index % 2:
            atoms.cell[~atoms.pbc] = 0
        atoms.info["name"] = f"sample {index}"
        found.append(atoms)
    return found


def assert_as_the_calculator(found, structures, calc, tolerance):
    for frame, atoms in zip(found, structures, strict=True):
        assert frame.info == atoms.info and frame is not atoms
        expected = results(atoms, calc)
        expected.pop("stresses", None)
        assert_same({name: frame.calc.get_property(name, frame) for name in expected}, expected, tolerance)
        assert ("stress" in frame.calc.results) == ("stress" in expected)


def assert_same_bits(found, expected):
    for first, second in zip(found, expected, strict=True):
        assert first.info == second.info and first.calc.results.keys() == second.calc.results.keys()
        assert_array_equal(first.positions, second.positions)
        assert_array_equal(first.cell.array, second.cell.array)
        for name, value in second.calc.results.items():
            assert_array_equal(first.calc.results[name], value, err_msg=name)
