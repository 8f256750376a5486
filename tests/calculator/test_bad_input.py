"""Bad input gets an error that names the cause, and leaves the calculator usable."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.calculators.calculator import PropertyNotImplementedError

from benchmarks.structures import water
from gpcalc import GPCalculator, GPCalcWarning, InputError
from gpcalc.pool import budget
from gpcalc.pool.launchers import process
from tests.helpers import copper, pids


def edited(array, index, value):
    atoms = copper(2)
    getattr(atoms, array)[index] = value(atoms) if callable(value) else value
    return atoms


def shrunk(atoms, factor):
    atoms.set_cell(atoms.cell * factor, scale_atoms=True)
    return atoms


CLUMP = np.random.default_rng(0).random((50_000, 3))
CASES = {
    "nan": (edited("positions", (7, 1), np.nan), "position of atom 7 is NaN"),
    "infinite": (edited("positions", slice(3, 5), -np.inf), "position of atom 3, 4 is NaN, infinite"),
    "nan cell": (edited("cell", (2, 0), np.nan), "cell vector 2 is NaN"),
    "same point": (edited("positions", 9, lambda a: a.positions[4]), "atoms 4 and 9 are at the same point"),
    "same image": (edited("positions", 9, lambda a: a.positions[4] + a.cell[0]), "atoms 4 and 9 are at the same"),
    "zero vector": (edited("cell", 1, 0), "cell vector 1 is zero"),
    "dependent vector": (edited("cell", 2, lambda a: a.cell[0] - a.cell[1]), "vector 2 is linearly dependent"),
    "nearly flat": (edited("cell", 2, lambda a: a.cell[0] + (0, 0, 1e-6)), "density.*units"),
    "tiny cell": (shrunk(copper(), 0.01), "density.*units"),
    "nanometres": (shrunk(water(4), 0.1), "density.*units"),
    "tiny sheet": (Atoms("H5000", CLUMP[:5000], cell=[1, 1, 0], pbc=(1, 1, 0)), "about .* neighbours.*density"),
    "clump in a large box": (
        Atoms("H50000", CLUMP, cell=[500] * 3, pbc=True),
        r"atom \d+ has 49,999 neighbours.*units",
    ),
    "unknown element": (edited("numbers", 5, 95), r"sevennet-0 does not know the element Am \(atom 5\)"),
    "dummy": (edited("numbers", 0, 0), "element X"),
}


@pytest.mark.parametrize(("atoms", "message"), CASES.values(), ids=CASES)
def test_bad_structures(pooled, atoms, message):
    calc, good = pooled(workers=2, dtype="float32"), copper(2)
    expected, ranks = calc.get_forces(good), pids(calc)
    with pytest.raises(InputError, match=message):
        calc.get_forces(atoms)
    assert calc.results == {}
    np.testing.assert_allclose(calc.get_forces(good), expected, rtol=0, atol=2e-5)
    assert pids(calc) == ranks


def test_close_pairs_warn_once_and_may_not_meet_within_the_skin(pooled, recwarn):
    calc, atoms = pooled(workers=2, dtype="float32"), Atoms("CuHO", [(0, 0, 0), (3, 0, 0), (3.2, 0, 0)])
    for step in range(3):
        atoms.positions[0, 1] = 0.01 * step
        calc.get_forces(atoms)
    (warning,) = [caught for caught in recwarn if caught.category is GPCalcWarning]
    assert "atoms 1 (H) and 2 (O) are only 0.20 Å apart" in str(warning.message)
    assert warning.filename == __file__
    atoms.positions[2] = atoms.positions[1]
    with pytest.raises(InputError, match="atoms 1 and 2 are at the same point"):
        calc.get_forces(atoms)


@pytest.mark.filterwarnings("error")
def test_short_real_bonds_do_not_warn(pooled):
    calc = pooled(workers=2, dtype="float32")
    for atoms in (molecule("H2"), Atoms("UO2H2", [(0, 0, 0), (1.76, 0, 0), (-1.76, 0, 0), (0, 4, 0), (0, 4.74, 0)])):
        assert np.isfinite(calc.get_potential_energy(atoms))


def test_stress_without_a_cell(pooled):
    calc, atoms = pooled(workers=2, dtype="float32"), molecule("H2O")
    calc.get_forces(atoms)
    for name in ("stress", "stresses"):
        with pytest.raises(PropertyNotImplementedError, match="cell is missing"):
            calc.get_property(name, atoms)
    assert "forces" in calc.results


def test_a_system_that_cannot_fit(pooled, monkeypatch):
    calc = pooled(workers=2, dtype="float64", kernels="plain").start()
    for module in (budget, process):
        monkeypatch.setattr(module, "available_memory", lambda: 2**30)
    for atoms, estimate in ((water(60), "648,000 atoms need at least"), (water(10), "3,000 atoms need about")):
        with pytest.raises(InputError, match=f'{estimate} [\\d.]+ GiB, but only .* available .*kernels="fused"'):
            calc.get_forces(atoms)
    assert np.isfinite(calc.get_potential_energy(molecule("H2O")))
    with pytest.raises(InputError, match=r"64 ranks need at least .* fewer workers"):
        GPCalculator(workers=64).start()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"worker": 2}, "no argument 'worker'. Did you mean 'workers'"),
        ({"workers": 0}, "workers must be None or a whole number"),
        ({"threads": 1.5}, "threads must be"),
        ({"dtype": torch.float16}, "dtype must be 'float32' or 'float64'"),
        ({"partition": "spacial"}, "Did you mean 'spatial'"),
        ({"skin": -1}, "skin must be"),
        ({"skin": float("nan")}, "skin must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"kernels": None}, "kernels must be"),
        ({"device": "cuda:99"}, "device='cuda:99' is absent: "),
        ({"device": "gpu"}, "device must be 'auto' or 'cpu' or 'cuda'"),
        ({"tf32": "yes"}, "tf32 must be True or False"),
        ({"device": ["cpu"], "workers": 2}, "one 'cpu' or 'cuda:N' for each"),
        ({"head": 2}, "head must be None or the name"),
        ({"dispersion": "pbr"}, "'pbr' has no published D3.BJ. parameters. Nearest names: .*pbe"),
        ({"dispersion": True}, "dispersion must be None, a functional's name"),
        ({"dispersion": {"s8": 1, "a1": 0.4}}, "needs a functional, or else a2"),
        ({"dispersion": {"functional": "pbe", "s9": 1}}, "has no entry 's9'"),
        ({"dispersion": {"functional": "pbe", "cutoff": 95}}, "cutoff must be from 2 to 60 Å"),
        ({"dispersion": {"functional": "pbe", "cutoff": 5, "fade": 6}}, "fade must be from 0 to its cutoff"),
        ({"dispersion": {"functional": "pbe", "a1": np.nan}}, "a1 must be a finite number"),
        ({"launcher": "mpi"}, "launcher must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        GPCalculator(**arguments)
    calc = GPCalculator()
    with pytest.raises(ValueError, match=message):
        calc.set(**arguments)
    assert calc.parameters == GPCalculator().parameters
