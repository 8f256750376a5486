"""Draw all that a run has recorded, and print its diffusion coefficients and its thermal conductivity."""

import argparse
from pathlib import Path

from gpcalc.cli import options
from gpcalc.errors import InputError
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.runs.conductivity import Conductivity
from gpcalc.runs.green_kubo import conductivity_of, thermal_conductivity
from gpcalc.runs.records import Records, coefficients_of
from gpcalc.runtime.files import replacing

_PICTURE = "plot.png"
_OF_SEVERAL = "conductivity.png"
_ENDINGS = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps")
_DOTS_PER_INCH = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc plot`."""
    runs = "that of `gpcalc md` or of a script's run, which may be going on; several give their joint conductivity"
    parser.add_argument("directories", type=Path, nargs="+", metavar="directory", help=runs)
    default = f"{_PICTURE} in the directory, or {_OF_SEVERAL} in the first of several; these are drawn anew each time"
    meaning = f"a {', '.join(_ENDINGS)} file (default: {default})"
    options.add_output(parser, meaning, required=False)


def execute(args: argparse.Namespace) -> None:
    """Print the results, and then write the picture, so that a directory which cannot be written still gives those."""
    if args.output is not None:
        if args.output.suffix.lower() not in _ENDINGS:
            raise InputError(f"cannot write {args.output}: a picture's name must end in one of {', '.join(_ENDINGS)}")
        options.check_output(args)
    first, *others = args.directories
    if others:
        result = thermal_conductivity(args.directories)
        print(f"Thermal conductivity of {len(args.directories)} runs, with its 95% confidence interval: {result}")
        _draw(result, args.output or first / _OF_SEVERAL)
    else:
        records = Records.read(first)
        _print_results(records)
        _draw(records, args.output or first / _PICTURE)


def _print_results(records: Records) -> None:
    if records.stored is None:
        return
    header = records.stored.header
    picoseconds = header["step"] * header["timestep"] / PICOSECOND
    formula = records.stored.atoms().get_chemical_formula()
    print(f"{formula}, saved at step {header['step']:,} ({picoseconds:.6g} ps)")
    if records.fluxes is not None and records.fluxes.volumes.all():
        conductivity = conductivity_of([(records.fluxes, header["setup"])])
        print(f"Thermal conductivity, with its 95% confidence interval: {conductivity}", flush=True)
    if records.msd is None:
        print("No diffusion coefficients: the run has not recorded displacements, as --msd-interval makes it do")
        return
    print("Self-diffusion, with 95% confidence intervals:")
    for symbol, result in coefficients_of(records.msd, header["setup"]).items():
        print(f"  {symbol:<2}  {result}", flush=True)


def _draw(subject: Records | Conductivity, path: Path) -> None:
    # The other commands should not wait for matplotlib's import.
    from matplotlib.figure import Figure

    from gpcalc.plot.runs import draw_conductivity, draw_records

    figure = Figure()  # one that pyplot has not made needs no screen
    if isinstance(subject, Records):
        draw_records(figure, subject)
    else:
        draw_conductivity(figure, subject)
    try:
        with replacing(path) as partial:
            figure.savefig(partial, dpi=_DOTS_PER_INCH)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place with -o") from error
    print(f"Wrote {path}")
