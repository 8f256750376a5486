"""The small cells that stand for the user's structure.

A structure that repeats itself, such as a crystal or a slab, gives blocks of whole periods. One that is evenly dense,
such as a liquid or a glass, gives cubes with its density and its composition. Any other is sampled as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from gpcalc.calculator import structure_of
from gpcalc.distillation.carving import Quarry
from gpcalc.domain.bonds import HYDROGEN, Sites
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.partition import emptiest_origin

_CELLS = 3  # that are cut, unless more are needed to have every element
_TRIES = 4  # for each
_LEAST_HEIGHT = 7.0  # Å, of a block
_LEAST_PERIOD = 2.0  # Å
_NEAR = 0.55  # Å: an atom that is shifted by whole periods lands so near to another, however warm the crystal
_LEAST_SHARE = 0.6  # of the atoms that do so, in a structure that repeats itself
_SAMPLED_ATOMS = 400
_ATOMS_PER_BIN = 60
_COMMON_SPECIES = 8  # if there are no more kinds of molecule than this, each cube has one of each
_FIXED = "fixed"  # a column that stands for FixAtoms while the atoms are cut and repeated

Cut = Callable[[int], Atoms | None]  # makes a cell around an atom


class Cells(NamedTuple):
    cells: list[Atoms]
    description: str


def cells_for(given: Atoms, size: int, rng: np.random.Generator, around: int | None = None) -> Cells:
    """Return cells of about `size` atoms, which have every element between them; or one cell `around` an atom."""
    atoms = _plain_copy(given)
    cells = [atoms]
    how = "as it is"
    if _has_charge_or_spin(atoms):
        how = "as it is, since it has a charge or a spin"
    elif len(atoms) > 2 * size:
        how = "as it is, since it cannot be cut into smaller cells"
        if cut := _cut_cells(atoms, size, rng, around):
            cells, how = cut
    elif atoms.pbc.any() and 4 * len(atoms) <= size:
        cells = [atoms.repeat(_block_counts(atoms, np.ones(3, int), size // 2, most=np.where(atoms.pbc, size, 1)))]
        how = "repeated"

    for cell in cells:
        is_fixed = cell.arrays.pop(_FIXED)
        cell.constraints = [FixAtoms(mask=is_fixed)] if is_fixed.any() else []
    return Cells(cells, f"{how}: {', '.join(cell.get_chemical_formula() for cell in cells)}")


def _plain_copy(given: Atoms) -> Atoms:
    """Keep what the teacher and the dynamics read. Of the constraints, that is only which atoms are fixed."""
    atoms = Atoms(given.numbers, given.positions, cell=given.cell, pbc=given.pbc, masses=given.get_masses())
    atoms.info = dict(given.info)
    atoms.arrays[_FIXED] = np.zeros(len(atoms), bool)
    for constraint in given.constraints:
        if type(constraint) is FixAtoms:
            atoms.arrays[_FIXED][constraint.index] = True
    return atoms


def _has_charge_or_spin(atoms: Atoms) -> bool:
    """A part of such a structure would not have its share."""
    return not (np.all(atoms.info.get("charge", 0) == 0) and np.isin(atoms.info.get("spin", 0), (0, 1)).all())


def _cut_cells(atoms: Atoms, size: int, rng: np.random.Generator, around: int | None) -> tuple[list[Atoms], str] | None:
    if not atoms.pbc.any():
        return None
    quarry = Quarry(atoms)
    periods, odd_atoms = _periods_of(atoms, rng)
    counts = _block_counts(atoms, periods, size, most=periods)
    if 2 * counts.prod() <= periods.prod():
        blocks = _cells_from(partial(_block, quarry, periods, counts), atoms, odd_atoms, rng, around)
        if blocks:
            return blocks, "in blocks of its lattice"
    if atoms.pbc.all() and not quarry.has_polymer and _is_evenly_dense(atoms):
        cubes = _cells_from(partial(_cube, quarry, size), atoms, [], rng, around)
        if cubes:
            return cubes, "in cubes of its density and composition"
    return None


def _cells_from(
    cut: Cut, atoms: Atoms, odd_atoms: Sequence[int], rng: np.random.Generator, around: int | None
) -> list[Atoms]:
    """Cut cells around defects, around elements that are still missing, and at random. Return none if that fails."""
    if around is not None:
        cell = cut(around)
        return [] if cell is None else [cell]
    cells: list[Atoms] = []
    missing = np.unique(atoms.numbers)
    for _ in range(_TRIES * (_CELLS + len(missing))):
        centres = np.flatnonzero(np.isin(atoms.numbers, missing)) if len(missing) else np.arange(len(atoms))
        if len(odd_atoms) and len(cells) < _CELLS - 1:
            centres = np.array(odd_atoms)
        cell = cut(int(rng.choice(centres)))
        if cell is not None:
            cells.append(cell)
            missing = np.setdiff1d(missing, cell.numbers)
        if len(cells) >= _CELLS and not len(missing):
            break
    cells.sort(key=lambda cell: -len(set(cell.numbers)))  # the report is about the first
    return [] if len(missing) else cells


# Structures that repeat themselves


def _periods_of(atoms: Atoms, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """Return how often the structure repeats along each cell vector, and the atoms that break that pattern."""
    heavy = np.flatnonzero(atoms.numbers != HYDROGEN)  # hydrogens may be disordered on a sound lattice, as in ice
    heavy = heavy if len(heavy) else np.arange(len(atoms))
    numbers = atoms.numbers[heavy]
    sites = Sites(structure_of(atoms[heavy]), _NEAR)
    numbers_of_sites = np.append(numbers[sites.atoms], -1)  # the tree gives the place after the last for no site

    def found_at(chosen: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        points = sites.wrapped(atoms.positions[heavy[chosen]] + shifts)
        return numbers_of_sites[sites.tree.query(points, distance_upper_bound=_NEAR)[1]]

    periods = np.ones(3, int)
    is_odd = np.zeros(len(heavy), bool)
    sample = rng.integers(len(heavy), size=_SAMPLED_ATOMS)
    for axis in np.flatnonzero(atoms.pbc):
        vector = atoms.cell.array[axis]
        counts = np.arange(2, int(np.linalg.norm(vector) / _LEAST_PERIOD) + 1)
        found = [found_at(sample, np.outer(rng.integers(1, count, len(sample)) / count, vector)) for count in counts]
        # In a random alloy only the sites repeat. But in a compound, half a period may lead to the other element's.
        for shares in ([np.mean(own == numbers[sample]) for own in found], [np.mean(own >= 0) for own in found]):
            if max(shares, default=0) >= _LEAST_SHARE:
                periods[axis] = counts[np.array(shares) >= 0.9 * max(shares)].max()
                is_odd |= found_at(np.arange(len(heavy)), vector / periods[axis]) != numbers
                break
    return periods, heavy[is_odd].tolist()


def _block_counts(atoms: Atoms, periods: np.ndarray, size: int, most: np.ndarray) -> np.ndarray:
    """Return how many periods along each cell vector make a compact block of about `size` atoms."""
    complete = atoms.cell.complete().array
    heights = 1 / np.linalg.norm(np.linalg.inv(complete), axis=0) / periods
    counts = np.ones(3, int)
    while (counts < most).any():
        axis = np.where(counts < most, counts * heights, np.inf).argmin()
        now = len(atoms) * (counts / periods).prod()
        grown = now * (1 + 1 / counts[axis])
        is_high_enough = counts[axis] * heights[axis] >= _LEAST_HEIGHT
        if now * grown > size**2 and (is_high_enough or grown > 2 * size):  # the first: now is nearer to the size
            break
        counts[axis] += 1
    return counts


def _block(quarry: Quarry, periods: np.ndarray, counts: np.ndarray, centre: int) -> Atoms | None:
    atoms = quarry.atoms
    period = Lattice(atoms.cell.complete().array / periods[:, None], counts < periods, np.eye(3))
    coordinates = period.fractional(atoms.positions)  # in periods
    of_anchors = coordinates[quarry.anchors]
    gap = emptiest_origin(period, of_anchors[:: len(of_anchors) // _SAMPLED_ATOMS + 1])
    start = gap + np.round(coordinates[centre] - counts / 2 - gap)
    inside = np.where(period.pbc, (of_anchors - start) % periods, of_anchors)
    pieces = np.flatnonzero(((inside < counts) | ~period.pbc).all(axis=1))
    return quarry.cell_of(pieces, period.cartesian(inside[pieces]), atoms.cell.array * (counts / periods)[:, None])


# Structures that are evenly dense


def _is_evenly_dense(atoms: Atoms) -> bool:
    """Say whether there is hardly any vacuum."""
    side = (_ATOMS_PER_BIN * atoms.cell.volume / len(atoms)) ** (1 / 3)
    bins = np.maximum(np.round(atoms.cell.lengths() / side), 1).astype(int)
    expected = len(atoms) / bins.prod()
    # A thin slab of vacuum may straddle two bins, so the grid is also laid half a bin further.
    for offset in (0, 0.5):
        scaled = (atoms.get_scaled_positions() + offset / bins) % 1
        counts, _ = np.histogramdd(scaled, bins, range=[(0, 1)] * 3)
        if np.mean(counts < 0.3 * expected) > 0.02:
            return False
    return True


def _cube(quarry: Quarry, size: int, centre: int) -> Atoms | None:
    """Take the nearest pieces of each kind, in the proportions of the whole structure."""
    atoms = quarry.atoms
    places = quarry.shortest(atoms.positions[quarry.anchors] - atoms.positions[centre])
    distances = abs(places).max(axis=1)
    sizes = np.bincount(quarry.piece_of)
    formulas = np.column_stack([sizes, np.bincount(quarry.piece_of, atoms.numbers), atoms.numbers[quarry.anchors]])
    _, kind_of, populations = np.unique(formulas, axis=0, return_inverse=True, return_counts=True)

    chosen = [quarry.piece_of[centre : centre + 1]]
    for kind, population in enumerate(populations):
        own = np.flatnonzero(kind_of.ravel() == kind)
        quota = max(round(population * size / len(atoms)), int(len(populations) <= _COMMON_SPECIES))
        chosen.append(own[np.argsort(distances[own])[:quota]])
    pieces = np.unique(np.concatenate(chosen))
    side = math.cbrt(atoms.cell.volume * sizes[pieces].sum() / len(atoms))
    return quarry.cell_of(pieces, places[pieces] + side / 2, side * np.eye(3))
