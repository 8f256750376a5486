"""The interaction block and the readout as parts of a plan, for any back end.

The *interior* atoms are the owned ones whose senders are all owned too. They come first in a rank's order, and they
are computed while the halo is in flight, in both directions.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import nn

from gpcalc.backends import chores
from gpcalc.backends.base import AtomArrays, Backend, GraphArrays, Senders
from gpcalc.backends.plan import Action, Array, Buffer, Tiling
from gpcalc.backends.sequence import FusedEntry, FusedUpdate
from gpcalc.backends.writer import PlanWriter
from gpcalc.kernels.signature import TileBuffer
from gpcalc.nn.equivariant.interaction import Interaction, Readout
from gpcalc.nn.equivariant.operation import AtomValues, OperationSequence

Listener = Callable[[TileBuffer], Action]  # makes one more action that reads the gradient of a tile's messages


class NodeArrays(NamedTuple):
    """A layer's inputs beside the edge vectors, or their gradients."""

    features: Array | None = None  # one row for each owned atom; a first block has none
    multipliers: Array | None = None  # [owned]


class PlannedLayer(Protocol):
    """A layer that can write its two passes into a plan."""

    def forward(self, writer: PlanWriter, inputs: NodeArrays) -> tuple[Buffer, list[Array]]:
        """Return the output, and the arrays that `reverse` will need besides the inputs."""

    def reverse(
        self, writer: PlanWriter, inputs: NodeArrays, saved: list[Array], grad_output: Array, grad_vectors: Array
    ) -> NodeArrays:
        """Add to `grad_vectors`, and return the gradients of the other inputs."""


def plan_layer(layer: Interaction | Readout, backend: Backend) -> PlannedLayer:
    """Load the layer's kernels, and pack its weights for them."""
    if isinstance(layer, Readout):
        return FusedReadout(layer, backend)
    if isinstance(layer.entry, nn.Embedding):
        return FusedFirstInteraction(layer, backend)
    return FusedInteraction(layer, backend)


def _atoms_for_reverse(writer: PlanWriter, inputs: NodeArrays) -> AtomArrays:
    if inputs.multipliers is None:
        return AtomArrays(writer.graph, multipliers=None)
    grad_multipliers = Buffer(inputs.multipliers.shape, inputs.multipliers.dtype)
    writer.zero(grad_multipliers.view(len(grad_multipliers), 1))
    return AtomArrays(writer.graph, inputs.multipliers, grad_multipliers)


class FusedInteraction:
    """A block that takes features. `local` is the convolution's input: `before(hidden)` of owned atoms and ghosts."""

    def __init__(self, block: Interaction, backend: Backend) -> None:
        assert isinstance(block.entry, OperationSequence)
        self._entry = FusedEntry(backend, list(block.entry), [block.before, block.skip])
        self._convolution = backend.convolution(block.convolution, block.radial, block.table_limits, to_features=True)
        self._update = FusedUpdate(backend, block.after, list(block.update))
        self._local_width = block.before.output_width
        self._output_width = block.skip.output_width
        self._listener: Listener | None = None

    def with_listener(self, listener: Listener) -> "FusedInteraction":
        """The same block, whose reverse pass also runs the listener's action."""
        other = copy.copy(self)
        other._listener = listener
        return other

    def _new_local(self, graph: GraphArrays) -> Buffer:
        return Buffer((len(graph.numbers), self._local_width), graph.vectors.dtype)

    def sent_features(self, writer: PlanWriter, inputs: NodeArrays) -> Buffer:
        """Write only the beginning of the forward pass, and return `local`."""
        assert inputs.features is not None
        local = self._new_local(writer.graph)
        writer.sweep_owned(self._entry.forward(AtomArrays(writer.graph, inputs.multipliers), inputs.features, [local]))
        wait_for_ghosts = writer.start_fetch(local)
        wait_for_ghosts()
        return local

    def forward(self, writer: PlanWriter, inputs: NodeArrays) -> tuple[Buffer, list[Array]]:
        """Unless the writer saves memory, the first of the arrays that are kept is `local`."""
        assert inputs.features is not None
        graph = writer.graph
        atoms = AtomArrays(graph, inputs.multipliers)
        local = self._new_local(graph)
        output = Buffer((graph.owned, self._output_width), local.dtype)
        update_actions, kept_by_update = self._update.forward(atoms, output)
        senders = Senders(graph.senders, graph.numbers, local)
        actions = [self._convolution.forward(graph, senders, self._update.messages), *update_actions]

        writer.sweep_owned(self._entry.forward(atoms, inputs.features, [local, output]))  # output = skip(hidden)
        writer.sweep_while_fetching(local, actions, Tiling.RECEIVERS)

        if not writer.saves_memory:
            return output, [local, *kept_by_update]
        # Only the ghosts' rows of `local` are kept, since those alone cannot be computed again here.
        ghosts = Buffer(local[graph.owned :].shape, local.dtype)
        writer.copy(local[graph.owned :], ghosts)
        return output, [ghosts, *kept_by_update]

    def reverse(
        self, writer: PlanWriter, inputs: NodeArrays, saved: list[Array], grad_output: Array, grad_vectors: Array
    ) -> NodeArrays:
        assert inputs.features is not None
        graph = writer.graph
        atoms = _atoms_for_reverse(writer, inputs)
        local, *kept_by_update = saved
        if writer.saves_memory:
            local = self._restore_local(writer, atoms, inputs.features, ghosts=local)
        grad_local = self._new_local(graph)
        senders = Senders(graph.senders, graph.numbers, local)
        actions = self._update.reverse(atoms, kept_by_update, grad_output)
        actions.append(self._convolution.reverse(graph, senders, self._update.messages, grad_vectors, grad_local))
        if self._listener is not None:
            actions.append(self._listener(self._update.messages))

        writer.zero(grad_local)
        writer.sweep_while_returning(grad_local, actions, Tiling.RECEIVERS)

        grad_outputs = [grad_local, grad_output]
        actions, grad_features = self._entry.reverse(atoms, inputs.features, grad_outputs, writer.saves_memory)
        writer.sweep_owned(actions)
        return NodeArrays(grad_features, atoms.grad_multipliers)

    def _restore_local(self, writer: PlanWriter, atoms: AtomArrays, features: Array, ghosts: Array) -> Array:
        local = self._new_local(writer.graph)
        writer.copy(ghosts, local[writer.graph.owned :])
        writer.sweep_owned(self._entry.forward(atoms, features, [local]))
        return local


class FusedFirstInteraction:
    """A block whose features depend on the element alone.

    `before` and `skip` are then tables by atomic number, an edge's sender is an element, and nothing is exchanged.
    """

    def __init__(self, block: Interaction, backend: Backend) -> None:
        assert isinstance(block.entry, nn.Embedding)
        embedding = block.entry.weight
        self._all_numbers = torch.arange(len(embedding), device=embedding.device)
        with torch.no_grad():
            self._features = block.before(embedding, AtomValues(self._all_numbers))
            self._skip = block.skip(embedding, AtomValues(self._all_numbers))
        self._convolution = backend.convolution(block.convolution, block.radial, block.table_limits, to_features=False)
        self._update = FusedUpdate(backend, block.after, list(block.update))

    def _senders(self, graph: GraphArrays) -> Senders:
        assert graph.sender_numbers is not None
        return Senders(graph.sender_numbers, self._all_numbers, self._features)

    def forward(self, writer: PlanWriter, inputs: NodeArrays) -> tuple[Buffer, list[Array]]:
        graph = writer.graph
        output = Buffer((graph.owned, self._skip.shape[1]), self._skip.dtype)
        update_actions, kept = self._update.forward(AtomArrays(graph, inputs.multipliers), output)
        skip = writer.backend.chore("dense", chores.gather, table=self._skip, indices=graph.numbers, target=output)
        convolve = self._convolution.forward(graph, self._senders(graph), self._update.messages)
        writer.plan.sweep(range(graph.owned), [convolve, skip, *update_actions], Tiling.RECEIVERS)
        return output, kept

    def reverse(
        self, writer: PlanWriter, inputs: NodeArrays, saved: list[Array], grad_output: Array, grad_vectors: Array
    ) -> NodeArrays:
        graph = writer.graph
        atoms = _atoms_for_reverse(writer, inputs)
        actions = self._update.reverse(atoms, saved, grad_output)
        actions.append(
            self._convolution.reverse(graph, self._senders(graph), self._update.messages, grad_vectors, None)
        )
        writer.plan.sweep(range(graph.owned), actions, Tiling.RECEIVERS)
        return NodeArrays(multipliers=atoms.grad_multipliers)


class FusedReadout:
    """The readout is the entry of a block, with one linear map and no convolution."""

    def __init__(self, readout: Readout, backend: Backend) -> None:
        self._entry = FusedEntry(backend, list(readout.entry), [readout.linear])
        self._output_width = readout.linear.output_width

    def forward(self, writer: PlanWriter, inputs: NodeArrays) -> tuple[Buffer, list[Array]]:
        assert inputs.features is not None
        output = Buffer((writer.graph.owned, self._output_width), inputs.features.dtype)
        atoms = AtomArrays(writer.graph, inputs.multipliers)
        writer.sweep_owned(self._entry.forward(atoms, inputs.features, [output]))
        return output, []

    def reverse(
        self, writer: PlanWriter, inputs: NodeArrays, saved: list[Array], grad_output: Array, grad_vectors: Array
    ) -> NodeArrays:
        assert inputs.features is not None
        atoms = _atoms_for_reverse(writer, inputs)
        actions, grad_features = self._entry.reverse(atoms, inputs.features, [grad_output], writer.saves_memory)
        writer.sweep_owned(actions)
        return NodeArrays(grad_features, atoms.grad_multipliers)
