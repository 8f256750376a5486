"""Parse the command line, run the command, and turn its errors into short messages."""

import argparse
import io
import sys
import warnings
from importlib.metadata import version
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from gpcalc.cli import bench, distil, doctor, evaluate, lammps, md, models, plot, relax, train
from gpcalc.errors import GPCalcError, briefly
from gpcalc.pool.launchers.attached import attach

# The docstring of a command's module is its line in --help.
_COMMANDS = {
    "run": evaluate,
    "relax": relax,
    "md": md,
    "lammps": lammps,
    "train": train,
    "distil": distil,
    "plot": plot,
    "bench": bench,
    "models": models,
    "doctor": doctor,
}
_ALIASES = {"distil": ["distill"]}

_STATUS_OF_BAD_USAGE = 2  # as in argparse
_STATUS_AFTER_CTRL_C = 130  # as in a shell


class _Parser(argparse.ArgumentParser):
    """A parser whose errors point to --help, in place of printing the long list of options."""

    def error(self, message: str) -> NoReturn:
        self.exit(_STATUS_OF_BAD_USAGE, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line. It puts the chosen command's function in `execute`."""
    parser = _Parser(prog="gpcalc", description="Machine-learned potentials on structure files, in parallel.")
    parser.add_argument("--version", action="version", version=f"gpcalc {version('gpcalc')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, aliases=_ALIASES.get(name, []), help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return briefly(error)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print a warning without the file and line that raised it."""
    print(f"gpcalc: warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run the `gpcalc` command, with these arguments or else with those of the process."""
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cluster's locale may have no Å
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            if getattr(args, "launcher", None) == "attach":
                attach()  # only the driver returns, so the other processes of the job touch no file
            # The driver's matrices are tiny, as in the cell filter. BLAS's threads would spin on the ranks' cores.
            with threadpool_limits(1, user_api="blas"):
                args.execute(args)
        except (GPCalcError, OSError) as error:
            sys.exit(f"gpcalc: {_message(error)}")
        except KeyboardInterrupt:
            print("gpcalc: interrupted", file=sys.stderr)
            sys.exit(_STATUS_AFTER_CTRL_C)
