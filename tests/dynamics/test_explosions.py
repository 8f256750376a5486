"""A run that goes wrong stops with the step and the atoms named. One that is only violent goes on."""

import re

import numpy as np
import pytest
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from benchmarks.structures import heat, water
from gpcalc import Dynamics, ExplosionError
from tests.dynamics.systems import assert_same_state, dynamics, fluid
from tests.helpers import pids, slow
from tests.toy_models import Nothing, Scripted, Toy, dense_toy_results

pytestmark = pytest.mark.filterwarnings("ignore:atoms .* apart")


def exploded(make, message):
    """Check that a run explodes, at the step that it names, and is left as a run that ends one step sooner."""
    md = make()
    calc = md.atoms.calc.start()
    ranks = pids(calc)
    with pytest.raises(ExplosionError, match=message) as caught:
        md.run(5000)
    assert re.match(rf"the run exploded at step {md.nsteps + 1}: .* left at step {md.nsteps}\.", str(caught.value))
    sooner = make()
    sooner.run(md.nsteps)
    assert_same_state(md, sooner)
    assert pids(calc) == ranks
    return md


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_a_time_step_that_is_too_long_for_one_light_atom(pooled, workers):
    def make():
        atoms = fluid(pooled(Toy, workers=workers, dtype="float64"))
        atoms.arrays["masses"][17] = 0.004
        atoms.arrays["momenta"][17] = 0
        return dynamics(atoms, "nve", msd_interval=1)

    md = exploded(make, r"atom 17 would move by up to \S+ Å in one step")
    assert_allclose(md.atoms.get_forces(), dense_toy_results(md.atoms)["forces"], atol=1e-10)
    with pytest.raises(ExplosionError):
        md.run(1)


@pytest.mark.slow
def test_water_with_sevennet_at_five_femtoseconds_and_then_at_half_of_one(pooled):
    def make():
        atoms = heat(water(3), 300)
        atoms.calc = pooled(workers=2)
        return Dynamics(atoms, 5 * units.fs, temperature_K=300, seed=0)

    md = exploded(make, r"atoms? \d+")
    assert md.nsteps < 30
    md.dt = 0.1 * units.fs
    md.run(5)


@pytest.mark.slow
def test_results_that_are_not_finite(pooled, tmp_path):
    atoms = fluid(pooled(Scripted, workers=2, dtype="float64"))
    atoms.info["script"] = str(tmp_path), {6: ("give_nan",)}
    md = dynamics(atoms, "nose-hoover")
    with pytest.raises(ExplosionError, match=r"at step 5: the energies or forces of atoms 0, .* are not finite"):
        md.run(10)
    assert md.nsteps == 4 and np.isfinite(atoms.get_forces()).all()


@pytest.mark.parametrize(("gap", "skin"), [slow(0.0, 0.6), slow(0.005, 0.6), slow(0.0, 0.0)])
def test_atoms_on_top_of_each_other(pooled, gap, skin):
    def make():
        atoms = Atoms("He3", [[9, 9, 9], [0, 0, 0], [4, gap, 0]], masses=[1, 1, 1])
        atoms.set_velocities(np.array([[0, 0, 0], [0.125, 0, 0], [-0.125, 0, 0]]) / units.fs)
        atoms.calc = pooled(Nothing, workers=2, dtype="float64", skin=skin)
        return Dynamics(atoms, units.fs, ensemble="nve", seed=0)

    assert exploded(make, "atoms 1 and 2 are (on top of each other|at the same point)").nsteps == 15


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Toy, {"pressure_GPa": 1e6}, "strained by over 10% in one step"),
        (Toy, {"damping": 1e-3 * units.fs}, "the thermostat or the barostat has run away"),
        slow(Nothing, {"pressure_GPa": 2000, "damping": 500 * units.fs}, "the cell has collapsed|neighbours within"),
        slow(Nothing, {"pressure_GPa": -1e-3, "temperature_K": 10}, "the cell has run away|strained by"),
    ],
)
def test_a_cell_or_a_bath_that_runs_away(pooled, model, arguments, message):
    exploded(lambda: dynamics(fluid(pooled(model, workers=1, dtype="float64"), (2, 2, 2)), "npt", **arguments), message)


def test_a_time_step_in_the_wrong_unit_leaves_the_atoms_as_they_were(pooled):
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
    start = atoms.copy()
    with pytest.raises(ExplosionError, match=r"cannot go on from step 0: atoms \d+, .* 1 fs is ase.units.fs"):
        Dynamics(atoms, 20, ensemble="nve").run(5)
    assert atoms == start and (atoms.get_momenta() == start.get_momenta()).all()


@pytest.mark.parametrize(("electronvolts", "kelvin"), [(2000, 300), slow(0, 100_000)])
def test_impacts_and_heat_are_no_explosion(pooled, electronvolts, kelvin):
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"), kelvin=kelvin)
    atoms.arrays["momenta"][0] += np.sqrt(2 * atoms.get_masses()[0] * electronvolts) * np.array([0.8, 0.48, 0.36])
    expected = atoms.copy()
    expected.calc = atoms.calc.share()
    timestep = 1.3 / np.linalg.norm(atoms.get_velocities(), axis=1).max()  # the fastest atom moves by 1.3 Å
    Dynamics(atoms, timestep, ensemble="nve").run(15)
    VelocityVerlet(expected, timestep).run(15)
    assert_allclose(atoms.positions, expected.positions, atol=1e-8)
