"""Single layers on Triton kernels. test_kernels.py runs this file in a process of its own, with TRITON_INTERPRET=1."""

import pytest
import torch

from gpcalc.backends.gpu import selfcheck as checked
from gpcalc.kernels.gpu import compiler, source
from gpcalc.kernels.gpu.contraction import generate_contraction
from gpcalc.kernels.signature import SignatureError
from gpcalc.nn import attend
from tests.backends.cpu.test_fused import block_with_residual, product_block, random_block, run
from tests.backends.test_derived import block_with_new_operations
from tests.nn.transformer.test_attention import assert_accurate, case, output_and_gradients

DEGREES = [0, 1, 2, 0, 2] * 14  # more receivers than a program takes


def assert_block_matches(make_block, degrees=DEGREES):
    expected = run(make_block(), torch.float64, fused=False, degrees=degrees)
    for found, exact in zip(run(make_block(), torch.float64, fused=True, degrees=degrees), expected, strict=True):
        assert (found - exact).abs().max() < 4e-7 * exact.abs().max()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    compiler.load_kernel.cache_clear()
    monkeypatch.setattr(checked, "_verdicts", {})


@pytest.mark.filterwarnings("error::UserWarning")
def test_awkward_channels_with_maps_by_element():
    assert_block_matches(lambda: random_block(37, 1, 19))


@pytest.mark.filterwarnings("error::UserWarning")
def test_operations_that_have_only_a_plain_definition():
    assert_block_matches(block_with_new_operations, degrees=[1, 0, 2, 0, 1])


def test_a_kernel_checks_its_arguments():
    contraction, _ = product_block(5).update
    kernel = compiler.load_kernel(generate_contraction, "float64", contraction.spec)
    rows, numbers = torch.zeros(3, 20, dtype=torch.float64), torch.zeros(3, dtype=torch.int64)
    good = {"slots": contraction.slots, "coefficients": contraction.basis @ contraction.weights, "numbers": numbers}
    good |= {"inputs": rows, "multipliers": torch.ones(3, dtype=torch.float64), "outputs": rows.clone()}
    kernel(3, **good)
    for count, wrong, message in [
        (3, {"numbers": rows, "inputs": numbers}, "needs numbers in int64, but got float64"),
        (3, {"outputs": rows.to("meta")}, "on one device, not on cpu and meta"),
        (4, {}, "an array has only 3"),
    ]:
        with pytest.raises(SignatureError, match=message):
            kernel(count, **good | wrong)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("channels", [5, 33])
def test_in_the_shapes_that_a_gpu_gets(monkeypatch, channels):
    """A warp takes four receivers with few channels, and with many a row has several programs. Tiles are tiny."""
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr("gpcalc.backends.gpu.sweeps.TILE", 3)
    assert_block_matches(lambda: product_block(channels), degrees=[1, 0, 2, 0, 1])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("channels", [3, 64])
def test_receivers_with_few_edges_and_with_many(monkeypatch, channels):
    """With 3 channels the receivers share a warp, and with 64 each has one, whose threads take two channels."""
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    assert_block_matches(lambda: product_block(channels), degrees=[0, 1, 32, 33, 101])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("channels", [3, 32])
def test_edges_that_are_shared_among_programs(monkeypatch, channels):
    """Some parts get no edge, and others several."""
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr("gpcalc.backends.gpu.convolution._parts_for", lambda receivers: 3)
    assert_block_matches(lambda: product_block(channels), degrees=[0, 1, 7])


@pytest.mark.filterwarnings("error::UserWarning")
def test_attention_with_few_edges_and_with_many(monkeypatch):
    """Its own check compares it with the plain form, here with a GPU's numbers of edges."""
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr(checked, "interpreting", lambda: False)
    assert {0, 1, 32, 33} < set(checked.trial_degrees()) and max(checked.trial_degrees()) > 100
    tensors, graph = case(2, 3, 3, "few", 1)
    output_and_gradients(attend, tensors, graph())
    assert list(checked._verdicts.values()) == [True]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_residual_and_computed_radial_weights_in_those_shapes(monkeypatch):
    """One part of the tile has no edge."""
    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr("gpcalc.backends.gpu.convolution._COMPUTED_TILE", 2)
    assert_block_matches(lambda: block_with_residual(5), degrees=[0, 1, 0, 0, 2, 1])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 19, 8, "few", 1e3), (2, 3, 3, "none", 1)], ids=str)
def test_attention_against_dense(shape, dtype):
    tensors, graph = case(*shape, dtype)
    assert_accurate(output_and_gradients(attend, tensors, graph()), tensors, graph())


@pytest.mark.parametrize(
    ("mistake", "message"), [("* 1.01", "differs from the plain one"), ("+ nonsense", "cannot be compiled or run")]
)
def test_a_faulty_kernel_warns_and_the_plain_one_takes_over(monkeypatch, mistake, message):
    add = source.Source.add_atomically
    monkeypatch.setattr(source.Source, "add_atomically", lambda s, at, x, mask: add(s, at, f"{x} {mistake}", mask))
    tensors, graph = case(3, 5, 7, "few", 1)
    with pytest.warns(UserWarning, match=message) as caught:
        assert_block_matches(lambda: product_block(5))
        assert_accurate(output_and_gradients(attend, tensors, graph()), tensors, graph())
    assert [str(warning.message).split()[2] for warning in caught] == ["convolution", "contraction", "attention"]


def test_faulty_node_kernels_give_way_to_plain_forms_in_small_tiles(monkeypatch):
    store = source.Source.store
    monkeypatch.setattr(source.Source, "store", lambda s, at, x, mask: store(s, at, f"{x} * 1.01", mask))
    monkeypatch.setattr("gpcalc.backends.gpu.sweeps._PLAIN_TILE", 2)
    with pytest.warns(UserWarning, match="differs from the plain one") as caught:
        assert_block_matches(lambda: random_block(3, 1, 1), degrees=[1, 0, 1, 0, 1])
    assert {str(warning.message).split()[2] for warning in caught} >= {"norm", "gate", "linear"}
