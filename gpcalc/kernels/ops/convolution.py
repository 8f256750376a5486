"""The equivariant convolution, described for one edge and one channel.

    message[path, c] += weight[path](r) · Σ_ab C[a, b, c] · feature[a] · harmonic[b](direction)

Symbols: `vector` (the edge), `harmonic`, `feature` (of the sender), `weight`, and `adjoint` (dE/d message).
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gpcalc.kernels.expression import ONE, Expr, Polynomial, apply, factorise, gradient, invariants, symbol, total
from gpcalc.kernels.irreps import Block, Irrep, Irreps, clebsch_gordan, harmonic_step, offsets

VECTOR = [symbol("vector", axis) for axis in range(3)]
WEIGHT = symbol("weight")


class Path(NamedTuple):
    source: int  # index of the input block
    degree: int  # of the harmonic
    output: Irrep


class PathGradient(NamedTuple):
    feature: Expr
    weight: Expr
    harmonics: list[Expr]  # of the path's degree
    unweighted: list[Expr]  # `feature` is the weight times their sum; one for each harmonic


@dataclass(frozen=True)
class ConvolutionSpec:
    """Radial weights are laid out path by path. Paths with the same output share a message block."""

    inputs: Irreps
    paths: tuple[Path, ...]

    def channels(self, path: Path) -> int:
        return self.inputs[path.source].channels

    @cached_property
    def messages(self) -> Irreps:
        return tuple(
            Block(sum(self.channels(path) for path in self.paths if path.output == irrep), irrep)
            for irrep in sorted({path.output for path in self.paths})
        )

    @cached_property
    def max_degree(self) -> int:
        return max(path.degree for path in self.paths)

    def feature_columns(self, source: int) -> list[int]:
        """Where an input block's first channel lies in a row of features, for each component."""
        channels, irrep = self.inputs[source]
        return [offsets(self.inputs)[source] + a * channels for a in range(irrep.size)]

    def weight_offset(self, path: Path) -> int:
        return sum(map(self.channels, self.paths[: self.paths.index(path)]))

    def message_offsets(self, path: Path) -> list[int]:
        """Where the path's first channel lies in a message row, for each component."""
        index = [block.irrep for block in self.messages].index(path.output)
        earlier = [other for other in self.paths[: self.paths.index(path)] if other.output == path.output]
        start = offsets(self.messages)[index] + sum(map(self.channels, earlier))
        return [start + component * self.messages[index].channels for component in range(path.output.size)]

    def coupling(self, path: Path) -> np.ndarray:
        degrees = self.inputs[path.source].irrep.degree, path.degree, path.output.degree
        return math.sqrt(path.output.size) * clebsch_gordan(*degrees)

    def _polynomials(self, path: Path) -> list[Polynomial]:
        coupling = self.coupling(path)
        components: list[Polynomial] = [[] for _ in range(path.output.size)]
        for a, b, c in np.argwhere(coupling).tolist():
            harmonic = symbol("harmonic", path.degree**2 + b) if path.degree else ONE
            components[c].append((coupling[a, b, c], (WEIGHT, symbol("feature", a), harmonic)))
        return components

    def forward(self, path: Path) -> list[Expr]:
        """The message's components, arranged so that everything angular is common to all channels."""
        weigh_first = path.degree > 0 and path.output.degree > 0
        levels = [("weight", "feature")] if weigh_first else [("weight",), ("feature",)]
        return [factorise(component, levels) for component in self._polynomials(path)]

    def reverse(self, path: Path) -> list[PathGradient]:
        """The gradient of adjoint · message, in one part for each component of the feature.

        It is arranged so that C · adjoint is common to all of a receiver's edges.
        """
        terms = [
            (coefficient, (*factors, symbol("adjoint", c)))
            for c, component in enumerate(self._polynomials(path))
            for coefficient, factors in component
        ]
        angles = [symbol("harmonic", index) for index in harmonic_indices(path.degree)]
        parts = []
        for a in range(self.inputs[path.source].irrep.size):
            feature = symbol("feature", a)
            own_terms = [term for term in terms if feature in term[1]]
            energy = factorise(own_terms, [("weight",), ("feature",), ("harmonic",)])
            by_feature, by_weight, *by_angle = gradient(energy, [feature, WEIGHT, *angles])
            (unweighted,) = gradient(by_feature, [WEIGHT])
            by_harmonic = [angle * slope for angle, slope in zip(angles, gradient(unweighted, angles), strict=True)]
            parts.append(PathGradient(by_feature, by_weight, by_angle, by_harmonic or [unweighted]))
        return parts


def coupled_adjoints(parts: list[PathGradient]) -> list[Expr]:
    """What a path's reverse has in common for all of a receiver's edges."""
    return invariants([node for part in parts for node in (part.feature, part.weight, *part.harmonics)], {"adjoint"})


def harmonic_indices(degree: int) -> range:
    """The `harmonic` symbols of one degree. Degree 0 is a constant, and has none."""
    return range(max(degree**2, 1), (degree + 1) ** 2)


def direction() -> list[Expr]:
    inverse_length = apply("rsqrt", total(component * component for component in VECTOR))
    return [component * inverse_length for component in VECTOR]


def harmonics(max_degree: int) -> list[Expr]:
    """Real spherical harmonics of the edge's direction, degree after degree."""
    unit, previous, result = direction(), [ONE], [ONE]
    for degree in range(1, max_degree + 1):
        step = harmonic_step(degree)
        previous = [
            total(float(step[a, b, c]) * (previous[a] * unit[b]) for a, b in np.argwhere(step[:, :, c]).tolist())
            for c in range(2 * degree + 1)
        ]
        result += previous
    return result


@cache
def jacobian(max_degree: int) -> list[list[Expr]]:
    """Each harmonic's gradient in the edge vector. The first is a constant, so the distance takes its place."""
    return [direction(), *(gradient(node, VECTOR) for node in harmonics(max_degree)[1:])]
