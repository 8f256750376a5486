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
    """[edges, heads] offsets of the logits and gains of the weights, for `like` of shape [owned, heads, width].

    The envelope enters twice. In the softmax it fades an edge out of the other edges' weights, and as a gain it
    fades out an atom's last neighbour, whose softmax is always one.
    """
    shape = len(graph.senders32), like.shape[1]
    for name, given, expected in (("bias", bias, shape), ("envelope", envelope, shape[:1])):
        if given is not None and given.shape != expected:
            raise InputError(f"{name} must have shape {expected}, but has {tuple(given.shape)}")
    offsets, gains = like.new_zeros(shape) if bias is None else bias.to(like.dtype), like.new_ones(shape)
    if envelope is not None:
        fading = envelope.to(like.dtype)[:, None]
        gone = fading < _VANISHED
        offsets = offsets + fading.masked_fill(gone, 1).log()
        offsets, gains = offsets.masked_fill(gone, _MASKED), fading.masked_fill(gone, 0).expand(shape)
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, but is {dropout!r}")
    if dropout:
        if seed is None:
            raise InputError("dropout needs a seed, the same on every rank")
        gains = gains * (torch.from_numpy(_uniform(graph, shape[1], seed) >= dropout).to(like.device)) / (1 - dropout)
    return offsets.clamp(min=_MASKED), gains


def _uniform(graph: Graph, heads: int, seed: int) -> np.ndarray:
    """[edges, heads] numbers in [0, 1) that depend on the edge's atoms and image alone, not on who owns it."""
    columns = [graph.ids[graph.receivers], graph.ids[graph.senders], *graph.shifts.T]
    state = _mix(np.full((1, 1), seed % 2**64, np.uint64))
    for column in columns:
        state = _mix(state + column.cpu().numpy().astype(np.uint64)[:, None])
    return (_mix(state + np.arange(heads, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state
