"""The formulas of a row program, as one kernel each. Its matrix products are left to torch.

The rows of a launch are a chunk of atoms, or of edges. How many edges there are is known only on the device, so a chunk
may reach past the last, and the programs that lie wholly past it return at once.
"""

from functools import partial

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.programs.scratch import ScratchLayout, scratch_layout
from gpcalc.kernels.programs.stages import Field, Formula, Home, Program, fields_read, fields_written
from gpcalc.kernels.signature import ROWS

_LINE = 8  # reals; the rows of scratch fields start on multiples of this


def layout_of(program: Program) -> ScratchLayout:
    return scratch_layout(program, _LINE)


def generate_formula(module: Module, program: Program, number: int) -> None:
    """The stage of this number. Its arguments are the fields that it uses, and over edges, those of `_find_edges`."""
    formula = program.stages[number]
    assert isinstance(formula, Formula)
    fields = program.fields
    code = module.kernel()
    if program.over_edges:
        _find_edges(code, formula.channels)
    else:
        code.tile(formula.channels)
    rows = {name: _row_of(code, program, fields[name]) for name in fields_read(formula) + fields_written(formula)}

    def write(cell: Expr, address: str, value: str, mask: str) -> None:
        if fields[cell.kind].home in (Home.SENDER, Home.RECEIVER):  # other edges add to the same row
            code.add_atomically(address, value, mask)
        elif cell in formula.added:
            code.store(address, f"{code.load(address, mask)} + {value}", mask)
        else:
            code.store(address, value, mask)

    scalar_inputs = [cell for cell in formula.inputs if fields[cell.kind].scalars]
    scalars = {cell: code.load(f"{rows[cell.kind]} + {cell.index}") for cell in scalar_inputs}
    sums = {cell: code.zeros() for cell in formula.results if fields[cell.kind].scalars}
    zeros = code.zeros()  # adding them gives a constant, or what depends on the weights alone, a block's shape
    with code.loop(0, formula.channels, code.lanes) as step:
        code.line(f"exist = {step} + lane < {formula.channels}")
        code.line(f"channel = tl.minimum({step} + lane, {formula.channels - 1})")
        loads = {cell: partial(code.load, f"{rows[cell.kind]} + {cell.index} + channel") for cell in formula.inputs}
        printer = Printer(code, {**loads, **scalars})
        for cell, result in formula.results.items():
            value = code.let(f"{zeros} + {printer(result)}")
            if cell in sums:
                code.line(f"{sums[cell]} += tl.where(exist, {value}, {zeros})")
            else:
                write(cell, code.let(f"{rows[cell.kind]} + {cell.index} + channel"), value, "present & exist")
    for cell, running in sums.items():
        write(cell, code.let(f"{rows[cell.kind]} + {cell.index}"), code.row_sum(running), "present")


def _find_edges(code: Source, channels: int) -> None:
    """In the source it defines `edge` and `receiver`, beside what `Source.tile` does."""
    code.array("edges", ROWS, dtype="int64")  # consecutive
    code.array("receivers", ROWS, dtype="int64")  # of those edges, counted from the tile's first
    code.array("start_of_edges", 1, dtype="int64")  # of the tile
    code.array("end_of_edges", 1, dtype="int64")
    code.array("senders", "all_edges", dtype="int32")
    code.array("sender_numbers", "all_edges", dtype="int32")
    code.array("receiver_numbers", "all_receivers", dtype="int64")
    code.line("count = tl.minimum(count, (tl.load(end_of_edges) - tl.load(edges)).to(tl.int32))")
    code.tile(channels)
    code.line(f"if tl.program_id(0) * {code.rows} >= count:")
    code.line("    return")
    code.line("edge = tl.load(edges + row)")
    code.line("receiver = tl.load(receivers + row)")


def _row_of(code: Source, program: Program, field: Field) -> str:
    """Declare a field, and return the variable that holds where each row's values begin."""
    width = field.width
    match field.home:
        case Home.WEIGHTS:
            return code.array(field.name, width).name
        case Home.SCRATCH:
            width = layout_of(program).strides[field.name]
            code.array(field.name, ROWS, width)
            index = "row"
        case Home.ROW:
            code.array(field.name, "all_edges" if program.over_edges else ROWS, width)
            index = "edge" if program.over_edges else "row"
        case Home.TILE:
            code.array(field.name, "tile_receivers", "most_edges", width)
            index = "(edge - tl.load(start_of_edges))"
        case Home.SENDER:
            code.array(field.name, "all_senders", width)
            index = "tl.load(senders + edge).to(tl.int64)"
        case Home.RECEIVER:
            code.array(field.name, "all_receivers", width)
            index = "receiver"
        case Home.SENDER_ELEMENT:
            code.array(field.name, ATOMIC_NUMBERS, width)
            index = "tl.load(sender_numbers + edge)"
        case Home.RECEIVER_ELEMENT:
            code.array(field.name, ATOMIC_NUMBERS, width)
            index = "tl.load(receiver_numbers + receiver)"
    return code.let(f"{field.name} + {index} * {width}")
