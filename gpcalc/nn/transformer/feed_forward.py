"""A transformer's feed-forward layer, whose wide hidden rows exist for one tile at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpcalc.errors import InputError
from gpcalc.nn.recompute import tiled

_QUICK_GELU_SLOPE = 1.702  # sigmoid(1.702 x) is close to the normal distribution's integral, which GELU uses


def _swiglu(hidden: Tensor) -> Tensor:
    gates, values = hidden.chunk(2, dim=1)
    return functional.silu(gates) * values


def _quick_gelu(hidden: Tensor) -> Tensor:
    return hidden * torch.sigmoid(_QUICK_GELU_SLOPE * hidden)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": _swiglu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "quick_gelu": _quick_gelu,
}


class FeedForward(nn.Module):
    """A transformer's feed-forward layer, `down(activation(up(rows)))`, in little memory.

    The hidden layer is usually several times as wide as the input. Here it exists for only one tile of rows at a time,
    and derivatives of any order compute it again instead of keeping it. Rows do not depend on each other, so nothing
    crosses ranks. Inputs in bfloat16 and float16 are computed in float32.

    Args:
        width: The width of the input and of the output.
        hidden: The width of the hidden layer. For "swiglu", `up` gives this many gates and then as many values.
        activation: "swiglu" for silu(gate) · value, "relu", "gelu" (the exact one), or "quick_gelu" for
            x · sigmoid(1.702 x).
        bias: Whether `up` and `down` have biases.
        tile: The number of rows that are computed at once.

    Attributes:
        up (torch.nn.Linear): The map from the input to the hidden layer.
        down (torch.nn.Linear): The map from the hidden layer to the output.

    Raises:
        InputError: If the activation is unknown, or if `tile` is not a positive integer.
    """

    def __init__(
        self, width: int, hidden: int, activation: str = "swiglu", bias: bool = False, tile: int = 1024
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, but is {activation!r}")
        if not isinstance(tile, int) or tile < 1:
            raise InputError(f"tile must be a positive number of rows, but is {tile!r}")
        self.activation = activation
        self.tile = tile
        up_width = 2 * hidden if activation == "swiglu" else hidden
        self.up = nn.Linear(width, up_width, bias=bias)
        self.down = nn.Linear(hidden, width, bias=bias)

    def forward(self, rows: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            rows: A floating-point tensor of shape [..., width].

        Returns:
            A tensor of the same shape and dtype.

        Raises:
            InputError: If `rows` has another shape or dtype.
        """
        width = self.up.in_features
        if rows.shape[-1:] != (width,) or not rows.is_floating_point():
            found = f"{rows.dtype} of shape {tuple(rows.shape)}"
            raise InputError(f"rows must be real, of shape [..., {width}], but are {found}")

        # `tiled` finds gradients only for what it is handed, so the parameters are arguments of `_compute_tile`.
        compute_dtype = torch.promote_types(rows.dtype, torch.float32)
        parameters = [self.up.weight, self.down.weight, self.up.bias, self.down.bias]
        weights = [parameter.to(compute_dtype) for parameter in parameters if parameter is not None]
        output = tiled(self._compute_tile, rows.reshape(-1, width), weights, self.tile)
        return output.view(rows.shape)

    def _compute_tile(
        self,
        rows: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        """Compute [tile, width] rows in the weights' dtype, and return them in their own."""
        activation = _ACTIVATIONS[self.activation]
        hidden = activation(functional.linear(rows.to(up_weight.dtype), up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias).to(rows.dtype)
