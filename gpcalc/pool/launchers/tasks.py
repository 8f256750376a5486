"""How the tasks of a cluster job meet. The first task goes on as the driver, and the others serve it as keepers.

Each other task has one line to the first, for the life of the script. An `Invitation` comes down it whenever a pool
starts, and a dismissal when the script ends.
"""

import atexit
import contextlib
import ipaddress
import socket
import sys
import threading
import time
from typing import NamedTuple, NoReturn

from gpcalc.errors import WorkerError
from gpcalc.pool.gpus import visible_gpus
from gpcalc.pool.launchers.cluster_job import ClusterJob
from gpcalc.pool.launchers.forks import ForkSafe
from gpcalc.pool.launchers.keeper import HostCores, Invitation, keep_rank
from gpcalc.pool.launchers.network import HANDSHAKE_PATIENCE, Call, accept, connect, give_up_after
from gpcalc.protocol.channel import Channel
from gpcalc.runtime.resources import usable_cores

_RETRY = 0.1  # seconds between calls to a first task that does not listen yet
_DISMISSAL = "the script has ended"


class Task(NamedTuple):
    """What one task has to compute with. It introduces itself to the first task with this."""

    number: int
    host_cores: HostCores
    usable_cores: int  # a quota may make them fewer than those in `host_cores`
    gpus: int
    why_no_gpu: str

    @classmethod
    def here(cls, job: ClusterJob) -> "Task":
        gpus, why_no_gpu = visible_gpus()
        return cls(job.task, HostCores.here(), usable_cores(), gpus, why_no_gpu)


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
        calls = _await_tasks(job, timeout) if job.size > 1 else []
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


def _await_tasks(job: ClusterJob, timeout: float) -> list[Call]:
    """Listen at the job's meeting place until all other tasks have called."""
    host, ports = job.meeting_place()
    with _listen(host if job.one_host else "", ports, backlog=job.size) as listener:  # "" means every interface
        _, port = listener.getsockname()
        calls = accept(listener, job.secret, job.size - 1, timeout)
    missing = sorted(set(range(1, job.size)) - {call.introduction.number for call in calls})
    if missing:
        for call in calls:
            call.connection.close()
        raise WorkerError(f"tasks {missing} did not reach the first task at {host}:{port} within {timeout:g} s")
    return calls


def _listen(host: str, ports: list[int], backlog: int) -> socket.socket:
    """Listen on the first of the ports that is free."""
    cause = None
    for port in ports:
        try:
            return socket.create_server((host, port), backlog=backlog)
        except OSError as error:
            cause = error
    raise WorkerError(f"cannot listen on any of the ports {ports} ({cause}): set GPCALC_ADDRESS=HOST:PORT")


def serve_first_task(job: ClusterJob, timeout: float) -> NoReturn:
    """Be one of the other tasks: start a keeper for each invitation, and exit when the first task's script ends.

    It leaves through SystemExit, so that MPI is finalised if the script has loaded it.
    """
    with _call_first_task(job, timeout) as connection:
        give_up_after(connection, timeout)
        line = Channel(connection)
        try:
            while (message := line.receive()) != _DISMISSAL:
                threading.Thread(target=_keep_or_hang_up, args=[message, connection], daemon=True).start()
        except OSError:
            raise WorkerError(f"task {job.task} has lost the first task, which ran the script") from None
    sys.exit(0)


def _keep_or_hang_up(invitation: Invitation, line: socket.socket) -> None:
    """Keep a rank. If the driver's host turns out to be out of reach, end this task's wait on its line too."""
    in_reach = keep_rank(invitation)
    if not in_reach:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)


def _call_first_task(job: ClusterJob, timeout: float) -> socket.socket:
    """Try each of the meeting place's ports, again and again, until the first task answers or the time is up."""
    host, ports = job.meeting_place()
    task = Task.here(job)
    deadline = time.monotonic() + timeout
    causes: dict[int, OSError] = {}
    while True:
        for port in ports:
            try:
                return connect((host, port), job.secret, task, patience=min(timeout, HANDSHAKE_PATIENCE))
            except OSError as error:
                causes[port] = error
        time.sleep(_RETRY)
        if time.monotonic() >= deadline:
            raise WorkerError(f"task {job.task} cannot reach the first task at {host}:{ports[0]}: {causes[ports[0]]}")
