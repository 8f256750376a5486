"""The merge job: say what shares the model's experts have in a structure, and take the weights that they give."""

from typing import Any

import numpy as np

from gpcalc.errors import InputError
from gpcalc.protocol.messages import Member, Merge, Route
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.state import RankState


def route(state: RankState, request: Route) -> np.ndarray:
    try:
        return _model(state, request.member).expert_shares(request.composition, request.info)
    except InputError as error:  # every rank has the same input, so every rank gets here
        raise Refusal(error) from None


def run(state: RankState, request: Merge) -> None:
    _model(state, request.member).take_merged(request.shares, request.weights)


def _model(state: RankState, member: Member) -> Any:
    models = state.inner_models if member.is_inner else state.models
    return models[member.place]
