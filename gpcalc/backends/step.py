"""A whole step of a built-in network as one plan: from the owned atoms' positions to their forces and virials.

The plan is written and compiled once for each neighbour list. Its arrays over edges have room for that whole list, so
no size depends on the positions, and a step only copies those in and replays it.
"""

from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends import chores
from gpcalc.backends.base import Backend, GraphArrays
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Array, Buffer, Sweep, Tiling
from gpcalc.backends.step_lists import StepLists
from gpcalc.backends.writer import PlanWriter
from gpcalc.graph.geometry import FORCE_AND_VIRIAL_COLUMNS, Edges
from gpcalc.graph.shard import Shard


class Network(Protocol):
    """A network whose kernels are loaded, and whose weights are packed for them."""

    def write(self, writer: PlanWriter, energies: Array, grad_vectors: Array) -> None:
        """Fill `energies`, which is [owned] in float64, and add their sum's gradient to `grad_vectors`."""


class PlannedStep:
    """Every rank must run its own as often as the others do.

    Attributes:
        lists: The neighbour list that the plan reads.
        plan: The step as data.
        replay: Runs the plan on the positions and the cell that `run` has last put in place.
        energies: [owned], eV, in float64. This and the next two are in local order, and each run overwrites them.
        forces_and_virials: [owned, 3 + 6], in float64.
        edges: Those within the cutoff. Their arrays go on past the last edge.
    """

    def __init__(
        self, network: Network, backend: Backend, shard: Shard, cutoff: float, dtype: torch.dtype, most_reused: int
    ) -> None:
        subdomain = shard.subdomain
        owned = subdomain.plan.owned
        self.lists = StepLists(shard, most_reused)
        room = len(self.lists.skin_sites)
        self._listed_lattice = subdomain.lattice
        self._device = shard.workspace.device
        self._given = self._empty((owned, 3), torch.float64)
        self._lattice = self._empty((2, 3, 3), torch.float64)
        self._cell_bytes = b""  # of the cell from which `_lattice` was filled

        local_rows = self._empty((len(shard.numbers), FORCE_AND_VIRIAL_COLUMNS), torch.float64)
        self.forces_and_virials = local_rows[:owned]
        self.energies = self._empty((owned,), torch.float64)
        # The arrays over edges are no buffers: outside the plan's huge pages, their unused ends take no memory.
        self.edges = Edges(
            starts=self._empty((owned + 1,), torch.int64).zero_(),
            senders=self._empty((room,), torch.int32),
            vectors=self._empty((room, 3), dtype),
            shortest=self._empty((owned,), torch.float64),
        )
        graph = GraphArrays(
            numbers=shard.numbers,
            composition=shard.composition,
            edge_bounds=self.lists.edge_bounds,
            most_neighbours=self.lists.most_neighbours,
            edge_starts=self.edges.starts,
            senders=self.edges.senders,
            sender_numbers=self._empty((room,), torch.int32),
            vectors=self.edges.vectors,
            halo=shard.halo,
            workspace=shard.workspace,
            structure_starts=None if shard.batch is None else shard.batch.starts,
        )
        grad_vectors = self._empty((room, 3), dtype)

        writer = PlanWriter(backend, graph)
        self._write_edges(writer, cutoff, grad_vectors)
        network.write(writer, self.energies, grad_vectors)
        self._write_forces(writer, grad_vectors, local_rows)
        self.plan = writer.plan
        placement = Placement(self.plan, results=[])
        self._block_bytes = placement.block_bytes
        self.replay = backend.compile(self.plan, placement)

    @cached_property
    def nbytes(self) -> int:
        """The memory of its buffers, and of the tensors that its actions use."""
        actions = [action for entry in self.plan.entries if isinstance(entry, Sweep) for action in entry.actions]
        tensors = {array for action in actions for array in action.all_arrays() if isinstance(array, Tensor)}
        return self._block_bytes + sum(tensor.nbytes for tensor in tensors)

    def take(self, shard: Shard) -> bool:
        """Go on with the lists of a later rebuild, if they fit this plan. Say whether they do."""
        if not self.lists.take(shard):
            return False
        if shard.subdomain.lattice is not self._listed_lattice:
            self._listed_lattice = shard.subdomain.lattice
            self._cell_bytes = b""
        return True

    def run(self, positions: np.ndarray, cell: np.ndarray) -> None:
        """Fill the results. The positions are those of the owned atoms, in the order that the subdomain was given."""
        if cell.tobytes() != self._cell_bytes:
            lattice = self._listed_lattice.deformed(cell)
            periodic_basis = np.where(lattice.pbc[:, None], lattice.basis, 0.0)
            self._lattice.copy_(torch.from_numpy(np.array([periodic_basis, lattice.inverse])))
            self._cell_bytes = cell.tobytes()
        self._given.copy_(torch.from_numpy(positions))
        self.replay()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _write_edges(self, writer: PlanWriter, cutoff: float, grad_vectors: Tensor) -> None:
        """From the given positions to the edges within the cutoff, whose gradients start at zero."""
        lists = self.lists
        backend = writer.backend
        graph = writer.graph
        positions = Buffer((len(graph.numbers), 3), torch.float64)
        site_positions = Buffer((len(lists.site_atoms), 3), torch.float64)

        unwrap = backend.chore(
            "neighbours",
            chores.unwrap,
            given=self._given,
            order=lists.order,
            reference=lists.reference,
            lattice=self._lattice,
            positions=positions,
        )
        place_sites = backend.chore(
            "neighbours",
            chores.place_sites,
            positions=positions,
            site_atoms=lists.site_atoms,
            site_shifts=lists.site_shifts,
            lattice=self._lattice,
            site_positions=site_positions,
        )
        select = backend.chore(
            "neighbours",
            chores.select,
            squared_cutoff=torch.from_numpy(np.array([cutoff**2])).to(self._device),
            skin_starts=lists.skin_starts,
            skin_sites=lists.skin_sites,
            site_atoms=lists.site_atoms,
            site_numbers=lists.site_numbers,
            site_positions=site_positions,
            positions=positions,
            edge_starts=graph.edge_starts,
            senders=graph.senders,
            sender_numbers=graph.sender_numbers,
            vectors=graph.vectors,
            grad_vectors=grad_vectors,
            shortest=self.edges.shortest,
        )

        writer.plan.sweep(range(graph.owned), [unwrap], Tiling.WHOLE)
        wait_for_ghosts = writer.start_fetch(positions)
        wait_for_ghosts()
        writer.plan.sweep(range(len(site_positions)), [place_sites], Tiling.WHOLE)
        writer.plan.sweep(range(graph.owned), [select], Tiling.WHOLE)

    @staticmethod
    def _write_forces(writer: PlanWriter, grad_vectors: Tensor, forces_and_virials: Tensor) -> None:
        """Each edge acts on both of its ends. What lands on a ghost is sent to the rank that owns that atom."""
        graph = writer.graph
        spread = writer.backend.chore(
            "neighbours",
            chores.spread,
            edge_starts=graph.edge_starts,
            senders=graph.senders,
            vectors=graph.vectors,
            grad_vectors=grad_vectors,
            forces_and_virials=forces_and_virials,
        )
        writer.zero(forces_and_virials)
        writer.plan.sweep(range(graph.owned), [spread], Tiling.WHOLE)
        wait_for_other_ranks = writer.start_return(forces_and_virials)
        wait_for_other_ranks()
