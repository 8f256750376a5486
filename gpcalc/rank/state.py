"""What a rank keeps from one job to the next."""

import resource
from typing import Any

import numpy as np

from gpcalc.graph.shard import Shard
from gpcalc.protocol.settings import Settings
from gpcalc.rank.driver_line import DriverLine
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.rendezvous import DriverStore
from gpcalc.rank.stepper import Stepper
from gpcalc.rank.trainer import Trainer
from gpcalc.runtime.meter import Meter, peak_memory
from gpcalc.transport.link import Link


class RankState:
    """Every job gets this. The driver can make all of it again, which is why a lost rank can be replaced.

    Attributes:
        driver: The line to the driver.
        meter: The clock and the counters of the current request.
        store: Where the ranks exchange their addresses. It must live as long as the process groups do.
        link: The connection to the other ranks. Until the start job has joined them, the rank is alone.
        settings: The calculator's arguments, which the start job sets.
        models: The torch modules, which the start job sets. Only a committee has several.
        evaluator: The terms and the current neighbour list, which the start job sets.
        kept_lists: Those that a `Recall` may ask for, by their labels.
        inner, inner_models: The same two for the inner model of dynamics, once the inner job has loaded one.
        stepper: The atoms that this rank moves, once the advance job has placed some.
        known_to_driver: Their arrays, as the driver has last sent or received them.
        trainer: What the learn job needs, once it has begun.
    """

    settings: Settings
    models: list[Any]
    evaluator: Evaluator

    def __init__(self, driver: DriverLine, meter: Meter) -> None:
        self.driver = driver
        self.meter = meter
        self.store = DriverStore(driver)
        self.link = Link(None, meter)
        self._peak_memory = 0
        self._signs_of_growth = (-1, -1, -1)
        self.kept_lists: dict[int, Shard] = {}
        self.inner: Evaluator | None = None
        self.inner_models: list[Any] = []
        self.stepper: Stepper | None = None
        self.known_to_driver: dict[str, np.ndarray] = {}
        self.trainer: Trainer | None = None

    def peak_memory(self) -> int:
        """Return the process's largest resident size in bytes, plus the outbox that it shares with other ranks."""
        # Asking the system is a fair part of a small step. Memory grows only by page faults or larger messages.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        signs = usage.ru_minflt, usage.ru_majflt, self.meter.bytes_sent
        if signs != self._signs_of_growth:
            self._signs_of_growth = signs
            outbox = self.link.post.bytes_held if self.link.post else 0
            self._peak_memory = peak_memory() + outbox
        return self._peak_memory
