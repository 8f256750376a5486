"""The exceptions and the warning that gpcalc raises."""

import sys
import warnings
from types import FrameType

SAME_ORDER = "A model must call graph.exchange and graph.sum on every rank, in the same order and widths."


class GPCalcError(Exception):
    """The base of every gpcalc error. After one, the calculator is ready for the next call."""


class InputError(GPCalcError, ValueError):
    """An argument or a structure cannot be used.

    Examples are an element that the model does not know, a position that is not finite, two atoms at one point, and a
    structure that does not fit in memory.
    """


class NoHeatFlux(InputError):
    """The model has no exact heat flux."""


class ModelError(GPCalcError):
    """A model cannot be found or read, breaks the model contract, or gives results that are not finite."""


class WorkerError(GPCalcError):
    """A rank has raised an exception, or has died or frozen again after it was replaced.

    The message names the rank, and gives its traceback or signal and the end of its log.
    """


class ExplosionError(GPCalcError):
    """A step of `Dynamics` has gone wrong, most often because the time step is too long.

    The message names the step and the atoms. The atoms are left at the step before it.
    """


class DeviationError(GPCalcError):
    """The members of a committee disagree by more than the `stop_above` of `Dynamics`.

    The message names the step and the atom. The atoms are left at that step, with its results.
    """


class GPCalcWarning(UserWarning):
    """Something that the user should know about, though the calculation goes on.

    Examples are a rank that had to be replaced, and atoms that are implausibly close.
    """


def briefly(error: Exception) -> str:
    """Return at most two lines: an error's first, and its last, which is the cause if it quotes a rank's traceback."""
    without_log = str(error).partition("The end of its log:")[0].removesuffix("Its log is empty.").strip()
    lines = (without_log or repr(error)).splitlines()
    if len(lines) == 1:
        return lines[0]
    return f"{lines[0]}\n{lines[-1]}"


def warn(text: str) -> None:
    """Give a `GPCalcWarning` that points at the user's line, however deep in gpcalc or ASE the call came from."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and _package_of(frame) in ("gpcalc", "ase"):
        frame = frame.f_back
        level += 1
    warnings.warn(text, GPCalcWarning, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    package, _, _ = frame.f_globals.get("__name__", "").partition(".")
    return package
