"""Fine-tuning SevenNet-0 against its makers' training, on two cores each.

    python -m benchmarks.training --peer PYTHON                     an epoch's time, and the memory per atom
    python -m benchmarks.training --peer PYTHON --solvents FOLDER   the defaults on the MACE tutorial's data

The makers' code gets the same frames, batches, loss, schedule and average of the weights.
"""

import argparse
import inspect
import json
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import ase.io
import numpy as np

import gpcalc
from benchmarks import peer
from benchmarks.dynamics import alternate, ratio
from benchmarks.structures import water
from gpcalc.calculator import engine_of
from gpcalc.learning.examples import Example
from gpcalc.learning.loss import DEFAULT_WEIGHTS, SMALL_ERRORS
from gpcalc.pool.jobs import learn
from gpcalc.training.arguments import Recipe
from gpcalc.training.data import Data, split
from gpcalc.training.fit import Fit, batches_of
from gpcalc.training.labels import Keys

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(gpcalc.train).parameters.items()}


def _recipe(calc: gpcalc.GPCalculator, epochs: int, batch_size: int) -> Recipe:
    return Recipe(epochs, batch_size, learn.begin(engine_of(calc)).learning_rate, DEFAULT_WEIGHTS, _DEFAULTS["seed"])


def _as_lists(example: Example) -> dict:
    arrays = vars(example.structure) | example.labels._asdict()
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in arrays.items()}


def makers_run(
    python: str, recipe: Recipe, training: Sequence[Example], validation: Sequence[Example], variables: dict[str, str]
) -> dict:
    """Return the result of `sevenn_training`."""
    job = {
        "training": list(map(_as_lists, training)),
        "validation": list(map(_as_lists, validation)),
        "batches": [[batch.tolist() for batch in batches_of(len(training), recipe, n)] for n in range(recipe.epochs)],
        "learning_rate": recipe.learning_rate,
        "loss_weights": list(recipe.loss_weights),
        "small_errors": list(SMALL_ERRORS),
    }
    command = [python, "-W", "ignore", "-m", "benchmarks.sevenn_training"]
    options = {"cwd": peer.CHECKOUT, "env": os.environ | variables, "stdout": subprocess.PIPE, "check": True}
    return json.loads(subprocess.run(command, input=pickle.dumps(job), **options).stdout.splitlines()[-1])


def _cells(count: int) -> list[Example]:
    """Cells of 81 atoms of water. What the labels are makes no difference to the time."""
    frames = [water(3, seed=seed) for seed in range(count)]
    for atoms in frames:
        atoms.info |= {"energy": -4.9 * len(atoms), "stress": np.zeros(6)}
        atoms.arrays["forces"] = np.zeros((len(atoms), 3))
    return Data.read(frames, Keys(), None).examples


def _own_epoch(calc: gpcalc.GPCalculator, cells: list[Example], batch_size: int) -> float:
    """Return the seconds of an epoch. They include the neighbour lists, and a validation on one cell."""
    fit = Fit(engine_of(calc), _recipe(calc, 1, batch_size), cells, cells[:1])
    state = fit.start(learn.begin(engine_of(calc)).weights)
    started = time.perf_counter()
    for _ in range(fit.steps):
        state = fit.step(state)
    return time.perf_counter() - started


def speed_and_memory(python: str | None, count: int, rounds: int) -> None:
    cells = _cells(count)
    atoms = cells[0].atoms
    with gpcalc.GPCalculator(workers=2, threads=1, device="cpu") as calc:
        _own_epoch(calc, cells[:4], 4)  # compiles the kernels
        recipe = _recipe(calc, 2, 4)
        timers = [lambda: _own_epoch(calc, cells, 4)]
        if python:  # their first epoch is a warm-up
            timers.append(lambda: makers_run(python, recipe, cells, [], peer.BEST_MALLOC)["seconds"][-1])
        own, *theirs = alternate(rounds, *timers)
    print(f"gpcalc: {1e3 * np.median(own) / (count * atoms):.2f} ms per atom and epoch")
    if not python:
        return
    print(f"sevenn: {1e3 * np.median(theirs[0]) / (count * atoms):.1f} ms; gpcalc is {ratio(theirs[0], own)} as fast")

    own_peaks = []
    their_peaks = []
    for size in (1, 4):
        with gpcalc.GPCalculator(workers=1, threads=2, device="cpu") as calc:
            _own_epoch(calc, cells[:size] * (1 if size == 1 else 2), size)
            own_peaks.append(calc.report().ranks[0].peak_memory)
            their_peaks.append(makers_run(python, _recipe(calc, 2, size), cells[:size], [], {})["peak_memory"])
    own_slope, their_slope = (np.ptp(peaks) / (3 * atoms) for peaks in (own_peaks, their_peaks))
    print(f"Memory per atom of a batch: gpcalc {own_slope / 1e3:.0f} kB, sevenn {their_slope / 1e3:.0f} kB")


def accuracy(python: str | None, folder: Path, epochs: int, only_peer: bool) -> None:
    path = folder / "solvent_xtb_train_200.xyz"
    keys = Keys("energy_xtb", "forces_xtb")
    examples = Data.read(path, keys, None).examples
    training, held_out = split(examples, _DEFAULTS["validation"], _DEFAULTS["seed"])
    of_authors = ase.io.read(folder / "mace01_predictions.xyz", ":")
    chosen = [of_authors[int(example.name.split()[1])] for example in held_out]
    errors = np.concatenate([atoms.arrays["MACE_forces"] - atoms.arrays["forces_xtb"] for atoms in chosen])
    print(f"mace01: {1e3 * np.sqrt(np.square(errors).mean()):.1f} meV/Å on the {len(held_out)} held-out frames")

    if not only_peer:
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            output = Path(scratch, "tuned.safetensors")
            result = gpcalc.train(path, output=output, energy_key=keys.energy, forces_key=keys.forces, epochs=epochs)
        print(f"gpcalc: {1e3 * result.after['forces']:.1f} meV/Å, in {time.perf_counter() - started:.0f} s")
    if not python:
        return

    # The makers' model gets the refitted reference energies by way of its labels, which also spares float32 their size.
    with gpcalc.GPCalculator(workers=1) as calc:
        recipe = _recipe(calc, epochs, _DEFAULTS["batch_size"])
        fit = Fit(engine_of(calc), recipe, training, held_out)
        shifts = fit.start(learn.begin(engine_of(calc)).weights).shifts

    def shifted(example: Example) -> Example:
        energy = example.labels.energy - shifts[example.structure.numbers].sum()
        return example._replace(labels=example.labels._replace(energy=energy))

    theirs = makers_run(python, recipe, [*map(shifted, training)], [*map(shifted, held_out)], peer.BEST_MALLOC)
    print(f"sevenn: {1e3 * theirs['force_error']:.1f} meV/Å, in {sum(theirs['seconds']):.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peer.add_argument(parser, required=False)
    parser.add_argument("--cells", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--solvents", type=Path, metavar="FOLDER", help="that of the MACE tutorial's files")
    parser.add_argument("--epochs", type=int, default=_DEFAULTS["epochs"])
    parser.add_argument("--only-peer", action="store_true", help="leave out gpcalc's own fit of the solvents")
    args = parser.parse_args()
    if args.solvents:
        accuracy(args.peer, args.solvents, args.epochs, args.only_peer)
    else:
        speed_and_memory(args.peer, args.cells, args.rounds)


if __name__ == "__main__":
    main()
