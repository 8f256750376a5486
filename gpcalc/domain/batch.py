"""Several whole structures in one set of arrays, and their results in another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpcalc.domain.committee import Members
from gpcalc.domain.structure import Structure, cell_volume

MOST_ATOMS_KEPT_WHOLE = 500  # a larger structure is split in space


@dataclass(frozen=True, eq=False)
class Batch:
    """The atoms of the first structure, then those of the second, and so on. Each has at least one."""

    starts: np.ndarray  # [structures + 1]: structure i has the atoms from starts[i] up to starts[i + 1]
    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3], Å
    cells: np.ndarray  # [structures, 3, 3], Å
    pbcs: np.ndarray  # [structures, 3]
    infos: list[dict[str, Any]]

    @classmethod
    def of(cls, structures: Sequence[Structure]) -> "Batch":
        """There must be at least one."""
        return cls(
            starts=np.cumsum([0, *(len(structure.numbers) for structure in structures)]),
            numbers=np.concatenate([structure.numbers for structure in structures], dtype=np.int64),
            positions=np.concatenate([structure.positions for structure in structures], dtype=np.float64),
            cells=np.array([structure.cell for structure in structures], np.float64),
            pbcs=np.array([structure.pbc for structure in structures], bool),
            infos=[structure.info for structure in structures],
        )

    def __len__(self) -> int:
        return len(self.infos)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[structures]: the atoms of each."""
        return np.diff(self.starts)

    @cached_property
    def places(self) -> np.ndarray:
        """[atoms]: the structure of each."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def rows(self, place: int) -> slice:
        """Return the atoms of one structure."""
        return slice(self.starts[place], self.starts[place + 1])

    def structure(self, place: int) -> Structure:
        rows = self.rows(place)
        return Structure(
            self.numbers[rows], self.positions[rows], self.cells[place], self.pbcs[place], self.infos[place]
        )

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        """Return the atoms of several structures, in their order."""
        sizes = self.sizes[places]
        return np.arange(sizes.sum()) + np.repeat(self.starts[places + 1] - np.cumsum(sizes), sizes)

    def take(self, places: np.ndarray) -> "Batch":
        """Return a batch of some of the structures."""
        rows = self.rows_of(places)
        return Batch(
            starts=np.concatenate([[0], np.cumsum(self.sizes[places])]),
            numbers=self.numbers[rows],
            positions=self.positions.take(rows, axis=0),
            cells=self.cells[places],
            pbcs=self.pbcs[places],
            infos=[self.infos[place] for place in places.tolist()],
        )

    def any_atom(self, is_marked: np.ndarray) -> np.ndarray:
        """From [atoms] to [structures]: whether any of a structure's atoms is marked."""
        return np.logical_or.reduceat(is_marked, self.starts[:-1])


@dataclass(eq=False)
class BatchResults:
    """What a batch's structures give. Where there is an error, the arrays hold nothing of use."""

    starts: list[int]  # as in `Batch`
    energies: np.ndarray  # [atoms], eV
    forces: np.ndarray  # [atoms, 3], eV/Å
    energy: np.ndarray  # [structures], eV
    virials: np.ndarray  # [structures, 6], eV
    volumes: list[float]  # Å³; zero if a cell does not span three dimensions
    shortest: np.ndarray  # [structures], Å: the distance of the closest pair, but at most the cutoff
    members: np.ndarray | None = None  # of a committee: [members, atoms, columns], as `committee.py` lays them out
    errors: dict[int, str] = field(default_factory=dict)  # by the structure's place

    @classmethod
    def empty(cls, batch: Batch) -> "BatchResults":
        atoms = len(batch.numbers)
        return cls(
            starts=batch.starts.tolist(),
            energies=np.zeros(atoms),
            forces=np.zeros((atoms, 3)),
            energy=np.zeros(len(batch)),
            virials=np.zeros((len(batch), 6)),
            volumes=[cell_volume(cell) for cell in batch.cells],
            shortest=np.zeros(len(batch)),
        )

    def rows(self, place: int) -> slice:
        """Return the atoms of one structure."""
        return slice(self.starts[place], self.starts[place + 1])

    def properties(self, place: int) -> dict[str, Any]:
        """Return one structure's by ASE's names. They are copies, so that none keeps the whole batch in memory."""
        rows = self.rows(place)
        energy = self.energy.item(place)
        volume = self.volumes[place]
        found = {
            "energy": energy,
            "free_energy": energy,
            "energies": self.energies[rows].copy(),
            "forces": self.forces[rows].copy(),
        }
        if volume:
            found["stress"] = self.virials[place] / volume
        if self.members is not None:
            found |= Members.from_rows(self.members[:, rows]).properties(volume)
        return found
