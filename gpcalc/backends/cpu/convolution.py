"""The convolution on the CPU. A tile's wide messages go from the cache to the next action, and are never stored."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gpcalc.backends.base import Action, Senders, Sweep
from gpcalc.backends.cpu.private_sums import SenderSums, sum_to_senders
from gpcalc.backends.cpu.sweeps import GRAIN, launch_action, run_tiles
from gpcalc.backends.radial_tables import RadialTables
from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.compiler import load_kernel, vector_lanes
from gpcalc.kernels.cpu.convolution_forward import generate_convolution
from gpcalc.kernels.cpu.convolution_reverse import generate_convolution_reverse
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.signature import TileBuffer, dtype_name
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.nn.equivariant.radial import RadialNetwork
from gpcalc.runtime.team import Member

_TILE = 48  # receivers whose messages exist at once
_LONGEST_RUN = 16 * _TILE  # a thread takes this many receivers at once, since neighbours share their senders


class _Kernels(NamedTuple):
    """Both kernels for one order of spline."""

    forward: Kernel
    reverse: Kernel


class CpuConvolution:
    """It follows `backends.base.TileConvolution`."""

    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, to_features: bool) -> None:
        self._spec = spec
        self._to_features = to_features
        self._dtype = dtype_name(radial.frequencies.dtype)
        self._tables = RadialTables(spec, radial, limits, vector_lanes(self._dtype))
        # Kernels with a table bound last as long as that table is kept.
        self._by_table: weakref.WeakKeyDictionary[PackedTable, _Kernels] = weakref.WeakKeyDictionary()
        self._load(self._tables.least_order)  # the likely order is compiled before the first step

    def _load(self, order: int) -> _Kernels:
        forward = load_kernel(generate_convolution, self._dtype, self._spec, order)
        reverse = load_kernel(generate_convolution_reverse, self._dtype, self._spec, order, self._to_features)
        return _Kernels(forward, reverse)

    def _kernels_for(self, graph: Graph) -> _Kernels:
        """With the radial table of the graph's elements bound."""
        table = self._tables.table(graph.composition)
        if table not in self._by_table:
            kernels = self._load(table.order)
            self._by_table[table] = _Kernels(
                forward=kernels.forward.bind(**table.arrays), reverse=kernels.reverse.bind(**table.arrays)
            )
        return self._by_table[table]

    def _edge_arrays(
        self, kernel: Kernel, graph: Graph, senders: Senders, vectors: Tensor
    ) -> dict[str, Tensor | TileBuffer]:
        """The arguments that both kernels have."""
        scratch_size = kernel.signature.scratch.values_for(graph.most_neighbours)
        return {
            "edge_starts": graph.edge_starts,
            "receiver_numbers": graph.numbers,
            "senders": senders.rows,
            "sender_numbers": senders.numbers,
            "features": senders.features,
            "vectors": vectors,
            "scratch": TileBuffer("edges", (scratch_size,), self._dtype),
        }

    def forward(
        self, graph: Graph, senders: Senders, vectors: Tensor, messages: TileBuffer, later_actions: Sequence[Action]
    ) -> Sweep:
        team = graph.workspace.team
        kernel = self._kernels_for(graph).forward
        kernel = kernel.bind(messages=messages, **self._edge_arrays(kernel, graph, senders, vectors))
        actions = [launch_action("kernels", kernel), *later_actions]

        def work(member: Member, run: range) -> None:
            run_tiles(member, run, _TILE, actions)

        def sweep(receivers: range) -> None:
            if receivers:
                team.run(work, team.split(receivers, grain=GRAIN, longest=_LONGEST_RUN))

        return sweep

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
        team = graph.workspace.team
        kernel = self._kernels_for(graph).reverse
        edge_arrays = self._edge_arrays(kernel, graph, senders, vectors)
        kernel = kernel.bind(grad_messages=grad_messages, grad_vectors=grad_vectors, **edge_arrays)

        def work(member: Member, run: range, sums: SenderSums | None = None) -> None:
            complete = kernel if sums is None else kernel.bind(grad_features=sums.array, sum_rows=sums.rows)
            run_tiles(member, run, _TILE, [*earlier_actions, launch_action("kernels", complete)])

        def sweep(receivers: range) -> None:
            if not receivers:
                return
            runs = team.split(receivers, grain=2 * GRAIN, longest=_LONGEST_RUN)
            if grad_features is None:
                team.run(work, runs)
            else:
                sum_to_senders(work, runs, grad_features, graph)

        return sweep
