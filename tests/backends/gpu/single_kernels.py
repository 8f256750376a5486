"""The kernels of node operations and chores, each against its plain definition, in the shapes that a GPU gets.

test_kernels.py runs this file on the interpreter.
"""

import pytest
import torch

from gpcalc.backends import chores
from gpcalc.backends.base import AtomArrays, GraphArrays
from gpcalc.backends.gpu import chores as gpu_chores
from gpcalc.backends.gpu import selfcheck
from gpcalc.backends.gpu.backend import GpuBackend
from gpcalc.backends.gpu.sweeps import GpuTile, bind_code
from gpcalc.kernels.gpu import compiler, source
from gpcalc.kernels.irreps import parse_irreps
from gpcalc.kernels.ops.gate import _FUNCTIONS, Activation, GateGroup, GateSpec
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.norm import Norm
from gpcalc.nn.equivariant.operation import AtomValues
from tests.backends.cpu.test_fused import linear, matrix, product_block

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as when a kernel fails its check
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["32", "64"])
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}
DEGREES = [0, 1, 31, 32, 33, 0, 101, *[2] * 30]  # more atoms, and more edges of one, than a warp has lanes


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    compiler.load_kernel.cache_clear()
    torch.manual_seed(0)


def run(action, rows):
    for launch in bind_code(action.code, GpuTile(rows, buffers={}), action.arrays):
        launch()


def assert_operation_matches(operation, fused, dtype, count, adds=False, extremes=()):
    """On a tile in the middle of the arrays, whose other rows must stay as they are."""
    tile = slice(1, count + 1)
    numbers = torch.randint(1, 100, (count + 2,))
    inputs, grad_inputs = torch.randn(2, count + 2, operation.input_width, dtype=dtype)
    outputs, grad_outputs = torch.randn(2, count + 2, operation.output_width, dtype=dtype)
    multipliers, grad_multipliers = torch.randn(2, count + 2, dtype=dtype)
    inputs[1, : len(extremes)] = torch.tensor(extremes)

    leaves = [array[tile].clone().requires_grad_() for array in (inputs, multipliers)]
    exact = operation(leaves[0], AtomValues(numbers[tile], leaves[1]))
    gradients = torch.autograd.grad(exact, leaves, grad_outputs[tile], materialize_grads=True)
    found = [outputs, grad_inputs, grad_multipliers]
    expected = [array.clone() for array in found]
    for array, values, added in zip(expected, [exact.detach(), *gradients], [adds, adds, True], strict=True):
        array[tile] = values + added * array[tile]

    graph = GraphArrays._make([None] * len(GraphArrays._fields))._replace(numbers=numbers)
    atoms = AtomArrays(graph, multipliers, grad_multipliers)
    run(fused.forward(atoms, inputs, outputs), tile)
    run(fused.reverse(atoms, inputs, grad_outputs, grad_inputs), tile)
    torch.testing.assert_close(found, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def assert_kernels_match(operation, dtype, count, extremes=()):
    operation = operation.to(dtype)
    fused = GpuBackend().operation(operation, str(dtype).removeprefix("torch."))
    assert_operation_matches(operation, fused, dtype, count, extremes=extremes)


@DTYPES
@pytest.mark.parametrize("name", _FUNCTIONS)
def test_each_activation_of_a_gate(name, dtype):
    """The scalars need two programs for a row, and the vectors part of one."""
    groups = GateGroup(Activation(name, 1.3), 0, None), GateGroup(Activation(name, 0.7), 35, 38)
    gate = Gate(GateSpec(parse_irreps("38x0e+3x1o"), parse_irreps("35x0e+3x1o"), groups))
    assert_kernels_match(gate, dtype, count=2, extremes=[200, -200, 1e-3])


@DTYPES
@pytest.mark.parametrize("row_width", [3, 70])
def test_the_norm(row_width, dtype):
    assert_kernels_match(Norm(matrix(1, row_width)[0].abs() / 10, matrix(1, row_width)[0]), dtype, count=9)


@DTYPES
def test_the_contraction_with_its_multipliers(dtype):
    contraction, _ = product_block(33).update
    assert_kernels_match(contraction, dtype, count=2)


@DTYPES
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("by_element", [False, True])
def test_linear_maps(by_element, adds, dtype):
    """Elements end inside programs, a block has two strips, and each side has a block that nothing feeds."""
    operation = linear(parse_irreps("19x0e+1x2e+3x1o"), parse_irreps("70x0e+5x1o+1x0o"), extras=by_element)
    operation.bias = torch.nn.Parameter(matrix(1, 70)[0])
    operation = operation.to(dtype)
    fused = GpuBackend().linear(operation, add_to_outputs=adds, add_to_gradient=adds)
    assert_operation_matches(operation, fused, dtype, count=70, adds=adds)


def chore_arguments(chore, dtype):
    """Its constants, and random arrays."""
    real_where_edges = dict.fromkeys(["vectors", "grad_vectors"], dtype)
    narrow = dict.fromkeys(["skin_sites", "site_atoms", "site_numbers", "senders", "sender_numbers"], torch.int32)
    names = chore.__code__.co_varnames[1 : chore.__code__.co_argcount]
    values = gpu_chores._made_up_arrays(DEGREES)
    dtypes = real_where_edges | narrow
    arrays = {name: torch.tensor(values[name], dtype=dtypes.get(name)) for name in names if name != "power"}
    return [5] * ("power" in names), arrays


def assert_chore_matches(chore, dtype):
    rows = slice(2 if chore is chores.repel else 0, len(DEGREES))  # the others take all rows at once
    constants, found = chore_arguments(chore, dtype)
    _, expected = chore_arguments(chore, dtype)
    run(GpuBackend().chore("other", chore, *constants, **found), rows)
    chore(GpuTile(rows, buffers={}), *constants, **expected)
    torch.testing.assert_close(found, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    assert any(not torch.equal(array, expected[name]) for name, array in chore_arguments(chore, dtype)[1].items())


@DTYPES
@pytest.mark.parametrize("chore", gpu_chores._FUSED, ids=lambda chore: chore.__name__)
def test_each_chore(chore, dtype):
    assert_chore_matches(chore, dtype)


@pytest.mark.parametrize("chore", gpu_chores._FUSED, ids=lambda chore: chore.__name__)
def test_a_faulty_chore_warns_and_the_plain_one_takes_over(monkeypatch, chore):
    for name in ("store", "add_atomically"):
        write = getattr(source.Source, name)
        monkeypatch.setattr(source.Source, name, lambda s, at, x, mask, w=write: w(s, at, f"({x}) * 0", mask))
    with pytest.warns(UserWarning, match=f"the fused {chore.__name__} kernel differs from the plain one"):
        assert_chore_matches(chore, torch.float64)
