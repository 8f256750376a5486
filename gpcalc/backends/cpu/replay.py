"""A plan that has been compiled for the CPU.

With mailboxes, or on a rank that is alone, a replay is one call of native code on each thread. An exchange over the
network goes through torch, so there the native code returns to Python for its start and for its finish.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpcalc.backends.cpu.sweeps import SweepTables
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Finish, Plan, Start, Sweep, Tiling
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.cpu.replay import COUNTERS, ArgumentRow, LaunchRow, RunRow, SweepRow, generate_replay
from gpcalc.runtime.meter import COLUMNS
from gpcalc.runtime.team import Team
from gpcalc.transport.link import AllToAll


class CpuReplay:
    """It follows `backends.base.Replay`."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._team = plan.workspace.team
        self._meter = plan.workspace.meter
        self._post = plan.link.post
        self._tables = SweepTables(self._team, placement, plan.structure_starts)
        self._native_exchanges: list[AllToAll] = []
        stages = self._compile(plan, placement)

        tables = self._tables
        runs = _table(tables.runs, RunRow._fields)
        self._progress = np.zeros(len(tables) * COUNTERS + len(runs), np.int64)
        self._nanoseconds = np.zeros((self._team.size, 16), np.int64)  # by phase, and padded to keep threads apart
        kernel = load_kernel(generate_replay, "float64").bind(
            sweeps=_table(tables.sweeps, SweepRow._fields),
            runs=runs,
            launches=_table(tables.launches, LaunchRow._fields),
            arguments=_table(tables.arguments, ArgumentRow._fields),
            counters=self._progress[: len(tables) * COUNTERS].reshape(len(tables), COUNTERS),
            filled=self._progress[len(tables) * COUNTERS :],
            signs=self._meter.signs,
        )
        kernels = [
            kernel.bind(nanoseconds=nanoseconds, thread_and_parcels=np.array([thread, tables.parcels]))
            for thread, nanoseconds in enumerate(self._nanoseconds)
        ]
        self._stages = [
            partial(_run_sweeps, self._team, kernels, stage) if isinstance(stage, range) else stage for stage in stages
        ]

    def _compile(self, plan: Plan, placement: Placement) -> list[range | Callable[[], None]]:
        """Fill the tables. Return the stages of a replay: ranges of sweeps, and the calls between them."""
        stages: list[range | Callable[[], None]] = []
        first_sweep = 0
        for entry in plan.entries:
            if isinstance(entry, Sweep):
                self._tables.add(entry)
                continue
            if isinstance(entry, Start):
                exchange = entry.exchange
                sent = placement.tensor(exchange.sent)
                received = placement.tensor(exchange.received)
                all_to_all = AllToAll(plan.link, sent, exchange.send_counts, received, exchange.receive_counts)
            if self._post is not None:
                self._add_native_half(entry, all_to_all)
                continue
            stages.append(range(first_sweep, len(self._tables)))
            stages.append(all_to_all.start if isinstance(entry, Start) else all_to_all.finish)
            first_sweep = len(self._tables)
        stages.append(range(first_sweep, len(self._tables)))
        return [stage for stage in stages if stage != range(0)]

    def _add_native_half(self, entry: Start | Finish, all_to_all: AllToAll) -> None:
        if isinstance(entry, Start):
            self._native_exchanges.append(all_to_all)
            action = Action("exchange", all_to_all.sending_kernel(), arrays={})
        else:
            action = Action("waiting", all_to_all.receiving_kernel(), arrays={})
        self._tables.add(Sweep(range(1), [action], Tiling.WHOLE))

    def __call__(self) -> None:
        self._progress.fill(0)
        self._nanoseconds.fill(0)
        for all_to_all in self._native_exchanges:
            all_to_all.record()
        for stage in self._stages:
            stage()

        # The threads' mean time, unlike their sum, adds up to the time on the clock.
        seconds = self._meter.seconds
        for nanoseconds in self._nanoseconds.tolist():
            for phase, spent in zip(COLUMNS, nanoseconds, strict=False):
                seconds[phase] += spent * 1e-9 / self._team.size

        if self._post is not None:
            self._post.check()
        if self._tables.errors:
            first, *_ = self._tables.errors
            self._tables.errors.clear()
            raise first


def _run_sweeps(team: Team, kernels: list[Kernel], sweeps: range) -> None:
    if team.size == 1:
        kernels[0](sweeps.start, len(sweeps))
    else:
        team.run(lambda kernel: kernel(sweeps.start, len(sweeps)), kernels)


def _table(values: list[int], columns: tuple[str, ...]) -> np.ndarray:
    return np.array(values, np.int64).reshape(-1, len(columns))
