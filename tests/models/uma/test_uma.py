"""UMA and eSEN against the stored results of FAIRChemCalculator, on seeded checkpoints."""

import shutil
from functools import partial

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.io import read
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from benchmarks.structures import water
from gpcalc import Dynamics, GPCalculator, GPCalcWarning, InputError
from gpcalc.catalogue.source import resolve_model
from gpcalc.models.load import convert_model
from tests.helpers import assert_same, output_of, results, slow, start_python
from tests.models.uma.checkpoints import WATER, assert_matches
from tests.references.uma_checkpoints import ISOLATED_ATOMS

pytestmark = pytest.mark.filterwarnings("ignore:atoms .* apart")

PUBLISHED_LAYOUTS = ["uma-1.1+omat", "uma-1.2+omol", "uma-m+omat", "esen+omat"]
OTHERS = ["uma-1.1+omol", "uma-1.2+omat", "rough+omol", "fine-tuned+omat"]  # "rough" has large radial weights
RARE_OPTIONS = ["rare+omat", "rarer+omol"]


def calculator(folder, case, **arguments):
    layout, task = case.split("+")
    return GPCalculator(folder / f"{layout}.pt", head=task, **{"workers": 1, "threads": 1} | arguments)


def test_the_references_have_forces_worth_comparing(uma_models):
    paths = sorted(uma_models.glob("*+*.traj"))
    assert {path.stem for path in paths} == {*PUBLISHED_LAYOUTS, *OTHERS, *RARE_OPTIONS}
    for path in paths:
        assert max(abs(atoms.get_forces()).max() for atoms in read(path, ":")) > 0.3


@pytest.mark.parametrize(
    "case", [case if case == "uma-1.2+omol" else slow(case) for case in PUBLISHED_LAYOUTS + OTHERS]
)
def test_in_float32(uma_models, case):
    with calculator(uma_models, case, workers=2) as calc:
        assert_matches(calc, uma_models / f"{case}.traj")


@pytest.mark.slow
@pytest.mark.parametrize("case", PUBLISHED_LAYOUTS)
@pytest.mark.parametrize(
    ("workers", "partition"), [(1, "spatial"), *((count, kind) for count in (2, 4, 8) for kind in ("spatial", "index"))]
)
def test_on_any_ranks(uma_models, case, workers, partition):
    with calculator(uma_models, case, workers=workers, partition=partition, dtype="float64") as calc:
        assert_matches(calc, uma_models / f"{case}.traj")
        assert workers < 8 or 0 in [rank.owned for rank in calc.report().ranks]


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS + RARE_OPTIONS)
def test_other_tasks_weights_and_options_on_threads(uma_models, case):
    with calculator(uma_models, case, workers=2, threads=3, dtype="float64") as calc:
        assert_matches(calc, uma_models / f"{case}.traj")


@pytest.mark.slow
@pytest.mark.parametrize("case", PUBLISHED_LAYOUTS + RARE_OPTIONS)
def test_the_plain_twin(uma_models, case):
    with calculator(uma_models, case, workers=2, kernels="plain", dtype="float64") as calc:
        assert_matches(calc, uma_models / f"{case}.traj")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["uma-1.1+omat", "uma-1.2+omol"])
def test_interior_atoms_and_saving_memory(uma_models, monkeypatch, case):
    """The references are too small for atoms with no ghost in reach. Values that are kept or made again are equal."""
    atoms = water(12, 2, 2)
    atoms.info = {"charge": 1, "spin": 2}
    with calculator(uma_models, case, kernels="plain", dtype="float64") as plain:
        exact = results(atoms, plain)
    found = []
    for saving in ("0", "1"):
        monkeypatch.setenv("GPCALC_SAVE_MEMORY", saving)
        with calculator(uma_models, case, workers=2, threads=2, dtype="float64") as calc:
            found.append(results(atoms, calc))
    assert_same(found[0], exact, 1e-9)
    assert_same(found[0], found[1], tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["avx2", "generic"])
def test_other_instruction_sets(uma_models, monkeypatch, isa):
    monkeypatch.setenv("GPCALC_ISA", isa)
    with calculator(uma_models, "uma-1.2+omol") as calc:
        assert_matches(calc, uma_models / "uma-1.2+omol.traj", frames=f"{WATER}:")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_hessian(uma_models, workers):
    atoms = read(uma_models / "hessian.traj")
    exact = atoms.info.pop("hessian")
    assert abs(exact.reshape(9, 3, 3).sum(axis=1)).max() < 1e-9
    assert abs(exact).max() > 1
    with calculator(uma_models, "uma-1.2+omol", workers=workers, dtype="float64") as calc:
        assert_allclose(calc.get_hessian(atoms), exact, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_dynamics_on_the_ranks_follows_ase_and_reads_the_charge(uma_models):
    def positions_after(make):
        atoms = molecule("CH3OH")
        atoms.info = {"charge": 1, "spin": 2}
        atoms.calc = calc.share()
        md = make(atoms, timestep=0.5 * units.fs)
        md.run(5)
        atoms.info = {"charge": 0, "spin": 1}
        md.run(5)
        return atoms.positions

    with calculator(uma_models, "uma-1.2+omol", workers=2, dtype="float64") as calc:
        assert_allclose(positions_after(partial(Dynamics, ensemble="nve")), positions_after(VelocityVerlet), atol=1e-10)


@pytest.mark.slow
def test_bad_and_missing_charges_and_spins(uma_models):
    with calculator(uma_models, "uma-1.2+omol", workers=2) as calc:
        for info, message in (({"charge": 0.5}, "'charge'. must be a whole number"), ({"spin": -1}, "from 0 to 100")):
            with pytest.raises(InputError, match=message):
                calc.get_forces(Atoms("H2", [(0, 0, 0), (1, 0, 0)], info=info))
        with pytest.warns(GPCalcWarning, match="no charge or spin"):
            by_default = calc.get_potential_energy(molecule("CO"))
        assert by_default == calc.get_potential_energy(molecule("CO", info={"charge": 0, "spin": 1}))
        with pytest.warns(GPCalcWarning, match="not trained on lone atoms"):
            assert np.isfinite(calc.get_potential_energy(Atoms("O", info={"charge": 0, "spin": 3})))
        assert calc.report().restarts == 0


@pytest.mark.slow
@pytest.mark.parametrize(("task", "converted"), [("omol", False), ("omat", True)])
def test_isolated_atoms_come_from_the_table(uma_models, tmp_path, task, converted):
    path = shutil.copyfile(uma_models / "uma-1.2.pt", tmp_path / "mine.pt")
    (tmp_path / "mine.iso_atom_elem_refs.yaml").write_text(ISOLATED_ATOMS)
    if converted:
        content = convert_model(resolve_model(path))
        path = tmp_path / "other.safetensors"
        path.write_bytes(content)
    with GPCalculator(path, head=task, workers=2, dtype="float64") as calc:
        assert_matches(calc, uma_models / f"isolated-{task}.traj")


@pytest.mark.slow
def test_nothing_of_fairchem_is_imported_and_the_driver_needs_no_torch(uma_models, tmp_path, monkeypatch):
    """The stand-ins for fairchem and its helpers end any process that imports them."""
    for package in ("fairchem", "hydra", "omegaconf"):
        (tmp_path / f"{package}.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = f"""
        import sys
        from ase.io import read
        from gpcalc import GPCalculator
        atoms = read("{uma_models}/uma-1.2+omat.traj", 0)
        with GPCalculator("{uma_models}/uma-1.2.pt", head="omat", workers=1, trust_checkpoint=True) as calc:
            print(abs(calc.get_forces(atoms) - atoms.get_forces()).max() < 1e-4, "torch" in sys.modules)
    """
    assert output_of(start_python(code)).split() == ["True", "False"]
