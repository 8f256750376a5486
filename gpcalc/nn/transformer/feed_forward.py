"""A transformer's feed-forward layer, whose wide hidden rows exist for one tile at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpcalc.errors import InputError
from gpcalc.nn.recompute import tiled


def _swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, dim=1)
    return functional.silu(gate) * value


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": _swiglu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "quick_gelu": lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
}


class FeedForward(nn.Module):
    """[..., width] → [..., width]: down(activation(up(x))). Narrow dtypes are computed in float32.

    Args:
        width: Of the input and the output.
        hidden: Of the hidden layer. For "swiglu", `up` gives this many gates and then as many values.
        activation: "swiglu", "relu", "gelu", or "quick_gelu" for x · sigmoid(1.702 x).
        bias: Whether `up` and `down` have biases.
        tile: Rows computed at once.
    """

    def __init__(
        self, width: int, hidden: int, activation: str = "swiglu", bias: bool = False, tile: int = 1024
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, but is {activation!r}")
        if not isinstance(tile, int) or tile < 1:
            raise InputError(f"tile must be a positive number of rows, but is {tile!r}")
        self.activation, self.tile = activation, tile
        self.up = nn.Linear(width, hidden * (2 if activation == "swiglu" else 1), bias)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, rows: Tensor) -> Tensor:
        if rows.shape[-1:] != (self.up.in_features,) or not rows.is_floating_point():
            found = f"{rows.dtype} of shape {tuple(rows.shape)}"
            raise InputError(f"rows must be real, of shape [..., {self.up.in_features}], but are {found}")
        wide = torch.promote_types(rows.dtype, torch.float32)
        parameters = self.up.weight, self.down.weight, self.up.bias, self.down.bias
        weights = [parameter.to(wide) for parameter in parameters if parameter is not None]
        return tiled(self._tile, rows.reshape(-1, rows.shape[-1]), weights, self.tile).view(rows.shape)

    def _tile(self, rows: Tensor, up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
        hidden = _ACTIVATIONS[self.activation](functional.linear(rows.to(up.dtype), up, *biases[:1]))
        return functional.linear(hidden, down, *biases[1:]).to(rows.dtype)
