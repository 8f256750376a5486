"""The batch job: compute the results of many small structures, each of them whole on one rank."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpcalc.domain.batch import Batch
from gpcalc.domain.structure import Structure
from gpcalc.pool import dealing
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.protocol.messages import ClosePair, EvaluateBatch, EvaluatedBatch

Outcome = dict[str, Any] | str  # the results by ASE's names, or an error
OnClosePair = Callable[[int, ClosePair], None]  # gets the structure's place


def run(engine: Engine, structures: Sequence[Structure], graph_atoms: int, on_close_pair: OnClosePair) -> list[Outcome]:
    """Return each structure's outcome. Their info must have only the entries that the model reads.

    Raises:
        GPCalcError: If the pool cannot be started or keeps failing, or the model's file has changed.
    """
    outcomes: dict[int, Outcome] = {}

    def attempt(client: Client, places: list[int]) -> None:
        while left := [place for place in places if place not in outcomes]:
            hands, batches, errors = _deal(client, [structures[place] for place in left])
            outcomes.update((left[index], error) for index, error in errors.items())
            requests = [batch and EvaluateBatch(batch, graph_atoms, engine.source.name) for batch in batches]
            for hand, reply in zip(hands, dealing.ask(client, requests), strict=True):
                if reply is not None:
                    take([left[index] for index in hand], reply)

    def take(places: list[int], reply: EvaluatedBatch) -> None:
        results = reply.results
        for index, place in enumerate(places):
            outcomes[place] = results.errors.get(index) or results.properties(index)
        if reply.close_pair is not None:
            index, pair = reply.close_pair
            close_pairs.append((places[index], pair))

    close_pairs: list[tuple[int, ClosePair]] = []
    if structures:
        outcomes |= dealing.run_isolating(engine, list(range(len(structures))), attempt)
    if close_pairs:
        on_close_pair(*min(close_pairs))
    return [outcomes[place] for place in range(len(structures))]


def _deal(client: Client, structures: list[Structure]) -> tuple[list[list[int]], list[Batch | None], dict[int, str]]:
    """Return the places of each rank's structures, each rank's batch, and the errors of some other structures."""
    if client.mixtures:
        hands, errors = dealing.deal_by_system(client, structures)
        return hands, [Batch.of([structures[place] for place in hand]) if hand else None for hand in hands], errors
    everything = Batch.of(structures)
    work = dealing.estimate_work(everything.sizes, everything.cells, everything.pbcs, client.ready.cutoff)
    middles = np.cumsum(work) - work / 2
    cuts = np.searchsorted(middles, np.linspace(0, work.sum(), len(client.pool.ranks) + 1)).tolist()
    hands = [list(range(start, stop)) for start, stop in itertools.pairwise(cuts)]
    return hands, [everything.take(np.array(hand)) if hand else None for hand in hands], {}
