"""The relax job: have the ranks relax many small structures for a while, each of them whole on one rank.

The ranks hand back every relaxation that is not finished. So the next request may deal them out anew, a lost rank
loses only one request's work, and other jobs may come in between.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpcalc.pool import dealing
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.protocol.messages import ClosePair, RelaxBatch
from gpcalc.relaxation.goal import Goal, Problem, Relaxed

_SECONDS = 2.0  # of a request; with shorter ones, handing back costs more than dealing anew gains
_SECONDS_WITH_EXPERTS = 10.0  # dealing anew may mean merging anew


@dataclass(eq=False)
class Task:
    """One structure's relaxation, as the driver knows it."""

    problem: Problem
    state: bytes | None = None  # once a rank has begun it
    outcome: Relaxed | str | None = None  # once it has ended, well or with an error
    close_pair: ClosePair | None = None  # in the last structure


def run(engine: Engine, goal: Goal, tasks: Sequence[Task], graph_atoms: int, more_are_waiting: bool) -> None:
    """Bring some tasks, none of which has an outcome, further. The earliest are served first.

    Raises:
        GPCalcError: If the pool cannot be started or keeps failing, or the model's file has changed.
    """

    def attempt(client: Client, places: list[int]) -> None:
        chosen = [tasks[place] for place in places if tasks[place].outcome is None]
        if not chosen:
            return
        hands = _deal(client, chosen)
        seconds = _SECONDS_WITH_EXPERTS if client.mixtures else _SECONDS
        may_end_early = more_are_waiting and not client.mixtures
        requests: list[RelaxBatch | None] = [None] * len(hands)
        for rank, hand in enumerate(hands):
            if hand:
                work = [task.state or task.problem for task in hand]
                requests[rank] = RelaxBatch(goal, work, seconds, may_end_early, graph_atoms, engine.source.name)

        for hand, reply in zip(hands, dealing.ask(client, requests), strict=True):
            if reply is None:
                continue
            for task, outcome in zip(hand, reply.outcomes, strict=True):
                if isinstance(outcome, bytes):
                    task.state = outcome
                elif outcome is not None:
                    task.state = None
                    task.outcome = outcome
            if reply.close_pair is not None:
                index, pair = reply.close_pair
                hand[index].close_pair = pair

    for place, error in dealing.run_isolating(engine, list(range(len(tasks))), attempt).items():
        tasks[place].outcome = error


def _deal(client: Client, tasks: list[Task]) -> list[list[Task]]:
    """Give each task in turn to the rank that has the least work so far."""
    structures = [task.problem.structure for task in tasks]
    if client.mixtures:
        places, errors = dealing.deal_by_system(client, structures)
        for place, error in errors.items():
            tasks[place].outcome = error
        return [[tasks[place] for place in hand] for hand in places]

    work = dealing.estimate_work(
        sizes=np.array([len(structure.numbers) for structure in structures]),
        cells=np.array([structure.cell for structure in structures]),
        pbcs=np.array([structure.pbc for structure in structures]),
        cutoff=client.ready.cutoff,
    )
    hands: list[list[Task]] = [[] for _ in client.pool.ranks]
    loads = [(0.0, rank) for rank in range(len(hands))]
    for task, own_work in zip(tasks, work.tolist(), strict=True):
        load, rank = loads[0]
        hands[rank].append(task)
        heapq.heapreplace(loads, (load + own_work, rank))
    return hands
