"""Trajectories against those of ASE's own integrators, and against each other on different numbers of ranks."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms, FixCartesian, FixCom
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from benchmarks.structures import heat
from gpcalc import Dynamics, GPCalculator
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.runs.ase_private import chains
from tests.dynamics.systems import DAMPING, ENSEMBLES, TIMESTEP, dynamics, fluid, motion
from tests.helpers import RELEASED, slow
from tests.toy_models import CUTOFF, Toy


def ase_integrator(atoms, name):
    if name == "nve":
        return VelocityVerlet(atoms, TIMESTEP)
    if name == "nose-hoover":
        return NoseHooverChainNVT(atoms, TIMESTEP, temperature_K=900, tdamp=DAMPING)
    kind = IsotropicMTKNPT if name == "npt" else MTKNPT
    return kind(atoms, TIMESTEP, temperature_K=900, pressure_au=3 * units.GPa, tdamp=DAMPING, pdamp=10 * DAMPING)


def assert_follows_ase(atoms, name, oracle_calc, steps=100):
    expected = atoms.copy()
    expected.calc = oracle_calc
    oracle = ase_integrator(expected, name)
    oracle.run(steps)
    md = dynamics(atoms, name)
    md.run(steps)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-8)
    conserved = expected.get_total_energy() if name == "nve" else oracle.get_conserved_energy()
    assert md.get_conserved_energy() == pytest.approx(conserved, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        slow("nve", 1),
        slow("nose-hoover", 1),
        slow("npt", 1),
        ("npt-anisotropic", 3),
        slow("nve", 3),
        slow("nose-hoover", 3),
        slow("npt", 3),
        slow("npt-anisotropic", 1),
    ],
)
def test_it_follows_ase(pooled, name, workers):
    calc = pooled(Toy, workers=workers, dtype="float64")
    atoms = fluid(calc)
    start = atoms.get_positions()
    assert_follows_ase(atoms, name, pooled(Toy, workers=1, dtype="float64"))
    assert abs(atoms.positions - start).max() > 2  # so the lists were rebuilt many times


CONSTRAINTS = {
    "atoms": [FixAtoms([0, 7, 20])],
    "cartesian": [FixCartesian([1, 2, 30], mask=(True, False, True)), FixAtoms([5])],
    "centre": [FixCom()],
}


@pytest.mark.parametrize(
    ("name", "constraints", "workers"),
    [
        slow("nve", "centre", 3),
        ("nose-hoover", "cartesian", 1),
        slow("nve", "atoms", 3),
        slow("nve", "cartesian", 1),
        slow("nose-hoover", "atoms", 3),
        slow("nose-hoover", "centre", 3),
    ],
)
def test_it_follows_ase_under_constraints(pooled, name, constraints, workers):
    atoms = fluid(pooled(Toy, workers=workers, dtype="float64"))
    atoms.set_constraint(CONSTRAINTS[constraints])
    atoms.set_momenta(atoms.get_momenta())
    assert_follows_ase(atoms, name, pooled(Toy, workers=1, dtype="float64"))


@pytest.mark.parametrize("name", [slow("langevin"), slow("bussi")])
def test_with_noise_one_rank_and_three_agree(pooled, name):
    def run(workers, seed):
        atoms = fluid(pooled(Toy, workers=workers, dtype="float64"))
        atoms.set_constraint([FixAtoms([3]), FixCom()])
        dynamics(atoms, name, seed=seed).run(100)
        return motion(atoms)

    alone = run(workers=1, seed=1)
    assert_allclose(run(workers=3, seed=1), alone, rtol=0, atol=1e-8)
    assert abs(run(workers=1, seed=2) - alone).max() > 0.1


@pytest.mark.parametrize("name", [slow("langevin"), slow("nve"), slow("bussi"), slow("nose-hoover")])
def test_constraints_that_overlap_all_hold(pooled, name):
    """The momenta that the atoms come with keep to none of them."""
    atoms = fluid(pooled(Toy, workers=3, dtype="float64"))
    atoms.set_constraint([FixCom(), FixAtoms([0, 9]), FixCartesian([9, 10, 11], mask=(False, False, True))])
    start = atoms.copy()
    dynamics(atoms, name).run(40)
    moves = atoms.positions - start.positions
    assert not moves[[0, 9]].any() and not moves[[10, 11], 2].any() and moves[[10, 11], :2].all()
    assert not atoms.get_momenta()[[0, 9]].any()
    assert_allclose(atoms.get_center_of_mass(), start.get_center_of_mass(), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_under_npt_a_fixed_centre_keeps_its_place_in_the_cell(pooled):
    atoms = fluid(pooled(Toy, workers=3, dtype="float64"))
    atoms.set_constraint(FixCom())
    start = atoms.copy()
    dynamics(atoms, "npt-anisotropic").run(30)
    assert abs(atoms.cell - start.cell).max() > 0.1
    assert_allclose(atoms.get_center_of_mass(scaled=True), start.get_center_of_mass(scaled=True), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "constraints", [[], [FixCom()], [FixCom(), FixAtoms(range(8))]], ids=["free", "centre", "both"]
)
@pytest.mark.parametrize("name", [slow(name) for name in ENSEMBLES])
def test_the_conserved_energy_errs_only_by_the_square_of_the_time_step(pooled, name, constraints):
    """Heat and the work of ramps are first-order terms, so any that was counted wrongly would show."""

    def error_and_change(timestep):
        atoms = fluid(pooled(Toy, workers=1, dtype="float64"), counts=(3, 3, 2))
        atoms.set_constraint(constraints[:1] if "npt" in name else constraints)
        ramps = {} if name == "nve" else {"temperature_K": [500, 4000]}
        ramps |= {"pressure_GPa": [3, 8]} if "npt" in name else {}
        md = Dynamics(atoms, timestep * units.fs, damping=DAMPING, seed=1, **ENSEMBLES[name] | ramps)
        energies = []
        md.attach(lambda: energies.append([md.get_conserved_energy(), atoms.get_kinetic_energy()]), round(4 / timestep))
        md.run(round(60 / timestep))
        return np.ptp(energies, axis=0)

    coarse, _ = error_and_change(1.0)
    fine, change = error_and_change(0.25)
    assert fine < coarse / 6 and fine < change / 1000


def test_ramps_give_the_targets_of_ases_integrators_step_by_step(pooled):
    """ASE keeps a chain's masses and its target in private attributes, which are all proportional to kT."""
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
    expected = atoms.copy()
    expected.calc = atoms.calc.share()
    oracle = ase_integrator(expected, "npt")
    first_values = {path: chains.read(oracle, path) for path in chains.NPT_FOLLOWS_TEMPERATURE}
    for step in range(40):
        for path, value in first_values.items():
            chains.write(oracle, path, value * np.interp(step, [0, 15, 30], [900, 2000, 500]) / 900)
        chains.write(oracle, chains.TARGET_PRESSURE, np.interp(step, [0, 30], [3, -1]) * units.GPa)
        oracle.step()

    md = dynamics(atoms, "npt", temperature_K=[900, 2000, 500], pressure_GPa=np.array([3, -1]))
    md.run(0)
    md.run(30)  # the first run that makes a step sets the length
    md.run(10)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-8)


def two_atoms(atoms):
    return atoms[:2]  # one of three ranks has none


def cluster(atoms):
    atoms.pbc = False
    atoms.cell = None
    return atoms


def slab(atoms):
    atoms.pbc = [True, False, True]
    atoms.cell[1] = 0
    return atoms


def thin(atoms):
    """Its atoms see their own images, and cross the cell many times."""
    atoms = atoms[:2]
    atoms.cell = [[2.6, 0, 0], [7.0, 2.5, 0], [0, 0.3, 4.9]]
    atoms.set_velocities([[0.6, 0.1, 0], [0.6, 0, 0.1]])
    return atoms


@pytest.mark.parametrize("shape", [slow(two_atoms), slow(cluster), slow(slab), slow(thin)])
def test_any_shape_of_structure(pooled, shape):
    atoms = shape(fluid(None))
    atoms.calc = pooled(Toy, workers=3, dtype="float64")
    assert_follows_ase(atoms, "nve", pooled(Toy, workers=1, dtype="float64"), steps=50)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{"skin": 0.0}, {"skin": 8.0}, {"partition": "index"}, {"dispersion": "pbe"}], ids=str
)
def test_any_arguments_of_the_calculator(arguments):
    with GPCalculator(Toy(), workers=2, threads=1, dtype="float64", **arguments) as calc:
        assert_follows_ase(fluid(calc), "npt-anisotropic", calc.share(), steps=30)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sevennet", "mace", "nequix"])
def test_the_fused_families(family):
    atoms = heat(ase.io.read(RELEASED / f"{family}.extxyz", 0), 900)
    with GPCalculator(RELEASED / f"{family}.safetensors", workers=2, threads=1, dtype="float64") as atoms.calc:
        assert_follows_ase(atoms, "nose-hoover", atoms.calc.share(), steps=20)


@pytest.mark.filterwarnings("ignore:atoms .* apart")
@pytest.mark.parametrize("name", ["npt-anisotropic", slow("langevin"), slow("bussi"), slow("nose-hoover"), slow("npt")])
def test_the_lists_hold_on_every_step_under_a_violent_bath(pooled, name):
    """No atom may have used up the skin, by the rule that the driver applies for ASE's integrators."""
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"), kelvin=10)
    atoms.set_constraint([FixCom()] if "npt" in name else [FixCom(), FixAtoms(range(12))])
    md = dynamics(atoms, name, temperature_K=6000, damping=8 * units.fs)
    references = set()
    for _ in md.irun(80):
        variables = md.variables()
        listed = Structure(atoms.numbers, variables["atom_listed_positions"], variables["listed_cell"], atoms.pbc)
        now = Structure(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
        assert Layout.plan(listed, CUTOFF, ranks=1, partition="index").holds_for(now, CUTOFF, skin=0.6)
        references.add(listed.positions.tobytes())
    assert 10 < len(references) < 60
