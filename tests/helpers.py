"""Structures, comparisons and process checks that several test files use."""

import itertools
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

CHECKOUT = Path(__file__).parents[1]
RELEASED = CHECKOUT / "tests" / "released" / "95dc2cb"


def slow(*values):
    """One case of a parametrised test that the default run leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def copper(repeats=4):
    atoms = bulk("Cu", cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=1)
    return atoms


def sheared(atoms):
    strain = np.array([[1.02, 0.04, -0.02], [0.01, 0.99, 0.05], [-0.03, 0.02, 1.01]])
    atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
    return atoms


def results(atoms, calc):
    """Every property, from a copy of the atoms."""
    names = ["energy", "energies", "forces", *(["stress", "stresses"] if atoms.cell.volume else [])]
    atoms = atoms.copy()
    return {name: calc.get_property(name, atoms) for name in names}


def assert_same(actual, expected, tolerance=1e-10):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        scale = max(len(expected["forces"]), 1) if name == "energy" else 1
        assert_allclose(actual[name], value, rtol=0, atol=tolerance * scale, err_msg=name)


def brute_force_edges(atoms: Atoms, cutoff):
    """Rows of (receiver, sender, shift) and their vectors, from every pair and every shift that could matter."""
    cell = atoms.cell.array * atoms.pbc[:, None]
    dual = np.linalg.pinv(cell)
    separations = atoms.positions[None] - atoms.positions[:, None]
    nearest = -np.rint(separations @ dual)
    spans = [range(-n, n + 1) for n in np.ceil(cutoff * np.linalg.norm(dual, axis=0) + 0.5).astype(int) * atoms.pbc]
    rows, vectors = [], []
    for offset in itertools.product(*spans):
        shifts = nearest + offset
        candidates = separations + shifts @ cell
        lengths = np.linalg.norm(candidates, axis=2)
        receivers, senders = np.nonzero((lengths < cutoff) & (lengths > 0))
        rows.append(np.column_stack([receivers, senders, shifts[receivers, senders]]))
        vectors.append(candidates[receivers, senders])
    return np.concatenate(rows).astype(int), np.concatenate(vectors)


def pids(calc):
    return [rank.pid for rank in calc.report().ranks]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def start_python(code, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": CHECKOUT}
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], **pipes | options)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def numbers_in(text, pattern):
    return [float(match) for match in re.findall(pattern, text)]


def column_of_report(text, name):
    """One count for each rank, from the calculator's report that `text` holds."""
    header, rows = re.search(r"(?m)^(rank +owned.*)\n((?: +\d.*\n?)+)", text).groups()
    column = header.split().index(name)
    return [int(row.split()[column].replace(",", "")) for row in rows.splitlines()]


def torchrun(ranks, *arguments, cwd=CHECKOUT):
    """What a script or module prints under a real torchrun, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            output, errors = run.communicate(timeout=300)
        finally:
            run.terminate()  # unlike SIGKILL, this lets torchrun end its ranks
    assert run.returncode == 0, errors
    return output


def numerical_hessian_product(atoms, calc, direction, step=1e-5):
    ahead, behind = atoms.copy(), atoms.copy()
    ahead.positions += step * direction
    behind.positions -= step * direction
    return (calc.get_forces(behind) - calc.get_forces(ahead)) / (2 * step)
