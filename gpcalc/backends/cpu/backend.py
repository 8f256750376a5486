"""The CPU's back end, as `backends.base.Backend` declares it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpcalc.backends.base import PairKernels, Replay, TileConvolution, TileOperation, TilePrograms
from gpcalc.backends.chores import Chore
from gpcalc.backends.cpu.attention import CpuAttention
from gpcalc.backends.cpu.chores import chore_action
from gpcalc.backends.cpu.convolution import CpuConvolution
from gpcalc.backends.cpu.geometry import CpuGeometry
from gpcalc.backends.cpu.operations import OPERATIONS, CpuLinear
from gpcalc.backends.cpu.pair_sums import pair_kernels
from gpcalc.backends.cpu.programs import CpuPrograms
from gpcalc.backends.cpu.replay import CpuReplay
from gpcalc.backends.cpu.search import make_search
from gpcalc.backends.cpu.training import CpuTrainingWalk
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Plan
from gpcalc.backends.training import TrainingWalk
from gpcalc.domain.order import MOST_UNSORTED
from gpcalc.domain.subdomain import Search
from gpcalc.graph.fuser import AttentionInputs, FusedAttention
from gpcalc.graph.geometry import Geometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import NodeOperation
from gpcalc.nn.equivariant.radial import Radial
from gpcalc.nn.equivariant.stack import Stack


class CpuBackend:
    """Each method is described in the protocol."""

    programs_read_tables = True
    most_unsorted = MOST_UNSORTED

    def linear(self, linear: Linear, add_to_outputs: bool = False, add_to_gradient: bool = False) -> TileOperation:
        return CpuLinear(linear, add_to_outputs, add_to_gradient)

    def operation(self, operation: NodeOperation, dtype: str) -> TileOperation | None:
        make = OPERATIONS.get(type(operation))
        return None if make is None else make(operation, dtype)

    def convolution(
        self, spec: ConvolutionSpec, radial: Radial, limits: TableLimits, to_features: bool
    ) -> TileConvolution:
        return CpuConvolution(spec, radial, limits, to_features)

    def programs(self, weights: Mapping[str, Tensor], dtype: str) -> TilePrograms:
        return CpuPrograms(weights, dtype)

    def chore(self, phase: str, chore: Chore, *constants: Hashable, **arrays: Any) -> Action:
        return chore_action(phase, chore, constants, arrays)

    def compile(self, plan: Plan, placement: Placement) -> Replay:
        return CpuReplay(plan, placement)

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        return CpuAttention(graph, inputs)

    def geometry(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
        return CpuGeometry(cutoff, dtype, workspace)

    def search(self, workspace: Workspace) -> Search:
        return make_search(workspace)

    def training_walk(self, untrained: Stack) -> TrainingWalk:
        return CpuTrainingWalk(untrained)

    def pair_kernels(self, workspace: Workspace) -> PairKernels:
        return pair_kernels(workspace)
