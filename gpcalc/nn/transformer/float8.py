"""Attention on inputs that are stored in float8, which takes a quarter of float32's memory and traffic.

Float8 has so small a range that every tensor needs a scale of its own. Autograd has no place for the scale of a
gradient, so `attend_float8` does not use it: it returns its backward pass as a function. All arithmetic is in float32.
"""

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

# The names give the bits of the exponent and the mantissa. e4m3 is more precise, and e5m2 has the wider range that
# gradients need.
_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)


class Float8(NamedTuple):
    """A tensor stored in float8, which stands for `data × scale`.

    Attributes:
        data: A tensor of dtype `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale: The factor that gives the true values.
    """

    data: Tensor
    scale: float

    @classmethod
    def quantise(
        cls, values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, largest: float | None = None
    ) -> "Float8":
        """Round a tensor to float8, at a scale that uses the format's whole range.

        Args:
            values: The tensor to round. The result is detached from autograd.
            dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
            largest: The magnitude that becomes the format's largest number. Values beyond it are cut down to it. By
                default it is the largest magnitude in `values`.

        Returns:
            The rounded values and their scale.

        Raises:
            InputError: If `dtype` is another one, or if the largest magnitude is negative or not finite.
        """
        if dtype not in _FORMATS:
            raise InputError(f"dtype must be {torch.float8_e4m3fn} or {torch.float8_e5m2}, but is {dtype}")
        largest = _largest_magnitude(values) if largest is None else float(largest)
        if not 0 <= largest < math.inf:
            raise InputError(f"the largest magnitude must be finite and not negative, but is {largest}")
        limit = torch.finfo(dtype).max
        scale = largest / limit
        if scale == 0:
            scale = 1.0
        scaled = values.detach().float() / scale
        return cls(data=scaled.clamp(-limit, limit).to(dtype), scale=scale)

    def widen(self) -> Tensor:
        """Return the values that it stands for, in float32."""
        return self.data.float() * self.scale


class Float8Gradients(NamedTuple):
    """What the backward pass of `attend_float8` returns: a gradient in the shape of each input.

    The first three are `Float8` in e5m2 if the backward pass was given `largest`, and float32 tensors otherwise.

    Attributes:
        query: The gradient with respect to the query.
        key: The gradient with respect to the key.
        value: The gradient with respect to the value.
        bias: The gradient with respect to the bias, in float32, or None if there was no bias.
        envelope: The gradient with respect to the envelope, in float32, or None if there was no envelope.
        largest: The largest magnitude in each of the first three, over all ranks and before any rounding to float8.
            Pass it to the next backward pass to set that one's scales.
    """

    query: Tensor | Float8
    key: Tensor | Float8
    value: Tensor | Float8
    bias: Tensor | None
    envelope: Tensor | None
    largest: tuple[float, ...]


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
    """Compute `attend` on inputs in float8, and return its output together with its backward pass.

    Keys and values cross ranks in float8, and are kept so until the backward pass. Every rank must call both passes.

    ```python
    output, backward = attend_float8(query, key, value, graph, bias=bias, envelope=envelope)
    gradients = backward(grad_output, largest=earlier_gradients.largest)
    ```

    Args:
        query: Of shape [owned, heads, key width].
        key: Of shape [owned, heads, key width].
        value: Of shape [owned, heads, value width].
        graph: This rank's graph.
        bias: Of shape [edges, heads]. It is added to the logits.
        envelope: Of shape [edges]. It fades each edge out, and should fall to zero at the cutoff.
        dropout: The chance that an edge is dropped, for each head.
        seed: Chooses the edges that are dropped. With dropout it is needed, and must be the same on every rank.

    Returns:
        output: In float32, of shape [owned, heads, value width], and detached from autograd.
        backward: The function `backward(adjoint, largest=None)`, which returns `Float8Gradients`. Its argument
            `adjoint` is the gradient with respect to the output, as a tensor or a `Float8`. Given the `largest` of an
            earlier pass, it rounds the gradients of the query, key and value to float8 at the scales that those imply.

    Raises:
        InputError: If the query, key or value is no `Float8`, or if a shape does not fit.
    """
    for stored in (query, key, value):
        if not isinstance(stored, Float8) or stored.data.dtype not in _FORMATS:
            raise InputError("query, key and value must each be a Float8, such as Float8.quantise makes")
    check_shapes(query.data, key.data, value.data, graph)
    call = _Float8Attention(query, key, value, graph, bias=bias, envelope=envelope, dropout=dropout, seed=seed)
    return call.forward(), call.backward


class _Float8Attention:
    """One call of `attend_float8`, with what it keeps between its two passes."""

    def __init__(
        self,
        query: Float8,
        key: Float8,
        value: Float8,
        graph: Graph,
        bias: Tensor | None,
        envelope: Tensor | None,
        dropout: float,
        seed: int | None,
    ) -> None:
        self._query = query
        self._graph = graph
        self._key_width = key.data.shape[2]
        self._key_dtype = key.data.dtype
        self._value_dtype = value.data.dtype
        self._output_shape = value.data.shape
        self._statistics: Tensor | None = None  # what the fused forward pass keeps for its reverse

        # The short way from the bias and the envelope to the edges' biases and gains is left to autograd.
        self._bias = _as_leaf(bias)
        self._envelope = _as_leaf(envelope)
        no_rows = query.data[:0].float()  # it gives only the heads, the dtype and the device
        with torch.enable_grad():
            self._edge_biases, self._gains = edge_terms(graph, no_rows, self._bias, self._envelope, dropout, seed)

        # Keys and values may be in different formats, so they are joined as bytes.
        key_bytes = key.data.detach().view(torch.uint8)
        value_bytes = value.data.detach().view(torch.uint8)
        self._local_bytes = graph.halo.extend(torch.cat([key_bytes, value_bytes], dim=2))

        # Each row travels with its scales, so that ranks need not agree on them.
        scales = torch.tensor([key.scale, value.scale], dtype=torch.float32).to(self._local_bytes.device)
        self._local_scales = graph.halo.extend(scales.repeat(graph.owned, 1))  # [local, 2]

    def _wide_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Make the query, the local keys and values, the edges' biases and gains in float32, for one pass."""
        key_bytes, value_bytes = self._local_bytes.tensor_split([self._key_width], dim=2)
        key_scales, value_scales = self._local_scales.T
        keys = key_bytes.view(self._key_dtype).float() * key_scales[:, None, None]
        values = value_bytes.view(self._value_dtype).float() * value_scales[:, None, None]
        keys_and_values = torch.cat([keys, values], dim=2)
        return self._query.widen().detach(), keys_and_values, self._edge_biases.detach(), self._gains.detach()

    def _plain(self, query: Tensor, keys_and_values: Tensor, biases: Tensor, gains: Tensor) -> Tensor:
        return plain_attention(query, keys_and_values, biases, gains, self._graph.senders, self._graph.receivers)

    def forward(self) -> Tensor:
        """Return the output, in float32."""
        if not self._graph.workspace.fused:
            return self._plain(*self._wide_inputs())
        output, self._statistics = fused_attention(*self._wide_inputs(), graph=self._graph).forward()
        return output

    def _reverse(self, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients with respect to the four tensors of `_wide_inputs`."""
        if self._statistics is None:
            plain_reverse = torch.func.vjp(self._plain, *self._wide_inputs())[1]
            return plain_reverse(grad_output)
        return fused_attention(*self._wide_inputs(), graph=self._graph).reverse(grad_output, self._statistics)

    def backward(self, adjoint: Tensor | Float8, largest: Sequence[float] | None = None) -> Float8Gradients:
        """Return the inputs' gradients, given the output's as `adjoint`. See `attend_float8`."""
        grad_output = adjoint.widen() if isinstance(adjoint, Float8) else adjoint.detach().float()
        if grad_output.shape != self._output_shape:
            raise InputError(f"adjoint must have shape {tuple(self._output_shape)}, but has {tuple(grad_output.shape)}")
        grad_query, grad_keys_and_values, grad_edge_biases, grad_gains = self._reverse(grad_output)

        # By the chain rule, this sum has the same gradient with respect to the bias and the envelope as the loss.
        with torch.enable_grad():
            stand_in = (self._edge_biases * grad_edge_biases + self._gains * grad_gains).sum()
            grad_bias = _gradient(stand_in, self._bias)
            grad_envelope = _gradient(stand_in, self._envelope)

        # The ghosts' gradients go back to their owners.
        halo = self._graph.halo
        grad_key, grad_value = halo.fold(grad_keys_and_values).tensor_split([self._key_width], dim=2)

        largest_here = [_largest_magnitude(gradient) for gradient in (grad_query, grad_key, grad_value)]
        largest_by_rank = halo.link.all_gather(torch.tensor(largest_here, dtype=torch.float32))
        gradients = Float8Gradients(
            query=grad_query,
            key=grad_key,
            value=grad_value,
            bias=grad_bias,
            envelope=grad_envelope,
            largest=tuple(largest_by_rank.amax(dim=0).tolist()),
        )
        if largest is None:
            return gradients
        largest_query, largest_key, largest_value = largest
        return gradients._replace(
            query=Float8.quantise(grad_query, torch.float8_e5m2, largest_query),
            key=Float8.quantise(grad_key, torch.float8_e5m2, largest_key),
            value=Float8.quantise(grad_value, torch.float8_e5m2, largest_value),
        )


def _largest_magnitude(values: Tensor) -> float:
    """Return the largest absolute value, or zero for an empty tensor."""
    if values.numel() == 0:
        return 0.0
    return float(values.detach().abs().max())


def _as_leaf(values: Tensor | None) -> Tensor | None:
    """Cut an optional tensor off from the caller's autograd graph, and make it a float32 input of a new one."""
    if values is None:
        return None
    return values.detach().float().requires_grad_()


def _gradient(scalar: Tensor, leaf: Tensor | None) -> Tensor | None:
    """Differentiate with respect to an optional tensor, and keep the autograd graph for further calls."""
    if leaf is None:
        return None
    (gradient,) = torch.autograd.grad(scalar, leaf, retain_graph=True)
    return gradient
