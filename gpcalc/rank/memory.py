"""Estimates of a rank's memory, from which the driver decides whether a structure fits."""

from gpcalc.graph.geometry import PlainGeometry
from gpcalc.protocol.messages import BytesPer
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.planned_term import PlannedTerm

# What the runtime itself holds, beside the terms: positions, lists, forces and edge gradients.
_BYTES_PER_ATOM = 500
_BYTES_PER_EDGE = 18
_REALS_PER_EDGE = 10
_INDEX_BYTES_PER_EDGE = 16  # the plain geometry also holds both ends of each edge as int64
_SECOND_ORDER_FACTOR = 2  # the reverse pass keeps its own autograd graph beside the forward one


def step_bytes(evaluator: Evaluator, fused: bool, bytes_per_real: int) -> BytesPer:
    """Estimate the memory of a step. The terms run in turn, so adding up their peaks errs on the safe side."""
    owned = _BYTES_PER_ATOM
    ghost = _BYTES_PER_ATOM
    edge = _BYTES_PER_EDGE + _REALS_PER_EDGE * bytes_per_real
    if isinstance(evaluator.geometry, PlainGeometry):
        edge += _INDEX_BYTES_PER_EDGE
    for term in evaluator.terms:
        held = term.held_bytes(fused, bytes_per_real)
        owned += held.owned
        ghost += held.ghost
        edge += held.edge
    return BytesPer(owned, ghost, edge)


def hessian_bytes(evaluator: Evaluator, bytes_per_real: int) -> BytesPer:
    """Estimate the memory of Hessian products. Those are steps in float64, or else second derivatives by autograd."""
    if isinstance(evaluator.terms[0], PlannedTerm):
        return step_bytes(evaluator, fused=True, bytes_per_real=8)
    return step_bytes(evaluator, fused=False, bytes_per_real=_SECOND_ORDER_FACTOR * bytes_per_real)
