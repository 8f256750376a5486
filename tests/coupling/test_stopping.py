"""A failure in gpcalc stops LAMMPS within the step, and both can go on afterwards."""

import os
import signal
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from gpcalc import GPCalculator, InputError, WorkerError, attach_lammps
from gpcalc.runtime.signals import Terminated
from tests.coupling.inputs import atoms_of, crystal, per_atom
from tests.coupling.pairs import ELEMENTS

pytestmark = pytest.mark.slow

WRITING = 'dump d all custom 1 dump.txt id fx\nfix say all print 1 "$(step)" file steps.txt title "" screen no\n'


def fail_on_call(calc, number, error):
    calls = iter(range(1, 1000))

    def get_forces(atoms):
        if next(calls) == number:
            raise error
        return GPCalculator.get_forces(calc, atoms)

    calc.get_forces = get_forces
    return calls


def assert_goes_on(lammps, calc):
    lammps.command("run 2")
    assert_allclose(per_atom(lammps, "f"), calc.get_forces(atoms_of(lammps, ELEMENTS)), atol=1e-10)


@pytest.mark.parametrize("failing_call", [1, 4])
def test_nothing_is_written_for_the_failed_step_and_no_later_command_runs(failing_call, attached, pairs):
    fail_on_call(pairs, failing_call, WorkerError("rank 1 is lost"))
    Path("in.run").write_text(crystal() + WRITING + "fix move all nve\nrun 10\nwrite_data end.data")
    with pytest.raises(WorkerError, match="rank 1 is lost"):
        attached.file("in.run")
    attached.flush_buffers()
    step = failing_call - 1
    assert attached.extract_global("ntimestep") == step and not Path("end.data").exists()
    assert Path("dump.txt").read_text().count("TIMESTEP") == len(Path("steps.txt").read_text().split()) == step
    log = Path("log.lammps").read_text()
    assert f"gpcalc stops LAMMPS at step {step}: rank 1 is lost" in log and "Illegal" not in log
    assert_goes_on(attached, pairs)


@pytest.mark.parametrize("work", ["minimize 0 0 50 100", "fix mc all atom/swap 1 9 7 300 types 1 2\nrun 5"])
def test_a_failure_stops_minimize_and_monte_carlo(work, attached, pairs):
    calls = fail_on_call(pairs, 4, KeyError("a bug"))
    with pytest.raises(KeyError, match="a bug"):
        attached.commands_string(crystal() + work)
    assert next(calls) == 5
    assert_goes_on(attached, pairs)


def test_the_calculators_own_refusals_reach_the_caller(new_lammps, pairs):
    lammps = new_lammps()
    attach_lammps(lammps, pairs, ["Ar", "Rb"])
    with pytest.raises(InputError, match="does not know the element Rb"):
        lammps.commands_string(crystal() + "run 5")
    lammps.command("set group all type 1")
    with pytest.raises(InputError, match="atoms 0 and 1 are at the same point"):
        lammps.commands_string("set atom 1*2 x 0 y 9 z -15\nrun 5")


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)])
def test_a_signal_that_arrives_while_lammps_computes_stops_it(number, error, attached, pairs):
    """LAMMPS writes to a pipe and then waits for another, so the signal comes between two callbacks."""
    os.mkfifo("reached")
    os.mkfifo("go")

    def interrupt():
        Path("reached").read_text()
        signal.pthread_kill(threading.get_ident(), number)  # in the main thread it would break off the wait
        Path("go").read_text()

    thread = threading.Thread(target=interrupt, daemon=True)
    thread.start()
    attached.commands_string(crystal() + "fix move all nve")
    with pytest.raises(error):
        attached.command("run 10 every 5 'print a file reached' 'print b file go' 'shell rm reached go'")
    thread.join()
    assert attached.extract_global("ntimestep") == 5
    assert_goes_on(attached, pairs)
