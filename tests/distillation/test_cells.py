"""A large structure gives small cells that are like it."""

from collections import Counter

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.constraints import FixAtoms
from ase.neighborlist import neighbor_list

from benchmarks.structures import argyrodite, silicon, water
from gpcalc.distillation.cells import cells_for
from tests.helpers import sheared


def cut(atoms, **options):
    cells, description = cells_for(atoms, 200, np.random.default_rng(0), **options)
    return cells, description.partition(":")[0]


def coordinations(atoms, cutoff):
    return Counter(np.bincount(neighbor_list("i", atoms, cutoff), minlength=len(atoms)).tolist())


def rattled(atoms, size=0.1):
    atoms.rattle(size, seed=1)
    atoms.wrap()
    return atoms


@pytest.mark.parametrize(
    ("atoms", "cutoff", "neighbours"),
    [
        (silicon(5), 3.0, 4),
        (rattled(bulk("Cu").repeat((11, 9, 7))), 3.1, 12),
        (rattled(bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(5)), {("Na", "Cl"): 3.4}, 6),
    ],
)
def test_a_crystal_gives_blocks_with_no_fault(atoms, cutoff, neighbours):
    cells, how = cut(atoms)
    assert how == "in blocks of its lattice"
    for cell in cells:
        assert 100 < len(cell) < 300 and coordinations(cell, cutoff).keys() == {neighbours}
        assert len(cell) / cell.cell.volume == pytest.approx(len(atoms) / atoms.cell.volume)


def test_a_random_alloy_keeps_its_lattice_and_a_lone_dopant_is_found():
    atoms = bulk("Cu", cubic=True).repeat(7)
    atoms.numbers = np.random.default_rng(0).choice([27, 28, 29], len(atoms))
    atoms.numbers[77] = 79
    cells, _ = cut(atoms)
    assert all(len(cell) < 300 and coordinations(cell, 3.0).keys() == {12} for cell in cells)
    assert 79 in cells[0].numbers


def test_a_conductor_keeps_its_anions_whole():
    cells, _ = cut(rattled(argyrodite().repeat(3), 0.05))
    for cell in cells:
        assert cell.get_chemical_formula(empirical=True) == "ClLi6PS5" and len(cell) < 300
        assert coordinations(cell, {("P", "S"): 2.4})[4] == cell.symbols.count("P")


def test_a_slab_keeps_its_thickness_its_fixed_layer_and_its_adsorbate():
    atoms = fcc111("Pt", (14, 14, 4), vacuum=8)
    add_adsorbate(atoms, molecule("CO"), 3.0, "ontop", offset=(5, 5))
    atoms.set_constraint(FixAtoms(mask=atoms.get_tags() == 4))
    cells, _ = cut(atoms)
    assert cells[0].symbols.count("C") == cells[0].symbols.count("O") == 1
    for cell in cells:
        metal = cell[cell.numbers == 78]
        assert coordinations(metal, 3.2) == {9: len(metal) // 2, 12: len(metal) // 2} and len(cell) < 300
        assert cell.positions[cell.constraints[0].index, 2] == pytest.approx([8] * (len(metal) // 4))


def mixture():
    """Molecules of water and a few of ammonia, off any lattice."""
    rng = np.random.default_rng(0)
    places = np.empty((0, 3))
    while len(places) < 500:
        place = rng.uniform(0, 30, 3)
        if np.linalg.norm((places - place + 15) % 30 - 15, axis=1).min(initial=9) > 3.2:
            places = np.vstack([places, place])
    atoms = Atoms(cell=[30] * 3, pbc=True)
    for index, place in enumerate(places):
        piece = molecule("NH3" if index % 10 == 0 else "H2O")
        piece.euler_rotate(*rng.uniform(0, 360, 3))
        piece.translate(place)
        atoms += piece
    atoms.wrap()
    return atoms


@pytest.mark.parametrize("atoms", [mixture(), sheared(water(8))], ids=["mixture", "grid"])
def test_a_liquid_keeps_its_molecules_density_and_composition(atoms):
    cells, _ = cut(atoms)
    closest = neighbor_list("d", atoms, {("H", "H"): 1.5}).min(initial=1.5)
    for cell in cells:
        bonds = coordinations(cell, {("O", "H"): 1.1, ("N", "H"): 1.1})
        assert bonds == Counter({1: cell.symbols.count("H"), 2: cell.symbols.count("O"), 3: cell.symbols.count("N")})
        assert neighbor_list("d", cell, {("H", "H"): 2.0}).min() > 0.9 * closest
        assert len(cell) / cell.cell.volume == pytest.approx(len(atoms) / atoms.cell.volume)
        assert cell.symbols.count("N") == pytest.approx(200 / len(atoms) * atoms.symbols.count("N"), abs=0.5)
        assert 150 < len(cell) < 260


def test_a_cell_is_cut_around_a_chosen_atom():
    atoms = mixture()
    atoms.set_masses(np.where(np.arange(len(atoms)) == 1000, 99, atoms.get_masses()))
    (cell,), _ = cut(atoms, around=1000)
    assert 99 in cell.get_masses() and len(cell) < 260


def test_what_cannot_be_cut_stays_as_it_is():
    cluster, droplet, charged = water(6), mixture(), water(6)
    cluster.pbc = False
    droplet.cell = [60, 30, 30]
    charged.info["charge"] = -1
    for atoms in (cluster, droplet, charged, molecule("C6H6"), water(4)):
        (cell,), how = cut(atoms)
        assert how.startswith("as it is") and np.array_equal(cell.positions, atoms.positions)


def test_a_tiny_cell_is_repeated_along_its_periodic_directions():
    (crystal,), how = cut(bulk("Si"))
    assert how == "repeated" and 64 <= len(crystal) <= 200 and coordinations(crystal, 3.0).keys() == {4}
    (slab,), _ = cut(fcc111("Pt", (1, 1, 3)))
    assert 64 <= len(slab) <= 200 and len(set(slab.positions[:, 2].round(6))) == 3
