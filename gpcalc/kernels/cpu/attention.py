"""Fused attention on a run of receivers. Channels are the SIMD lanes in the products, and heads in the softmax."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.ops import attention as formulas
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

SCRATCH_ROWS = 3  # of one value per head


class _Operands:
    """The arguments that both kernels have, and loops over them. The rows are receivers."""

    def __init__(self, code: Function, spec: AttentionSpec) -> None:
        self.code, self.spec = code, spec
        self._starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        self._senders = code.array("senders", "edges", dtype="int32")
        self.queries = code.array("queries", ROWS, spec.heads, spec.key_width)
        self._pairs = code.array("keys_and_values", "local", spec.heads, spec.pair_width)
        self.biases = code.array("biases", "edges", spec.heads)
        self.gains = code.array("gains", "edges", spec.heads)
        self.maxima = code.array("maxima", ROWS, spec.heads)
        self.inverses = code.array("inverses", ROWS, spec.heads)
        self.scale = code.constant(spec.key_width**-0.5, code.real)
        scratch = code.array("scratch", SCRATCH_ROWS, spec.heads)
        self.scratch = [scratch + row * spec.heads for row in range(SCRATCH_ROWS)]

    @contextmanager
    def edges(self, receiver: Value) -> Iterator[tuple[Value, Pointer]]:
        """Each edge, with its sender's row."""
        with self.code.loop(self._starts.load(receiver), self._starts.load(receiver + 1)) as edge:
            yield edge, self._pairs + self._senders.load(edge).to("i64") * (self.spec.heads * self.spec.pair_width)

    def sweep(self, length: int, body: Callable[[Value, int], None]) -> None:
        """Call `body(offset, lanes in use)` for the vectors that cover `length`."""
        for start, stop, lanes in channel_runs(length, self.code.lanes):
            with self.code.loop(start, stop, lanes) as offset:
                body(offset, lanes)

    def fill(self, target: Pointer, length: int, number: float) -> None:
        self.sweep(length, lambda at, lanes: target.store(at, self.code.constant(number, self.code.real, lanes)))

    def dot(self, left: Pointer, right: Pointer, length: int) -> Value:
        code, running = self.code, Variable(self.code.zeros())

        def add(at: Value, lanes: int) -> None:
            first, second = (row.load(at, lanes).resize(code.lanes) for row in (left, right))
            running.set(code.fma(first, second, running.get()))

        self.sweep(length, add)
        return running.get().lane_sum()

    def add_multiple(self, target: Pointer, factor: Value, source: Pointer, length: int) -> None:
        self.sweep(
            length, lambda at, n: target.store(at, self.code.fma(source.load(at, n), factor, target.load(at, n)))
        )

    def store_logits(self, target: Pointer, receiver: Value, edge: Value, sender: Pointer) -> None:
        spec = self.spec
        with self.code.loop(0, spec.heads) as head:
            query = self.queries + (receiver * spec.heads + head) * spec.key_width
            product = self.dot(query, sender + head * spec.pair_width, spec.key_width)
            target.store(head, self.code.fma(product, self.scale, self.biases.load(edge * spec.heads + head)))

    def evaluate(self, inputs: Mapping[Expr, Pointer], outputs: list[tuple[Expr, Pointer]]) -> None:
        """Formulas for all heads. Outputs may overwrite inputs."""

        def body(at: Value, lanes: int) -> None:
            loads = {node: given(row.load(at, lanes).resize(self.code.lanes)) for node, row in inputs.items()}
            printer = Printer(self.code, loads)
            for node, row in outputs:
                row.store(at, printer(node).resize(lanes))

        self.sweep(self.spec.heads, body)


def generate_attention(code: Function, _: Target, spec: AttentionSpec) -> None:
    """It fills `outputs`, `maxima` and `inverses`."""
    operands, heads, width = _Operands(code, spec), spec.heads, spec.value_width
    outputs = code.array("outputs", ROWS, spec.heads, spec.value_width)
    logits, decays, earlier = operands.scratch
    with code.loop(0, code.count) as receiver:
        maxima, sums = operands.maxima + receiver * heads, operands.inverses + receiver * heads
        output = outputs + receiver * (heads * width)
        operands.fill(maxima, heads, -3e38 if code.real == "float" else -1e308)
        operands.fill(sums, heads, 0)
        operands.fill(output, heads * width, 0)

        def raise_maxima(at: Value, lanes: int) -> None:
            earlier.store(at, maxima.load(at, lanes))
            maxima.store(at, logits.load(at, lanes).at_least(maxima.load(at, lanes)))

        def rescale(row: Pointer, factor: Value, at: Value, lanes: int) -> None:
            row.store(at, row.load(at, lanes) * factor)

        with operands.edges(receiver) as (edge, sender):
            operands.store_logits(logits, receiver, edge, sender)
            operands.sweep(heads, raise_maxima)
            inputs = {formulas.LOGIT: logits, formulas.GAIN: operands.gains + edge * heads, formulas.MAXIMUM: maxima}
            inputs |= {formulas.EARLIER_MAXIMUM: earlier, formulas.EARLIER_SUM: sums}
            steps = [(formulas.RUNNING_SUM, sums), (formulas.DECAY, decays), (formulas.STREAMED_WEIGHT, logits)]
            operands.evaluate(inputs, steps)
            with code.loop(0, heads) as head:
                row, value = output + head * width, sender + (head * spec.pair_width + spec.key_width)
                operands.sweep(width, partial(rescale, row, decays.load(head)))
                operands.add_multiple(row, logits.load(head), value, width)

        with code.loop(0, heads) as head:
            total = sums.load(head)
            inverse = total.differs(0).select(code.constant(1, code.real) / total, 0)
            sums.store(head, inverse)
            operands.sweep(width, partial(rescale, output + head * width, inverse))


def generate_attention_reverse(code: Function, _: Target, spec: AttentionSpec) -> None:
    """It adds to `grad_keys_and_values`, and fills the other gradients."""
    operands, heads = _Operands(code, spec), spec.heads
    adjoints = code.array("grad_outputs", ROWS, spec.heads, spec.value_width)
    by_query = code.array("grad_queries", ROWS, spec.heads, spec.key_width)
    by_bias = code.array("grad_biases", "edges", spec.heads)
    by_gain = code.array("grad_gains", "edges", spec.heads)
    by_pair = code.array("grad_keys_and_values", "sum_count", spec.heads, spec.pair_width)
    targets = code.array("sum_rows", "edges", dtype="int32")  # the row there that each edge adds to
    means, weights, _unused = operands.scratch
    with code.loop(0, code.count) as receiver:
        row = receiver * heads
        saved = {formulas.MAXIMUM: operands.maxima + row, formulas.INVERSE: operands.inverses + row}
        operands.fill(means, heads, 0)
        operands.fill(by_query + row * spec.key_width, heads * spec.key_width, 0)

        def inputs(edge: Value) -> dict[Expr, Pointer]:
            """Between the two sweeps, logits and overlaps wait where the edge's gradients will go."""
            rows = {formulas.LOGIT: by_bias, formulas.OVERLAP: by_gain, formulas.GAIN: operands.gains}
            return saved | {formulas.MEAN: means} | {node: array + edge * heads for node, array in rows.items()}

        with operands.edges(receiver) as (edge, sender):
            operands.store_logits(by_bias + edge * heads, receiver, edge, sender)
            with code.loop(0, heads) as head:
                adjoint = adjoints + (row + head) * spec.value_width
                value = sender + (head * spec.pair_width + spec.key_width)
                by_gain.store(edge * heads + head, operands.dot(adjoint, value, spec.value_width))
            operands.evaluate(inputs(edge), [(formulas.RUNNING_MEAN, means)])

        with operands.edges(receiver) as (edge, sender):
            results = [(formulas.BY_LOGIT, by_bias + edge * heads), (formulas.BY_GAIN, by_gain + edge * heads)]
            operands.evaluate(inputs(edge), [*results, (formulas.WEIGHT, weights)])
            target = by_pair + targets.load(edge).to("i64") * (heads * spec.pair_width)
            with code.loop(0, heads) as head:
                slope, pair = by_bias.load(edge * heads + head) * operands.scale, head * spec.pair_width
                query, adjoint = (row + head) * spec.key_width, adjoints + (row + head) * spec.value_width
                operands.add_multiple(by_query + query, slope, sender + pair, spec.key_width)
                operands.add_multiple(target + pair, slope, operands.queries + query, spec.key_width)
                operands.add_multiple(target + (pair + spec.key_width), weights.load(head), adjoint, spec.value_width)
