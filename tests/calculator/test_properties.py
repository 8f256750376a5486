"""Random cells, periodicity, rank counts and sequences of edits, against brute force."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from ase import Atom, Atoms
from ase.build import bulk
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, brute_force_edges, results, slow
from tests.toy_models import CUTOFF, Toy, dense_toy_results


def random_atoms(rng):
    lengths = rng.uniform(2, 14, 3)
    cell = (np.diag(lengths) + np.tril(rng.uniform(-3, 3, (3, 3)), -1)) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    count, pbc = rng.integers(1, min(lengths.prod() / 12 + 3, 50)), rng.random(3) < 0.7
    atoms = Atoms(rng.choice([1, 6, 8], count), rng.uniform(-0.3, 1.3, (count, 3)) @ cell, cell=cell, pbc=pbc)
    if rng.random() < 0.3:
        atoms.cell[~pbc] = 0
    return atoms


def nudge(atoms, rng):
    atoms.positions += rng.normal(size=atoms.positions.shape) * rng.choice([0.01, 0.06, 0.1, 0.5])


def hop(atoms, rng):
    atoms.positions += (rng.integers(-3, 4, atoms.positions.shape) * atoms.pbc) @ atoms.cell


def strain(atoms, rng):
    deformation = np.eye(3) * rng.choice([0.93, 1, 1.03]) + rng.normal(size=(3, 3)) * rng.choice([0.002, 0.03])
    atoms.cell = atoms.cell @ deformation
    if rng.random() < 0.5:
        atoms.positions = atoms.positions @ deformation


def toggle_pbc(atoms, rng):
    axis = rng.integers(3)
    atoms.pbc[axis] = not atoms.pbc[axis] and atoms.cell[axis].any()


def change_element(atoms, rng):
    atoms.numbers[rng.integers(len(atoms))] = rng.integers(1, 30)


def reorder(atoms, rng):
    order = rng.permutation(len(atoms))
    atoms.positions, atoms.numbers = atoms.positions[order], atoms.numbers[order]


def add(atoms, rng):
    atoms.append(Atom("N", atoms.positions[0] + rng.normal(size=3) * 2))


def delete(atoms, rng):
    if len(atoms) > 1:
        del atoms[int(rng.integers(len(atoms)))]


def wrap(atoms, _):
    atoms.wrap()


EDITS = [nudge, nudge, hop, strain, strain, wrap, toggle_pbc, change_element, reorder, add, delete, "other system"]


def check_graphs(atoms, folder):
    dumps = [dict(np.load(path)) for path in Path(folder).iterdir()]
    edges = np.concatenate([dump["edges"] for dump in dumps])
    assert sorted(edges.tolist()) == sorted(brute_force_edges(atoms, CUTOFF)[0].tolist())
    assert sorted(np.concatenate([dump["ids"][: dump["owned"]] for dump in dumps])) == list(range(len(atoms)))
    assert all(len(set(dump["ids"])) == len(dump["ids"]) for dump in dumps), "a ghost appears twice"


@pytest.mark.filterwarnings("ignore:atoms .* apart")
@pytest.mark.parametrize(
    ("workers", "arguments"),
    [(1, {}), slow(2, {}), (3, {}), slow(5, {}), slow(3, {"partition": "index"})],
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), edits=st.lists(st.sampled_from(EDITS), min_size=2, max_size=8))
@example(seed=0, edits=EDITS)
def test_a_reused_calculator_has_the_right_edges_and_results(pooled, workers, arguments, seed, edits):
    rng = np.random.default_rng(seed)
    calc, atoms, other = pooled(Toy, workers=workers, dtype="float64", **arguments), *map(random_atoms, [rng, rng])
    with tempfile.TemporaryDirectory() as folder:
        for edit in [wrap, *edits]:
            if edit == "other system":
                atoms, other = other, atoms
            else:
                edit(atoms, rng)
            atoms.info["dump"] = folder
            assert_same(results(atoms, calc), dense_toy_results(atoms), tolerance=1e-8)
            check_graphs(atoms, folder)


def thin_skewed_atoms(rng):
    """A few atoms in a cell that is far thinner than a large skin."""
    cell = (np.diag(rng.uniform(2.2, 4, 3)) + np.tril(rng.uniform(-2, 2, (3, 3)), -1))[rng.permutation(3)]
    count = rng.integers(2, 4)
    return Atoms(rng.choice([1, 6, 8], count), rng.random((count, 3)) @ cell, cell=cell, pbc=rng.random(3) < 0.9)


def assert_right(atoms, calc):
    with tempfile.TemporaryDirectory() as folder:
        atoms.info["dump"] = folder
        assert_same(results(atoms, calc), dense_toy_results(atoms), tolerance=1e-8)
        check_graphs(atoms, folder)


@pytest.mark.filterwarnings("ignore:atoms .* apart")
@pytest.mark.parametrize(
    ("workers", "skin"),
    [(1, 4.5), slow(1, 3), slow(2, 10)],
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_a_skin_larger_than_the_cell(pooled, workers, skin, seed):
    rng = np.random.default_rng(seed)
    calc, atoms = pooled(Toy, workers=workers, dtype="float64", skin=skin), thin_skewed_atoms(rng)
    start = atoms.positions.copy()
    assert_right(atoms, calc)
    for _ in range(4):  # about half a cell vector is where the nearest image changes
        shares = rng.choice([-0.51, -0.5, -0.4, 0, 0.4, 0.5, 0.51], start.shape)
        atoms.positions = start + shares @ atoms.cell + rng.normal(size=3) * rng.choice([0, 0.1])
        assert_right(atoms, calc)


@pytest.mark.filterwarnings("ignore:atoms .* apart")
def test_primitive_silicon_with_a_large_skin(pooled):
    calc, atoms = pooled(Toy, workers=1, dtype="float64", skin=4.5), bulk("Si")
    assert_right(atoms, calc)
    atoms.positions += np.outer([1, -1], np.array([0.51, -0.4, -0.4]) @ atoms.cell)
    assert_right(atoms, calc)
