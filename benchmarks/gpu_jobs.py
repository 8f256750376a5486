"""The time of each job other than a plain step. `benchmarks.gpu` runs this."""

import contextlib
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from ase import units

import gpcalc
from benchmarks.structures import heat, small_crystals, water
from gpcalc import GPCalculator


def show(name: str, seconds: float, atoms: int) -> None:
    print(f"{name}, {atoms:,} atoms: {1e3 * seconds:,.2f} ms, {1e6 * seconds / atoms:,.2f} µs per atom", flush=True)


def seconds_of(work: Callable[[], object], warm_up: bool = True) -> float:
    """The first call of a job compiles its kernels."""
    if warm_up:
        work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """So short a training makes a poor model, and says so. A kernel's failed check still warns."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", "(?!.*the fused)", gpcalc.GPCalcWarning)
        yield


def time_dynamics(name: str, calc: GPCalculator, size: int, steps: int, **options) -> None:
    atoms = heat(water(size), kelvin=300)
    atoms.calc = calc
    dynamics = gpcalc.Dynamics(atoms, 1 * units.fs, ensemble="nve", **options)
    dynamics.run(2)
    show(name, seconds_of(lambda: dynamics.run(steps), warm_up=False) / steps, len(atoms))


def time_derivatives(calc: GPCalculator, size: int) -> None:
    atoms = heat(water(size), kelvin=300)
    direction = np.random.default_rng(0).normal(size=(len(atoms), 3))
    show("a Hessian product", seconds_of(lambda: calc.get_hessian_product(atoms, direction)), len(atoms))

    def flux() -> None:
        atoms.positions += 1e-3 * direction
        calc.get_property("heat_flux", atoms)

    show("a step with the heat flux", seconds_of(flux), len(atoms))


def time_batches(calc: GPCalculator, count: int) -> None:
    cells = small_crystals(count)
    show(f"evaluating {count:,} cells", seconds_of(lambda: list(gpcalc.evaluate(calc, cells))), sum(map(len, cells)))
    cells = cells[: count // 4]
    seconds = seconds_of(lambda: list(gpcalc.relax(calc, cells, cell=True)), warm_up=False)
    show(f"relaxing {len(cells):,} cells", seconds, sum(map(len, cells)))


def time_training(calc: GPCalculator, folder: Path, count: int) -> None:
    frames = list(gpcalc.evaluate(calc, small_crystals(count)))  # model-labelled
    model, device = calc.parameters["model"], calc.parameters["device"]
    output = folder / "tuned.safetensors"
    with quietly():
        seconds = seconds_of(lambda: gpcalc.train(frames, model, output, epochs=1, device=device), warm_up=False)
    show(f"an epoch of fine-tuning on {count} cells, with its start", seconds, sum(map(len, frames)))


def time_student(calc: GPCalculator, folder: Path, toy: bool) -> None:
    path = folder / "student.safetensors"
    with quietly():
        gpcalc.distil(water(3), calc, path, temperature_K=300, minutes=0.4 if toy else 0.6)
    options = {"inner": path, "inner_steps": 4}
    time_dynamics("an outer step with 4 of a student's", calc, 2 if toy else 20, 2 if toy else 10, **options)


def measure(calc: GPCalculator, toy: bool) -> None:
    """`calc` has a model that can do every job."""
    model, device = calc.parameters["model"], calc.parameters["device"]
    medium = 2 if toy else 20
    for size, steps in [(2, 2)] if toy else [(4, 300), (10, 100), (32, 30)]:
        time_dynamics("a step of Dynamics", calc, size, steps)
    time_derivatives(calc, medium)
    time_batches(calc, 4 if toy else 2000)
    with GPCalculator([model, model], device=device) as committee:
        time_dynamics("a step of a committee of two", committee, medium, steps=2 if toy else 10)
    with GPCalculator(model, device=device, dispersion="pbe") as with_dispersion:
        time_dynamics("a step with D3", with_dispersion, medium, steps=2 if toy else 10)
    with tempfile.TemporaryDirectory() as folder:
        time_training(calc, Path(folder), 10 if toy else 100)
        time_student(calc, Path(folder), toy)
