"""The merge job: say what shares the model's experts have in a structure, and take the weights that they give."""

import numpy as np

from gpcalc.errors import InputError
from gpcalc.protocol.messages import Merge, Route
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.state import RankState


def route(state: RankState, request: Route) -> np.ndarray:
    try:
        return state.model.expert_shares(request.composition, request.info)
    except InputError as error:  # every rank has the same input, so every rank gets here
        raise Refusal(error) from None


def run(state: RankState, request: Merge) -> None:
    state.model.take_merged(request.shares, request.weights)
