"""The actions of an eSCN network's layers, with the arrays that they share. `escn.py` puts them in order."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.backends import chores, escn_weights
from gpcalc.backends.base import TilePrograms
from gpcalc.backends.plan import Action, Array, Buffer, Rows, Tile, Tiling
from gpcalc.backends.writer import PlanWriter
from gpcalc.kernels.ops.escn import atoms, edges
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.kernels.programs.reverse import reverse_of
from gpcalc.kernels.programs.stages import Home, Program
from gpcalc.kernels.signature import ROWS, TileBuffer, dtype_name
from gpcalc.nn.escn.stack import EscnStack

_reverse_of = cache(reverse_of)
_keeping = cache(Program.keeping)


class EdgePrograms(NamedTuple):
    """Programs that have a radial network."""

    programs: TilePrograms
    tabulated: bool


class BlockPrograms(NamedTuple):
    norm: TilePrograms
    messages: EdgePrograms
    update: TilePrograms


def kept_widths(spec: EscnSpec) -> dict[str, int]:
    """Those of the fields that a block may keep for each edge."""
    return {name: edges.messages(spec, tabulated=False).fields[name].width for name in edges.WORTH_KEEPING}


class EscnActions:
    """What all layers of one plan share, and the actions of the first and the last."""

    def __init__(self, stack: EscnStack, writer: PlanWriter, grad_vectors: Array) -> None:
        self.spec = stack.spec
        self.graph = writer.graph
        self.dtype = writer.graph.vectors.dtype
        self._stack = stack
        self._writer = writer
        self._edges = {"vectors": self.graph.vectors, "grad_vectors": grad_vectors, "edge_weights": self._weights()}

    def _weights(self) -> Tensor:
        """[edges, 1]: zero for an edge beyond the model's limit on an atom's neighbours, and otherwise one."""
        graph = self.graph
        encoder = self._stack.encoder
        weights = self._stack.elements.new_ones(len(graph.vectors), 1)

        def choose(_: Tile, vectors: Tensor, edge_starts: Tensor) -> None:
            weights[:, 0].copy_(encoder.is_near_enough(vectors, edge_starts))

        if encoder.drops_some(graph.most_neighbours):
            vectors = graph.vectors if graph.unmoved_vectors is None else graph.unmoved_vectors
            action = Action("neighbours", choose, {"vectors": vectors, "edge_starts": graph.edge_starts})
            self._writer.plan.sweep(range(graph.owned), [action], Tiling.WHOLE)
        return weights

    def run(self, programs: TilePrograms, program: Program, **fields: Rows) -> Action:
        """A program takes those of the arrays that it uses."""
        used = {name: array for name, array in (self._edges | fields).items() if name in program.fields}
        action = programs.action(program, self.graph, **used)
        self.graph.workspace.meter.tick()  # it may have been compiled just now
        return action

    def chore(self, chore: chores.Chore, **arrays: Rows) -> Action:
        return self._writer.backend.chore("dense", chore, **arrays)

    def rows(self, count: int) -> Buffer:
        """For the features of so many atoms."""
        return Buffer((count, self.spec.width), self.dtype)

    def embed(self, embedding: EdgePrograms, features: Buffer) -> list[Action]:
        scalars = self._stack.elements + self._stack.conditions.embedding
        table = torch.nn.functional.pad(scalars, (0, self.spec.width - self.spec.channels))
        return [
            self.chore(chores.gather, table=table, indices=self.graph.numbers, target=features),
            self.run(embedding.programs, edges.embedding(self.spec, embedding.tabulated), features=features),
        ]

    def embed_reverse(self, embedding: EdgePrograms, grad_features: Buffer) -> list[Action]:
        program = _reverse_of(edges.embedding(self.spec, embedding.tabulated), summed=("vectors",))
        return [self.run(embedding.programs, program, grad_features=grad_features)]

    def read_out(self, programs: TilePrograms, features: Buffer, energies: Array, gradient: Buffer) -> list[Action]:
        """They fill the energies, and the gradient of their sum."""
        graph = self.graph
        readout = self._stack.readout
        constants = readout.constants(graph.numbers[: graph.owned], graph.total_atoms)
        scales = torch.full_like(constants, readout.scale)
        outputs = Buffer((graph.owned, 1), self.dtype)
        widths = tuple(layer.out_features for layer in escn_weights.linear_layers(readout.perceptron))
        forward = atoms.readout(self.spec, widths)
        gradients: dict[str, Rows] = {"grad_outputs": scales.to(self.dtype)[:, None], "grad_features": gradient}
        return [
            self.run(programs, forward, features=features, outputs=outputs),
            self.chore(chores.copy, source=constants.view(graph.owned, 1), target=energies.view(graph.owned, 1)),
            self.chore(chores.add_energies, outputs=outputs, scales=scales, energies=energies),
            self.run(programs, _reverse_of(forward, filled=("features",)), features=features, **gradients),
        ]


class BlockActions:
    """One block. Its passes are `norm`, a fetch of `local` and `forward`; then `reverse`, a return and `norm_reverse`.

    Attributes:
        local: Its input after the norm, with the ghosts'.
        output: What the next block takes.
        grad_as_sender: The part of the gradient of `local` that edges add to their senders. It must start as zero.
        grad_features: The gradient of its input.
    """

    def __init__(self, shared: EscnActions, programs: BlockPrograms, features: Buffer, edge_values: Home) -> None:
        graph = shared.graph
        self._shared = shared
        self._programs = programs
        self._features = features
        self.local = shared.rows(len(graph.numbers))
        self._middle = shared.rows(graph.owned)  # the input plus the messages
        self.output = shared.rows(graph.owned)
        self.grad_as_sender = shared.rows(len(graph.numbers))
        self._grad_as_receiver = shared.rows(graph.owned)
        self.grad_features = shared.rows(graph.owned)
        self._sums = TileBuffer("sums", (ROWS, shared.spec.sums_width), dtype_name(shared.dtype))

        self._of_edges: dict[str, Rows] = {"sender_features": self.local, "receiver_features": self.local}
        for name, width in kept_widths(shared.spec).items():
            if edge_values is Home.ROW:
                self._of_edges[name] = graph.workspace.reserve((len(graph.vectors), width), shared.dtype)
            elif edge_values is Home.TILE:
                self._of_edges[name] = TileBuffer(name, (ROWS, graph.most_neighbours, width), dtype_name(shared.dtype))
        messages = edges.messages(shared.spec, programs.messages.tabulated)
        self._messages = _keeping(messages, edges.WORTH_KEEPING, edge_values)

    def norm(self) -> list[Action]:
        program = atoms.norm(self._shared.spec)
        return [self._shared.run(self._programs.norm, program, features=self._features, outputs=self.local)]

    def forward(self) -> list[Action]:
        shared = self._shared
        of_messages = self._programs.messages.programs
        return [
            shared.chore(chores.zero, target=self._sums),
            shared.chore(chores.copy, source=self._features, target=self._middle),
            shared.run(of_messages, self._messages, sums=self._sums, features=self._middle, **self._of_edges),
            shared.run(of_messages, atoms.convolved_sums(shared.spec), sums=self._sums, features=self._middle),
            shared.run(self._programs.update, atoms.update(shared.spec), features=self._middle, outputs=self.output),
        ]

    def reverse(self, grad_output: Buffer) -> list[Action]:
        shared = self._shared
        of_messages = self._programs.messages.programs
        update = _reverse_of(atoms.update(shared.spec), filled=("features",))
        convolved_sums = _reverse_of(atoms.convolved_sums(shared.spec), filled=("sums",))
        messages = _reverse_of(self._messages, summed=("vectors", "sender_features", "receiver_features"))
        gradients: dict[str, Rows] = {"grad_features": self.grad_features, "grad_sums": self._sums}
        grad_ends = {"grad_sender_features": self.grad_as_sender, "grad_receiver_features": self._grad_as_receiver}
        return [
            shared.run(self._programs.update, update, features=self._middle, grad_outputs=grad_output, **gradients),
            shared.run(of_messages, convolved_sums, **gradients),
            shared.chore(chores.zero, target=self._grad_as_receiver),
            shared.run(of_messages, messages, **self._of_edges, **gradients, **grad_ends),
        ]

    def norm_reverse(self) -> list[Action]:
        shared = self._shared
        program = _reverse_of(atoms.norm(shared.spec), summed=("features",))
        gradients: dict[str, Rows] = {"grad_outputs": self._grad_as_receiver, "grad_features": self.grad_features}
        return [
            shared.chore(chores.add, source=self.grad_as_sender, target=self._grad_as_receiver),
            shared.run(self._programs.norm, program, features=self._features, **gradients),
        ]
