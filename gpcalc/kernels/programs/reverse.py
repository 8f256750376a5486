"""Derive the reverse pass of a row program.

It takes the stages backwards. The reverse of a product is the product with the transposed matrix, and that of a
formula is another formula. Where one needs a field of the forward pass, the stages that made it are run again just
before, while the result will still be in the cache.
"""

from collections.abc import Collection
from dataclasses import replace

from gpcalc.kernels.expression import ZERO, gradient, symbol, total
from gpcalc.kernels.programs.stages import (
    Formula,
    Home,
    Product,
    Program,
    Stage,
    fields_read,
    fields_written,
)
from gpcalc.kernels.programs.writer import ProgramWriter


def grad(name: str) -> str:
    """The name of the field that holds another's gradient."""
    return f"grad_{name}"


def reverse_of(program: Program, filled: Collection[str] = (), summed: Collection[str] = ()) -> Program:
    """The program that takes the gradient of each output, and gives those of some inputs.

    It also takes the inputs that it needs, and whatever the forward program is `keeping`.

    Args:
        program: The forward pass.
        filled: The inputs whose gradients it fills.
        summed: Those to whose gradients it adds.
    """
    return _Reverser(program, filled, summed).reverse()


class _Reverser:
    def __init__(self, program: Program, filled: Collection[str], summed: Collection[str]) -> None:
        self._program = program
        self._filled = filled
        self._writer = ProgramWriter(f"{program.name}_reverse", program.over_edges)
        self._run_again: set[int] = set()  # the numbers of forward stages

        # A field varies if it depends on one of the inputs. Only those have gradients.
        self._varying = {*filled, *summed}
        read_later = set()
        for stage in program.stages:
            read_later.update(fields_read(stage))
            if self._varying.intersection(fields_read(stage)):
                self._varying.update(fields_written(stage))

        for name, field in program.fields.items():
            self._writer.declare(field, has_values=field.home is not Home.SCRATCH)
            if name not in self._varying:
                continue
            is_output = name not in read_later
            is_inner = name in program.written and not is_output
            home = Home.SCRATCH if is_inner else field.home
            self._writer.declare(replace(field, name=grad(name), home=home), has_values=is_output or name in summed)

    def reverse(self) -> Program:
        for stage in reversed(self._program.stages):
            if not self._varying.intersection(fields_read(stage)):
                continue
            if isinstance(stage, Formula):
                self._reverse_formula(stage)
                continue
            source = stage.target._replace(field=grad(stage.target.field))
            target = stage.source._replace(field=grad(stage.source.field))
            transposed = stage._replace(source=source, target=target, matrix=stage.matrix._replace(transposed=True))
            self._writer.append(transposed._replace(bias=None) if isinstance(transposed, Product) else transposed)
        for name in self._filled:
            self._writer.zero_gaps(self._writer.fields[grad(name)].span())
        return self._writer.finish()

    def _reverse_formula(self, formula: Formula) -> None:
        writer = self._writer
        terms = []
        for cell, result in formula.results.items():
            grad_cell = symbol(grad(cell.kind), cell.index)
            if writer.has_values(writer.span_of(grad_cell, formula.channels)):  # otherwise nothing has used it
                terms.append(grad_cell * result)
        inputs = [cell for cell in formula.inputs if cell.kind in self._varying]
        results = {}
        for cell, slope in zip(inputs, gradient(total(terms), inputs), strict=True):
            if slope is not ZERO:
                results[symbol(grad(cell.kind), cell.index)] = slope
        if results:
            self._append_after_its_inputs(Formula(formula.channels, results))

    def _append_after_its_inputs(self, stage: Stage) -> None:
        fields = self._program.fields
        needed = {name for name in fields_read(stage) if name in fields and fields[name].home is Home.SCRATCH}
        for number, earlier in enumerate(self._program.stages):
            if number not in self._run_again and needed.intersection(fields_written(earlier)):
                assert all(fields[name].home is Home.SCRATCH for name in fields_written(earlier))
                self._run_again.add(number)
                self._append_after_its_inputs(earlier)
        self._writer.append(stage)
