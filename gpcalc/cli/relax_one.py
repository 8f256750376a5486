"""Relax one structure with one of ASE's optimisers, which keep any constraint and show every step."""

import argparse
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixConstraint
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE, LBFGS
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from gpcalc.calculator import structure_of
from gpcalc.cli import options, table
from gpcalc.cli.labels import labelled, set_labels_aside
from gpcalc.cli.structures import announce, find_frame
from gpcalc.cli.writing import check_writable, write_structure
from gpcalc.errors import GPCalcError, InputError
from gpcalc.progress import show_progress
from gpcalc.relaxation import symmetry
from gpcalc.runtime.signals import Interrupts

_REMEMBERED_STEPS = 30  # by L-BFGS, at 48 bytes per atom each


def execute(args: argparse.Namespace) -> None:
    """Relax the structure. The last whole step is written even if the relaxation fails or is interrupted."""
    options.check_output(args)
    table.check(args)
    found = find_frame(args)
    atoms = found.atoms
    announce(args.file, atoms, index=found.place, count=found.frames, is_cut_short=found.is_cut_short)
    set_labels_aside(atoms)
    own_constraints = list(atoms.constraints)
    if args.symmetry:
        _keep_symmetry(atoms, args.cell)
    moving = _what_moves(args, atoms)
    with options.calculator(args) as calc, Interrupts() as interrupts:
        atoms.calc = calc
        options.warn_of_unread_state(args, atoms, calc)
        latest = labelled(atoms)
        latest.constraints = own_constraints
        check_writable(args.output, latest)

        def remember_step() -> None:
            nonlocal latest
            latest = labelled(atoms)

        optimiser = _optimiser(args, moving)
        optimiser.attach(remember_step)
        show_progress(optimiser)
        with interrupts.held():
            try:
                with interrupts.released():
                    converged = optimiser.run(fmax=args.fmax, steps=args.steps)
            finally:
                latest.constraints = own_constraints
                write_structure(args.output, latest)
        latest.info |= {"steps": optimiser.nsteps, "converged": bool(converged)}
        with table.writing(args, calc) as rows:
            rows.add(args.file, found.place, latest, is_relaxed=True)
    if not converged:
        raise GPCalcError(f"not converged after {args.steps} steps; {args.output} holds the last structure")
    print(f"Converged after {optimiser.nsteps} steps: {latest.get_potential_energy():.6f} eV, in {args.output}")


def _keep_symmetry(atoms: Atoms, with_cell: bool) -> None:
    """Make the atoms' symmetry exact, and add a constraint that keeps it."""
    is_held = _held_atoms(atoms)
    free = np.repeat(~is_held[:, None], 3, axis=1)
    group = symmetry.Symmetry(structure_of(atoms), free, symmetry.TOLERANCE, with_cell)
    atoms.cell = group.structure.cell
    atoms.positions = group.structure.positions
    atoms.constraints = [*atoms.constraints, _KeepSymmetry(group)]


def _held_atoms(atoms: Atoms) -> np.ndarray:
    is_held = np.zeros(len(atoms), bool)
    for constraint in atoms.constraints:
        if type(constraint) is not FixAtoms:
            raise InputError(f"--symmetry cannot be kept together with {type(constraint).__name__}")
        is_held[constraint.index] = True
    return is_held


class _KeepSymmetry(FixConstraint):
    """Keeps only the symmetric part of every force and move. Unlike ASE's own, it suits large supercells too."""

    def __init__(self, group: symmetry.Symmetry) -> None:
        self._group = group

    def adjust_positions(self, atoms: Atoms, new: np.ndarray) -> None:
        new[:] = atoms.positions + self._group.average_vectors(new - atoms.positions)

    def adjust_cell(self, atoms: Atoms, cell: np.ndarray) -> None:
        cell[:] = atoms.cell.array @ self._group.average_tensor(np.linalg.solve(atoms.cell.array, cell[:]))

    def adjust_forces(self, atoms: Atoms, forces: np.ndarray) -> None:
        forces[:] = self._group.average_vectors(forces)

    def adjust_stress(self, atoms: Atoms, stress: np.ndarray) -> None:
        stress[:] = full_3x3_to_voigt_6_stress(self._group.average_tensor(voigt_6_to_full_3x3_stress(stress)))


def _what_moves(args: argparse.Namespace, atoms: Atoms) -> Any:
    """Return what the optimiser works on: the atoms, or with --cell, a filter that adds the cell to them."""
    if not args.cell:
        return atoms
    if not (atoms.cell.volume and atoms.pbc.any()):
        raise InputError(f"--cell needs a periodic structure with a whole cell, which {args.file} is not")
    return _PeriodicCellFilter(atoms, pressure=(args.pressure or 0) * units.GPa)


def _optimiser(args: argparse.Namespace, moving: Any) -> FIRE | LBFGS:
    if args.optimizer == "fire":
        return FIRE(moving, logfile=None)
    return LBFGS(moving, logfile=None, memory=_REMEMBERED_STEPS)


class _PeriodicCellFilter(FrechetCellFilter):
    """A filter that strains the cell only within the line, plane or space that its periodic vectors span.

    A sheet thus keeps its vacuum however it is turned. ASE's own mask can only hold Cartesian axes.
    """

    def __init__(self, atoms: Atoms, pressure: float) -> None:
        super().__init__(atoms, scalar_pressure=pressure)
        periodic = atoms.cell.array[atoms.pbc]  # [periodic directions, 3]
        self._projector = np.linalg.pinv(periodic) @ periodic  # [3, 3], onto their span

    def get_forces(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        """Return [atoms + 3, 3] forces, of which the last three rows act on the strain."""
        forces = super().get_forces(*arguments, **keywords)
        forces[-3:] = self._projector @ forces[-3:] @ self._projector
        return forces
