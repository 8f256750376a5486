"""The convolution, tile by tile: the wide messages go from the cache to their user, and never exist for all atoms."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gpcalc.backends.cpu.nodes import GRAIN, Rows
from gpcalc.backends.cpu.private_sums import sum_to_senders
from gpcalc.backends.radial_tables import RadialTables, TableLimits
from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.convolution_forward import generate_forward
from gpcalc.kernels.cpu.convolution_reverse import generate_reverse
from gpcalc.kernels.cpu.receiver import scratch_values
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.nn.equivariant.radial import RadialNetwork
from gpcalc.runtime.team import Member

TILE = 48  # receivers whose messages exist at once
_LONGEST_RUN = 16 * TILE  # a thread takes this many receivers at once, since neighbours share their senders

TileStep = Callable[[Member, int, int, int], None]  # (member, first receiver, receivers, address of their messages)


class Senders(NamedTuple):
    rows: Tensor  # [edges], int32: each edge's row in the other two
    numbers: Tensor
    features: Tensor


class FusedMessages:
    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, to_features: bool) -> None:
        self._spec, self._to_features = spec, to_features
        self._tables, self._itemsize = RadialTables(spec, radial, limits), radial.frequencies.element_size()
        self._tile_bytes = TILE * width(spec.messages) * self._itemsize
        self._by_order: dict[int, tuple[Any, Any, tuple[int, int]]] = {}
        self._kernels(self._tables.least_order)

    def _kernels(self, order: int) -> tuple[Any, Any, tuple[int, int]]:
        """Forward, reverse, and their need for scratch."""
        if order not in self._by_order:
            forward = load_kernel(generate_forward, self._tables.dtype, self._spec, order).call
            reverse = load_kernel(generate_reverse, self._tables.dtype, self._spec, order, self._to_features).call
            self._by_order[order] = forward, reverse, scratch_values(self._spec, order, self._tables.lanes)
        return self._by_order[order]

    def _tile_kernel(self, reverse: bool, senders: Senders, vectors: Tensor, graph: Graph) -> Callable[..., None]:
        """A function of (member, first receiver, receivers, the kernel's own arguments)."""
        table: PackedTable = self._tables.table(graph.composition)
        *kernels, (fixed, per_neighbour) = self._kernels(table.order)
        scratch_bytes = (fixed + per_neighbour * graph.most_neighbours) * self._itemsize
        starts, numbers = Rows(graph.edge_starts), Rows(graph.numbers)
        inputs = [tensor.data_ptr() for tensor in (senders.rows, senders.numbers, vectors, senders.features)]

        def call(member: Member, first: int, count: int, *arguments: int) -> None:
            scratch = member.scratch("edges", scratch_bytes)
            kernels[reverse](count, starts[first], numbers[first], *inputs, scratch, *table.arguments, *arguments)
            member.lap("kernels")

        return call

    def forward(self, receivers: range, senders: Senders, vectors: Tensor, graph: Graph, use: TileStep) -> None:
        if not receivers:
            return
        kernel, team = self._tile_kernel(False, senders, vectors, graph), graph.workspace.team

        def sweep(member: Member, run: range) -> None:
            messages = member.scratch("messages", self._tile_bytes)
            for first in run[::TILE]:
                count = min(TILE, run.stop - first)
                kernel(member, first, count, messages)
                use(member, first, count, messages)

        team.run(sweep, team.split(receivers, GRAIN, _LONGEST_RUN))

    def reverse(
        self,
        receivers: range,
        senders: Senders,
        vectors: Tensor,
        graph: Graph,
        provide: TileStep,  # dE/d messages
        by_vector: Tensor,
        by_feature: Tensor | None,
    ) -> None:
        """Add what the receivers contribute to the two gradients."""
        if not receivers:
            return
        kernel, team = self._tile_kernel(True, senders, vectors, graph), graph.workspace.team
        vector_sums = by_vector.data_ptr()

        def sweep(member: Member, run: range, sums: tuple[int, int]) -> None:
            messages = member.scratch("messages", self._tile_bytes)
            for first in run[::TILE]:
                count = min(TILE, run.stop - first)
                provide(member, first, count, messages)
                kernel(member, first, count, messages, vector_sums, *sums)

        runs = team.split(receivers, 2 * GRAIN, _LONGEST_RUN)
        if by_feature is None:
            team.run(partial(sweep, sums=(0, senders.rows.data_ptr())), runs)
        else:
            sum_to_senders(sweep, runs, by_feature, graph)
