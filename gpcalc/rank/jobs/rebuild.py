"""The rebuild job: take over the atoms that the driver assigns, and find their neighbours."""

from gpcalc.protocol.messages import Rebuild, Rebuilt, Recall
from gpcalc.rank.state import RankState


def run(state: RankState, request: Rebuild) -> Rebuilt:
    """Replace the evaluator's neighbour list and halo, and say how large they are."""
    state.kept_lists = {label: state.kept_lists[label] for label in request.kept_labels}
    state.evaluator.rebuild(
        ids=request.ids,
        numbers=request.numbers,
        positions=request.positions,
        lattice=request.lattice,
        origin=request.origin,
        composition=request.composition,
    )
    assert state.evaluator.shard is not None
    state.kept_lists[request.label] = state.evaluator.shard
    return sizes(state)


def recall(state: RankState, request: Recall) -> None:
    state.evaluator.shard = state.kept_lists[request.label]


def sizes(state: RankState) -> Rebuilt:
    """Say how large the evaluator's neighbour list and halo are."""
    subdomain = state.evaluator.subdomain
    return Rebuilt(ghosts=subdomain.plan.ghosts, skin_edges=len(subdomain.edge_sites))
