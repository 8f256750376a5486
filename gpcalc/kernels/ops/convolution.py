"""The equivariant convolution, described for one edge and one channel.

    message[path, c] += weight[path](r) · Σ_ab C[a, b, c] · feature[a] · harmonic[b](direction)

A *path* couples one block of the sender's features with the harmonics of one degree into one output irrep. C holds
its Clebsch-Gordan coefficients. Throughout, a counts the feature's components, b the harmonics and c the message's.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpcalc.kernels.expression import ONE, Expr, Polynomial, factorise, gradient, invariants, symbol
from gpcalc.kernels.irreps import Block, Irrep, Irreps, clebsch_gordan, offsets
from gpcalc.kernels.ops.harmonics import harmonic, harmonic_indices

WEIGHT = symbol("weight")


def feature(a: int) -> Expr:
    """The symbol for a component of the sender's feature."""
    return symbol("feature", a)


def grad_message(c: int) -> Expr:
    """The symbol for the gradient of the energy with respect to a component of the receiver's message."""
    return symbol("grad message", c)


class Path(NamedTuple):
    source: int  # index of the input block
    degree: int  # of the harmonic
    output: Irrep


class PathGradient(NamedTuple):
    """What one component of the feature adds, along one path, to the gradients of the energy."""

    grad_feature: Expr  # of that component
    grad_weight: Expr
    grad_harmonics: list[Expr]  # of those of the path's degree
    unweighted: list[Expr]  # one for each harmonic; `grad_feature` is the weight times their sum


@dataclass(frozen=True)
class ConvolutionSpec:
    """Radial weights are laid out path by path. Paths with the same output share a message block."""

    inputs: Irreps
    paths: tuple[Path, ...]

    def channels(self, path: Path) -> int:
        return self.inputs[path.source].channels

    def paths_from(self, source: int) -> list[Path]:
        """The paths that read one input block."""
        return [path for path in self.paths if path.source == source]

    @cached_property
    def messages(self) -> Irreps:
        """The layout of a receiver's summed messages: one block for each output irrep, with its paths side by side."""
        blocks = []
        for irrep in sorted({path.output for path in self.paths}):
            blocks.append(Block(sum(self.channels(path) for path in self.paths if path.output == irrep), irrep))
        return tuple(blocks)

    @cached_property
    def max_degree(self) -> int:
        return max(path.degree for path in self.paths)

    def feature_columns(self, source: int) -> list[int]:
        """Where an input block's first channel lies in a row of features, for each component."""
        channels, irrep = self.inputs[source]
        return [offsets(self.inputs)[source] + a * channels for a in range(irrep.size)]

    def weight_offset(self, path: Path) -> int:
        """Where the path's first channel lies among the radial network's outputs."""
        return sum(self.channels(earlier) for earlier in self.paths[: self.paths.index(path)])

    def message_offsets(self, path: Path) -> list[int]:
        """Where the path's first channel lies in a message row, for each component."""
        index = [block.irrep for block in self.messages].index(path.output)
        earlier = [other for other in self.paths[: self.paths.index(path)] if other.output == path.output]
        start = offsets(self.messages)[index] + sum(self.channels(other) for other in earlier)
        return [start + component * self.messages[index].channels for component in range(path.output.size)]

    def coupling(self, path: Path) -> np.ndarray:
        """C[a, b, c], scaled so that inputs of unit variance give outputs of unit variance."""
        input_degree = self.inputs[path.source].irrep.degree
        return math.sqrt(path.output.size) * clebsch_gordan(input_degree, path.degree, path.output.degree)

    def _polynomials(self, path: Path) -> list[Polynomial]:
        """The formula at the top of this file for each c, with only the terms whose coefficient is not zero."""
        coupling = self.coupling(path)
        components: list[Polynomial] = [[] for _ in range(path.output.size)]
        for a, b, c in np.argwhere(coupling).tolist():
            angular = harmonic(path.degree**2 + b) if path.degree > 0 else ONE
            components[c].append((coupling[a, b, c], (WEIGHT, feature(a), angular)))
        return components

    def forward(self, path: Path) -> list[Expr]:
        """The message's components, with Σ_b C · harmonic innermost, since that is the same for all channels."""
        # The weight multiplies whichever is fewer: the feature's components before the sum, or the message's after.
        levels: list[tuple[str, ...]] = [("weight",), ("feature",)]
        if path.degree > 0 and path.output.degree > 0:
            levels = [("weight", "feature")]
        return [factorise(component, levels) for component in self._polynomials(path)]

    def reverse(self, path: Path) -> list[PathGradient]:
        """The gradients of Σ_c grad_message[c] · message[c], in one part for each component of the feature.

        Σ_c C · grad_message is innermost, since that is the same for all of a receiver's edges.
        """
        terms: Polynomial = []
        for c, component in enumerate(self._polynomials(path)):
            terms += [(coefficient, (*factors, grad_message(c))) for coefficient, factors in component]
        angles = [harmonic(index) for index in harmonic_indices(path.degree)]

        parts = []
        for a in range(self.inputs[path.source].irrep.size):
            own_terms = [(coefficient, factors) for coefficient, factors in terms if feature(a) in factors]
            energy = factorise(own_terms, [("weight",), ("feature",), ("harmonic",)])
            grad_feature, grad_weight, *grad_harmonics = gradient(energy, [feature(a), WEIGHT, *angles])
            # All is linear in each factor, so a derivative takes that factor out.
            (without_weight,) = gradient(grad_feature, [WEIGHT])
            unweighted = [without_weight]
            if angles:
                factors_of_angles = gradient(without_weight, angles)
                unweighted = [angle * factor for angle, factor in zip(angles, factors_of_angles, strict=True)]
            parts.append(PathGradient(grad_feature, grad_weight, grad_harmonics, unweighted))
        return parts


def coupled_gradients(parts: list[PathGradient]) -> list[Expr]:
    """The sums Σ_c C · grad_message in a path's reverse. A kernel computes them once for all of a receiver's edges."""
    roots = []
    for part in parts:
        roots += [part.grad_feature, part.grad_weight, *part.grad_harmonics]
    return invariants(roots, {"grad message"})
