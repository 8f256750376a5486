"""Machine-learned potentials on structure files, in parallel."""

import argparse
import io
import sys
import warnings
from importlib.metadata import version
from typing import NoReturn

from threadpoolctl import threadpool_limits

from gpcalc.cli import bench, doctor, evaluate, md, models, relax
from gpcalc.errors import GPCalcError
from gpcalc.pool.launchers.attached import attach

_COMMANDS = {"run": evaluate, "relax": relax, "md": md, "bench": bench, "models": models, "doctor": doctor}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpcalc", description=__doc__)
    parser.add_argument("--version", action="version", version=f"gpcalc {version('gpcalc')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _briefly(error: Exception) -> str:
    """A rank's traceback ends in its cause."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = str(error).partition("The end of its log:")[0].removesuffix("Its log is empty.").strip()
    first, *rest = (text or repr(error)).splitlines()
    return "\n".join([first, *rest[-1:]])


def main(arguments: list[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cluster's locale may have no Å
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"gpcalc: warning: {message}", file=sys.stderr)
        try:
            if getattr(args, "launcher", None) == "attach":
                attach()  # before any file is touched
            # The driver's matrices are tiny, as in the cell filter. BLAS's threads would spin on the ranks' cores.
            with threadpool_limits(1, user_api="blas"):
                args.execute(args)
        except (GPCalcError, OSError) as error:
            sys.exit(f"gpcalc: {_briefly(error)}")
        except KeyboardInterrupt:
            print("gpcalc: interrupted", file=sys.stderr)
            sys.exit(130)
