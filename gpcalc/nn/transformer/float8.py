"""Attention on scaled float8 inputs. Autograd has no place for a gradient's scale, so the backward pass is explicit."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.graph.graph import Graph
from gpcalc.nn.transformer.attention import check_shapes, fused_attention
from gpcalc.nn.transformer.edge_terms import edge_terms
from gpcalc.nn.transformer.plain_attention import plain_attention

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)


class Float8(NamedTuple):
    """Stands for `data × scale`."""

    data: Tensor
    scale: float

    @classmethod
    def quantise(cls, values: Tensor, dtype: torch.dtype = _FORMATS[0], largest: float | None = None) -> "Float8":
        """Magnitudes up to `largest`, by default the largest present, fill the format's range. Others saturate."""
        if dtype not in _FORMATS:
            raise InputError(f"dtype must be {_FORMATS[0]} or {_FORMATS[1]}, but is {dtype}")
        largest = _largest(values) if largest is None else float(largest)
        if not 0 <= largest < math.inf:
            raise InputError(f"the largest magnitude must be finite and not negative, but is {largest}")
        limit = torch.finfo(dtype).max
        scale = largest / limit or 1.0
        return cls((values.detach().float() / scale).clamp(-limit, limit).to(dtype), scale)

    def widen(self) -> Tensor:
        """The values, in float32."""
        return self.data.float() * self.scale


class Float8Gradients(NamedTuple):
    query: Tensor | Float8
    key: Tensor | Float8
    value: Tensor | Float8
    bias: Tensor | None
    envelope: Tensor | None
    largest: tuple[float, ...]  # magnitudes of the first three over all ranks, before any rounding to float8


def _largest(values: Tensor) -> float:
    return float(values.detach().abs().max()) if values.numel() else 0.0


def attend_float8(
    query: Float8,
    key: Float8,
    value: Float8,
    graph: Graph,
    *,
    bias: Tensor | None = None,
    envelope: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[Tensor, Callable[..., Float8Gradients]]:
    """`attend`'s output in float32, and `backward(adjoint, largest=None)`. Every rank must call both.

    Given `largest` from an earlier pass, `backward` returns the first three gradients as float8 (e5m2) at the
    scales that it implies. Otherwise they are float32.
    """
    if not all(isinstance(item, Float8) and item.data.dtype in _FORMATS for item in (query, key, value)):
        raise InputError("query, key and value must each be a Float8, such as Float8.quantise makes")
    check_shapes(query.data, key.data, value.data, graph)
    width, halo = key.data.shape[2], graph.halo
    leaves = [None if item is None else item.detach().float().requires_grad_() for item in (bias, envelope)]
    with torch.enable_grad():
        terms = edge_terms(graph, query.data[:0].float(), leaves[0], leaves[1], dropout, seed)
    # Each row travels with its scales, so that ranks need not agree on them.
    stored = halo.extend(torch.cat([item.data.detach().view(torch.uint8) for item in (key, value)], dim=2))
    scales = halo.extend(
        torch.tensor([key.scale, value.scale], dtype=torch.float32).to(stored.device).repeat(graph.owned, 1)
    )

    def inputs() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        parts = zip(stored.tensor_split([width], dim=2), (key, value), scales.T[:, :, None, None], strict=True)
        pairs = torch.cat([part.view(item.data.dtype).float() * scale for part, item, scale in parts], dim=2)
        return query.widen().detach(), pairs, terms[0].detach(), terms[1].detach()

    def plain(query: Tensor, pairs: Tensor, offsets: Tensor, gains: Tensor) -> Tensor:
        return plain_attention(query, pairs, offsets, gains, graph.senders, graph.receivers)

    fused = graph.workspace.fused
    output, statistics = fused_attention(*inputs(), graph=graph).forward() if fused else (plain(*inputs()), None)

    def backward(adjoint: Tensor | Float8, largest: Sequence[float] | None = None) -> Float8Gradients:
        wide = adjoint.widen() if isinstance(adjoint, Float8) else adjoint.detach().float()
        if wide.shape != value.data.shape:
            raise InputError(f"adjoint must have shape {tuple(value.data.shape)}, but has {tuple(wide.shape)}")
        if statistics is None:
            reverse = torch.func.vjp(plain, *inputs())[1]
            by_query, by_pairs, *by_terms = reverse(wide)
        else:
            by_query, by_pairs, *by_terms = fused_attention(*inputs(), graph=graph).reverse(wide, statistics)
        with torch.enable_grad():
            inner = (terms[0] * by_terms[0] + terms[1] * by_terms[1]).sum()
            by_leaves = [None if x is None else torch.autograd.grad(inner, x, retain_graph=True)[0] for x in leaves]

        rows = [by_query, *halo.fold(by_pairs).tensor_split([width], dim=2)]
        found = halo.link.all_gather(torch.tensor(list(map(_largest, rows)), dtype=torch.float32)).amax(dim=0)
        if largest is not None:
            rows = [Float8.quantise(row, _FORMATS[1], size) for row, size in zip(rows, largest, strict=True)]
        return Float8Gradients(rows[0], rows[1], rows[2], by_leaves[0], by_leaves[1], tuple(found.tolist()))

    return output, backward
