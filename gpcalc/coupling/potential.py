"""The `fix external` whose callback gives LAMMPS a calculator's results.

An exception cannot pass from a callback into LAMMPS: ctypes prints it, and the run goes on with the last step's forces.
So a second fix follows the first. It is an indenter with no size and no stiffness, whose radius is a variable. When the
calculator fails, the callback makes the radius negative. LAMMPS then raises an error of its own, before it has moved an
atom or written a number.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers

from gpcalc.calculator import GPCalculator
from gpcalc.errors import briefly
from gpcalc.runtime.signals import Interrupts

FIX = "gpcalc"
STOPPING_FIX = "gpcalc_stop"
_RADIUS = "gpcalc_stop_if_negative"

UNITS_PER_EV = {"metal": 1.0, "real": units.mol / units.kcal}  # both have Å
_FROM_VOIGT = [0, 1, 2, 5, 4, 3]  # LAMMPS has xx, yy, zz, xy, xz, yz
_GROUP_ALL = 1  # its bit in an atom's mask
_WARNING = 0  # LAMMPS's LMP_ERROR_WARNING


class Potential:
    """A calculator as a fix of one LAMMPS instance.

    Attributes:
        info: The total charge and the spin, if they are given.
    """

    def __init__(self, lammps: Any, calc: GPCalculator, elements: Sequence[str]) -> None:
        self.info: dict[str, int] = {}
        self._lammps = lammps
        self._calc = calc
        self._number_of_type = np.array([0, *(atomic_numbers[symbol] for symbol in elements)])
        self._interrupts = Interrupts()
        self._failure: BaseException | None = None
        self._showed_errors = 1

    def install(self, send: Callable[[str], None]) -> None:
        """Define both fixes with `send`, which gives LAMMPS a line. Those that exist keep their place."""
        send(f"variable {_RADIUS} internal 0")
        if not self._lammps.has_id("fix", FIX):
            send(f"fix {FIX} all external pf/callback 1 1")
            send(f"fix {STOPPING_FIX} all indent 0 sphere 0 0 0 v_{_RADIUS} units box")
        self._lammps.set_fix_external_callback(FIX, self._callback)

    def remove(self, send: Callable[[str], None]) -> None:
        send(f"unfix {FIX}")
        send(f"unfix {STOPPING_FIX}")

    @contextlib.contextmanager
    def raising_failures(self) -> Iterator[None]:
        """Raise what has failed in a callback during this block, in place of the error with which LAMMPS stopped.

        Signals wait until the calculator is at work. Python would otherwise raise Ctrl-C on the callback's first line,
        where nothing can catch it.
        """
        self._interrupts = Interrupts(keep_handlers=True)
        with self._interrupts, self._interrupts.held():
            try:
                yield
            except Exception:
                if self._failure is None:
                    raise
            failure = self._failure
            if failure is not None:
                self._failure = None
                self._lammps.set_internal_variable(_RADIUS, 0.0)
                self._lammps.set_show_error(self._showed_errors)
                raise failure

    def _callback(self, _caller: None, step: int, count: int, ids: Any, positions: Any, forces: Any) -> None:
        """Take LAMMPS's arrays of `count` atoms, and fill `forces`."""
        try:
            with self._interrupts.released():
                self._give_results(count, ids, positions, forces)
        except BaseException as failure:
            self._failure = failure
            self._lammps.set_internal_variable(_RADIUS, -1.0)
            # The log gets the cause, and not the error about the indenter.
            cause = briefly(failure) if isinstance(failure, Exception) else "it was interrupted"
            self._lammps.error(_WARNING, f"gpcalc stops LAMMPS at step {step}: {cause}")
            self._showed_errors = self._lammps.lib.lammps_set_show_error(self._lammps.lmp, 0)

    def _give_results(self, count: int, ids: np.ndarray, positions: np.ndarray, forces: np.ndarray) -> None:
        lammps = self._lammps
        energy = 0.0
        energies = np.zeros(count)
        virial = np.zeros(6)
        virials = np.zeros((count, 6))
        rows = self._rows_of_present_atoms(count, ids)
        if count:
            forces[:] = 0
        if len(rows):
            atoms = self._atoms(rows, positions)
            scale = UNITS_PER_EV[lammps.extract_global("units")]
            to_virial = -scale * atoms.cell.volume
            energy = scale * self._calc.get_potential_energy(atoms)
            forces[rows] = scale * self._calc.get_forces(atoms)
            virial = to_virial * self._calc.get_stress(atoms)[_FROM_VOIGT]
            energies[rows] = scale * self._calc.get_property("energies", atoms)
            virials[rows] = to_virial * self._calc.get_property("stresses", atoms)[:, _FROM_VOIGT]

        lammps.fix_external_set_energy_global(FIX, energy)
        lammps.fix_external_set_virial_global(FIX, virial)
        # The Python methods for these two copy value by value, which takes far longer than all the rest.
        double = ctypes.POINTER(ctypes.c_double)
        row_addresses = virials.ctypes.data + virials.strides[0] * np.arange(count, dtype=np.intp)
        lammps.lib.lammps_fix_external_set_energy_peratom(lammps.lmp, FIX.encode(), energies.ctypes.data_as(double))
        lammps.lib.lammps_fix_external_set_virial_peratom(
            lammps.lmp, FIX.encode(), row_addresses.ctypes.data_as(ctypes.POINTER(double))
        )

    def _rows_of_present_atoms(self, count: int, ids: np.ndarray) -> np.ndarray:
        """Return rows of LAMMPS's arrays in the order of the atoms' ids, which stays the same when LAMMPS sorts them.

        `fix gcmc` tries a deletion by taking atoms out of every group. Those are left out.
        """
        if not count:
            return np.zeros(0, dtype=int)
        rows = np.argsort(ids.ravel(), kind="stable")
        masks = self._lammps.numpy.extract_atom("mask")
        return rows[masks[rows] & _GROUP_ALL != 0]

    def _atoms(self, rows: np.ndarray, positions: np.ndarray) -> Atoms:
        """Return the atoms in these rows. The box's origin makes no difference to a model."""
        low, high, xy, yz, xz, periodic, _ = self._lammps.extract_box()
        x, y, z = np.subtract(high, low)
        types = self._lammps.numpy.extract_atom("type")
        return Atoms(
            numbers=self._number_of_type[types[rows]],
            positions=positions[rows],
            cell=[[x, 0, 0], [xy, y, 0], [xz, yz, z]],
            pbc=periodic,
            info=self.info,
        )
