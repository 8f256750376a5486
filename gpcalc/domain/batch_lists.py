"""The neighbour list of a whole batch, as one subdomain that has no ghosts.

A step knows only one lattice. A batch gives it the unit matrix, so that a site's shift is a vector in Å, and each edge
has a site of its own. The list has no skin, and serves only the positions at which it was made.

Python's work for one small structure would outweigh its model's. So all are checked at once, and only those that look
unusual get the exact checks, which also word the errors.
"""

import math
from collections.abc import Collection

import numpy as np

from gpcalc.domain.batch import Batch
from gpcalc.domain.batch_search import BatchSearch, Neighbourhoods
from gpcalc.domain.elements import check_elements
from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.structure import (
    MAX_COORDINATE,
    MAX_NEIGHBOURS,
    SAME_POINT,
    check_apart,
    check_density,
    check_geometry,
    check_neighbours,
)
from gpcalc.domain.subdomain import Subdomain
from gpcalc.errors import InputError

UNIT_CELL = np.eye(3)
_UNIT_LATTICE = Lattice(basis=UNIT_CELL, pbc=np.ones(3, bool), combination=np.eye(3))
_MOST_SKEW = 2.5  # a cell's three lengths multiplied, over its volume; a more skewed one is reduced first
_MOST_LAYERS = 6  # of a cell's images within the cutoff; a thinner one may be too dense


def choose_bases(batch: Batch, cutoff: float, known: Collection[int], model: str) -> tuple[np.ndarray, dict[int, str]]:
    """Return the basis of each structure's `Lattice`, as [structures, 3, 3], and why some structures cannot be used."""
    is_open = batch.pbcs.sum(axis=1) == 0
    bases = np.where(is_open[:, None, None], UNIT_CELL, batch.cells)
    with np.errstate(all="ignore"):  # what is not finite fails the comparisons
        volumes = abs(np.linalg.det(bases))
        lengths = np.linalg.norm(bases, axis=2)
        is_compact = lengths.prod(axis=1) < _MOST_SKEW * volumes
        is_thick = lengths.min(axis=1) > _MOST_SKEW * cutoff / _MOST_LAYERS
        is_roomy = batch.sizes * (4 / 3 * math.pi * cutoff**3) < MAX_NEIGHBOURS * volumes
    is_usual = is_open | (batch.pbcs.all(axis=1) & is_compact & is_thick & is_roomy)
    is_usual &= (abs(batch.cells) < MAX_COORDINATE).all(axis=(1, 2))
    is_good_atom = (abs(batch.positions) < MAX_COORDINATE).all(axis=1) & np.isin(batch.numbers, list(known))
    is_usual &= ~batch.any_atom(~is_good_atom)

    errors = {}
    for place in np.flatnonzero(~is_usual).tolist():
        structure = batch.structure(place)
        try:
            check_geometry(structure)
            check_elements(structure.numbers, known, model)
            lattice = Lattice.from_cell(structure.cell, structure.pbc)
            open_extents = np.ptp(lattice.fractional(structure.positions)[:, ~lattice.pbc], axis=0)
            check_density(len(structure.numbers), lattice.basis[lattice.pbc], open_extents, cutoff)
            bases[place] = lattice.basis
        except InputError as error:
            errors[place] = str(error)
    return bases, errors


def crowding_errors(batch: Batch, found: Neighbourhoods, cutoff: float) -> dict[int, str]:
    """Say which structures have an atom with too many neighbours, or two at one point."""
    errors = {}
    is_crowded = (found.counts > MAX_NEIGHBOURS) | (found.shortest < SAME_POINT)
    for place in np.flatnonzero(batch.any_atom(is_crowded)).tolist():
        rows = batch.rows(place)
        closest = int(found.shortest[rows].argmin())
        try:
            check_neighbours(found.counts[rows], np.arange(batch.sizes[place]), cutoff)
            check_apart(found.shortest[rows][closest], closest, found.nearest[rows][closest] - rows.start)
        except InputError as error:
            errors[place] = str(error)
    return errors


def joined_subdomain(batch: Batch, search: BatchSearch, found: Neighbourhoods) -> Subdomain:
    """List the edges that have been counted. An atom's id is its row in the batch."""
    atoms = len(batch.numbers)
    edge_starts = np.concatenate([[0], np.cumsum(found.counts)])
    site_atoms, site_shifts, edge_sites = search.list(edge_starts)
    return Subdomain(
        lattice=_UNIT_LATTICE,
        order=np.arange(atoms),
        ids=np.arange(atoms),
        numbers=batch.numbers,
        reference=batch.positions,  # so no atom is moved to another image
        site_atoms=site_atoms,
        site_shifts=site_shifts,
        edge_starts=edge_starts,
        edge_sites=edge_sites,
        plan=HaloPlan(atoms, interior=0, send_rows=np.empty(0, np.int64), send_counts=[0], receive_counts=[0]),
    )
