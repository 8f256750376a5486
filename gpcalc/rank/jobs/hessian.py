"""The Hessian job: multiply the Hessian by a batch of directions."""

import numpy as np

from gpcalc.protocol.messages import HessianProducts, Neighbours
from gpcalc.rank.state import RankState


def run(state: RankState, request: HessianProducts) -> np.ndarray:
    """Return the owned atoms' rows of each product: [owned, directions, 3], in eV/Å²."""
    return state.evaluator.hessian_products(request.positions, request.cell, request.info, request.directions)


def neighbours(state: RankState, request: Neighbours) -> np.ndarray:
    """Return [2, edges]: the receiver and the sender of each edge, by their indices in the whole structure."""
    graph = state.evaluator.graph(request.positions, request.cell)
    return graph.ids.cpu().int().numpy()[np.stack([graph.receivers.cpu(), graph.senders.cpu()])]
