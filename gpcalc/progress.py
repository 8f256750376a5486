"""A progress bar for dynamics and for ASE's optimisers."""

import math
import time
from collections import deque
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ase import units
from ase.md.md import MolecularDynamics
from tqdm import tqdm

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import InputError
from gpcalc.runtime.bars import progress_bar

Runner = TypeVar("Runner")

_SECONDS_PER_DAY = 86400
_NANOSECOND = 1e6 * units.fs

_UNBOUNDED = 10**7  # ASE's optimisers get more steps than this when they are given no limit
_TREND_STEPS = 10  # an optimiser's time left is judged from this many of its last steps
_LEAST_TREND_STEPS = 3
_LEAST_FALL = 1e-6  # if the largest force's logarithm falls by less in a step, the trend names no end
_LEAST_FORCE = 1e-300  # eV/Å; it stands in for zero, which has no logarithm


def show_progress(dynamics: Runner) -> Runner:
    """Attach a progress bar to `Dynamics`, to ASE's dynamics or to one of its optimisers.

    Each call of `run` gets a bar with the time left. For dynamics it also shows the temperature and the speed in
    ns/day. For an optimiser it shows the largest force, and the time left is estimated from how fast that is falling.
    Where standard error is no terminal, as in a batch job, a whole line is printed every ten seconds instead.

    ```python
    show_progress(VelocityVerlet(atoms, units.fs)).run(1000)
    ```

    Args:
        dynamics: The dynamics or the optimiser. It may use any calculator.

    Returns:
        The same object.

    Raises:
        InputError: If it is something else.
    """
    if not (hasattr(dynamics, "attach") and hasattr(dynamics, "nsteps")):
        raise InputError(f"show_progress takes ASE's dynamics or an optimiser, not a {type(dynamics).__name__}")
    if isinstance(dynamics, Dynamics):  # an observer would stop the ranks on every step
        dynamics.watchers.append(_Watcher(dynamics).update)
    else:
        dynamics.attach(_Observer(dynamics).update)
    return dynamics


class _Watcher:
    """`Dynamics` calls `update` at each of its stops, about twice a second in between, and when a run is over."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self._bar: tqdm | None = None
        self._start_time = 0.0

    def update(self, step: int, kelvin: float, is_over: bool) -> None:
        if self._bar is None:
            if is_over:
                return
            self._start_time = time.perf_counter()
            self._bar = progress_bar("Dynamics", "step", initial=step, total=self._dynamics.max_steps)
        seconds = time.perf_counter() - self._start_time
        self._bar.total = self._dynamics.max_steps
        self._bar.set_postfix_str(_describe(kelvin, (step - self._bar.initial) * self._dynamics.dt, seconds), False)
        self._bar.update(step - self._bar.n)
        if is_over:
            self._bar.close()
            self._bar = None


def _describe(kelvin: float, simulated: float, seconds: float) -> str:
    """Give the temperature, and the speed of a run that has taken `seconds` for a time in ASE's units."""
    text = f"{kelvin:.0f} K"
    if simulated > 0:
        text += f", {simulated / _NANOSECOND * _SECONDS_PER_DAY / seconds:.3g} ns/day"
    return text


class _Status(NamedTuple):
    last_step: int | None  # where the run is expected to end, if that can be told
    text: str  # shown after the bar


class _Observer:
    """ASE calls `update` after every step. It opens a bar when a run begins, and closes it at the run's last step."""

    def __init__(self, dynamics: Any) -> None:
        self._dynamics = dynamics
        self._bar: tqdm | None = None
        self._first_step = 0  # of the current run
        self._start_time = 0.0
        self._largest_forces: deque[float] = deque(maxlen=_TREND_STEPS)

    def update(self) -> None:
        step = self._dynamics.nsteps
        if self._bar is None:
            self._first_step = step
            self._start_time = time.perf_counter()
            name = type(self._dynamics).__name__
            self._bar = progress_bar(name, "step", initial=step, total=self._status().last_step)
            self._largest_forces.clear()

        status = self._status()
        self._bar.total = status.last_step
        self._bar.set_postfix_str(status.text, refresh=False)
        self._bar.update(step - self._bar.n)
        if step == status.last_step:
            self._bar.close()
            self._bar = None

    def _status(self) -> _Status:
        if isinstance(self._dynamics, MolecularDynamics):
            return self._status_of_dynamics()
        return self._status_of_optimiser()

    def _status_of_dynamics(self) -> _Status:
        dynamics = self._dynamics
        simulated = (dynamics.nsteps - self._first_step) * dynamics.dt
        text = _describe(dynamics.atoms.get_temperature(), simulated, time.perf_counter() - self._start_time)
        return _Status(last_step=dynamics.max_steps or None, text=text)

    def _status_of_optimiser(self) -> _Status:
        """An optimiser ends at its limit of steps or when it has converged, whichever comes first."""
        optimiser = self._dynamics
        largest_force = float(np.linalg.norm(optimiser.atoms.get_forces(), axis=1).max(initial=0))
        self._largest_forces.append(max(largest_force, _LEAST_FORCE))

        ends = []
        if 0 < optimiser.max_steps < _UNBOUNDED:
            ends.append(optimiser.max_steps)
        steps_left = self._steps_to_converge(largest_force)
        if steps_left is not None:
            ends.append(optimiser.nsteps + steps_left)
        return _Status(last_step=min(ends, default=None), text=f"fmax {largest_force:.3g} eV/Å")

    def _steps_to_converge(self, largest_force: float) -> int | None:
        """Estimate the steps left, by fitting a line to the largest force's logarithm and following it to `fmax`."""
        fmax = getattr(self._dynamics, "fmax", None)
        if not fmax:
            return None
        if largest_force < fmax:
            return 0
        if len(self._largest_forces) < _LEAST_TREND_STEPS:
            return None
        slope, _ = np.polyfit(range(len(self._largest_forces)), np.log(self._largest_forces), deg=1)
        if slope < -_LEAST_FALL:
            return max(math.ceil(math.log(fmax / largest_force) / slope), 1)
        return None
