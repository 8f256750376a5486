"""Make all the atoms of a crystal's cell from its independent sites. gemmi knows the space groups.

Each operation of the space group maps a site to an image. A site on a mirror or an axis, which is called a special
position, has images that coincide, and those are one atom.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import gemmi
import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from gpcalc.errors import InputError

_SAME_ATOM = 0.1  # Å between images of a site on a special position, whose coordinates are rounded
_COLLISION = 0.5  # Å; no two atoms are closer
_METRIC_TOLERANCE = 3e-3  # on the products of cell vectors, relative to the longest one's square
_ICSD_ORIGINS = {"S": ":1", "Z": ":2"}  # that database marks the choice of origin by a letter after the name


class Collision(InputError):
    """The operations put atoms on top of each other, so they cannot be the structure's."""


class Expansion(NamedTuple):
    """All the atoms that some sites give."""

    atoms: Atoms  # site after site
    multiplicities: np.ndarray  # [sites], how many atoms each has given


def groups_named(name: str, cell: gemmi.UnitCell) -> list[gemmi.SpaceGroup]:
    """Return the space groups that a Hermann-Mauguin symbol may mean.

    There are two if it leaves the choice of origin open, and none if it is unknown. The cell's angles tell
    rhombohedral axes from hexagonal ones.
    """
    name = _in_gemmis_spelling(name)
    groups = {}  # by their full names, so that each is there once
    for origin in ("1", "2"):
        group = gemmi.find_spacegroup_by_name(name, cell.alpha, cell.gamma, prefer=origin)
        if group:
            groups[group.xhm()] = group
    return list(groups.values())


def _in_gemmis_spelling(name: str) -> str:
    """Respell a symbol: P2(1)/n becomes P21/n, F d -3 m Z becomes F d -3 m:2, and P 42/m 21/n 2/m becomes short."""
    name = re.sub(r"[()_]", "", name).strip()
    if marked := re.search(r"\s+([SZ])$", name):
        name = name[: marked.start()] + _ICSD_ORIGINS[marked[1]]
    symbol, colon, setting = name.partition(":")

    # After the lattice's letter, a full symbol has "axis/plane" for each direction, and a short one only the plane.
    parts = symbol.split()
    is_full = "-3" in parts or symbol.count("/") > 1
    if is_full:
        keeps_main_axis = len(parts) > 1 and parts[1][0] in "46" and "-3" not in parts  # tetragonal and hexagonal
        first = 2 if keeps_main_axis else 1
        parts[first:] = [part.rpartition("/")[2] for part in parts[first:]]
    return " ".join(parts) + colon + setting


def suits(group: gemmi.SpaceGroup, cell: gemmi.UnitCell) -> bool:
    """Whether the group's operations map the cell onto itself, up to the rounding of the cell's parameters."""
    longest = max(cell.a, cell.b, cell.c)
    return cell.is_compatible_with_spacegroup(group, eps=_METRIC_TOLERANCE * longest**2)


def expanded(sites: Atoms, operations: Iterable[gemmi.Op]) -> Expansion:
    """Return every distinct image of each site.

    Raises:
        Collision: Two images are too close to be two atoms, and are not one atom either.
    """
    matrices = np.array([operation.float_seitz() for operation in operations])  # [operations, 4, 4]
    if len(matrices) == 1:
        return Expansion(sites, np.ones(len(sites), int))
    rotations = matrices[:, :3, :3]
    translations = matrices[:, :3, 3]
    rotated = np.einsum("oab,sb->soa", rotations, sites.get_scaled_positions(wrap=False))  # [sites, operations, 3]
    images = (rotated + translations).reshape(-1, 3)  # fractional
    site_of_image = np.repeat(np.arange(len(sites)), len(matrices))

    pairs, distances = _close_pairs(images, sites)
    elements = sites.numbers[site_of_image[pairs]]  # [pairs, 2]
    are_one_atom = (distances < _SAME_ATOM) & (elements[:, 0] == elements[:, 1])
    collisions = np.flatnonzero((distances < _COLLISION) & ~are_one_atom)
    if len(collisions):
        first = collisions[0]
        names = [f"{site + 1} ({sites.symbols[site]})" for site in site_of_image[pairs[first]].tolist()]
        raise Collision(f"its symmetry puts images of the sites {' and '.join(names)} {distances[first]:.2f} Å apart")

    repeated = pairs[are_one_atom].max(axis=1)
    kept = np.setdiff1d(np.arange(len(images)), repeated)
    atoms = sites[site_of_image[kept]]
    atoms.set_scaled_positions(images[kept])
    return Expansion(atoms, np.bincount(site_of_image[kept], minlength=len(sites)))


def _close_pairs(images: np.ndarray, sites: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return [pairs, 2] indices of the fractional images that may collide, and their [pairs] distances in Å."""
    # Two points that are d Å apart are about d / height apart, at most, in fractional coordinates.
    least_height = 1 / sites.cell.reciprocal().lengths().max()
    tree = cKDTree(images % 1 % 1, boxsize=1)  # twice, since a tiny negative number wraps to 1 at first
    pairs = tree.query_pairs(_COLLISION / least_height, output_type="ndarray")
    steps = images[pairs[:, 0]] - images[pairs[:, 1]]
    distances = np.linalg.norm((steps - np.rint(steps)) @ sites.cell.array, axis=1)
    return pairs, distances


def same_crystal(one: Atoms, other: Atoms, tolerance: float = _SAME_ATOM) -> bool:
    """Whether two structures with one cell have the same atoms at the same places, in any order, to `tolerance` Å."""
    if len(one) != len(other):
        return False
    tree = cKDTree(one.get_scaled_positions() % 1, boxsize=1)
    fractional_distances, nearest = tree.query(other.get_scaled_positions() % 1)
    farthest = fractional_distances.max() * one.cell.lengths().max()
    return bool(farthest < tolerance and (one.numbers[nearest] == other.numbers).all())
