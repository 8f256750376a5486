"""What torchrun, mpirun or srun has told this process about the cluster job in which it is one task."""

import os
import re
import zlib
from typing import NamedTuple

from gpcalc.errors import InputError

_PORTS = range(20000, 30000)  # below those that the system hands out
_PORTS_TRIED = 4
_HIGHEST_PORT = 65535


class _Variables(NamedTuple):
    """The names of the environment variables that one launcher sets."""

    task: str  # this task's index
    size: str  # the number of tasks
    on_host: str | None  # the number of tasks on this host
    identity: tuple[str, ...]  # these are equal in all tasks of a job, and together differ between jobs


# One launcher may run inside another, as torchrun does under srun. The innermost comes first.
_LAUNCHERS = (
    _Variables(
        task="RANK",
        size="WORLD_SIZE",
        on_host="LOCAL_WORLD_SIZE",
        identity=("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ),
    _Variables(
        task="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        on_host="OMPI_COMM_WORLD_LOCAL_SIZE",
        identity=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "SLURM_JOB_ID"),
    ),
    _Variables(
        task="PMI_RANK",
        size="PMI_SIZE",
        on_host="MPI_LOCALNRANKS",
        identity=("PBS_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    _Variables(
        task="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",  # not SLURM_NTASKS, which a batch script has too
        on_host=None,
        identity=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
)


class ClusterJob(NamedTuple):
    """This process's place in a cluster job. The defaults describe a process that no launcher has started."""

    task: int = 0
    size: int = 1
    evidence: str = ""  # the variable that gave the size, for messages
    one_host: bool = True  # whether all tasks are known to be on this host
    identity: str = ""  # the same in every task
    counts_cores_per_task: bool = False  # whether the usable cores are this task's alone, as under srun

    @property
    def secret(self) -> bytes:
        """What the tasks prove to each other. Without GPCALC_SECRET, other users of the cluster can guess it."""
        return f"{self.identity} {os.environ.get('GPCALC_SECRET', '')}".encode()

    def meeting_place(self) -> tuple[str, list[int]]:
        """Return the first task's host, and the ports of which it takes the first that is free."""
        given_host, given_port = _given_address()
        host = given_host or self._first_host()
        if given_port:
            return host, [given_port]
        # Every task derives the same ports from the job's identity, and another job most likely derives others.
        start = zlib.crc32(self.identity.encode()) % (len(_PORTS) - _PORTS_TRIED)
        return host, list(_PORTS[start : start + _PORTS_TRIED])

    def _first_host(self) -> str:
        if self.one_host:
            return "127.0.0.1"
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
        host = os.environ.get("MASTER_ADDR") or first_node(nodes)
        if not host:
            raise InputError(
                "the tasks are on several hosts, and this launcher does not say where the first one is: "
                "set GPCALC_ADDRESS to its host's name in every task"
            )
        return host


def current_job() -> ClusterJob:
    """Read the job from the environment. A process that no launcher started is a job of one task."""
    for names in _LAUNCHERS:
        if os.environ.get(names.task, "").isdigit() and os.environ.get(names.size, "").isdigit():
            return _read_job(names)
    return ClusterJob()


def _read_job(names: _Variables) -> ClusterJob:
    size = os.environ[names.size]
    tasks_on_host = os.environ.get(names.on_host) if names.on_host else None
    # srun may set MPI's variables too, but it does not count the tasks on a host as mpirun does.
    started_by_srun = tasks_on_host is None and os.environ.get("SLURM_STEP_NUM_TASKS") == size
    one_host = os.environ.get("SLURM_STEP_NUM_NODES") == "1" if started_by_srun else tasks_on_host == size
    identity_parts = [os.environ.get(name, "") for name in names.identity]
    return ClusterJob(
        task=int(os.environ[names.task]),
        size=int(size),
        evidence=f"{names.size}={size}",
        one_host=one_host,
        identity=" ".join([size, *identity_parts]),
        counts_cores_per_task=started_by_srun,
    )


def _given_address() -> tuple[str, int]:
    """Return the host and the port in GPCALC_ADDRESS. What it leaves out is empty, or zero."""
    given = os.environ.get("GPCALC_ADDRESS", "")
    match = re.fullmatch(r"(?P<host>[^:\s]*)(?::(?P<port>\d{1,5}))?", given)
    if match is None or int(match["port"] or 0) > _HIGHEST_PORT:
        raise InputError(f"GPCALC_ADDRESS must be HOST or HOST:PORT, but is {given!r}")
    return match["host"], int(match["port"] or 0)


def first_node(nodes: str) -> str:
    """Return the first name in one of SLURM's lists of nodes: gpu03 for gpu[03-05,09],cpu1."""
    without_ranges = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)  # each bracket becomes its first number
    first, _, _ = without_ranges.partition(",")
    return first
