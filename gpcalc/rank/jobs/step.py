"""The step job: compute the energies, forces and virials of the owned atoms."""

from gpcalc.domain.committee import Members
from gpcalc.protocol.messages import ClosePair, Step, Stepped
from gpcalc.rank.contacts import closest_implausible_pair
from gpcalc.rank.evaluator import Totals
from gpcalc.rank.state import RankState


def run(state: RankState, request: Step) -> Stepped:
    """Evaluate all terms at the request's positions, with the neighbour list of the last rebuild."""
    totals = state.evaluator.evaluate(request.positions, request.cell, request.info, request.velocities)
    return describe(state, totals, closest_implausible_pair(state.evaluator.subdomain, totals.edges))


def describe(state: RankState, totals: Totals, close_pair: ClosePair | None) -> Stepped:
    """Make the message that carries the last evaluation's totals."""
    return Stepped(
        energies=totals.energies,
        forces=totals.forces,
        virials=totals.virials.astype(state.settings.dtype),
        edge_counts=totals.edge_counts,
        energy=float(totals.energies.sum()),
        virial=totals.virial,
        close_pair=close_pair,
        ghosts=state.evaluator.subdomain.plan.ghosts,
        heat_flux=totals.heat_flux,
        members=None if totals.members is None else Members.from_rows(totals.members),
    )
