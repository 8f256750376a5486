"""A user's script, which runs the code that its test sends through a FIFO, and prints each `answer`."""

import contextlib
import os
import queue
import signal
import threading

import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

from benchmarks.structures import heat, silicon, small_crystals

_MARK = "answer: "


def dynamics(calc, steps, start=None):
    """Hot silicon, whose atoms change owner. Returns the atoms."""
    atoms = heat(silicon(2), 2000) if start is None else start
    atoms.calc = calc
    VelocityVerlet(atoms, units.fs).run(steps)
    return atoms


def on_the_ranks(calc, kill_at=None):
    """The same silicon under `Dynamics`. Returns its coordinates, and then its bonds per atom."""
    from gpcalc import Dynamics

    atoms = heat(silicon(2), 2000)
    atoms.calc = calc
    md = Dynamics(atoms, units.fs, temperature_K=2000, seed=0, rdf_interval=10)
    if kill_at is not None:
        md.attach(lambda: os.kill(calc.report().ranks[1].pid, signal.SIGKILL), interval=-kill_at)
    md.run(40)
    rdf = md.get_rdf()
    shells = rdf["Si", "Si"] * 4 * np.pi * rdf.distances**2 * 0.04 * len(atoms) / atoms.get_volume()
    return [*atoms.positions.ravel().tolist(), round(float(shells[rdf.distances < 3].sum()), 1)]


def in_batches(calc):
    """Relaxes some small cells, and returns each one's energy as `evaluate` then gives it."""
    from gpcalc import evaluate, relax

    return [atoms.get_potential_energy() for atoms in evaluate(calc, relax(calc, small_crystals(8), cell=True))]


def main(orders):
    import time
    import warnings

    import gpcalc
    from tests import oracles, toy_models

    warnings.simplefilter("always", gpcalc.GPCalcWarning)
    scope = {"gpcalc": gpcalc, "np": np, "os": os, "time": time, "dynamics": dynamics, **vars(oracles)}
    scope |= {"Toy": toy_models.Toy, "silicon": silicon, "on_the_ranks": on_the_ranks, "in_batches": in_batches}
    with open(orders) as lines:
        for line in lines:
            scope["answer"] = None
            exec(line, scope)
            print(f"{_MARK}{scope['answer']!r}", flush=True)


class Script:
    """The test's end. `start(*words)` starts the process whose output has the answers."""

    def __init__(self, folder, start, *first_lines):
        os.mkfifo(orders := folder / "orders")
        path = folder / "script.py"
        path.write_text(
            "\n".join([*first_lines, "from tests.pool.launchers.job import main", f"main({str(orders)!r})"])
        )
        self._orders = os.open(orders, os.O_RDWR)
        self._errors = folder / "errors"
        with self._errors.open("w") as errors:
            self.process = start(path, stderr=errors)
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with contextlib.suppress(ValueError):
            for line in self.process.stdout:
                if line.startswith(_MARK):
                    self._lines.put(line.removeprefix(_MARK))
        self._lines.put(None)

    def send(self, code):
        os.write(self._orders, f"exec({code!r})\n".encode())

    def __call__(self, code):
        self.send(code)
        line = self._lines.get(timeout=300)
        assert line is not None, self.errors
        return eval(line)

    def failure_of(self, code):
        """The name and text of the error that `code` raises, and the seconds until it does."""
        handler = "except gpcalc.GPCalcError as e: answer = type(e).__name__, str(e), time.monotonic() - began"
        return self(f"began = time.monotonic()\ntry: {code}\n{handler}")

    @property
    def errors(self):
        return self._errors.read_text()

    def finish(self):
        os.close(self._orders)
        return self.process.wait(60)
