"""ASE's dynamics, optimisers, files and habits."""

import copy
import pickle
import threading

import ase.db
import numpy as np
import pytest
import torch
from ase import units
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.constraints import FixAtoms, FixBondLength
from ase.filters import FrechetCellFilter
from ase.io import Trajectory, read, write
from ase.md.langevin import Langevin
from ase.md.melchionna import MelchionnaNPT
from ase.md.nose_hoover_chain import IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.nptberendsen import NPTBerendsen
from ase.md.verlet import VelocityVerlet
from ase.mep import NEB
from ase.optimize import BFGS, FIRE
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.structures import heat
from gpcalc import GPCalculator
from gpcalc.catalogue.entries import find_entry
from gpcalc.catalogue.source import resolve_model
from tests.helpers import copper, pids, running, sheared
from tests.toy_models import Toy

FS = units.fs
INTEGRATORS = {
    "verlet": lambda a: VelocityVerlet(a, 2 * FS),
    "langevin": lambda a: Langevin(a, 2 * FS, temperature_K=900, friction=0.01, rng=np.random.default_rng(0)),
    "nose-hoover": lambda a: NoseHooverChainNVT(a, 2 * FS, temperature_K=900, tdamp=50 * FS),
    "npt": lambda a: MelchionnaNPT(a, 2 * FS, temperature_K=900, externalstress=0.05, ttime=50 * FS, pfactor=50),
    "mtk npt": lambda a: IsotropicMTKNPT(a, 2 * FS, 900, pressure_au=0.05, tdamp=50 * FS, pdamp=200 * FS),
    "berendsen npt": lambda a: NPTBerendsen(a, 2 * FS, temperature_K=900, pressure_au=0.05, compressibility_au=20),
}


@pytest.fixture
def calc(pooled):
    return pooled(workers=2, dtype="float32")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", INTEGRATORS)
def test_dynamics_follow_those_of_a_fresh_calculator(pooled, calc, name):
    ends = []
    for calculator in (calc, pooled(workers=1, skin=0)):
        atoms = heat(copper(2), 900)
        atoms.calc = calculator
        INTEGRATORS[name](atoms).run(20)
        ends.append(atoms)
    assert abs(ends[0].positions - copper(2).positions).max() > 0.1
    assert (abs(ends[0].get_volume() - copper(2).get_volume()) > 0.1) == ("npt" in name)
    assert_allclose(ends[0].positions, ends[1].positions, rtol=0, atol=1e-5)
    assert_allclose(ends[0].cell, ends[1].cell, rtol=0, atol=1e-5)


@pytest.mark.parametrize("optimiser", [BFGS, FIRE])
def test_relaxing_a_cell(calc, optimiser):
    atoms = sheared(bulk("Si", cubic=True))
    atoms.calc = calc
    assert optimiser(FrechetCellFilter(atoms), logfile=None).run(fmax=0.005, steps=300)
    assert_allclose(atoms.cell.cellpar(), [5.46] * 3 + [90] * 3, rtol=0.003)  # PBE silicon


def test_constraints(calc):
    atoms = heat(copper(2), 900)
    atoms.set_constraint([FixAtoms([0, 1]), FixBondLength(5, 6)])
    atoms.calc, start = calc, atoms.copy()
    VelocityVerlet(atoms, FS).run(10)
    assert_array_equal(atoms.positions[:2], start.positions[:2])
    assert atoms.get_distance(5, 6) == pytest.approx(start.get_distance(5, 6), abs=1e-8)
    assert atoms.get_forces(apply_constraint=False)[0].any()


def test_results_and_evaluation_counts(calc):
    atoms, steps = copper(2), calc.report().steps
    atoms.calc = calc
    assert type(atoms.get_potential_energy()) is float
    assert atoms.get_potential_energy(force_consistent=True) == atoms.get_potential_energy()
    assert atoms.get_stress().shape == (6,)
    assert calc.results.keys() == {"energy", "free_energy", "forces", "stress"}
    assert atoms.get_potential_energies().shape == (32,) and atoms.get_stresses().shape == (32, 6)
    assert calc.report().steps == steps + 1

    kept, values = calc.results["forces"], calc.results["forces"].copy()
    atoms.positions[0, 0] = np.nextafter(atoms.positions[0, 0], 1)
    assert calc.check_state(atoms) == ["positions"]
    atoms.rattle(0.05, seed=3)
    assert abs(atoms.get_forces() - values).max() > 0.01
    assert_array_equal(kept, values)
    assert "energies" not in calc.results


def test_only_declared_info_matters(pooled):
    atoms, calc = copper(1), pooled(Toy, workers=2, dtype="float64")
    atoms.calc = calc
    neutral, steps = atoms.get_potential_energy(), calc.report().steps
    atoms.info |= {"array": np.arange(3), "lock": threading.Lock(), "function": lambda: 0}
    assert atoms.get_potential_energy() == neutral and calc.report().steps == steps
    atoms.info["charge"] = 2
    assert atoms.get_potential_energy() == pytest.approx(neutral + 2)
    del atoms.info["charge"]
    assert atoms.get_potential_energy() == pytest.approx(neutral)


@pytest.mark.parametrize("kind", ["name", "module", "path"])
def test_files_hold_the_results_and_name_the_model(tmp_path, pooled, kind):
    path = tmp_path / "tuned.pth"
    path.write_bytes(resolve_model("sevennet-0").content)
    atoms = copper(1)
    atoms.calc = {
        "name": lambda: pooled(workers=2, dtype="float32"),
        "module": lambda: pooled(Toy, workers=2, dtype="float64"),
        "path": lambda: GPCalculator(path, workers=np.int64(1), dtype=torch.float64),
    }[kind]()
    forces = atoms.get_forces()
    with Trajectory(tmp_path / "run.traj", "w") as trajectory:
        trajectory.write(atoms)
    database = ase.db.connect(tmp_path / "run.db")
    row = database.get(database.write(atoms))
    atoms.info.update(atoms.calc.todict())
    write(tmp_path / "run.extxyz", atoms)

    from_trajectory, from_text = read(tmp_path / "run.traj"), read(tmp_path / "run.extxyz")
    for stored in (from_trajectory, from_text, row.toatoms()):
        assert_allclose(stored.get_forces(), forces, rtol=0, atol=1e-8)
        assert "energies" not in stored.calc.results
    for record in (from_trajectory.calc.parameters, row.calculator_parameters, from_text.info):
        assert record["model"] == {"name": "sevennet-0", "module": "Toy", "path": str(path)}[kind]
        assert len(record["model_sha256"]) == 64
        assert (record["model_sha256"] == find_entry("sevennet-0").sha256) == (kind != "module")


def test_sum_calculator(calc):
    atoms = copper(2)
    expected = calc.get_forces(atoms) + EMT().get_forces(atoms)
    atoms.calc = SumCalculator([calc, EMT()])
    assert_allclose(atoms.get_forces(), expected, rtol=0, atol=1e-12)


def test_set_changes_one_calculator_and_not_its_siblings(pooled):
    sibling, atoms = pooled(Toy, workers=2, dtype="float64"), copper(1)
    calc = sibling.share()
    exact = calc.get_forces(atoms)
    assert calc.set(dtype=np.float64) == {} and calc.results
    assert calc.set(dtype="float32", workers=1) == {"dtype": "float32", "workers": 1}
    assert 0 < abs(calc.get_forces(atoms) - exact).max() < 1e-5
    assert len(pids(calc)) == 1 and all(map(running, pids(sibling)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda atoms: pickle.loads(pickle.dumps(atoms))])
def test_copies_have_their_own_lazy_pool(pooled, duplicate):
    atoms = copper(1)
    atoms.calc, atoms.info["charge"] = pooled(Toy, workers=1, dtype="float64"), 1
    energy = atoms.get_potential_energy()
    twin = duplicate(atoms)
    assert twin.get_potential_energy() == energy and twin.get_potential_energies().sum() == pytest.approx(energy)
    assert pids(twin.calc) == [0]
    for each in (atoms, twin):
        each.rattle(0.05, seed=0)
    moved = twin.get_potential_energy()
    assert pids(twin.calc) != pids(atoms.calc)
    twin.calc.close()
    assert atoms.get_potential_energy() == pytest.approx(moved, abs=1e-10) and moved != energy


def test_a_band_on_one_pool(calc, tmp_path):
    first = fcc100("Al", (2, 2, 2), vacuum=4)
    add_adsorbate(first, "Au", 1.7, "hollow")
    images = [first.copy() for _ in range(7)]
    images[-1].positions[-1] += (first.cell[0, 0] / 2, 0, 0.1)
    band = NEB(images, method="improvedtangent")
    band.interpolate()
    for image in images:
        image.calc = calc.share()
        image.get_potential_energy()
    steps = calc.report().steps
    FIRE(band, logfile=None).run(fmax=1e-6, steps=3)
    assert calc.report().steps - steps == 3 * 5

    write(tmp_path / "band.traj", images)
    written = [image.get_potential_energy() for image in read(tmp_path / "band.traj", ":")]
    assert len(set(written)) == 7
    assert_allclose(written, [calc.get_potential_energy(image) for image in images], rtol=0, atol=1e-4)
