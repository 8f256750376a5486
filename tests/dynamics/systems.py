"""Small systems for the tests of dynamics, and the ensembles that they run in."""

import numpy as np
from ase import Atoms, units
from numpy.testing import assert_array_equal

from benchmarks.structures import heat
from gpcalc import Dynamics
from tests.helpers import sheared

TIMESTEP = 2 * units.fs
DAMPING = 20 * units.fs
ENSEMBLES = {
    "nve": {"ensemble": "nve"},
    "langevin": {"temperature_K": 900},
    "bussi": {"temperature_K": 900, "thermostat": "bussi"},
    "nose-hoover": {"temperature_K": 900, "thermostat": "nose-hoover"},
    "npt": {"ensemble": "npt", "temperature_K": 900, "pressure_GPa": 3},
    "npt-anisotropic": {"ensemble": "npt", "temperature_K": 900, "pressure_GPa": 3, "anisotropic": True},
}


def fluid(calc, counts=(4, 3, 3), kelvin=1500):
    """Two elements with uneven masses in a skewed cell. They are soft spheres for the toy model, and soon mix."""
    rng = np.random.default_rng(0)
    grid = np.indices(counts).reshape(3, -1).T * 2.4
    atoms = Atoms(rng.choice([6, 8], len(grid)), grid + rng.normal(0, 0.1, grid.shape), cell=np.multiply(counts, 2.4))
    atoms.pbc = True
    atoms.set_masses(atoms.get_masses() * rng.uniform(0.3, 1.0, len(atoms)))
    atoms.calc = calc
    return heat(sheared(atoms), kelvin)


def dynamics(atoms, name, **arguments):
    return Dynamics(atoms, TIMESTEP, **{"damping": DAMPING, "seed": 5} | ENSEMBLES[name] | arguments)


def motion(atoms):
    """The cell, the positions and the momenta, as one array."""
    return np.concatenate([atoms.cell.array, atoms.positions, atoms.get_momenta()])


def assert_same_state(actual, expected):
    assert actual.nsteps == expected.nsteps
    assert_array_equal(motion(actual.atoms), motion(expected.atoms))
    assert actual.variables().keys() == expected.variables().keys()
    for name, array in expected.variables().items():
        assert_array_equal(actual.variables()[name], array, err_msg=name)
