"""Copy atoms and give them results, as ASE does, but in a fraction of its time.

ASE's constructors check everything again. For a small structure that would take the driver a fifth of the model's
time, while all ranks wait.
"""

import copy
from functools import cached_property
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Parameters
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cell import Cell

_IMMUTABLE = frozenset((str, int, float, bool, type(None)))


def copy_of(atoms: Atoms) -> Atoms:
    """Return what `atoms.copy()` returns, with an `info` that shares nothing."""
    if type(atoms) is Atoms:
        twin = Atoms.__new__(Atoms)
        twin.__dict__.update(
            atoms.__dict__,
            arrays={name: array.copy() for name, array in atoms.arrays.items()},
            _cellobj=Cell(atoms.cell.array.copy()),
            _pbc=atoms.pbc.copy(),
            _celldisp=atoms.get_celldisp(),
            _constraints=copy.deepcopy(atoms.constraints) if atoms.constraints else [],
            _calc=None,
        )
    else:
        twin = atoms.copy()
    twin.info = {key: value if type(value) in _IMMUTABLE else copy.deepcopy(value) for key, value in atoms.info.items()}
    return twin


class StoredResults(SinglePointCalculator):
    """It notes the arrays that the results are for, and makes its own `atoms` of them only when those are needed."""

    def __init__(self, atoms: Atoms, results: dict[str, Any]) -> None:
        self.__dict__.update(_USUAL_ATTRIBUTES, results=results, parameters=Parameters())
        arrays = {name: array.copy() for name, array in atoms.arrays.items()}
        self._state = arrays, atoms.cell.array.copy(), atoms.pbc.copy()

    @cached_property
    def atoms(self) -> Atoms:
        arrays, cell, pbc = self._state
        atoms = Atoms(cell=cell, pbc=pbc)
        atoms.arrays = arrays
        return atoms


_USUAL_ATTRIBUTES = {name: value for name, value in vars(SinglePointCalculator(Atoms())).items() if name != "atoms"}
