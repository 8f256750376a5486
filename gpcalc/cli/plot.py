"""Draw all that a run has recorded, and print its diffusion coefficients."""

import argparse
from pathlib import Path

from gpcalc.cli import options
from gpcalc.errors import InputError
from gpcalc.runs.log import PICOSECOND
from gpcalc.runs.records import Records, coefficients_of
from gpcalc.runtime.files import replacing

_PICTURE = "plot.png"
_ENDINGS = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps")
_DOTS_PER_INCH = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc plot`."""
    parser.add_argument("directory", type=Path, help="that of `gpcalc md` or of a script's run, which may be going on")
    meaning = f"a {', '.join(_ENDINGS)} file (default: {_PICTURE} in the directory, which is drawn anew each time)"
    options.add_output(parser, meaning, required=False)


def execute(args: argparse.Namespace) -> None:
    """Print the results, and then write the picture, so that a directory which cannot be written still gives those."""
    if args.output is not None:
        if args.output.suffix.lower() not in _ENDINGS:
            raise InputError(f"cannot write {args.output}: a picture's name must end in one of {', '.join(_ENDINGS)}")
        options.check_output(args)
    records = Records.read(args.directory)
    _print_results(records)
    _draw(records, args.output or args.directory / _PICTURE)


def _print_results(records: Records) -> None:
    if records.stored is None:
        return
    header = records.stored.header
    picoseconds = header["step"] * header["timestep"] / PICOSECOND
    formula = records.stored.atoms().get_chemical_formula()
    print(f"{formula}, saved at step {header['step']:,} ({picoseconds:.6g} ps)")
    if records.msd is None:
        print("No diffusion coefficients: the run has not recorded displacements, as --msd-interval makes it do")
        return
    print("Self-diffusion, with 95% confidence intervals:")
    for symbol, result in coefficients_of(records.msd, header["setup"]).items():
        print(f"  {symbol:<2}  {result}", flush=True)


def _draw(records: Records, path: Path) -> None:
    # The other commands should not wait for matplotlib's import.
    from matplotlib.figure import Figure

    from gpcalc.plot.runs import draw_records

    figure = Figure()  # one that pyplot has not made needs no screen
    draw_records(figure, records)
    try:
        with replacing(path) as partial:
            figure.savefig(partial, dpi=_DOTS_PER_INCH)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place with -o") from error
    print(f"Wrote {path}")
