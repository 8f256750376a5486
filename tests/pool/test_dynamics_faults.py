"""Dynamics through lost ranks, Ctrl-C and SIGTERM. Each is compared with an undisturbed run, bit for bit."""

import os
import signal
import threading
import time
import warnings
from pathlib import Path

import pytest

from gpcalc import GPCalculator, GPCalcWarning, InputError, WorkerError
from gpcalc.pool import long_round
from gpcalc.pool.jobs import advance
from gpcalc.protocol.messages import Saving
from gpcalc.runtime.signals import Interrupts, Terminated
from tests.dynamics.systems import assert_same_state, dynamics, fluid
from tests.helpers import pids, running
from tests.toy_models import Scripted

pytestmark = pytest.mark.slow

STEPS = 150


@pytest.fixture(scope="module")
def calc():
    with GPCalculator(Scripted(), workers=2, threads=1, dtype="float64", timeout=2) as calculator:
        yield calculator


@pytest.fixture(autouse=True)
def frequent_recovery_points(monkeypatch):
    monkeypatch.setattr(advance, "SAVING", Saving(steps=7, least_seconds=0, most_seconds=30))


def prepared(calc, folder=None, **script):
    """`script` has, under names like `at40`, what happens at that evaluation. See `Scripted`."""
    atoms = fluid(calc.share(), counts=(8, 2, 2))
    if folder is not None:
        atoms.info["script"] = str(folder), {int(name[2:]): action for name, action in script.items()}
    return dynamics(atoms, "langevin", msd_interval=1, rdf_interval=10, rdf_cutoff=4)


def assert_as_if_undisturbed(md, calc):
    undisturbed = prepared(calc)
    undisturbed.run(md.nsteps)
    assert_same_state(md, undisturbed)


def evaluations(folder):
    return len(Path(folder, "evaluations").read_text())


def test_a_run_survives_more_losses_than_one_step_would(calc, tmp_path, monkeypatch):
    monkeypatch.setattr(advance, "_SECONDS_ON_TRIAL", 0.0)
    kill = ("signal", None, signal.SIGKILL)
    md = prepared(calc, tmp_path, at30=kill, at60=("signal", None, signal.SIGSTOP), at90=kill, at120=kill)
    with pytest.warns(GPCalcWarning) as caught:
        md.run(STEPS)
    causes = [str(warning.message) for warning in caught if "nothing was lost" in str(warning.message)]
    assert ["SIGKILL" in cause for cause in causes] == [True, False, True, True] and "no progress" in causes[1]
    assert evaluations(tmp_path) < STEPS + 4 * 20  # each went back to a recovery point, and not to the start
    assert_as_if_undisturbed(md, calc)


def test_a_rank_that_is_lost_while_an_observer_runs(calc):
    md = prepared(calc)
    md.attach(lambda: os.kill(pids(calc)[0], signal.SIGKILL), interval=-25)
    with pytest.warns(GPCalcWarning, match="killed by SIGKILL"):
        md.run(50)
    assert_as_if_undisturbed(md, calc)


def test_a_loss_that_comes_again_and_again_ends_the_run(calc, tmp_path):
    kills = {f"at{count}": ("signal", None, signal.SIGKILL) for count in range(40, 50)}
    md = prepared(calc, tmp_path, **kills)
    with pytest.raises(WorkerError, match="failed 3 times in a row"):
        md.run(STEPS)
    assert 20 < md.nsteps < 40
    assert_as_if_undisturbed(md, calc)


def test_after_an_exception_on_a_rank_the_run_can_go_on(calc, tmp_path):
    md = prepared(calc, tmp_path, at40=("fail",))
    with pytest.raises(WorkerError, match="no such layer"):
        md.run(STEPS)
    assert 20 < md.nsteps < 40
    md.run(30)
    assert_as_if_undisturbed(md, calc)


@pytest.mark.parametrize(("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_stops_the_ranks_at_a_whole_step_and_keeps_them(calc, tmp_path, number, exception):
    before = pids(calc.start())
    md = prepared(calc, tmp_path, at40=("signal", os.getpid(), number))
    with pytest.raises(exception):
        md.run(10**9)
    assert md.nsteps >= 35 and pids(calc) == before and all(map(running, before))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert not md.atoms.calc.check_state(md.atoms)
    md.run(10)
    assert_as_if_undisturbed(md, calc)


def test_a_step_that_is_too_slow_to_wait_for_is_given_up(calc, tmp_path, monkeypatch):
    monkeypatch.setattr(long_round, "_STOP_PATIENCE", 0.3)
    before = pids(calc.start())
    md = prepared(calc, tmp_path, at40=("signal_and_hang", os.getpid(), signal.SIGTERM))
    with Interrupts(), pytest.raises(Terminated), warnings.catch_warnings():
        warnings.simplefilter("error", GPCalcWarning)  # the pool is not replaced first
        for _ in md.stops(STEPS):
            pass
    assert 20 < md.nsteps < 40 and not any(map(running, before))
    assert_as_if_undisturbed(md, calc)


def test_ctrl_c_at_any_moment_loses_no_step_and_no_observer(calc):
    md = prepared(calc.start())
    observed = []
    md.attach(lambda: observed.append(md.nsteps))
    md.run(1)
    for attempt in range(25):
        timer = threading.Timer(0.01 + 0.0013 * attempt, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            md.run(10**9)
        timer.join()
        md.run(1)
    assert len(set(observed)) == len(observed) > md.nsteps - 5  # it may strike an observer itself
    assert_as_if_undisturbed(md, calc)


def test_the_scripts_own_handler_decides_what_a_signal_does(calc, tmp_path):
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append(time.monotonic()))
    try:
        md = prepared(calc, tmp_path, at20=("signal", os.getpid(), signal.SIGTERM))
        md.run(60)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(heard) == 1 and md.nsteps == 60


def test_a_structure_that_outgrows_the_memory_is_refused_in_mid_run(monkeypatch):
    with GPCalculator(Scripted(), workers=1, dtype="float64") as calc:
        atoms = fluid(calc, counts=(8, 8, 8))
        md = dynamics(atoms, "npt", pressure_GPa=300)
        md.run(0)
        monkeypatch.setattr("gpcalc.pool.budget.MemoryBudget._host_memory", lambda _: 0)
        volume = atoms.get_volume()
        with pytest.raises(InputError, match="512 atoms need about"):
            md.run(10**6)
        assert volume / 4 < atoms.get_volume() < volume / 1.2
