"""Fused attention. A program takes one receiver and a few heads, as [heads, width] tiles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from gpcalc.kernels.gpu.source import WARP, Module, Printer, Source, power_of_two
from gpcalc.kernels.ops import attention as formulas
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

_VALUES_PER_LANE = 2


class _Operands:
    """The arguments that both kernels have, and the loop over edges. The rows are receivers."""

    def __init__(self, code: Source, spec: AttentionSpec) -> None:
        self._code, self._spec = code, spec
        code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        code.array("senders", "edges", dtype="int32")
        code.array("queries", ROWS, spec.heads, spec.key_width)
        code.array("keys_and_values", "local", spec.heads, spec.pair_width)
        code.array("biases", "edges", spec.heads)
        code.array("gains", "edges", spec.heads)
        code.array("maxima", ROWS, spec.heads)
        code.array("inverses", ROWS, spec.heads)
        keys, values = power_of_two(spec.key_width), power_of_two(spec.value_width)
        self._heads = min(power_of_two(spec.heads), max(_VALUES_PER_LANE * WARP // max(keys, values), 1))
        code.jobs = math.ceil(spec.heads / self._heads)
        code.line("receiver = tl.program_id(0).to(tl.int64)")
        code.line(f"head = tl.program_id(1) * {self._heads} + tl.arange(0, {self._heads})[:, None]")
        code.line(f"is_head = head < {spec.heads}")
        code.line(f"row = receiver * {spec.heads} + head")
        for name, lanes, size in (("key", keys, spec.key_width), ("value", values, spec.value_width)):
            code.line(f"{name}_lane = tl.arange(0, {lanes})[None, :]")
            code.line(f"is_{name} = is_head & ({name}_lane < {size})")
            code.line(f"own_{name} = row * {size} + {name}_lane")
        self.scale = repr(spec.key_width**-0.5)
        code.line("query = tl.load(queries + own_key, mask=is_key, other=0.0)")

    def filled(self, number: float, columns: int = 1) -> str:
        return self._code.let(f"tl.full([{self._heads}, {power_of_two(columns)}], {number}, {self._code.real})")

    @contextmanager
    def edges(self) -> Iterator[tuple[str, str, str, str, dict]]:
        """Each edge's place by head, its sender's place, key and value, and its logit and gain as inputs."""
        code, spec = self._code, self._spec
        with code.loop("tl.load(edge_starts + receiver)", "tl.load(edge_starts + receiver + 1)") as edge:
            place = code.let(f"{edge} * {spec.heads} + head.to(tl.int64)")
            sender = code.let(f"(tl.load(senders + {edge}).to(tl.int64) * {spec.heads} + head) * {spec.pair_width}")
            key = code.load(f"keys_and_values + {sender} + key_lane", "is_key")
            value = code.load(f"keys_and_values + {sender} + {spec.key_width} + value_lane", "is_value")
            bias, gain = (code.load(f"{array} + {place}", "is_head") for array in ("biases", "gains"))
            logit = code.let(f"{code.row_sum(f'query * {key}')} * {self.scale} + {bias}")
            yield place, sender, key, value, {formulas.LOGIT: logit, formulas.GAIN: gain}


def generate_attention(module: Module, spec: AttentionSpec) -> None:
    """It fills `outputs`, `maxima` and `inverses`."""
    code = module.kernel()
    operands = _Operands(code, spec)
    code.array("outputs", ROWS, spec.heads, spec.value_width)
    maximum, total, output = operands.filled(-3e38), operands.filled(0), operands.filled(0, spec.value_width)
    with operands.edges() as (*_, value, inputs):
        raised = code.let(f"tl.maximum({maximum}, {inputs[formulas.LOGIT]})")
        inputs |= {formulas.MAXIMUM: raised, formulas.EARLIER_MAXIMUM: maximum, formulas.EARLIER_SUM: total}
        printer = Printer(code, inputs)
        code.line(f"{output} = {output} * {printer(formulas.DECAY)} + {value} * {printer(formulas.STREAMED_WEIGHT)}")
        code.line(f"{total} = {printer(formulas.RUNNING_SUM)}")
        code.line(f"{maximum} = {raised}")
    inverse = code.let(f"1.0 / tl.where({total} == 0, 1.0, {total})")  # with no edges, the output stays zero
    code.store("maxima + row", maximum, "is_head")
    code.store("inverses + row", inverse, "is_head")
    code.store("outputs + own_value", f"{output} * {inverse}", "is_value")


def generate_attention_reverse(module: Module, spec: AttentionSpec) -> None:
    """It adds to `grad_keys_and_values`, and fills the other gradients."""
    code = module.kernel()
    operands = _Operands(code, spec)
    code.array("grad_outputs", ROWS, spec.heads, spec.value_width)
    code.array("grad_queries", ROWS, spec.heads, spec.key_width)
    code.array("grad_biases", "edges", spec.heads)
    code.array("grad_gains", "edges", spec.heads)
    code.array("grad_keys_and_values", "sum_count", spec.heads, spec.pair_width)
    adjoint, mean = code.load("grad_outputs + own_value", "is_value"), operands.filled(0)
    saved = {formulas.MEAN: mean, formulas.MAXIMUM: code.load("maxima + row", "is_head")}
    saved[formulas.INVERSE] = code.load("inverses + row", "is_head")

    def printer_for(value: str, inputs: dict) -> Printer:
        return Printer(code, saved | inputs | {formulas.OVERLAP: code.row_sum(f"{adjoint} * {value}")})

    with operands.edges() as (*_, value, inputs):
        code.line(f"{mean} = {printer_for(value, inputs)(formulas.RUNNING_MEAN)}")
    by_query = operands.filled(0, spec.key_width)
    with operands.edges() as (place, sender, key, value, inputs):
        printer = printer_for(value, inputs)
        code.store(f"grad_biases + {place}", printer(formulas.BY_LOGIT), "is_head")
        code.store(f"grad_gains + {place}", printer(formulas.BY_GAIN), "is_head")
        slope = code.let(f"{printer(formulas.BY_LOGIT)} * {operands.scale}")
        code.line(f"{by_query} += {slope} * {key}")
        code.add_atomically(f"grad_keys_and_values + {sender} + key_lane", f"{slope} * query", "is_key")
        by_value = f"{printer(formulas.WEIGHT)} * {adjoint}"
        code.add_atomically(f"grad_keys_and_values + {sender} + {spec.key_width} + value_lane", by_value, "is_value")
    code.store("grad_queries + own_key", by_query, "is_key")
