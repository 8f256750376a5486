"""The convolution on a GPU. It runs on Triton kernels, or in plain torch where those fail their check."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.base import GraphArrays, Senders
from gpcalc.backends.gpu.computed_table import ComputedTable, TileEdges
from gpcalc.backends.gpu.selfcheck import checked, sample, trial_degrees
from gpcalc.backends.gpu.sweeps import Binder, GpuTile, Launch, NeedsHost, most_edges_of_a_tile
from gpcalc.backends.plan import Action, Array, Buffer, Rows
from gpcalc.backends.radial_tables import RadialTables
from gpcalc.kernels.gpu.compiler import Kernel, interpreting, load_kernel
from gpcalc.kernels.gpu.convolution import Record, generate_convolution, generate_convolution_reverse, generate_records
from gpcalc.kernels.gpu.source import WARP
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.signature import TileBuffer, dtype_name
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.kernels.tables.slopes import COMPUTED
from gpcalc.nn.equivariant.convolution import convolve
from gpcalc.nn.equivariant.radial import Radial
from gpcalc.nn.recompute import pull_back, tiles

_PLAIN_TILE = 256  # receivers; the plain form keeps every edge's message
_COMPUTED_TILE = 512  # receivers, whose edges' radial weights exist at once
_PROGRAMS_TO_FILL_A_GPU = 2048
_MOST_PARTS = 8


def _parts_for(receivers: int) -> int:
    """Among how many programs each receiver's edges are shared. With few atoms, a step waits for the longest loop."""
    return 1 if interpreting() else min(max(_PROGRAMS_TO_FILL_A_GPU // receivers, 1), _MOST_PARTS)


class _Senders(NamedTuple):
    """As `Senders`, with their memory."""

    rows: Tensor
    numbers: Tensor
    features: Tensor


class _Receivers(NamedTuple):
    """Consecutive receivers. The arrays of edges and senders stay those of the whole graph."""

    starts: Tensor  # [receivers + 1]
    numbers: Tensor  # [receivers]
    senders: _Senders
    vectors: Tensor
    records: Tensor  # room for a row for each of these receivers' edges
    bounds: np.ndarray  # [receivers + 1], on the host, as `GraphArrays.edge_bounds`
    parts: int  # as `_parts_for` gives them

    def part(self, rows: slice) -> "_Receivers":
        with_end = slice(rows.start, rows.stop + 1)
        return self._replace(starts=self.starts[with_end], numbers=self.numbers[rows], bounds=self.bounds[with_end])

    @property
    def edges(self) -> slice:
        """This waits for the device, so only the plain form asks for it."""
        return slice(int(self.starts[0]), int(self.starts[-1]))


class _Form(Protocol):
    def forward(self, receivers: _Receivers, messages: Tensor) -> list[Launch]:
        """The launches that fill `messages`."""

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> list[Launch]:
        """The launches that add to the last two gradients."""


class _Pass(NamedTuple):
    """One kernel writes a record for each edge, and the convolution's own reads those."""

    writer: Kernel
    reader: Kernel
    record_width: int


class _Passes(NamedTuple):
    forward: _Pass
    reverse: _Pass


def _load_passes(spec: ConvolutionSpec, order: int, dtype: str, to_features: bool) -> _Passes:
    def one_pass(reader: Kernel, reverse: bool) -> _Pass:
        writer = load_kernel(generate_records, dtype, spec.max_degree, order, reverse)
        return _Pass(writer, reader, Record(spec.max_degree, order, reverse).width)

    return _Passes(
        forward=one_pass(load_kernel(generate_convolution, dtype, spec, order), reverse=False),
        reverse=one_pass(load_kernel(generate_convolution_reverse, dtype, spec, order, to_features), reverse=True),
    )


class _Kernels:
    """The kernels with a table."""

    def __init__(self, passes: _Passes, table: dict[str, Tensor]) -> None:
        self.passes = passes
        self._lookup = dict(table)
        self._controls = self._lookup.pop("controls")

    def _bind(self, kernels: _Pass, receivers: _Receivers, **arrays: Tensor) -> list[Launch]:
        count = len(receivers.numbers)
        edges = {"edge_starts": receivers.starts, "senders": receivers.senders.rows, "records": receivers.records}
        write_records = kernels.writer.bind(
            count,
            receiver_numbers=receivers.numbers,
            sender_numbers=receivers.senders.numbers,
            vectors=receivers.vectors,
            **edges,
            **self._lookup,
        )
        read_records = kernels.reader.bind_in_parts(
            count, receivers.parts, features=receivers.senders.features, controls=self._controls, **edges, **arrays
        )
        return [write_records, read_records]

    def forward(self, receivers: _Receivers, messages: Tensor) -> list[Launch]:
        launches = self._bind(self.passes.forward, receivers, messages=messages)
        return launches if receivers.parts == 1 else [messages.zero_, *launches]

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> list[Launch]:
        gradients = {"grad_messages": grad_messages, "grad_vectors": grad_vectors}
        if grad_features is not None:
            gradients["grad_features"] = grad_features
        return self._bind(self.passes.reverse, receivers, **gradients)


class _Computed:
    """The same kernels on a few receivers at a time, after torch has computed their edges' radial weights."""

    def __init__(self, spec: ConvolutionSpec, radial: Radial, passes: _Passes) -> None:
        self.passes = passes
        self._table = ComputedTable(spec, radial)

    def _kernels_for(self, receivers: _Receivers, with_slopes: bool) -> _Kernels:
        senders = receivers.senders
        most_edges = int(receivers.bounds[-1] - receivers.bounds[0])
        edges = TileEdges(
            receivers.starts, most_edges, receivers.numbers, senders.rows, senders.numbers, receivers.vectors
        )
        controls = self._table.controls(edges, with_slopes)
        return _Kernels(self.passes, {"controls": controls})

    def forward(self, receivers: _Receivers, messages: Tensor) -> list[Launch]:
        def run(rows: slice) -> None:
            part = receivers.part(rows)
            for launch in self._kernels_for(part, with_slopes=False).forward(part, messages[rows]):
                launch()

        return [NeedsHost(partial(run, rows)) for rows in tiles(range(len(messages)), _COMPUTED_TILE)]

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> list[Launch]:
        def run(rows: slice) -> None:
            part = receivers.part(rows)
            kernels = self._kernels_for(part, with_slopes=True)
            for launch in kernels.reverse(part, grad_messages[rows], grad_vectors, grad_features):
                launch()

        return [NeedsHost(partial(run, rows)) for rows in tiles(range(len(grad_messages)), _COMPUTED_TILE)]


class _Plain:
    """The plain definition on a few receivers at a time, with the radial network itself in place of its table."""

    def __init__(self, spec: ConvolutionSpec, radial: Radial) -> None:
        self._spec = spec
        self._radial = radial

    def _messages(self, receivers: _Receivers, sender_features: Tensor, vectors: Tensor) -> Tensor:
        receiver_of_edge = torch.repeat_interleave(receivers.starts.diff(), output_size=len(vectors))
        sender_numbers = receivers.senders.numbers[receivers.senders.rows[receivers.edges]]
        weights = self._radial(vectors.norm(dim=1), receivers.numbers[receiver_of_edge], sender_numbers)
        return convolve(self._spec, sender_features, weights, vectors, receiver_of_edge, len(receivers.numbers))

    @staticmethod
    def _features_and_vectors(receivers: _Receivers) -> tuple[Tensor, Tensor]:
        sender_features = receivers.senders.features[receivers.senders.rows[receivers.edges]]
        return sender_features, receivers.vectors[receivers.edges]

    def forward(self, receivers: _Receivers, messages: Tensor) -> list[Launch]:
        def run(rows: slice) -> None:
            part = receivers.part(rows)
            messages[rows] = self._messages(part, *self._features_and_vectors(part))

        return [NeedsHost(partial(run, rows)) for rows in tiles(range(len(messages)), _PLAIN_TILE)]

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> list[Launch]:
        def run(rows: slice) -> None:
            part = receivers.part(rows)
            inputs = self._features_and_vectors(part)
            grad_senders, grad_part = pull_back(partial(self._messages, part), inputs, grad_messages[rows])
            grad_vectors[part.edges] += grad_part
            if grad_features is not None:
                grad_features.index_add_(0, receivers.senders.rows[part.edges], grad_senders)

        return [NeedsHost(partial(run, rows)) for rows in tiles(range(len(grad_messages)), _PLAIN_TILE)]


class GpuConvolution:
    """It follows `backends.base.TileConvolution`."""

    def __init__(self, spec: ConvolutionSpec, radial: Radial, limits: TableLimits, to_features: bool) -> None:
        self._spec = spec
        self._radial = radial
        self._to_features = to_features
        self._dtype = dtype_name(radial.last_matrix.dtype)
        self._tables = RadialTables(spec, radial, limits, lanes=WARP)
        self._plain: _Form = _Plain(spec, radial)
        # A table's copy on the device lasts as long as the table is kept.
        self._by_table: weakref.WeakKeyDictionary[PackedTable, _Kernels] = weakref.WeakKeyDictionary()

    def _choose(self, graph: GraphArrays) -> tuple[_Passes, Callable[[], _Form]]:
        """The kernels, which begin to compile, and the function that checks them and gives the form to use."""
        elements = graph.composition
        table = self._tables.table_if_suitable(elements, for_batch=graph.structure_starts is not None)
        fused = self._computed if table is None else self._kernels_for(table)
        key = self._spec, COMPUTED if table is None else table.order, self._dtype, self._to_features

        def trial(form: _Form) -> list[Tensor]:
            both_ways = sorted({1, _parts_for(len(trial_degrees()))})
            return [found for parts in both_ways for found in self._trial(sorted(elements), fused.passes, parts, form)]

        return fused.passes, lambda: checked("convolution", key, fused, self._plain, trial)

    def _passes(self, order: int) -> _Passes:
        return _load_passes(self._spec, order, self._dtype, self._to_features)

    @cached_property
    def _computed(self) -> _Computed:
        return _Computed(self._spec, self._radial, self._passes(COMPUTED))

    def _kernels_for(self, table: PackedTable) -> _Kernels:
        if table not in self._by_table:
            device = self._radial.last_matrix.device
            arrays = {name: torch.from_numpy(array).to(device) for name, array in table.arrays.items()}
            self._by_table[table] = _Kernels(self._passes(table.order), arrays)
        return self._by_table[table]

    def _trial(self, elements: list[int], passes: _Passes, parts: int, form: _Form) -> list[Tensor]:
        """Messages and gradients on a made-up graph."""
        like = self._radial.last_matrix

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(like.device)

        degrees = trial_degrees()
        atoms = len(degrees)
        starts = np.cumsum([0, *degrees])
        edges = int(starts[-1])
        lengths = self._radial.cutoff * np.linspace(0.25, 0.9, edges, dtype=self._dtype)
        vectors = torch.nn.functional.normalize(sample(like, edges, 3, seed=0)) * on_device(lengths[:, None])
        numbers = on_device(np.resize(elements, atoms))
        features = sample(like, atoms, width(self._spec.inputs), seed=1)
        senders = _Senders(on_device(np.resize(np.array([2, 1, 2, 0, 3], np.int32), edges)), numbers, features)

        def receivers(kernels: _Pass) -> _Receivers:
            records = like.new_empty(edges, kernels.record_width)
            return _Receivers(on_device(starts), numbers, senders, vectors, records, starts, parts)

        messages = features.new_empty(atoms, width(self._spec.messages))
        grad_messages = sample(like, *messages.shape, seed=2)
        grad_vectors = torch.zeros_like(vectors)
        grad_features = torch.zeros_like(features)
        wanted = grad_features if self._to_features else None
        launches = form.forward(receivers(passes.forward), messages)
        launches += form.reverse(receivers(passes.reverse), grad_messages, grad_vectors, wanted)
        for launch in launches:
            launch()
        return [messages, grad_vectors, grad_features]

    @staticmethod
    def _edge_arrays(graph: GraphArrays, senders: Senders, record_width: int) -> dict[str, Array]:
        return {
            "edge_starts": graph.edge_starts,
            "sender_rows": senders.rows,
            "sender_numbers": senders.numbers,
            "features": senders.features,
            "vectors": graph.vectors,
            "records": Buffer((most_edges_of_a_tile(graph.edge_bounds), record_width), graph.vectors.dtype),
        }

    @staticmethod
    def _receivers(graph: GraphArrays, tile: GpuTile, arrays: dict[str, Tensor]) -> _Receivers:
        senders = _Senders(arrays["sender_rows"], arrays["sender_numbers"], arrays["features"])
        edges = senders, arrays["vectors"], arrays["records"], graph.edge_bounds
        everyone = _Receivers(arrays["edge_starts"], graph.numbers, *edges, _parts_for(tile.count))
        return everyone.part(tile.rows)

    def forward(self, graph: GraphArrays, senders: Senders, messages: Rows) -> list[Action]:
        passes, form = self._choose(graph)

        def bind(tile: GpuTile, messages: Tensor | TileBuffer, **arrays: Tensor) -> list[Launch]:
            return form().forward(self._receivers(graph, tile, arrays), tile.of(messages))

        edges = self._edge_arrays(graph, senders, passes.forward.record_width)
        return [Action("kernels", Binder(bind), {"messages": messages, **edges})]

    def reverse(
        self,
        graph: GraphArrays,
        senders: Senders,
        grad_messages: TileBuffer,
        grad_vectors: Array,
        grad_features: Array | None,
    ) -> list[Action]:
        passes, form = self._choose(graph)

        def bind(
            tile: GpuTile,
            grad_messages: TileBuffer,
            grad_vectors: Tensor,
            grad_features: Tensor | None,
            **arrays: Tensor,
        ) -> list[Launch]:
            receivers = self._receivers(graph, tile, arrays)
            return form().reverse(receivers, tile.of(grad_messages), grad_vectors, grad_features)

        gradients = {"grad_messages": grad_messages, "grad_vectors": grad_vectors, "grad_features": grad_features}
        edges = self._edge_arrays(graph, senders, passes.reverse.record_width)
        return [Action("kernels", Binder(bind), gradients | edges)]
