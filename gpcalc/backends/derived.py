"""The actions of a node operation that has no kernel of its own, derived from its plain definition."""

import torch
from torch import Tensor

from gpcalc.backends.base import Action, AtomArrays, Rows, Tile
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.recompute import pull_back


class DerivedOperation:
    """Runs the plain definition on a tile. In reverse it runs it again, and autograd gives the gradients."""

    needs_inputs = True

    def __init__(self, operation: NodeOperation) -> None:
        self._operation = operation

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        def run(tile: Tile) -> None:
            multipliers = None if atoms.multipliers is None else tile.of(atoms.multipliers)
            with torch.no_grad():  # each thread has a mode of its own
                result = self._operation(tile.of(inputs), AtomValues(tile.of(atoms.graph.numbers), multipliers))
                tile.of(outputs).copy_(result)

        return Action("dense", run)

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        def run(tile: Tile) -> None:
            def plain(rows: Tensor, multipliers: Tensor | None = None) -> Tensor:
                return self._operation(rows, AtomValues(tile.of(atoms.graph.numbers), multipliers))

            if atoms.multipliers is None or atoms.grad_multipliers is None:
                (grad_rows,) = pull_back(plain, [tile.of(inputs)], tile.of(grad_outputs))
            else:
                arguments = [tile.of(inputs), tile.of(atoms.multipliers)]
                grad_rows, grad_multipliers = pull_back(plain, arguments, tile.of(grad_outputs))
                tile.of(atoms.grad_multipliers).add_(grad_multipliers)
            tile.of(grad_inputs).copy_(grad_rows)

        return Action("dense", run)
