"""The example scripts, srun and mpirun under a real SLURM, on two hosts made of network namespaces."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import ase.io
import numpy as np
import pytest

from benchmarks.structures import silicon
from gpcalc.runs.checkpoint import Checkpoint
from tests.helpers import CHECKOUT, column_of_report, wait_until
from tests.pool.launchers.slurm import running_slurm

pytestmark = [pytest.mark.slow, pytest.mark.hosts]

EXAMPLES = CHECKOUT / "examples"
TWO_TASKS = "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1"
MPIRUN = "mpirun --allow-run-as-root --bind-to none"
STEPS = 300


@pytest.fixture(scope="module")
def cluster():
    unpacked = os.environ.get("GPCALC_TEST_SLURM") or pytest.skip("GPCALC_TEST_SLURM is not set: see .ci/install-slurm")
    with running_slurm(unpacked) as started:
        yield started


@pytest.fixture
def slurm(cluster):
    """The cluster, on which a test must leave nothing running."""
    yield cluster
    cluster.run("scancel", "--me")
    wait_until(lambda: not cluster.processes_of_jobs())


def quench(slurm, folder):
    folder.mkdir()
    ase.io.write(folder / "start.extxyz", silicon(2))
    options = f"--steps={STEPS}", "--seed=1", "--frame-interval=20", "--log-interval=5"
    return slurm.submit(folder, *TWO_TASKS, EXAMPLES / "slurm_attach.sh", *options)


def rows_of(folder):
    """The lines of the log, without their wall time."""
    path = folder / "quench" / "log.csv"
    return [line.rpartition(",")[0] for line in path.read_text().splitlines()[1:]] if path.exists() else []


def saved_step(folder):
    return Checkpoint.load(folder / "quench").header["step"]


def task_after_more_rows(slurm, job, folder, host):
    """Wait until the run has made some more steps, and return its task on a host."""
    rows = len(rows_of(folder)) + 4
    try:
        wait_until(lambda: len(rows_of(folder)) >= rows, 200)
    except AssertionError as error:
        raise AssertionError(job.output) from error
    (task,) = [process for process in slurm.processes_of_jobs([host]) if process.name() == "gpcalc"]
    return task


def test_a_run_through_its_time_limit_and_a_lost_task_equals_an_unbroken_one(slurm, tmp_path):
    broken = tmp_path / "broken"
    job = quench(slurm, broken)

    # SLURM looks at time limits every 30 s. The driver sleeps until then, when the SIGCONT before the SIGTERM wakes it.
    task_after_more_rows(slurm, job, broken, host=0).suspend()
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=2")
    wait_until(lambda: "stopped by SIGTERM" in job.output, 120)
    (stopped_at,) = map(int, re.findall(r"stopped by SIGTERM; step (\d+) is saved", job.output))
    assert 0 < stopped_at == saved_step(broken) < STEPS
    job.wait_in_queue()
    assert "task 1:" not in job.output and "Traceback" not in job.output  # srun names each task that fails
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")

    # The script has queued itself again. Now a task crashes, and the user does so.
    task_after_more_rows(slurm, job, broken, host=1).kill()
    assert job.final_state() == "FAILED" and "task 1 of the job is lost" in job.output
    lost_at = saved_step(broken)
    assert stopped_at < lost_at < STEPS
    slurm.run("scontrol", "requeue", job.number)
    unbroken = tmp_path / "unbroken"
    assert quench(slurm, unbroken).final_state() == job.final_state() == "COMPLETED", job.output
    assert job["Restarts"] == "2"
    assert re.findall(r"from step (\d+)", job.output) == ["0", str(stopped_at), str(lost_at)]

    assert rows_of(broken) == rows_of(unbroken) and len(rows_of(broken)) == STEPS // 5 + 1
    for name in ("trajectory.traj", "final.extxyz"):
        frames = [ase.io.read(folder / "quench" / name, ":") for folder in (broken, unbroken)]
        for found, expected in zip(*frames, strict=True):
            assert found == expected
            np.testing.assert_array_equal(found.get_momenta(), expected.get_momenta())


def test_a_cancelled_run_is_saved_and_stays_cancelled(slurm, tmp_path):
    folder = tmp_path / "run"
    job = quench(slurm, folder)
    other_task = task_after_more_rows(slurm, job, folder, host=1)
    # The other task gets its signal long before the driver, which must still have all its ranks.
    other_task.send_signal(signal.SIGTERM)
    assert task_after_more_rows(slurm, job, folder, host=1) == other_task
    slurm.run("scancel", job.number)
    assert job.final_state() == "CANCELLED" and job["Restarts"] == "0"
    assert f"stopped by SIGTERM; step {saved_step(folder)} is saved" in job.output and "lost" not in job.output


# It computes on one thread, but it sees what a node with 16 cores would give each rank.
SCRIPT = """
import json, os
from unittest import mock
from ase.build import bulk
import psutil
import gpcalc
from gpcalc.pool.launchers.cluster_job import current_job

secret = current_job().given_secret.decode()
with mock.patch("os.sched_getaffinity", lambda _: set(range(16))):
    gpcalc.attach(timeout=100)
found = {"secret": secret, "threads": gpcalc.GPCalculator(launcher="attach").report().threads}
if os.environ.get("COMPUTE"):
    from tests.oracles import REFERENCES, assert_matches

    calc = gpcalc.GPCalculator(launcher="attach", threads=1)
    assert_matches(REFERENCES / "sevennet-0.extxyz", calc, "float32")
    found["hosts"] = [rank.host for rank in calc.report().ranks]
    found["shown"] = any(secret in str(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"]))
print("found", json.dumps(found))
"""


def found_by(slurm, folder, shape, launcher, **variables):
    (folder / "script.py").write_text(SCRIPT)
    job = slurm.submit(folder, *shape, f"--wrap={launcher} python script.py", environment=variables)
    assert job.final_state() == "COMPLETED" and "GPCalcWarning" not in job.output, job.output
    (found,) = re.findall(r"(?m)^found (.*)", job.output)
    return json.loads(found)


@pytest.mark.parametrize("launcher", ["srun", MPIRUN])
def test_the_ranks_of_a_script_compute_on_both_nodes(slurm, tmp_path, launcher):
    """No secret is set. Under mpirun, the second node's task inherits a job step that leaves out the first node."""
    found = found_by(slurm, tmp_path, TWO_TASKS, launcher, COMPUTE="1", HOME=str(tmp_path))
    assert found["hosts"] == ["node0", "node1"]
    assert not list(tmp_path.glob(".gpcalc-*"))
    if launcher == MPIRUN:  # its key serves as the secret, so no other user may see it
        assert len(found["secret"]) >= 32 and not found["shown"]


@pytest.mark.parametrize(
    ("shape", "launcher", "threads"),
    [
        ("--ntasks-per-node=2 --cpus-per-task=3", MPIRUN, 3),
        ("--ntasks-per-node=2 --cpus-per-task=3", "srun --cpus-per-task=3 --mpi=pmi2", 3),
        ("--ntasks-per-node=1 --cpus-per-task=6", f"{MPIRUN} --map-by ppr:2:node --oversubscribe", 3),
        ("--ntasks-per-node=2", "srun", 1),
    ],
)
def test_the_granted_cores_are_divided_once(slurm, tmp_path, shape, launcher, threads):
    assert found_by(slurm, tmp_path, ["--nodes=2", *shape.split()], launcher)["threads"] == threads


@pytest.fixture
def ray_job(slurm, tmp_path):
    pytest.importorskip("ray")
    shutil.copy(EXAMPLES / "on_ray.py", tmp_path)
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short, since it holds sockets
        small = {"RAY_TMPDIR": scratch, "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "80000000"}
        yield lambda **more: slurm.submit(tmp_path, *TWO_TASKS, EXAMPLES / "slurm_ray.sh", environment=small | more)


def test_the_ray_script(ray_job):
    job = ray_job()
    assert job.final_state() == "COMPLETED", job.output
    assert "ranks × threads 2 × 1: steps 11," in job.output and sum(column_of_report(job.output, "owned")) == 512


def test_the_ray_script_gives_up_on_a_missing_node(slurm, ray_job, tmp_path):
    """On the second node, `ray start` hangs."""
    folder = tmp_path / "bin"
    folder.mkdir()
    real = Path(sys.executable).with_name("ray")
    (folder / "ray").write_text(f'#!/bin/sh\n[ "$(hostname)" = node1 ] && exec sleep 1000\nexec "{real}" "$@"\n')
    (folder / "ray").chmod(0o755)
    job = ray_job(JOIN_SECONDS="2", PATH=f"{folder}:{slurm.variables['PATH']}")
    assert job.final_state() == "FAILED", job.output
    assert "Of node[0-1], only node0 joined Ray within 2 s" in job.output and "ranks" not in job.output
