"""D3(BJ) against simple-dftd3."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import fcc111, molecule
from ase.lattice.hexagonal import Graphite
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from benchmarks.structures import heat, water
from gpcalc import GPCalculator, InputError
from gpcalc.catalogue.functionals import _published, resolve_dispersion
from gpcalc.models.dispersion.tables import read_tables
from tests.helpers import assert_same, numerical_hessian_product, results, sheared
from tests.toy_models import Nothing, Toy, dense_toy_results

DFTD3 = pytest.importorskip("dftd3.ase").DFTD3
from dftd3.interface import DispersionModel, RationalDampingParam  # noqa: E402

BARS = {"energy": 1e-6, "forces": 1e-5, "stress": 1e-7}
EXPLICIT = {"s6": 0.9, "s8": 1.7, "a1": 0.3, "a2": 5.1}


def graphite():
    atoms = Graphite("C", latticeconstant={"a": 2.46, "c": 6.7})
    atoms.rattle(0.02, seed=0)
    return atoms


def slab():
    atoms = fcc111("Pt", (2, 2, 3), vacuum=8) + molecule("CO")
    atoms.positions[-2:] += (1, 1, 15)
    atoms.rattle(0.03, seed=0)
    return atoms


def every_element():
    positions = np.indices((5, 5, 5)).reshape(3, -1).T[:103] * 2.6 + np.random.default_rng(0).uniform(0, 0.5, (103, 3))
    return Atoms(np.random.default_rng(0).permutation(103) + 1, positions)


STRUCTURES = [molecule("CH3CH2OH"), slab(), graphite(), sheared(water(3)), every_element(), Atoms("Ar")]


def reference(atoms, cutoffs=None, **method):
    atoms = atoms.copy()
    atoms.calc = DFTD3(damping="d3bj", realspace_cutoff=cutoffs or {}, **method)
    found = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    return found | ({"stress": atoms.get_stress()} if atoms.cell.volume else {})


def assert_matches_dftd3(atoms, calc, **oracle):
    found = results(atoms, calc)
    for name, value in reference(atoms, **oracle).items():
        assert_allclose(found[name], value, rtol=0, atol=BARS[name] * (len(atoms) if name == "energy" else 1))
    assert found["energies"].sum() == pytest.approx(found["energy"], abs=1e-10)
    if "stress" in found:
        assert_allclose(found["stresses"].sum(axis=0), found["stress"], rtol=0, atol=1e-8)


@pytest.mark.parametrize("workers", [1, 3])
def test_at_equal_cutoffs(pooled, workers):
    calc = pooled(Nothing, workers=workers, dispersion="PBE")
    for atoms in STRUCTURES:
        assert_matches_dftd3(atoms, calc, method="pbe", cutoffs={"disp2": 40 * units.Bohr, "width2": 2.0})


@pytest.mark.parametrize(("kernels", "threads"), [("fused", 2), ("plain", 1)])
def test_explicit_parameters_and_hard_cutoffs(kernels, threads):
    given = EXPLICIT | {"cutoff": 9, "fade": 0, "coordination_cutoff": 11.5}
    with GPCalculator(Nothing(), workers=1, threads=threads, kernels=kernels, dispersion=given) as calc:
        for atoms in [*STRUCTURES, water(5)]:
            assert_matches_dftd3(atoms, calc, params_tweaks=EXPLICIT | {"s9": 0}, cutoffs={"disp2": 9, "cn": 11.5})
        assert calc.todict()["dispersion"] == given


def test_the_default_cutoffs_against_those_of_dftd3(pooled):
    for atoms in (water(3), graphite()):
        found, expected = results(atoms, pooled(Nothing, workers=1, dispersion="PBE")), reference(atoms, method="pbe")
        print(
            1e3 * (found["energy"] - expected["energy"]) / len(atoms),
            abs(found["stress"] - expected["stress"]).max() / units.GPa,
        )
        assert abs(found["energy"] - expected["energy"]) < 1e-3 * len(atoms)
        assert abs(found["stress"] - expected["stress"]).max() < 0.02 * units.GPa


def test_per_atom_values(pooled):
    """Half of each pair's energy; and a cluster's share of the virial is the same beside another, far away."""
    calc, atoms = pooled(Nothing, workers=3, dispersion="PBE"), molecule("CH3CH2OH", cell=[200] * 3)
    model = DispersionModel(atoms.numbers, atoms.positions / units.Bohr)
    pairs = model.get_pairwise_dispersion(RationalDampingParam(method="pbe"))["additive pairwise energy"]
    alone = results(atoms, calc)
    assert_allclose(alone["energies"], pairs.sum(axis=1) * units.Hartree, rtol=0, atol=1e-8)
    both = results(atoms + Atoms("Ar2", [(90, 0, 0), (93, 1, 2)]), calc)["stresses"]
    assert_allclose(both[:-2], alone["stresses"], rtol=1e-5, atol=1e-20)
    pair = reference(Atoms("Ar2", [(90, 0, 0), (93, 1, 2)], cell=[200] * 3, pbc=True), method="pbe")["stress"]
    assert_allclose(both[-2:], [pair / 2] * 2, rtol=1e-5)


def test_it_adds_to_a_model_and_its_hessian_and_leaves_its_halo_alone(pooled):
    atoms, direction = sheared(water(5, 2, 1)), np.random.default_rng(0).normal(size=(30, 3))
    calc, bare = pooled(Toy, workers=2, dtype="float64", dispersion="pbe"), pooled(Toy, workers=2, dtype="float64")
    for _ in range(3):  # atoms cross the boundary within the skin
        atoms.translate(-0.04)
        atoms.wrap()
        term = reference(atoms, method="pbe", cutoffs={"disp2": 40 * units.Bohr, "width2": 2.0})
        found, toy = results(atoms, calc), dense_toy_results(atoms)
        assert_same({name: found[name] - toy[name] for name in term}, term, tolerance=1e-7)
    assert_allclose(
        calc.get_hessian_product(atoms, direction), numerical_hessian_product(atoms, calc, direction), atol=1e-5
    )
    for other in (calc, bare):
        other.get_forces(water(12, 2, 2))
    assert [(r.ghosts, r.edges) for r in calc.report().ranks] == [(r.ghosts, r.edges) for r in bare.report().ranks]


def test_an_element_beyond_the_tables(pooled):
    with pytest.raises(InputError, match="does not know the element Rf"):
        pooled(Nothing, workers=1, dispersion="PBE").get_forces(Atoms("Rf"))


def test_published_parameters_are_those_of_dftd3():
    assert len(_published()) > 100
    for name in ("PBE", "B3-LYP", "r2SCAN", "b2plyp", "bp86"):
        ours = {key: getattr(resolve_dispersion(name), key) for key in EXPLICIT}
        expected = reference(STRUCTURES[0], method=name.replace("-", ""))["energy"]
        assert reference(STRUCTURES[0], params_tweaks=ours | {"s9": 0})["energy"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_energy_is_conserved_with_dispersion():
    atoms, energies = heat(water(2), 300), []
    with GPCalculator(workers=1, threads=1, dispersion="pbe") as atoms.calc:
        dynamics = VelocityVerlet(atoms, 0.5 * units.fs)
        dynamics.attach(lambda: energies.append(atoms.get_total_energy() / len(atoms)))
        dynamics.run(1000)
    drift = np.polyfit(0.5e-3 * np.arange(len(energies)), energies, 1)[0]
    print(f"drift: {1e3 * drift:.4f} meV/atom/ps")
    assert abs(drift) < 1e-4


@pytest.mark.slow
def test_the_tables_survive_a_damaged_or_unusable_cache(tmp_path, monkeypatch):
    read, expected = read_tables.__wrapped__, read_tables()
    monkeypatch.setenv("GPCALC_CACHE", str(tmp_path))
    read()
    (entry,) = tmp_path.glob("*/*.npz")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:2_000_000] + b"damage" + whole[2_000_006:])
    np.testing.assert_equal(read(), expected)
    assert entry.read_bytes()[2_000_000:2_000_006] != b"damage"
    monkeypatch.setenv("GPCALC_CACHE", str(entry))  # a file, so no folder can be made
    np.testing.assert_equal(read(), expected)
