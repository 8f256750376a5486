"""CheckpointedRun with gpcalc's own Dynamics, on the toy model."""

import itertools
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms
from ase.md.velocitydistribution import Stationary

from gpcalc import CheckpointedRun, Dynamics, ExplosionError, GPCalcWarning, InputError
from gpcalc.pool.jobs.advance import Journey
from gpcalc.runs.checkpoint import Checkpoint
from tests.dynamics.systems import ENSEMBLES, dynamics, fluid, motion
from tests.runs.test_log import EVERY_STEP, assert_describes_the_frames, rows_in
from tests.runs.test_run import steps_in
from tests.runs.test_safety import contents
from tests.toy_models import Toy


@pytest.fixture
def make(pooled):
    def make(name="langevin", **arguments):
        atoms = fluid(pooled(Toy, workers=1, dtype="float64"), counts=(3, 2, 2))
        Stationary(atoms)
        return dynamics(atoms, name, **{"msd_interval": 1, "rdf_interval": 2, "rdf_cutoff": 4} | arguments)

    return make


def assert_is_unbroken(resumed, plain):
    plain.run(resumed.nsteps)
    np.testing.assert_array_equal(motion(resumed.atoms), motion(plain.atoms))
    np.testing.assert_array_equal(resumed.get_msd()["O"], plain.get_msd()["O"])
    np.testing.assert_array_equal(resumed.get_rdf()["C", "O"], plain.get_rdf()["C", "O"])


@pytest.mark.parametrize("name", ENSEMBLES)
def test_a_resumed_run_has_the_bits_and_the_statistics_of_a_plain_one(tmp_path, make, name):
    CheckpointedRun(make(name), tmp_path, **EVERY_STEP).run(10)
    resumed = make(name, seed=None)  # it takes the stored one
    CheckpointedRun(resumed, tmp_path, resume=True, **EVERY_STEP).run(19)
    assert_is_unbroken(resumed, make(name))
    assert steps_in(tmp_path) == ([*range(20)],) * 2
    assert_describes_the_frames(tmp_path)
    rows = rows_in(tmp_path)
    assert np.ptp(rows["conserved_eV"]) < 0.05 * np.ptp(rows["kinetic_eV"])


def test_a_ramp_keeps_the_length_that_it_began_with(tmp_path, make):
    broken = make(temperature_K=[300, 3000])
    broken.attach(lambda: 1 / 0, interval=-4)
    with pytest.raises(ZeroDivisionError):
        CheckpointedRun(broken, tmp_path, **EVERY_STEP).run(8)
    resumed = make(temperature_K=[300, 3000])
    CheckpointedRun(resumed, tmp_path, resume=True, **EVERY_STEP).run(12)
    assert_is_unbroken(resumed, make(temperature_K=[300, 3000], ramp_steps=8))
    assert steps_in(tmp_path) == ([*range(13)],) * 2


def test_the_ranks_stop_only_for_frames_and_rows(tmp_path, make, monkeypatch):
    go, stopped_at = Journey.run, []
    monkeypatch.setattr(Journey, "run", lambda self, step, *rest: (stopped_at.append(step), go(self, step, *rest)))
    CheckpointedRun(make(), tmp_path, frame_interval=12, log_interval=10).run(27)
    assert stopped_at == [0, 10, 12, 20, 24, 27] and steps_in(tmp_path) == ([0, 12, 24], [0, 10, 20])


def test_a_kill_at_any_moment(tmp_path, make, monkeypatch):
    """The directory is copied before each rename and cut. With no time between checkpoints, each step has one."""
    folder, copies = tmp_path / "run", (tmp_path / str(n) for n in itertools.count())

    def watched(call, *arguments):
        shutil.copytree(folder, next(copies))
        call(*arguments)

    for name in ("truncate", "replace"):
        monkeypatch.setattr(os, name, partial(watched, getattr(os, name)))
    CheckpointedRun(make(), folder, frame_interval=2, log_interval=2, checkpoint_seconds=0).run(3)
    monkeypatch.undo()
    starts = set()
    for copy in tmp_path.glob("[0-9]*"):
        resumed = make()
        run = CheckpointedRun(resumed, copy, resume=True, frame_interval=2, log_interval=2)
        starts.add(resumed.nsteps)
        run.run(4)
        assert_is_unbroken(resumed, make())
        assert steps_in(copy) == ([0, 2, 4],) * 2
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_before_a_step_is_recorded(tmp_path, make, capsys, number, raised):
    md = make()
    md.attach(signal.raise_signal, -3, number)
    with pytest.raises(raised):
        CheckpointedRun(md, tmp_path, **EVERY_STEP).run(6)
    assert f"step 3 is saved in {tmp_path}" in capsys.readouterr().err
    resumed = make()
    CheckpointedRun(resumed, tmp_path, resume=True, **EVERY_STEP).run(6)
    assert_is_unbroken(resumed, make())
    assert steps_in(tmp_path) == ([*range(7)],) * 2


def test_an_explosion_keeps_the_last_good_step_and_one_at_the_start_replaces_nothing(tmp_path, make):
    md = make("nve", msd_interval=0)
    md.dt = 50 * units.fs
    with pytest.raises(ExplosionError):
        CheckpointedRun(md, tmp_path).run(500)
    stored = Checkpoint.load(tmp_path)
    assert 0 < md.nsteps == stored.header["step"] and stored.atoms() == md.atoms

    before, hopeless = contents(tmp_path), make()
    hopeless.atoms.numbers[0] = 100
    with pytest.raises(InputError, match="Fm"):
        CheckpointedRun(hopeless, tmp_path, overwrite=True).run(5)
    assert contents(tmp_path) == before


def test_a_resume_with_other_arguments_is_refused_and_leaves_the_atoms(tmp_path, make):
    class Mine(Dynamics):
        pass

    CheckpointedRun(make(), tmp_path).run(2)
    pinned = make()
    pinned.atoms.set_constraint(FixAtoms([0]))
    for md, message in [
        (make(temperature_K=500), r"temperature_K=\[900.0\], not \[500.0\]"),
        (make("bussi"), "thermostat='langevin', not 'bussi'"),
        (make(msd_interval=0), "msd_interval=1, not 0"),
        (make(seed=6), "seed was 5, not 6"),
        (pinned, "constraints='none'"),
        (Mine(make().atoms, 1, ensemble="nve"), "Mine cannot be checkpointed"),
    ]:
        before = motion(md.atoms)
        with pytest.raises(InputError, match=message):
            CheckpointedRun(md, tmp_path, resume=True)
        assert md.nsteps == 0 and np.array_equal(motion(md.atoms), before)


@pytest.mark.filterwarnings("error::gpcalc.GPCalcWarning")
def test_a_drift_is_named_unless_the_thermostat_damps_it(tmp_path, make):
    langevin, bussi = make(), make("bussi")
    for md in (langevin, bussi):
        md.atoms.set_velocities(md.atoms.get_velocities() + 0.01)
    CheckpointedRun(langevin, tmp_path / "langevin").run(1)
    with pytest.warns(GPCalcWarning, match="Dynamics keeps that drift"):
        CheckpointedRun(bussi, tmp_path / "bussi").run(1)
