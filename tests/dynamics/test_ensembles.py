"""The distributions that the thermostats and the barostat sample, against their formulas.

That takes many steps, so most cases drive the integrator in this process, with forces from NumPy.
"""

import numpy as np
import pytest
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian, FixCom

from benchmarks.structures import heat
from gpcalc import Dynamics
from gpcalc.motion.integrator import Integrator
from tests.dynamics.systems import fluid
from tests.toy_models import Toy

pytestmark = pytest.mark.slow

KELVIN = 1000
THERMAL_ENERGY = units.kB * KELVIN
BLOCKS = 20


def states(md, forces_at, steps):
    course = md._current()
    common = course.point.common
    integrator = Integrator(course.recipe, course.cast.system, course.cast.bodies)
    flight = integrator.start(0, common.cell, md.atoms.get_positions(), md.atoms.get_momenta(), common.bath)
    for step in range(steps):
        half_kick = integrator.half_kick(forces_at(flight.positions))
        if step > 0:
            integrator.arrive(flight, half_kick)
        reading = integrator.measure(flight, half_kick, flight.positions, potential=0.0, virial=np.zeros(6))
        state = integrator.finish(flight, half_kick, reading)
        yield state
        flight = integrator.depart(state)


def stiffening_springs(positions):
    """Every pair attracts with the cube of its distance, which is chaotic."""
    vectors = positions[None] - positions[:, None]
    return 0.1 * (vectors * np.square(vectors).sum(axis=2, keepdims=True)).sum(axis=1)


def assert_is_gamma(samples, shape, largest_errors=(0.02, 0.07)):
    """The mean and the variance are both `shape`, within four standard errors that are small enough to matter."""
    blocks = np.reshape(samples[-(len(samples) // (BLOCKS + 1)) * BLOCKS :], (BLOCKS, -1))
    means_and_variances = blocks.mean(axis=1), np.square(blocks - shape).mean(axis=1)
    for estimates, largest_error in zip(means_and_variances, largest_errors, strict=True):
        error = estimates.std(ddof=1) / np.sqrt(BLOCKS)
        assert error < largest_error * shape
        assert estimates.mean() == pytest.approx(shape, abs=4 * error)


OVERLAPPING = [FixAtoms([0, 1]), FixCartesian([1, 2], mask=(True, False, True))]


@pytest.mark.parametrize(
    ("thermostat", "constraints", "freedom"),
    [
        ("langevin", [], 15),
        ("langevin", [FixCom()], 12),
        ("langevin", [*OVERLAPPING, FixCom()], 4),
        ("bussi", [FixCom()], 12),
        ("bussi", OVERLAPPING, 7),
        ("bussi", [FixCartesian(range(5), mask=(True, False, False)), FixCom()], 8),
        ("nose-hoover", [FixCom()], 12),
        ("nose-hoover", OVERLAPPING, 7),
        ("nose-hoover", [FixAtoms([0, 3]), FixCom()], 6),
    ],
)
def test_the_kinetic_energy_is_canonical(thermostat, constraints, freedom):
    """With so few atoms, one degree of freedom more or less would move the mean by over 6%."""
    positions = np.random.default_rng(0).normal(0, 0.5, (5, 3))
    atoms = heat(Atoms("H5", positions, masses=[5, 9, 14, 20, 7], constraint=constraints), KELVIN)
    md = Dynamics(atoms, 4 * units.fs, temperature_K=KELVIN, thermostat=thermostat, damping=30 * units.fs, seed=0)
    per_mass = 1 / atoms.get_masses()[:, None]
    samples = [np.sum(state.momenta**2 * per_mass) / 2 for state in states(md, stiffening_springs, 40_000)]
    assert_is_gamma(np.array(samples) / THERMAL_ENERGY, shape=freedom / 2)


@pytest.mark.parametrize("constraints", [[], [FixCom()]])
def test_an_ideal_gas_has_its_distribution_of_volumes(constraints):
    """The chance of a volume V is proportional to V^N exp(-PV / kT). A fixed centre of mass takes one from N."""
    atoms = heat(Atoms("Ar5", np.random.default_rng(0).uniform(0, 40, (5, 3)), cell=[40] * 3, pbc=True), KELVIN)
    atoms.set_constraint(constraints)
    pressure = 6 * THERMAL_ENERGY / 40**3
    targets = {"temperature_K": KELVIN, "pressure_GPa": pressure / units.GPa}
    md = Dynamics(atoms, 10 * units.fs, ensemble="npt", damping=30 * units.fs, **targets)
    volumes = [state.cell[0, 0] ** 3 for state in states(md, np.zeros_like, 50_000)]
    assert_is_gamma(np.array(volumes) * pressure / THERMAL_ENERGY, shape=5 + 1 - len(constraints))


@pytest.mark.filterwarnings("ignore:atoms .* apart")
@pytest.mark.parametrize("thermostat", ["langevin", "bussi", "nose-hoover"])
def test_on_two_ranks_with_fixed_atoms(pooled, thermostat):
    atoms = fluid(pooled(Toy, workers=2, dtype="float64"), counts=(4, 2, 2))
    atoms.set_constraint(FixAtoms(range(0, 16, 2)))
    md = Dynamics(atoms, 3 * units.fs, temperature_K=KELVIN, thermostat=thermostat, damping=10 * units.fs, seed=0)
    samples = []
    md.attach(lambda: samples.append(atoms.get_kinetic_energy() / THERMAL_ENERGY), interval=2)
    md.run(2000)
    assert_is_gamma(samples, shape=3 * 8 / 2, largest_errors=(0.03, 0.12))
