"""The heat flux against its definition, by finite differences of per-atom energies."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.io import read
from numpy.testing import assert_allclose

from benchmarks.structures import heat, water
from gpcalc import GPCalculator, InputError
from tests.backends.gpu.steps import network, path_of
from tests.helpers import sheared, slow
from tests.oracles import SHARED, needs
from tests.toy_models import Nothing, SoftSpheres, Toy

SHORT_DISPERSION = {"functional": "pbe", "cutoff": 7.0, "fade": 1.0, "coordination_cutoff": 6.0}


def by_definition(calc, cluster, counted=slice(None), step=2e-5):
    """Σᵢⱼ (rᵢ − rⱼ) ∂Uᵢ/∂rⱼ · vⱼ for the counted atoms i. The sums over j are rates along four motions."""

    def rates(motion):
        ahead, behind = cluster.copy(), cluster.copy()
        time = step / abs(motion).max()
        ahead.positions += time * motion
        behind.positions -= time * motion
        return (calc.get_property("energies", ahead) - calc.get_property("energies", behind))[counted] / (2 * time)

    positions = cluster.positions - cluster.positions[counted].mean(axis=0)
    velocities = cluster.get_velocities()
    weighted = [rates(positions[:, [axis]] * velocities).sum() for axis in range(3)]
    return rates(velocities) @ positions[counted] - weighted


def unfolded(atoms, reach):
    """A cluster of the cell's atoms, which come first, and all their images within `reach` of one of them."""
    heights = atoms.cell.volume / atoms.cell.areas()
    counts = np.ceil(reach / heights).astype(int) * atoms.pbc
    shifts = np.indices(2 * counts + 1).reshape(3, -1).T - counts
    shifts = shifts[np.argsort(abs(shifts).sum(axis=1), kind="stable")]
    positions = (atoms.positions + (shifts @ atoms.cell)[:, None]).reshape(-1, 3)
    cluster = Atoms(
        np.tile(atoms.numbers, len(shifts)), positions, momenta=np.tile(atoms.get_momenta(), (len(shifts), 1))
    )
    return cluster[np.linalg.norm(positions[:, None] - atoms.positions, axis=2).min(axis=1) < reach]


def assert_close(actual, expected, tolerance=1e-5):
    assert abs(expected).max() > 1e-7
    assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def thin_cell(elements):
    """Thinner than any cutoff, skewed, and with an atom outside it."""
    positions = [(0.2, 0.3, 0.1), (1.1, 0.9, 0.8), (-0.4, 2.2, 1.9), (1.3, 3.1, 3.0)]
    return heat(sheared(Atoms(np.resize(elements, 4), positions, cell=[2.6, 4.4, 4.1], pbc=True)), 600)


@pytest.mark.parametrize(
    ("family", "workers", "kernels"),
    [("mace", 3, "fused"), slow("sevennet", 3, "fused"), slow("nequix", 1, "fused"), slow("mace", 2, "plain")],
)
def test_across_the_boundaries_of_a_thin_cell(family, workers, kernels):
    model = network(family)
    atoms = thin_cell(model.elements)
    atoms.pbc = (True, True, False)
    with GPCalculator(path_of(family), workers=1, dtype="float64") as calc:
        expected = by_definition(calc, unfolded(atoms, len(model.blocks) * model.cutoff), counted=slice(4))
    with GPCalculator(path_of(family), workers=workers, threads=1, dtype="float64", kernels=kernels) as calc:
        assert_close(calc.get_property("heat_flux_potential", atoms), expected)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sevennet-0", "nequix-mp-1.nqx", "mace-tutorial/mace01_swa.model"])
def test_trained_models_on_a_cluster(model):
    """The virial form is far off, so this would notice it."""
    model = model if model == "sevennet-0" else needs(SHARED / "models" / model)
    cluster = heat(water(3, 2, 2), 300)
    cluster.pbc = False
    with GPCalculator(model, workers=3, threads=1, dtype="float64", dispersion="pbe") as calc:
        expected = by_definition(calc, cluster)
        assert_close(calc.get_property("heat_flux_potential", cluster), expected)
    with GPCalculator(model, workers=1, threads=2, dispersion="pbe") as calc:
        assert_close(calc.get_property("heat_flux_potential", cluster), expected, tolerance=1e-3)
        stresses = calc.get_property("stresses", cluster)[:, [[0, 5, 4], [5, 1, 3], [4, 3, 2]]]
    virial_form = -cluster.get_volume() * np.einsum("iab,ib->a", stresses, cluster.get_velocities())
    assert abs(virial_form - expected).max() > 0.05 * abs(expected).max()


@pytest.mark.slow
def test_ranks_that_save_memory_give_a_supercell_its_multiple(pooled):
    atoms = heat(water(2), 300)
    calc = pooled(workers=1)
    assert_close(
        calc.get_property("heat_flux", atoms.repeat((4, 4, 3))), 48 * calc.get_property("heat_flux", atoms), 1e-3
    )


def test_dispersion_alone_in_a_periodic_cell():
    atoms = thin_cell([6, 8, 1])
    with GPCalculator(Nothing(), workers=3, threads=1, dtype="float64", dispersion=SHORT_DISPERSION) as calc:
        expected = by_definition(calc, unfolded(atoms, 13.0), counted=slice(4))
        assert_close(calc.get_property("heat_flux_potential", atoms), expected)
        assert calc.get_property("heat_flux", Atoms("H")).tolist() == [0, 0, 0]


def argon():
    atoms = thin_cell([18])
    atoms.set_cell(2 * atoms.cell.array, scale_atoms=True)
    return atoms


def test_a_pair_potential_of_the_users_and_changes_of_velocities_and_masses(pooled, tmp_path):
    calc, atoms = pooled(SoftSpheres, workers=2, dtype="float64"), argon()
    atoms.calc = calc
    assert calc.get_property("heat_flux", atoms, allow_calculation=False) is None
    potential = calc.get_property("heat_flux_potential", atoms)
    assert_close(potential, by_definition(calc.share(), unfolded(atoms, 4.0), counted=slice(4)))
    steps = calc.report().steps
    energies = atoms.get_potential_energies() + atoms.get_masses() * np.square(atoms.get_velocities()).sum(axis=1) / 2
    assert_allclose(calc.get_property("heat_flux", atoms), potential + energies @ atoms.get_velocities(), atol=1e-12)
    assert calc.report().steps == steps

    atoms.set_momenta(-2 * atoms.get_momenta())
    assert_close(calc.get_property("heat_flux_potential", atoms), -2 * potential, 1e-12)
    atoms.set_masses(4 * atoms.get_masses())
    assert_close(calc.get_property("heat_flux_potential", atoms), -potential / 2, 1e-12)
    assert atoms.get_properties(["energy"])["energy"] == pytest.approx(atoms.get_potential_energies().sum())
    atoms.write(tmp_path / "frame.xyz")
    assert read(tmp_path / "frame.xyz").get_potential_energy() == pytest.approx(atoms.get_potential_energy())

    atoms.arrays["momenta"][2, 0] = np.nan
    with pytest.raises(InputError, match="atom 2"):
        calc.get_property("heat_flux", atoms)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_model_of_the_users_that_passes_messages_is_refused(pooled, workers):
    calc, atoms = pooled(Toy, workers=workers, dtype="float64"), heat(water(2), 300)
    energy = calc.get_potential_energy(atoms)
    with pytest.raises(PropertyNotImplementedError, match="no exact heat flux for Toy"):
        calc.get_property("heat_flux", atoms)
    assert calc.get_potential_energy(atoms) == pytest.approx(energy)


@pytest.mark.slow
def test_uma_is_refused(uma_models):
    with GPCalculator(uma_models / "esen.pt", head="omat", workers=2, threads=1) as calc:
        with pytest.raises(InputError, match="no heat flux for UMA"):
            calc.get_property("heat_flux", heat(water(2), 300))
        assert np.isfinite(calc.get_potential_energy(water(2)))
