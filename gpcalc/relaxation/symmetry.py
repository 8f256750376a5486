"""A crystal's space group, and averages over it. spglib finds the group."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError

TOLERANCE = 0.01  # Å, as in ASE's FixSymmetry
MOST_ATOMS = 2000  # spglib's time grows with their square


def find_group(cell: np.ndarray, positions: np.ndarray, kinds: np.ndarray, tolerance: float) -> Any:
    """Return spglib's dataset, or None if it finds none, as with atoms that nearly coincide."""
    import spglib  # most ranks and commands never need it

    crystal: Any = cell, positions @ np.linalg.inv(cell), kinds
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # spglib is changing from returning None to raising
        try:
            return spglib.get_symmetry_dataset(crystal, symprec=tolerance)
        except spglib.error.SpglibError:
            return None


class Symmetry:
    """The operations that map a structure onto itself, and its held coordinates onto each other.

    A supercell has very many. So an average is taken in two parts: over the atoms that are copies of one primitive
    atom, and then over one operation for each rotation.

    Attributes:
        structure: The given one, moved by up to about the tolerance so that it has the symmetry exactly.
    """

    def __init__(self, structure: Structure, free: np.ndarray | None, tolerance: float, with_cell: bool) -> None:
        """Raises an `InputError` if the group cannot be found."""
        if structure.pbc.sum() < 2:
            raise InputError("symmetry can be kept only in a structure that is periodic in two or three directions")
        if len(structure.numbers) > MOST_ATOMS:
            raise InputError(f"symmetry can be kept for up to {MOST_ATOMS:,} atoms, not {len(structure.numbers):,}")
        if free is not None and (free.any(axis=1) != free.all(axis=1)).any():
            raise InputError("symmetry cannot be kept together with FixCartesian")
        basis = _closed_basis(structure)
        kinds = structure.numbers if free is None else 2 * structure.numbers + free[:, 0]
        group = find_group(basis, structure.positions, kinds, tolerance)
        if group is None:
            raise InputError(f"spglib finds no space group: are some atoms within {tolerance:g} Å of each other?")

        self._copy_of = np.asarray(group.mapping_to_primitive)  # [atoms]: each one's primitive atom
        _, samples = np.unique(self._copy_of, return_index=True)
        rotations, firsts = np.unique(group.rotations, axis=0, return_index=True)
        fractional = structure.positions @ np.linalg.inv(basis)
        images = fractional[samples] @ rotations.swapaxes(1, 2) + group.translations[firsts][:, None]
        met = _nearest_atoms(fractional, images, np.linalg.norm(basis, axis=1))  # [rotations, primitive atoms]
        self._targets = self._copy_of[met]

        exact_basis = basis @ _symmetrising_strain(basis, rotations)
        self._rotations = np.linalg.inv(exact_basis) @ rotations.swapaxes(1, 2) @ exact_basis  # of Cartesian rows

        # Each copy is first put a whole primitive vector from its sample. The operations then say where those belong.
        primitive = np.asarray(group.primitive_lattice) @ np.linalg.inv(basis)
        offsets = _beyond_lattice(fractional - fractional[samples][self._copy_of], primitive)
        misses = _beyond_lattice(fractional[samples][self._targets] - images, primitive) @ exact_basis
        shifts = (misses @ self._rotations.swapaxes(1, 2)).mean(axis=0)
        moves = shifts[self._copy_of] - offsets @ exact_basis
        if free is not None:
            moves *= free
        strain = np.linalg.solve(basis, exact_basis) if with_cell else np.eye(3)
        self.structure = replace(
            structure, positions=structure.positions @ strain + moves, cell=structure.cell @ strain
        )

    def average_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the symmetric part of [atoms, 3], such as forces."""
        means = np.zeros((self._targets.shape[1], 3))
        np.add.at(means, self._copy_of, vectors)
        means *= len(means) / len(vectors)
        return (means[self._targets] @ self._rotations.swapaxes(1, 2)).mean(axis=0)[self._copy_of]

    def average_tensor(self, tensor: np.ndarray) -> np.ndarray:
        """Return the symmetric part of [3, 3], such as a stress."""
        return (self._rotations @ tensor @ self._rotations.swapaxes(1, 2)).mean(axis=0)


def _closed_basis(structure: Structure) -> np.ndarray:
    """Return short lattice vectors. A sheet gets a third, which is too long for any operation to mix with the rest."""
    lattice = Lattice.from_cell(structure.cell, structure.pbc)
    basis = lattice.basis.copy()
    thickness = np.ptp(lattice.fractional(structure.positions)[:, ~lattice.pbc], axis=0)
    basis[~lattice.pbc] *= (3 * thickness + np.linalg.norm(basis, axis=1).sum())[:, None]
    return basis


def _nearest_atoms(fractional: np.ndarray, points: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the atom that has an image nearest to each of [..., 3] points, in a cell with these lengths."""
    from scipy.spatial import cKDTree  # slow to import

    wrapped = fractional % 1 * lengths % lengths  # the first remainder may round up to 1
    _, nearest = cKDTree(wrapped, boxsize=lengths).query(points * lengths)
    return np.asarray(nearest)


def _beyond_lattice(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return what is left of [..., 3] vectors that nearly belong to a lattice."""
    return vectors - np.rint(vectors @ np.linalg.inv(basis)) @ basis


def _symmetrising_strain(basis: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that gives the basis the mean of its rotated metrics."""
    metric = (rotations.swapaxes(1, 2) @ (basis @ basis.T) @ rotations).mean(axis=0)
    inverse = np.linalg.inv(basis)
    squares, axes = np.linalg.eigh(inverse @ metric @ inverse.T)
    return (axes * np.sqrt(squares)) @ axes.T
