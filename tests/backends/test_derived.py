"""A new node operation needs nothing but its plain definition, wherever it stands in a fused block."""

import pytest
import torch

from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.operation import NodeOperation
from tests.backends.cpu.test_fused import assert_fused_equals_plain, linear, matrix, product_block, random_block


class Wobble(NodeOperation):
    """It uses a weight, the atomic numbers and the multipliers, and no back end has heard of it."""

    def __init__(self, input_width, output_width):
        super().__init__(input_width, output_width)
        self.weight = torch.nn.Parameter(matrix(input_width, output_width))

    def forward(self, rows, atoms):
        return torch.asinh(rows @ self.weight) * ((1 + atoms.multipliers) / (1 + atoms.numbers / 30))[:, None]


class DoubledGate(Gate):
    def forward(self, rows, atoms):
        return 2 * super().forward(rows, atoms)


def block_with_new_operations():
    """They come first and last in both sequences, on both sides of operations that have kernels."""
    block = product_block(5)
    contraction, mixing = block.update
    entry = [Wobble(7, 20), linear(mixing.spec.outputs, mixing.spec.outputs), Wobble(20, 20)]
    update = [Wobble(20, 20), contraction, mixing, Wobble(20, 20)]
    block = Interaction(entry, block.before, block.convolution, block.radial, block.after, block.skip, update)
    block.table_limits = TableLimits(strictness=30)  # so many nonlinearities magnify the error of the tables
    return block.requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["32", "64"])
def test_new_operations_against_plain(dtype):
    assert_fused_equals_plain(block_with_new_operations, dtype)


def test_a_subclass_does_not_get_its_parents_kernel():
    def make_block():
        block = random_block(37, 1, 19)
        norm, gate = block.entry
        entry = [norm, DoubledGate(gate.spec)]
        return Interaction(entry, block.before, block.convolution, block.radial, block.after, block.skip)

    assert_fused_equals_plain(lambda: make_block().requires_grad_(False), torch.float64)
