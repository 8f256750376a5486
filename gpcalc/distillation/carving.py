"""Cut a small periodic cell out of a large structure. Molecules stay whole, and are moved apart where faces meet."""

import numpy as np
from ase import Atoms
from scipy.spatial.transform import Rotation

from gpcalc.calculator import structure_of
from gpcalc.domain.bonds import HYDROGEN, bonds_of, groups_of, pairs_within
from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.domain.lattice import Lattice

_LARGEST_MOLECULE = 150  # atoms; more that are bonded count as a network
_CARBON = 6
_LONGEST_CONTACT = 2.8  # Å
_MOST_PUSHES = 300
_EASED = 0.05  # the share of a contact by which two atoms may overlap when the pushing ends, and
_BEARABLE = 0.25  # the share beyond which the cell is given up


class Quarry:
    """A large structure as the pieces that a cut must not break.

    A piece is a molecule or a metal atom, or else an atom of a network together with its hydrogens.

    Attributes:
        atoms: The structure.
        piece_of: [atoms], each atom's piece.
        anchors: [pieces], each piece's heaviest atom, which says where it is.
        has_polymer: Whether a network has both carbon and hydrogen.
    """

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms
        numbers = atoms.numbers
        structure = structure_of(atoms)
        bonds = bonds_of(structure)
        groups = groups_of(len(atoms), bonds)
        is_in_network = np.bincount(groups)[groups] > _LARGEST_MOLECULE
        self.has_polymer = bool(np.isin([HYDROGEN, _CARBON], numbers[is_in_network]).all())
        has_hydrogen = (numbers[bonds.first] == HYDROGEN) | (numbers[bonds.second] == HYDROGEN)
        self.piece_of = groups_of(len(atoms), bonds.where(has_hydrogen | ~is_in_network[bonds.first]))
        heaviest_first = np.argsort(-numbers, kind="stable")
        self.anchors = heaviest_first[np.unique(self.piece_of[heaviest_first], return_index=True)[1]]
        self._lattice = Lattice.from_cell(structure.cell, structure.pbc)

        # [atomic number, atomic number]: how close atoms of different pieces come
        self._contacts = np.full((ATOMIC_NUMBERS, ATOMIC_NUMBERS), _LONGEST_CONTACT)
        pairs = pairs_within(structure, _LONGEST_CONTACT)
        pairs = pairs.where(self.piece_of[pairs.first] != self.piece_of[pairs.second])
        np.minimum.at(self._contacts, (numbers[pairs.first], numbers[pairs.second]), pairs.distances)

    def shortest(self, vectors: np.ndarray) -> np.ndarray:
        """Return the nearest images of some vectors, in as far as the cell is not skewed."""
        fractional = self._lattice.fractional(vectors)
        return self._lattice.cartesian(fractional - self._lattice.wraps_since(fractional, np.zeros(3)))

    def cell_of(self, pieces: np.ndarray, places: np.ndarray, cell: np.ndarray) -> Atoms | None:
        """Put some pieces into a cell, with their anchors at `places`. Return None if they do not fit."""
        place_of_piece = np.full(len(self.anchors), -1)
        place_of_piece[pieces] = np.arange(len(pieces))
        chosen = np.flatnonzero(place_of_piece[self.piece_of] >= 0)
        piece_of = place_of_piece[self.piece_of[chosen]]
        part = self.atoms[chosen]
        part.cell = cell
        from_anchors = self.shortest(part.positions - self.atoms.positions[self.anchors[pieces]][piece_of])
        part.positions = places[piece_of] + from_anchors
        return part if len(part) and self._push_apart(part, piece_of) else None

    def _push_apart(self, part: Atoms, piece_of: np.ndarray) -> bool:
        """Shift and turn the pieces until they are no closer than in the structure. Say whether that has worked."""

        def by_piece(rows: np.ndarray, atoms: np.ndarray) -> np.ndarray:
            sums = np.zeros((piece_of.max() + 1, 3))
            np.add.at(sums, piece_of[atoms], rows)
            return sums

        everyone = np.arange(len(part))
        sizes = np.bincount(piece_of)[:, None]
        for _ in range(_MOST_PUSHES):
            pairs = pairs_within(structure_of(part), _LONGEST_CONTACT)
            unshifted = part.positions[pairs.second] - part.positions[pairs.first]
            is_image = abs(pairs.vectors - unshifted).max(axis=1) > 1e-6
            pairs = pairs.where(is_image | (piece_of[pairs.first] != piece_of[pairs.second]))
            contacts = self._contacts[part.numbers[pairs.first], part.numbers[pairs.second]]
            overlaps = np.maximum(contacts - pairs.distances, 0)
            worst = (overlaps / contacts).max(initial=0)
            if worst < _EASED:
                break

            pushes = -pairs.vectors * (overlaps / np.maximum(pairs.distances, 1e-3))[:, None]
            centres = by_piece(part.positions, everyone) / sizes
            arms = part.positions - centres[piece_of]
            inertias = by_piece(arms**2, everyone).sum(axis=1, keepdims=True) + 1
            shifts = 0.4 * by_piece(pushes, pairs.first) / np.sqrt(sizes)
            turns = 0.4 * by_piece(np.cross(arms[pairs.first], pushes), pairs.first) * np.sqrt(sizes) / inertias
            turned = Rotation.from_rotvec(turns.clip(-0.2, 0.2)[piece_of]).apply(arms)
            part.positions = (centres + shifts.clip(-0.3, 0.3))[piece_of] + turned
        return bool(worst < _BEARABLE)
