"""The fused convolution on a tile of receivers: gather, spline, tensor product and sum.

Channels are the SIMD lanes. The loops run receiver → channels → group of paths → edge, so that the sums
stay in registers.
"""

from collections import ChainMap
from collections.abc import Callable
from functools import cache, partial
from itertools import chain

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.receiver import ReceiverEdges, input_passes
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, invariants, walk
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import WEIGHT, ConvolutionSpec, Path
from gpcalc.kernels.signature import ROWS
from gpcalc.kernels.tables.packed import paths_from

_WEIGHTS_PER_PASS = 400  # their table then fits an L2 cache of 512 kB
_WEIGHTS_PER_PASS_WITH_AVX512 = 1100  # nearly all such CPUs have 1 MB or more


def _register_groups(paths: list[Path], registers: int) -> list[list[Path]]:
    """Split paths into groups whose running sums fit the registers."""
    groups: list[list[Path]] = []
    for path in sorted(paths, key=lambda path: -path.output.size):
        roomy = (g for g in groups if sum(member.output.size for member in [*g, path]) <= registers)
        group = next(roomy, None)
        if group is None:
            groups.append([path])
        else:
            group.append(path)
    return groups


def generate_convolution(code: Function, target: Target, spec: ConvolutionSpec, order: int) -> None:
    """It fills `messages`."""
    formulas = {path: spec.forward(path) for path in spec.paths}
    edges = ReceiverEdges(code, spec, order, with_slopes=False)
    messages = code.array("messages", ROWS, width(spec.messages))

    most_weights = _WEIGHTS_PER_PASS_WITH_AVX512 if target.name == "avx512" else _WEIGHTS_PER_PASS
    for sources in input_passes(spec, most_weights):
        geometry = invariants(chain(*(formulas[path] for path in spec.paths if path.source in sources)), {"harmonic"})
        with code.loop(0, edges.count) as receiver:
            edges.prepare(receiver, sources, geometry)
            for source in sources:
                from_source = {path: formulas[path] for path in paths_from(spec, source)}
                _store_messages(edges, from_source, messages + receiver * width(spec.messages), target)


def _store_messages(edges: ReceiverEdges, formulas: dict[Path, list[Expr]], message: Pointer, target: Target) -> None:
    """One receiver's messages along the paths from one input block."""
    code, spec, paths = edges.code, edges.spec, list(formulas)
    channels, registers = spec.channels(paths[0]), target.registers
    # Two vectors of channels at a time share their loads of geometry. Each needs a weight and a product as well.
    basis, features = (edges.order, spec.inputs[paths[0].source].irrep.size) if target.roomy else (0, 0)
    room = {ways: (registers - 1 - basis) // ways - 2 - features for ways in (1, 2)}

    def store(chosen: list[Path], first: Value, ways: int, lanes: int) -> None:
        vectors = [first + way * lanes for way in range(ways)]
        for number, group in enumerate(_register_groups(chosen, room[ways])):
            prefetches = number == 0 and channels > ways * lanes  # later groups read the same features
            own = {path: formulas[path] for path in group}
            sums = _sum_messages(edges, own, vectors, lanes, target.roomy, prefetches)
            for (path, way, component), running in sums.items():
                message.store(vectors[way] + spec.message_offsets(path)[component], running.get().resize(lanes))

    paired = channels - channels % (2 * code.lanes)
    if paired:
        with code.loop(0, paired, 2 * code.lanes) as first:
            store([path for path in paths if path.output.size <= room[2]], first, 2, code.lanes)
            with code.loop(first, first + 2 * code.lanes, code.lanes) as channel:
                store([path for path in paths if path.output.size > room[2]], channel, 1, code.lanes)
    for start, stop, lanes in channel_runs(channels - paired, code.lanes):
        with code.loop(paired + start, paired + stop, lanes) as channel:
            store(paths, channel, 1, lanes)


def _terms(components: list[Expr]) -> list[tuple[int, Expr]]:
    """Every term with its component, in the order of the features, so that few values are alive at once."""
    terms = [(c, term) for c, node in enumerate(components) for term in (node.args if node.op == "add" else [node])]
    return sorted(terms, key=lambda item: min(node.index for node in walk([item[1]]) if node.kind == "feature"))


def _sum_messages(
    edges: ReceiverEdges,
    formulas: dict[Path, list[Expr]],
    vectors: list[Value],
    lanes: int,
    roomy: bool,
    prefetches: bool,  # the features of the channels that come next
) -> dict[tuple[Path, int, int], Variable]:
    """Sums over a receiver's edges, by path, vector of channels and component."""
    code, source, ways = edges.code, next(iter(formulas)).source, range(len(vectors))
    sums = {(p, way, c): Variable(code.zeros()) for p in formulas for way in ways for c in range(p.output.size)}
    keep = cache if roomy else lambda load: load
    with code.loop(0, edges.degree) as edge:
        geometry, sender = edges.geometry(edge), edges.sender(edge) + vectors[0]
        if prefetches:
            for column in edges.spec.feature_columns(source):
                (sender + (column + len(vectors) * lanes)).prefetch(len(vectors) * lanes)
        window, basis = edges.window(edge, source) + vectors[0], keep(partial(edges.basis, edge))
        features = [
            {node: keep(load) for node, load in edges.feature_loads(sender + way * lanes, source, lanes).items()}
            for way in ways
        ]
        for path, components in formulas.items():
            weights: list[Value] = []
            for k in range(edges.order):
                factor, controls = basis(k), [edges.table.control(window + way * lanes, path, k) for way in ways]
                weights = [code.fma(controls[w], factor, weights[w]) if k else controls[w] * factor for w in ways]
            shared: dict[Expr, Callable[[], Value]] = {}
            printers = [Printer(code, ChainMap(shared, features[way], {WEIGHT: given(weights[way])})) for way in ways]
            for c, term in _terms(components):
                shared |= {node: cache(geometry[node]) for node in invariants([term], {"harmonic"})}
                for way, printer in enumerate(printers):
                    sums[path, way, c].set(printer.accumulate(sums[path, way, c].get(), term))
                    printer.forget(shared)
    return sums
