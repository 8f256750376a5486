"""Fused attention on a run of receivers. Channels are the lanes in the products, and heads in the softmax."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.ops import attention as formulas
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

SCRATCH_ROWS = 3  # of one value per head
_LOWEST = {"float32": -3e38, "float64": -1e308}  # below any logit, and finite, so that differences are never NaN


class _Attention:
    """The arguments that both kernels have, and small loops over them. The rows are receivers."""

    def __init__(self, code: Function, spec: AttentionSpec) -> None:
        self._code = code
        self._spec = spec
        self._edge_starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        self._senders = code.array("senders", "edges", dtype="int32")
        self.queries = code.array("queries", ROWS, spec.heads, spec.key_width)
        self._keys_and_values = code.array("keys_and_values", "local", spec.heads, spec.key_and_value_width)
        self.biases = code.array("biases", "edges", spec.heads)
        self.gains = code.array("gains", "edges", spec.heads)
        self.maxima = code.array("maxima", ROWS, spec.heads)
        self.inverses = code.array("inverses", ROWS, spec.heads)
        scratch = code.array("scratch", SCRATCH_ROWS, spec.heads)
        self.scratch = [scratch + row * spec.heads for row in range(SCRATCH_ROWS)]
        self.scale = code.constant(spec.key_width**-0.5, code.real)

    @contextmanager
    def edges(self, receiver: Value) -> Iterator[tuple[Value, Pointer]]:
        """A loop, which gives each edge and its sender's row of keys and values."""
        row_width = self._spec.heads * self._spec.key_and_value_width
        with self._code.loop(self._edge_starts.load(receiver), self._edge_starts.load(receiver + 1)) as edge:
            yield edge, self._keys_and_values + self._senders.load(edge).to_index() * row_width

    def vectors(self, length: int) -> Iterator[tuple[Value, int]]:
        """Loops over the vectors that cover `length` reals. For each loop it yields the offset and the lanes in use."""
        for start, stop, lanes in channel_runs(length, self._code.lanes):
            with self._code.loop(start, stop, lanes) as offset:
                yield offset, lanes

    def fill(self, target: Pointer, length: int, number: float) -> None:
        for offset, lanes in self.vectors(length):
            target.store(offset, self._code.constant(number, self._code.real, lanes))

    def rescale(self, target: Pointer, factor: Value, length: int) -> None:
        for offset, lanes in self.vectors(length):
            target.store(offset, target.load(offset, lanes) * factor)

    def add_multiple(self, target: Pointer, factor: Value, source: Pointer, length: int) -> None:
        """target += factor · source"""
        for offset, lanes in self.vectors(length):
            target.store(offset, self._code.fma(source.load(offset, lanes), factor, target.load(offset, lanes)))

    def dot(self, left: Pointer, right: Pointer, length: int) -> Value:
        code = self._code
        running = Variable(code.zeros())
        for offset, lanes in self.vectors(length):
            first = left.load(offset, lanes).resize(code.lanes)
            second = right.load(offset, lanes).resize(code.lanes)
            running.set(code.fma(first, second, running.get()))
        return running.get().lane_sum()

    def store_logits(self, target: Pointer, receiver: Value, edge: Value, sender: Pointer) -> None:
        """One edge's logit for each head."""
        spec = self._spec
        with self._code.loop(0, spec.heads) as head:
            query = self.queries + (receiver * spec.heads + head) * spec.key_width
            product = self.dot(query, sender + head * spec.key_and_value_width, spec.key_width)
            target.store(head, self._code.fma(product, self.scale, self.biases.load(edge * spec.heads + head)))

    def evaluate(self, inputs: Mapping[Expr, Pointer], outputs: Mapping[Expr, Pointer]) -> None:
        """Store formulas for all heads. Every input is loaded first, so an output may overwrite one."""
        for offset, lanes in self.vectors(self._spec.heads):
            loads = {node: given(row.load(offset, lanes).resize(self._code.lanes)) for node, row in inputs.items()}
            printer = Printer(self._code, loads)
            for node, row in outputs.items():
                row.store(offset, printer(node).resize(lanes))


def generate_attention(code: Function, _: Target, spec: AttentionSpec) -> None:
    """It fills `outputs`, `maxima` and `inverses`, in one pass over each receiver's edges."""
    attention = _Attention(code, spec)
    outputs = code.array("outputs", ROWS, spec.heads, spec.value_width)
    heads = spec.heads
    logits, decays, earlier_maxima = attention.scratch
    weights = logits  # an edge's weights overwrite its logits
    with code.loop(0, code.count) as receiver:
        maxima = attention.maxima + receiver * heads
        sums = attention.inverses + receiver * heads  # they are inverted at the end
        output = outputs + receiver * (heads * spec.value_width)
        attention.fill(maxima, heads, _LOWEST[code.dtype])
        attention.fill(sums, heads, 0)
        attention.fill(output, heads * spec.value_width, 0)

        with attention.edges(receiver) as (edge, sender):
            attention.store_logits(logits, receiver, edge, sender)
            for offset, lanes in attention.vectors(heads):
                earlier_maxima.store(offset, maxima.load(offset, lanes))
                maxima.store(offset, logits.load(offset, lanes).at_least(maxima.load(offset, lanes)))
            attention.evaluate(
                inputs={
                    formulas.LOGIT: logits,
                    formulas.GAIN: attention.gains + edge * heads,
                    formulas.MAXIMUM: maxima,
                    formulas.EARLIER_MAXIMUM: earlier_maxima,
                    formulas.EARLIER_SUM: sums,
                },
                outputs={formulas.RUNNING_SUM: sums, formulas.DECAY: decays, formulas.STREAMED_WEIGHT: weights},
            )
            with code.loop(0, heads) as head:
                head_output = output + head * spec.value_width
                value = sender + (head * spec.key_and_value_width + spec.key_width)
                attention.rescale(head_output, decays.load(head), spec.value_width)
                attention.add_multiple(head_output, weights.load(head), value, spec.value_width)

        with code.loop(0, heads) as head:
            total = sums.load(head)
            inverse = total.differs(0).select(code.constant(1, code.real) / total, 0)  # zero if there are no edges
            sums.store(head, inverse)
            attention.rescale(output + head * spec.value_width, inverse, spec.value_width)


def generate_attention_reverse(code: Function, _: Target, spec: AttentionSpec) -> None:
    """It adds to `grad_keys_and_values`, and fills the other gradients.

    A first pass over a receiver's edges finds the `MEAN` that every edge's gradient needs, and a second one uses it.
    """
    attention = _Attention(code, spec)
    heads = spec.heads
    grad_outputs = code.array("grad_outputs", ROWS, heads, spec.value_width)
    grad_queries = code.array("grad_queries", ROWS, heads, spec.key_width)
    grad_biases = code.array("grad_biases", "edges", heads)
    grad_gains = code.array("grad_gains", "edges", heads)
    grad_keys_and_values = code.array("grad_keys_and_values", "sum_count", heads, spec.key_and_value_width)
    sum_rows = code.array("sum_rows", "edges", dtype="int32")  # the row there that each edge adds to
    means, weights, _unused = attention.scratch
    # Between the two passes, logits and overlaps wait where the edge's gradients will go.
    logits = grad_biases
    overlaps = grad_gains

    with code.loop(0, code.count) as receiver:
        first_head = receiver * heads
        maxima = attention.maxima + first_head
        inverses = attention.inverses + first_head
        attention.fill(means, heads, 0)
        attention.fill(grad_queries + first_head * spec.key_width, heads * spec.key_width, 0)

        def inputs_of(edge: Value) -> dict[Expr, Pointer]:
            return {
                formulas.MAXIMUM: maxima,
                formulas.INVERSE: inverses,
                formulas.MEAN: means,
                formulas.LOGIT: logits + edge * heads,
                formulas.OVERLAP: overlaps + edge * heads,
                formulas.GAIN: attention.gains + edge * heads,
            }

        with attention.edges(receiver) as (edge, sender):
            attention.store_logits(logits + edge * heads, receiver, edge, sender)
            with code.loop(0, heads) as head:
                grad_output = grad_outputs + (first_head + head) * spec.value_width
                value = sender + (head * spec.key_and_value_width + spec.key_width)
                overlaps.store(edge * heads + head, attention.dot(grad_output, value, spec.value_width))
            attention.evaluate(inputs_of(edge), outputs={formulas.RUNNING_MEAN: means})

        with attention.edges(receiver) as (edge, sender):
            results = {
                formulas.GRAD_LOGIT: grad_biases + edge * heads,
                formulas.GRAD_GAIN: grad_gains + edge * heads,
                formulas.WEIGHT: weights,
            }
            attention.evaluate(inputs_of(edge), results)
            grad_sender = grad_keys_and_values + sum_rows.load(edge).to_index() * (heads * spec.key_and_value_width)
            with code.loop(0, heads) as head:
                grad_product = grad_biases.load(edge * heads + head) * attention.scale  # of query · key
                key = head * spec.key_and_value_width  # this and the next are offsets
                query = (first_head + head) * spec.key_width
                grad_output = grad_outputs + (first_head + head) * spec.value_width
                attention.add_multiple(grad_queries + query, grad_product, sender + key, spec.key_width)
                attention.add_multiple(grad_sender + key, grad_product, attention.queries + query, spec.key_width)
                grad_value = grad_sender + (key + spec.key_width)
                attention.add_multiple(grad_value, weights.load(head), grad_output, spec.value_width)
