"""The neighbour search of a batch, with its receivers spread over the team's threads."""

import numpy as np

from gpcalc.domain.batch import Batch
from gpcalc.domain.batch_search import Neighbourhoods
from gpcalc.kernels.cpu.batch_search import PLACE_BITS, generate_count, generate_list
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.runtime.team import Team

_ROUNDING = 1e-6  # Å; the step selects the edges again, and must miss none
_RECEIVERS_AT_ONCE = 1024


class CpuBatchSearch:
    """It follows `domain.batch_search.BatchSearch`. `bases` are those of `choose_bases`."""

    def __init__(self, batch: Batch, bases: np.ndarray, cutoff: float, team: Team) -> None:
        self._team = team
        self._atoms = len(batch.numbers)
        reach = cutoff + _ROUNDING
        duals = np.ascontiguousarray(np.linalg.inv(bases).swapaxes(1, 2) * batch.pbcs[:, :, None])
        self._arrays = {
            "reach": np.array([reach]),
            "receivers": np.arange(self._atoms),
            "places": batch.places,
            "starts": batch.starts,
            "positions": batch.positions,
            "bases": bases,
            "duals": duals,
            "margins": reach * np.linalg.norm(duals, axis=2),
        }

    def count(self) -> Neighbourhoods:
        counts = np.empty(self._atoms, np.int64)
        squares = np.empty(self._atoms)
        nearest = np.empty(self._atoms, np.int64)
        self._run(load_kernel(generate_count, "float64").bind(counts=counts, squares=squares, nearest=nearest))
        return Neighbourhoods(counts, np.sqrt(squares), nearest)

    def list(self, edge_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        edges = int(edge_starts[-1])
        senders = np.empty(edges, np.int32)
        shifts = np.empty((edges, 3))
        keys = np.empty(edges, np.int64)
        kernel = load_kernel(generate_list, "float64")
        self._run(kernel.bind(first_edges=edge_starts[:-1], senders=senders, shifts=shifts, keys=keys))
        keys.sort()
        keys &= (1 << PLACE_BITS) - 1
        return senders, shifts, keys.astype(np.int32)

    def _run(self, kernel: Kernel) -> None:
        bound = kernel.bind(**self._arrays)
        runs = self._team.split(range(self._atoms), grain=64, longest=_RECEIVERS_AT_ONCE)
        self._team.run(lambda run: bound(run.start, len(run)), runs)
