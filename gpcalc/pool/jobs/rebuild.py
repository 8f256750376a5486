"""The rebuild job: give each rank its atoms, and have it find their neighbours."""

from collections.abc import Sequence

from gpcalc.domain.layout import Layout
from gpcalc.pool.budget import Sizes
from gpcalc.pool.client import Client
from gpcalc.protocol.messages import Rebuild, Rebuilt


def run(client: Client, layout: Layout) -> None:
    """Make sure that the ranks hold the atoms and neighbour lists of `layout`. If they already do, nothing is sent.

    The lists are built at the layout's own positions, not at the current ones. A pool that replaces a lost one thus
    gets exactly the same lists, and gives the same bits.

    Raises:
        InputError: If the structure is far too dense, or a step would not fit in memory.
    """
    if layout is client.layout:
        return
    client.layout = None  # if anything below fails, the ranks hold no lists that could be used
    client.moving = None
    reference = layout.reference
    requests = [
        Rebuild(
            ids=ids,
            numbers=reference.numbers[ids],
            positions=reference.positions.take(ids, axis=0),
            lattice=layout.lattice,
            origin=layout.origin,
            composition=layout.composition,
        )
        for ids in layout.owned
    ]
    replies = client.ask(requests, timed=True)
    check_room(client, len(reference.numbers), [reply.body for reply in replies])
    client.layout = layout
    client.report.rebuilds += 1


def check_room(client: Client, atoms: int, sizes: Sequence[Rebuilt]) -> None:
    """Raise an `InputError` if a step would not fit in memory, given the size of each rank's lists."""
    ghosts = sum(size.ghosts for size in sizes)
    skin_edges = sum(size.skin_edges for size in sizes)
    cutoff = client.ready.cutoff
    share_within_cutoff = (cutoff / (cutoff + client.settings.skin)) ** 3  # the ratio of two spheres' volumes
    client.budget.sizes = Sizes(atoms, ghosts, edges=int(share_within_cutoff * skin_edges))
    client.budget.check_step(client.budget.sizes)
