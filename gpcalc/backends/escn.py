"""The forward and reverse passes of an eSCN network, as one part of a plan, for any back end.

A block keeps three rows for each atom. Its reverse pass computes the edges' values again, unless there is memory to
spare: keeping the first convolution's output, a few kB for each edge, saves a third of the block's time. The results
are the same to the last bit either way.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.backends import chores, escn_weights
from gpcalc.backends.balance import write_balance
from gpcalc.backends.base import Backend, TilePrograms
from gpcalc.backends.plan import Action, Array, Buffer, Rows, Tile, Tiling
from gpcalc.backends.writer import PlanWriter
from gpcalc.kernels.ops.escn import atoms, edges
from gpcalc.kernels.programs.reverse import reverse_of
from gpcalc.kernels.programs.stages import Program
from gpcalc.kernels.signature import ROWS, TileBuffer, dtype_name
from gpcalc.nn.escn.stack import EscnStack

ROWS_OF_A_BLOCK = 3  # that it keeps for each atom
ROWS_IN_USE = 6  # beside those, in the reverse pass: gradients, and the rows that are being exchanged
_SHARE_FOR_EDGES = 0.25  # of the memory that is free beyond the atoms' rows

_reverse_of = cache(reverse_of)
_keeping = cache(Program.keeping)


class _BlockPrograms(NamedTuple):
    norm: TilePrograms
    messages: TilePrograms
    update: TilePrograms


class _Saved(NamedTuple):
    """What a block's reverse pass needs."""

    features: Buffer  # its input
    local: Buffer  # those after the norm, with the ghosts'
    middle: Buffer  # the input plus the messages
    kept: dict[str, Tensor]  # the fields of its edges, or none


class PlannedEscn:
    """The packed weights of an `EscnStack`. A plan holds for the weights and conditions that it was written with."""

    def __init__(self, stack: EscnStack, backend: Backend) -> None:
        self._stack = stack
        self._backend = backend
        self._dtype = dtype_name(stack.elements.dtype)
        self._embedding = self._programs(escn_weights.embedding_weights(stack))
        self._readout = self._programs(escn_weights.readout_weights(stack))
        self._versions: list[int] = []  # of the weights from which the next was made
        self._messages_and_updates: list[tuple[TilePrograms, TilePrograms]] = []

    def _programs(self, weights: escn_weights.Weights) -> TilePrograms:
        return self._backend.programs(weights, self._dtype)

    def _blocks(self) -> list[_BlockPrograms]:
        """The large weights are packed again only if the experts have been merged anew."""
        stack = self._stack
        versions = [weight._version for weight in stack.parameters()]
        if versions != self._versions:
            self._messages_and_updates.clear()
            for block in stack.blocks:
                messages = self._programs(escn_weights.message_weights(stack.encoder, block.messages))
                self._messages_and_updates.append((messages, self._programs(escn_weights.update_weights(block))))
            self._versions = versions
        norms = [escn_weights.norm_weights(block.first_norm, stack.conditions.embedding) for block in stack.blocks]
        pairs = zip(norms, self._messages_and_updates, strict=True)
        return [_BlockPrograms(self._programs(norm), *others) for norm, others in pairs]

    def write(self, writer: PlanWriter, energies: Array, grad_vectors: Array) -> None:
        """Fill `energies`, which is [owned] in float64, and add their sum's gradient to `grad_vectors`."""
        stack = self._stack
        blocks = self._blocks()
        passes = _Passes(stack, writer, grad_vectors)
        keeping = passes.blocks_that_fit(len(blocks))

        features = passes.embed(self._embedding)
        saved = []
        for index, block in enumerate(blocks):
            features, for_reverse = passes.block(block, features, keeps=index < keeping)
            saved.append(for_reverse)
            if stack.balances:
                write_balance(writer, features, stack.conditions.is_balanced, stack.conditions.totals)

        grad_features = passes.read_out(self._readout, features, energies)
        for block in reversed(blocks):
            if stack.balances:
                zeros = torch.zeros_like(stack.conditions.totals)
                write_balance(writer, grad_features, stack.conditions.is_balanced, zeros)
            grad_features = passes.block_reverse(block, saved.pop(), grad_features)
        passes.embed_reverse(self._embedding, grad_features)


class _Passes:
    """Writes the layers' passes into one plan."""

    def __init__(self, stack: EscnStack, writer: PlanWriter, grad_vectors: Array) -> None:
        self._stack = stack
        self._spec = stack.spec
        self._writer = writer
        self._graph = writer.graph
        self._dtype = writer.graph.vectors.dtype
        self._sums = TileBuffer("sums", (ROWS, stack.spec.sums_width), dtype_name(self._dtype))
        self._edges = {"vectors": self._graph.vectors, "grad_vectors": grad_vectors, "edge_weights": self._weights()}
        self._interior = range(self._graph.halo.plan.interior)
        self._boundary = range(self._graph.halo.plan.interior, self._graph.owned)

    def _weights(self) -> Tensor:
        """[edges, 1]: zero for an edge beyond the model's limit on an atom's neighbours, and otherwise one."""
        graph = self._graph
        encoder = self._stack.encoder
        weights = self._stack.elements.new_ones(len(graph.vectors), 1)

        def choose(_: Tile, vectors: Tensor, edge_starts: Tensor) -> None:
            weights[:, 0].copy_(encoder.is_near_enough(vectors, edge_starts))

        if encoder.drops_some(graph.most_neighbours):
            action = Action("neighbours", choose, {"vectors": graph.vectors, "edge_starts": graph.edge_starts})
            self._writer.plan.sweep(range(graph.owned), [action], Tiling.WHOLE)
        return weights

    def _action(self, programs: TilePrograms, program: Program, **fields: Rows) -> Action:
        """A program takes those of the arrays that it uses."""
        used = {name: array for name, array in (self._edges | fields).items() if name in program.fields}
        action = programs.action(program, self._graph, **used)
        self._graph.workspace.meter.tick()  # it may have been compiled just now
        return action

    def _chore(self, chore: chores.Chore, **arrays: Rows) -> Action:
        return self._writer.backend.chore("dense", chore, **arrays)

    def _rows(self, count: int) -> Buffer:
        return Buffer((count, self._spec.width), self._dtype)

    def _kept_widths(self) -> dict[str, int]:
        return {name: edges.messages(self._spec).fields[name].width for name in edges.WORTH_KEEPING}

    def blocks_that_fit(self, blocks: int) -> int:
        """How many may keep their edges' values."""
        graph = self._graph
        for_atoms = self._rows(len(graph.numbers)).nbytes * (ROWS_OF_A_BLOCK * blocks + ROWS_IN_USE)
        for_each = len(graph.vectors) * sum(self._kept_widths().values()) * self._dtype.itemsize
        return int(_SHARE_FOR_EDGES * (graph.workspace.free_memory() - for_atoms)) // max(for_each, 1)

    def embed(self, programs: TilePrograms) -> Buffer:
        graph = self._graph
        scalars = self._stack.elements + self._stack.conditions.embedding
        table = torch.nn.functional.pad(scalars, (0, self._spec.width - self._spec.channels))
        features = self._rows(graph.owned)
        actions = [
            self._chore(chores.gather, table=table, indices=graph.numbers, target=features),
            self._action(programs, edges.embedding(self._spec), features=features),
        ]
        self._writer.plan.sweep(range(graph.owned), actions, Tiling.EDGES)
        return features

    def embed_reverse(self, programs: TilePrograms, grad_features: Buffer) -> None:
        program = _reverse_of(edges.embedding(self._spec), summed=("vectors",))
        action = self._action(programs, program, grad_features=grad_features)
        self._writer.plan.sweep(range(self._graph.owned), [action], Tiling.EDGES)

    def block(self, programs: _BlockPrograms, features: Buffer, keeps: bool) -> tuple[Buffer, _Saved]:
        """The interior atoms are computed while the halo is in flight."""
        spec = self._spec
        graph = self._graph
        writer = self._writer
        local = self._rows(len(graph.numbers))
        middle = self._rows(graph.owned)
        output = self._rows(graph.owned)
        widths = self._kept_widths() if keeps else {}
        kept = {name: graph.workspace.reserve((len(graph.vectors), widths[name]), self._dtype) for name in widths}

        messages = _keeping(edges.messages(spec), tuple(kept))
        ends = {"sender_features": local, "receiver_features": local}
        actions = [
            self._chore(chores.zero, target=self._sums),
            self._chore(chores.copy, source=features, target=middle),
            self._action(programs.messages, messages, sums=self._sums, features=middle, **ends, **kept),
            self._action(programs.messages, atoms.convolved_sums(spec), sums=self._sums, features=middle),
            self._action(programs.update, atoms.update(spec), features=middle, outputs=output),
        ]
        writer.sweep_owned([self._action(programs.norm, atoms.norm(spec), features=features, outputs=local)])
        wait_for_ghosts = writer.start_fetch(local)
        writer.plan.sweep(self._interior, actions, Tiling.EDGES)
        wait_for_ghosts()
        writer.plan.sweep(self._boundary, actions, Tiling.EDGES)
        return output, _Saved(features, local, middle, kept)

    def block_reverse(self, programs: _BlockPrograms, saved: _Saved, grad_output: Buffer) -> Buffer:
        """Return the gradient of the block's input."""
        spec = self._spec
        writer = self._writer
        grad_middle = self._rows(self._graph.owned)
        grad_as_sender = self._rows(len(saved.local))
        grad_as_receiver = self._rows(self._graph.owned)

        update = _reverse_of(atoms.update(spec), filled=("features",))
        convolved_sums = _reverse_of(atoms.convolved_sums(spec), filled=("sums",))
        ends = {"sender_features": saved.local, "receiver_features": saved.local}
        messages = _reverse_of(_keeping(edges.messages(spec), tuple(saved.kept)), summed=("vectors", *ends))
        grad_ends = {"grad_sender_features": grad_as_sender, "grad_receiver_features": grad_as_receiver}
        gradients: dict[str, Rows] = {"grad_features": grad_middle, "grad_sums": self._sums}
        actions = [
            self._action(programs.update, update, features=saved.middle, grad_outputs=grad_output, **gradients),
            self._action(programs.messages, convolved_sums, **gradients),
            self._chore(chores.zero, target=grad_as_receiver),
            self._action(programs.messages, messages, **ends, **saved.kept, **gradients, **grad_ends),
        ]
        writer.zero(grad_as_sender)
        writer.plan.sweep(self._boundary, actions, Tiling.EDGES)  # only these have ghost senders
        wait_for_other_ranks = writer.start_return(grad_as_sender)
        writer.plan.sweep(self._interior, actions, Tiling.EDGES)
        wait_for_other_ranks()

        norm = _reverse_of(atoms.norm(spec), summed=("features",))
        actions = [
            self._chore(chores.add, source=grad_as_sender, target=grad_as_receiver),
            self._action(programs.norm, norm, features=saved.features, grad_outputs=grad_as_receiver, **gradients),
        ]
        writer.sweep_owned(actions)
        return grad_middle

    def read_out(self, programs: TilePrograms, features: Buffer, energies: Array) -> Buffer:
        """Fill the energies, and return the gradient of their sum."""
        graph = self._graph
        readout = self._stack.readout
        constants = readout.constants(graph.numbers[: graph.owned], sum(graph.composition.values()))
        scales = torch.full_like(constants, readout.scale)
        outputs = Buffer((graph.owned, 1), self._dtype)
        grad_features = self._rows(graph.owned)

        widths = tuple(layer.out_features for layer in escn_weights.linear_layers(readout.perceptron))
        forward = atoms.readout(self._spec, widths)
        gradients: dict[str, Rows] = {"grad_outputs": scales.to(self._dtype)[:, None], "grad_features": grad_features}
        actions = [
            self._action(programs, forward, features=features, outputs=outputs),
            self._chore(chores.add_energies, outputs=outputs, scales=scales, energies=energies),
            self._action(programs, _reverse_of(forward, filled=("features",)), features=features, **gradients),
        ]
        self._writer.copy(constants.view(graph.owned, 1), energies.view(graph.owned, 1))
        self._writer.sweep_owned(actions)
        return grad_features
