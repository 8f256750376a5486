"""Run a LAMMPS input, with a model as its potential."""

import argparse
import contextlib
from pathlib import Path

from gpcalc.cli import options
from gpcalc.coupling import syntax
from gpcalc.coupling.library import start_lammps
from gpcalc.coupling.script import read_input
from gpcalc.coupling.session import STATE_VARIABLES, Session, checked_elements
from gpcalc.errors import InputError
from gpcalc.pool.launchers.cluster_job import current_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc lammps`. Those that LAMMPS's own program has may be spelt as there."""
    parser.add_argument("input", type=Path, help="in metal or real units; it needs no pair_style")
    parser.add_argument("--elements", nargs="+", required=True, metavar="SYMBOL", help="of atom types 1, 2 and so on")
    replace = "use the model in place of the input's pair_style, which is otherwise refused"
    parser.add_argument("--replace-pair-style", action="store_true", help=replace)
    variable = "define an index variable; it may be given several times"
    parser.add_argument(
        "--var", "-var", nargs="+", action="append", default=[], metavar=("NAME", "VALUE"), help=variable
    )
    parser.add_argument("--log", "-log", default="log.lammps", metavar="FILE", help="or none (default: log.lammps)")
    parser.add_argument("--screen", "-screen", metavar="FILE", help="in place of the screen, or none")
    options.add_charge_and_spin(parser)
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Run the input to its end, or to its first error."""
    if args.launcher != "attach" and (tasks := current_job().size) > 1:
        raise InputError(f"each of these {tasks} tasks would run the whole input: pass --launcher attach")
    elements = checked_elements(args.elements)
    read_input(args.input)  # a wrong name should cost neither the pool's start nor the last run's log
    variables = _variables(args)
    switches = _outputs(args)
    with contextlib.closing(options.calculator(args)) as calc, start_lammps(switches) as lammps:
        Session(lammps, calc, elements, args.replace_pair_style).take_over()
        for name, *values in variables:
            lammps.command(syntax.join(["variable", name, "index", *values]))
        lammps.file(args.input)


def _variables(args: argparse.Namespace) -> list[list[str]]:
    """Return the name and the values of each variable that the options define."""
    variables = list(args.var)
    for name, *values in variables:
        if not values:
            raise InputError(f"--var needs a name and a value, but has only {name}")
    for option, name in STATE_VARIABLES.items():
        if getattr(args, option) is not None:
            variables.append([name, str(getattr(args, option))])
    return variables


def _outputs(args: argparse.Namespace) -> list[str]:
    """Return LAMMPS's arguments for the log and the screen, which it would open without a second look."""
    switches = []
    for switch, name in {"-log": args.log, "-screen": args.screen}.items():
        if name is None:
            continue
        if name != "none":
            options.check_writing(Path(name), may_replace=True)
            if Path(name).exists() and args.input.samefile(name):
                raise InputError(f"{name} is the input, so {switch} cannot write to it")
        switches += [switch, name]
    return switches
