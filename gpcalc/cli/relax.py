"""Relax one structure or many, with or without their cells."""

import argparse
import sys
from collections import Counter
from functools import partial

from gpcalc.cli import batch, options, relax_one
from gpcalc.cli.structures import of_file
from gpcalc.errors import GPCalcError, InputError
from gpcalc.screening.relax import relax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc relax`."""
    options.add_structure(parser, one_frame=True, several_files=True)
    formats = "the result, in the format that its name implies, or else extxyz; for many, as in `gpcalc run`"
    options.add_output(parser, formats)
    add = parser.add_argument
    add("--all", action="store_true", help="relax every frame, and not only one of each file")
    add("--cell", action="store_true", help="relax the periodic cell vectors too")
    add("--pressure", type=options.finite, metavar="GPA", help="with --cell (default: 0)")
    add("--symmetry", action="store_true", help="keep the space group that a structure has to within 0.01 Å")
    add("--fmax", type=options.positive, default=0.02, help="eV/Å (default: %(default)s)")
    add("--steps", type=options.count, default=1000, help="at most (default: %(default)s)")
    add("--optimizer", choices=("lbfgs", "fire"), default="lbfgs", help="for one structure (default: %(default)s)")
    batch.add_arguments(parser)
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Many structures are relaxed together on the ranks, and a single one by ASE's optimiser."""
    if args.pressure is not None and not args.cell:
        raise InputError("--pressure needs --cell")
    if args.all and args.frame is not None:
        raise InputError("--all takes every frame, so --frame cannot choose one")
    if args.all or len(args.file) > 1:
        _relax_many(args)
    elif args.resume:
        raise InputError("--resume needs --all or several files. To go on with one structure, relax its output")
    else:
        relax_one.execute(of_file(args, args.file[0]))


def _relax_many(args: argparse.Namespace) -> None:
    if args.optimizer != "lbfgs":
        raise InputError(f"--optimizer {args.optimizer} takes only one structure: many are relaxed with L-BFGS")
    choices = {name: getattr(args, name) for name in ("fmax", "cell", "steps", "symmetry")}
    choices["pressure_GPa"] = args.pressure or 0.0
    verdicts: Counter[bool] = Counter()
    job = batch.Job(
        command="relax",
        choices=choices,
        is_every_frame=args.all,
        compute=partial(relax, **choices),
        on_frame=lambda frame: verdicts.update([frame.info["converged"]]),
    )
    work = batch.Batch(args, job)
    work.run()
    report = sys.stderr if str(args.output) == "-" else sys.stdout
    print(f"Converged: {verdicts[True]:,} of {work.written:,}", file=report)
    work.raise_any_failure()
    if verdicts[False]:
        raise GPCalcError(
            f"{verdicts[False]:,} not converged after {args.steps} steps; the output has converged=F there"
        )
