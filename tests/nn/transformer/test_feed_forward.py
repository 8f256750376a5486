"""The tiled feed-forward layer against its untiled formula."""

import copy
import math

import pytest
import torch

from gpcalc import InputError
from gpcalc.nn import FeedForward
from tests.graphs import LargestTensor

FORMULAS = {
    "swiglu": lambda h: torch.nn.functional.silu(h[:, : h.shape[1] // 2]) * h[:, h.shape[1] // 2 :],
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "quick_gelu": lambda h: h * torch.sigmoid(1.702 * h),
}


def untiled(layer, rows):
    return layer.down(FORMULAS[layer.activation](layer.up(rows)))


def output_and_gradients(function, layer, rows, adjoint):
    output = function(layer, rows := rows.clone().requires_grad_())
    return [output.detach(), *torch.autograd.grad(output, [rows, *layer.parameters()], adjoint)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [0, 1, 64, 203])
@pytest.mark.parametrize("activation", FORMULAS)
def test_no_further_from_float64_than_twice_plain_torch(activation, count, dtype):
    torch.manual_seed(0)
    layer = FeedForward(69, 157, activation, bias=count != 64, tile=64).to(dtype)
    rows, adjoint = torch.randn(2, count, 69).to(dtype)
    expected = output_and_gradients(untiled, copy.deepcopy(layer).double(), rows.double(), adjoint.double())
    found, ordinary = (output_and_gradients(f, layer, rows, adjoint) for f in (FeedForward.forward, untiled))
    for values, peer, exact in zip(found, ordinary, expected, strict=True):
        assert values.dtype == dtype and values.shape == exact.shape
        assert (values - exact).norm() <= 2 * (peer - exact).norm()


def test_gelu_is_exact():
    layer = FeedForward(1, 1, "gelu").double()
    for parameter in layer.parameters():
        torch.nn.init.ones_(parameter)
    assert layer(torch.tensor([2.0]).double()).item() == pytest.approx(1 + math.erf(math.sqrt(2)), abs=1e-14)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("activation", FORMULAS)
def test_higher_derivatives_are_right_and_tiled(activation, frozen):
    torch.manual_seed(0)
    layer, rows = FeedForward(3, 40, activation, bias=True, tile=16).double(), torch.randn(301, 3).double()
    layer.requires_grad_(not frozen)

    def third_order(function):
        leaves = [rows.clone().requires_grad_(), *([] if frozen else layer.parameters())]
        value = function(layer, leaves[0]).sin().sum()
        for _ in range(2):
            value = sum(slope.square().sum() for slope in torch.autograd.grad(value, leaves, create_graph=True))
        return torch.autograd.grad(value, leaves)

    with LargestTensor() as largest:
        found = third_order(FeedForward.forward)
    torch.testing.assert_close(found, third_order(untiled), rtol=1e-9, atol=1e-9)
    assert largest.elements <= 16 * 2 * 40


def test_leading_dimensions_and_bad_input():
    torch.manual_seed(0)
    layer, rows = FeedForward(4, 9, tile=5), torch.randn(4, 3, 4).transpose(0, 1)
    torch.testing.assert_close(layer(rows).flatten(0, 1), untiled(layer, rows.flatten(0, 1)))
    with pytest.raises(InputError, match=r"shape \[..., 4\]"):
        layer(torch.zeros(4, 2))
    with pytest.raises(InputError, match="swiglu, relu, gelu, quick_gelu"):
        FeedForward(4, 9, "tanh")
    with pytest.raises(InputError, match="tile"):
        FeedForward(4, 9, tile=0)
