"""Turns structures into results, whatever happens to the ranks. Calculators made by `share` have one engine."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from ase.data import chemical_symbols

from gpcalc.catalogue.source import ModelSource
from gpcalc.domain.structure import Structure, check_geometry, list_briefly
from gpcalc.errors import GPCalcError, InputError, ModelError, WorkerError, warn
from gpcalc.pool.client import Client
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.launchers.choice import launcher_for
from gpcalc.pool.planner import Planner
from gpcalc.pool.report import Report
from gpcalc.pool.supervisor import RankFailure
from gpcalc.protocol.messages import Ready
from gpcalc.protocol.settings import Settings

Result = TypeVar("Result")

_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


def _check_elements(numbers: np.ndarray, known: Collection[int], model: str) -> None:
    unknown = ~np.isin(numbers, list(known))
    if unknown.any():
        names = [chemical_symbols[z] if 0 <= z < len(chemical_symbols) else z for z in np.unique(numbers[unknown])]
        atoms = list_briefly(np.flatnonzero(unknown))
        raise InputError(f"{model} does not know the element {list_briefly(names)} (atom {atoms})")


class Engine:
    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self._launcher, self.report = launcher_for(settings, len(source.content)), Report(source.name)
        self.report.take_shape(self._launcher.shape)
        self.lock = threading.RLock()
        self.ready: Ready | None = None  # what the ranks said about the model
        self._client: Client | None = None
        self._planner = Planner(settings)
        self._warned_of_close_pair = False
        _engines.add(self)

    def __reduce__(self) -> tuple:
        """A copy starts its own pool when it is first used."""
        return Engine, (self.source, self.settings), {"ready": self.ready}

    def start(self) -> Ready:
        return self._persist(lambda client: client.ready)

    def close(self) -> None:
        with self.lock:
            if self._client:
                self._client.pool.close()
            self._client = None
            self._launcher.close()

    def evaluate(self, structure: Structure) -> Evaluation:
        check_geometry(structure)
        with self.lock:
            evaluation = self._persist(lambda client: self._step(client, structure))
            evaluation.check(self.source.name)
            self.report.steps += 1
            self._warned_of_close_pair &= self._planner.same_atoms(structure)
            self._planner.observe(evaluation)
            self._warn_of_close_pair(evaluation)
            return evaluation

    def hessian_products(
        self, structure: Structure, batches: Iterable[np.ndarray], result_bytes: int
    ) -> Iterator[np.ndarray]:
        """The Hessian times each batch of [atoms, directions, 3]. The caller holds the lock."""
        evaluation = self.evaluate(structure)  # it checks the structure, and gives the sizes that the budget needs
        self._persist(lambda client: client.budget.check_hessian(*evaluation.sizes(), result_bytes))
        for batch in batches:
            products = self._persist(partial(Client.curve, layout=evaluation.layout, structure=structure, batch=batch))
            if not np.isfinite(products).all():
                raise ModelError(f"{self.source.name} gave second derivatives that are not finite")
            yield products

    def _step(self, client: Client, structure: Structure) -> Evaluation:
        """The planner learns only from steps that succeed, so a second attempt gets the same layout."""
        started = time.perf_counter()
        layout = self._planner.reusable_layout(structure, client.ready.cutoff)
        if layout is None:
            _check_elements(structure.numbers, client.ready.elements, self.source.name)
            client.budget.check(len(structure.numbers))
            layout = self._planner.new_layout(structure, client.ready.cutoff, len(client.pool.ranks))
        evaluation = client.step(layout, structure)
        self.report.step_seconds = time.perf_counter() - started
        return evaluation

    def most_atoms(self) -> int:
        """How many would fit in memory at the last step's density."""
        atoms, ghosts, edges = (
            sum(getattr(r, name) for r in self.report.ranks) for name in ("owned", "ghosts", "edges")
        )
        budget = self._persist(lambda client: client.budget)
        with_no_halo = budget.most_atoms(edges / atoms, 0)
        surface = (atoms / max(with_no_halo, 1)) ** (1 / 3)  # ghosts per atom fall as domains grow
        return budget.most_atoms(edges / atoms, ghosts / atoms * surface)

    def _persist(self, action: Callable[[Client], Result]) -> Result:
        """Run `action` on a live pool, replacing the pool if a rank fails in a way that may not repeat."""
        with self.lock:
            failures: list[RankFailure] = []
            for attempt in itertools.count(1):
                try:
                    result = action(self._live_client(failures))
                    break
                except RankFailure as failure:
                    failures.append(failure)
                    if attempt >= failure.attempts:
                        repeated = f"The pool failed {attempt} times in a row. Last, " if attempt > 1 else ""
                        raise WorkerError(f"{repeated}{failure}") from None
                    self.report.restarts += 1
            if failures:
                causes = " Then ".join(failure.summary for failure in failures)
                warn(f"{causes} The pool was replaced and the step computed again; nothing was lost.")
            return result

    def _live_client(self, failures: list[RankFailure]) -> Client:
        if self._client is None or not self._client.pool.usable:
            try:
                self._client = Client(self.source, self.settings, self._launcher, self.report)
            except GPCalcError as error:
                if not failures:
                    raise
                raise WorkerError(f"{failures[-1].summary} The pool cannot be replaced: {error}") from None
            self.ready = self._client.ready
        return self._client

    def _warn_of_close_pair(self, evaluation: Evaluation) -> None:
        if not self._warned_of_close_pair and (pair := evaluation.close_pair()):
            self._warned_of_close_pair = True
            numbers = evaluation.layout.reference.numbers
            first, second = (f"{index} ({chemical_symbols[numbers[index]]})" for index in pair[1:])
            warn(
                f"atoms {first} and {second} are only {pair[0]:.2f} Å apart. Machine-learned potentials have "
                "unphysical holes at such distances: check the structure, its units and the time step."
            )


def _renew_locks() -> None:
    """In a fork, a lock may be held by a thread that no longer exists."""
    for engine in _engines:
        engine.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
