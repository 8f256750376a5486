"""`gpcalc.relax` finds the minima that ASE's optimiser finds, with no more evaluations."""

import itertools

import numpy as np
import pytest
import spglib
from ase import Atoms, units
from ase.build import bulk, fcc111, graphene, molecule
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixSymmetry
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

from benchmarks.structures import small_crystals, water
from gpcalc import GPCalculator, GPCalcWarning, InputError, evaluate, relax
from gpcalc.pool.jobs import relax as relax_job
from tests.helpers import copper, sheared
from tests.screening.samples import assert_as_the_calculator, assert_same_bits, assortment
from tests.toy_models import Attracting, Scripted

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING")


def by_ase(atoms, calc, fmax, cell=True, pressure=0):
    atoms = atoms.copy()
    atoms.calc = calc
    optimiser = LBFGS(FrechetCellFilter(atoms, scalar_pressure=pressure * units.GPa) if cell else atoms, logfile=None)
    assert optimiser.run(fmax, 300)
    return atoms, optimiser.nsteps


def space_group(atoms, tolerance):
    return spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), tolerance).number


@pytest.mark.parametrize("pressure", [0, 5])
def test_cells_against_ases_optimiser(pooled, pressure):
    calc = pooled(workers=2)
    structures = [atoms for atoms in small_crystals(24) if len(atoms) <= 6][:6]
    given = [atoms.copy() for atoms in structures]
    for found, atoms in zip(relax(calc, structures, fmax=0.005, cell=True, pressure_GPa=pressure), given, strict=True):
        expected, steps = by_ase(atoms, calc, 0.005, pressure=pressure)
        assert found.info["converged"] is True and 0 < found.info["steps"] <= steps
        assert found.get_volume() == pytest.approx(expected.get_volume(), rel=3e-3)
        work = pressure * units.GPa * (found.get_volume() - expected.get_volume())
        assert abs(found.get_potential_energy() - expected.get_potential_energy() + work) < 1e-4 * len(atoms)
        assert_as_the_calculator([found], [found.copy()], calc, 2e-5)
        assert by_ase(found, calc, 0.00502, pressure=pressure)[1] == 0
    assert structures == given


def test_held_atoms_stay_and_a_fixed_cell_too(pooled):
    calc = pooled(workers=2)
    slab = fcc111("Cu", (2, 1, 3), vacuum=6)
    slab.info = {}
    slab.rattle(0.05, seed=1)
    slab.set_constraint([FixAtoms([0, 1]), FixCartesian([5], mask=[True, False, False])])
    (found,) = relax(calc, [slab], fmax=0.002)
    expected, steps = by_ase(slab, calc, 0.002, cell=False)
    assert np.array_equal(found.cell, slab.cell) and np.array_equal(found.positions[:2], slab.positions[:2])
    assert found.positions[5, 0] == slab.positions[5, 0] and found.info["steps"] <= steps
    assert found.get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=2e-4)


def test_held_atoms_follow_the_cell_and_only_periodic_vectors_relax(pooled):
    crystal = sheared(copper(1))
    crystal.set_constraint(FixAtoms([0, 1]))
    sheet = graphene(a=2.6, vacuum=8)
    sheet.rotate(40, (1, 2, 0), rotate_cell=True)
    wire = Atoms("C2", [(0, 0, 0), (0, 0, 1.2)], cell=[0, 0, 2.8], pbc=[0, 0, 1])
    found = list(relax(pooled(workers=2), [crystal, sheet, wire, molecule("H2O")], cell=True, fmax=0.005))
    assert all(atoms.info["converged"] for atoms in found)
    scaled = [atoms.get_scaled_positions(wrap=False) for atoms in (found[0], crystal)]
    assert abs(scaled[0] - scaled[1])[:2].max() < 1e-12 < 1e-3 < abs(scaled[0] - scaled[1])[2:].max()
    assert abs(found[1].cell[2] - sheet.cell[2]).max() < 1e-9
    assert found[1].cell.lengths()[:2] == pytest.approx([2.467] * 2, abs=0.01)
    assert found[2].cell.lengths() == pytest.approx([0, 0, 2.57], abs=0.04) and not found[3].cell.any()


def test_symmetry_is_kept_on_request(pooled):
    """Body-centred silicon falls apart at the least noise."""
    calc = pooled(workers=2)
    atoms = bulk("Si", "bcc", a=3.2, cubic=True).repeat((2, 2, 1))
    atoms.rotate(25, (1, 2, 3), rotate_cell=True)
    atoms.rattle(0.001, seed=1)
    constrained = atoms.copy()
    constrained.set_constraint(FixSymmetry(constrained))
    (kept,) = relax(calc, [atoms], cell=True, symmetry=True, fmax=1e-4)
    also_kept, free = relax(calc, [constrained, atoms], cell=True, fmax=1e-4, steps=60)
    assert space_group(atoms, 1e-5) == 1 and space_group(kept, 1e-4) == space_group(also_kept, 1e-4) == 229
    assert kept.info["converged"] and free.get_potential_energy() < kept.get_potential_energy() - 0.1
    assert kept.get_volume() == pytest.approx(by_ase(constrained, calc, 1e-3)[0].get_volume(), rel=1e-3)


def test_the_way_depends_neither_on_the_batch_nor_on_how_the_work_is_cut_up(pooled, monkeypatch):
    structures = small_crystals(12)
    together = list(relax(pooled(workers=1), structures, cell=True))
    assert_same_bits([next(relax(pooled(workers=1), [atoms], cell=True)) for atoms in structures[:3]], together[:3])

    # Every request is one step long, and a graph holds two or three structures.
    monkeypatch.setattr(relax_job, "_SECONDS", 0)
    monkeypatch.setattr("gpcalc.pool.dealing._ATOMS_FOR_A_THREAD", 12)
    calc = pooled(workers=2)
    before = calc.report().steps
    assert_same_bits(list(relax(calc, structures, cell=True)), together)
    assert calc.report().steps - before == sum(atoms.info["steps"] + 1 for atoms in together)


def test_an_endless_input_is_read_only_so_far_past_a_slow_structure(pooled, monkeypatch):
    monkeypatch.setattr("gpcalc.pool.dealing._ATOMS_FOR_A_THREAD", 4)
    monkeypatch.setattr(relax_job, "_SECONDS", 0)
    read = itertools.count()
    quick = (Atoms("Cu") for _ in read)
    found = relax(pooled(workers=1), itertools.chain([molecule("H2O")], quick), fmax=1e-12, steps=100)
    assert next(found).info == {"converged": False, "steps": 100}
    assert 40 < next(read) <= 80  # the quick ones have taken each other's place
    assert [atoms.info["steps"] for atoms in itertools.islice(found, 150)] == [0] * 150


def test_a_large_structure_is_split_in_space_and_takes_the_same_way(pooled, monkeypatch):
    calc = pooled(workers=2, dtype="float64")
    atoms = sheared(copper(2))
    atoms.set_constraint(FixAtoms([3]))
    (whole,) = relax(calc, [atoms], cell=True, pressure_GPa=2)
    monkeypatch.setattr("gpcalc.pool.dealing.MOST_ATOMS_KEPT_WHOLE", 20)
    _, split, _ = relax(calc, [bulk("Si"), atoms, bulk("Cu")], cell=True, pressure_GPa=2)
    assert all(rank.ghosts for rank in calc.report().ranks)
    assert split.info == whole.info and abs(split.positions - whole.positions).max() < 1e-8


def test_uma_relaxes_several_compositions_at_once(uma_models):
    structures = [water(1, seed=0), molecule("OH"), water(1, seed=1), molecule("H2O"), Atoms("Og")]
    with GPCalculator(uma_models / "uma-1.1.pt", head="omat", workers=2, threads=1) as calc:
        *found, failed = relax(calc, structures, steps=3, fmax=1e-6)
        assert "element Og" in failed.info["error"] and all(atoms.info["steps"] == 3 for atoms in found)
        assert_as_the_calculator(found, [atoms.copy() for atoms in found], calc, 1e-4)
        assert_same_bits([next(relax(calc, [atoms], steps=3, fmax=1e-6)) for atoms in structures[:2]], found[:2])


@pytest.mark.parametrize("most_atoms", [500, 1])
def test_one_that_explodes_is_left_as_it_was(pooled, monkeypatch, most_atoms):
    monkeypatch.setattr("gpcalc.pool.dealing.MOST_ATOMS_KEPT_WHOLE", most_atoms)
    calc = pooled(Attracting, workers=2)
    pair = Atoms("H2", [(0, 0, 0), (2, 0, 0)], info={"converged": True, "steps": 4})
    apart = Atoms("H2", [(0, 0, 0), (9, 0, 0)], cell=[20, 20, 20], pbc=True)
    with pytest.warns() if most_atoms == 1 else np.errstate():
        fallen, fine = relax(calc, [pair, apart], cell=True)
    assert fallen.info.keys() == {"error"} and fallen.calc is None and np.array_equal(fallen.positions, pair.positions)
    assert "exploded at step 4: two atoms have fallen into each other" in fallen.info["error"]
    assert fine.info == {"converged": True, "steps": 0}
    (blown,) = relax(calc, [apart], cell=True, pressure_GPa=-1)
    assert "the cell has grown by a factor of 10" in blown.info["error"]


def constrained(atoms, constraint):
    atoms.set_constraint(constraint)
    return atoms


@pytest.mark.parametrize(
    ("atoms", "arguments", "message"),
    [
        (constrained(molecule("H2O"), FixBondLength(0, 1)), {}, "cannot keep this FixBondLength"),
        (constrained(molecule("H2O"), FixAtoms([7])), {}, "names an atom that does not exist"),
        (constrained(bulk("Si"), FixCartesian([0], [1, 0, 0])), {"cell": True}, "together with FixCartesian"),
        (graphene(), {"cell": True, "pressure_GPa": 1}, "a pressure needs a volume"),
        (molecule("H2O"), {"symmetry": True}, "periodic in two or three directions"),
        (bulk("Si").repeat(11), {"symmetry": True}, "up to 2,000 atoms"),
        (Atoms("Si2", cell=[3, 3, 3], pbc=True), {"symmetry": True}, "finds no space group"),
        (Atoms("Si", cell=[3, np.nan, 0], pbc=[1, 1, 0]), {"cell": True}, "cell vector 1 is NaN"),
        (Atoms("Si", cell=[3, np.nan, 3], pbc=True), {"cell": True, "symmetry": True}, "cell vector 1 is NaN"),
        (Atoms("Am"), {}, "does not know the element Am"),
        (Atoms(), {}, "no atoms"),
    ],
)
def test_a_structure_that_cannot_be_relaxed_gets_its_own_error(pooled, atoms, arguments, message):
    failed, other = relax(pooled(workers=2), [atoms, bulk("Si")], **arguments)
    assert message in failed.info["error"] and other.info["converged"]


def test_no_steps_is_an_evaluation(pooled):
    structures = small_crystals(3)
    found = list(relax(pooled(workers=2), structures, steps=0, cell=True))
    assert [(atoms.info.pop("steps"), atoms.info.pop("converged")) for atoms in found] == [(0, False)] * 3
    assert_same_bits(found, list(evaluate(pooled(workers=2), structures)))


def test_a_lost_rank_loses_no_structure(tmp_path):
    structures = assortment([6, 8], 6)
    with GPCalculator(Scripted(), workers=2, threads=1, dtype="float64") as calc:
        expected = [atoms.positions for atoms in relax(calc, structures, steps=8)]
        structures[0].info["script"] = (tmp_path, {4: ("signal", None, 9)})
        with pytest.warns(GPCalcWarning, match="killed by SIGKILL"):
            np.testing.assert_equal([atoms.positions for atoms in relax(calc, structures, steps=8)], expected)


@pytest.mark.parametrize(
    "arguments", [{"fmax": 0}, {"steps": -1}, {"steps": 1.5}, {"cell": "yes"}, {"symmetry": 1e-3}, {"pressure_GPa": 1}]
)
def test_bad_arguments_are_refused_at_the_call(arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))} (must|needs)"):
        relax(GPCalculator(), [], **arguments)
