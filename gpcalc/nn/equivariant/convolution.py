"""The equivariant convolution in plain torch. It keeps every edge's message, so it is for small systems."""

import torch
from torch import Tensor

from gpcalc.kernels.irreps import harmonic_step, width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.nn.equivariant.linear import split_blocks


def spherical_harmonics(max_degree: int, directions: Tensor) -> list[Tensor]:
    """The real harmonics Y_l of unit vectors: [edges, 2 l + 1] for each degree l, with |Y_l|² = 2 l + 1."""
    result = [directions.new_ones(len(directions), 1)]
    for degree in range(1, max_degree + 1):
        step = torch.from_numpy(harmonic_step(degree)).to(directions)
        result.append(torch.einsum("abc,ea,eb->ec", step, result[-1], directions))
    return result


def convolve(
    spec: ConvolutionSpec,
    sender_features: Tensor,  # [edges, width of spec.inputs]
    weights: Tensor,  # [edges, the channels of each path in turn]
    vectors: Tensor,  # [edges, 3]
    receivers: Tensor,  # [edges]
    owned: int,
) -> Tensor:
    """Sum the messages that each atom receives: [owned, width of spec.messages].

    A *path* couples one block of the sender's features with the harmonics of one degree into one output irrep:

        message[c, channel] = weight[channel] · Σ_ab coupling[a, b, c] · feature[a, channel] · harmonic[b]
    """
    harmonics = spherical_harmonics(spec.max_degree, vectors / vectors.norm(dim=1, keepdim=True))
    features = split_blocks(spec.inputs, sender_features)
    path_weights = weights.split([spec.channels(path) for path in spec.paths], dim=1)
    sums = {}
    for path, weight in zip(spec.paths, path_weights, strict=True):
        coupling = torch.from_numpy(spec.coupling(path)).to(vectors)
        angular = torch.einsum("abc,eb->eca", coupling, harmonics[path.degree])
        messages = weight[:, None] * (angular @ features[path.source])  # [edges, component, channel]
        sums[path] = messages.new_zeros(owned, *messages.shape[1:]).index_add(0, receivers, messages)

    # Paths with the same output irrep lie side by side, as the channels of one block.
    blocks = []
    for block in spec.messages:
        parts = [sums[path] for path in spec.paths if path.output == block.irrep]
        blocks.append(torch.cat(parts, dim=2).flatten(1))
    return torch.cat(blocks, dim=1)


def plain_values_per_edge(spec: ConvolutionSpec) -> int:
    """About how many numbers `convolve` and its reverse hold for each edge.

    Messages and weights exist twice, as values and as gradients, and the sender's features about three times.
    """
    messages_and_weights = sum(spec.channels(path) * (path.output.size + 1) for path in spec.paths)
    return 2 * messages_and_weights + 3 * width(spec.inputs)
