"""The tasks of a cluster job. The first goes on as the driver, and the others serve it as keepers.

Each other task has one line to the first, for the life of the script. An `Invitation` comes down it whenever a pool
starts, and a dismissal when the script ends.
"""

import atexit
import contextlib
import ipaddress
import socket
import sys
import threading
from typing import NamedTuple, NoReturn

from gpcalc.errors import WorkerError
from gpcalc.pool.gpus import visible_gpus
from gpcalc.pool.launchers.cluster_job import ClusterJob
from gpcalc.pool.launchers.forks import ForkSafe
from gpcalc.pool.launchers.keeper import HostCores, Invitation, keep_rank
from gpcalc.pool.launchers.meeting import await_tasks, call_first_task
from gpcalc.pool.launchers.network import give_up_after
from gpcalc.protocol.channel import Channel
from gpcalc.runtime.resources import slurm_cores, usable_cores
from gpcalc.runtime.signals import Interrupts, Terminated

_DISMISSAL = "the script has ended"


class Task(NamedTuple):
    """What one task has to compute with. It introduces itself to the first task with this."""

    number: int
    host_cores: HostCores
    usable_cores: int  # a quota may make them fewer than those in `host_cores`
    granted_to_task: int  # cores, by SLURM, or else zero
    granted_on_host: int
    gpus: int
    why_no_gpu: str

    @classmethod
    def here(cls, job: ClusterJob) -> "Task":
        gpus, why_no_gpu = visible_gpus()
        return cls(job.task, HostCores.here(), usable_cores(), *slurm_cores(), gpus, why_no_gpu)


class OtherTasks(ForkSafe):
    """The first task's lines to the others. Making it waits up to `timeout` seconds for each of them to call.

    Attributes:
        job: The cluster job.
        all_tasks: Every task in order, the first included. Task n keeps rank n.
        address: The first task's address, as the others reach it.
        lost: The numbers of the tasks that are known to be gone.
    """

    def __init__(self, job: ClusterJob, timeout: float) -> None:
        first = Task.here(job)
        calls = await_tasks(job, timeout) if job.size > 1 else []
        connections = [call.connection for call in calls]
        super().__init__(*connections)
        self.job = job
        self.all_tasks: list[Task] = sorted([first] + [call.introduction for call in calls])
        self.address = _reached_address(connections)
        self.lost: set[int] = set()
        self._lines = {call.introduction.number: Channel(call.connection) for call in calls}
        self._lock = threading.Lock()  # several calculators may start pools at once
        atexit.register(self._dismiss)

    def invite(self, invitation: Invitation) -> None:
        """Have a task start a keeper. The first task's keeper is a thread of this process."""
        if invitation.rank == 0:
            threading.Thread(target=keep_rank, args=[invitation], daemon=True).start()
            return
        with self._lock:
            self._lines[invitation.rank].send(invitation)

    def check(self) -> None:
        """Raise a `WorkerError` if any task is gone."""
        with self._lock:
            for number, line in self._lines.items():
                try:
                    line.receive_within(0)  # tasks never speak, so this only notices a closed line
                except (OSError, ValueError):
                    self.lost.add(number)
        if self.lost:
            raise WorkerError(f"task {min(self.lost)} of the job is lost, and only its launcher could start another")

    def _dismiss(self) -> None:
        for line in self._lines.values():
            with contextlib.suppress(OSError):
                line.send(_DISMISSAL)
        self.close_sockets()


def _reached_address(connections: list[socket.socket]) -> str:
    """Return an address at which this host has been called, if possible one that is not loopback.

    The host's name will not do, because on the host itself it may stand for loopback.
    """
    addresses = [connection.getsockname()[0] for connection in connections]
    outward = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    if outward:
        return outward[0]
    return addresses[0] if addresses else "127.0.0.1"


def serve_first_task(job: ClusterJob, timeout: float) -> NoReturn:
    """Be one of the other tasks: start a keeper for each invitation, and exit when the first task's script ends.

    A scheduler sends its SIGTERM to every task. If this one died of it, its rank would be gone before the first task
    has stopped at a whole step, and the launcher might kill that task in the middle of its save. So signals wait.

    It leaves through SystemExit, so that MPI is finalised if the script has loaded it.
    """
    is_dismissed = False
    with call_first_task(job, timeout, Task.here(job)) as connection:
        give_up_after(connection, timeout)
        try:
            with Interrupts() as interrupts, interrupts.held():
                is_dismissed = _keep_ranks(connection)
        except (KeyboardInterrupt, Terminated):
            if not is_dismissed:  # otherwise the script has dealt with the signal, and its status is the job's
                raise
    if not is_dismissed:
        raise WorkerError(f"task {job.task} has lost the first task, which ran the script")
    sys.exit(0)


def _keep_ranks(connection: socket.socket) -> bool:
    """Start a keeper for each invitation. Say whether the line has ended with a dismissal."""
    line = Channel(connection)
    try:
        while (message := line.receive()) != _DISMISSAL:
            threading.Thread(target=_keep_or_hang_up, args=[message, connection], daemon=True).start()
    except OSError:
        return False
    return True


def _keep_or_hang_up(invitation: Invitation, line: socket.socket) -> None:
    """Keep a rank. If the driver's host turns out to be out of reach, end this task's wait on its line too."""
    in_reach = keep_rank(invitation)
    if not in_reach:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)
