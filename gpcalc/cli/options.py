"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ase import Atoms

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.errors import InputError, warn

# The calculator's arguments that decide its results, and those that only say where and how it runs.
PHYSICS = ("model", "head", "dispersion", "dtype", "trust_checkpoint")
_MACHINE = ("workers", "threads", "device", "launcher", "timeout", "skin", "kernels")

# Values in a file that say nothing unusual, as text. Programs write a singlet's spin as 0 or as 1.
_ORDINARY_STATE = {"charge": ("0", "0.0"), "spin": ("0", "0.0", "1", "1.0")}


def _number(kind: type, rule: str, is_allowed: Callable[[float], bool]) -> Callable[[str], Any]:
    """Return a `type` for argparse that accepts the finite, allowed numbers, and otherwise states the rule."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_allowed(value)):
            raise argparse.ArgumentTypeError(f"must be {rule}, but is {text!r}")
        return value

    return parse


finite = _number(float, "a number", lambda _: True)
positive = _number(float, "a number above 0", lambda value: value > 0)
not_negative = _number(float, "a number, 0 or more", lambda value: value >= 0)
count = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
count_from_one = _number(int, "a whole number, 1 or more", lambda value: value >= 1)


class _OneOrSeveral(argparse.Action):
    """Stores an option's value, or a list of its values if it is given several times. A - in a list stands for None."""

    def __call__(self, _: argparse.ArgumentParser, args: argparse.Namespace, value: Any, __: str | None = None) -> None:
        earlier = getattr(args, self.dest)
        if earlier is not None:
            values = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
            value = [None if item == "-" else item for item in values]
        setattr(args, self.dest, value)


def add_calculator(parser: argparse.ArgumentParser, *, for_the_model_alone: bool = False) -> None:
    """Declare the options that are passed on to `GPCalculator`. They default to None, so that its defaults hold.

    Args:
        parser: That of a command.
        for_the_model_alone: Whether the command names one model itself, and adds no dispersion to it.
    """
    group = parser.add_argument_group("calculator", "as the arguments of GPCalculator")
    head = "the head, modality or task of a model that has several"
    if for_the_model_alone:
        group.add_argument("--head", help=head)
        parser.set_defaults(dispersion=None)
    else:
        model = "a name or a file (default: sevennet-0); give it several times for a committee"
        group.add_argument("-m", "--model", action=_OneOrSeveral, help=model)
        group.add_argument("--head", action=_OneOrSeveral, help=f"{head}; or one for each --model, with - for none")
        group.add_argument("--dispersion", metavar="FUNCTIONAL", help="add D3(BJ), such as pbe")
    group.add_argument("--dtype", choices=("float32", "float64"))
    trust = "ignore unknown options in the model's file, with a warning"
    group.add_argument("--trust-checkpoint", action="store_const", const=True, help=trust)
    group.add_argument("--workers", type=int, metavar="N")
    group.add_argument("--threads", type=int, metavar="N", help="for each worker")
    group.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    group.add_argument("--launcher", choices=("local", "ray", "attach"))
    group.add_argument("--timeout", type=float, metavar="SECONDS")
    group.add_argument("--skin", type=float, metavar="Å")
    group.add_argument("--kernels", choices=("fused", "plain"))


def calculator(args: argparse.Namespace, **changes: Any) -> GPCalculator:
    """Return the calculator that the options describe. Keyword arguments take the place of options."""
    given = {name: getattr(args, name) for name in PHYSICS + _MACHINE} | changes
    if isinstance(given["head"], list) and not isinstance(given["model"], list):
        given["head"] = given["head"][-1]  # for one model the last counts, as with any other option
    return GPCalculator(**{name: value for name, value in given.items() if value is not None})


def add_structure(
    parser: argparse.ArgumentParser, *, one_frame: bool, of_a_run: bool = False, several_files: bool = False
) -> None:
    """Declare the structure file, and the options that say how to read it.

    Args:
        parser: That of a command.
        one_frame: Whether the command works on a single frame, which --frame then chooses.
        of_a_run: Whether it starts a run. It may then be another run, and a resume may leave it out.
        several_files: Whether it takes several. `file` is then a list.
    """
    kinds = "any structure file that ASE reads"
    if of_a_run:
        kinds += ", or the directory of another run, to start from its last state"
    if several_files:
        parser.add_argument("file", type=Path, nargs="+", help=f"{kinds}; there may be several")
    else:
        parser.add_argument("file", type=Path, nargs="?" if of_a_run else None, help=kinds)
    add_reading(parser)
    if one_frame:
        parser.add_argument("--frame", type=int, help="counted from 0 (default: the last)")


def add_reading(parser: argparse.ArgumentParser, also_elements: str = "") -> None:
    """Declare the options that say how to read a structure file. `also_elements` ends the help of --elements."""
    parser.add_argument("--format", help="ASE's name of its format, where name and content do not tell")
    meaning = "of atom types 1, 2 and so on, in LAMMPS files and old POSCARs; or as CA=C, of an ambiguous atom name"
    parser.add_argument("--elements", nargs="+", metavar="SYMBOL", help=meaning + also_elements)
    add_charge_and_spin(parser)


def add_charge_and_spin(parser: argparse.ArgumentParser) -> None:
    """Declare --charge and --spin."""
    parser.add_argument("--charge", type=int, help="the total charge, for models that read it")
    parser.add_argument("--spin", type=int, help="the multiplicity, for models that read it")


def warn_of_unread_state(args: argparse.Namespace, atoms: Atoms, calc: GPCalculator) -> None:
    """Warn of a charge or spin that the model will ignore."""
    for name, ordinary in _ORDINARY_STATE.items():
        if getattr(args, name) is not None:
            source = f"--{name}"
        elif str(atoms.info.get(name, 0)) not in ordinary:
            source = f"the {name} in the file"
        else:
            continue
        if name not in engine_of(calc).start().info_keys:
            warn(f"{calc.parameters['model']} does not read a {name}, so {source} has no effect")


def add_output(parser: argparse.ArgumentParser, meaning: str, *, required: bool = True) -> None:
    """Declare -o, with `meaning` as its help, and --overwrite."""
    parser.add_argument("-o", "--output", type=Path, required=required, metavar="OUT", help=meaning)
    parser.add_argument("--overwrite", action="store_true", help="replace what is there")


def check_output(args: argparse.Namespace) -> None:
    """Refuse an output file that cannot or may not be written. Commands call this before they do any work."""
    check_writing(args.output, args.overwrite)


def check_writing(path: Path, may_replace: bool) -> None:
    """Do the same for any file."""
    if path.is_dir():
        raise InputError(f"{path} is a directory, and the output is a file")
    if path.exists() and not may_replace:
        raise InputError(f"{path} exists: choose another name, or pass --overwrite")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {path.parent}")
