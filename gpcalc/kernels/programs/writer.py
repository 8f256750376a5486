"""Put a row program together, stage by stage.

The writer remembers which columns have values. The first stage that writes a column fills it, and later ones add to
it. So a sum over stages needs no clearing, and neither does a gradient.
"""

import itertools

import numpy as np

from gpcalc.kernels.expression import ZERO, Expr
from gpcalc.kernels.programs.stages import (
    Blend,
    Field,
    Formula,
    Home,
    Matrix,
    Product,
    Program,
    Span,
    Stage,
    fields_read,
    fields_written,
)


class ProgramWriter:
    """Each method declares a field, or appends a stage."""

    def __init__(self, name: str, over_edges: bool) -> None:
        self._name = name
        self._over_edges = over_edges
        self.fields: dict[str, Field] = {}
        self._stages: list[Stage] = []
        self._has_values: dict[str, np.ndarray] = {}  # for each column

    def declare(self, field: Field, has_values: bool) -> Field:
        assert field.name not in self.fields, f"{field.name} is declared twice"
        self.fields[field.name] = field
        self._has_values[field.name] = np.full(field.width, has_values)
        return field

    def scratch(self, name: str, width: int, scalars: bool = False) -> Field:
        return self.declare(Field(name, width, Home.SCRATCH, scalars), has_values=False)

    def given(self, name: str, width: int, home: Home, scalars: bool = False) -> Field:
        """Weights, an input, or a sum to which the program adds."""
        return self.declare(Field(name, width, home, scalars), has_values=True)

    def output(self, name: str, width: int) -> Field:
        """An argument that the program fills."""
        return self.declare(Field(name, width, Home.ROW), has_values=False)

    def formula(self, channels: int, results: dict[Expr, Expr]) -> None:
        self.append(Formula(channels, results))

    def product(self, source: Span, target: Span, name: str, lines: int = 1, biased: bool = False) -> None:
        """It needs the weights `name`, and if it is biased, also `name`_bias."""
        self.append(Product(source, target, Matrix(name), lines, bias=f"{name}_bias" if biased else None))

    def linear(self, source: Span, name: str, columns: int, biased: bool = False) -> Field:
        """A product into a new field, which is named after the weights."""
        target = self.scratch(f"after_{name}", columns)
        self.product(source, target.span(), name, biased=biased)
        return target

    def blend(self, source: Span, name: str, components: int, channels: int) -> Field:
        """Blend the components of `source` into so many new ones, by the weights `name`."""
        target = self.scratch(f"after_{name}", components * channels)
        self.append(Blend(source, target.span(), Matrix(name), channels))
        return target

    def append(self, stage: Stage) -> None:
        if isinstance(stage, Formula):
            assert not set(fields_read(stage)) & set(fields_written(stage))
            for cell in stage.inputs:
                self.zero_gaps(self.span_of(cell, stage.channels))
            added = [cell for cell in stage.results if self._claim(self.span_of(cell, stage.channels))]
            self._stages.append(stage._replace(added=frozenset(added)))
        else:
            assert all(self.fields[span.field].home is Home.SCRATCH for span in (stage.source, stage.target))
            self.zero_gaps(stage.source)
            adds = self._claim(stage.target)
            self._stages.append(stage._replace(adds=adds))

    def span_of(self, cell: Expr, channels: int) -> Span:
        """The columns that a formula with so many channels reaches through a cell."""
        field = self.fields[cell.kind]
        span = field.span(cell.index, 1 if field.scalars else channels)
        assert span.start + span.width <= field.width
        return span

    def has_values(self, span: Span) -> bool:
        """Whether any of these columns has one."""
        return bool(self._has_values[span.field][span.columns].any())

    def zero_gaps(self, span: Span) -> None:
        """Fill those of the columns that have no value yet with zeros."""
        field = self.fields[span.field]
        known = self._has_values[span.field][span.columns]
        if known.all():
            return
        column = span.start
        for is_known, run in itertools.groupby(known.tolist()):
            length = len(list(run))
            if not is_known and field.scalars:
                self._stages.append(Formula(1, {field[column + step]: ZERO for step in range(length)}))
            elif not is_known:
                self._stages.append(Formula(length, {field[column]: ZERO}))
            column += length
        known[:] = True

    def _claim(self, span: Span) -> bool:
        """Note that the next stage writes these columns, and say whether it must add to them."""
        adds = self.has_values(span)
        if adds:
            self.zero_gaps(span)
        self._has_values[span.field][span.columns] = True
        return adds

    def finish(self) -> Program:
        """The program has only the fields that its stages use."""
        used = {name for stage in self._stages for name in fields_read(stage) + fields_written(stage)}
        fields = {name: field for name, field in self.fields.items() if name in used}
        return Program(self._name, self._over_edges, fields, tuple(self._stages))
