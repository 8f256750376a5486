"""The GPU's back end, as `backends.base.Backend` declares it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpcalc.backends.base import PairKernels, Replay, TileConvolution, TileOperation, TilePrograms
from gpcalc.backends.chores import Chore
from gpcalc.backends.gpu.attention import checked_attention
from gpcalc.backends.gpu.chores import chore_action
from gpcalc.backends.gpu.convolution import GpuConvolution
from gpcalc.backends.gpu.geometry import make_geometry
from gpcalc.backends.gpu.operations import OPERATIONS, GpuLinear
from gpcalc.backends.gpu.pair_sums import pair_kernels
from gpcalc.backends.gpu.programs import GpuPrograms
from gpcalc.backends.gpu.replay import GpuReplay
from gpcalc.backends.gpu.search import make_search
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Plan
from gpcalc.backends.training import TrainingWalk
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


class GpuBackend:
    """Each method is described in the protocol."""

    programs_read_tables = False
    most_unsorted = 8192  # their features fit in the cache of an A100 or an H100

    def linear(self, linear: Linear, add_to_outputs: bool = False, add_to_gradient: bool = False) -> TileOperation:
        return GpuLinear(linear, add_to_outputs, add_to_gradient)

    def operation(self, operation: NodeOperation, dtype: str) -> TileOperation | None:
        make = OPERATIONS.get(type(operation))
        return None if make is None else make(operation, dtype)

    def convolution(
        self, spec: ConvolutionSpec, radial: Radial, limits: TableLimits, to_features: bool
    ) -> TileConvolution:
        return GpuConvolution(spec, radial, limits, to_features)

    def programs(self, weights: Mapping[str, Tensor], dtype: str) -> TilePrograms:
        return GpuPrograms(weights, dtype)

    def chore(self, phase: str, chore: Chore, *constants: Hashable, **arrays: Any) -> Action:
        return chore_action(phase, chore, constants, arrays)

    def compile(self, plan: Plan, placement: Placement) -> Replay:
        return GpuReplay(plan, placement)

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        return checked_attention(graph, inputs)

    def geometry(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
        return make_geometry(cutoff, dtype, workspace)

    def search(self, workspace: Workspace) -> Search:
        return make_search(workspace)

    def training_walk(self, untrained: Stack) -> TrainingWalk:
        return TrainingWalk()  # there are no kernels for the weights' gradients

    def pair_kernels(self, workspace: Workspace) -> PairKernels:
        return pair_kernels()
