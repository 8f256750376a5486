"""Ranks under the tasks of torchrun, srun or mpirun. The first task is the driver, and every task keeps one rank."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import ase.parallel

from gpcalc.errors import InputError
from gpcalc.pool.gpus import warn_if_a_search_failed
from gpcalc.pool.launchers.base import Launcher, PoolShape, RankHandle
from gpcalc.pool.launchers.cluster_job import current_job
from gpcalc.pool.launchers.environment import MPI_VARIABLES
from gpcalc.pool.launchers.remote import RemoteRank, gather_ranks
from gpcalc.pool.launchers.tasks import OtherTasks, Task, serve_first_task
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox

_other_tasks: OtherTasks | None = None  # set in the first task, once it has attached


def attach(timeout: float = 300.0) -> None:
    """Turn the tasks of torchrun, srun or mpirun into one serial script with a rank on every task.

    Those launchers start the script once for each task. This function returns only in the first task, so the rest of
    the script runs once. The other tasks stay in it, run ranks for every calculator that has `launcher="attach"`, and
    exit when the script ends. Call it before anything that must not happen once per task, such as writing a file. A
    second call does nothing.

    The tasks admit only those who know a secret: `GPCALC_SECRET` if it is set, and otherwise a random one from the
    launcher or from a private file. If they have no private way to share one, they go on with a warning.

    Args:
        timeout: Seconds that the tasks wait for each other.

    Raises:
        InputError: If the tasks cannot tell where to meet, or ASE is set up to wait for every task in its I/O.
        WorkerError: If a task does not turn up in time.
    """
    global _other_tasks
    if _other_tasks is not None:
        return
    job = current_job()
    if not isinstance(ase.parallel.world, ase.parallel.MPI) and ase.parallel.world.size > 1:
        raise InputError("ASE_PARALLEL_WORLD_HOOK makes ASE's I/O wait for every task, but only one goes on: unset it")
    if job.task > 0:
        serve_first_task(job, timeout)
    _other_tasks = OtherTasks(job, timeout)
    _become_serial()


def _become_serial() -> None:
    """Hide the other tasks from ASE's I/O and from MPI's start, which would both wait for them to join in."""
    if isinstance(ase.parallel.world, ase.parallel.MPI):
        ase.parallel.world.comm = ase.parallel.DummyMPI()
    for name in list(os.environ):
        if name.startswith(MPI_VARIABLES):
            del os.environ[name]


class AttachLauncher(Launcher):
    """Has each task of the cluster job start one rank. It can replace a lost rank, but not a lost task."""

    shape: PoolShape

    def __init__(self, settings: Settings) -> None:
        attach()
        assert _other_tasks is not None
        self.shape = _shape(_other_tasks, settings)
        self._tasks = _other_tasks
        self._timeout = settings.timeout
        self._last_ranks: list[RemoteRank] = []

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        tasks = self._tasks
        if tasks.inherited:
            raise InputError('a forked process cannot use launcher="attach": the tasks serve its parent')
        # The line to a host that is out of reach still looks open, so only the last pool knows of it.
        tasks.lost.update(index for index, rank in enumerate(self._last_ranks) if rank.silent)
        tasks.check()
        self._last_ranks = gather_ranks(
            host=tasks.address,
            size=tasks.job.size,
            threads=self.shape.threads,
            timeout=self._timeout,
            invite=tasks.invite,
            check=tasks.check,
        )
        ranks.extend(self._last_ranks)
        return ()


def _shape(other_tasks: OtherTasks, settings: Settings) -> PoolShape:
    """Give each task one rank. By default all get as many threads as the task with the fewest cores can run."""
    tasks = other_tasks.all_tasks
    if settings.workers not in (None, len(tasks)):
        raise InputError(f"workers={settings.workers}, but the job has {len(tasks)} tasks, each with one rank")
    devices = _devices(tasks, settings.device)
    fewest_cores = min(_own_cores(task, tasks) for task in tasks)
    return PoolShape(devices, settings.threads or max(fewest_cores, 1))


def _devices(tasks: list[Task], wanted: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return each task's device. With "cuda", the tasks on one host take its GPUs in turn."""
    if wanted == "auto":
        wanted = "cuda" if all(task.gpus for task in tasks) else "cpu"
        warn_if_a_search_failed({task.host_cores.host: task.why_no_gpu for task in tasks})
    names = [wanted] * len(tasks) if isinstance(wanted, str) else wanted
    hosts = [task.host_cores.host for task in tasks]
    devices = []
    for task, name in zip(tasks, names, strict=True):
        if name != "cpu" and not task.gpus:
            raise InputError(f"device={name!r} is absent in task {task.number}: {task.why_no_gpu}")
        if name == "cuda":
            place_on_host = hosts[: task.number].count(task.host_cores.host)
            devices.append(f"cuda:{place_on_host % task.gpus}")
        else:
            devices.append(name)
    return tuple(devices)


def _own_cores(task: Task, tasks: list[Task]) -> int:
    """Return how many cores a task has to itself. Each limit is divided once, among the tasks that it holds for."""
    sharers = sum(other.host_cores == task.host_cores for other in tasks)
    on_host = sum(other.host_cores.host == task.host_cores.host for other in tasks)
    # Where SLURM's grant to each task is what limits the usable cores, they are divided already.
    is_divided = task.usable_cores == task.granted_to_task
    limits = [task.usable_cores if is_divided else task.usable_cores // sharers]
    if task.host_cores.cores:  # some systems do not list them
        limits.append(len(task.host_cores.cores) // sharers)
    if task.granted_on_host:  # torchrun or mpirun may start more tasks than SLURM knows of
        limits.append(task.granted_on_host // on_host)
    return min(limits)
