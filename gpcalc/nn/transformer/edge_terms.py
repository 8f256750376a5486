"""What attention adds to each edge's logit and multiplies its weight by: bias, cutoff envelope and dropout."""

import numpy as np
import torch
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.graph.graph import Graph

_VANISHED = 1e-12  # an envelope below this counts as zero; its logarithm's curvature would overflow float32
_MASKED = -1e30  # finite, so that a row of masked edges has a softmax


def edge_terms(
    graph: Graph, like: Tensor, bias: Tensor | None, envelope: Tensor | None, dropout: float, seed: int | None
) -> tuple[Tensor, Tensor]:
    """Return the biases of the logits and the gains of the weights, both [edges, heads].

    They get the dtype, the device and the heads of `like`, which has the shape of the queries.

    The envelope enters twice. In the softmax it fades an edge out of the other edges' weights, and as a gain it
    fades out an atom's last neighbour, whose softmax is always one.
    """
    shape = len(graph.senders32), like.shape[1]
    for name, given, expected in (("bias", bias, shape), ("envelope", envelope, shape[:1])):
        if given is not None and given.shape != expected:
            raise InputError(f"{name} must have shape {expected}, but has {tuple(given.shape)}")
    biases = like.new_zeros(shape) if bias is None else bias.to(like.dtype)
    gains = like.new_ones(shape)
    if envelope is not None:
        fading = envelope.to(like.dtype)[:, None]
        gone = fading < _VANISHED
        biases = biases + fading.masked_fill(gone, 1).log()
        biases = biases.masked_fill(gone, _MASKED)
        gains = fading.masked_fill(gone, 0).expand(shape)
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, but is {dropout!r}")
    if dropout:
        if seed is None:
            raise InputError("dropout needs a seed, the same on every rank")
        kept = torch.from_numpy(_uniform(graph, shape[1], seed) >= dropout).to(like.device)
        gains = torch.where(kept, gains / (1 - dropout), 0)
    return biases.clamp(min=_MASKED), gains


def _uniform(graph: Graph, heads: int, seed: int) -> np.ndarray:
    """[edges, heads] numbers in [0, 1) that depend on the edge's atoms and image alone, not on who owns it."""
    columns = [graph.ids[graph.receivers], graph.ids[graph.senders], *graph.shifts.T]
    state = _mix(np.full((1, 1), seed % 2**64, np.uint64))
    for column in columns:
        state = _mix(state + column.cpu().numpy().astype(np.uint64)[:, None])
    state = _mix(state + np.arange(heads, dtype=np.uint64))
    return (state >> np.uint64(11)) / 2.0**53  # the top 53 bits, which a float64 holds exactly


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state
