"""The equivariant convolution in plain torch. It keeps every edge's message, so it is for small systems."""

import math

import torch
from torch import Tensor

from gpcalc.kernels.irreps import harmonic_step
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.nn.equivariant.linear import split_blocks


def spherical_harmonics(max_degree: int, directions: Tensor) -> list[Tensor]:
    """[edges, 2 l + 1] for each degree l, with |Y_l|² = 2 l + 1."""
    result = [directions.new_ones(len(directions), 1)]
    for degree in range(1, max_degree + 1):
        step = torch.from_numpy(harmonic_step(degree)).to(directions)
        result.append(torch.einsum("abc,ea,eb->ec", step, result[-1], directions))
    return result


def convolve(
    spec: ConvolutionSpec, sender_features: Tensor, weights: Tensor, vectors: Tensor, receivers: Tensor, owned: int
) -> Tensor:
    """Per-edge features, radial weights and vectors → [owned, width of spec.messages]."""
    harmonics = spherical_harmonics(spec.max_degree, vectors / vectors.norm(dim=1, keepdim=True))
    features = split_blocks(spec.inputs, sender_features)
    sums = {}
    for path, weight in zip(spec.paths, weights.split(list(map(spec.channels, spec.paths)), dim=1), strict=True):
        coupling = torch.einsum(
            "abc,eb->eca", torch.from_numpy(spec.coupling(path)).to(vectors), harmonics[path.degree]
        )
        messages = weight[:, None] * (coupling @ features[path.source])  # [edges, component, channel]
        sums[path] = messages.new_zeros(owned, *messages.shape[1:]).index_add(0, receivers, messages)
    blocks = [[sums[path] for path in spec.paths if path.output == irrep] for _, irrep in spec.messages]
    return torch.cat([torch.cat(block, dim=2).flatten(1) for block in blocks], dim=1)


def plain_values_per_edge(spec: ConvolutionSpec) -> int:
    """About how many numbers autograd keeps for each edge."""
    outputs = sum(spec.channels(path) * (path.output.size + 1) for path in spec.paths)
    return math.ceil(2 * outputs + 3 * sum(block.width for block in spec.inputs))
