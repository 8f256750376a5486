"""A short-lived process that converts a checkpoint, since the driver does not import torch."""

import pickle
import sys

from gpcalc.errors import GPCalcError
from gpcalc.models.load import convert_model


def main() -> None:
    """Read the parent's pickled `ModelSource` from standard input, and write the converted file to standard output."""
    try:
        source = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write(convert_model(source))
    except GPCalcError as error:
        sys.exit(str(error))
