"""What torchrun, mpirun or srun has told this process about the cluster job in which it is one task."""

import itertools
import os
import re
import zlib
from typing import NamedTuple

from gpcalc.errors import InputError

_PORTS = range(20000, 30000)  # below those that the system hands out
_PORTS_TRIED = 4
_HIGHEST_PORT = 65535

# Up to version 4, Open MPI's mpirun draws a random key for each job, and puts it only into the tasks' environment.
_OPEN_MPI_KEY = "OMPI_MCA_orte_precondition_transports"
_SIGN_OF_OPEN_MPI_4 = "OMPI_MCA_orte_hnp_uri"


class _Variables(NamedTuple):
    """The names of the environment variables that one launcher sets."""

    task: str  # this task's index
    size: str  # the number of tasks
    on_host: str | None  # the number of tasks on this host
    identity: tuple[str, ...]  # these are equal in all tasks of a job, and together differ between jobs


class MeetingPlace(NamedTuple):
    """An address at which the first task may listen.

    Attributes:
        seal: It is proved along with the secret. It names the job, and what the tasks have derived of the address. So
            a stranger who listens at one of the other places cannot pass a task's handshake on to the first task.
    """

    host: str
    port: int
    seal: bytes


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
        identity=("PMIX_NAMESPACE", _OPEN_MPI_KEY, "SLURM_JOB_ID"),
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
        identity=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
)


class ClusterJob(NamedTuple):
    """This process's place in a cluster job. The defaults describe a process that no launcher has started."""

    task: int = 0
    size: int = 1
    evidence: str = ""  # the variable that gave the size, for messages
    one_host: bool = True  # whether all tasks are known to be on this host
    identity: str = ""  # the same in every task
    by_open_mpi: bool = False  # whether Open MPI's mpirun has started the tasks

    @property
    def given_secret(self) -> bytes:
        """The secret that the user or the launcher has given to every task. It is empty if there is none."""
        secret = os.environ.get("GPCALC_SECRET", "")
        if not secret and self.by_open_mpi and _SIGN_OF_OPEN_MPI_4 in os.environ:
            secret = os.environ.get(_OPEN_MPI_KEY, "")
        return os.fsencode(secret)

    def meeting_places(self) -> list[MeetingPlace]:
        """Return the places, of which the first task takes the first that is free, and the others try all."""
        given_host, given_port = _given_address()
        # Every task derives the same ports from the job's identity, and another job most likely derives others.
        start = zlib.crc32(self.identity.encode()) % (len(_PORTS) - _PORTS_TRIED)
        ports = [given_port] if given_port else _PORTS[start : start + _PORTS_TRIED]
        hosts = [given_host] if given_host else self._first_hosts()
        places = []
        for host, port in itertools.product(hosts, ports):
            # What is given may differ between the tasks, as it does behind a forwarded port.
            seal = [self.identity, "" if given_host else host, "" if given_port else port]
            places.append(MeetingPlace(host, port, repr(seal).encode()))
        return places

    def _first_hosts(self) -> list[str]:
        """Return the hosts on which the first task may be. That task itself knows which it is."""
        if self.one_host:
            return ["127.0.0.1"]
        if os.environ.get("MASTER_ADDR"):
            return [os.environ["MASTER_ADDR"]]
        of_job = first_node(os.environ.get("SLURM_JOB_NODELIST", ""))
        of_step = first_node(os.environ.get("SLURM_STEP_NODELIST", "")) or of_job
        if not of_step:
            raise InputError(
                "the tasks are on several hosts, and this launcher does not say where the first one is: "
                "set GPCALC_ADDRESS to its host's name in every task"
            )
        # mpirun reaches the other nodes through a step that leaves out its own. The first task is on that node, the
        # job's first, unless mpirun was told to use only others.
        if self.by_open_mpi and self.task > 0 and of_job not in ("", of_step):
            return [of_job, of_step]
        return [of_step]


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
        by_open_mpi=names.task == "OMPI_COMM_WORLD_RANK",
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
