"""A run loses nothing to other jobs, damage or signals, and warns of what its integrator would get wrong."""

import os
import signal
import zipfile

import ase
import numpy as np
import pytest
from ase.constraints import FixAtoms

from benchmarks.structures import heat
from gpcalc import CheckpointedRun, GPCalcWarning, InputError
from tests.helpers import copper
from tests.runs.test_run import assert_goes_on, make, steps_in

EVERY_STEP = {"frame_interval": 1, "log_interval": 1}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[a-z]*")}


@pytest.mark.parametrize("has_a_run", [False, True])
@pytest.mark.parametrize("mode", ["resume", "overwrite"])
def test_a_job_that_is_slow_to_start_leaves_a_newer_jobs_work_alone(tmp_path, mode, has_a_run):
    if has_a_run:
        CheckpointedRun(make(), tmp_path, **EVERY_STEP).run(2)
    slow = CheckpointedRun(make(), tmp_path, **{mode: True}, **EVERY_STEP)
    CheckpointedRun(make(), tmp_path, resume=True, **EVERY_STEP).run(6)
    with pytest.raises(InputError, match="another job has written"):
        slow.run(4)
    assert steps_in(tmp_path) == ([*range(7)],) * 2


@pytest.mark.parametrize("name", ["checkpoint.npz", "trajectory.traj", "log.csv"])
def test_a_flipped_bit_is_refused_or_harmless(tmp_path, name):
    run = CheckpointedRun(make(), tmp_path, **EVERY_STEP)
    for steps in (1, 3):
        run.run(steps)
    whole, rng, refused = contents(tmp_path), np.random.default_rng(0), 0
    size = len(whole[name])
    for place in [*rng.integers(size, size=40), *rng.integers(size - 400, size, 40)]:  # an archive's list is last
        damaged = bytearray(whole[name])
        damaged[place] ^= 1 << rng.integers(8)
        for other, content in (whole | {name: damaged}).items():
            (tmp_path / other).write_bytes(content)
        try:
            CheckpointedRun(make(), tmp_path, resume=True)
        except InputError as error:
            assert name in str(error) and contents(tmp_path) == whole | {name: damaged}
            refused += 1
        else:
            assert_goes_on(tmp_path, steps=4)
    assert refused > 30


@pytest.mark.parametrize("name", ["trajectory.traj", "log.csv"])
def test_a_run_goes_on_once_a_damaged_output_is_set_aside(tmp_path, name):
    CheckpointedRun(make(), tmp_path, **EVERY_STEP).run(2)
    (tmp_path / name).write_bytes(bytes(10**5))
    with pytest.raises(InputError, match=f"is damaged.*{name}.damaged"):
        CheckpointedRun(make(), tmp_path, resume=True)
    (tmp_path / name).rename(tmp_path / f"{name}.damaged")
    with pytest.warns(GPCalcWarning, match="set aside"):
        CheckpointedRun(make(), tmp_path, resume=True, **EVERY_STEP).run(4)
    CheckpointedRun(make(), tmp_path, resume=True, **EVERY_STEP).run(5)
    assert sorted(steps_in(tmp_path)) == [[*range(6)], [3, 4, 5]]


def test_an_output_that_is_removed_during_the_run(tmp_path):
    dynamics = make()
    dynamics.attach((tmp_path / "log.csv").unlink, interval=-3)
    with pytest.raises(InputError, match=r"log\.csv was changed or removed during the run"):
        CheckpointedRun(dynamics, tmp_path, **EVERY_STEP).run(6)
    (tmp_path / "log.csv.damaged").touch()
    with pytest.warns(GPCalcWarning, match="begins after step 2"):
        CheckpointedRun(make(), tmp_path, resume=True)


@pytest.mark.parametrize("save", [1, 3, 7])  # the first, one on the way, and the last
@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_during_a_save(tmp_path, monkeypatch, capsys, save, number, raised):
    opening, saves = zipfile.ZipFile.open, []

    def signal_with_a_member_open(archive, name, mode="r", **options):
        member = opening(archive, name, mode, **options)
        saves.extend([name] * (name == "positions.npy" and mode == "w"))
        if len(saves) == save:
            os.kill(os.getpid(), number)
        return member

    monkeypatch.setattr(zipfile.ZipFile, "open", signal_with_a_member_open)
    dynamics = make()
    with pytest.raises(raised):
        CheckpointedRun(dynamics, tmp_path, checkpoint_seconds=0, **EVERY_STEP).run(4)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    monkeypatch.undo()
    assert dynamics.nsteps == {1: 0, 3: 1, 7: 4}[save]
    assert f"step {dynamics.nsteps} is saved in {tmp_path}. To go on" in capsys.readouterr().err
    assert_goes_on(tmp_path)


def test_fewer_steps_than_are_done_and_a_drift_are_named(tmp_path):
    run = CheckpointedRun(make("VelocityVerlet", atoms=heat(copper(1), 300)), tmp_path)
    with pytest.warns(GPCalcWarning, match="centre of mass moves at 0.274 Å/ps"):
        run.run(3)
    with pytest.warns(GPCalcWarning, match=r"already at step 3, so run\(2\) makes none"):
        run.run(2)


def test_fixed_atoms_under_an_old_nose_hoover_chain(tmp_path, monkeypatch):
    atoms = heat(copper(1), 300)
    atoms.set_constraint(FixAtoms([0, 1]))
    monkeypatch.setattr(ase, "__version__", "3.29.0")
    with pytest.raises(InputError, match=r"wrong temperature: upgrade to ASE 3\.30"):
        CheckpointedRun(make("NoseHooverChainNVT", atoms=atoms), tmp_path)
    CheckpointedRun(make("Bussi", atoms=atoms), tmp_path).run(1)
