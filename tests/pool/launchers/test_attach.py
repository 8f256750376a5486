"""Ranks under the tasks of a real torchrun and a real mpirun, on hosts made of network namespaces."""

import os
import shutil
import signal
import sys
from importlib.util import find_spec

import pytest

from benchmarks.hosts import Hosts
from tests.helpers import running, wait_until
from tests.pool.launchers.job import Script, dynamics, in_batches, on_the_ranks

pytestmark = [pytest.mark.slow, pytest.mark.hosts]

FIRST_LINES = "import gpcalc", "gpcalc.attach()"


def test_two_hosts_under_torchrun_until_their_link_is_cut(pooled, tmp_path):
    expected = dynamics(pooled(workers=2, dtype="float32"), 100).positions.tolist()
    expected_in_batches = in_batches(pooled(workers=2, dtype="float32"))
    expected_on_the_ranks = on_the_ranks(pooled(workers=2, dtype="float32"))
    with Hosts(2) as hosts:

        def torchrun(host, *words, **options):
            place = "--nnodes=2", f"--node-rank={host}", f"--master-addr={hosts.addresses[0]}"
            return hosts.start(host, sys.executable, "-m", "torch.distributed.run", *place, *words, **options)

        script = Script(tmp_path, lambda *words, **options: torchrun(0, *words, **options), *FIRST_LINES)
        other = torchrun(1, tmp_path / "script.py", environment={"GPCALC_CACHE": str(tmp_path), "PIP_NO_INDEX": "1"})
        kind, text, _ = script.failure_of("gpcalc.GPCalculator(launcher='attach', workers=3)")
        assert kind == "InputError" and "the job has 2 tasks" in text

        script("calc = gpcalc.GPCalculator(launcher='attach', timeout=10)")
        script("assert_matches(REFERENCES / 'sevennet-0.extxyz', calc, 'float32'); atoms = dynamics(calc, 50)")
        pids = script("answer = [rank.pid for rank in calc.report().ranks]")
        assert all(pid in hosts.pids(host) for host, pid in enumerate(pids))
        os.kill(pids[1], signal.SIGKILL)  # a rank, unlike a task, is replaced
        assert script(f"dynamics(calc, 50, atoms); answer = float(abs(atoms.positions - {expected}).max())") < 1e-4
        assert script("answer = in_batches(calc)") == expected_in_batches
        assert "was killed by SIGKILL" in script.errors
        assert script("answer = on_the_ranks(calc, kill_at=15)") == pytest.approx(expected_on_the_ranks, abs=1e-4)
        assert script.errors.count("was killed by SIGKILL") == 2

        hosts.cut(1)
        kind, text, seconds = script.failure_of("dynamics(calc, 5, atoms)")
        assert kind == "WorkerError" and "out of reach" in text and "task 1 of the job is lost" in text and seconds < 10
        assert other.wait(60) != 0 and "has lost the first task" in other.stderr.read()


def mpirun(hosts, *words, **options):
    program = shutil.which("mpirun") or pytest.skip("mpirun is not installed")
    flags = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"
    return hosts.start(0, program, *flags, sys.executable, *words, **options)


def test_under_mpirun_with_mpi_loaded(tmp_path):
    """ASE would wait for the other task in its I/O. Two calculators run at once, and one starts again."""
    if find_spec("mpi4py") is None:  # if this process imported it, ASE would start MPI here in later tests
        pytest.skip("mpi4py is not installed")
    with Hosts(1) as hosts:
        lines = "from mpi4py import MPI", "import ase.parallel", "assert ase.parallel.world.size == 2", *FIRST_LINES
        script = Script(tmp_path, lambda *words, **options: mpirun(hosts, *words, **options), *lines)
        script("from tests.helpers import assert_same; from tests.toy_models import dense_toy_results")
        script("toy = gpcalc.GPCalculator(Toy(), launcher='attach', dtype='float64').start(); toy.close(); toy.start()")
        script("assert_matches(REFERENCES / 'sevennet-0.extxyz', gpcalc.GPCalculator(launcher='attach'), 'float32')")
        script("assert_same(results(silicon(1), toy), dense_toy_results(silicon(1)))")
        assert script("answer = len(toy.report().ranks)") == 2
        assert script.finish() == 0, script.errors
        wait_until(lambda: not hosts.pids(0))


def test_a_script_that_raises_ends_the_job(tmp_path):
    with Hosts(1) as hosts:
        lines = "import gpcalc", "gpcalc.GPCalculator(launcher='attach')", "print('once')", "raise KeyError('mine')"
        run = mpirun(hosts, "-c", "\n".join(lines))
        output, errors = run.communicate(timeout=120)
        assert run.returncode != 0 and output.count("once") == errors.count("Traceback") == 1 and "KeyError" in errors
        wait_until(lambda: not hosts.pids(0))


def test_a_lost_task_under_the_variables_that_srun_sets(tmp_path):
    with Hosts(2) as hosts:
        job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
        job |= {"SLURM_STEP_NODELIST": "192.0.2.[1-2]", "SLURM_CPUS_PER_TASK": "1"}

        def srun(task, *words, **options):
            return hosts.start(task, sys.executable, *words, environment=job | {"SLURM_PROCID": str(task)}, **options)

        script = Script(tmp_path, lambda *words, **options: srun(0, *words, **options), *FIRST_LINES)
        other = srun(1, tmp_path / "script.py")
        script("calc = gpcalc.GPCalculator(Toy(), launcher='attach'); dynamics(calc, 2)")
        pids = script("answer = [rank.pid for rank in calc.report().ranks]")
        other.kill()
        wait_until(lambda: not running(pids[1]))
        script.send("dynamics(calc, 2)")
        assert script.process.wait(60) == 1
        assert "WorkerError: rank 1" in script.errors and "task 1 of the job is lost" in script.errors
        wait_until(lambda: not running(pids[0]))
