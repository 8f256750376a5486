"""The reverse of the fused convolution.

Channels are the SIMD lanes. The loops run receiver → input block → edge → harmonic degrees → channels, so
that an edge's gradient stays in registers and the receiver's coupled adjoints stay in the L1 cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.receiver import L1_BUDGET, ReceiverEdges, input_passes
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import ZERO, symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import WEIGHT, ConvolutionSpec, Path, coupled_adjoints, harmonic_indices, jacobian
from gpcalc.kernels.signature import ROWS
from gpcalc.kernels.tables.packed import control_column, paths_from
from gpcalc.kernels.tables.slopes import slope_rows

_WEIGHTS_PER_PASS = 1100  # on any CPU, since a pass costs more to begin than in the forward kernel


def generate_convolution_reverse(
    code: Function, target: Target, spec: ConvolutionSpec, order: int, to_features: bool
) -> None:
    """It adds to `grad_vectors`, and with `to_features` to `grad_features`."""
    reverse = _Reverse(code, target, spec, order, to_features)
    for sources in input_passes(spec, _WEIGHTS_PER_PASS):
        with code.loop(0, reverse.edges.count) as receiver:
            scratch = reverse.begin(receiver, sources)
            for source in sources:
                paths = paths_from(spec, source)
                keys = [(path, item) for path in paths for item in (*reverse.coupled[path], "weight", "slope")]
                slots = {key: slot for slot, key in enumerate(keys)}
                fitting = max(L1_BUDGET // (len(slots) * target.vector_bytes), 1)
                for start, stop, lanes in channel_runs(spec.inputs[source].channels, code.lanes):
                    length = lanes * max(n for n in range(1, fitting + 1) if (stop - start) // lanes % n == 0)
                    with code.loop(start, stop, length) as first:
                        reverse.sweep(receiver, _Sweep(code, source, first, length, lanes, scratch, slots))
            reverse.finish()


@dataclass(frozen=True)
class _Sweep:
    """A range of one input block's channels, with a record in scratch memory for each vector of them."""

    code: Function
    source: int
    first: Value
    length: int
    lanes: int
    scratch: Pointer
    slots: dict[tuple[Path, object], int]

    @contextmanager
    def each(self) -> Iterator[tuple[Value, Pointer]]:
        with self.code.loop(0, self.length, self.lanes) as step:
            yield self.first + step, self.scratch + step * len(self.slots)

    def load(self, record: Pointer, path: Path, item: object) -> Value:
        return record.load(self.slots[path, item] * self.code.lanes, self.code.lanes, volatile=True)

    def store(self, record: Pointer, path: Path, item: object, value: Value) -> None:
        record.store(self.slots[path, item] * self.code.lanes, value)


class _Stage(NamedTuple):
    """One loop over a sweep's channels, and the gradients that it adds to."""

    paths: list[Path]
    radial: bool  # of the features and the distance; that needs a register for each harmonic
    angular: bool  # of the harmonics; that needs one for each of their sums

    @property
    def harmonics(self) -> list[int]:
        return sorted({index for path in self.paths for index in harmonic_indices(path.degree)})

    @property
    def registers(self) -> int:
        return self.radial * (len(self.harmonics) + 4) + self.angular * (len(self.harmonics) + 2)


def _stages(paths: list[Path], registers: int) -> list[_Stage]:
    """Few stages load the least, but a stage that spills its registers loads more still."""
    stages: list[_Stage] = []
    for _, same_degree in groupby(sorted(paths, key=lambda path: path.degree), lambda path: path.degree):
        stage = _Stage(list(same_degree), True, True)
        if stage.registers > registers:
            stages += [stage._replace(angular=False), stage._replace(radial=False)]
        elif stages and (joined := stage._replace(paths=stages[-1].paths + stage.paths)).registers <= registers:
            stages[-1] = joined
        else:
            stages.append(stage)
    return stages


class _Reverse:
    def __init__(self, code: Function, target: Target, spec: ConvolutionSpec, order: int, to_features: bool) -> None:
        self.code, self.target, self.spec, self.to_features = code, target, spec, to_features
        self.formulas = {path: spec.reverse(path) for path in spec.paths}
        self.coupled = {path: coupled_adjoints(parts) for path, parts in self.formulas.items()}
        self.jacobian = jacobian(spec.max_degree)
        self.edges = ReceiverEdges(code, spec, order, with_slopes=True)
        self.adjoints = code.array("grad_messages", ROWS, width(spec.messages))
        self.by_vector = code.array("grad_vectors", "edges", 3)
        if to_features:
            self.by_feature = code.array("grad_features", "sum_count", width(spec.inputs))
            self.targets = code.array("sum_rows", "edges", dtype="int32")  # the row there that each edge adds to

    def begin(self, receiver: Value, sources: list[int]) -> Pointer:
        """Returns the scratch that is left."""
        geometry = [*(symbol("harmonic", index) for index in range(1, len(self.jacobian))), *chain(*self.jacobian)]
        self._sums = self.edges.prepare(receiver, sources, geometry)
        self._first_source = sources[0]
        return self._sum(self.edges.degree, 0)

    def _clear_sums(self, edge: Value, sweep: _Sweep) -> None:
        """In a receiver's first sweep. A loop of its own would do nothing but wait for the cache."""
        if sweep.source == self._first_source:
            with self.code.when(sweep.first.equals(0)):
                for index in range(len(self.jacobian)):
                    self._sum(edge, index).store(0, self.code.zeros())

    def _sum(self, edge: Value, index: int) -> Pointer:
        """A vector of partial sums of dE/d(an edge's harmonic), or at index 0 of dE/d(its length)."""
        return self._sums + edge * (len(self.jacobian) * self.code.lanes) + index * self.code.lanes

    def finish(self) -> None:
        """The chain rule, from the sums to the edge vectors."""
        code, edges = self.code, self.edges
        with code.loop(0, edges.degree) as edge:
            geometry, by_vector = edges.geometry(edge), [code.zeros()] * 3
            for index, slopes in enumerate(self.jacobian):
                sums = self._sum(edge, index).load(0, code.lanes)
                by_vector = [code.fma(sums, geometry[s](), v) for s, v in zip(slopes, by_vector, strict=True)]
            for axis, component in enumerate(by_vector):
                self.by_vector.add((edges.first + edge) * 3 + axis, component.lane_sum())

    def sweep(self, receiver: Value, sweep: _Sweep) -> None:
        """One pass over a receiver's edges."""
        code, paths = self.code, paths_from(self.spec, sweep.source)
        with sweep.each() as (channel, record):
            row = self.adjoints + (receiver * width(self.spec.messages) + channel)
            for path in paths:
                values = [row.load(at, sweep.lanes).resize(code.lanes) for at in self.spec.message_offsets(path)]
                printer = Printer(code, {symbol("adjoint", c): given(v) for c, v in enumerate(values)})
                for node in self.coupled[path]:
                    sweep.store(record, path, node, printer(node))

        *stages, last = _stages(paths, self.target.registers)
        with code.loop(0, self.edges.degree) as edge:
            self._clear_sums(edge, sweep)
            self._weigh(edge, paths, sweep)
            for stage in stages:
                self._add_gradients(edge, stage, sweep, lambda channel: None)
            self._add_gradients(edge, last, sweep, self._prefetcher(edge, paths))

    def _weigh(self, edge: Value, paths: list[Path], sweep: _Sweep) -> None:
        """Put the radial weights and their slopes into the sweep's records."""
        code, edges, order = self.code, self.edges, self.edges.order
        values = [edges.basis(edge, k) for k in range(order)]
        slopes = {k: edges.slope_basis(edge, k) for k in slope_rows(order, code.dtype)}
        window = edges.window(edge, sweep.source)
        keeps_digits = code.dtype == "float32" and order > 4  # long polynomials round too much for the plain sum
        with sweep.each() as (channel, record):
            for path in paths:
                controls = {k: edges.table.control(window + channel, path, k) for k in slopes}
                sweep.store(record, path, "weight", code.dot([controls[k] for k in range(order)], values))
                if keeps_digits:  # the slopes sum to zero, so the first row may be taken from the others
                    controls = {k: control - controls[0] for k, control in controls.items() if k}
                sweep.store(record, path, "slope", code.dot(list(controls.values()), [slopes[k] for k in controls]))

    def _gradient_row(self, edge: Value) -> Pointer:
        return self.by_feature + self.targets.load(self.edges.first + edge).to("i64") * width(self.spec.inputs)

    def _prefetcher(self, edge: Value, paths: list[Path]) -> Callable[[Value], None]:
        """For each vector of channels, fetches its share of the next edge's rows. Of the table's, the last is new."""
        edges, source, lanes = self.edges, paths[0].source, self.code.lanes
        ahead, columns = (edge + 1).at_most(edges.degree - 1), self.spec.feature_columns(source)
        rows = [edges.sender(ahead), self._gradient_row(ahead)] if self.to_features else []
        blocks = [(row + columns[0], len(columns)) for row in rows]
        blocks += [
            (edges.window(ahead, source) + control_column(self.spec, paths[0], edges.order - 1, lanes), len(paths))
        ]

        def prefetch(channel: Value) -> None:
            for start, vectors in blocks:
                (start + channel * vectors).prefetch(vectors * lanes)

        return prefetch

    def _add_gradients(self, edge: Value, stage: _Stage, sweep: _Sweep, prefetch: Callable[[Value], None]) -> None:
        code, edges, lanes = self.code, self.edges, sweep.lanes
        geometry, sender = edges.geometry(edge), edges.sender(edge)
        if self.to_features:
            target = self._gradient_row(edge)
        angles = {
            node: given(geometry[node]()) for node in (symbol("harmonic", i) for i in stage.harmonics * stage.radial)
        }
        indices = [0] * stage.radial + stage.harmonics * stage.angular
        sums = {index: Variable(self._sum(edge, index).load(0, code.lanes)) for index in indices}
        spare = max(self.target.registers - stage.registers - 1, 0)

        with sweep.each() as (channel, record):
            prefetch(channel)
            keys = [(path, item) for item in ("weight", "slope") for path in stage.paths]
            radial: dict[tuple[Path, str], Callable[[], Value]] = {k: partial(sweep.load, record, *k) for k in keys}
            radial |= {key: cache(radial[key]) for key in keys[:spare]}
            features = {
                n: cache(load) for n, load in edges.feature_loads(sender + channel, sweep.source, lanes).items()
            }
            for a, column in enumerate(self.spec.feature_columns(sweep.source)):
                by_feature = by_distance = None
                if stage.radial and self.to_features:
                    by_feature = (target + channel).load(column, lanes, volatile=True).resize(code.lanes)
                for path in stage.paths:
                    loads = {node: partial(sweep.load, record, path, node) for node in self.coupled[path]}
                    printer = Printer(code, angles | features | loads | {WEIGHT: radial[path, "weight"]})
                    part, unweighted = self.formulas[path][a], None
                    # One load of a coupled adjoint serves both of its terms.
                    for term, index, node in zip_longest(
                        part.unweighted, harmonic_indices(path.degree), part.harmonics
                    ):
                        if stage.radial and term is not ZERO:
                            unweighted = printer.accumulate(unweighted, term) if unweighted else printer(term)
                        if stage.angular and node:
                            sums[index].set(printer.accumulate(sums[index].get(), node))
                        printer.forget(loads)
                    if unweighted:
                        by_feature = by_feature and code.fma(unweighted, radial[path, "weight"](), by_feature)
                        slope = radial[path, "slope"]()
                        by_distance = code.fma(unweighted, slope, by_distance) if by_distance else unweighted * slope
                if by_feature:
                    (target + channel).store(column, by_feature.resize(lanes))
                if by_distance:
                    sums[0].set(code.fma(by_distance, features[symbol("feature", a)](), sums[0].get()))
        for index, running in sums.items():
            self._sum(edge, index).store(0, running.get())
