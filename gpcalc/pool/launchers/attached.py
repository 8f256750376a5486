"""Ranks under the tasks of torchrun, srun or mpirun. The first task is the driver; the others only keep ranks."""

import atexit
import contextlib
import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, NoReturn

import ase.parallel

from gpcalc.errors import InputError, WorkerError
from gpcalc.pool.gpus import visible_gpus
from gpcalc.pool.launchers.base import Holder, Launcher, PoolShape, RankHandle
from gpcalc.pool.launchers.environment import MPI_VARIABLES
from gpcalc.pool.launchers.job import Job, current_job
from gpcalc.pool.launchers.keeper import Seat, Summons, keep
from gpcalc.pool.launchers.network import accept, connect, give_up_after
from gpcalc.pool.launchers.remote import RemoteRank, gather_ranks
from gpcalc.pool.resources import usable_cores
from gpcalc.protocol.channel import Channel
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox

_RETRY = 0.1  # seconds
_DISMISSAL = "the script has ended"


class _Task(NamedTuple):
    number: int
    seat: Seat
    cores: int
    gpus: int
    why_no_gpu: str

    @classmethod
    def here(cls, job: Job) -> "_Task":
        return cls(job.task, Seat.here(), usable_cores(), *visible_gpus())


class _Crew(Holder):
    """The first task's lines to the others, which last as long as the script."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.job, self.lost, self._lock = job, set[int](), threading.Lock()
        own, calls = _Task.here(job), _await_tasks(job, timeout) if job.size > 1 else []
        super().__init__(*(connection for connection, _ in calls))
        self.tasks = sorted([own, *(task for _, task in calls)])
        self._lines = {task.number: Channel(connection) for connection, task in calls}
        # On its own host a name may stand for loopback, so the address is the one that other hosts have reached.
        addresses = [connection.getsockname()[0] for connection, _ in calls]
        self.address = min(addresses, key=lambda text: ipaddress.ip_address(text).is_loopback, default="127.0.0.1")
        atexit.register(self._dismiss)

    def summon(self, summons: Summons) -> None:
        if summons.rank == 0:
            threading.Thread(target=keep, args=[summons], daemon=True).start()
            return
        with self._lock:
            self._lines[summons.rank].send(summons)

    def check(self) -> None:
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


def _await_tasks(job: Job, timeout: float) -> list[tuple[socket.socket, _Task]]:
    host, ports = job.meeting_place()
    for port in ports:
        try:
            listener = socket.create_server((host if job.one_host else "", port), backlog=job.size)
            break
        except OSError as error:
            cause = error
    else:
        raise WorkerError(f"cannot listen on any of the ports {ports} ({cause}): set GPCALC_ADDRESS=HOST:PORT")
    with listener:
        calls = accept(listener, job.secret, job.size - 1, timeout)
    if missing := sorted(set(range(1, job.size)) - {task.number for _, task in calls}):
        for connection, _ in calls:
            connection.close()
        raise WorkerError(f"tasks {missing} did not reach the first task at {host}:{port} within {timeout:g} s")
    return calls


def _call_first_task(job: Job, timeout: float) -> socket.socket:
    (host, ports), task, deadline = job.meeting_place(), _Task.here(job), time.monotonic() + timeout
    causes: dict[int, OSError] = {}
    while not causes or time.monotonic() < deadline:
        for port in ports:
            try:
                return connect((host, port), job.secret, task, patience=min(timeout, 10))
            except OSError as error:
                causes[port] = error
        time.sleep(_RETRY)
    raise WorkerError(f"task {job.task} cannot reach the first task at {host}:{ports[0]}: {causes[ports[0]]}")


def _serve(job: Job, timeout: float) -> NoReturn:
    """It leaves through SystemExit, so that MPI, if the script has loaded it, is finalised."""
    with _call_first_task(job, timeout) as connection:
        give_up_after(connection, timeout)

        def keep_or_hang_up(summons: Summons) -> None:
            if not keep(summons):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

        line, keepers = Channel(connection), []
        try:
            while (message := line.receive()) != _DISMISSAL:
                keepers.append(threading.Thread(target=keep_or_hang_up, args=[message], daemon=True))
                keepers[-1].start()
        except OSError:
            raise WorkerError(f"task {job.task} has lost the first task, which ran the script") from None
    sys.exit(0)


_crew: _Crew | None = None


def attach(timeout: float = 300.0) -> None:
    """Under torchrun, srun or mpirun, return in the first task alone. The others keep ranks for it, and exit with it.

    Args:
        timeout: Seconds that the tasks wait for each other.
    """
    global _crew
    if _crew is not None:
        return
    job = current_job()
    if not isinstance(ase.parallel.world, ase.parallel.MPI) and ase.parallel.world.size > 1:
        raise InputError("ASE_PARALLEL_WORLD_HOOK makes ASE's I/O wait for every task, but only one goes on: unset it")
    if job.task > 0:
        _serve(job, timeout)
    _crew = _Crew(job, timeout)
    # The script is now a serial program. ASE's I/O, or MPI's start, would wait for the other tasks to join in.
    if isinstance(ase.parallel.world, ase.parallel.MPI):
        ase.parallel.world.comm = ase.parallel.DummyMPI()
    for name in [name for name in os.environ if name.startswith(MPI_VARIABLES)]:
        del os.environ[name]


def _shape(crew: _Crew, settings: Settings) -> PoolShape:
    tasks, device = crew.tasks, settings.device
    if settings.workers not in (None, len(tasks)):
        raise InputError(f"workers={settings.workers}, but the job has {len(tasks)} tasks, each with one rank")
    seats, hosts = [task.seat for task in tasks], [task.seat.host for task in tasks]
    if device == "auto":
        device = "cuda" if all(task.gpus for task in tasks) else "cpu"
    devices, cores = [], []
    for task, name in zip(tasks, [device] * len(tasks) if isinstance(device, str) else device, strict=True):
        if name != "cpu" and not task.gpus:
            raise InputError(f"device={name!r} is absent in task {task.number}: {task.why_no_gpu}")
        place = hosts[: task.number].count(task.seat.host)
        devices.append(f"cuda:{place % task.gpus}" if name == "cuda" else name)
        sharers = seats.count(task.seat)
        cores.append(task.cores if crew.job.counts_cores_per_task else task.cores // sharers)
        cores[-1] = min(cores[-1], len(task.seat.cores) // sharers or cores[-1])
    return PoolShape(tuple(devices), settings.threads or max(min(cores), 1))


class AttachLauncher(Launcher):
    shape: PoolShape

    def __init__(self, settings: Settings) -> None:
        attach()
        assert _crew is not None
        self._crew, self._timeout, self.shape = _crew, settings.timeout, _shape(_crew, settings)
        self._last: list[RemoteRank] = []

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        crew = self._crew
        if crew.inherited:
            raise InputError('a forked process cannot use launcher="attach": the tasks serve its parent')
        crew.lost.update(index for index, rank in enumerate(self._last) if rank.silent)
        crew.check()
        self._last = gather_ranks(
            crew.address, crew.job.size, self.shape.threads, self._timeout, crew.summon, crew.check
        )
        ranks.extend(self._last)
        return ()
