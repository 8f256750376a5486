"""Any number of ranks and threads gives the results of one."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.structures import water
from gpcalc import GPCalculator
from tests.helpers import assert_same, brute_force_edges, copper, results, sheared, slow
from tests.toy_models import Exchanges, Toy, dense_toy_results

SPLITS = [
    (2, "spatial", "float32"),
    (3, "spatial", "float64"),
    (4, "spatial", "float64"),
    slow(2, "index", "float64"),
    slow(3, "index", "float32"),
    slow(4, "index", "float32"),
    slow(8, "spatial", "float32"),
    slow(8, "index", "float64"),
]


@pytest.mark.parametrize(("workers", "partition", "dtype"), SPLITS)
def test_ranks_against_one(pooled, workers, partition, dtype):
    one = pooled(workers=1, dtype=dtype)
    many = pooled(workers=workers, dtype=dtype, partition=partition)
    for atoms in (water(5), sheared(copper())):
        actual, expected = results(atoms, many), results(atoms, one)
        if dtype == "float64":
            assert_same(actual, expected)
        else:
            assert_allclose(actual["forces"], expected["forces"], rtol=0, atol=2e-5)
            assert_allclose(actual["stress"], expected["stress"], rtol=0, atol=1e-6)
            assert_allclose(actual["energies"], expected["energies"], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_threads_against_one_and_themselves(pooled):
    atoms = water(20, 6, 6)  # ranks have interior atoms, and too many to keep every layer's input
    threaded = pooled(workers=2, threads=3, dtype="float64")
    first = results(atoms, threaded)
    assert_same(first, results(atoms, pooled(workers=1, dtype="float64")))
    assert_same(results(atoms, threaded.share()), first, tolerance=0)
    assert_same(first, results(atoms, pooled(workers=4, dtype="float64")))


@pytest.mark.slow
def test_the_same_calls_give_the_same_bits_over_either_transport(monkeypatch):
    def run():
        atoms, forces = water(12, 3, 3), []
        with GPCalculator(workers=2, threads=2) as calc:
            for seed in range(5):
                atoms.rattle(0.03, seed=seed)
                atoms.translate(0.1)
                forces.append(calc.get_forces(atoms))
        return forces

    first = run()
    monkeypatch.setenv("GPCALC_TRANSPORT", "gloo")
    assert_array_equal(run(), first)


@pytest.mark.parametrize("workers", [slow(1), 2])
def test_a_repeat_has_the_same_energy_per_atom(pooled, workers):
    calc, cell = pooled(workers=workers, dtype="float32"), bulk("Si", cubic=True)
    cell.rattle(0.05, seed=0)
    small, large = (calc.get_potential_energy(atoms) / len(atoms) for atoms in (cell, cell.repeat(10)))
    assert large == pytest.approx(small, abs=1e-6)


def test_empty_ranks_join_every_collective(pooled):
    many = pooled(workers=4, dtype="float64")
    one = pooled(workers=1, dtype="float64")
    for atoms in (fcc111("Cu", (3, 3, 3), vacuum=20), molecule("H2"), bulk("Cu"), Atoms("He")):
        assert_same(results(atoms, many), results(atoms, one))
    assert sorted(rank.owned for rank in many.report().ranks) == [0, 0, 0, 1]


def test_a_crystal_expanded_until_no_edge_is_left(pooled):
    atoms, three, one = copper(2), pooled(workers=3, dtype="float64"), pooled(workers=1, dtype="float64")
    for _ in range(9):
        atoms.set_cell(atoms.cell * 1.1, scale_atoms=True)
        assert_same(results(atoms, three), results(atoms, one))
    assert sum(rank.edges for rank in three.report().ranks) == 0


def test_per_atom_values_follow_the_input_order(pooled):
    atoms = bulk("NaCl", "rocksalt", 5.64, cubic=True).repeat(2)
    atoms.rattle(0.05, seed=0)
    order = np.random.default_rng(0).permutation(len(atoms))
    straight = results(atoms, pooled(workers=1, dtype="float64"))
    shuffled = results(atoms[order], pooled(workers=3, dtype="float64"))
    assert_same(shuffled, straight | {name: straight[name][order] for name in ("energies", "forces", "stresses")})
    assert shuffled["energies"].sum() == pytest.approx(shuffled["energy"], abs=1e-10)
    assert_allclose(shuffled["stresses"].sum(axis=0), shuffled["stress"], rtol=0, atol=1e-14)


@pytest.mark.parametrize("transport", ["", "gloo"])
def test_the_halo_against_all_gather(monkeypatch, transport):
    monkeypatch.setenv("GPCALC_TRANSPORT", transport)
    lopsided = Atoms("CuCu", [(0, 0, 0), (2, 0, 0)]) + Atoms("O3", [(20, 0, 0), (22, 0, 0), (22, 2, 0)])
    with GPCalculator(Exchanges(), workers=3, dtype="float64") as calc:
        for atoms in (water(5, 3, 2), lopsided, molecule("H2")):
            atoms.info["all_gather"] = False
            halo = results(atoms, calc)
            atoms.info["all_gather"] = True
            assert_same(halo, results(atoms, calc))

            dense, count = dense_toy_results(atoms), len(atoms)
            mean = dense["energy"] / count
            assert halo["energy"] == pytest.approx(dense["energy"] * np.cos(mean), abs=1e-9)
            assert_allclose(halo["forces"], dense["forces"] * (np.cos(mean) - mean * np.sin(mean)), atol=1e-9)


def test_ranks_are_balanced_by_edges_after_one_step(pooled):
    atoms = water(4) + Atoms("H192", np.indices((4, 6, 8)).reshape(3, -1).T * 4.0 + (20, 0, 0))
    atoms.pbc = False
    calc = pooled(Toy, workers=2, dtype="float64")
    calc.get_forces(atoms)
    assert calc.report().imbalance == 2
    calc.reset()
    calc.get_forces(atoms)
    balanced = calc.report()
    first, second = (rank.edges + 16 * rank.owned for rank in balanced.ranks)  # an atom costs as much as 16 edges
    assert first == pytest.approx(second, rel=0.01)
    calc.reset()
    calc.get_forces(atoms)
    assert calc.report().rebuilds == balanced.rebuilds


def test_the_report(pooled):
    calc, atoms = pooled(workers=2, dtype="float32"), water(4)
    calc.get_forces(atoms)
    report = calc.report().to_dict()
    assert sum(rank["owned"] for rank in report["ranks"]) == len(atoms)
    assert sum(rank["edges"] for rank in report["ranks"]) == len(brute_force_edges(atoms, 5.0)[0])
    ghosts = sum(rank["ghosts"] for rank in report["ranks"])
    # For each ghost: 480 features there and back in four layers, then a position, a force and a virial.
    assert sum(rank["bytes_exchanged"] for rank in report["ranks"]) == ghosts * (2 * 4 * 480 * 4 + (3 + 9) * 8)
    for rank in report["ranks"]:
        assert rank["peak_memory"] > 1e8
        assert all(rank["seconds"][phase] > 0 for phase in ("neighbours", "kernels", "dense", "exchange", "waiting"))
    title, header, *rows = str(calc.report()).splitlines()
    assert f"rebuilds {report['rebuilds']}" in title and "ghosts" in header and len(rows) == 2
