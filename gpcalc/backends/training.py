"""A network during training. Autograd runs through its layers, and a back end may put kernels in place of some."""

from collections.abc import Collection

import torch
from torch import Tensor

from gpcalc.graph.graph import Graph
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.equivariant.stack import Stack
from gpcalc.nn.equivariant.walk import StackWalk


class TrainingWalk(StackWalk):
    """It serves one step of training at a time: `begin`, any number of passes, and `finish`.

    A pass gives the gradient of either the edge vectors or the weights. Those of the weights add up in their `grad`.
    """

    def begin(self, stack: Stack, elements: Collection[int]) -> None:
        """Take the network with this step's weights, for structures of these elements."""
        self._stack = stack
        # Each tensor that passes use in place of a costly function of the weights, and that function's result.
        self._stand_ins: list[tuple[Tensor, Tensor]] = []
        self._by_element: dict[tuple[Linear, int], list[Tensor]] = {}
        for layer in stack.layers():
            for module in layer.modules():
                if isinstance(module, Linear) and module.slots is not None:
                    self._split_by_element(module, sorted(elements))

    def stand_in_for(self, derived: Tensor) -> Tensor:
        """Return the same values with no history. `finish` passes their gradient on, once for all passes."""
        stand_in = derived.detach().requires_grad_(derived.requires_grad)
        if derived.requires_grad:
            self._stand_ins.append((stand_in, derived))
        return stand_in

    def weights(self) -> list[Tensor]:
        """Every tensor that gathers a gradient in the passes."""
        parameters = [weight for layer in self._stack.layers() for weight in layer.parameters() if weight.requires_grad]
        return parameters + [stand_in for stand_in, _ in self._stand_ins]

    def pass_over(self, graph: Graph) -> Tensor:
        """Return the owned atoms' energies."""
        return self.energies(self._stack, graph)

    def finish(self) -> None:
        """Complete the gradients of the network's weights."""
        used = [(stand_in.grad, derived) for stand_in, derived in self._stand_ins if stand_in.grad is not None]
        torch.autograd.backward([derived for _, derived in used], [gradient for gradient, _ in used])

    def operate(self, operation: NodeOperation, rows: Tensor, atoms: AtomValues) -> Tensor:
        """The plain form of a linear map by element would copy its matrices for each atom."""
        if not isinstance(operation, Linear) or operation.slots is None or not len(rows):
            return operation(rows, atoms)
        order = atoms.numbers.argsort(stable=True)
        elements, counts = atoms.numbers.unique(return_counts=True)
        outputs = []
        for number, part in zip(elements.tolist(), rows.index_select(0, order).split(counts.tolist()), strict=True):
            outputs.append(operation.multiply(part, self._by_element[operation, number]))
        return torch.cat(outputs).index_select(0, order.argsort())

    def _split_by_element(self, linear: Linear, elements: list[int]) -> None:
        assert linear.slots is not None
        chosen = [stack.index_select(0, linear.slots[elements]).unbind() for stack in linear.matrices]
        for index, number in enumerate(elements):
            self._by_element[linear, number] = [self.stand_in_for(matrices[index]) for matrices in chosen]
