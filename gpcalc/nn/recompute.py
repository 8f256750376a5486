"""Trade time for memory: keep none of a function's intermediate values, and compute them again for its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def tiles(rows: range, size: int) -> list[slice]:
    """Cut `rows` into consecutive slices of `size` rows. The last may be shorter."""
    return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor) -> Sequence[Tensor]:
    """Evaluate `function(*inputs)` again, and return the gradient of each input, given that of the output."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad_output, materialize_grads=True)


def tiled(function: Callable[..., Tensor], rows: Tensor, weights: Sequence[Tensor], tile: int) -> Tensor:
    """`function(rows, *weights)`, for a function that treats each row by itself, computed `tile` rows at a time.

    The intermediate values exist for one tile at a time, in derivatives of any order too.
    """

    def as_list(*inputs: Tensor) -> list[Tensor]:
        return [function(*inputs)]

    tiling = _Tiling(as_list, tile, split_inputs=[True] + [False for _ in weights], split_outputs=[True])
    (output,) = _Tiled.apply(tiling, rows, *weights)
    return output


@dataclass(frozen=True)
class _Tiling:
    """A function of several tensors, and which of its inputs and outputs have one row for each row of the work."""

    function: Callable[..., Sequence[Tensor]]
    tile: int
    split_inputs: Sequence[bool]  # the others are passed whole to every tile
    split_outputs: Sequence[bool]  # the others are summed over the tiles


class _Tiled(torch.autograd.Function):
    """The reverse of a tiled function is another one, which recomputes each tile. So any order of derivative works."""

    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tiling = tiling
        ctx.save_for_backward(*inputs)
        count = len(inputs[0])
        outputs: list[Tensor] = []
        for start in range(0, max(count, 1), tiling.tile):  # with no rows, an empty tile gives the shapes
            rows = slice(start, start + tiling.tile)
            arguments = []
            for tensor, split in zip(inputs, tiling.split_inputs, strict=True):
                arguments.append(tensor.detach()[rows] if split else tensor.detach())
            parts = tiling.function(*arguments)
            for index, (part, split) in enumerate(zip(parts, tiling.split_outputs, strict=True)):
                if start == 0:
                    outputs.append(part.new_empty(count, *part.shape[1:]) if split else torch.zeros_like(part))
                if split:
                    outputs[index][rows] = part
                else:
                    outputs[index] += part
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        tiling = ctx.tiling
        inputs = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]

        def reverse(*tensors: Tensor) -> Sequence[Tensor]:
            """From one tile's inputs, followed by the gradients of its outputs, to the wanted gradients."""
            tile_inputs = tensors[: len(inputs)]
            tile_grad_outputs = tensors[len(inputs) :]
            differentiated_again = torch.is_grad_enabled()
            with torch.enable_grad():
                leaves = [tile_inputs[index].requires_grad_() for index in wanted]
                outputs = tiling.function(*tile_inputs)
                varying = [index for index, output in enumerate(outputs) if output.requires_grad]
                return torch.autograd.grad(
                    outputs=[outputs[index] for index in varying],
                    inputs=leaves,
                    grad_outputs=[tile_grad_outputs[index] for index in varying],
                    create_graph=differentiated_again,
                    materialize_grads=True,
                )

        reverse_tiling = _Tiling(
            reverse,
            tiling.tile,
            split_inputs=[*tiling.split_inputs, *tiling.split_outputs],
            split_outputs=[tiling.split_inputs[index] for index in wanted],
        )
        found = _Tiled.apply(reverse_tiling, *inputs, *grad_outputs)
        gradients = dict(zip(wanted, found, strict=True))
        return None, *(gradients.get(index) for index in range(len(inputs)))
