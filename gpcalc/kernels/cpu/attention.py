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

SCRATCH_ROWS = 3  # of one value per head


class _Operands:
    """What both kernels begin with: (first receiver, last + 1, edge starts, senders, queries, keys and values,
    biases, gains, [scale], row maxima, inverse sums, scratch)."""

    def __init__(self, code: Function, spec: AttentionSpec) -> None:
        self.code, self.spec = code, spec
        self.first, self.stop = code.integer_argument(), code.integer_argument()
        self._starts, self._senders = code.pointer_argument("i64"), code.pointer_argument("i32")
        self.queries, self._pairs, self.biases, self.gains = (code.pointer_argument() for _ in range(4))
        self.scale = code.pointer_argument().load(0)
        self.maxima, self.inverses, scratch = (code.pointer_argument() for _ in range(3))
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
    """(*operands, outputs). It writes the row maxima and inverse sums."""
    operands, heads, width = _Operands(code, spec), spec.heads, spec.value_width
    outputs = code.pointer_argument()
    logits, decays, earlier = operands.scratch
    with code.loop(operands.first, operands.stop) as receiver:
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
    """(*operands, dE/d outputs, then the results: dE/d queries, dE/d biases, dE/d gains, dE/d keys and values,
    and the row of the last for each edge). The last gradient is added to."""
    operands, heads = _Operands(code, spec), spec.heads
    adjoints, by_query, by_bias, by_gain, by_pair = (code.pointer_argument() for _ in range(5))
    targets = code.pointer_argument("i32")
    means, weights, _unused = operands.scratch
    with code.loop(operands.first, operands.stop) as receiver:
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
