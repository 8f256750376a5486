"""CheckpointedRun, with ASE's EMT for speed."""

import itertools
import json
import os
import shutil
from functools import partial

import ase.io
import filelock
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.emt import EMT
from ase.md import andersen, bussi, langevin, nose_hoover_chain, nptberendsen, nvtberendsen, verlet
from ase.md.velocitydistribution import Stationary

from benchmarks.structures import heat
from gpcalc import CheckpointedRun, InputError
from gpcalc.runs.integrators import INTEGRATORS
from tests.helpers import copper

STEP, WARM = 4 * units.fs, {"temperature_K": 600}
CHAINS = WARM | {"pressure_au": 0.01, "tdamp": 5, "pdamp": 20}
MAKERS = {
    "VelocityVerlet": lambda a, _: verlet.VelocityVerlet(a, STEP),
    "Langevin": lambda a, rng: langevin.Langevin(a, STEP, friction=0.1, fixcm=False, rng=rng, **WARM),
    "Andersen": lambda a, rng: andersen.Andersen(a, STEP, andersen_prob=0.3, rng=rng, **WARM),
    "Bussi": lambda a, rng: bussi.Bussi(a, STEP, taut=5, rng=rng, **WARM),
    "NVTBerendsen": lambda a, _: nvtberendsen.NVTBerendsen(a, STEP, taut=5, **WARM),
    "NPTBerendsen": lambda a, _: nptberendsen.NPTBerendsen(a, STEP, pressure_au=0.01, compressibility_au=1, **WARM),
    "NoseHooverChainNVT": lambda a, _: nose_hoover_chain.NoseHooverChainNVT(a, STEP, tdamp=5, **WARM),
    "IsotropicMTKNPT": lambda a, _: nose_hoover_chain.IsotropicMTKNPT(a, STEP, **CHAINS),
    "MTKNPT": lambda a, _: nose_hoover_chain.MTKNPT(a, STEP, **CHAINS),
}


def make(name="Langevin", rng=None, atoms=None):
    if atoms is None:
        Stationary(atoms := heat(copper(1), 300))
    atoms.calc = EMT()
    return MAKERS[name](atoms, rng or np.random.default_rng(0))


def steps_in(folder):
    rows = np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1, usecols=0, ndmin=1).tolist()
    return [atoms.info["step"] for atoms in ase.io.read(folder / "trajectory.traj", ":")], rows


def assert_goes_on(folder, name="Langevin", steps=8, rng=np.random.default_rng):
    plain, resumed = make(name, rng(0)), make(name, rng(1))
    plain.run(steps)
    CheckpointedRun(resumed, folder, resume=True, frame_interval=1, log_interval=1).run(steps)
    for found, expected in ((resumed.atoms.positions, plain.atoms.positions), (resumed.atoms.cell, plain.atoms.cell)):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    assert steps_in(folder) == ([*range(steps + 1)],) * 2


@pytest.mark.parametrize("name", INTEGRATORS)
@pytest.mark.parametrize("rng", [np.random.default_rng, np.random.RandomState])
def test_a_resumed_run_is_ases_own(tmp_path, name, rng):
    CheckpointedRun(make(name, rng(0)), tmp_path, frame_interval=1, log_interval=1).run(3)
    assert_goes_on(tmp_path, name, rng=rng)


def test_a_kill_at_any_moment(tmp_path, monkeypatch):
    """The directory is copied around every change that reaches the disk, with torn writes added at the ends."""
    folder, copies = tmp_path / "run", (tmp_path / str(n) for n in itertools.count())

    def watched(call, *arguments):
        shutil.copytree(folder, next(copies))
        call(*arguments)

    for name in ("fsync", "truncate", "replace"):
        monkeypatch.setattr(os, name, partial(watched, getattr(os, name)))
    CheckpointedRun(make(), folder, frame_interval=1, log_interval=1, checkpoint_seconds=0).run(2)
    monkeypatch.undo()
    moments = list(tmp_path.glob("[0-9]*"))
    assert len(moments) > 15
    for copy in moments:
        for path in filter(os.path.exists, (copy / "log.csv", copy / "trajectory.traj")):
            with path.open("ab") as file:
                file.write(b"3,0.01")
        if (copy / "checkpoint.npz").exists():
            assert_goes_on(copy, steps=4)
        else:
            CheckpointedRun(make(), copy, resume=True, frame_interval=1, log_interval=1).run(4)
            assert steps_in(copy) == ([*range(5)],) * 2


def test_frames_are_cut_back_across_the_growth_of_the_trajectorys_index(tmp_path):
    run = CheckpointedRun(make(), tmp_path, frame_interval=1, log_interval=1)
    run.run(40)
    early = (tmp_path / "checkpoint.npz").read_bytes()
    run.run(45)  # ASE moves the index at 42 frames
    (tmp_path / "checkpoint.npz").write_bytes(early)
    assert_goes_on(tmp_path, steps=44)


def test_an_error_leaves_the_last_whole_step(tmp_path):
    dynamics, plain = make("MTKNPT"), make("MTKNPT")
    dynamics.attach(lambda: 1 / 0, interval=-4)
    with pytest.raises(ZeroDivisionError):
        CheckpointedRun(dynamics, tmp_path, frame_interval=1, log_interval=1, notes={"stage": 2}).run(8)
    plain.run(3)
    assert dynamics.nsteps == 3 and dynamics.atoms == plain.atoms
    assert CheckpointedRun(make("MTKNPT"), tmp_path, resume=True).notes == {"stage": 2}
    assert_goes_on(tmp_path, "MTKNPT")


def test_refusals(tmp_path):
    class Mine(verlet.VelocityVerlet):
        pass

    CheckpointedRun(make(), tmp_path).run(1)
    slower = make()
    slower.set_timestep(1.0)
    for dynamics, options, message in [
        (make(), {}, "already holds a run"),
        (make(), {"log_interval": -1}, "log_interval must be"),
        (Mine(Atoms("H"), 1), {}, "Mine cannot be checkpointed; .*Langevin"),
        (make("Bussi"), {"resume": True}, "used Langevin, not Bussi"),
        (make(atoms=copper(2)), {"resume": True}, "atoms are Cu4"),
        (make(rng=np.random.RandomState(0)), {"resume": True}, "another kind of rng"),
        (slower, {"resume": True}, "timestep was"),
    ]:
        with pytest.raises(InputError, match=message):
            CheckpointedRun(dynamics, tmp_path, **options)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        CheckpointedRun(make(), tmp_path, resume=True)
    (tmp_path / "log.csv").unlink()
    with pytest.raises(InputError, match=r"log\.csv is missing"):
        CheckpointedRun(make(), tmp_path, resume=True)
    (tmp_path / "checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="is damaged"):
        CheckpointedRun(make(), tmp_path, resume=True)


def test_version_1_as_documented_opens_and_a_later_one_is_refused(tmp_path):
    header = {"format": "gpcalc run", "version": 1, "integrator": "VelocityVerlet", "step": 7, "timestep": STEP}
    header |= {"marks": {"step": 7, "trajectory.traj": 0, "log.csv": 0, "head": ""}, "notes": None, "random": None}
    atoms, dynamics = heat(copper(1), 900, seed=5), make("VelocityVerlet")
    arrays = {"numbers": atoms.numbers, "masses": atoms.get_masses(), "pbc": atoms.pbc, "cell": atoms.cell[:]}
    arrays |= {"positions": atoms.positions + 1, "momenta": atoms.get_momenta()}

    def resume(**changes):
        np.savez(
            tmp_path / "checkpoint.npz", header=np.frombuffer(json.dumps(header | changes).encode(), "u1"), **arrays
        )
        CheckpointedRun(dynamics, tmp_path, resume=True)

    resume()
    assert dynamics.nsteps == 7 and dynamics.atoms.get_temperature() == atoms.get_temperature()
    with pytest.raises(InputError, match="version 3, and this gpcalc reads versions 1 to 2"):
        resume(version=3)
