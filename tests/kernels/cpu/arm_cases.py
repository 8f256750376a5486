"""Calculations that run in the same way on the host and on the emulated Arm, where `serve` is the main program."""

import contextlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from ase import Atoms, units

import gpcalc
from gpcalc.calculator import engine_of
from gpcalc.learning.loss import Weights, shares_in
from gpcalc.pool.jobs import learn
from gpcalc.training.data import Data
from gpcalc.training.labels import Keys
from tests.forked_ranks import ForkServer
from tests.helpers import pids, results


class Case(NamedTuple):
    job: Callable  # one of the functions below, which return their results by name
    model: object  # a path or a module
    atoms: Atoms
    arguments: dict  # of the calculator
    fresh_ranks: bool = False  # as a user's are. Each spends 15 s of emulation on its imports.


class Outcome(NamedTuple):
    values: dict
    programs: set  # the names of the files that the ranks execute
    filled_mailbox_files: int  # an inbox always has a size, and an outbox once its rank has sent something


def one_step(calc, atoms):
    found = results(atoms, calc)
    return {"energy": found["energy"] / len(atoms)} | {name: found[name] for name in ("energies", "forces", "stress")}


def batch(calc, atoms):
    found = list(gpcalc.evaluate(calc, [atoms, atoms[:5], atoms[3:]]))
    return {"forces": np.concatenate([each.get_forces() for each in found])}


def dynamics(calc, atoms):
    atoms = atoms.copy()
    atoms.calc = calc
    gpcalc.Dynamics(atoms, 0.5 * units.fs, temperature_K=300, seed=1).run(20)
    return {"positions": atoms.positions, "forces": atoms.get_forces()}


def loss_gradient(calc, atoms):
    examples = Data.read([atoms], Keys(), None).examples
    trainable = learn.begin(engine_of(calc))
    shares = shares_in(examples, Weights(energy=0.3, forces=1.0, stress=10.0))
    return {"gradient": learn.run(engine_of(calc), trainable.weights, examples, shares).gradient}


def compute(case):
    with (
        warnings.catch_warnings(action="ignore"),
        gpcalc.GPCalculator(case.model, device="cpu", timeout=600, **case.arguments) as calc,
    ):
        values = case.job(calc, case.atoms)
        ranks = [Path("/proc", str(pid)) for pid in pids(calc)]
        programs = {(rank / "exe").readlink().name for rank in ranks}
        files = [file.stat() for file in (ranks[0] / "fd").iterdir() if "memfd:gpcalc" in os.readlink(file)]
    return Outcome(values, programs, len({file.st_ino for file in files if file.st_size}))


def serve():
    """Read pickled cases from the input. Answer each with its outcome, or with the text of its error."""
    fork_server = ForkServer()
    fork_server.begin_test()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever prints must not get between the answers
    while sys.stdin.buffer.peek():
        case = pickle.load(sys.stdin.buffer)
        forking = mock.patch("gpcalc.pool.launchers.process.subprocess", fork_server)
        try:
            with contextlib.nullcontext() if case.fresh_ranks else forking:
                answer = compute(case)
        except Exception:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()
