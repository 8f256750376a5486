"""The driver's side of one pool's life: start it, send it layouts, ask it for steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcalc.catalogue.source import ModelSource
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.errors import warn
from gpcalc.pool.budget import MemoryBudget
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.launchers.base import Launcher
from gpcalc.pool.report import Report, record
from gpcalc.pool.supervisor import Pool
from gpcalc.protocol.messages import Curve, Ready, Rebuild, Refused, Start, Step
from gpcalc.protocol.settings import Settings

_LEAST_START_TIMEOUT = 10.0  # seconds; importing torch from a cold disk shows little progress


class Client:
    def __init__(self, source: ModelSource, settings: Settings, launcher: Launcher, report: Report) -> None:
        self._settings, self._report = settings, report
        self._layout: Layout | None = None
        self.pool = Pool(launcher, len(source.content))
        assert launcher.shape is not None
        (devices, threads), fused = launcher.shape, settings.kernels == "fused"
        report.take_shape(launcher.shape)
        starts = [
            Start(rank, len(devices), threads, device, source, settings, self.pool.mailboxes)
            for rank, device in enumerate(devices)
        ]
        try:
            readies = self._ask(starts, max(settings.timeout, _LEAST_START_TIMEOUT), timed=False)
        except BaseException:
            self.pool.close()
            raise
        self.ready: Ready = readies[0]
        savings = {
            'kernels="fused", ': not fused,
            'dtype="float32", ': settings.dtype == "float64",
            'partition="spatial", ': settings.partition == "index",
        }
        advice = "".join(text for text, applies in savings.items() if applies)
        self.budget = MemoryBudget(readies, self.pool.ranks, advice)
        for rank, process in zip(report.ranks, self.pool.ranks, strict=True):
            rank.pid, rank.host = process.pid, process.host

    def _ask(self, requests: Sequence[object], timeout: float, timed: bool = True) -> list[Any]:
        try:
            replies = self.pool.ask(requests, timeout)
        except BaseException:
            self.pool.close()
            raise
        record(self._report, replies, timed)
        for text in dict.fromkeys(text for reply in replies for text in reply.warnings):
            warn(text)
        for reply in replies:
            if isinstance(reply.body, Refused) and reply.body.error:
                raise reply.body.error
        return [reply.body for reply in replies]

    def step(self, layout: Layout, structure: Structure) -> Evaluation:
        return Evaluation(layout, self._ask(self._steps(layout, structure), self._settings.timeout), structure.volume)

    def curve(self, layout: Layout, structure: Structure, batch: np.ndarray) -> np.ndarray:
        steps = zip(self._steps(layout, structure), layout.owned, strict=True)
        curves = [Curve(step.positions, step.cell, step.info, batch[ids]) for step, ids in steps]
        return layout.to_caller_order(self._ask(curves, self._settings.timeout, timed=False))

    def _steps(self, layout: Layout, structure: Structure) -> list[Step]:
        if layout is not self._layout:
            self._rebuild(layout)
        info = {key: structure.info[key] for key in self.ready.info_keys if key in structure.info}
        return [Step(structure.positions.take(ids, axis=0), structure.cell, info) for ids in layout.owned]

    def _rebuild(self, layout: Layout) -> None:
        self._layout = None
        numbers, positions = layout.reference.numbers, layout.reference.positions
        composition = layout.reference.composition()
        rebuilds = [
            Rebuild(ids, numbers[ids], positions.take(ids, axis=0), layout.lattice, layout.origin, composition)
            for ids in layout.owned
        ]
        sizes = self._ask(rebuilds, self._settings.timeout)
        within_cutoff = (self.ready.cutoff / (self.ready.cutoff + self._settings.skin)) ** 3
        edges = int(within_cutoff * sum(size.skin_edges for size in sizes))
        self.budget.check(len(numbers), sum(size.ghosts for size in sizes), edges)
        self._layout = layout
        self._report.rebuilds += 1
