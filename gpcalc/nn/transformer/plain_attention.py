"""Attention over neighbours in plain torch, which defines the result."""

import math

import torch
from torch import Tensor


def widened(stored: Tensor) -> Tensor:
    return stored.to(torch.promote_types(stored.dtype, torch.float32))


def plain_attention(
    query: Tensor, pairs: Tensor, offsets: Tensor, gains: Tensor, senders: Tensor, receivers: Tensor
) -> Tensor:
    """`pairs` are the local atoms' keys and values."""
    width = query.shape[2]
    keys, values = (part.index_select(0, senders) for part in widened(pairs).tensor_split([width], dim=2))
    logits = (widened(query).index_select(0, receivers) * keys).sum(dim=2) / math.sqrt(width) + offsets
    zeros, rows = logits.new_zeros(query.shape[:2]), receivers[:, None].expand_as(logits)
    maxima = zeros.scatter_reduce(0, rows, logits.detach(), "amax", include_self=False)
    exponentials = (logits - maxima[receivers]).exp()
    weights = exponentials / zeros.index_add(0, receivers, exponentials).index_select(0, receivers) * gains
    output = values.new_zeros(len(query), *values.shape[1:]).index_add(0, receivers, weights[:, :, None] * values)
    return output.to(query.dtype)
