"""The step job: compute the energies, forces and virials of the owned atoms."""

from gpcalc.protocol.messages import Step, Stepped
from gpcalc.rank.contacts import closest_implausible_pair
from gpcalc.rank.state import RankState


def run(state: RankState, request: Step) -> Stepped:
    """Evaluate all terms at the request's positions, with the neighbour list of the last rebuild."""
    totals = state.evaluator.evaluate(request.positions, request.cell, request.info)
    subdomain = state.evaluator.subdomain
    return Stepped(
        energies=totals.energies,
        forces=totals.forces,
        virials=totals.virials.astype(state.settings.dtype),
        edge_counts=totals.edge_counts,
        energy=float(totals.energies.sum()),
        virial=totals.virial,
        close_pair=closest_implausible_pair(subdomain, totals.edges),
        ghosts=subdomain.plan.ghosts,
    )
