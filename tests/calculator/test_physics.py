"""Derivatives, energy conservation and symmetry."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, graphene, molecule
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from benchmarks.structures import heat, silicon, water
from gpcalc import GPCalculator
from gpcalc.catalogue.source import resolve_model
from gpcalc.domain.layout import Layout
from gpcalc.models.load import load_model
from tests.helpers import assert_same, copper, results, sheared
from tests.toy_models import Toy, dense_toy_results

VOIGT = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]
STEP = 2e-5


def slope(calc, change):
    return (calc.get_potential_energy(change(STEP)) - calc.get_potential_energy(change(-STEP))) / (2 * STEP)


def numerical_forces(atoms, calc):
    def moved(atom, axis, step):
        copy = atoms.copy()
        copy.positions[atom, axis] += step
        return copy

    return [[-slope(calc, lambda h: moved(n, k, h)) for k in range(3)] for n in range(len(atoms))]  # noqa: B023


@pytest.mark.parametrize("workers", [1, 3])
def test_finite_differences(pooled, workers):
    calc, atoms = pooled(workers=workers, dtype="float64"), sheared(water(2, 2, 1))
    exact = results(atoms, calc)
    assert_allclose(numerical_forces(atoms, calc), exact["forces"], rtol=0, atol=1e-6)

    def strained(a, b, step):
        strain, copy = np.eye(3), atoms.copy()
        strain[a, b] += step / 2
        strain[b, a] += step / 2
        copy.set_cell(atoms.cell @ strain, scale_atoms=True)
        return copy

    stress = [slope(calc, lambda h: strained(a, b, h)) / atoms.get_volume() for a, b in VOIGT]  # noqa: B023
    assert_allclose(stress, exact["stress"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernels", ["fused", "plain"])
@pytest.mark.parametrize("workers", [1, 3])
def test_per_atom_stresses_against_a_sum_over_edges(pooled, workers, kernels):
    atoms = sheared(water(3, 2, 1))
    assert_same(
        results(atoms, pooled(Toy, workers=workers, dtype="float64", kernels=kernels)), dense_toy_results(atoms)
    )


class SquaredGradient(torch.nn.Module):
    """Its energy is made of SevenNet's gradient, so its forces need second derivatives of the fused layers."""

    cutoff, elements = 5.0, (1, 8)

    def __init__(self):
        super().__init__()
        self.inner = load_model(resolve_model("sevennet-0"), torch.float64)

    def forward(self, graph):
        (gradient,) = graph.chain.gradient(self.inner(graph).sum(), [graph.vectors], create_graph=True)
        return gradient.new_zeros(graph.owned).index_add(0, graph.receivers, gradient.square().sum(dim=1))


@pytest.mark.slow
def test_second_derivatives_cross_fused_layers_and_ranks():
    atoms = molecule("H2O")
    atoms.rattle(0.05, seed=0)
    with GPCalculator(SquaredGradient(), workers=2, dtype="float64") as calc:
        forces = calc.get_forces(atoms)
        assert abs(forces).max() > 1
        assert_allclose(numerical_forces(atoms, calc), forces, rtol=1e-6, atol=1e-5)


def run_and_check(atoms, calc, fresh, steps, monkeypatch):
    """NVE, compared with `fresh` on every 50th frame. Returns total energies per atom."""
    owners, plan = [], Layout.plan

    def spy(*arguments):
        layout = plan(*arguments)
        if len(layout.owned) > 1:
            owners.append(frozenset(layout.owned[0].tolist()))
        return layout

    monkeypatch.setattr(Layout, "plan", spy)
    atoms.calc, dynamics, energies = calc, VelocityVerlet(atoms, units.fs), []
    for step in range(1, steps + 1):
        dynamics.step()
        energies.append(atoms.get_total_energy() / len(atoms))
        if step % 50 == 0:
            assert_allclose(atoms.get_forces(), fresh.get_forces(atoms), rtol=0, atol=2e-5)
    assert len(set(owners)) > 1, "no atom changed owner"
    assert len(owners) < steps / 3, "the skin was never used"
    return energies


@pytest.mark.slow
def test_energy_is_conserved_in_hot_silicon(pooled, monkeypatch):
    calc, fresh = pooled(workers=2, dtype="float32"), pooled(workers=1, skin=0)
    energies = run_and_check(heat(silicon(3), 3000), calc, fresh, 1200, monkeypatch)[200:]
    drift = np.polyfit(np.arange(len(energies)) / 1000, energies, 1)[0]
    print(f"drift: {1e3 * drift:.4f} meV/atom/ps")
    assert abs(drift) < 1e-4


@pytest.mark.slow
def test_hot_magnesia(pooled, monkeypatch):
    atoms = heat(bulk("MgO", "rocksalt", 4.2, cubic=True).repeat(2), 3000)
    run_and_check(atoms, pooled(workers=2, dtype="float32"), pooled(workers=1, skin=0), 200, monkeypatch)


def test_a_drifting_system_wrapped_on_every_step(pooled):
    atoms, calc, fresh = copper(2), pooled(workers=2, dtype="float32"), pooled(workers=1, skin=0)
    expected, rebuilds = fresh.get_forces(atoms), calc.report().rebuilds
    for _ in range(30):
        atoms.translate((0.03, -0.02, 0.025))
        atoms.wrap()
        assert_allclose(calc.get_forces(atoms), expected, rtol=0, atol=2e-5)
    assert calc.report().rebuilds - rebuilds < 10


@pytest.mark.parametrize("pbc", [(1, 1, 1), (1, 0, 1), (0, 1, 0), (0, 0, 0)])
def test_turning_with_zero_vectors_for_open_directions(pooled, pbc):
    calc, atoms = pooled(workers=3, dtype="float64"), water(2)
    atoms.pbc = pbc
    turn = Rotation.from_rotvec([0.4, -1.1, 0.7]).as_matrix()
    turned = Atoms(atoms.numbers, atoms.positions @ turn, cell=atoms.cell * atoms.pbc[:, None] @ turn, pbc=pbc)
    assert calc.get_potential_energy(turned) == pytest.approx(calc.get_potential_energy(atoms), abs=1e-9)
    assert_allclose(calc.get_forces(turned), calc.get_forces(atoms) @ turn, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("dtype", "workers", "tolerance"), [("float64", 3, 1e-9), ("float32", 2, 2e-5)])
def test_other_descriptions_of_one_crystal(pooled, dtype, workers, tolerance):
    calc, atoms = pooled(workers=workers, dtype=dtype), sheared(copper(2))
    expected = results(atoms, calc)
    far = np.random.default_rng(0).integers(-50, 51, (len(atoms), 3))
    for combination, shifts in [
        ([[0, 1, 0], [1, 0, 0], [0, 0, 1]], 0 * far),
        ([[1, 0, 0], [37, 1, 0], [-90, 55, 1]], 0 * far),
        (np.eye(3), far),
    ]:
        positions = atoms.positions + shifts @ atoms.cell
        other = Atoms(atoms.numbers, positions, cell=np.array(combination) @ atoms.cell, pbc=True)
        assert_same(results(other, calc), expected, tolerance)


def test_a_perfect_lattice_on_faces_and_domain_boundaries(pooled):
    calc, atoms = pooled(workers=4, dtype="float64"), bulk("Cu", cubic=True).repeat(4)
    found = results(atoms, calc)
    assert sum(rank.owned for rank in calc.report().ranks) == len(atoms)
    assert abs(found["forces"]).max() < 1e-10
    assert_allclose(found["energies"], calc.get_potential_energy(bulk("Cu")), rtol=0, atol=1e-10)


def test_no_atoms_and_lone_atoms(pooled):
    calc = pooled(workers=3, dtype="float64")
    nothing = results(Atoms(cell=[5, 5, 5], pbc=True), calc)
    assert nothing["energy"] == 0 and nothing["forces"].shape == (0, 3) and not nothing["stress"].any()
    assert calc.get_potential_energy(Atoms()) == 0
    lone = calc.get_potential_energy(Atoms("O"))
    pair = results(Atoms("O2", [(0, 0, 0), (5.2, 0, 0)]), calc)
    assert np.isfinite(lone) and pair["energy"] == pytest.approx(2 * lone, abs=1e-12)
    assert_array_equal(pair["forces"], 0)


def test_energy_and_force_vanish_smoothly_at_the_cutoff(pooled):
    calc = pooled(workers=2, dtype="float32")
    inside, outside = (results(Atoms("CuO", [(0, 0, 0), (r, 0, 0)]), calc) for r in (5 - 1e-8, 5 + 1e-8))
    assert_same(inside, outside, tolerance=1e-6)


def test_vacuum_and_distance_from_the_origin_change_nothing(pooled):
    calc, atoms = pooled(workers=3, dtype="float64"), molecule("CH3CH2OH")
    expected = results(atoms, calc)
    far = Atoms(atoms.numbers, atoms.positions + 1e5)
    assert_same(results(far, calc), expected, tolerance=1e-8)
    two = atoms + Atoms(atoms.numbers, atoms.positions + 5000)
    two.cell, two.pbc = [10_000] * 3, True
    assert_allclose(calc.get_forces(two), np.tile(expected["forces"], (2, 1)), rtol=0, atol=1e-8)


def test_a_sheet_uses_the_callers_volume_and_is_left_unchanged(pooled):
    calc, thin, thick = pooled(workers=3, dtype="float64"), graphene(a=2.6, vacuum=2), graphene(a=2.6, vacuum=6)
    before = thin.copy()
    assert_allclose(calc.get_stress(thin), 3 * calc.get_stress(thick), rtol=1e-10, atol=1e-14)
    assert calc.get_stress(thin)[0] > 0.1
    assert thin == before and thin.info == before.info and thin.arrays.keys() == before.arrays.keys()
