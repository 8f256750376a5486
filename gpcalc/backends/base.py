"""The protocol that the CPU's back end and the GPU's both follow.

A *tile* is a range of consecutive atoms. An *action* is one piece of work on a tile, such as one launch of a kernel. A
*sweep* takes tile after tile, and runs a list of actions on each. One action hands its result to the next in a tile
buffer, so wide intermediate rows, such as the messages, never exist for all atoms at once.

A fused layer only puts such lists together. The back end makes the actions, chooses the tiles, and runs the sweeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.plain_pair_sum import PairOperands
from gpcalc.graph.fuser import AttentionInputs, FusedAttention
from gpcalc.graph.geometry import Geometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.ops.pairs import PairSum
from gpcalc.kernels.signature import TileBuffer
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import NodeOperation
from gpcalc.nn.equivariant.radial import RadialNetwork

Rows = Tensor | TileBuffer  # one row for each atom: of all owned atoms, or of the current tile alone
Sweep = Callable[[range], None]  # runs its actions on these atoms
Search = Callable[..., tuple[np.ndarray, np.ndarray]]  # with the arguments and results of `domain.search.find_pairs`


class Tile(Protocol):
    """The atoms that an action works on."""

    def of(self, rows: Rows) -> Tensor:
        """This tile's part of `rows`, to read or to write."""


@dataclass(slots=True)
class Action:
    """One piece of work on a tile, with all its arrays bound."""

    phase: str  # under which the report books its time: "kernels" or "dense"
    run: Callable[[Any], None]  # takes the back end's own kind of `Tile`


class AtomArrays(NamedTuple):
    """What node operations may use beside their rows. Each tensor covers all owned atoms."""

    graph: Graph
    multipliers: Tensor | None
    grad_multipliers: Tensor | None = None  # in the reverse pass, operations add to it


class TileOperation(Protocol):
    """A node operation, as one action for each direction."""

    needs_inputs: bool  # whether `reverse` reads them, so that they must be kept or computed again

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        """The action that fills `outputs`."""

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        """The action that fills `grad_inputs`. Unless it `needs_inputs`, those may hold anything."""


class Senders(NamedTuple):
    """Where the edges of a convolution take their features from."""

    rows: Tensor  # [edges], int32: each edge's row in the other two
    numbers: Tensor  # atomic numbers
    features: Tensor


class TileConvolution(Protocol):
    """The convolution. It makes whole sweeps, since it alone reaches beyond the tile, to the senders."""

    def forward(
        self, graph: Graph, senders: Senders, vectors: Tensor, messages: TileBuffer, later_actions: Sequence[Action]
    ) -> Sweep:
        """The sweep that fills `messages` for each tile of receivers, and then runs `later_actions`."""

    def reverse(
        self,
        graph: Graph,
        senders: Senders,
        vectors: Tensor,
        earlier_actions: Sequence[Action],
        grad_messages: TileBuffer,
        grad_vectors: Tensor,
        grad_features: Tensor | None,
    ) -> Sweep:
        """The sweep that runs `earlier_actions`, which fill `grad_messages`, and adds to the last two gradients."""


class PairKernels(NamedTuple):
    """How a back end sums over all pairs within a wide cutoff."""

    lanes: int  # receivers in a group
    batch: int  # how many combinations of a receiver and an element have their own values in memory at once
    sum: Callable[[PairSum, PairOperands], Tensor]  # as `plain_pair_sum`


class Backend(Protocol):
    """Everything that differs between kinds of device."""

    def linear(self, linear: Linear, add_to_outputs: bool = False, add_to_gradient: bool = False) -> TileOperation:
        """A linear map. Its actions can add to their results instead of filling them."""

    def operation(self, operation: NodeOperation, dtype: str) -> TileOperation | None:
        """Another node operation, or None if this back end has no kernel for it."""

    def convolution(
        self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, to_features: bool
    ) -> TileConvolution:
        """A convolution. Its reverse gives the gradient of the senders' features only with `to_features`."""

    def sweep_atoms(self, graph: Graph, actions: Sequence[Action]) -> None:
        """Run actions of node operations on all owned atoms."""

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        """One call of attention."""

    def geometry(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
        """The two ends of a step."""

    def search(self, workspace: Workspace) -> Search:
        """The search that builds the skin list."""

    def pair_kernels(self, workspace: Workspace) -> PairKernels:
        """Sums over pairs, as dispersion needs them."""

    def edges_per_chunk(self, workspace: Workspace) -> int:
        """How many edges a layer that is written in torch should take at once."""
