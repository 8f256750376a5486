"""What follows from an edge's vector alone: its length, the cutoff's envelope, and the rotation into its frame.

The rotation of each degree, its Wigner matrix, is a polynomial in that of degree 1. There are no angles, and so no
poles: an edge along an axis is like any other.
"""

from typing import NamedTuple

import numpy as np

from gpcalc.kernels.expression import ONE, Expr, apply, total
from gpcalc.kernels.irreps import clebsch_gordan
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.kernels.programs.stages import Home
from gpcalc.kernels.programs.writer import ProgramWriter

Wigner = dict[int, list[Expr]]  # by the order in the edge's frame: the factor of each component of the same degree


class Frame(NamedTuple):
    """Cells that any formula of the program may read."""

    distance: Expr
    envelope: Expr
    wigners: list[Wigner]  # by degree


def describe_frame(writer: ProgramWriter, spec: EscnSpec, max_order: int) -> Frame:
    """Declare the arguments `vectors` and `edge_weights`, and compute the rotations' rows up to `max_order`."""
    vectors = writer.given("vectors", 3, Home.ROW, scalars=True)
    edge_weights = writer.given("edge_weights", 1, Home.ROW, scalars=True)
    geometry = writer.scratch("geometry", 5, scalars=True)
    distance, envelope, *direction = (geometry[column] for column in range(geometry.width))

    square = total(vectors[axis] * vectors[axis] for axis in range(3))
    inverse = apply("rsqrt", square)
    results = {distance: square * inverse, envelope: edge_weights[0] * _envelope(square * inverse * (1 / spec.cutoff))}
    writer.formula(1, results | {cell: vectors[axis] * inverse for axis, cell in enumerate(direction)})

    wigners: list[Wigner] = [{0: [ONE]}]
    for degree in range(1, spec.max_degree + 1):
        most = min(degree, max_order)
        orders = range(-most, most + 1)
        if degree == 1:
            rotation = _rotation(*direction)
            rows = {order: rotation[order] for order in orders}
        else:
            rows = {order: _next_row(wigners[degree - 1], wigners[1], degree, order) for order in orders}
        wigners.append(_computed(writer, f"wigner_{degree}", rows))
    return Frame(distance, envelope, wigners)


def _envelope(x: Expr) -> Expr:
    """1 - 21 x⁵ + 35 x⁶ - 15 x⁷, with its triple zero at the cutoff taken out, so that no digits cancel there."""
    rest = 1.0 - x
    return rest * rest * rest * (1.0 + x * (3.0 + x * (6.0 + x * (10.0 + 15.0 * x))))


def _rotation(x: Expr, y: Expr, z: Expr) -> Wigner:
    """A rotation that takes the unit vector to the y axis (Duff et al., JCGT 6, 1, 2017)."""
    sign = 2.0 * apply("step", y) - 1.0
    k = apply("reciprocal", 1.0 + sign * y)
    return {
        -1: [1.0 - k * x * x, -1.0 * (sign * x), -1.0 * (k * x * z)],
        0: [x, y, z],
        1: [-1.0 * (sign * (k * x * z)), -1.0 * z, sign * (1.0 - k * z * z)],
    }


def _next_row(before: Wigner, first: Wigner, degree: int, order: int) -> list[Expr]:
    """One row of a Wigner matrix, from the matrices of the degree before and of degree 1.

    A component is the projection of a product of two lower ones. Where it can, this takes the same order of the
    degree before, times order 0, so that no row above the highest order is ever needed.
    """
    coupling = clebsch_gordan(degree - 1, 1, degree)  # [component before, component of degree 1, component]
    of_row = coupling[:, :, degree + order]
    pairs = [[degree - 1 + order, 1]] if abs(order) < degree else np.argwhere(of_row).tolist()
    squared_length = sum(of_row[a, b] ** 2 for a, b in pairs)

    row = []
    for of_column in coupling.transpose(2, 0, 1):
        terms = []
        for a, b in pairs:
            for c, d in np.argwhere(of_column).tolist():
                coefficient = float(of_row[a, b] * of_column[c, d] / squared_length)
                terms.append(coefficient * (before[a - (degree - 1)][c] * first[b - 1][d]))
        row.append(total(terms))
    return row


def _computed(writer: ProgramWriter, name: str, rows: Wigner) -> Wigner:
    """Compute the rows into a new field, and return its cells in their place."""
    size = len(rows[0])
    field = writer.scratch(name, len(rows) * size, scalars=True)
    cells = {}
    for index, (order, row) in enumerate(rows.items()):
        cells[order] = [field[index * size + column] for column in range(size)]
        writer.formula(1, dict(zip(cells[order], row, strict=True)))
    return cells
