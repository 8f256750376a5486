"""The actions of a node operation that has no kernel of its own, derived from its plain definition."""

import torch
from torch import Tensor

from gpcalc.backends.base import AtomArrays
from gpcalc.backends.plan import Action, Rows, Tile
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.recompute import pull_back


class DerivedOperation:
    """Runs the plain definition on a tile. In reverse it runs it again, and autograd gives the gradients."""

    needs_inputs = True

    def __init__(self, operation: NodeOperation) -> None:
        self._operation = operation

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        arrays = {"numbers": atoms.graph.numbers, "multipliers": atoms.multipliers}
        return Action("dense", self._run_forward, arrays | {"inputs": inputs, "outputs": outputs})

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        arrays = {
            "numbers": atoms.graph.numbers,
            "multipliers": atoms.multipliers,
            "inputs": inputs,
            "grad_outputs": grad_outputs,
            "grad_inputs": grad_inputs,
            "grad_multipliers": atoms.grad_multipliers,
        }
        return Action("dense", self._run_reverse, arrays)

    def _run_forward(
        self, tile: Tile, numbers: Tensor, multipliers: Tensor | None, inputs: Tensor, outputs: Tensor
    ) -> None:
        atoms = AtomValues(tile.of(numbers), None if multipliers is None else tile.of(multipliers))
        with torch.no_grad():  # each thread has a mode of its own
            tile.of(outputs).copy_(self._operation(tile.of(inputs), atoms))

    def _run_reverse(
        self,
        tile: Tile,
        numbers: Tensor,
        multipliers: Tensor | None,
        inputs: Tensor,
        grad_outputs: Tensor,
        grad_inputs: Tensor,
        grad_multipliers: Tensor | None,
    ) -> None:
        def plain(rows: Tensor, multipliers: Tensor | None = None) -> Tensor:
            return self._operation(rows, AtomValues(tile.of(numbers), multipliers))

        if multipliers is None or grad_multipliers is None:
            (grad_rows,) = pull_back(plain, [tile.of(inputs)], tile.of(grad_outputs))
        else:
            grad_rows, found = pull_back(plain, [tile.of(inputs), tile.of(multipliers)], tile.of(grad_outputs))
            tile.of(grad_multipliers).add_(found)
        tile.of(grad_inputs).copy_(grad_rows)
