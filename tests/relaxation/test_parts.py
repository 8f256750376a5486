"""The parts of a relaxation against dense formulas, finite differences and ASE's symmetry."""

import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.spacegroup import crystal
from ase.spacegroup.symmetrize import check_symmetry, prep_symmetry, symmetrize_rank1, symmetrize_rank2
from numpy.testing import assert_allclose

from gpcalc.calculator import structure_of
from gpcalc.relaxation.coordinates import Coordinates
from gpcalc.relaxation.lbfgs import InverseHessian
from gpcalc.relaxation.symmetry import Symmetry
from tests.helpers import copper, sheared


@pytest.mark.parametrize("count", [0, 5, 40])
def test_the_compact_form_is_bfgs_over_the_last_thirty_steps(count):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(count, 50))
    changes = steps * rng.uniform(1, 5, 50) + rng.normal(0, 0.1, steps.shape)
    estimate = InverseHessian(50, softness=0.3)
    for step, change in zip(steps, changes, strict=True):
        assert estimate.learn(step, change) and not estimate.learn(step, -change)
    dense = estimate.softness * np.eye(50)
    for step, change in zip(steps[-30:], changes[-30:], strict=True):
        left = np.eye(50) - np.outer(step, change) / (step @ change)
        dense = left @ dense @ left.T + np.outer(step, step) / (step @ change)
    gradient = rng.normal(size=50)
    assert_allclose(estimate.times(gradient), dense @ gradient, atol=1e-12)


def test_the_gradient_of_the_coordinates_far_from_the_first_cell():
    atoms = sheared(copper(1))
    atoms.calc = EMT()
    coordinates = Coordinates(structure_of(atoms.copy()), with_cell=True)
    offset, direction = np.random.default_rng(0).normal(size=(2, 7, 3))
    for rows in offset, direction:
        rows[-3:] += rows[-3:].T

    def energy(rows):
        atoms.positions, atoms.cell = coordinates.place(rows)
        return atoms.get_potential_energy()

    rows = coordinates.first + 0.2 * offset
    slope = (energy(rows + 1e-6 * direction) - energy(rows - 1e-6 * direction)) / 2e-6
    energy(rows)
    assert np.ptp(coordinates.stretches) > 0.2
    gradient = coordinates.gradient(atoms.get_forces(), atoms.get_stress(voigt=False) * atoms.get_volume())
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


CRYSTALS = {
    "wurtzite": bulk("ZnO", "wurtzite", a=3.25, c=5.2, u=0.38).repeat((2, 2, 1)),
    "quartz": crystal(
        ["Si", "O"], [(0.47, 0, 2 / 3), (0.41, 0.27, 0.785)], spacegroup=154, cellpar=[4.9, 4.9, 5.4, 90, 90, 120]
    ),
    "rutile": crystal(
        ["Ti", "O"], [(0, 0, 0), (0.3, 0.3, 0)], spacegroup=136, cellpar=[4.6, 4.6, 2.95, 90, 90, 90]
    ).repeat((1, 2, 1)),
    "vacancy": bulk("Si", cubic=True).repeat(2)[1:],
    "slab": fcc111("Cu", (2, 2, 4), vacuum=9),
}


@pytest.mark.parametrize("name", CRYSTALS)
def test_noise_is_taken_out_and_averages_are_ases(name):
    rng = np.random.default_rng(0)
    atoms = CRYSTALS[name].copy()
    atoms.rotate(30, (1, 2, 3), rotate_cell=True)
    operations = len(check_symmetry(atoms, 1e-6).rotations)
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 5e-5, (3, 3))), scale_atoms=True)
    atoms.rattle(5e-4, seed=1)

    group = Symmetry(structure_of(atoms), None, 0.01, with_cell=True)
    assert abs(group.structure.positions - atoms.positions).max() < 0.005
    atoms.positions, atoms.cell = group.structure.positions, group.structure.cell
    if not atoms.pbc.all():
        atoms.cell[2] = np.cross(*atoms.cell[:2])
    rotations, translations, permutations = prep_symmetry(atoms, 1e-8)
    assert len(rotations) == operations > 1

    cell = atoms.cell.array, np.linalg.inv(atoms.cell)
    vectors, tensor = rng.normal(size=(len(atoms), 3)), rng.normal(size=(3, 3))
    expected = symmetrize_rank1(*cell, vectors, rotations, translations, permutations)
    assert abs(expected).max() > 1e-3
    assert_allclose(group.average_vectors(vectors), expected, atol=1e-10)
    assert_allclose(group.average_tensor(tensor), symmetrize_rank2(*cell, tensor, rotations), atol=1e-10)


def test_a_held_atom_lowers_the_group_and_is_not_moved():
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.rattle(5e-4, seed=1)
    free = np.ones((32, 3), bool)
    free[0] = False
    group = Symmetry(structure_of(atoms), free, 0.01, with_cell=False)
    assert np.array_equal(group.structure.positions[0], atoms.positions[0])
    outwards = np.zeros((32, 3))
    outwards[1] = 12 * atoms.positions[1]
    assert np.count_nonzero(np.linalg.norm(group.average_vectors(outwards), axis=1) > 1) == 12
