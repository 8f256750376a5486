"""The relax job: relax some whole structures together for a while, and hand back those that are not finished."""

import math
import pickle
import time
from collections import deque

from gpcalc.domain.batch import Batch
from gpcalc.errors import GPCalcError
from gpcalc.protocol.messages import ClosePair, RelaxBatch, RelaxedBatch
from gpcalc.rank.batcher import Batcher
from gpcalc.rank.jobs.batch import batcher_for
from gpcalc.rank.state import RankState
from gpcalc.relaxation.goal import Relaxed
from gpcalc.relaxation.relaxation import Relaxation


def run(state: RankState, request: RelaxBatch) -> RelaxedBatch:
    """Only how far each structure gets depends on the clock, and never which way it takes."""
    deadline = time.monotonic() + request.seconds
    batcher = batcher_for(state, request)
    crowd = _Crowd(request, batcher)
    affordable = math.inf  # atoms; the last step is cut short, so that all ranks reply together
    while affordable > 0 and crowd.fill():
        started = time.monotonic()
        is_last = affordable < crowd.atoms
        atoms = crowd.step(affordable)
        now = time.monotonic()
        if is_last or (request.more_are_waiting and crowd.is_running_low()):
            break
        affordable = atoms * (deadline - now) / max(now - started, 1e-9)
    return RelaxedBatch(crowd.hand_back(), crowd.close_pair, batcher.costs)


class _Crowd:
    """The relaxations that are under way, and the tasks that wait for a place among them."""

    def __init__(self, request: RelaxBatch, batcher: Batcher) -> None:
        self.close_pair: tuple[int, ClosePair] | None = None
        self._request = request
        self._batcher = batcher
        self._waiting = deque(range(len(request.tasks)))
        self._active: dict[int, Relaxation] = {}  # by the task's place
        self._outcomes: list[Relaxed | str | bytes | None] = [None] * len(request.tasks)
        self.atoms = 0  # of the active ones

    def fill(self) -> bool:
        """Let in tasks until they fill a graph, and say whether any is active."""
        while self._waiting and self.atoms < self._request.most_atoms:
            place = self._waiting.popleft()
            task = self._request.tasks[place]
            try:
                relaxation = pickle.loads(task) if isinstance(task, bytes) else Relaxation(task, self._request.goal)
            except GPCalcError as error:
                self._outcomes[place] = str(error)
                continue
            self._active[place] = relaxation
            self.atoms += len(relaxation.structure.numbers)
        return bool(self._active)

    def is_running_low(self) -> bool:
        return not self._waiting and 2 * self.atoms < self._request.most_atoms

    def step(self, most_atoms: float) -> int:
        """Evaluate and move the first structures, up to about so many atoms. Return how many atoms that were."""
        places = []
        atoms = 0
        for place, relaxation in self._active.items():
            atoms += len(relaxation.structure.numbers)
            places.append(place)
            if atoms >= most_atoms:
                break
        results, close_pair = self._batcher.evaluate(Batch.of([self._active[place].structure for place in places]))

        for index, place in enumerate(places):
            relaxation = self._active[place]
            if index in results.errors:
                self._finish(place, relaxation.failure(results.errors[index]))
                continue
            found = results.energy.item(index), results.forces[results.rows(index)], results.virials[index]
            try:
                if relaxation.take(*found, results.shortest.item(index)):
                    self._finish(place, relaxation.ending(results.properties(index)))
                    if close_pair is not None and close_pair[0] == index:
                        self.close_pair = self.close_pair or (place, close_pair[1])
            except GPCalcError as error:
                self._finish(place, relaxation.failure(error))
        return atoms

    def _finish(self, place: int, outcome: Relaxed | str) -> None:
        self.atoms -= len(self._active.pop(place).structure.numbers)
        self._outcomes[place] = outcome

    def hand_back(self) -> list[Relaxed | str | bytes | None]:
        """Return the outcome of each task."""
        for place, relaxation in self._active.items():
            self._outcomes[place] = pickle.dumps(relaxation, pickle.HIGHEST_PROTOCOL)
        return self._outcomes
