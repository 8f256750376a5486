"""Every version of attention against a dense float64 formula."""

import itertools

import numpy as np
import pytest
import torch

from gpcalc import InputError
from gpcalc.nn import Float8, NeighbourAttention, attend, attend_float8
from tests.graphs import LargestTensor, graph_of

ROWS = {"few": [0, 1, 2, 7, 0, 33, 1], "thousands": [3, 0, 4099, 1, 2000], "many": [*range(12)] * 9, "none": [0, 0]}
QUICK = [
    (3, 5, 7, "few", 1),
    (1, 1, 1, "many", 1),
    (4, 16, 16, "thousands", 1),
    (9, 19, 8, "few", 1e3),
    (2, 3, 3, "none", 1),
]
HEADS = [(1, 1, 2), (1, 64, 24), (3, 13, 33), (8, 16, 16), (17, 1, 2), (17, 9, 5)]  # with the key and value widths
FULL = [  # every pair of two of the three factors
    (*heads, rows, (1, 30, 1e4)[(first + second) % 3])
    for (first, heads), (second, rows) in itertools.product(enumerate(HEADS), enumerate(ROWS))
]
SHAPES = [*QUICK, *(pytest.param(*shape, marks=pytest.mark.slow) for shape in FULL)]
NAMES = "output", "query", "key", "value", "bias", "envelope"


def case(heads, key_width, value_width, rows, sharpness, dtype=torch.float64):
    """Query, key, value, bias, envelope and the output's adjoint, all exact in `dtype`; and a maker of graphs."""
    torch.manual_seed(0)
    degrees = ROWS[rows]
    atoms, edges = len(degrees), sum(degrees)
    query, key, value, adjoint = (
        torch.randn(atoms, heads, n) for n in (key_width, key_width, value_width, value_width)
    )
    envelope = torch.rand(edges) * (torch.rand(edges) > 0.1)
    # Huge logits, some of which stay close enough to compete.
    bias = torch.randn(edges, heads) + sharpness * torch.randint(-2, 2, (edges, heads)) * (sharpness > 1)
    tensors = [x.to(dtype) for x in (query * min(sharpness, 30) ** 0.5, key, value, bias, envelope, adjoint)]
    senders = torch.randint(atoms, (edges,))
    return tensors, lambda fused=True, threads=1: graph_of(degrees, senders, fused=fused, threads=threads)


def dense(query, key, value, graph, bias, envelope):
    """One softmax over a [receivers, edges, heads] table, masked. It is also plain torch at the inputs' dtype."""
    present = (graph.receivers == torch.arange(len(query))[:, None]) & (envelope > 0)
    logits = torch.einsum("rhc,ehc->reh", query, key[graph.senders]) / query.shape[2] ** 0.5 + bias
    logits = logits + envelope.masked_fill(envelope == 0, 1).log()[:, None]
    weights = logits.masked_fill(~present[:, :, None], torch.finfo(query.dtype).min).softmax(dim=1)
    return torch.einsum("reh,ehc->rhc", weights * (present * envelope)[:, :, None], value[graph.senders])


def output_and_gradients(function, tensors, graph):
    *inputs, adjoint = tensors
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves[:3], graph, bias=leaves[3], envelope=leaves[4])
    return [output.detach(), *torch.autograd.grad(output, leaves, adjoint, materialize_grads=True)]


def assert_accurate(found, tensors, graph):
    def error(values, exact):
        return float((values.double() - exact).norm() / exact.norm().clamp(min=1e-30))

    expected = output_and_gradients(dense, [tensor.double() for tensor in tensors], graph)
    ordinary = output_and_gradients(dense, tensors, graph)
    for name, values, exact, peer in zip(NAMES, found, expected, ordinary, strict=True):
        assert values.dtype == peer.dtype and values.shape == exact.shape
        bar = 1e-10 if values.dtype == torch.float64 else max(5e-5, 2 * error(peer, exact))
        assert error(values, exact) <= bar, name


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "key_width", "value_width", "rows", "sharpness"), SHAPES)
def test_against_dense(heads, key_width, value_width, rows, sharpness, dtype):
    tensors, graph = case(heads, key_width, value_width, rows, sharpness, dtype)
    for version in (graph(fused=False), graph(), graph(threads=3)):
        assert_accurate(output_and_gradients(attend, tensors, version), tensors, graph())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("heads", "key_width", "value_width", "rows", "sharpness"), SHAPES)
def test_float8_against_dense(heads, key_width, value_width, rows, sharpness, dtype):
    (*inputs, bias, envelope, adjoint), graph = case(heads, key_width, value_width, rows, sharpness, torch.float32)
    *stored, adjoint = (Float8.quantise(tensor, dtype) for tensor in (*inputs, adjoint))
    tensors = [*(item.widen() for item in stored), bias, envelope, adjoint.widen()]
    for fused in (False, True):
        output, backward = attend_float8(*stored, graph(fused), bias=bias, envelope=envelope)
        *gradients, largest = backward(adjoint)
        assert_accurate([output, *gradients], tensors, graph())
        assert largest == tuple(float(gradient.abs().max()) for gradient in gradients[:3])

        narrow = backward(adjoint, largest=[size / 2 for size in largest])
        assert narrow.largest == largest
        for found, wide, size in zip(narrow, gradients[:3], largest, strict=False):
            assert found.data.dtype == torch.float8_e5m2  # two bits of mantissa
            torch.testing.assert_close(found.widen(), wide.clamp(-size / 2, size / 2), rtol=0.126, atol=size * 1e-9)


def test_second_derivatives_of_the_fused_version():
    (query, key, value, bias, envelope, _), graph = case(2, 2, 1, "few", 1)
    leaves = [tensor.requires_grad_() for tensor in (query, key, value, bias, envelope + 0.1)]
    assert torch.autograd.gradgradcheck(
        lambda q, k, v, b, e: attend(q, k, v, graph(), bias=b, envelope=e), leaves, fast_mode=True
    )


def test_the_fused_version_makes_nothing_of_edges_times_width():
    tensors, graph = case(4, 16, 16, "thousands", 1, torch.float32)
    for fused, expected in ((True, 4), (False, 4 * 16)):
        with LargestTensor() as largest:
            output_and_gradients(attend, tensors, graph(fused))
        assert largest.elements == expected * sum(ROWS["thousands"])


def test_narrow_inputs_are_kept_narrow():
    (*inputs, _, _, _), graph = case(4, 16, 16, "many", 1, torch.bfloat16)
    saved = attend(*(tensor.requires_grad_() for tensor in inputs), graph()).grad_fn.saved_tensors
    assert [tensor.dtype for tensor in saved[:2]] == [torch.bfloat16] * 2
    assert [tensor.shape[-1] for tensor in saved[2:]] == [4] * 3


@pytest.mark.parametrize("fused", [True, False])
def test_dropout(fused):
    """With one-hot values and equal logits, the output shows each edge's weight."""
    atoms, heads = 60, 3
    graph = graph_of([atoms] * atoms, np.tile(np.arange(atoms), atoms), fused=fused)
    query, value = torch.zeros(atoms, heads, 1), torch.eye(atoms)[:, None].expand(-1, heads, -1)
    first, again, other = (attend(query, query, value, graph, dropout=0.25, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first[first > 0], torch.full_like(first[first > 0], 1 / atoms / 0.75))
    assert torch.equal(first, again)
    assert (first > 0).float().mean() == pytest.approx(0.75, abs=0.02)
    for independent in (other, first.roll(1, dims=1), first.transpose(0, 2)):
        assert (first * independent > 0).float().mean() == pytest.approx(0.75**2, abs=0.02)


def test_the_layer_drops_afresh_and_only_in_training():
    torch.manual_seed(0)
    layer, rows, graph = NeighbourAttention(6, 3, dropout=0.5), torch.randn(7, 6), case(1, 1, 1, "few", 1)[1]()
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    first = layer(rows, graph)
    assert not torch.equal(first, layer(rows, graph))
    layer.load_state_dict(state)
    assert torch.equal(first, layer(rows, graph))
    assert torch.equal(layer.eval()(rows, graph), layer(rows, graph))


def test_a_nan_is_not_hidden():
    (query, key, value, bias, *_), graph = case(3, 5, 7, "few", 1, torch.float32)
    bias[3, 1] = torch.nan
    for fused in (True, False):
        assert attend(query, key, value, graph(fused), bias=bias).isnan().any(dim=2).nonzero().tolist() == [[3, 1]]


def test_bad_input():
    (query, key, value, bias, envelope, _), graph = case(3, 5, 7, "few", 1)
    for inputs, options, message in [
        ((query[1:], key[1:], value[1:]), {}, "7 owned atoms"),
        ((query, value, value), {}, "one width for query and key"),
        ((query, key, value[:, :2]), {}, "heads"),
        ((query, key, value.float()), {}, "one dtype"),
        ((query, key, value), {"bias": bias.T}, r"bias must have shape \(44, 3\)"),
        ((query, key, value), {"envelope": envelope[1:]}, "envelope must"),
        ((query, key, value), {"dropout": 0.1}, "needs a seed"),
        ((query, key, value), {"dropout": 1, "seed": 0}, "below 1"),
    ]:
        with pytest.raises(InputError, match=message):
            attend(*inputs, graph(), **options)
    with pytest.raises(InputError, match="must each be a Float8"):
        attend_float8(query, key, value, graph())
    with pytest.raises(InputError, match="heads must divide"):
        NeighbourAttention(10, 3)
