"""The heat flux that the ranks record."""

import os
import signal

import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms
from numpy.testing import assert_allclose, assert_array_equal

from gpcalc import CheckpointedRun, GPCalculator, GPCalcWarning, InputError, thermal_conductivity
from tests.backends.gpu.steps import network, path_of
from tests.dynamics.systems import dynamics, fluid, motion
from tests.helpers import pids, slow
from tests.toy_models import Toy

DAMPING = 200 * units.fs


def mixture(calc):
    atoms = fluid(calc, counts=(3, 2, 2), kelvin=300)
    atoms.set_cell(1.2 * atoms.cell.array, scale_atoms=True)
    atoms.numbers = np.resize(network("mace").elements[:2], len(atoms))
    return atoms


@pytest.fixture(scope="module")
def calc():
    with GPCalculator(path_of("mace"), workers=2, threads=1, dtype="float64") as calc:
        yield calc


@pytest.mark.parametrize("ensemble", ["bussi", slow("npt"), slow("langevin")])
def test_the_samples_are_the_calculators_and_leave_the_run_alone(calc, ensemble):
    atoms, unobserved, unsampled = mixture(calc), mixture(calc), mixture(calc)
    if ensemble == "langevin":
        for copy in (atoms, unobserved, unsampled):
            copy.set_constraint(FixAtoms([0]))
    frames = []
    md = dynamics(atoms, ensemble, damping=DAMPING, heat_flux_interval=3)
    md.attach(lambda: frames.append(atoms.copy()), interval=3)
    md.run(7)
    md.run(5)
    found = md.get_heat_flux()
    assert found.times == pytest.approx(md.dt * np.arange(0, 13, 3))
    for index, frame in enumerate(frames):
        assert_allclose(found.total[index], calc.get_property("heat_flux", frame), rtol=1e-6)
        assert_allclose(found.potential[index], calc.get_property("heat_flux_potential", frame), rtol=1e-6)
        assert found.volumes[index] == pytest.approx(frame.get_volume())
        assert found.temperatures[index] == pytest.approx(frame.get_temperature())
        for symbol, current in found.currents.items():
            assert_allclose(current[index], frame.get_velocities()[frame.symbols == symbol].sum(axis=0), atol=1e-12)

    in_one_go = dynamics(unobserved, ensemble, damping=DAMPING, heat_flux_interval=3)
    in_one_go.run(12)
    assert_array_equal(in_one_go.get_heat_flux().total, found.total)
    dynamics(unsampled, ensemble, damping=DAMPING).run(12)
    assert_array_equal(motion(unsampled), motion(atoms))
    md.dt = 3 * units.fs
    with pytest.raises(InputError, match="time step cannot change"):
        md.run(1)


def test_no_sample_is_lost_or_repeated_by_a_resume_or_a_lost_rank(calc, tmp_path):
    whole = dynamics(mixture(calc), "nve", heat_flux_interval=2)
    whole.run(12)
    CheckpointedRun(dynamics(mixture(calc), "nve", heat_flux_interval=2), tmp_path).run(4)
    resumed = dynamics(mixture(calc), "nve", heat_flux_interval=2)
    resumed.attach(lambda: os.kill(pids(calc)[0], signal.SIGKILL), interval=-8)
    with pytest.warns(GPCalcWarning, match="replaced"):
        CheckpointedRun(resumed, tmp_path, resume=True).run(12)
    assert_array_equal(resumed.get_heat_flux().total, whole.get_heat_flux().total)
    with pytest.raises(InputError, match="heat_flux_interval=2, not 0"):
        CheckpointedRun(dynamics(mixture(calc), "nve"), tmp_path, resume=True)
    with pytest.raises(InputError, match="repeats another run"):
        thermal_conductivity([tmp_path, whole])


def test_a_model_with_no_flux_is_refused_before_the_first_step(pooled):
    md = dynamics(fluid(pooled(Toy, workers=1, dtype="float64")), "nve", heat_flux_interval=5)
    with pytest.raises(InputError, match="no exact heat flux for Toy"):
        md.run(10)
    assert md.nsteps == 0
    with pytest.raises(InputError, match="no heat flux has been recorded"):
        md.get_heat_flux()
