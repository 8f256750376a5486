"""Evaluate a function of rows tile by tile, keeping none of its intermediates, in derivatives of any order too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Tiling:
    function: Callable[..., Sequence[Tensor]]
    tile: int
    split_inputs: Sequence[bool]  # the others are passed whole to every tile
    split_outputs: Sequence[bool]  # the others are summed over the tiles


def tiled(function: Callable[..., Tensor], rows: Tensor, weights: Sequence[Tensor], tile: int) -> Tensor:
    """`function(rows, *weights)`, for a function that treats each row by itself."""
    tiling = _Tiling(lambda *inputs: [function(*inputs)], tile, [True] + [False] * len(weights), [True])
    return _Tiled.apply(tiling, rows, *weights)[0]


class _Tiled(torch.autograd.Function):
    """The reverse of a tiled function is another one, which recomputes each tile."""

    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tiling = tiling
        ctx.save_for_backward(*inputs)
        count, outputs = len(inputs[0]), list[Tensor]()
        sources = [(tensor.detach(), split) for tensor, split in zip(inputs, tiling.split_inputs, strict=True)]
        for start in range(0, max(count, 1), tiling.tile):  # with no rows, an empty tile gives the shapes
            rows = slice(start, start + tiling.tile)
            parts = tiling.function(*(tensor[rows] if split else tensor for tensor, split in sources))
            for index, (part, split) in enumerate(zip(parts, tiling.split_outputs, strict=True)):
                if start == 0:
                    outputs.append(part.new_empty(count, *part.shape[1:]) if split else torch.zeros_like(part))
                if split:
                    outputs[index][rows] = part
                else:
                    outputs[index] += part
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[Tensor | None, ...]:
        tiling, inputs = ctx.tiling, ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        count = len(inputs)

        def reverse(*tensors: Tensor) -> Sequence[Tensor]:
            nested = torch.is_grad_enabled()
            with torch.enable_grad():
                leaves = [tensors[index].requires_grad_() for index in wanted]
                pairs = zip(tiling.function(*tensors[:count]), tensors[count:], strict=True)
                outputs, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
                return torch.autograd.grad(outputs, leaves, weights, create_graph=nested, materialize_grads=True)

        splits = [*tiling.split_inputs, *tiling.split_outputs], [tiling.split_inputs[index] for index in wanted]
        found = _Tiled.apply(_Tiling(reverse, tiling.tile, *splits), *inputs, *adjoints)
        gradients = dict(zip(wanted, found, strict=True))
        return None, *(gradients.get(index) for index in range(count))
