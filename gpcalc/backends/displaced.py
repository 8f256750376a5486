"""A network on edges whose ends have been moved a little. Differences between such passes give second derivatives.

The edges are stretched after they have been chosen. So none comes or goes between two passes, and a tiny displacement
is not rounded away by a large coordinate.
"""

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.base import GraphArrays
from gpcalc.backends.chores import edges_of
from gpcalc.backends.plan import Action, Array, Buffer, Tile
from gpcalc.backends.step import Network
from gpcalc.backends.writer import PlanWriter


class Displacements:
    """An input of a plan: how far each atom is moved. Making it writes the fetch of the ghosts' rows.

    Attributes:
        local: [local, 3], Å, in float64.
    """

    def __init__(self, writer: PlanWriter) -> None:
        self.local = writer.graph.numbers.new_zeros(len(writer.graph.numbers), 3, dtype=torch.float64)
        wait_for_ghosts = writer.start_fetch(self.local)
        wait_for_ghosts()

    def set(self, owned: np.ndarray) -> None:
        """Give the owned atoms' rows for the next replay, in local order."""
        self.local[: len(owned)] = torch.from_numpy(owned)

    def write_graph(self, writer: PlanWriter, sign: int) -> GraphArrays:
        """Return the writer's graph with its atoms moved forwards, or with a sign of -1, backwards."""
        graph = writer.graph
        moved = Buffer(graph.vectors.shape, graph.vectors.dtype)

        def stretch(tile: Tile, edge_starts: Tensor, senders: Tensor, vectors: Tensor, moved: Tensor) -> None:
            edges, receivers = edges_of(tile, edge_starts)
            changes = self.local.index_select(0, senders[edges]) - self.local.index_select(0, receivers)
            moved[edges] = vectors[edges] + sign * changes

        arrays = {"edge_starts": graph.edge_starts, "senders": graph.senders, "vectors": graph.vectors, "moved": moved}
        writer.sweep_owned([Action("neighbours", stretch, arrays)])
        return graph._replace(vectors=moved, unmoved_vectors=graph.vectors)


class DisplacedNetwork:
    """It follows `backends.step.Network`.

    Attributes:
        displacements: Those of the plan that was written last.
    """

    displacements: Displacements

    def __init__(self, network: Network) -> None:
        self._network = network

    def write(self, writer: PlanWriter, energies: Array, grad_vectors: Array) -> None:
        self.displacements = Displacements(writer)
        moved = writer.for_graph(self.displacements.write_graph(writer, sign=1))
        self._network.write(moved, energies, grad_vectors)
