"""The inner job: load a second model, with an evaluator and a neighbour list of its own."""

from dataclasses import replace

from gpcalc.protocol.messages import LoadInner, Ready
from gpcalc.rank.jobs import start
from gpcalc.rank.state import RankState


def run(state: RankState, request: LoadInner) -> Ready:
    """Replace the inner model.

    Raises:
        Refusal: If any rank cannot load it.
    """
    state.stepper = None
    state.inner = None
    state.inner_models = []
    settings = replace(
        state.settings, head=request.head, dispersion=request.dispersion, trust_checkpoint=request.trust_checkpoint
    )
    with start.refused_together(state.link):
        models, evaluator = start.load(request.sources, settings, state.link, state.evaluator.workspace)
    state.inner_models = models
    state.inner = evaluator
    return start.describe(evaluator, settings, gpu=None)
