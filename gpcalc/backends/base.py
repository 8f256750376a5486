"""The protocol that the CPU's back end and the GPU's both follow.

A fused layer only puts actions together into a plan, which `plan.py` explains. The back end makes those actions, and
compiles and replays the plan.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.chores import Chore
from gpcalc.backends.placement import Placement
from gpcalc.backends.plain_pair_sum import PairOperands
from gpcalc.backends.plan import Action, Array, Plan, Rows
from gpcalc.backends.training import TrainingWalk
from gpcalc.domain.subdomain import Search
from gpcalc.graph.fuser import AttentionInputs, FusedAttention
from gpcalc.graph.geometry import Geometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.ops.pairs import PairSum
from gpcalc.kernels.programs.stages import Program
from gpcalc.kernels.signature import TileBuffer
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import NodeOperation
from gpcalc.nn.equivariant.radial import Radial
from gpcalc.nn.equivariant.stack import Stack

Replay = Callable[[], None]  # runs a plan once, on what its tensors hold at that moment


class GraphArrays(NamedTuple):
    """A graph as a plan sees it. Its edges may change from one replay to the next, within `edge_bounds`."""

    numbers: Tensor  # [local], atomic numbers
    composition: dict[int, int]  # of the whole structure
    edge_bounds: np.ndarray  # [owned + 1], the starts of a list in which every receiver has at least its edges
    most_neighbours: int  # the most edges that a receiver has in that list
    edge_starts: Array  # [owned + 1]
    senders: Array  # [room for edges], int32
    sender_numbers: Array | None  # [room for edges], int32; only a first block needs them
    vectors: Array  # [room for edges, 3]
    halo: Halo
    workspace: Workspace
    unmoved_vectors: Array | None = None  # if `vectors` have been stretched: those by which edges are chosen
    structure_starts: np.ndarray | None = None  # [structures + 1], if the graph joins a batch

    @property
    def owned(self) -> int:
        return self.halo.plan.owned

    @property
    def total_atoms(self) -> int:
        return sum(self.composition.values())


class AtomArrays(NamedTuple):
    """What node operations may use beside their rows. Each array covers all owned atoms."""

    graph: GraphArrays
    multipliers: Array | None
    grad_multipliers: Array | None = None  # in the reverse pass, operations add to it


class TileOperation(Protocol):
    """A node operation, as one action for each direction."""

    needs_inputs: bool  # whether `reverse` reads them, so that they must be kept or computed again

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        """The action that fills `outputs`."""

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        """The action that fills `grad_inputs`. Unless it `needs_inputs`, those may hold anything."""


class Senders(NamedTuple):
    """Where the edges of a convolution take their features from."""

    rows: Array  # [room for edges], int32: each edge's row in the other two
    numbers: Tensor  # atomic numbers
    features: Array


class TileConvolution(Protocol):
    """The convolution, as actions for each direction. It alone reaches beyond the tile, to the senders."""

    def forward(self, graph: GraphArrays, senders: Senders, messages: Rows) -> list[Action]:
        """The actions that fill `messages` for a tile of receivers."""

    def reverse(
        self,
        graph: GraphArrays,
        senders: Senders,
        grad_messages: TileBuffer,
        grad_vectors: Array,
        grad_features: Array | None,
    ) -> list[Action]:
        """The actions that add to the last two gradients."""


class TilePrograms(Protocol):
    """Row programs that share some weights. `kernels/programs/` explains them."""

    def action(self, program: Program, graph: GraphArrays, **fields: Rows) -> Action:
        """The action that runs the program on a tile of atoms, or on their edges. `fields` are its arguments."""


class PairKernels(NamedTuple):
    """How a back end sums over all pairs within a wide cutoff."""

    lanes: int  # receivers in a group
    batch: int  # how many combinations of a receiver and an element have their own values in memory at once
    sum: Callable[[PairSum, PairOperands], Tensor]  # as `plain_pair_sum`


class Backend(Protocol):
    """Everything that differs between kinds of device."""

    programs_read_tables: bool  # if not, they compute their radial networks
    most_unsorted: int  # up to so many owned atoms keep their order at a rebuild, and so may keep their plan

    def linear(self, linear: Linear, add_to_outputs: bool = False, add_to_gradient: bool = False) -> TileOperation:
        """A linear map. Its actions can add to their results instead of filling them."""

    def operation(self, operation: NodeOperation, dtype: str) -> TileOperation | None:
        """Another node operation, or None if this back end has no kernel for it."""

    def convolution(
        self, spec: ConvolutionSpec, radial: Radial, limits: TableLimits, to_features: bool
    ) -> TileConvolution:
        """A convolution. Its reverse gives the gradient of the senders' features only with `to_features`."""

    def programs(self, weights: Mapping[str, Tensor], dtype: str) -> TilePrograms:
        """Any row programs that take these weights, by name."""

    def chore(self, phase: str, chore: Chore, *constants: Hashable, **arrays: Any) -> Action:
        """The action that does what `chore(tile, *constants, **arrays)` does. See `chores.py`."""

    def compile(self, plan: Plan, placement: Placement) -> Replay:
        """Bind all the plan's actions to their memory, and choose its tiles."""

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        """One call of attention."""

    def geometry(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
        """The two ends of a step, for a model that runs under autograd."""

    def search(self, workspace: Workspace) -> Search:
        """The search that builds the skin list."""

    def training_walk(self, untrained: Stack) -> TrainingWalk:
        """What runs this network, with other weights, for training."""

    def pair_kernels(self, workspace: Workspace) -> PairKernels:
        """Sums over pairs, as dispersion needs them."""
