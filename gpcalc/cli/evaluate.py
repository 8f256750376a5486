"""Energy, forces and stress for every frame of some files."""

import argparse
import sys

from gpcalc.cli import batch, options
from gpcalc.cli.comparison import Errors
from gpcalc.screening.evaluate import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc run`."""
    options.add_structure(parser, one_frame=False, several_files=True)
    options.add_output(parser, "extxyz, perhaps compressed, or .traj, .db or .json; - prints extxyz")
    batch.add_arguments(parser)
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Write every frame with the model's results, and print their errors against the labels that the files have."""
    errors = Errors()
    job = batch.Job("run", {}, is_every_frame=True, compute=evaluate, on_frame=errors.add)
    work = batch.Batch(args, job)
    work.run()
    for line in errors.lines():
        print(line, file=sys.stderr if str(args.output) == "-" else sys.stdout)
    work.raise_any_failure()
