"""The sizes and choices of an eSCN network, and the layouts of its rows.

An atom's features are [component, channel]. The components are those of the spherical harmonics: degree after degree,
and within degree l, the orders from -l to l. In an edge's own frame, where the edge lies along y, only the orders up
to `max_order` are kept, and they are sorted by order: see `edge_components`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpcalc.kernels.ops.harmonics import harmonic_count

ACTIVATIONS = ("gate", "s2")
FEED_FORWARDS = ("spectral", "grid")
NORMS = ("rms_norm_sh", "layer_norm_sh", "layer_norm")

NORM_EPSILON = 1e-5
EMBEDDING_DIVISOR = 5.0  # of the sum over an atom's edges that gives its first features


class Component(NamedTuple):
    degree: int
    order: int

    @property
    def number(self) -> int:
        """Its place among the components of an atom's features."""
        return self.degree * (self.degree + 1) + self.order


class Term(NamedTuple):
    """One block of the second SO(2) convolution's matrices, as seen from an output degree."""

    order: int  # never negative
    input_degree: int
    imaginary: bool


@dataclass(frozen=True)
class EscnSpec:
    """All that decides an eSCN network's code."""

    max_degree: int
    max_order: int
    channels: int
    hidden_channels: int
    edge_channels: int  # of the radial networks' hidden layers
    gaussians: int
    cutoff: float  # Å
    activation: str  # between the two SO(2) convolutions
    feed_forward: str
    norm: str
    grid_resolution: int | None

    @property
    def components(self) -> int:
        return harmonic_count(self.max_degree)

    @property
    def width(self) -> int:
        """Of an atom's features."""
        return self.components * self.channels

    @property
    def gaussian_exponent(self) -> float:
        """Each Gaussian is exp(this × the squared distance from its centre). It is twice as wide as their spacing."""
        spacing = self.cutoff / (self.gaussians - 1)
        return -0.5 / (2 * spacing) ** 2

    @property
    def gates(self) -> int:
        """How many further scalars for each hidden channel the first convolution gives to the activation."""
        return self.max_degree if self.activation == "gate" else 1

    @property
    def norm_groups(self) -> list[range]:
        """The degrees in one group are divided by the same root mean square."""
        degrees = self.degrees()
        if self.norm == "rms_norm_sh":
            return [degrees]
        if self.norm == "layer_norm_sh":
            return [degrees[:1], degrees[1:]]
        return [degrees[degree : degree + 1] for degree in degrees]

    def degrees(self, order: int = 0) -> range:
        """Those that have this order."""
        return range(abs(order), self.max_degree + 1)

    def orders(self, degree: int) -> range:
        """The orders from zero up that this degree keeps in an edge's frame."""
        return range(min(degree, self.max_order) + 1)

    @cached_property
    def edge_components(self) -> list[Component]:
        """Those of order 0, then of 1 and of -1, and so on. Orders m and -m are the two parts of a complex number."""
        orders = [0]
        for order in range(1, self.max_order + 1):
            orders += [order, -order]
        return [Component(degree, order) for order in orders for degree in self.degrees(order)]

    def terms(self, degree: int) -> list[Term]:
        """The blocks of the second convolution that lead to this degree."""
        terms = []
        for order in self.orders(degree):
            for input_degree in self.degrees(order):
                terms.append(Term(order, input_degree, imaginary=False))
                if order > 0:
                    terms.append(Term(order, input_degree, imaginary=True))
        return terms

    def sums_start(self, degree: int) -> int:
        """Where a degree begins in a receiver's sums, which are [degree][order][term][hidden channel]."""
        return sum((2 * lower + 1) * len(self.terms(lower)) for lower in range(degree)) * self.hidden_channels

    @property
    def sums_width(self) -> int:
        return self.sums_start(self.max_degree + 1)

    def grid_shape(self, max_order: int) -> tuple[int, int]:
        """The latitudes and longitudes of the grid on the sphere, for components up to this order."""
        if self.grid_resolution is not None:
            return self.grid_resolution, self.grid_resolution
        latitudes = 2 * (self.max_degree + 1)
        if max_order == self.max_degree:
            return latitudes, latitudes + 1
        return latitudes, 2 * max_order + 1
