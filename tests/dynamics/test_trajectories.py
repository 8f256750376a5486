"""Trajectories against those of ASE's own integrators, and against each other on different numbers of ranks."""

import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms, FixCartesian, FixCom
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from tests.dynamics.systems import DAMPING, TIMESTEP, dynamics, fluid, motion
from tests.helpers import slow
from tests.toy_models import Toy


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
        ("nve", 1),
        ("nose-hoover", 1),
        ("npt", 1),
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
