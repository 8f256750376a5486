"""Fused attention. A program takes one receiver and a few heads, as [heads, width] blocks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpcalc.kernels.expression import Expr
from gpcalc.kernels.gpu.source import WARP, Module, Printer, Source, power_of_two
from gpcalc.kernels.ops import attention as formulas
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

_VALUES_PER_LANE = 2
_LOWEST = -3e38  # below any logit, and finite, so that differences are never NaN


class _Edge(NamedTuple):
    """Names in the source, for one edge and the program's heads."""

    place: str  # in the arrays of [edges, heads]
    sender: str  # the place of its key in `keys_and_values`
    key: str
    value: str
    inputs: dict[Expr, str]  # its logit and its gain


class _Attention:
    """The arguments that both kernels have, and the loop over edges. The rows are receivers.

    In the source it defines `row`, the place of each head in the arrays of [rows, heads], and `query`. For keys and
    for values it defines a lane (`key_lane`), a mask (`is_key`) and the place in the receiver's own rows (`own_key`).
    """

    def __init__(self, code: Source, spec: AttentionSpec) -> None:
        self._code = code
        self._spec = spec
        self.scale = repr(spec.key_width**-0.5)
        code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        code.array("senders", "edges", dtype="int32")
        code.array("queries", ROWS, spec.heads, spec.key_width)
        code.array("keys_and_values", "local", spec.heads, spec.key_and_value_width)
        code.array("biases", "edges", spec.heads)
        code.array("gains", "edges", spec.heads)
        code.array("maxima", ROWS, spec.heads)
        code.array("inverses", ROWS, spec.heads)

        widest = power_of_two(max(spec.key_width, spec.value_width))
        self._heads = min(power_of_two(spec.heads), max(_VALUES_PER_LANE * WARP // widest, 1))  # in one program
        code.programs_per_row = math.ceil(spec.heads / self._heads)
        code.line("receiver = tl.program_id(0).to(tl.int64)")
        code.line(f"head = tl.program_id(1) * {self._heads} + tl.arange(0, {self._heads})[:, None]")
        code.line(f"is_head = head < {spec.heads}")
        code.line(f"row = receiver * {spec.heads} + head")
        for name, size in (("key", spec.key_width), ("value", spec.value_width)):
            code.line(f"{name}_lane = tl.arange(0, {power_of_two(size)})[None, :]")
            code.line(f"is_{name} = is_head & ({name}_lane < {size})")
            code.line(f"own_{name} = row * {size} + {name}_lane")
        code.line("query = tl.load(queries + own_key, mask=is_key, other=0.0)")

    def filled(self, number: float, columns: int = 1) -> str:
        """A new variable of [heads, columns]."""
        return self._code.let(f"tl.full([{self._heads}, {power_of_two(columns)}], {number}, {self._code.real})")

    @contextmanager
    def edges(self) -> Iterator[_Edge]:
        """A loop over the receiver's edges."""
        code = self._code
        spec = self._spec
        with code.loop("tl.load(edge_starts + receiver)", "tl.load(edge_starts + receiver + 1)") as edge:
            place = code.let(f"{edge} * {spec.heads} + head.to(tl.int64)")
            sender_head = f"(tl.load(senders + {edge}).to(tl.int64) * {spec.heads} + head)"
            sender = code.let(f"{sender_head} * {spec.key_and_value_width}")
            key = code.load(f"keys_and_values + {sender} + key_lane", "is_key")
            value = code.load(f"keys_and_values + {sender} + {spec.key_width} + value_lane", "is_value")
            bias = code.load(f"biases + {place}", "is_head")
            gain = code.load(f"gains + {place}", "is_head")
            product = code.row_sum(f"query * {key}")
            logit = code.let(f"{product} * {self.scale} + {bias}")
            yield _Edge(place, sender, key, value, inputs={formulas.LOGIT: logit, formulas.GAIN: gain})


def generate_attention(module: Module, spec: AttentionSpec) -> None:
    """It fills `outputs`, `maxima` and `inverses`, in one pass over each receiver's edges."""
    code = module.kernel()
    attention = _Attention(code, spec)
    code.array("outputs", ROWS, spec.heads, spec.value_width)
    maximum = attention.filled(_LOWEST)
    total = attention.filled(0)
    output = attention.filled(0, spec.value_width)
    with attention.edges() as edge:
        raised = code.let(f"tl.maximum({maximum}, {edge.inputs[formulas.LOGIT]})")
        running = {formulas.MAXIMUM: raised, formulas.EARLIER_MAXIMUM: maximum, formulas.EARLIER_SUM: total}
        printer = Printer(code, edge.inputs | running)
        decay = printer(formulas.DECAY)
        code.line(f"{output} = {output} * {decay} + {edge.value} * {printer(formulas.STREAMED_WEIGHT)}")
        code.line(f"{total} = {printer(formulas.RUNNING_SUM)}")
        code.line(f"{maximum} = {raised}")
    inverse = code.let(f"1.0 / tl.where({total} == 0, 1.0, {total})")  # with no edges, the output stays zero
    code.store("maxima + row", maximum, "is_head")
    code.store("inverses + row", inverse, "is_head")
    code.store("outputs + own_value", f"{output} * {inverse}", "is_value")


def generate_attention_reverse(module: Module, spec: AttentionSpec) -> None:
    """It adds to `grad_keys_and_values`, and fills the other gradients.

    A first pass over a receiver's edges finds the `MEAN` that every edge's gradient needs, and a second one uses it.
    """
    code = module.kernel()
    attention = _Attention(code, spec)
    code.array("grad_outputs", ROWS, spec.heads, spec.value_width)
    code.array("grad_queries", ROWS, spec.heads, spec.key_width)
    code.array("grad_biases", "edges", spec.heads)
    code.array("grad_gains", "edges", spec.heads)
    code.array("grad_keys_and_values", "sum_count", spec.heads, spec.key_and_value_width)
    grad_output = code.load("grad_outputs + own_value", "is_value")
    mean = attention.filled(0)
    of_receiver = {
        formulas.MEAN: mean,
        formulas.MAXIMUM: code.load("maxima + row", "is_head"),
        formulas.INVERSE: code.load("inverses + row", "is_head"),
    }

    def printer_for(edge: _Edge) -> Printer:
        overlap = code.row_sum(f"{grad_output} * {edge.value}")
        return Printer(code, of_receiver | edge.inputs | {formulas.OVERLAP: overlap})

    with attention.edges() as edge:
        code.line(f"{mean} = {printer_for(edge)(formulas.RUNNING_MEAN)}")

    grad_query = attention.filled(0, spec.key_width)
    with attention.edges() as edge:
        printer = printer_for(edge)
        code.store(f"grad_biases + {edge.place}", printer(formulas.GRAD_LOGIT), "is_head")
        code.store(f"grad_gains + {edge.place}", printer(formulas.GRAD_GAIN), "is_head")
        grad_product = code.let(f"{printer(formulas.GRAD_LOGIT)} * {attention.scale}")  # of query · key
        code.line(f"{grad_query} += {grad_product} * {edge.key}")
        grad_sender = f"grad_keys_and_values + {edge.sender}"
        code.add_atomically(f"{grad_sender} + key_lane", f"{grad_product} * query", "is_key")
        grad_value = f"{printer(formulas.WEIGHT)} * {grad_output}"
        code.add_atomically(f"{grad_sender} + {spec.key_width} + value_lane", grad_value, "is_value")
    code.store("grad_queries + own_key", grad_query, "is_key")
