"""Relax a structure, with or without its cell."""

import argparse
from collections import deque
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
    options.add_structure(parser, one_frame=True)
    options.add_output(parser, "the result, in the format that its name implies, or else extxyz")
    parser.add_argument("--cell", action="store_true", help="relax the periodic cell vectors too")
    parser.add_argument("--pressure", type=options.number(float), metavar="GPA", help="with --cell (default: 0)")
    parser.add_argument("--fmax", type=options.positive, default=0.02, help="eV/Å (default: %(default)s)")
    parser.add_argument("--steps", type=options.count, default=1000, help="at most (default: %(default)s)")
    parser.add_argument("--optimizer", choices=("lbfgs", "fire"), default="lbfgs", help="(default: %(default)s)")
    options.add_calculator(parser)


class _PeriodicCellFilter(FrechetCellFilter):
    """It strains the cell only within the line or plane of its periodic vectors. ASE's mask is for Cartesian axes."""

    def __init__(self, atoms: Atoms, pressure: float) -> None:
        super().__init__(atoms, scalar_pressure=pressure)
        periodic = atoms.cell.array[atoms.pbc]
        self._projector = np.linalg.pinv(periodic) @ periodic

    def get_forces(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        forces = super().get_forces(*arguments, **keywords)
        forces[-3:] = self._projector @ forces[-3:] @ self._projector
        return forces


def execute(args: argparse.Namespace) -> None:
    options.check_output(args)
    atoms = read_frame(args)
    set_labels_aside(atoms)
    moving: Any = atoms
    if args.cell:
        if not (atoms.cell.volume and atoms.pbc.any()):
            raise InputError(f"--cell needs a periodic structure with a whole cell, which {args.file} is not")
        moving = _PeriodicCellFilter(atoms, (args.pressure or 0) * units.GPa)
    elif args.pressure is not None:
        raise InputError("--pressure needs --cell")
    with options.calculator(args) as atoms.calc, Interrupts() as interrupts:
        options.warn_of_unread_state(args, atoms)
        latest = deque([labelled(atoms)], maxlen=1)
        check_writable(args.output, latest[0])
        optimiser = (
            FIRE(moving, logfile=None)
            if args.optimizer == "fire"
            else LBFGS(moving, logfile=None, memory=_REMEMBERED_STEPS)
        )
        optimiser.attach(lambda: latest.append(labelled(atoms)))
        try:
            converged = show_progress(optimiser).run(args.fmax, args.steps)
        finally:  # an interrupted relaxation can be taken up from here
            with interrupts.held():
                write_structure(args.output, latest[0])
    if not converged:
        raise GPCalcError(f"not converged after {args.steps} steps; {args.output} holds the last structure")
    print(f"Converged after {optimiser.nsteps} steps: {latest[0].get_potential_energy():.6f} eV, in {args.output}")
