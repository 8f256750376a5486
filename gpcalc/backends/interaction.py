"""The fused forms of the interaction block and the readout, for any back end.

The *interior* atoms are the owned ones whose senders are all owned too. They come first in a rank's order, and they
are computed while the halo is in flight, in both directions.
"""

import torch
from torch import Tensor, nn

from gpcalc.backends.base import AtomArrays, Backend, Senders
from gpcalc.backends.sequence import FusedEntry, FusedUpdate
from gpcalc.graph.fuser import LayerGradients, LayerInputs
from gpcalc.graph.graph import Graph
from gpcalc.nn.equivariant.interaction import Interaction, Readout
from gpcalc.nn.equivariant.operation import AtomValues, OperationSequence

_ROWS_WORTH_KEEPING = 1000  # up to here the convolution's input is saved for the reverse pass, not recomputed


def _atoms_for_reverse(graph: Graph, inputs: LayerInputs) -> AtomArrays:
    if inputs.multipliers is None:
        return AtomArrays(graph, multipliers=None)
    return AtomArrays(graph, inputs.multipliers, grad_multipliers=torch.zeros_like(inputs.multipliers))


class FusedInteraction:
    """A block that takes features. `local` is the convolution's input: `before(hidden)` of owned atoms and ghosts."""

    def __init__(self, block: Interaction, backend: Backend) -> None:
        assert isinstance(block.entry, OperationSequence)
        self._entry = FusedEntry(backend, list(block.entry), [block.before, block.skip])
        self._convolution = backend.convolution(block.convolution, block.radial, block.table_limits, to_features=True)
        self._update = FusedUpdate(backend, block.after, list(block.update))
        self._local_width = block.before.output_width
        self._output_width = block.skip.output_width

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        assert inputs.features is not None
        workspace = graph.workspace
        plan = graph.halo.plan
        dtype = inputs.vectors.dtype
        atoms = AtomArrays(graph, inputs.multipliers)

        # Of a large `local` only the ghosts' rows are kept, since those alone cannot be recomputed here. Allocated
        # first, they lie beside the features, and the two leave one large hole in the arena when they are freed.
        ghosts = None
        if plan.owned + plan.ghosts > _ROWS_WORTH_KEEPING:
            ghosts = workspace.empty((plan.ghosts, self._local_width), dtype)
        output = workspace.empty((plan.owned, self._output_width), dtype)
        update_actions, kept_by_update = self._update.forward(atoms, output)
        local = workspace.empty((plan.owned + plan.ghosts, self._local_width), dtype)

        self._entry.forward(atoms, inputs.features, [local, output])  # the output starts as skip(hidden)
        wait_for_ghosts = graph.halo.start_fetch(local, local[plan.owned :])
        senders = Senders(graph.senders32, graph.numbers, local)
        sweep = self._convolution.forward(graph, senders, inputs.vectors, self._update.messages, update_actions)
        sweep(range(plan.interior))
        wait_for_ghosts()
        sweep(range(plan.interior, plan.owned))

        kept_of_local = local if ghosts is None else ghosts.copy_(local[plan.owned :])
        return output, [kept_of_local, *kept_by_update]

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        assert inputs.features is not None
        workspace = graph.workspace
        plan = graph.halo.plan
        atoms = _atoms_for_reverse(graph, inputs)
        kept_of_local, *kept_by_update = saved

        grad_vectors = workspace.empty(inputs.vectors.shape, grad_output.dtype).zero_()
        grad_local = workspace.empty((plan.owned + plan.ghosts, self._local_width), grad_output.dtype).zero_()
        sweep = self._convolution.reverse(
            graph,
            Senders(graph.senders32, graph.numbers, self._restore_local(atoms, inputs.features, kept_of_local)),
            inputs.vectors,
            earlier_actions=self._update.reverse(atoms, kept_by_update, grad_output),
            grad_messages=self._update.messages,
            grad_vectors=grad_vectors,
            grad_features=grad_local,
        )
        sweep(range(plan.interior, plan.owned))  # only these atoms add to the ghosts' gradients
        wait_for_other_ranks = graph.halo.start_return(grad_local[plan.owned :], grad_local)
        sweep(range(plan.interior))
        wait_for_other_ranks()
        del sweep, wait_for_other_ranks  # they hold `local` and a buffer, whose space goes to `grad_features`

        grad_features = self._entry.reverse(atoms, inputs.features, [grad_local, grad_output])
        return LayerGradients(grad_vectors, grad_features, atoms.grad_multipliers)

    def _restore_local(self, atoms: AtomArrays, features: Tensor, kept: Tensor) -> Tensor:
        """`local`, from what the forward pass kept: all of it, or the ghosts' rows."""
        plan = atoms.graph.halo.plan
        if len(kept) == plan.owned + plan.ghosts:
            return kept
        local = atoms.graph.workspace.empty((plan.owned + plan.ghosts, self._local_width), kept.dtype)
        self._entry.forward(atoms, features, [local])
        local[plan.owned :] = kept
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

    def _senders(self, graph: Graph) -> Senders:
        sender_numbers = graph.workspace.empty(graph.senders32.shape, torch.int32)
        torch.index_select(graph.numbers.int(), 0, graph.senders32, out=sender_numbers)
        return Senders(sender_numbers, self._all_numbers, self._features)

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        output = graph.workspace.empty((graph.owned, self._skip.shape[1]), inputs.vectors.dtype)
        torch.index_select(self._skip, 0, graph.numbers[: graph.owned], out=output)
        actions, kept = self._update.forward(AtomArrays(graph, inputs.multipliers), output)
        sweep = self._convolution.forward(graph, self._senders(graph), inputs.vectors, self._update.messages, actions)
        sweep(range(graph.owned))
        return output, kept

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        atoms = _atoms_for_reverse(graph, inputs)
        grad_vectors = graph.workspace.empty(inputs.vectors.shape, inputs.vectors.dtype).zero_()
        sweep = self._convolution.reverse(
            graph,
            self._senders(graph),
            inputs.vectors,
            earlier_actions=self._update.reverse(atoms, saved, grad_output),
            grad_messages=self._update.messages,
            grad_vectors=grad_vectors,
            grad_features=None,
        )
        sweep(range(graph.owned))
        return LayerGradients(grad_vectors, features=None, multipliers=atoms.grad_multipliers)


class FusedReadout:
    """The readout is the entry of a block, with one linear map and no convolution."""

    def __init__(self, readout: Readout, backend: Backend) -> None:
        self._entry = FusedEntry(backend, list(readout.entry), [readout.linear])
        self._output_width = readout.linear.output_width

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        assert inputs.features is not None
        output = inputs.features.new_empty(graph.owned, self._output_width)
        self._entry.forward(AtomArrays(graph, inputs.multipliers), inputs.features, [output])
        return output, []

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        assert inputs.features is not None
        atoms = _atoms_for_reverse(graph, inputs)
        grad_features = self._entry.reverse(atoms, inputs.features, [grad_output])
        return LayerGradients(vectors=None, features=grad_features, multipliers=atoms.grad_multipliers)
