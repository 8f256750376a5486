"""LAMMPS gets the results of a many-body model, and moves the atoms as ASE does."""

import numpy as np
import pytest
from ase import units
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import LBFGS
from numpy.testing import assert_allclose

from gpcalc import GPCalcWarning, InputError, attach_lammps
from tests.coupling.inputs import atoms_of, crystal, per_atom
from tests.coupling.pairs import ELEMENTS
from tests.toy_models import Toy, dense_toy_results

pytestmark = pytest.mark.slow

BAR = 1.6021765e6  # in an eV/Å³, as LAMMPS rounds it
CARBIDE = """
units metal
atom_modify sort 5 2.0
lattice diamond 4.38
region box prism 0 2 0 2 0 1 0 0 0
create_box 2 box
create_atoms 1 box basis 5 2 basis 6 2 basis 7 2 basis 8 2
mass 1 28.085
mass 2 12.011
displace_atoms all random 0.05 0.05 0.05 1 units box
change_box all xy final 0.2 xz final -0.1 yz final 0.15 remap units box
velocity all create 900 2
"""


@pytest.fixture
def toy(new_lammps, pooled):
    lammps = new_lammps()
    attach_lammps(lammps, pooled(Toy, workers=2, dtype="float64"), ELEMENTS)
    return lammps


@pytest.fixture
def carbide(new_lammps, pooled):
    """A LAMMPS with silicon carbide and SevenNet-0, and the same atoms in ASE."""
    lammps = new_lammps()
    lammps.commands_string(CARBIDE)
    attach_lammps(lammps, pooled(workers=1, dtype="float64"), ["Si", "C"])
    atoms = atoms_of(lammps, ["Si", "C"])
    atoms.set_velocities(per_atom(lammps, "v") / (1000 * units.fs))
    atoms.calc = pooled(workers=1, dtype="float64")
    return lammps, atoms


@pytest.mark.parametrize("boundary", ["p p p", "p p f"])
def test_every_property_is_that_of_brute_force(boundary, toy):
    toy.commands_string(crystal(boundary=boundary, tilts="0.4 0 0", lattice=3.9))
    toy.commands_string("""
        compute energies all pe/atom
        compute stresses all stress/atom NULL virial
        compute virial all pressure NULL virial
        thermo_style custom pe c_virial[*]
        run 0
    """)
    atoms = atoms_of(toy, ELEMENTS)
    expected = dense_toy_results(atoms)
    order = [0, 1, 2, 5, 4, 3]
    energy, *pressure = toy.last_thermo().values()
    assert energy == pytest.approx(expected["energy"], abs=1e-9)
    assert_allclose(per_atom(toy, "f"), expected["forces"], atol=1e-10)
    assert_allclose(per_atom(toy, "c_energies"), expected["energies"], atol=1e-10)
    assert_allclose(np.array(pressure) / BAR, -expected["stress"][order], atol=1e-12)
    assert_allclose(per_atom(toy, "c_stresses") / BAR / atoms.cell.volume, expected["stresses"][:, order], atol=1e-12)


def test_nve_follows_ase(carbide):
    lammps, atoms = carbide
    start = atoms.positions.copy()
    lammps.commands_string("fix move all nve\nthermo_style custom pe\nrun 40")
    VelocityVerlet(atoms, timestep=units.fs).run(40)
    assert abs(atoms.positions - start).max() > 0.1
    apart = atoms.cell.scaled_positions(per_atom(lammps, "x") - atoms.positions)
    assert abs(atoms.cell.cartesian_positions(apart - apart.round())).max() < 1e-6  # their constants differ by 1e-7
    assert lammps.get_thermo("pe") == pytest.approx(atoms.get_potential_energy(), abs=1e-5)


def test_npt_conserves_its_energy_while_the_box_moves(carbide):
    """The barostat's work is that of the virial, so a wrong virial would show in the conserved energy."""
    lammps, _ = carbide
    lammps.commands_string("""
        timestep 0.0005
        fix move all npt temp 900 900 0.1 tri 3e5 3e5 0.2
        thermo_style custom pe vol econserve
        run 0
    """)
    before = lammps.last_thermo()
    lammps.command("run 80")
    after = lammps.last_thermo()
    assert 3e5 / BAR * (before["Volume"] - after["Volume"]) > 2
    assert after["Econserve"] == pytest.approx(before["Econserve"], abs=0.02)


def test_minimize_finds_the_minimum_of_ase(carbide):
    lammps, atoms = carbide
    lammps.commands_string("fix relax all box/relax tri 0 vmax 0.01 nreset 20\nminimize 0 1e-3 300 600")
    LBFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3)
    assert lammps.get_thermo("pe") == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
    assert atoms_of(lammps, ["Si", "C"]).cell.cellpar() == pytest.approx(atoms.cell.cellpar(), abs=0.01)


def test_sorting_does_not_rebuild_the_lists(new_lammps, pairs):
    lammps = new_lammps()
    attach_lammps(lammps, pairs, ELEMENTS)
    lammps.commands_string(crystal() + "atom_modify sort 0 0\nrun 0")
    order, rebuilds = lammps.numpy.extract_atom("id")[:108].copy(), pairs.report().rebuilds
    lammps.commands_string("atom_modify sort 1 2.0\nrun 0")
    assert (lammps.numpy.extract_atom("id")[:108] != order).any() and pairs.report().rebuilds == rebuilds


def test_variables_give_the_charge_and_the_spin(toy):
    """Toy adds the charge to its energy, and reads no spin."""
    toy.commands_string(crystal() + "run 0")
    neutral = toy.get_thermo("pe")
    toy.commands_string("variable gpcalc_charge equal -2\nrun 0")
    assert toy.get_thermo("pe") == pytest.approx(neutral - 2)
    with pytest.warns(GPCalcWarning, match="does not read a spin"):
        toy.commands_string("variable gpcalc_spin index 3\nrun 0")
    with pytest.raises(InputError, match=r"gpcalc_charge must be a whole number, but is 0\.5"):
        toy.commands_string("variable gpcalc_charge equal 0.5\nrun 0")


def test_another_calculator_takes_the_place_of_the_first(attached, pooled):
    attached.commands_string(crystal(lattice=4.6) + "fix move all npt temp 60 60 1 iso 0 0 1\nrun 0")
    attach_lammps(attached, pooled(Toy, workers=2, dtype="float64"), ["Ar", "Rb"])
    attached.command("run 0")
    assert attached.get_thermo("pe") == pytest.approx(dense_toy_results(atoms_of(attached, ["Ar", "Rb"]))["energy"])
