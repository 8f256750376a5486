"""Ranks as children of the driver, reached over socket pairs that have no address."""

import itertools
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from gpcalc.errors import InputError, WorkerError, warn
from gpcalc.pool.budget import check_room_for_ranks, ranks_that_fit
from gpcalc.pool.gpus import visible_gpus
from gpcalc.pool.launchers.base import Launcher, PoolShape, RankHandle, Vitals
from gpcalc.pool.launchers.environment import rank_environment
from gpcalc.pool.launchers.job import current_job
from gpcalc.pool.launchers.process import RankProcess
from gpcalc.pool.resources import choose_workers_and_threads, cores_by_rank
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox, mailboxes_suit


class LocalRank(RankHandle):
    def __init__(self, threads: int, cores: list[int], shared_descriptors: list[int]) -> None:
        with ExitStack() as their_ends, ExitStack() as our_ends:
            pairs = [socket.socketpair() for _ in range(2)]
            ours = [our_ends.enter_context(end) for end, _ in pairs]
            control, log = (their_ends.enter_context(end) for _, end in pairs)
            self._process = RankProcess(control, log, rank_environment(threads), cores, shared_descriptors)
            our_ends.pop_all()
        super().__init__(*ours)
        self.pid = self._process.pid

    def vitals(self, patience: float = 0) -> Vitals:
        return self._process.vitals()

    def how_it_ended(self, patience: float = 0) -> str | None:
        return self._process.how_it_ended(patience)

    def kill(self) -> None:
        self._process.kill()
        super().kill()

    def reap(self) -> None:
        self._process.reap()


def _shape(settings: Settings, model_bytes: int) -> PoolShape:
    names = (settings.device,) if isinstance(settings.device, str) else settings.device
    count, absence = (0, "") if set(names) == {"cpu"} else visible_gpus()
    if names in (("auto",), ("cuda",)) and count:
        names = tuple(f"cuda:{index}" for index in range(count))
    elif names == ("auto",):
        names = ("cpu",)
    for name in names:
        if name != "cpu" and int(name.partition(":")[2] or 0) >= count:
            raise InputError(f"device={name!r} is absent: {absence or f'the last visible GPU is cuda:{count - 1}'}")
    wanted = settings.workers or (None if names == ("cpu",) else len(names))
    workers, threads = choose_workers_and_threads(wanted, settings.threads, ranks_that_fit(model_bytes))
    return PoolShape(tuple(itertools.islice(itertools.cycle(names), workers)), threads)


class LocalLauncher(Launcher):
    shape: PoolShape

    def __init__(self, settings: Settings, model_bytes: int) -> None:
        self.shape, self._warned = _shape(settings, model_bytes), False

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        size, threads = len(self.shape.devices), self.shape.threads
        check_room_for_ranks(size, model_bytes)
        if not self._warned and (job := current_job()).size > 1:
            self._warned = True
            warn(
                f"{job.evidence}: if this script runs once per task, every task starts its own pool and repeats "
                'the same work. Use launcher="attach", or run it as a single task with several cores.'
            )
        mailboxes: list[Mailbox] = []  # the ranks inherit these descriptors under the same numbers
        try:
            mailboxes.extend(Mailbox.create() for _ in range(size) if mailboxes_suit(size))
            shared = [descriptor for mailbox in mailboxes for descriptor in mailbox]
            ranks.extend(LocalRank(threads, cores, shared) for cores in cores_by_rank(size, threads))
        except OSError as error:
            raise WorkerError(f"cannot start rank {len(ranks)} of {size}: {error}") from error
        finally:
            for descriptor in itertools.chain(*mailboxes):
                os.close(descriptor)
        return mailboxes
