"""The fused convolution on a tile of receivers: gather, spline, tensor product and sum.

Channels are the lanes. The loops run receiver → channels → group of paths → edge. The edges are innermost so that the
sums over them stay in registers, and each message is stored only once.
"""

from collections import ChainMap
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.receiver import ReceiverEdges, input_passes
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, invariants, summands, walk
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops import spline
from gpcalc.kernels.ops.convolution import WEIGHT, ConvolutionSpec, Path
from gpcalc.kernels.signature import ROWS

_WEIGHTS_PER_PASS = 400  # their table then fits an L2 cache of 512 kB
_WEIGHTS_PER_PASS_WITH_AVX512 = 1100  # nearly all such CPUs have 1 MB or more

Load = Callable[[], Value]


class _Channels(NamedTuple):
    """The channels that one loop over the edges takes: one vector of them, or two, which then share their geometry."""

    starts: list[Value]  # the first channel of each vector
    lanes: int  # in use, in each


def generate_convolution(code: Function, target: Target, spec: ConvolutionSpec, order: int) -> None:
    """It fills `messages`."""
    formulas = {path: spec.forward(path) for path in spec.paths}
    edges = ReceiverEdges(code, spec, order, with_slopes=False)
    messages = code.array("messages", ROWS, width(spec.messages))

    most_weights = _WEIGHTS_PER_PASS_WITH_AVX512 if target.name == "avx512" else _WEIGHTS_PER_PASS
    for sources in input_passes(spec, most_weights):
        components = [node for path in spec.paths if path.source in sources for node in formulas[path]]
        same_for_all_channels = invariants(components, {"harmonic"})
        with code.loop(0, code.count) as receiver:
            edges.prepare(receiver, sources, same_for_all_channels)
            for source in sources:
                block = _InputBlock(edges, target, source, formulas)
                block.store_messages(messages + receiver * width(spec.messages))


class _InputBlock:
    """Writes the code for one receiver's messages along the paths from one input block."""

    def __init__(self, edges: ReceiverEdges, target: Target, source: int, formulas: dict[Path, list[Expr]]) -> None:
        self._edges = edges
        self._code = edges.code
        self._spec = edges.spec
        self._target = target
        self._source = source
        self._formulas = formulas
        self._channel_count = edges.spec.inputs[source].channels

    def store_messages(self, row: Pointer) -> None:
        """Take two vectors of channels at a time where the sums fit the registers, and otherwise one."""
        code = self._code
        paths = self._spec.paths_from(self._source)
        narrow = [path for path in paths if path.output.size <= self._room(vectors=2)]
        wide = [path for path in paths if path not in narrow]

        paired = self._channel_count - self._channel_count % (2 * code.lanes)
        if paired:
            with code.loop(0, paired, 2 * code.lanes) as first:
                self._store(row, narrow, first, vectors=2, lanes=code.lanes)
                with code.loop(first, first + 2 * code.lanes, code.lanes) as channel:
                    self._store(row, wide, channel, vectors=1, lanes=code.lanes)
        for start, stop, lanes in channel_runs(self._channel_count - paired, code.lanes):
            with code.loop(paired + start, paired + stop, lanes) as channel:
                self._store(row, paths, channel, vectors=1, lanes=lanes)

    def _room(self, vectors: int) -> int:
        """How many registers are left for the running sums of each vector of channels."""
        shared = 1  # a value of the geometry
        for_each_vector = 2  # a weight and a product
        if self._target.roomy:  # then the spline's basis and the features stay in registers too
            shared += self._edges.order
            for_each_vector += self._spec.inputs[self._source].irrep.size
        return (self._target.registers - shared) // vectors - for_each_vector

    def _store(self, row: Pointer, paths: list[Path], first: Value, vectors: int, lanes: int) -> None:
        channels = _Channels([first + vector * lanes for vector in range(vectors)], lanes)
        more_channels_follow = self._channel_count > vectors * lanes
        for number, group in enumerate(_register_groups(paths, self._room(vectors))):
            prefetches = number == 0 and more_channels_follow  # later groups read the same features
            sums = self._sum_over_edges(group, channels, prefetches)
            for (path, vector, component), running in sums.items():
                column = channels.starts[vector] + self._spec.message_offsets(path)[component]
                row.store(column, running.get().resize(lanes))

    def _sum_over_edges(
        self, paths: list[Path], channels: _Channels, prefetches: bool
    ) -> dict[tuple[Path, int, int], Variable]:
        """The innermost loop. It returns the sums by path, vector of channels and component."""
        code = self._code
        edges = self._edges
        vectors = range(len(channels.starts))
        sums = {}
        for path in paths:
            for vector in vectors:
                for component in range(path.output.size):
                    sums[path, vector, component] = Variable(code.zeros())

        with code.loop(0, edges.edge_count) as edge:
            geometry = edges.geometry(edge)
            sender = edges.sender(edge) + channels.starts[0]
            if prefetches:  # the features of the channels that come next
                span = len(vectors) * channels.lanes
                for column in self._spec.feature_columns(self._source):
                    (sender + (column + span)).prefetch(span)
            window = edges.window(edge, self._source) + channels.starts[0]
            basis = [self._kept(partial(edges.basis, edge, k)) for k in range(edges.order)]
            features = []
            for vector in vectors:
                loads = edges.feature_loads(sender + vector * channels.lanes, self._source, channels.lanes)
                features.append({node: self._kept(load) for node, load in loads.items()})

            for path in paths:
                weights = self._weights(path, window, basis, channels)
                # Each value of the geometry is loaded once for all vectors of channels, and again for the next term.
                shared: dict[Expr, Load] = {}
                printers = [Printer(code, ChainMap(shared, features[v], {WEIGHT: given(weights[v])})) for v in vectors]
                for component, term in _terms(self._formulas[path]):
                    shared |= {node: cache(geometry[node]) for node in invariants([term], {"harmonic"})}
                    for vector, printer in enumerate(printers):
                        running = sums[path, vector, component]
                        running.set(printer.accumulate(running.get(), term))
                        printer.forget(shared)
        return sums

    def _kept(self, load: Load) -> Load:
        """With many registers a value is loaded once for an edge. With few it is loaded again for each path."""
        return cache(load) if self._target.roomy else load

    def _weights(self, path: Path, window: Pointer, basis: list[Load], channels: _Channels) -> list[Value]:
        """The path's radial weight for each vector of channels. They go row by row, to share the loads of the basis."""
        weights: list[Value] = []
        for k, term in enumerate(summands(spline.weight(self._edges.order, by_differences=False))):
            factor = given(basis[k]())
            printers = []
            for vector in range(len(channels.starts)):
                control = self._edges.control(window + vector * channels.lanes, path, k)
                printers.append(Printer(self._code, {spline.control(k): given(control), spline.basis(k): factor}))
            if k == 0:
                weights = [printer(term) for printer in printers]
            else:
                weights = [printer.accumulate(weight, term) for printer, weight in zip(printers, weights, strict=True)]
        return weights


def _register_groups(paths: list[Path], registers: int) -> list[list[Path]]:
    """Split paths into groups whose running sums fit the registers. The widest go first, into the first with room."""
    groups: list[list[Path]] = []
    for path in sorted(paths, key=lambda path: -path.output.size):
        with_room = [group for group in groups if sum(other.output.size for other in [*group, path]) <= registers]
        if with_room:
            with_room[0].append(path)
        else:
            groups.append([path])
    return groups


def _terms(components: list[Expr]) -> list[tuple[int, Expr]]:
    """Every term with its component, in the order of the features, so that few values are alive at once."""

    def first_feature(item: tuple[int, Expr]) -> int:
        _, term = item
        return min(node.index for node in walk([term]) if node.kind == "feature")

    terms = [(component, term) for component, node in enumerate(components) for term in summands(node)]
    return sorted(terms, key=first_feature)
