"""A student is an ordinary model: symmetric, the same on kernels as in plain torch, and with a repulsive core."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.io import read
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from benchmarks.structures import heat, water
from gpcalc import GPCalculator, GPCalcWarning, InputError, ModelError, train
from gpcalc.catalogue.source import resolve_model
from gpcalc.students.file import Student
from gpcalc.students.products import products
from tests.helpers import assert_same, results, sheared
from tests.students.seeded import seeded_student, write_student

STORED = Path(__file__).with_name("student.safetensors")  # of `seeded_student`, as the format's first writer wrote it


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 0), (2, 1), (2, 2)])
def test_the_couplings_are_as_many_as_characters_say(inputs, outputs):
    """A product of components has a sum of orders m. An irrep of degree l occurs (m = l) - (m = l + 1) times."""
    components = [(degree, order) for degree in range(inputs + 1) for order in range(-degree, degree + 1)]
    expected = []
    for output, factors in itertools.product(range(outputs + 1), (1, 2, 3)):
        sums = [np.sum(chosen, axis=0) for chosen in itertools.combinations_with_replacement(components, factors)]
        orders = [order for degree, order in sums if (degree + output) % 2 == 0]
        expected += [factors] * (orders.count(output) - orders.count(output + 1))
    assert products(inputs, outputs, 3).orders.tolist() == expected


def test_a_stored_student_gives_its_stored_results_in_any_orientation(pooled):
    calc = pooled(STORED, workers=1, dtype="float64")
    atoms = read(STORED.with_suffix(".extxyz"))
    assert abs(atoms.get_forces()).max() > 0.2
    mirror = -Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()
    turned = Atoms(atoms.numbers, atoms.positions @ mirror, cell=atoms.cell @ mirror, pbc=True)
    assert calc.get_potential_energy(turned) == pytest.approx(atoms.get_potential_energy(), abs=1e-5)
    assert_allclose(calc.get_forces(turned), atoms.get_forces() @ mirror, atol=3e-6)
    with pytest.raises(InputError, match="does not know the element C"):
        calc.get_forces(Atoms("CO", [(0, 0, 0), (0, 0, 1.1)]))


@pytest.mark.slow
def test_kernels_on_three_ranks_give_what_plain_torch_does(pooled):
    atoms = sheared(water(3))
    atoms.positions[1] = atoms.positions[0] + [0.3, 0.3, 0.4]  # within the core
    expected = results(atoms, pooled(STORED, workers=1, dtype="float64", kernels="plain"))
    assert_same(results(atoms, pooled(STORED, workers=3, dtype="float64")), expected, tolerance=3e-6)
    assert_same(results(atoms, pooled(STORED, workers=1)), expected, tolerance=2e-4)


@pytest.mark.filterwarnings("ignore:atoms .* apart")
def test_the_core_is_the_universal_repulsion_faded_out(tmp_path):
    with GPCalculator(write_student(tmp_path / "flat.safetensors", size=0), workers=1, dtype="float64") as calc:
        found = [calc.get_potential_energy(Atoms("O2", [(0, 0, 0), (0, 0, r)])) + 14 for r in (0.4, 1.5, 2.01)]
    distances = np.array([0.4, 1.5])
    x = distances * 2 * 8**0.23 / 0.4685
    screening = np.exp(-np.outer(x, [3.2, 0.9423, 0.4029, 0.2016])) @ [0.1818, 0.5099, 0.2802, 0.02817]
    fading = 1 - 10 * (distances / 2) ** 3 + 15 * (distances / 2) ** 4 - 6 * (distances / 2) ** 5
    assert found == pytest.approx([*(14.3996 * 64 / distances * screening * fading), 0], rel=3e-3)


@pytest.mark.slow
def test_it_has_a_hessian_and_a_heat_flux_and_can_be_fine_tuned(pooled, tmp_path):
    atoms = heat(sheared(water(2)), 300)
    fused, plain = (pooled(STORED, workers=1, dtype="float64", kernels=kind) for kind in ("fused", "plain"))
    assert_allclose(fused.get_hessian(atoms), plain.get_hessian(atoms), atol=1e-5)
    assert_allclose(fused.get_property("heat_flux", atoms), plain.get_property("heat_flux", atoms), atol=1e-6)
    atoms.info["REF_energy"], atoms.arrays["REF_forces"] = -50.0, 2 * fused.get_forces(atoms)
    tuned = train([atoms], fused, tmp_path / "tuned.safetensors", validation=0, epochs=60)
    assert tuned.after["forces"] < tuned.before["forces"] / 2
    with GPCalculator(tuned.path, workers=1) as calc:
        assert calc.get_potential_energy(atoms) == pytest.approx(-50, abs=1e-3)


def test_dispersion_that_was_learnt_is_not_added_again_in_silence(tmp_path):
    with pytest.warns(GPCalcWarning, match="counted twice"):
        GPCalculator(write_student(tmp_path / "with.safetensors", dispersion="pbe"), dispersion="pbe")


def test_the_file_is_read_back_and_damage_is_refused(tmp_path):
    student = Student.read(resolve_model(STORED))
    assert student.design == seeded_student().design
    assert_array_equal(student.weights, seeded_student().weights)
    (tmp_path / "cut.safetensors").write_bytes(STORED.read_bytes()[:-100])
    with pytest.raises(ModelError, match="truncated or damaged"):
        Student.read(resolve_model(tmp_path / "cut.safetensors"))


def test_a_student_has_a_wider_skin_unless_one_is_given(tmp_path):
    path = write_student(tmp_path / "student.safetensors", timestep_fs=0.5)
    assert GPCalculator(path).parameters["skin"] == 1.5
    assert [GPCalculator(path, skin=skin).parameters["skin"] for skin in (0, 0.6)] == [0, 0.6]
    assert GPCalculator("sevennet-0").parameters["skin"] == 0.6
