"""The forward and reverse actions of a sequence of node operations, for any back end.

A sequence of n operations has n + 1 *stages*. Operation i reads stage i and writes stage i + 1. Its reverse reads
the gradient of stage i + 1, and perhaps stage i, and writes the gradient of stage i. A block has two such sequences,
which differ in how the reverse pass gets the stages back: `FusedEntry` computes them again, and `FusedUpdate`, which
follows the costly convolution, keeps them.
"""

from collections.abc import Sequence

from torch import Tensor

from gpcalc.backends.base import Action, AtomArrays, Backend, Rows, Tile, TileOperation
from gpcalc.backends.derived import DerivedOperation
from gpcalc.kernels.signature import ROWS, TileBuffer, dtype_name
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import NodeOperation


def _fuse(backend: Backend, operation: NodeOperation, dtype: str, add_to_outputs: bool = False) -> TileOperation:
    if isinstance(operation, Linear):
        return backend.linear(operation, add_to_outputs=add_to_outputs)
    fused = backend.operation(operation, dtype) or DerivedOperation(operation)
    if add_to_outputs:
        return _Adding(fused, TileBuffer("addend", (ROWS, operation.output_width), dtype))
    return fused


class _Adding:
    """An operation whose result is added to its outputs, by way of a buffer."""

    def __init__(self, operation: TileOperation, buffer: TileBuffer) -> None:
        self._operation = operation
        self._buffer = buffer
        self.needs_inputs = operation.needs_inputs

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        into_buffer = self._operation.forward(atoms, inputs, self._buffer)

        def run(tile: Tile) -> None:
            into_buffer.run(tile)
            tile.of(outputs).add_(tile.of(self._buffer))

        return Action(into_buffer.phase, run)

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        return self._operation.reverse(atoms, inputs, grad_outputs, grad_inputs)


def _forward_actions(operations: Sequence[TileOperation], atoms: AtomArrays, stages: Sequence[Rows]) -> list[Action]:
    return [operation.forward(atoms, stages[i], stages[i + 1]) for i, operation in enumerate(operations)]


def _reverse_actions(
    operations: Sequence[TileOperation], atoms: AtomArrays, stages: Sequence[Rows], gradients: Sequence[Rows]
) -> list[Action]:
    backwards = reversed(range(len(operations)))
    return [operations[i].reverse(atoms, stages[i], gradients[i + 1], gradients[i]) for i in backwards]


class FusedEntry:
    """hidden = operations(features), and then one or more linear maps of `hidden`. It keeps nothing."""

    def __init__(self, backend: Backend, operations: Sequence[NodeOperation], linears: Sequence[Linear]) -> None:
        dtype = dtype_name(linears[0].matrices[0].dtype)
        self._backend = backend
        self._operations = [_fuse(backend, operation, dtype) for operation in operations]
        # The gradient of `hidden` is a sum over the linear maps.
        self._linears = [backend.linear(linear, add_to_gradient=index > 0) for index, linear in enumerate(linears)]

        shapes = [(ROWS, operation.output_width) for operation in operations]
        self._buffers = [TileBuffer(f"entry {i}", shape, dtype) for i, shape in enumerate(shapes)]
        self._grad_buffers = [TileBuffer(f"grad entry {i}", shape, dtype) for i, shape in enumerate(shapes[:-1])]
        self._grad_buffers += self._buffers[-1:]  # the reverse pass never needs `hidden`, so its gradient goes there

    def forward(self, atoms: AtomArrays, features: Tensor, outputs: Sequence[Tensor]) -> None:
        """Fill the owned atoms' rows of `outputs`, one for each linear map. Maps that get no output are skipped."""
        stages: list[Rows] = [features, *self._buffers]
        actions = _forward_actions(self._operations, atoms, stages)
        for linear, output in zip(self._linears, outputs, strict=False):
            actions.append(linear.forward(atoms, stages[-1], output))
        self._backend.sweep_atoms(atoms.graph, actions)

    def reverse(self, atoms: AtomArrays, features: Tensor, grad_outputs: Sequence[Tensor]) -> Tensor:
        """The gradient of the features, from that of each linear map's output."""
        grad_features = atoms.graph.workspace.empty(features.shape, features.dtype)
        stages: list[Rows] = [features, *self._buffers]
        gradients: list[Rows] = [grad_features, *self._grad_buffers]
        actions = _forward_actions(self._operations[:-1], atoms, stages)
        for linear, grad_output in zip(self._linears, grad_outputs, strict=True):
            actions.append(linear.reverse(atoms, stages[-1], grad_output, gradients[-1]))
        actions += _reverse_actions(self._operations, atoms, stages, gradients)
        self._backend.sweep_atoms(atoms.graph, actions)
        return grad_features


class FusedUpdate:
    """output += operations(after(messages)), as actions for the convolution's sweeps.

    It keeps, for all atoms, the input of each operation whose reverse needs it. `after` is linear and needs none, so
    the wide messages are never kept.
    """

    def __init__(self, backend: Backend, after: Linear, operations: Sequence[NodeOperation]) -> None:
        dtype = dtype_name(after.matrices[0].dtype)
        plain = [after, *operations]
        self._operations = [_fuse(backend, operation, dtype) for operation in plain[:-1]]
        self._operations.append(_fuse(backend, plain[-1], dtype, add_to_outputs=True))
        self._widths = [operation.input_width for operation in plain]
        # Each buffer holds an operation's input in the forward pass, and that input's gradient in reverse.
        self._buffers = [TileBuffer(f"update {i}", (ROWS, width), dtype) for i, width in enumerate(self._widths)]
        self._kept_stages = [i for i, operation in enumerate(self._operations) if operation.needs_inputs]
        self.messages = self._buffers[0]

    def forward(self, atoms: AtomArrays, output: Tensor) -> tuple[list[Action], list[Tensor]]:
        """The actions that take `messages` to `output`, and the arrays that they will fill for the reverse pass."""
        graph = atoms.graph
        kept = [graph.workspace.empty((graph.owned, self._widths[i]), output.dtype) for i in self._kept_stages]
        return _forward_actions(self._operations, atoms, [*self._stages(kept), output]), kept

    def reverse(self, atoms: AtomArrays, kept: Sequence[Tensor], grad_output: Tensor) -> list[Action]:
        """The actions that put the gradient of the messages into `messages`."""
        return _reverse_actions(self._operations, atoms, self._stages(kept), [*self._buffers, grad_output])

    def _stages(self, kept: Sequence[Tensor]) -> list[Rows]:
        stages: list[Rows] = list(self._buffers)
        for i, array in zip(self._kept_stages, kept, strict=True):
            stages[i] = array
        return stages
