"""Compare with the stored results of `FAIRChemCalculator`, and write changed checkpoints without fairchem."""

import sys
import types
from unittest import mock

import torch
from ase.io import read
from numpy.testing import assert_allclose

from gpcalc.models.reading import ReaderOptions
from gpcalc.models.uma.checkpoint import uma_contents
from tests.helpers import results

BARS = {
    "float64": {"energy": 1e-9, "forces": 1e-9, "stress": 1e-9},
    "float32": {"energy": 1e-5, "forces": 1e-4, "stress": 1e-5},
}
WATER = 5  # the frame that is large enough for tables in float32; the next is the same with another charge and spin
_MODULE = "fairchem.core.units.mlip_unit.api.inference"


def assert_matches(calc, path, frames=":"):
    """The frames change their composition, charge and spin. The last two have edges along the axes."""
    frames = read(path, frames)
    assert frames
    for atoms in frames:
        exact = atoms.calc.results
        assert exact.keys() >= {"energy", "forces"} and ("stress" in exact) == bool(atoms.cell.volume)
        found = results(atoms, calc)
        for name, value in exact.items():
            bar = BARS[calc.parameters["dtype"]][name] * (len(atoms) if name == "energy" else 1)
            assert_allclose(found[name], value, rtol=0, atol=bar, err_msg=f"{name} of {atoms.symbols}")


def contents_of(path):
    return uma_contents(path.read_bytes(), ReaderOptions())


def save(contents, path):
    """As fairchem would: a pickle of its class, of which only the name is stored."""
    kind = type("MLIPInferenceCheckpoint", (), {"__module__": _MODULE})
    checkpoint = kind()
    vars(checkpoint).update(contents)
    module = types.SimpleNamespace(MLIPInferenceCheckpoint=kind)
    with mock.patch.dict(sys.modules, {"fairchem": module, _MODULE: module}):
        torch.save(checkpoint, path)
    return path
