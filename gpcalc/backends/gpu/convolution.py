"""The convolution on a GPU. It runs on Triton kernels, or in plain torch where those fail their check."""

import weakref
from collections.abc import Collection
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.base import GraphArrays, Senders
from gpcalc.backends.gpu.selfcheck import checked, sample
from gpcalc.backends.plan import Action, Array, Tile
from gpcalc.backends.radial_tables import RadialTables
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.gpu.convolution import Record, generate_convolution, generate_convolution_reverse, generate_records
from gpcalc.kernels.gpu.source import WARP
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.signature import TileBuffer, dtype_name
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.nn.equivariant.convolution import convolve
from gpcalc.nn.equivariant.radial import RadialNetwork
from gpcalc.nn.recompute import pull_back, tiles

_PLAIN_TILE = 256  # receivers; the plain form keeps every edge's message
_TRIAL_DEGREES = (2, 0, 1, 2)  # how many edges each receiver of the check has


class _Senders(NamedTuple):
    """As `Senders`, with their memory."""

    rows: Tensor
    numbers: Tensor
    features: Tensor


class _Receivers(NamedTuple):
    """Consecutive receivers. The arrays of edges and senders stay those of the whole graph."""

    starts: Tensor  # [receivers + 1]
    bounds: np.ndarray  # on the host: the starts of a list in which every receiver has at least its edges
    numbers: Tensor  # [receivers]
    senders: _Senders
    vectors: Tensor

    def part(self, rows: slice) -> "_Receivers":
        and_one = slice(rows.start, rows.stop + 1)
        return self._replace(starts=self.starts[and_one], bounds=self.bounds[and_one], numbers=self.numbers[rows])

    @property
    def edges(self) -> slice:
        """This waits for the device, so only the plain form asks for it."""
        return slice(int(self.starts[0]), int(self.starts[-1]))


class _Form(Protocol):
    def forward(self, receivers: _Receivers, messages: Tensor) -> None:
        """Fill `messages`."""

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> None:
        """Add to the last two gradients."""


class _Kernels:
    """One kernel writes a record for each edge, and the convolution's kernels read those."""

    def __init__(self, spec: ConvolutionSpec, table: PackedTable, dtype: str, device: torch.device) -> None:
        self._spec = spec
        self._dtype = dtype
        self._order = table.order
        self._lookup = {name: torch.from_numpy(array).to(device) for name, array in table.arrays.items()}
        self._controls = self._lookup.pop("controls")

    def _edge_arrays(self, receivers: _Receivers, reverse: bool) -> dict[str, Tensor]:
        """Write the records, and return the arguments that both directions have."""
        description = self._spec.max_degree, self._order, reverse
        edge_count = max(int(receivers.bounds[-1] - receivers.bounds[0]), 1)
        edges = {
            "edge_starts": receivers.starts,
            "senders": receivers.senders.rows,
            "records": receivers.vectors.new_empty(edge_count, len(Record(*description).slots)),
        }
        write_records = load_kernel(generate_records, self._dtype, *description)
        write_records(
            len(receivers.numbers),
            receiver_numbers=receivers.numbers,
            sender_numbers=receivers.senders.numbers,
            vectors=receivers.vectors,
            **edges,
            **self._lookup,
        )
        return edges | {"features": receivers.senders.features, "controls": self._controls}

    def forward(self, receivers: _Receivers, messages: Tensor) -> None:
        kernel = load_kernel(generate_convolution, self._dtype, self._spec, self._order)
        kernel(len(messages), messages=messages, **self._edge_arrays(receivers, reverse=False))

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> None:
        arrays = self._edge_arrays(receivers, reverse=True)
        if grad_features is not None:
            arrays["grad_features"] = grad_features
        to_features = grad_features is not None
        kernel = load_kernel(generate_convolution_reverse, self._dtype, self._spec, self._order, to_features)
        kernel(len(grad_messages), grad_messages=grad_messages, grad_vectors=grad_vectors, **arrays)


class _Plain:
    """The plain definition on a few receivers at a time, with the radial network itself in place of its table."""

    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork) -> None:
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

    def forward(self, receivers: _Receivers, messages: Tensor) -> None:
        for rows in tiles(range(len(messages)), _PLAIN_TILE):
            part = receivers.part(rows)
            messages[rows] = self._messages(part, *self._features_and_vectors(part))

    def reverse(
        self, receivers: _Receivers, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> None:
        for rows in tiles(range(len(grad_messages)), _PLAIN_TILE):
            part = receivers.part(rows)
            inputs = self._features_and_vectors(part)
            grad_senders, grad_part = pull_back(partial(self._messages, part), inputs, grad_messages[rows])
            grad_vectors[part.edges] += grad_part
            if grad_features is not None:
                grad_features.index_add_(0, receivers.senders.rows[part.edges], grad_senders)


class GpuConvolution:
    """It follows `backends.base.TileConvolution`."""

    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, to_features: bool) -> None:
        self._spec = spec
        self._radial = radial
        self._to_features = to_features
        self._dtype = dtype_name(radial.frequencies.dtype)
        self._tables = RadialTables(spec, radial, limits, lanes=WARP)
        self._plain: _Form = _Plain(spec, radial)
        # A table's copy on the device lasts as long as the table is kept.
        self._by_table: weakref.WeakKeyDictionary[PackedTable, _Form] = weakref.WeakKeyDictionary()

    def _form(self, elements: Collection[int]) -> _Form:
        table = self._tables.table(elements)
        if table not in self._by_table:
            self._by_table[table] = _Kernels(self._spec, table, self._dtype, self._radial.frequencies.device)
        key = self._spec, table.order, self._dtype, self._to_features
        return checked("convolution", key, self._by_table[table], self._plain, partial(self._trial, sorted(elements)))

    def _trial(self, elements: list[int], form: _Form) -> list[Tensor]:
        """Messages and gradients on a tiny made-up graph."""
        like = self._radial.frequencies

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(like.device)

        atoms = len(_TRIAL_DEGREES)
        starts = np.cumsum([0, *_TRIAL_DEGREES])
        edges = int(starts[-1])
        lengths = self._radial.envelope.cutoff * np.linspace(0.25, 0.9, edges, dtype=self._dtype)
        vectors = torch.nn.functional.normalize(sample(like, edges, 3, seed=0)) * on_device(lengths[:, None])
        numbers = on_device(np.resize(elements, atoms))
        features = sample(like, atoms, width(self._spec.inputs), seed=1)
        senders = _Senders(on_device(np.resize(np.array([2, 1, 2], np.int32), edges)), numbers, features)
        receivers = _Receivers(on_device(starts), starts, numbers, senders, vectors)

        messages = features.new_empty(atoms, width(self._spec.messages))
        form.forward(receivers, messages)
        grad_messages = sample(like, *messages.shape, seed=2)
        grad_vectors = torch.zeros_like(vectors)
        grad_features = torch.zeros_like(features)
        form.reverse(receivers, grad_messages, grad_vectors, grad_features if self._to_features else None)
        return [messages, grad_vectors, grad_features]

    @staticmethod
    def _edge_arrays(graph: GraphArrays, senders: Senders) -> dict[str, Array]:
        return {
            "edge_starts": graph.edge_starts,
            "sender_rows": senders.rows,
            "sender_numbers": senders.numbers,
            "features": senders.features,
            "vectors": graph.vectors,
        }

    @staticmethod
    def _receivers(graph: GraphArrays, tile: Tile, arrays: dict[str, Tensor]) -> _Receivers:
        senders = _Senders(arrays["sender_rows"], arrays["sender_numbers"], arrays["features"])
        everyone = _Receivers(arrays["edge_starts"], graph.edge_bounds, graph.numbers, senders, arrays["vectors"])
        return everyone.part(tile.rows)

    def forward(self, graph: GraphArrays, senders: Senders, messages: TileBuffer) -> Action:
        form = self._form(graph.composition)

        def run(tile: Tile, **arrays: Tensor) -> None:
            form.forward(self._receivers(graph, tile, arrays), tile.of(messages))

        return Action("kernels", run, self._edge_arrays(graph, senders))

    def reverse(
        self,
        graph: GraphArrays,
        senders: Senders,
        grad_messages: TileBuffer,
        grad_vectors: Array,
        grad_features: Array | None,
    ) -> Action:
        form = self._form(graph.composition)

        def run(tile: Tile, grad_vectors: Tensor, grad_features: Tensor | None, **arrays: Tensor) -> None:
            form.reverse(self._receivers(graph, tile, arrays), tile.of(grad_messages), grad_vectors, grad_features)

        gradients = {"grad_vectors": grad_vectors, "grad_features": grad_features}
        return Action("kernels", run, gradients | self._edge_arrays(graph, senders))
