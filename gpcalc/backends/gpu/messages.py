"""The convolution, tile by tile, with `FusedMessages`' methods."""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.cpu.messages import Senders
from gpcalc.backends.gpu import tiles
from gpcalc.backends.gpu.selfcheck import checked, pull_back, sample
from gpcalc.backends.radial_tables import RadialTables, TableLimits
from gpcalc.graph.graph import Graph
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.gpu.convolution import Record, generate_forward, generate_records, generate_reverse
from gpcalc.kernels.gpu.source import WARP
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.nn.equivariant.convolution import convolve
from gpcalc.nn.equivariant.radial import RadialNetwork

_PLAIN_TILE = 256  # receivers; the plain form keeps every edge's message
_TRIAL_DEGREES = (2, 0, 1, 2)


class _Tile(NamedTuple):
    starts: Tensor  # [receivers + 1], into all edges
    host_starts: np.ndarray
    numbers: Tensor  # [receivers]
    senders: Senders
    vectors: Tensor

    def part(self, rows: slice) -> "_Tile":
        bounds = slice(rows.start, rows.stop + 1)
        return self._replace(
            starts=self.starts[bounds], host_starts=self.host_starts[bounds], numbers=self.numbers[rows]
        )

    @property
    def edges(self) -> slice:
        return slice(int(self.host_starts[0]), int(self.host_starts[-1]))


class _Kernels:
    def __init__(self, spec: ConvolutionSpec, table: PackedTable, dtype: str, device: torch.device) -> None:
        self._spec, self._dtype, self._order, self._rows = spec, dtype, table.order, table.rows
        self._controls, *self._lookup = (torch.from_numpy(array).to(device) for array in table.arrays)

    def _operands(self, tile: _Tile, messages: Tensor, reverse: bool) -> tuple:
        description = self._spec.max_degree, self._order, reverse
        records = tile.vectors.new_empty(tile.edges.stop - tile.edges.start, len(Record(*description).slots))
        edges = len(tile.numbers), tile.starts, tile.senders.rows, records
        record = load_kernel(generate_records, self._dtype, *description)
        record(*edges, tile.numbers, tile.senders.numbers, tile.vectors, *self._lookup)
        return *edges, tile.senders.features, messages, self._rows, self._controls

    def forward(self, tile: _Tile) -> Tensor:
        messages = tile.vectors.new_empty(len(tile.numbers), width(self._spec.messages))
        load_kernel(generate_forward, self._dtype, self._spec, self._order)(*self._operands(tile, messages, False))
        return messages

    def reverse(self, tile: _Tile, adjoint: Tensor, by_vector: Tensor, by_feature: Tensor | None) -> None:
        kernel = load_kernel(generate_reverse, self._dtype, self._spec, self._order, by_feature is not None)
        kernel(*self._operands(tile, adjoint, True), by_vector, by_vector if by_feature is None else by_feature)


class _Plain:
    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork) -> None:
        self._spec, self._radial = spec, radial

    def _messages(self, tile: _Tile, features: Tensor, vectors: Tensor) -> Tensor:
        receivers = torch.repeat_interleave(tile.starts.diff(), output_size=len(vectors))
        sender_numbers = tile.senders.numbers[tile.senders.rows[tile.edges]]
        weights = self._radial(vectors.norm(dim=1), tile.numbers[receivers], sender_numbers)
        return convolve(self._spec, features, weights, vectors, receivers, len(tile.numbers))

    @staticmethod
    def _inputs(tile: _Tile) -> tuple[Tensor, Tensor]:
        return tile.senders.features[tile.senders.rows[tile.edges]], tile.vectors[tile.edges]

    def forward(self, tile: _Tile) -> Tensor:
        parts = map(tile.part, tiles(range(len(tile.numbers)), _PLAIN_TILE))
        return torch.cat([self._messages(part, *self._inputs(part)) for part in parts])

    def reverse(self, tile: _Tile, adjoint: Tensor, by_vector: Tensor, by_feature: Tensor | None) -> None:
        for rows in tiles(range(len(tile.numbers)), _PLAIN_TILE):
            part = tile.part(rows)
            features, vectors = pull_back(partial(self._messages, part), self._inputs(part), adjoint[rows])
            by_vector[part.edges] += vectors
            if by_feature is not None:
                by_feature.index_add_(0, tile.senders.rows[part.edges], features)


class DeviceMessages:
    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, to_features: bool) -> None:
        self._spec, self._radial, self._to_features = spec, radial, to_features
        self._tables, self._plain = RadialTables(spec, radial, limits, WARP), _Plain(spec, radial)
        # A table's copy on the device lasts as long as the table is kept.
        self._kernels: weakref.WeakKeyDictionary[PackedTable, _Kernels] = weakref.WeakKeyDictionary()

    def _form(self, elements: Collection[int]) -> _Kernels | _Plain:
        table, dtype = self._tables.table(elements), self._tables.dtype
        if table not in self._kernels:
            self._kernels[table] = _Kernels(self._spec, table, dtype, self._radial.frequencies.device)
        forms: tuple[_Kernels | _Plain, _Plain] = self._kernels[table], self._plain
        key = self._spec, table.order, dtype, self._to_features
        return checked("convolution", key, *forms, partial(self._trial, sorted(elements)))

    def _trial(self, elements: list[int], form: _Kernels | _Plain) -> list[Tensor]:
        like, atoms, starts = self._radial.frequencies, len(_TRIAL_DEGREES), np.cumsum([0, *_TRIAL_DEGREES])
        lengths = self._radial.envelope.cutoff * np.linspace(0.25, 0.9, starts[-1], dtype=self._tables.dtype)
        arrays = (
            starts,
            np.resize(elements, atoms),
            np.resize(np.array([2, 1, 2], np.int32), starts[-1]),
            lengths[:, None],
        )
        on_device, numbers, rows, sizes = (torch.from_numpy(array).to(like.device) for array in arrays)
        vectors = torch.nn.functional.normalize(sample(like, len(rows), 3, seed=0)) * sizes
        features = sample(like, atoms, width(self._spec.inputs), seed=1)
        tile = _Tile(on_device, starts, numbers, Senders(rows, numbers, features), vectors)
        messages, by_vector, by_feature = form.forward(tile), torch.zeros_like(vectors), torch.zeros_like(features)
        form.reverse(tile, sample(like, *messages.shape, seed=2), by_vector, by_feature if self._to_features else None)
        return [messages, by_vector, by_feature]

    def forward(self, receivers: range, senders: Senders, vectors: Tensor, graph: Graph, use: Callable) -> None:
        whole = _Tile(graph.edge_starts, graph.host_starts, graph.numbers, senders, vectors)
        for rows in tiles(receivers):
            use(rows, self._form(graph.composition).forward(whole.part(rows)))

    def reverse(
        self,
        receivers: range,
        senders: Senders,
        vectors: Tensor,
        graph: Graph,
        provide: Callable,
        by_vector: Tensor,
        by_feature: Tensor | None,
    ) -> None:
        whole = _Tile(graph.edge_starts, graph.host_starts, graph.numbers, senders, vectors)
        for rows in tiles(receivers):
            self._form(graph.composition).reverse(whole.part(rows), provide(rows), by_vector, by_feature)
