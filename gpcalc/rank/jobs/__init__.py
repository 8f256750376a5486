"""What a rank does with each kind of request. The file of the same name in `gpcalc.pool.jobs` sends that request.

    start.py     join the other ranks, load the model, and make the evaluator
    rebuild.py   take over some atoms, and find their neighbours
    merge.py     take the weights of a mixture of experts for one structure
    step.py      compute energies, forces and virials
    batch.py     do the same for some whole structures, alone
    relax.py     relax some whole structures for a while, alone
    hessian.py   multiply the Hessian by some directions
    inner.py     load a second model, for the inner steps of dynamics
    advance.py   take over some atoms with their momenta, and move them for many steps
    learn.py     find the gradient of a loss, and write a trained model

A job is a function `run(state, request)` that returns the body of the reply. To add one, write its file, and give it
a row in `JOBS`.
"""

from collections.abc import Callable
from typing import Any

from gpcalc.protocol.messages import (
    Advance,
    BeginTraining,
    EvaluateBatch,
    Export,
    HessianProducts,
    Idle,
    Learn,
    LoadInner,
    Merge,
    Neighbours,
    Place,
    Rebuild,
    Recall,
    Refused,
    RelaxBatch,
    Route,
    Start,
    Step,
)
from gpcalc.rank.jobs import advance, batch, hessian, inner, learn, merge, rebuild, relax, start, step
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.state import RankState

JOBS: dict[type, Callable[[RankState, Any], object]] = {
    Start: start.run,
    Rebuild: rebuild.run,
    Recall: rebuild.recall,
    Route: merge.route,
    Merge: merge.run,
    Step: step.run,
    EvaluateBatch: batch.run,
    RelaxBatch: relax.run,
    HessianProducts: hessian.run,
    Neighbours: hessian.neighbours,
    LoadInner: inner.run,
    Place: advance.place,
    Advance: advance.run,
    BeginTraining: learn.begin,
    Learn: learn.run,
    Idle: learn.idle,
    Export: learn.export,
}


def answer(state: RankState, request: object) -> object:
    """Run the job that the request's type names, and return the body of the reply."""
    job = JOBS[type(request)]
    try:
        return job(state, request)
    except Refusal as refusal:
        return Refused(refusal.error)
