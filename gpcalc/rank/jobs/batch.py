"""The batch job: compute the results of some whole structures, with no word to the other ranks."""

import torch

from gpcalc.protocol.messages import EvaluateBatch, EvaluatedBatch, RelaxBatch
from gpcalc.rank.batcher import Batcher
from gpcalc.rank.state import RankState


def run(state: RankState, request: EvaluateBatch) -> EvaluatedBatch:
    batcher = batcher_for(state, request)
    results, close_pair = batcher.evaluate(request.batch)
    return EvaluatedBatch(results, close_pair, batcher.costs)


def batcher_for(state: RankState, request: EvaluateBatch | RelaxBatch) -> Batcher:
    """It has lists of its own, so those of other jobs stay as they are."""
    return Batcher(state.evaluator, getattr(torch, state.settings.dtype), request.model_name, request.most_atoms)
