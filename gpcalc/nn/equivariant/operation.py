"""Node operations: the parts of a network that treat each atom by itself.

To add one, subclass `NodeOperation` and write its `forward` in plain torch. That is all: every back end can run it
inside a fused block, a tile of atoms at a time, and derives its reverse pass (see `backends/derived.py`). A kernel
of its own is only ever an optimisation.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn


class AtomValues(NamedTuple):
    """What an operation may know of each atom, beside its row of features."""

    numbers: Tensor  # [atoms], atomic numbers
    multipliers: Tensor | None = None  # [atoms], those that the block was called with


class NodeOperation(nn.Module):
    """[atoms, input_width] → [atoms, output_width], where an atom's output depends on no other atom."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.input_width = input_width
        self.output_width = output_width

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        raise NotImplementedError


class OperationSequence(nn.Module):
    """Operations that are applied one after another. With none, rows pass through unchanged."""

    def __init__(self, operations: Iterable[NodeOperation]) -> None:
        super().__init__()
        self._operations = nn.ModuleList(operations)

    def __iter__(self) -> Iterator[NodeOperation]:
        return iter(self._operations)  # type: ignore[arg-type]

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        for operation in self:
            rows = operation(rows, atoms)
        return rows
