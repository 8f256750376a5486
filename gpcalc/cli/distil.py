"""Make a small, fast model for one system, from labels that a large model gives it."""

import argparse
from pathlib import Path

from ase import units

from gpcalc.cli import masses, options
from gpcalc.cli.labels import drop_labels
from gpcalc.cli.structures import read_frame

_PASSED_ON = ("minutes", "student", "frames", "seed", "overwrite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc distil`. They default to None, so that the defaults of `gpcalc.distil` hold."""
    options.add_structure(parser, one_frame=True)
    options.add_output(parser, "the student, a .safetensors file; its frames and its report go beside it")
    add = parser.add_argument
    add("--resume", action="store_true", help="do nothing if the output exists; a checkpoint is taken up in any case")
    uses = "at which the student will be used; it is also taught hotter ones"
    add("--temperature", type=options.positive, nargs="+", required=True, metavar="K", help=uses)
    add("--minutes", type=options.positive, metavar="N", help="how long the whole job takes (default: 20)")
    add("--timestep", type=options.positive, metavar="FS", help="the student's (default: 0.5 to 2, by the masses)")
    add("--hydrogen-mass", type=options.positive, metavar="U", help="as in the runs of `gpcalc md` that it is for")
    add("--student", type=Path, metavar="FILE", help="an earlier student to go on from")
    add("--frames", type=Path, nargs="+", metavar="FILE", help="further structures to learn, such as failed frames")
    add("--seed", type=options.count, help="(default: 0)")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Distil, unless a job that is started again finds its work done."""
    from gpcalc.distillation.distil import distil  # other commands should not wait for SciPy's import

    if args.resume and not args.overwrite and args.output.is_file():
        print(f"{args.output} exists, so there is nothing to resume")
        return
    options.check_output(args)
    atoms = read_frame(args)
    drop_labels(atoms)
    if args.hydrogen_mass is not None:
        masses.repartition(atoms, args.hydrogen_mass)
    given = {name: getattr(args, name) for name in _PASSED_ON if getattr(args, name) is not None}
    timestep = None if args.timestep is None else args.timestep * units.fs
    calc = options.calculator(args)
    try:
        distil(atoms, calc, args.output, temperature_K=args.temperature, timestep=timestep, **given)
    finally:
        calc.close()
