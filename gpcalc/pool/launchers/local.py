"""Ranks as children of the driver, reached over socket pairs that have no address."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from gpcalc.errors import InputError, WorkerError, warn
from gpcalc.pool.budget import check_room_for_ranks, ranks_that_fit
from gpcalc.pool.gpus import visible_gpus, warn_if_a_search_failed
from gpcalc.pool.launchers.base import Launcher, PoolShape, RankHandle, Vitals
from gpcalc.pool.launchers.cluster_job import current_job
from gpcalc.pool.launchers.environment import rank_environment
from gpcalc.pool.launchers.process import RankProcess
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox, mailboxes_suit
from gpcalc.runtime.resources import choose_workers_and_threads, cores_by_rank


class LocalRank(RankHandle):
    """A rank that is a child of the driver. Making one starts its process."""

    def __init__(self, threads: int, cores: list[int], shared_descriptors: list[int]) -> None:
        # The driver closes the rank's ends in any case, and its own only if the process does not start.
        with ExitStack() as always, ExitStack() as on_failure:
            control, ranks_control = socket.socketpair()
            on_failure.enter_context(control)
            always.enter_context(ranks_control)
            log, ranks_log = socket.socketpair()
            on_failure.enter_context(log)
            always.enter_context(ranks_log)
            self._process = RankProcess(ranks_control, ranks_log, rank_environment(threads), cores, shared_descriptors)
            on_failure.pop_all()
        super().__init__(control, log)
        self.pid = self._process.pid
        self.cores = cores

    def vitals(self, patience: float = 0) -> Vitals:
        return self._process.vitals()

    def how_it_ended(self, patience: float = 0) -> str | None:
        return self._process.how_it_ended(patience)

    def kill(self) -> None:
        self._process.kill()
        super().kill()

    def reap(self) -> None:
        self._process.reap()


class LocalLauncher(Launcher):
    """Starts all ranks on the driver's own host."""

    shape: PoolShape

    def __init__(self, settings: Settings, model_bytes: int) -> None:
        self.shape = _shape(settings, model_bytes)
        self._has_warned = False

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        size = len(self.shape.devices)
        threads = self.shape.threads
        check_room_for_ranks(size, model_bytes)
        self._warn_once_of_other_tasks()
        mailboxes: list[Mailbox] = []
        descriptors: list[int] = []  # of all mailboxes; the ranks inherit them under the same numbers
        try:
            if mailboxes_suit(size):
                for _ in range(size):
                    mailbox = Mailbox.create()
                    mailboxes.append(mailbox)
                    descriptors.extend(mailbox)
            for cores in cores_by_rank(size, threads):
                ranks.append(LocalRank(threads, cores, descriptors))
        except OSError as error:
            raise WorkerError(f"cannot start rank {len(ranks)} of {size}: {error}") from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return mailboxes

    def _warn_once_of_other_tasks(self) -> None:
        job = current_job()
        if job.size > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"{job.evidence}: if this script runs once per task, every task starts its own pool and repeats "
                'the same work. Use launcher="attach", or run it as a single task with several cores.'
            )


def _shape(settings: Settings, model_bytes: int) -> PoolShape:
    """By default each GPU gets one rank, or else the ranks fill the cores. More ranks take the devices in turn."""
    devices = _devices(settings.device)
    wanted_workers = settings.workers
    if wanted_workers is None and devices != ("cpu",):
        wanted_workers = len(devices)
    workers, threads = choose_workers_and_threads(wanted_workers, settings.threads, ranks_that_fit(model_bytes))
    return PoolShape(tuple(devices[rank % len(devices)] for rank in range(workers)), threads)


def _devices(wanted: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return the devices that the `device` argument stands for on this host."""
    names = (wanted,) if isinstance(wanted, str) else wanted
    if set(names) == {"cpu"}:  # looking for GPUs can take seconds
        return names
    count, why_none = visible_gpus()
    if count > 0 and names in (("auto",), ("cuda",)):
        return tuple(f"cuda:{index}" for index in range(count))
    if names == ("auto",):
        warn_if_a_search_failed({"this host": why_none})
        return ("cpu",)
    for name in names:
        _, _, index = name.partition(":")
        if name != "cpu" and int(index or 0) >= count:
            reason = why_none or f"the last visible GPU is cuda:{count - 1}"
            raise InputError(f"device={name!r} is absent: {reason}")
    return names
