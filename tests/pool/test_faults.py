"""Ranks that die, freeze, raise or fall out of step."""

import os
import signal
import threading
import warnings

import numpy as np
import pytest
from ase import units
from ase.io import read
from ase.md.verlet import VelocityVerlet

from benchmarks.structures import heat
from gpcalc import GPCalculator, GPCalcWarning, ModelError, WorkerError
from tests.helpers import assert_same, copper, pids, results, running, wait_until
from tests.toy_models import NeverLoads, Toy, dense_toy_results


@pytest.fixture(scope="module")
def calc():
    with GPCalculator(Toy(), workers=2, dtype="float64", timeout=2) as calculator:
        yield calculator


def doing(*what):
    atoms = copper(2)
    atoms.info["do"] = what
    return atoms


def assert_works(calc):
    assert_same(results(copper(2), calc.share()), dense_toy_results(copper(2)))


@pytest.mark.parametrize(
    ("number", "event"),
    [
        (signal.SIGKILL, "was killed by SIGKILL"),
        pytest.param(signal.SIGSTOP, "made no progress", marks=pytest.mark.slow),
    ],
)
def test_a_rank_lost_in_mid_step_is_replaced(calc, tmp_path, number, event):
    before = pids(calc.start())
    with pytest.warns(GPCalcWarning, match=rf"rank \d \(pid \d+\) {event}.*computed again") as caught:
        found = results(doing("signal_once", str(tmp_path / "marker"), number), calc)
    assert len(caught) == 1
    assert_same(found, dense_toy_results(copper(2)))
    assert not any(map(running, before))


@pytest.mark.slow
def test_a_rank_lost_over_gloo_is_the_one_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GPCALC_TRANSPORT", "gloo")
    with GPCalculator(Toy(), workers=2, dtype="float64", timeout=2) as calc:
        with pytest.warns(GPCalcWarning, match="killed by SIGKILL"):
            calc.get_forces(doing("signal_once", str(tmp_path / "marker"), signal.SIGKILL))
        with pytest.raises(WorkerError, match="on every rank, in the same order"):
            calc.get_forces(doing("exchange_alone"))


@pytest.mark.slow
def test_dynamics_with_kills_are_bit_identical():
    def run(kill_at):
        atoms = heat(copper(3), 4000)
        with GPCalculator(workers=2) as atoms.calc, warnings.catch_warnings(record=True) as caught:
            dynamics = VelocityVerlet(atoms, 3 * units.fs)
            for step in range(24):
                if step in kill_at:
                    os.kill(pids(atoms.calc)[step % 2], signal.SIGKILL)
                dynamics.step()
        assert sum(warning.category is GPCalcWarning for warning in caught) == len(kill_at)
        return atoms.positions

    np.testing.assert_array_equal(run(kill_at=(10, 17)), run(kill_at=()))


@pytest.mark.slow
def test_a_failure_that_repeats(calc):
    calc.get_forces(copper(2))
    with pytest.raises(WorkerError, match=r"(?s)3 times.*rank \d .*killed by SIGABRT.*end of its log.*last words"):
        calc.get_forces(doing("die"))
    assert calc.results == {} and calc.atoms is None


def test_an_exception_arrives_with_its_traceback(calc):
    before = pids(calc.start())
    with pytest.raises(WorkerError, match=r"(?s)rank \d .*toy_models.py.*in fail.*KeyError: 'no such layer'"):
        calc.get_forces(doing("fail"))
    assert not any(map(running, before))
    assert_works(calc)


@pytest.mark.slow
def test_a_failed_allocation_stops_dynamics_and_writes_no_frame(calc, tmp_path):
    atoms = heat(copper(2), 300)
    atoms.calc = calc
    with VelocityVerlet(atoms, units.fs, trajectory=str(tmp_path / "run.traj")) as dynamics:
        dynamics.attach(lambda: atoms.info.update(do=("allocate",)), interval=-3)
        with pytest.raises(WorkerError, match="allocate"):
            dynamics.run(10)
    frames = read(tmp_path / "run.traj", ":")
    assert len(frames) == 4
    for frame in frames:
        np.testing.assert_allclose(frame.get_forces(), dense_toy_results(frame)["forces"], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["exchange_alone", "sum_alone"])
def test_a_collective_on_one_rank_only(calc, what):
    with pytest.raises(WorkerError, match="on every rank, in the same order"):
        calc.get_forces(doing(what))


def test_results_that_are_not_finite(calc):
    with pytest.raises(ModelError, match="Toy gave an energy or force that is not finite, at atom 0"):
        calc.get_potential_energy(doing("give_nan"))
    assert calc.results == {}
    assert_works(calc)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("what", [("chatter",), pytest.param(("compute_for", 5), marks=pytest.mark.slow)])
def test_noisy_and_slow_steps_complete(calc, what):
    assert_same(results(doing(*what), calc), dense_toy_results(copper(2)))


def test_a_models_warning_reaches_the_caller(calc):
    with pytest.warns(GPCalcWarning, match="on a rank: extrapolating"):
        calc.get_forces(doing("warn"))


@pytest.mark.slow
def test_an_interrupt_ends_a_step_whose_rank_ignores_sigterm(pooled, tmp_path):
    calc, marker = pooled(Toy, workers=2, dtype="float64"), tmp_path / "marker"
    before = pids(calc.start())

    def interrupt():
        wait_until(marker.exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        calc.get_forces(doing("hang", str(marker)))
    assert not any(map(running, before))
    assert_works(calc)


@pytest.mark.slow
def test_a_loader_that_never_returns():
    with pytest.raises(WorkerError, match=r"rank 0 .* made no progress"):
        GPCalculator(NeverLoads(), workers=1, timeout=1).start()
