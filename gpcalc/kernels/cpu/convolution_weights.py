"""The reverse of the fused convolution for training: the gradients of the senders' features and of the radial table.

The loops run receiver → input block → range of channels → edge → degree → vector of channels. An edge's radial weight
is a weighted sum of a few rows of the table, so its gradient goes back to those rows with the same weights.
"""

from functools import cache, partial

from gpcalc.kernels.cpu.builder import Function, Value
from gpcalc.kernels.cpu.channel_ranges import ChannelRange, ChannelRanges
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.receiver import ReceiverEdges, input_passes
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import total
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path, feature
from gpcalc.kernels.ops.harmonics import harmonic, harmonic_count, harmonic_indices
from gpcalc.kernels.tables.packed import control_column, controls_width

_WEIGHTS_PER_PASS = 200  # their table and its gradient then fit an L2 cache of 512 kB


def generate_convolution_weights(code: Function, target: Target, spec: ConvolutionSpec, order: int) -> None:
    """It adds to `grad_features` and to `grad_controls`."""
    kernel = _ToWeights(code, target, spec, order)
    harmonics = [harmonic(index) for index in range(1, harmonic_count(spec.max_degree))]
    for sources in input_passes(spec, _WEIGHTS_PER_PASS):
        with code.loop(0, code.count) as receiver:
            records = kernel.edges.prepare(receiver, sources, harmonics)
            for source in sources:
                for channels in kernel.ranges.each(receiver, source, records):
                    kernel.visit_edges(channels)


class _ToWeights:
    def __init__(self, code: Function, target: Target, spec: ConvolutionSpec, order: int) -> None:
        self._code = code
        self._spec = spec
        self.edges = ReceiverEdges(code, spec, order, with_slopes=False)
        self.ranges = ChannelRanges(self.edges, target)
        self._grad_features = code.array("grad_features", "sum_count", width(spec.inputs))
        self._sum_rows = code.array("sum_rows", "edges", dtype="int32")  # the row there that each edge adds to
        self._grad_controls = code.array("grad_controls", "table_rows", controls_width(spec, code.lanes))

    def visit_edges(self, channels: ChannelRange) -> None:
        paths = self._spec.paths_from(channels.source)
        with self._code.loop(0, self.edges.edge_count) as edge:
            for degree in sorted({path.degree for path in paths}):
                self._add_gradients(edge, channels, [path for path in paths if path.degree == degree])

    def _add_gradients(self, edge: Value, channels: ChannelRange, paths: list[Path]) -> None:
        """Along paths of one degree. With u = Σ_b harmonic[b] · coupled[a, b], each adds

        u · weight        to the gradient of feature[a], and
        u · feature[a]    to that of the weight.
        """
        code = self._code
        edges = self.edges
        geometry = edges.geometry(edge)
        harmonics = {harmonic(index): given(geometry[harmonic(index)]()) for index in harmonic_indices(paths[0].degree)}
        basis = [edges.basis(edge, k) for k in range(edges.order)]
        sender = edges.sender(edge)
        grad_row = self._grad_features + self._sum_rows.load(edges.first + edge).to_index() * width(self._spec.inputs)
        window = edges.window(edge, channels.source)
        grad_window = code.pointer_at(window.address - edges.controls.address + self._grad_controls.address)

        with channels.each_vector() as (channel, record):
            loads = edges.feature_loads(sender + channel, channels.source, channels.lanes)
            features = {node: cache(load) for node, load in loads.items()}
            weights = {}
            for path in paths:
                weights[path] = code.dot(basis, [edges.control(window + channel, path, k) for k in range(edges.order)])
            grad_weights = dict.fromkeys(paths, code.zeros())

            for a, column in enumerate(self._spec.feature_columns(channels.source)):
                grad_feature = (grad_row + channel).load(column, channels.lanes, volatile=True).resize(code.lanes)
                for path in paths:
                    coupled = {node: partial(channels.load, record, path, node) for node in self.ranges.coupled[path]}
                    unweighted = Printer(code, harmonics | coupled)(total(self.ranges.formulas[path][a].unweighted))
                    grad_feature = code.fma(unweighted, weights[path], grad_feature)
                    grad_weights[path] = code.fma(unweighted, features[feature(a)](), grad_weights[path])
                (grad_row + channel).store(column, grad_feature.resize(channels.lanes))

            for path in paths:
                for k in range(edges.order):
                    place = grad_window + (channel + control_column(self._spec, path, k, code.lanes))
                    place.store(0, code.fma(basis[k], grad_weights[path], place.load(0, code.lanes)))
