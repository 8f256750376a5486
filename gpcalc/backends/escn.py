"""The forward and reverse passes of an eSCN network, as one part of a plan, for any back end.

A block keeps three rows for each atom. Its reverse pass computes the edges' values again, unless there is memory to
spare: keeping the first convolution's output, a few kB for each edge, saves a quarter of the block's time. The results
are the same to the last bit either way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from gpcalc.backends import escn_weights
from gpcalc.backends.balance import write_balance
from gpcalc.backends.base import Backend
from gpcalc.backends.escn_actions import BlockActions, BlockPrograms, EdgePrograms, EscnActions, kept_widths
from gpcalc.backends.escn_tables import RadialTable, tabulate
from gpcalc.backends.plan import Action, Array, Buffer, Tiling
from gpcalc.backends.writer import PlanWriter
from gpcalc.kernels.programs.stages import Home
from gpcalc.kernels.signature import dtype_name
from gpcalc.nn.escn.stack import EscnStack

ROWS_OF_A_BLOCK = 3  # that it keeps for each atom
ROWS_IN_USE = 6  # beside those, in the reverse pass: gradients, and the rows that are being exchanged
_SHARE_FOR_EDGES = 0.25  # of the memory that is free beyond the atoms' rows
_ATOMS_WORTH_A_TABLE = 8  # for each pair of elements; tables then take about as long to make as they save in one step
_BYTES_OF_TABLES = 160 * 2**20  # for all blocks together


class _Packed(NamedTuple):
    """The large weights, as the back end's programs want them."""

    made_for: tuple  # the versions of the weights, and the elements that are tabulated
    embedding: EdgePrograms
    blocks: list[tuple]  # each one's `BlockPrograms` but for its first norm


class PlannedEscn:
    """The packed weights of an `EscnStack`. A plan holds for the weights and conditions that it was written with."""

    def __init__(self, stack: EscnStack, backend: Backend) -> None:
        self._stack = stack
        self._backend = backend
        self._dtype = dtype_name(stack.elements.dtype)
        self._readout = backend.programs(escn_weights.readout_weights(stack), self._dtype)
        self._packed: _Packed | None = None

    def write(self, writer: PlanWriter, energies: Array, grad_vectors: Array) -> None:
        """Fill `energies`, which is [owned] in float64, and add their sum's gradient to `grad_vectors`."""
        stack = self._stack
        owned = range(writer.graph.owned)
        packed = self._pack(writer)
        actions = EscnActions(stack, writer, grad_vectors)

        features = actions.rows(len(owned))
        writer.plan.sweep(owned, actions.embed(packed.embedding, features), Tiling.EDGES)
        blocks = []
        for block, others, home in zip(stack.blocks, packed.blocks, self._homes_of_edge_values(writer), strict=True):
            norm = escn_weights.norm_weights(block.first_norm, stack.conditions.embedding)
            programs = BlockPrograms(self._backend.programs(norm, self._dtype), *others)
            blocks.append(BlockActions(actions, programs, features, home))
            features = blocks[-1].output

        gradient = actions.rows(len(owned))
        readout = actions.read_out(self._readout, features, energies, gradient)
        last = None if stack.balances else blocks.pop()
        for block_actions in blocks:
            _forward(writer, block_actions)
            if stack.balances:
                write_balance(writer, block_actions.output, stack.conditions.is_balanced, stack.conditions.totals)
        if last is None:
            writer.sweep_owned(readout)
        else:
            gradient = _there_and_back(writer, last, readout, gradient)
        for block_actions in reversed(blocks):
            if stack.balances:
                write_balance(writer, gradient, stack.conditions.is_balanced, torch.zeros_like(stack.conditions.totals))
            gradient = _reverse(writer, block_actions, gradient)
        writer.plan.sweep(owned, actions.embed_reverse(packed.embedding, gradient), Tiling.EDGES)

    def _homes_of_edge_values(self, writer: PlanWriter) -> list[Home]:
        """For each block, where its reverse pass finds them. In scratch memory it must compute them again."""
        graph = writer.graph
        blocks = len(list(self._stack.blocks))
        real_bytes = graph.vectors.dtype.itemsize
        for_atoms = len(graph.numbers) * self._stack.spec.width * (ROWS_OF_A_BLOCK * blocks + ROWS_IN_USE) * real_bytes
        for_each = len(graph.vectors) * sum(kept_widths(self._stack.spec).values()) * real_bytes
        fitting = int(_SHARE_FOR_EDGES * (graph.workspace.free_memory() - for_atoms)) // max(for_each, 1)
        keeping = min(fitting, blocks // 2)  # each costs UMA-S 0.5 MB per atom, and saves it a tenth of its time
        homes = [Home.ROW if index < keeping else Home.SCRATCH for index in range(blocks)]
        return homes if self._stack.balances else [*homes[:-1], Home.TILE]

    def _pack(self, writer: PlanWriter) -> _Packed:
        """The weights are packed again only if the experts have been merged anew, or other tables are wanted."""
        stack = self._stack
        elements = self._elements_to_tabulate(writer.graph.composition)
        wanted = ([weight._version for weight in stack.parameters()], elements)
        if self._packed is not None and self._packed.made_for == wanted:
            return self._packed
        self._packed = None  # so that the old and the new are not held together

        def table_of(radial: nn.Sequential) -> RadialTable | None:
            writer.graph.workspace.meter.tick()
            budget = _BYTES_OF_TABLES // len(list(stack.blocks))
            return tabulate(stack.encoder, radial, elements, budget) if elements else None

        programs = self._backend.programs
        table = table_of(stack.embedding.radial)
        embedding = EdgePrograms(programs(escn_weights.embedding_weights(stack, table), self._dtype), table is not None)
        blocks = []
        for block in stack.blocks:
            table = table_of(block.messages.radial)
            weights = escn_weights.message_weights(stack.encoder, block.messages, table)
            messages = EdgePrograms(programs(weights, self._dtype), table is not None)
            blocks.append((messages, programs(escn_weights.update_weights(block), self._dtype)))
        self._packed = _Packed(wanted, embedding, blocks)
        return self._packed

    def _elements_to_tabulate(self, composition: dict[int, int]) -> list[int]:
        """All or none. That depends on the whole structure alone, so that all ranks and restarts agree."""
        is_worth_it = sum(composition.values()) >= _ATOMS_WORTH_A_TABLE * len(composition) ** 2
        is_exact_enough = self._dtype == "float32"
        return sorted(composition) if self._backend.programs_read_tables and is_exact_enough and is_worth_it else []


def _forward(writer: PlanWriter, block: BlockActions) -> None:
    writer.sweep_owned(block.norm())
    writer.sweep_while_fetching(block.local, block.forward(), Tiling.EDGES)


def _reverse(writer: PlanWriter, block: BlockActions, grad_output: Buffer) -> Buffer:
    """Return the gradient of the block's input."""
    writer.zero(block.grad_as_sender)
    writer.sweep_while_returning(block.grad_as_sender, block.reverse(grad_output), Tiling.EDGES)
    writer.sweep_owned(block.norm_reverse())
    return block.grad_features


def _there_and_back(writer: PlanWriter, block: BlockActions, readout: Sequence[Action], grad_output: Buffer) -> Buffer:
    """Both passes of the last block, and the readout between them, tile by tile. Return the gradient of its input.

    The edges' values then last for one tile, and are never computed again. Balanced channels forbid this, since the
    readout must wait for their sums over all atoms. Half of the interior hides each of the two exchanges.
    """
    half = writer.graph.halo.plan.interior // 2
    actions = [*block.forward(), *readout, *block.reverse(grad_output)]
    writer.sweep_owned(block.norm())
    wait_for_ghosts = writer.start_fetch(block.local)
    writer.zero(block.grad_as_sender)
    writer.plan.sweep(range(half), actions, Tiling.EDGES)
    wait_for_ghosts()
    writer.sweep_while_returning(block.grad_as_sender, actions, Tiling.EDGES, done=half)
    writer.sweep_owned(block.norm_reverse())
    return block.grad_features
