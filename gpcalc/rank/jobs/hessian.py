"""The Hessian job: multiply the Hessian by a batch of directions."""

import numpy as np

from gpcalc.protocol.messages import HessianProducts, Neighbours
from gpcalc.rank.state import RankState


def run(state: RankState, request: HessianProducts) -> np.ndarray:
    """Return the owned atoms' rows of each product: [owned, directions, 3], in eV/Å²."""
    return state.evaluator.hessian_products(request.positions, request.cell, request.info, request.directions)


def neighbours(state: RankState, request: Neighbours) -> np.ndarray:
    return state.evaluator.neighbours(request.positions, request.cell)
