"""How tasks find and recognise each other."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpcalc import InputError
from gpcalc.pool.launchers.cluster_job import current_job, first_node
from gpcalc.pool.launchers.network import accept, connect
from tests.helpers import start_python

SRUN = {
    "SLURM_PROCID": "2",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "n[08-09]",
}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "head"}


@pytest.mark.parametrize(
    ("variables", "task", "size", "host"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 0, 1, "127.0.0.1"),  # a batch script
        (SRUN, 2, 4, "n08"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, 2, 4, "127.0.0.1"),
        (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "4"}, 2, 4, "n08"),
        (SRUN | TORCHRUN, 5, 8, "head"),
        (MPIRUN | {"SLURM_JOB_NODELIST": "a1,b2"}, 1, 6, "a1"),
        (MPIRUN | {"SLURM_JOB_NODELIST": "a1,b2", "SLURM_STEP_NODELIST": "b2"}, 1, 6, "a1"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, 1, 6, "127.0.0.1"),
        (MPIRUN | {"GPCALC_ADDRESS": "first-ib"}, 1, 6, "first-ib"),
    ],
)
def test_jobs(monkeypatch, variables, task, size, host):
    monkeypatch.setattr(os, "environ", variables)
    job = current_job()
    assert (job.task, job.size, job.meeting_places()[0].host) == (task, size, host)


def test_addresses(monkeypatch):
    assert [*map(first_node, ["gpu[003,007-9],cpu1", "r[1-2]n[05-06]", "solo"])] == ["gpu003", "r1n05", "solo"]
    monkeypatch.setattr(os, "environ", dict(MPIRUN))
    with pytest.raises(InputError, match="set GPCALC_ADDRESS"):
        current_job().meeting_places()
    os.environ["GPCALC_ADDRESS"] = "first:http"
    with pytest.raises(InputError, match="HOST:PORT"):
        current_job().meeting_places()
    os.environ["GPCALC_ADDRESS"] = "first:4000"
    assert [place[:2] for place in current_job().meeting_places()] == [("first", 4000)]


def test_an_mpirun_that_leaves_out_its_own_node(monkeypatch):
    def places(task):
        nodes = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_STEP_NODELIST": "n[2-3]"}
        monkeypatch.setattr(os, "environ", MPIRUN | nodes | {"OMPI_COMM_WORLD_RANK": task})
        return current_job().meeting_places()

    assert {place.host for place in places("0")} == {"n2"} and set(places("0")) < set(places("4"))


def test_only_a_caller_with_the_secret_is_heard():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(accept, listener, lambda _: b"ours", 1, 60)
        with pytest.raises(ConnectionError):
            connect(listener.getsockname(), b"theirs", "another job")
        with connect(listener.getsockname(), b"ours", "this job"):
            ((connection, introduction),) = accepted.result()
            connection.close()
    assert introduction == "this job"


@pytest.mark.parametrize(("task", "message"), [(0, "tasks [1] did not reach"), (1, "cannot reach the first task")])
def test_a_task_that_never_comes(tmp_path, task, message):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"RANK": str(task), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GPCALC_ADDRESS": address}
    variables["HOME"] = str(tmp_path)
    with start_python("import gpcalc; gpcalc.attach(timeout=0.5)", env=os.environ | variables) as run:
        assert message in run.communicate(timeout=60)[1]
    assert not list(tmp_path.glob(".gpcalc-*"))
