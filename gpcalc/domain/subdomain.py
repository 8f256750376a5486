"""One rank's share of a rebuild: its atoms, its ghosts, its list of edges and its halo plan.

The driver tells a rank only which atoms it owns. The ranks work out the rest together, and no rank ever holds the whole
structure. Every rank takes these steps, of which those marked with * are collectives:

1. * It tells every rank its box, which holds all points within reach (cutoff + skin) of its atoms.
2. * It offers each other rank those of its atoms that have a periodic image in that rank's box. Its own atoms and those
     that it is offered are its candidates.
3.   It lists the candidates' images in its box. Such an image is called a site.
4.   It searches the sites for its own atoms' neighbours, which gives its edges.
5. * It tells the others whether the search has found the structure unusable, so that all stop together.
6. * It tells each rank which of its offers an edge uses. Those atoms become its ghosts, and what the others tell it in
     turn becomes the list of rows that it sends in every halo exchange.
7.   It numbers its atoms in local order (see `HaloPlan`), and if it had offers, drops the sites that no edge uses.

An atom is a ghost once, however many of its images are near. Images exist only as sites, so a cell that is thinner than
the cutoff is no special case.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.order import MOST_UNSORTED, compact_order
from gpcalc.domain.region import EMPTY_BOX, atoms_near, images_in, reach_box
from gpcalc.errors import InputError

# Takes an array for each rank, and returns the array that each rank had for this one.
AllToAll = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

# An atom is offered to another rank as one row of float64, which holds whole numbers exactly. These are its columns.
_FRACTIONAL = slice(0, 3)
_ID = 3
_NUMBER = 4


class RefusedElsewhere(Exception):
    """Another rank found the structure unusable, and tells the driver why."""


@dataclass(frozen=True, eq=False)
class Subdomain:
    """All that a rank keeps of a rebuild. Its arrays over atoms are in local order.

    The edges of owned atom `receiver` are those from `edge_starts[receiver]` up to `edge_starts[receiver + 1]`. Each
    names its sender's site, and a site is one periodic image of a local atom:

        site = edge_sites[edge]
        sender = site_atoms[site]
        vector = positions[sender] + site_shifts[site] @ lattice.basis - positions[receiver]

    The positions are those of the images that lie nearest to `reference`. The list holds every edge that was shorter
    than cutoff + skin at the rebuild. On each step, the rank selects those that are then shorter than the cutoff.
    """

    lattice: Lattice
    order: np.ndarray  # [owned]: where each atom stands in the arrays that the driver sends to this rank
    ids: np.ndarray  # [local]: each atom's index in the user's structure
    numbers: np.ndarray  # [local], atomic numbers
    reference: np.ndarray  # [owned, 3]: the fractional coordinates at the rebuild, wrapped
    site_atoms: np.ndarray  # [sites], int32
    site_shifts: np.ndarray  # [sites, 3], whole numbers as float64
    edge_starts: np.ndarray  # [owned + 1]
    edge_sites: np.ndarray  # [edges], int32
    plan: HaloPlan


class Search(Protocol):
    """A neighbour search. It runs on sites, which are images written out as points, so it knows nothing of cells."""

    def __call__(
        self, sites: np.ndarray, own_sites: np.ndarray, cutoff: float, reach: float, site_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the sites that lie within `reach` of each owned atom.

        Args:
            sites: The position of every site, of shape [sites, 3], in Å.
            own_sites: For each owned atom, the index of the site where it lies itself.
            cutoff: The model's cutoff, in Å. The limit on an atom's neighbours applies within it.
            reach: How far to search, in Å.
            site_ids: For each site, its atom's index in the user's structure. Errors name atoms by it.

        Returns:
            The number of edges of each owned atom, and for each edge the site of its sender, as int32. Edges are
            sorted by receiver and then by length, so that kernels read their radial tables in order.

        Raises:
            InputError: If two atoms coincide, or if one has too many neighbours.
        """


@dataclass(frozen=True)
class Peers:
    """What a rebuild needs from the rank that runs it. They are plain functions, so this package needs no torch."""

    rank: int
    size: int  # the number of ranks
    all_to_all: AllToAll
    search: Search  # on this rank's threads or device
    most_unsorted: int = MOST_UNSORTED  # up to so many owned atoms keep the order in which they are given

    def refuse_together(self, error: InputError | None) -> None:
        """Raise on every rank if any has an error, so that none is left waiting. Every rank must call it."""
        # The message's length is its content: one element for an error, and none otherwise.
        message = np.ones(0 if error is None else 1)
        messages = self.all_to_all([message] * self.size)
        if error is not None:
            raise error
        if any(len(received) > 0 for received in messages):
            raise RefusedElsewhere


class Surroundings(NamedTuple):
    """A rank's candidates, and their images in its box."""

    rows: np.ndarray  # [candidates, columns]: the owned atoms' rows, then those offered by rank 0, by rank 1, ...
    offered: list[np.ndarray]  # for each rank, the owned atoms that were offered to it
    offer_sizes: list[int]  # for each rank, how many atoms it has offered to this one
    site_atoms: np.ndarray  # [sites]: the candidate of which each site is an image
    site_shifts: np.ndarray  # [sites, 3]: the lattice vectors from that candidate to the site
    own_sites: np.ndarray  # [owned]: the site where each owned atom lies itself


def surroundings(
    rows: np.ndarray, lattice: Lattice, reach: float, rank: int, ranks: int, all_to_all: AllToAll
) -> Surroundings:
    """Find every image that could be within `reach` Å of an owned atom (steps 1 to 3). Every rank must call it.

    `rows` has shape [owned, columns]. Its first three columns are fractional coordinates, and any others travel along.
    """
    fractional = rows[:, _FRACTIONAL]
    box = reach_box(lattice, fractional, reach)
    boxes = np.array(all_to_all([box] * ranks))
    boxes[rank] = EMPTY_BOX  # its own atoms are candidates already

    offered = atoms_near(lattice, fractional, boxes)
    offers = all_to_all([rows[atoms] for atoms in offered])
    candidates = np.concatenate([rows, *offers])

    site_atoms, site_shifts = images_in(lattice, candidates[:, _FRACTIONAL], box)
    is_of_owned_atom = site_atoms < len(rows)
    is_shifted = site_shifts.any(axis=1)
    return Surroundings(
        rows=candidates,
        offered=offered,
        offer_sizes=[len(offer) for offer in offers],
        site_atoms=site_atoms,
        site_shifts=site_shifts,
        own_sites=np.flatnonzero(is_of_owned_atom & ~is_shifted),
    )


def build_subdomain(
    ids: np.ndarray,
    numbers: np.ndarray,
    positions: np.ndarray,
    lattice: Lattice,
    origin: np.ndarray,
    cutoff: float,
    skin: float,
    peers: Peers,
) -> Subdomain:
    """Take the steps in this module's docstring. Every rank must call it, with the atoms that it owns.

    Args:
        ids: The owned atoms' indices in the user's structure, of shape [owned].
        numbers: Their atomic numbers.
        positions: Their positions, of shape [owned, 3], in Å.
        lattice: The driver's choice of lattice vectors.
        origin: The driver's choice of where to cut the periodic directions open, in fractional coordinates.
        cutoff: The model's cutoff, in Å.
        skin: How far the search reaches beyond the cutoff, in Å.
        peers: The way to the other ranks.

    Raises:
        InputError: If this rank finds that two atoms coincide, or that one has too many neighbours.
        RefusedElsewhere: If only other ranks find that.
    """
    owned = len(ids)
    reach = cutoff + skin
    fractional = lattice.wrap(lattice.fractional(positions), origin)
    compact = compact_order(lattice.cartesian(fractional), peers.most_unsorted)
    owned_rows = np.column_stack([fractional, ids, numbers])[compact]

    near = surroundings(owned_rows, lattice, reach, peers.rank, peers.size, peers.all_to_all)
    candidates = near.rows
    edge_counts, edge_sites = _search_together(near, lattice, cutoff, reach, peers)

    # Step 6: only the offers that an edge uses become ghosts.
    has_offers = len(candidates) > owned  # with none, the passes over all edges are spared, and every site is kept
    site_is_used = np.full(len(near.site_atoms), not has_offers)
    if has_offers:
        site_is_used[edge_sites] = True
    candidate_is_used = np.zeros(len(candidates), bool)
    candidate_is_used[near.site_atoms[site_is_used]] = True
    offer_is_used = candidate_is_used[owned:]
    accepted, requested = _settle_offers(near, offer_is_used, peers)

    # Step 7: interior atoms come first. The sort is stable, so both groups of owned atoms stay in compact order.
    is_boundary = _has_ghost_sender(near, edge_counts, edge_sites) if has_offers else np.zeros(owned, bool)
    owned_candidates = np.argsort(is_boundary, kind="stable")
    ghost_candidates = owned + np.flatnonzero(offer_is_used)
    local_candidates = np.concatenate([owned_candidates, ghost_candidates])
    local_atom_of_candidate = np.zeros(len(candidates), np.int32)
    local_atom_of_candidate[local_candidates] = np.arange(len(local_candidates))

    if has_offers:
        edge_sites = _renumbered_edges(edge_counts, edge_sites, is_boundary, site_is_used)

    plan = HaloPlan(
        owned=owned,
        interior=owned - int(is_boundary.sum()),
        send_rows=local_atom_of_candidate[np.concatenate(requested)].astype(np.int64),
        send_counts=[len(atoms) for atoms in requested],
        receive_counts=[len(offers) for offers in accepted],
    )
    return Subdomain(
        lattice=lattice,
        order=compact[owned_candidates],
        ids=candidates[local_candidates, _ID].astype(np.int64),
        numbers=candidates[local_candidates, _NUMBER].astype(np.int64),
        reference=candidates[owned_candidates, _FRACTIONAL],
        site_atoms=local_atom_of_candidate[near.site_atoms[site_is_used]],
        site_shifts=near.site_shifts[site_is_used],
        edge_starts=np.concatenate([[0], np.cumsum(edge_counts[owned_candidates])]),
        edge_sites=edge_sites,
        plan=plan,
    )


def _renumbered_edges(
    edge_counts: np.ndarray, edge_sites: np.ndarray, is_boundary: np.ndarray, site_is_used: np.ndarray
) -> np.ndarray:
    """The edges follow their receivers into the new order, and the sites that are kept get new numbers."""
    ends_on_boundary = np.repeat(is_boundary, edge_counts)
    boundary_sites = edge_sites[ends_on_boundary]
    interior_edges = len(edge_sites) - len(boundary_sites)
    edge_sites[:interior_edges] = edge_sites[~ends_on_boundary]  # in place, since this is a rebuild's largest array
    edge_sites[interior_edges:] = boundary_sites
    new_number_of_site = np.cumsum(site_is_used, dtype=np.int32) - 1
    return new_number_of_site[edge_sites]


def _search_together(
    near: Surroundings, lattice: Lattice, cutoff: float, reach: float, peers: Peers
) -> tuple[np.ndarray, np.ndarray]:
    """Take steps 4 and 5. Return the number of each owned atom's edges, and the site of each edge's sender."""
    sites = lattice.cartesian(near.rows[near.site_atoms, _FRACTIONAL] + near.site_shifts)
    site_ids = near.rows[near.site_atoms, _ID].astype(np.int64)
    refusal = None
    try:
        edge_counts, edge_sites = peers.search(sites, near.own_sites, cutoff, reach, site_ids)
    except InputError as error:
        refusal = error
    peers.refuse_together(refusal)
    return edge_counts, edge_sites


def _settle_offers(
    near: Surroundings, offer_is_used: np.ndarray, peers: Peers
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Tell every rank which of its offers this one accepts, and learn which of this rank's atoms it needs.

    `offer_is_used` has an entry for each candidate that is not owned.

    Returns:
        Two lists, each with an array for every rank. The first has the places, within that rank's offer, of the atoms
        that this rank accepts. The second has the owned candidates that that rank has accepted.
    """
    offer_ends = np.cumsum(near.offer_sizes)
    accepted = [np.flatnonzero(is_used) for is_used in np.split(offer_is_used, offer_ends[:-1])]
    accepted_by_peers = peers.all_to_all(accepted)
    requested = [atoms[places] for atoms, places in zip(near.offered, accepted_by_peers, strict=True)]
    return accepted, requested


def _has_ghost_sender(near: Surroundings, edge_counts: np.ndarray, edge_sites: np.ndarray) -> np.ndarray:
    """Say for each owned atom whether any of its senders is a ghost, which makes it a boundary atom."""
    owned = len(edge_counts)
    site_is_ghost = near.site_atoms >= owned
    edge_starts = np.cumsum(edge_counts) - edge_counts

    # For an atom with no edges, `reduceat` would give the next atom's first edge, so such atoms are left out.
    has_edges = edge_counts > 0
    result = np.zeros(owned, bool)
    result[has_edges] = np.logical_or.reduceat(site_is_ghost[edge_sites], edge_starts[has_edges])
    return result
