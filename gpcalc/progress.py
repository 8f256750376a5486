"""A progress bar for ASE's dynamics and optimisers."""

import math
import sys
import time
from collections import deque
from typing import Any, TypeVar

import numpy as np
from ase import units
from ase.md.md import MolecularDynamics
from tqdm import tqdm

from gpcalc.errors import InputError

Dynamics = TypeVar("Dynamics")

_SECONDS_PER_LINE = 10
_TREND = 10  # steps from which an optimiser's time left is judged
_UNBOUNDED = 10**7  # ASE's optimisers get more steps than this when they are given no limit


def show_progress(dynamics: Dynamics) -> Dynamics:
    """Attach a bar with the time left, and ns/day or the largest force. Returns `dynamics`."""
    if not (hasattr(dynamics, "attach") and hasattr(dynamics, "nsteps")):
        raise InputError(f"show_progress takes ASE's dynamics or an optimiser, not a {type(dynamics).__name__}")
    dynamics.attach(_Bar(dynamics).update)
    return dynamics


def meter(name: str, unit: str, **options: Any) -> tqdm:
    """A bar in a terminal or a notebook, and a whole line now and then in a batch job's log."""
    if "ipykernel" in sys.modules:  # which shows standard error in red
        return tqdm(desc=name, unit=unit, file=sys.stdout, mininterval=0.5, **options)
    if sys.stderr.isatty():
        return tqdm(desc=name, unit=unit, file=sys.stderr, mininterval=0.5, **options)
    return _Lines(desc=name, unit=unit, file=sys.stderr, mininterval=_SECONDS_PER_LINE, miniters=1, **options)


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        layout = "{desc}: {n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
        print(self.format_meter(**self.format_dict | {"bar_format": layout}), file=self.fp, flush=True)
        return True


class _Bar:
    """One bar for each call of `run`."""

    def __init__(self, dynamics: Any) -> None:
        self._dynamics = dynamics
        self._bar: tqdm | None = None
        self._forces: deque[float] = deque(maxlen=_TREND)

    def update(self) -> None:
        dynamics, step = self._dynamics, self._dynamics.nsteps
        describe = self._of_dynamics if isinstance(dynamics, MolecularDynamics) else self._of_optimiser
        if self._bar is None:
            self._began = time.perf_counter(), step
            self._bar = meter(type(dynamics).__name__, "step", initial=step, total=describe()[0])
            self._forces.clear()
        self._bar.total, text = describe()
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)
        if step == self._bar.total:
            self._bar.close()
            self._bar = None

    def _of_dynamics(self) -> tuple[int | None, str]:
        dynamics, (started, first) = self._dynamics, self._began
        text = f"{dynamics.atoms.get_temperature():.0f} K"
        if dynamics.nsteps > first:
            simulated = (dynamics.nsteps - first) * dynamics.dt / (1e6 * units.fs)
            text += f", {simulated * 86400 / (time.perf_counter() - started):.3g} ns/day"
        return dynamics.max_steps or None, text

    def _of_optimiser(self) -> tuple[int | None, str]:
        """The end is where the trend of the largest force's logarithm meets `fmax`."""
        dynamics = self._dynamics
        largest = float(np.linalg.norm(dynamics.atoms.get_forces(), axis=1).max(initial=0))
        self._forces.append(max(largest, 1e-300))
        wanted, ends = getattr(dynamics, "fmax", None), [dynamics.max_steps] * (0 < dynamics.max_steps < _UNBOUNDED)
        if wanted and largest < wanted:
            ends.append(dynamics.nsteps)
        elif wanted and len(self._forces) > 2:
            slope = np.polyfit(range(len(self._forces)), np.log(self._forces), 1)[0]
            if slope < -1e-6:
                ends.append(dynamics.nsteps + max(math.ceil(math.log(wanted / largest) / slope), 1))
        return min(ends, default=None), f"fmax {largest:.3g} eV/Å"
