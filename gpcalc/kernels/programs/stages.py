"""The fields and stages of a row program. A *row* is one atom, or in a program over edges, one edge."""

import enum
import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gpcalc.kernels.expression import Expr, digest, symbol, walk


class Home(enum.Enum):
    """Where the values of a field lie, as seen from a row."""

    SCRATCH = enum.auto()  # in the program's own memory, for a few rows at a time
    ROW = enum.auto()  # in an argument, which has a row for each of the program's
    TILE = enum.auto()  # in an argument that has room for the edges of one tile of receivers, and begins with its first
    SENDER = enum.auto()  # in an argument, in the row of the edge's sender
    RECEIVER = enum.auto()
    WEIGHTS = enum.auto()  # among the weights, and the same for all rows
    SENDER_ELEMENT = enum.auto()  # among the weights, in a table by atomic number
    RECEIVER_ELEMENT = enum.auto()
    TABLE = enum.auto()  # among the weights, in rows that the program chooses; only the CPU's printer has these


ARGUMENT_HOMES = (Home.ROW, Home.TILE, Home.SENDER, Home.RECEIVER)
WEIGHT_HOMES = (Home.WEIGHTS, Home.SENDER_ELEMENT, Home.RECEIVER_ELEMENT, Home.TABLE)


class Span(NamedTuple):
    """Consecutive columns of a field."""

    field: str
    start: int
    width: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)


class TableRows(NamedTuple):
    """The consecutive rows of a table that make up a field. A formula that reads them must read `chooser` too."""

    chooser: str  # a field of scalars
    column: int  # of it, which holds the number of the first row
    height: int  # how many rows


@dataclass(frozen=True)
class Field:
    """`width` reals for each row.

    `field[column]` is a *cell*: the symbol by which a formula reads or writes it. Usually channel c of the formula
    then gets column + c. In a field of `scalars`, all channels read that one column, and what they write is summed.
    """

    name: str
    width: int
    home: Home
    scalars: bool = False
    rows: TableRows | None = None  # if its home is a table

    def __getitem__(self, column: int) -> Expr:
        assert 0 <= column < self.width
        return symbol(self.name, column)

    def span(self, start: int = 0, width: int | None = None) -> Span:
        """By default it reaches to the last column."""
        return Span(self.name, start, self.width - start if width is None else width)


class Formula(NamedTuple):
    """Gives some cells their values, for each of `channels` channels. It reads no field that it writes."""

    channels: int
    results: dict[Expr, Expr]  # by cell
    added: frozenset[Expr] = frozenset()  # the cells to which it adds, in place of filling them

    @property
    def inputs(self) -> list[Expr]:
        """The cells that it reads."""
        return [node for node in walk(self.results.values()) if node.op == "symbol"]


class Matrix(NamedTuple):
    """One of a program's weights, by name, and how a stage uses it."""

    name: str
    transposed: bool = False


class Product(NamedTuple):
    """target = source @ matrix + bias. Both are in scratch, and are cut into `lines` parts that share the matrix."""

    source: Span
    target: Span
    matrix: Matrix  # [depth, columns]
    lines: int = 1
    bias: str | None = None
    adds: bool = False  # to the target

    @property
    def depth(self) -> int:
        return self.source.width // self.lines

    @property
    def columns(self) -> int:
        return self.target.width // self.lines


class Blend(NamedTuple):
    """target = matrix @ source, for each channel alike. Both are in scratch, as [component, channel]."""

    source: Span
    target: Span
    matrix: Matrix  # [the target's components, the source's components]
    channels: int
    adds: bool = False


Stage = Formula | Product | Blend


def fields_read(stage: Stage) -> list[str]:
    if isinstance(stage, Formula):
        return list(dict.fromkeys(cell.kind for cell in stage.inputs))
    return [stage.source.field]


def fields_written(stage: Stage) -> list[str]:
    if isinstance(stage, Formula):
        return list(dict.fromkeys(cell.kind for cell in stage.results))
    return [stage.target.field]


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Stages that run in order. A program over edges is launched on receivers, and takes all their edges."""

    name: str
    over_edges: bool
    fields: dict[str, Field]
    stages: tuple[Stage, ...]

    def fields_in(self, homes: Collection[Home]) -> list[Field]:
        return [field for field in self.fields.values() if field.home in homes]

    @cached_property
    def written(self) -> set[str]:
        """The names of the fields that it writes."""
        return {name for stage in self.stages for name in fields_written(stage)}

    def keeping(self, names: Collection[str], home: Home = Home.ROW) -> "Program":
        """The same program, which leaves these scratch fields in arguments. Only formulas may use them."""
        kept = {name: replace(self.fields[name], home=home) for name in names}
        return replace(self, fields=self.fields | kept)

    def __repr__(self) -> str:
        """It tells programs apart in the cache of machine code."""
        parts: list[object] = [self.over_edges, list(self.fields.values())]
        for stage in self.stages:
            if isinstance(stage, Formula):
                added = [cell in stage.added for cell in stage.results]
                parts.append((stage.channels, digest([*stage.results, *stage.results.values()]), added))
            else:
                parts.append(stage)
        return f"<program {self.name} {hashlib.sha256(repr(parts).encode()).hexdigest()}>"
