"""Find the atoms whose columns of the Hessian can be computed in one product, because they share no row."""

from collections.abc import Iterator

import numpy as np

_DISTANCES_AT_ONCE = 4_000_000


class SharedColumns:
    """Puts atoms into groups, such that moving two members of a group never changes the force on the same atom.

    Attributes:
        groups: The members of each, as places in `chosen`.
    """

    def __init__(self, chosen: np.ndarray, atom_count: int, edges: np.ndarray | None, reach: int) -> None:
        """Group the `chosen` atoms. Only the forces on those count.

        Args:
            chosen: Their indices in the structure.
            atom_count: The size of the structure.
            edges: [2, edges], by the indices of their ends. Without them, any atom may reach any other.
            reach: Along how many edges in a row one atom can change the force on another.
        """
        self.groups: list[list[int]] = []
        self._count = len(chosen)
        self._reached: list[int] = []  # for each chosen atom, a bit for each chosen atom that it reaches
        if edges is None:
            self._reached = [(1 << len(chosen)) - 1] * len(chosen)
            self.groups = [[place] for place in range(len(chosen))]
            return

        taken: list[int] = []  # the bits of each group
        for place, reached in enumerate(_reached(chosen, atom_count, edges, reach)):
            self._reached.append(reached)
            group = next((index for index, bits in enumerate(taken) if not bits & reached), len(taken))
            if group == len(taken):
                taken.append(0)
                self.groups.append([])
            taken[group] |= reached
            self.groups[group].append(place)

    def reached_by(self, place: int) -> np.ndarray:
        """Return, for each chosen atom, whether its force can depend on the one at this place."""
        packed = np.frombuffer(self._reached[place].to_bytes(self._count // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=self._count, bitorder="little").astype(bool)


def _reached(chosen: np.ndarray, atom_count: int, edges: np.ndarray, reach: int) -> Iterator[int]:
    # These are slow to import, and few scripts get here.
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import dijkstra

    graph = csr_matrix((np.ones(edges.shape[1]), tuple(edges)), shape=(atom_count, atom_count))
    at_once = _DISTANCES_AT_ONCE // atom_count + 1
    for start in range(0, len(chosen), at_once):
        hops = dijkstra(graph, directed=False, indices=chosen[start : start + at_once], unweighted=True, limit=reach)
        for bits in np.packbits(hops[:, chosen] <= reach, axis=1, bitorder="little"):
            yield int.from_bytes(bits.tobytes(), "little")
