"""Attention over neighbours in plain torch, which defines the result. The fused kernels are tested against it.

For each head, and each edge from a sender to a receiver:

    logit  = query[receiver] · key[sender] / √(key width) + bias
    weight = gain × softmax(logit), where the softmax runs over the receiver's edges

A receiver's output is the sum over its edges of weight × value[sender].
"""

import math

import torch
from torch import Tensor


def widened(stored: Tensor) -> Tensor:
    """Convert bfloat16 and float16 to float32, in which they are computed. Wider dtypes stay as they are."""
    return stored.to(torch.promote_types(stored.dtype, torch.float32))


def plain_attention(
    query: Tensor,  # [owned, heads, key width]
    keys_and_values: Tensor,  # [local, heads, key width + value width]: each key, followed by its value
    biases: Tensor,  # [edges, heads]
    gains: Tensor,  # [edges, heads]
    senders: Tensor,  # [edges]
    receivers: Tensor,  # [edges]
) -> Tensor:
    """Return the output, of shape [owned, heads, value width] and in the query's dtype."""
    owned, heads, key_width = query.shape
    keys, values = widened(keys_and_values).tensor_split([key_width], dim=2)
    edge_keys = keys.index_select(0, senders)
    edge_values = values.index_select(0, senders)
    edge_queries = widened(query).index_select(0, receivers)
    logits = (edge_queries * edge_keys).sum(dim=2) / math.sqrt(key_width) + biases

    # Taking off each receiver's largest logit keeps `exp` from overflowing. It cancels out, so it needs no gradient.
    zeros = logits.new_zeros(owned, heads)
    receiver_of_logit = receivers[:, None].expand_as(logits)
    maxima = zeros.scatter_reduce(0, receiver_of_logit, logits.detach(), "amax", include_self=False)
    exponentials = (logits - maxima[receivers]).exp()
    sums = zeros.index_add(0, receivers, exponentials)
    weights = exponentials / sums.index_select(0, receivers) * gains

    messages = weights[:, :, None] * edge_values
    output = messages.new_zeros(owned, heads, values.shape[2]).index_add(0, receivers, messages)
    return output.to(query.dtype)
