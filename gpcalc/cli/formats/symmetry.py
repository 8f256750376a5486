"""From a crystal's independent sites to all atoms of its cell. gemmi knows the space groups."""

import re
from collections.abc import Iterable

import gemmi
import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from gpcalc.errors import InputError

_SAME_ATOM = 0.1  # Å between copies of a site on a special position, whose coordinates are rounded
_COLLISION = 0.5  # Å; no two atoms are closer


class Collision(InputError):
    """The operations put atoms on top of each other, so they cannot be the structure's."""


def groups_named(name: str, cell: gemmi.UnitCell) -> list[gemmi.SpaceGroup]:
    """Those that a Hermann-Mauguin symbol may mean: two where it leaves the origin open, and none if it is unknown."""
    name = re.sub(r"[()_]", "", name).strip()
    name = re.sub(r"\s+([SZ])$", lambda found: {"S": ":1", "Z": ":2"}[found[1]], name)  # as the ICSD marks origins
    short, colon, setting = name.partition(":")
    parts = short.split()
    if "-3" in parts or short.count("/") > 1:  # a full symbol gives the axes as well as the planes
        keeps_axis = len(parts) > 1 and parts[1][0] in "46" and "-3" not in parts
        parts[1 + keeps_axis :] = [part.rpartition("/")[2] for part in parts[1 + keeps_axis :]]
    name = " ".join(parts) + colon + setting
    found = (gemmi.find_spacegroup_by_name(name, cell.alpha, cell.gamma, prefer=origin) for origin in "12")
    return list({group.xhm(): group for group in found if group}.values())


def suits(group: gemmi.SpaceGroup, cell: gemmi.UnitCell) -> bool:
    """Whether its operations map the cell onto itself, up to the rounding of the cell's parameters."""
    return cell.is_compatible_with_spacegroup(group, eps=3e-3 * max(cell.a, cell.b, cell.c) ** 2)


def expanded(sites: Atoms, operations: Iterable[gemmi.Op]) -> tuple[Atoms, np.ndarray]:
    """Every distinct image of each site, site after site, and how many each has given."""
    matrices = np.array([operation.float_seitz() for operation in operations])
    if len(matrices) == 1:
        return sites, np.ones(len(sites), int)
    fractional = np.einsum("oab,sb->soa", matrices[:, :3, :3], sites.get_scaled_positions(wrap=False))
    fractional = (fractional + matrices[:, :3, 3]).reshape(-1, 3)
    origins = np.repeat(np.arange(len(sites)), len(matrices))

    least_height = 1 / sites.cell.reciprocal().lengths().max()
    tree = cKDTree(fractional % 1 % 1, boxsize=1)  # a tiny negative number wraps to 1 at first
    pairs = tree.query_pairs(_COLLISION / least_height, output_type="ndarray")
    steps = fractional[pairs[:, 0]] - fractional[pairs[:, 1]]
    distances = np.linalg.norm((steps - np.rint(steps)) @ sites.cell.array, axis=1)
    first, second = sites.numbers[origins[pairs]].T
    same = (distances < _SAME_ATOM) & (first == second)
    for index in np.flatnonzero((distances < _COLLISION) & ~same)[:1]:
        one, other = (f"{site + 1} ({sites.symbols[site]})" for site in origins[pairs[index]].tolist())
        raise Collision(f"its symmetry puts images of the sites {one} and {other} {distances[index]:.2f} Å apart")

    kept = np.setdiff1d(np.arange(len(origins)), pairs[same].max(axis=1))
    atoms = sites[origins[kept]]
    atoms.set_scaled_positions(fractional[kept])
    return atoms, np.bincount(origins[kept], minlength=len(sites))


def same_crystal(one: Atoms, other: Atoms, tolerance: float = _SAME_ATOM) -> bool:
    """Whether they have the same atoms at the same places, in any order."""
    if len(one) != len(other):
        return False
    tree = cKDTree(one.get_scaled_positions() % 1, boxsize=1)
    distances, nearest = tree.query(other.get_scaled_positions() % 1)
    return distances.max() * one.cell.lengths().max() < tolerance and (one.numbers[nearest] == other.numbers).all()
