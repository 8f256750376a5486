"""Compare a calculator with the stored results of the makers' code, which docs/contributing.md describes."""

import json
import lzma
import shutil

import numpy as np
import pytest
from ase.io import read

from gpcalc import GPCalculator
from tests.helpers import CHECKOUT, numerical_hessian_product, results

REFERENCES = CHECKOUT / "tests" / "references"
SHARED = CHECKOUT.parent / "shared"
# The largest errors allowed, in eV per atom, eV, eV/Å and eV/Å³.
BARS = {
    "float32": {"energy": 1e-5, "energies": 1e-4, "forces": 2e-4, "stress": 1e-5},
    "float64": {"energy": 3e-7, "energies": 3e-6, "forces": 3e-6, "stress": 1e-7},
}


def needs(path):
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def unpack(name, folder):
    """Copy a set of stored references into `folder`, with its checkpoints as the makers' code wrote them."""
    for path in (REFERENCES / name).iterdir():
        if path.suffix == ".xz":
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
        else:
            shutil.copy(path, folder)
    return folder


def makers_value(name):
    """A number that the README, an example or a notebook should find, from the makers' calculator."""
    return json.loads((REFERENCES / "manual" / "manual.json").read_text("utf-8"))[name]


def assert_matches(path, calc, dtype):
    """`calc` gives the results that every frame of the file holds."""
    for atoms in read(path, ":"):
        expected = atoms.calc.results
        actual = results(atoms, calc)
        # The close pair's forces are up to hundreds of eV/Å, so there the bars are relative.
        size = abs(expected["forces"]).max() if atoms.info["name"] == "close-pair" else 1
        assert expected.keys() >= {"energy", "forces"}
        for name, value in expected.items():
            error = np.max(abs(actual[name] - value)) / (len(atoms) if name == "energy" else 1)
            assert error <= BARS[dtype][name] * max(size, 1), f"{name} of {atoms.info['name']}"


def assert_every_head_matches(model, folder, name, heads=1, workers=3):
    """In float32. The first head runs on `workers` ranks, and the others on one.

    Three ranks put each of the close pair's atoms on a rank of its own.
    """
    paths = sorted([*folder.glob(f"{name}.extxyz"), *folder.glob(f"{name}+*.extxyz")])
    assert len(paths) == heads
    for path in paths:
        assert max(abs(atoms.get_forces()).max() for atoms in read(path, ":4")) > 0.1
        head = path.stem.partition("+")[2] or None
        with GPCalculator(model, workers=workers if path == paths[0] else 1, threads=1, head=head) as calc:
            assert_matches(path, calc, "float32")


def assert_hessian_matches_forces(calc):
    """A Hessian product equals the finite difference of the forces. `calc` must run in float64."""
    atoms = read(REFERENCES / "sevennet-0.extxyz", 0)
    direction = np.random.default_rng(0).normal(size=(len(atoms), 3))
    expected = numerical_hessian_product(atoms, calc, direction)
    assert abs(calc.get_hessian_product(atoms, direction) - expected).max() < 1e-5 * abs(expected).max()
