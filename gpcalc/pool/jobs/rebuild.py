"""The rebuild job: give each rank its atoms, and have it find their neighbours."""

from collections.abc import Sequence

from gpcalc.domain.layout import Layout
from gpcalc.pool.budget import Sizes
from gpcalc.pool.client import Client, KeptLists
from gpcalc.protocol.messages import Rebuild, Rebuilt, Recall

# Calculators that share a pool each have their own lists on the ranks, up to these limits.
_MOST_KEPT_LISTS = 256
_MOST_KEPT_ATOMS = 200_000  # on each rank, at about 0.6 kB


def run(client: Client, layout: Layout, replaced: Layout | None = None) -> None:
    """Make sure that the ranks hold the atoms and neighbour lists of `layout`. If they already do, nothing is sent.

    The lists are built at the layout's own positions, not at the current ones. A pool that replaces a lost one thus
    gets exactly the same lists, and gives the same bits. The ranks keep the lists of all other layouts that are still
    in use, but not those of `replaced`.

    Raises:
        InputError: If the structure is far too dense, or a step would not fit in memory.
    """
    if layout is client.layout:
        return
    client.layout = None  # if anything below fails, the ranks' current lists cannot be used
    client.moving = None
    kept = client.kept_lists.get(layout)
    if kept is not None:
        client.ask([Recall(kept.label)] * len(layout.owned), timed=True)
        client.budget.sizes = kept.sizes
        client.layout = layout
        return

    _drop_lists(client, replaced)
    kept_labels = [own.label for own in client.kept_lists.values()]
    label = max(kept_labels, default=0) + 1
    reference = layout.reference
    requests = [
        Rebuild(
            ids=ids,
            numbers=reference.numbers[ids],
            positions=reference.positions.take(ids, axis=0),
            lattice=layout.lattice,
            origin=layout.origin,
            composition=layout.composition,
            label=label,
            kept_labels=kept_labels,
        )
        for ids in layout.owned
    ]
    replies = client.ask(requests, timed=True)
    check_room(client, len(reference.numbers), [reply.body for reply in replies])
    client.layout = layout
    client.kept_lists[layout] = KeptLists(label, client.budget.sizes)
    client.report.rebuilds += 1


def _drop_lists(client: Client, replaced: Layout | None) -> None:
    """Past the limits the newest go. Were it the oldest, calculators that take turns would all lose theirs."""
    kept = client.kept_lists
    if replaced is not None:
        kept.pop(replaced, None)
    most_atoms = _MOST_KEPT_ATOMS * len(client.pool.ranks)
    while len(kept) >= _MOST_KEPT_LISTS or sum(own.sizes.atoms for own in kept.values()) > most_atoms:
        kept.popitem()


def check_room(client: Client, atoms: int, sizes: Sequence[Rebuilt]) -> None:
    """Raise an `InputError` if a step would not fit in memory, given the size of each rank's lists."""
    ghosts = sum(size.ghosts for size in sizes)
    skin_edges = sum(size.skin_edges for size in sizes)
    cutoff = client.ready.cutoff
    share_within_cutoff = (cutoff / (cutoff + client.settings.skin)) ** 3  # the ratio of two spheres' volumes
    client.budget.sizes = Sizes(atoms, ghosts, edges=int(share_within_cutoff * skin_edges))
    client.budget.check_step(client.budget.sizes)
