"""Relax a structure, with or without its cell."""

import argparse
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE, LBFGS

from gpcalc.cli import options
from gpcalc.cli.labels import labelled, set_labels_aside
from gpcalc.cli.structures import read_frame
from gpcalc.cli.writing import check_writable, write_structure
from gpcalc.errors import GPCalcError, InputError
from gpcalc.progress import show_progress
from gpcalc.runtime.signals import Interrupts

_REMEMBERED_STEPS = 30  # by L-BFGS, at 48 bytes per atom each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc relax`."""
    options.add_structure(parser, one_frame=True)
    options.add_output(parser, "the result, in the format that its name implies, or else extxyz")
    parser.add_argument("--cell", action="store_true", help="relax the periodic cell vectors too")
    parser.add_argument("--pressure", type=options.finite, metavar="GPA", help="with --cell (default: 0)")
    parser.add_argument("--fmax", type=options.positive, default=0.02, help="eV/Å (default: %(default)s)")
    parser.add_argument("--steps", type=options.count, default=1000, help="at most (default: %(default)s)")
    parser.add_argument("--optimizer", choices=("lbfgs", "fire"), default="lbfgs", help="(default: %(default)s)")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Relax the structure. The last whole step is written even if the relaxation fails or is interrupted."""
    options.check_output(args)
    atoms = read_frame(args)
    set_labels_aside(atoms)
    moving = _what_moves(args, atoms)
    with options.calculator(args) as calc, Interrupts() as interrupts:
        atoms.calc = calc
        options.warn_of_unread_state(args, atoms)
        latest = labelled(atoms)
        check_writable(args.output, latest)

        def remember_step() -> None:
            nonlocal latest
            latest = labelled(atoms)

        optimiser = _optimiser(args, moving)
        optimiser.attach(remember_step)
        show_progress(optimiser)
        try:
            converged = optimiser.run(fmax=args.fmax, steps=args.steps)
        finally:
            with interrupts.held():
                write_structure(args.output, latest)
    if not converged:
        raise GPCalcError(f"not converged after {args.steps} steps; {args.output} holds the last structure")
    print(f"Converged after {optimiser.nsteps} steps: {latest.get_potential_energy():.6f} eV, in {args.output}")


def _what_moves(args: argparse.Namespace, atoms: Atoms) -> Any:
    """Return what the optimiser works on: the atoms, or with --cell, a filter that adds the cell to them."""
    if not args.cell:
        if args.pressure is not None:
            raise InputError("--pressure needs --cell")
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
