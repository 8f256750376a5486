"""Deal whole structures to the ranks, and see their requests through. The batch job and the relax job both do so."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpcalc.domain.batch import MOST_ATOMS_KEPT_WHOLE
from gpcalc.domain.elements import check_elements
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError, WorkerError, briefly
from gpcalc.motion.balance import EDGES_PER_ATOM
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import merge
from gpcalc.protocol.messages import Idle

_ATOMS_FOR_A_THREAD = 900  # in one graph; more would save no time
_ATOMS_FOR_A_GPU = 16_000
_MOST_ATOMS = 16_000
_GRAPHS_IN_A_REQUEST = 5  # for each rank; with experts, one takes long enough
_GENEROUS_EDGES = 200  # for each atom, in estimates of memory
_USUAL_DENSITY = 0.05  # atoms per Å³, where there is no cell to tell
_MOST_FATAL_STRUCTURES = 2  # in a row; with more, the fault is not the structures'


class Limits(NamedTuple):
    """How much a pool takes at once."""

    ranks: int
    graph_atoms: int  # a rank joins structures until they have so many
    whole_atoms: int  # a structure with more is split in space
    request_atoms: int  # that all ranks together evaluate before they wait for each other


def limits_of(client: Client) -> Limits:
    """The counts are lower than usual where memory is short."""
    ranks = len(client.pool.ranks)
    wished = _ATOMS_FOR_A_GPU if client.ready.gpu else min(_ATOMS_FOR_A_THREAD * client.report.threads, _MOST_ATOMS)
    fitting = client.budget.most_atoms(_GENEROUS_EDGES, ghosts_per_atom=0) // ranks
    room = max(fitting // 2, 1)  # a graph that is nearly full may take one more structure
    graph_atoms = min(wished, room)
    graphs = 1 if client.mixtures else _GRAPHS_IN_A_REQUEST
    return Limits(ranks, graph_atoms, min(MOST_ATOMS_KEPT_WHOLE, room), request_atoms=graphs * graph_atoms * ranks)


def estimate_work(sizes: np.ndarray, cells: np.ndarray, pbcs: np.ndarray, cutoff: float) -> np.ndarray:
    """Guess each structure's work, counted in edges. Only the balance of the ranks depends on it."""
    with np.errstate(all="ignore"):
        densities = sizes / abs(np.linalg.det(cells))
    is_crystal = pbcs.all(axis=1) & (densities < 1)
    neighbours = np.where(is_crystal, densities, _USUAL_DENSITY) * (4 / 3 * np.pi * cutoff**3)
    return sizes * (EDGES_PER_ATOM + np.where(pbcs.any(axis=1), neighbours, np.minimum(neighbours, sizes)))


def deal_by_system(client: Client, structures: Sequence[Structure]) -> tuple[list[list[int]], dict[int, str]]:
    """Deal for a model with experts, which a rank can hold merged for only one composition and info.

    Returns:
        The places of each rank's structures, and the errors of some others. Any further ones must wait.
    """
    by_system: dict[bytes, list[int]] = defaultdict(list)
    for place, structure in enumerate(structures):
        by_system[pickle.dumps((sorted(structure.numbers.tolist()), structure.info))].append(place)
    ranks = len(client.pool.ranks)
    hands = list(by_system.values())[:ranks]
    while len(hands) < ranks:
        largest = max(hands, key=len)
        half = (len(largest) + 1) // 2
        hands.append(largest[half:])
        del largest[half:]

    errors = {}
    for rank, hand in enumerate(hands):
        if not hand:
            continue
        first = structures[hand[0]]
        try:
            check_elements(first.numbers, client.ready.elements, client.report.model)
            merge.run(client, first.composition(), first.info, ranks=[rank])
        except InputError as error:
            errors[hand[0]] = str(error)
            hand.clear()
    return hands, errors


def ask(client: Client, requests: Sequence[object | None]) -> list[Any]:
    """Send each rank its request, if it has one. Book the work in the report, and return the bodies of the replies."""
    started = time.perf_counter()
    replies = client.ask([Idle() if request is None else request for request in requests], timed=True)
    report = client.report
    evaluations = 0
    for entry, reply in zip(report.ranks, replies, strict=True):
        if reply.body is not None and reply.body.costs.evaluations:
            evaluations += reply.body.costs.evaluations
            entry.owned = reply.body.costs.atoms
            entry.edges = reply.body.costs.edges
            entry.ghosts = entry.bytes_exchanged = 0
    if evaluations:
        report.steps += evaluations
        report.step_seconds = (time.perf_counter() - started) / evaluations
    return [reply.body for reply in replies]


class Blame:
    """Takes a structure on which pool after pool has failed for the cause, unless too many have been taken."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._count = 0

    def error_for(self, failure: WorkerError) -> str:
        """Return the structure's error.

        Raises:
            WorkerError: If no pool can be started, or this is not the first or the second such structure.
        """
        self._engine.start()
        self._count += 1
        if self._count > _MOST_FATAL_STRUCTURES:
            raise failure
        return briefly(failure).replace("\n", " ")

    def forget(self) -> None:
        """Start the count again, since the pool has shown that it works."""
        self._count = 0


def run_isolating(engine: Engine, places: list[int], attempt: Callable[[Client, list[int]], None]) -> dict[int, str]:
    """Call `attempt` as `Engine.run` would. If pool after pool fails, find the structure to blame by halving.

    Returns:
        The error of each such structure, by its place.

    Raises:
        WorkerError: If no pool can be started, or three structures in a row end theirs.
    """
    errors: dict[int, str] = {}
    blame = Blame(engine)

    def run(some: list[int]) -> None:
        try:
            engine.run(lambda client: attempt(client, some))
            blame.forget()
        except WorkerError as failure:
            if len(some) == 1:
                errors[some[0]] = blame.error_for(failure)
                return
            engine.start()
            run(some[: len(some) // 2])
            run(some[len(some) // 2 :])

    run(places)
    return errors
