"""What a run carries from one whole step to the next.

It has two parts. `Common` is what all ranks agree on. The rest is a dict of arrays with a row for each atom, which the
driver stores and hands to new owners without knowing what they mean. No array is ever changed once it is part of a
whole step, so keeping a step costs no copy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpcalc.motion.balance import Balance

# The names of the per-atom arrays that every run has. Each is [atoms, 3].
POSITIONS = "positions"
MOMENTA = "momenta"
LISTED_POSITIONS = "listed_positions"  # where the atoms were when the neighbour lists were built

Chain = tuple[float, float, float]  # the momenta of a Nosé-Hoover chain
_AT_REST = np.zeros((3, 3))


@dataclass(slots=True)
class Bath:
    """The variables of the thermostat and the barostat."""

    thermal_energy: float  # kT in eV, and
    pressure: float  # in eV/Å³: the targets of the last step
    heat: float = 0.0  # eV: what has left the atoms for good, less the work that ramps have done
    chain: Chain = (0.0, 0.0, 0.0)  # acts on the atoms
    cell_chain: Chain = (0.0, 0.0, 0.0)  # acts on the cell
    cell_momentum: np.ndarray | None = None  # [3, 3], symmetric; only under a barostat

    @classmethod
    def at_rest(cls, thermal_energy: float, pressure: float, has_barostat: bool) -> "Bath":
        """Make the bath with which a run starts."""
        return cls(thermal_energy, pressure, cell_momentum=_AT_REST if has_barostat else None)

    def copy(self) -> "Bath":
        """Return a bath that can be changed without changing this one."""
        return Bath(self.thermal_energy, self.pressure, self.heat, self.chain, self.cell_chain, self.cell_momentum)

    def to_floats(self) -> list[float]:
        """List all variables, in the order in which they are declared."""
        floats = [self.thermal_energy, self.pressure, self.heat, *self.chain, *self.cell_chain]
        if self.cell_momentum is not None:
            floats += self.cell_momentum.ravel().tolist()
        return floats

    @classmethod
    def from_floats(cls, floats: list[float]) -> "Bath":
        """Undo `to_floats`."""
        return cls(
            thermal_energy=floats[0],
            pressure=floats[1],
            heat=floats[2],
            chain=(floats[3], floats[4], floats[5]),
            cell_chain=(floats[6], floats[7], floats[8]),
            cell_momentum=np.reshape(floats[9:], (3, 3)) if floats[9:] else None,
        )


class Sums(NamedTuple):
    """What the ranks have added up at a whole step.

    They are carried along because a thermostat scales them after they were taken. Taken again from the scaled momenta,
    they would differ in their last bits.
    """

    potential: float  # eV
    kinetic: float  # eV
    # If no thermostat or barostat acted, then after the next step no atom would be further than `farthest` from where
    # it was listed, and neither its velocity nor its force, nor both, would have moved it by more than `stride`.
    farthest: float  # Å
    stride: float  # Å
    tensors: np.ndarray | None  # [2, 3, 3], eV: the virial, and the sum of momentum ⊗ velocity; only under a barostat

    def to_floats(self) -> list[float]:
        """List all sums, in the order in which they are declared."""
        floats = [self.potential, self.kinetic, self.farthest, self.stride]
        if self.tensors is not None:
            floats += self.tensors.ravel().tolist()
        return floats

    @classmethod
    def from_floats(cls, floats: list[float]) -> "Sums":
        """Undo `to_floats`."""
        potential, kinetic, farthest, stride, *tensors = floats
        return cls(potential, kinetic, farthest, stride, np.reshape(tensors, (2, 3, 3)) if tensors else None)


class Common(NamedTuple):
    """The part of a whole step that is the same on all ranks."""

    step: int
    cell: np.ndarray  # [3, 3], Å
    listed_cell: np.ndarray  # the cell when the neighbour lists were built
    bath: Bath
    sums: Sums | None  # None if the ranks have not seen these atoms, or not with these owners
    balance: Balance
    tallies: dict[str, np.ndarray]  # the sums over all samples that have been recorded
