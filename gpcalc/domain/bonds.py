"""Close pairs, bonds and molecules of a whole structure, found in the driver with no model."""

from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii
from ase.symbols import Symbols
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.region import images_in, reach_box
from gpcalc.domain.structure import Structure

HYDROGEN = 1

_LONGEST_BOND = 1.25  # times the sum of the covalent radii
# Only these form molecules. A metal's covalent radius would also take in the ions and the solvent around it.
_NON_METALS = Symbols.fromsymbols("HBCNOFSiPSClAsSeBrTeI").numbers


class Pairs(NamedTuple):
    """Each pair is listed in both orders."""

    first: np.ndarray
    second: np.ndarray
    vectors: np.ndarray  # [pairs, 3], from the first to the second's image
    distances: np.ndarray

    def where(self, is_kept: np.ndarray) -> "Pairs":
        return Pairs(*(array[is_kept] for array in self))


class Sites:
    """The atoms of a structure, and their periodic images up to some distance from its cell.

    Attributes:
        atoms: [sites], the atom of which each is an image.
        tree: Their positions.
    """

    def __init__(self, structure: Structure, reach: float) -> None:
        self._lattice = lattice = Lattice.from_cell(structure.cell, structure.pbc)
        fractional = lattice.wrap(lattice.fractional(structure.positions), np.zeros(3))
        corners = np.where(lattice.pbc, np.array([[0], [1]]), fractional[0])
        self.atoms, shifts = images_in(lattice, fractional, reach_box(lattice, np.vstack([fractional, corners]), reach))
        self.tree = KDTree(lattice.cartesian(fractional[self.atoms] + shifts))

    def wrapped(self, positions: np.ndarray) -> np.ndarray:
        """Move some points into the cell, where the tree can be asked about them."""
        return self._lattice.cartesian(self._lattice.wrap(self._lattice.fractional(positions), np.zeros(3)))


def pairs_within(structure: Structure, reach: float) -> Pairs:
    """Return the pairs that are at most `reach` Å apart."""
    sites = Sites(structure, reach)
    positions = sites.wrapped(structure.positions)
    found = KDTree(positions).sparse_distance_matrix(sites.tree, reach, output_type="ndarray")
    vectors = sites.tree.data[found["j"]] - positions[found["i"]]
    pairs = Pairs(found["i"], sites.atoms[found["j"]], vectors, found["v"])
    return pairs.where((pairs.first != pairs.second) | (pairs.distances > 1e-6))


def bonds_of(structure: Structure) -> Pairs:
    """Return the covalent bonds between non-metals. A hydrogen atom has only its shortest."""
    numbers = structure.numbers
    radii = np.where(np.isin(numbers, _NON_METALS), _LONGEST_BOND * covalent_radii[numbers], -np.inf)
    pairs = pairs_within(structure, max(2 * radii.max(), 0))
    pairs = pairs.where(pairs.distances < radii[pairs.first] + radii[pairs.second])
    shortest = np.full(len(numbers), np.inf)
    np.minimum.at(shortest, pairs.first, pairs.distances)
    longest = np.where(numbers == HYDROGEN, shortest + 1e-9, np.inf)
    return pairs.where(pairs.distances <= np.minimum(longest[pairs.first], longest[pairs.second]))


def groups_of(atoms: int, bonds: Pairs) -> np.ndarray:
    """Return [atoms]: the same number for atoms that these bonds connect."""
    ends = bonds.first.astype(np.int32), bonds.second.astype(np.int32)
    matrix = coo_array((np.ones(len(bonds.first), bool), ends), shape=(atoms, atoms))
    return connected_components(matrix, directed=False)[1]
