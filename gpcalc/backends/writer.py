"""Writes the entries of a plan that every layer has: sweeps over the atoms, moves of rows, and halo exchanges."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

from gpcalc.backends import chores
from gpcalc.backends.base import Backend, GraphArrays
from gpcalc.backends.plan import Action, Array, Buffer, Exchange, Plan, Tiling

_ATOMS_OF_A_SMALL_RANK = 1000  # local ones; up to here memory does not matter, and a plan keeps whatever saves it time


class PlanWriter:
    """A new plan, with the graph and the back end that it is for. Each method appends to the plan."""

    def __init__(self, backend: Backend, graph: GraphArrays) -> None:
        self.backend = backend
        self.graph = graph
        self.plan = Plan(graph.workspace, graph.halo.link, graph.structure_starts)
        self.saves_memory = len(graph.numbers) > _ATOMS_OF_A_SMALL_RANK  # by computing some arrays twice

    def for_graph(self, graph: GraphArrays) -> "PlanWriter":
        """A writer of the same plan, for other vectors of the same edges."""
        other = copy.copy(self)
        other.graph = graph
        return other

    def sweep_owned(self, actions: Sequence[Action]) -> None:
        """Run actions of node operations on all owned atoms."""
        self.plan.sweep(range(self.graph.owned), actions)

    def sweep_while_fetching(self, local: Array, actions: Sequence[Action], tiling: Tiling) -> None:
        """Run actions that read the ghosts' rows of `local`. The interior atoms are computed while those travel."""
        interior = self.graph.halo.plan.interior
        wait_for_ghosts = self.start_fetch(local)
        self.plan.sweep(range(interior), actions, tiling)
        wait_for_ghosts()
        self.plan.sweep(range(interior, self.graph.owned), actions, tiling)

    def sweep_while_returning(self, local: Array, actions: Sequence[Action], tiling: Tiling, done: int = 0) -> None:
        """The same for actions that add to the ghosts' rows. The first `done` interior atoms are left out."""
        interior = self.graph.halo.plan.interior
        self.plan.sweep(range(interior, self.graph.owned), actions, tiling)  # only these have ghost senders
        wait_for_other_ranks = self.start_return(local)
        self.plan.sweep(range(done, interior), actions, tiling)
        wait_for_other_ranks()

    def zero(self, target: Array) -> None:
        self.plan.sweep(range(len(target)), [self.backend.chore("other", chores.zero, target=target)])

    def copy(self, source: Array, target: Array) -> None:
        self.plan.sweep(range(len(target)), [self.backend.chore("other", chores.copy, source=source, target=target)])

    def add(self, source: Array, target: Array) -> None:
        self.plan.sweep(range(len(target)), [self.backend.chore("other", chores.add, source=source, target=target)])

    def start_fetch(self, local: Array) -> Callable[[], None]:
        """Start to fill the ghosts' rows of `local` with their owners'. Call the result where they are needed."""
        halo = self.graph.halo
        packed = self._room_for_sent_rows(local)
        if len(packed):
            pack = self.backend.chore("exchange", chores.gather, table=local, indices=halo.send_rows, target=packed)
            self.plan.sweep(range(len(packed)), [pack])
        exchange = Exchange(packed, halo.plan.send_counts, local[halo.plan.owned :], halo.plan.receive_counts)
        self.plan.start(exchange)
        return partial(self.plan.finish, exchange)

    def start_return(self, local: Array) -> Callable[[], None]:
        """The reverse of a fetch: add the ghosts' rows to their owners'. Only the finish touches the owned rows."""
        halo = self.graph.halo
        packed = self._room_for_sent_rows(local)
        exchange = Exchange(local[halo.plan.owned :], halo.plan.receive_counts, packed, halo.plan.send_counts)
        self.plan.start(exchange)

        def finish() -> None:
            self.plan.finish(exchange)
            if len(packed):
                arrays = {"source": packed, "indices": halo.send_rows, "table": local}
                unpack = self.backend.chore("exchange", chores.scatter_add, **arrays)
                self.plan.sweep(range(len(packed)), [unpack], Tiling.WHOLE)

        return finish

    def _room_for_sent_rows(self, local: Array) -> Buffer:
        """For the owned rows that other ranks have as ghosts."""
        return Buffer((len(self.graph.halo.plan.send_rows), *local.shape[1:]), local.dtype)
