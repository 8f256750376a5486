"""What a model sees of a structure: one rank's atoms and edges, and two ways to reach the other ranks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.transport.chain import Chain


@dataclass
class Graph:
    """One rank's atoms and edges: the one argument of a model's `forward`.

    The local atoms are those that the rank owns, followed by the ghosts, which are atoms of other ranks within the
    cutoff of an owned one. An edge goes from a sender, which is any local atom, to a receiver, which is an owned
    atom. Edges are sorted by receiver.
    """

    numbers: Tensor  # [local], atomic numbers
    ids: Tensor  # [local], indices in the caller's Atoms
    vectors: Tensor  # [edges, 3], from the receiver to the sender's image, Å
    info: dict[str, Any]  # the entries of atoms.info that the model declares

    # The rest is for gpcalc's own layers.
    composition: dict[int, int]  # of the whole structure: the count of each atomic number
    cell: np.ndarray  # [3, 3]
    edge_starts: Tensor  # [owned + 1]: atom i receives the edges from edge_starts[i] up to edge_starts[i + 1]
    senders32: Tensor  # [edges], int32
    find_shifts: Callable[[], Tensor]
    halo: Halo
    workspace: Workspace

    def __post_init__(self) -> None:
        self.chain = Chain(self.workspace.device)
        self.host_starts: np.ndarray = self.edge_starts.cpu().numpy()  # so that no layer has to wait for a GPU

    @property
    def total_atoms(self) -> int:
        """The number of atoms on all ranks together."""
        return sum(self.composition.values())

    @property
    def owned(self) -> int:
        """The number of atoms that this rank owns."""
        return self.halo.plan.owned

    @cached_property
    def senders(self) -> Tensor:
        """[edges], indices of local atoms."""
        return self.senders32.long()

    @cached_property
    def receivers(self) -> Tensor:
        """[edges], indices of owned atoms."""
        return torch.repeat_interleave(self.edge_starts.diff(), output_size=len(self.senders32))

    @cached_property
    def most_neighbours(self) -> int:
        """The most edges that any owned atom receives."""
        return int(np.diff(self.host_starts).max(initial=0))

    @cached_property
    def shifts(self) -> Tensor:
        """[edges, 3] integers: vectors = positions[sender] - positions[receiver] + shifts @ cell."""
        return self.find_shifts()

    def without_chain(self) -> "Graph":
        """A copy that an autograd node may keep. See `Chain.weakly`."""
        other = copy.copy(self)
        del other.chain
        return other

    def exchange(self, rows: Tensor) -> Tensor:
        """Append the ghosts' rows to those of the owned atoms: [owned, ...] → [local, ...].

        It is differentiable. Every rank must call it, in the same order.
        """
        return self.chain.apply(self.halo.extend, self.halo.fold, rows)

    def sum(self, values: Tensor) -> Tensor:
        """The elementwise sum over all ranks. Every rank must call it, in the same order."""
        return self.chain.apply(self.halo.link.sum, self.halo.link.sum, values)
