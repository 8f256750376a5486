"""The linear map whose matrices depend on the element, on a tile of atoms, in one launch whatever the elements.

It is a blocked matrix product. A program takes consecutive atoms of an order that is sorted by element, and one
*strip* of their outputs: some channels of one component. It makes a pass for each element among its atoms, which is
one pass in nearly all programs of a large tile.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpcalc.kernels.gpu.source import WIDEST, Module, Source
from gpcalc.kernels.irreps import offsets, width
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.kernels.signature import ROWS

_ATOMS = {"float32": 64, "float64": 32}  # of a program; with more, the registers would spill
_COLUMNS = 64  # of a strip, at most
_DEPTH = 16  # input channels that are multiplied at once
_INTERPRETED_DEPTH = 256
_WARPS = 4


class Strip(NamedTuple):
    """A row of the table `strips`."""

    first_input: int  # in an atom's row
    depth: int  # the input channels; zero if nothing feeds the strip
    first_output: int
    columns: int
    first_weight: int  # in an element's weights, which are its matrices one after another
    matrix_width: int


def strips(spec: LinearSpec) -> list[Strip]:
    """They cover a row of the outputs."""
    feeds = {}  # by output block: its input block, and where their matrix begins
    weights_before = 0
    for source, target in spec.block_pairs:
        feeds[target] = source, weights_before
        weights_before += spec.inputs[source].channels * spec.outputs[target].channels

    found = []
    for target, block in enumerate(spec.outputs):
        source, matrix = feeds.get(target, (0, 0))
        depth = spec.inputs[source].channels if target in feeds else 0
        for component in range(block.irrep.size):
            first_input = offsets(spec.inputs)[source] + component * depth
            for channel in range(0, block.channels, _COLUMNS):
                first_output = offsets(spec.outputs)[target] + component * block.channels + channel
                columns = min(_COLUMNS, block.channels - channel)
                found.append(Strip(first_input, depth, first_output, columns, matrix + channel, block.channels))
    return found


def generate_linear(module: Module, spec: LinearSpec, accumulate: bool) -> None:
    """It fills `outputs`, or with `accumulate` adds to them. The sizes are arguments, so all maps share one text."""
    code = module.kernel()
    code.rows = _ATOMS[code.dtype]
    code.lanes = _COLUMNS
    code.options |= {"num_warps": _WARPS, "num_stages": 1}  # loading ahead would spill registers
    code.programs_per_row = len(strips(spec))
    code.signature.most_rows = 2**31 // max(width(spec.inputs), width(spec.outputs))  # offsets have 32 bits
    code.array("strips", code.programs_per_row, len(Strip._fields), dtype="int32")
    code.array("order", ROWS, dtype="int32")  # the tile's rows, sorted by slot
    code.array("sorted_slots", ROWS, dtype="int32")  # which weights each of those takes
    code.array("weights", "elements", "weight_count")
    code.array("bias", "output_width")
    code.array("inputs", ROWS, "input_width")
    code.array("outputs", ROWS, "output_width")
    for dimension in ("weight_count", "input_width", "output_width"):
        code.size(dimension)

    # If all blocks allow it, a thread loads four channels at once. Triton must be told that they do.
    is_aligned = all(block.channels % 4 == 0 for block in (*spec.inputs, *spec.outputs))
    if is_aligned:
        code.aligned_arrays |= {"weights", "inputs", "outputs"}

    def in_fours(address: str) -> str:
        return f"tl.multiple_of({address}, [{WIDEST}, {WIDEST}])" if is_aligned else address

    for index, field in enumerate(Strip._fields):
        value = f"tl.load(strips + tl.program_id(1) * {len(Strip._fields)} + {index})"
        code.line(f"{field} = tl.multiple_of({value}, 4)" if is_aligned else f"{field} = {value}")
    code.line(f"start = tl.program_id(0) * {code.rows}")
    code.line(f"place = start + tl.arange(0, {code.rows})[:, None]")
    code.line("present = place < count")
    code.line("row_slot = tl.load(sorted_slots + place, mask=present, other=-1)")
    code.line(f"column = tl.arange(0, {_COLUMNS})[None, :]")
    code.line("exist = column < columns")

    sums = code.zeros()
    code.line("done = start")
    with code.block(f"while done < tl.minimum(start + {code.rows}, count)"):
        code.line("slot = tl.load(sorted_slots + done)")
        code.line("chosen = row_slot == slot")
        _add_product(code, sums, _INTERPRETED_DEPTH if module.for_interpreter else _DEPTH, in_fours)
        code.line("done += tl.sum(chosen.to(tl.int32))")

    row = code.let("tl.load(order + place, mask=present, other=0)")
    target = code.let(in_fours(f"outputs + ({row} * output_width + first_output + column)"))
    result = code.let(f"{sums} + {code.load('bias + first_output + column', 'exist')}")
    if accumulate:
        result = code.let(f"{result} + {code.load(target, 'present & exist')}")
    code.store(target, result, "present & exist")


def _add_product(code: Source, sums: str, step_size: int, in_fours: Callable[[str], str]) -> None:
    """Add the product of the `chosen` rows and the matrix of `slot`."""
    source = code.let("tl.load(order + place, mask=chosen, other=0) * input_width + first_input")
    matrix = code.let("weights + slot.to(tl.int64) * weight_count + first_weight")
    with code.loop(0, "depth", step_size) as step:
        across = code.let(f"{step} + tl.arange(0, {step_size})[None, :]")
        down = code.let(f"{step} + tl.arange(0, {step_size})[:, None]")
        left = code.load(in_fours(f"inputs + ({source} + {across})"), f"chosen & ({across} < depth)")
        right = code.load(in_fours(f"{matrix} + ({down} * matrix_width + column)"), f"exist & ({down} < depth)")
        code.line(f'{sums} = tl.dot({left}, {right}, {sums}, input_precision="ieee", out_dtype={code.real})')
