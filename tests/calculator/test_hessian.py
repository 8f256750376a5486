"""Second derivatives against finite differences of forces, and the fused kernels' against autograd's."""

import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.vibrations import Vibrations, VibrationsData
from numpy.testing import assert_allclose

from benchmarks.structures import silicon, water
from examples.transformer import Transformer
from gpcalc import GPCalculator, GPCalcWarning, InputError
from tests.backends.gpu.steps import network, path_of
from tests.helpers import copper, numerical_hessian_product, sheared, slow
from tests.toy_models import Toy


@pytest.mark.parametrize("workers", [1, 3])
def test_the_whole_matrix(pooled, workers):
    calc, atoms = pooled(Toy, workers=workers, dtype="float64"), sheared(water(3, 2, 1))  # more than one batch
    hessian = calc.get_hessian(atoms)
    expected = [numerical_hessian_product(atoms, calc, unit).ravel() for unit in np.eye(54).reshape(54, 18, 3)]
    assert_allclose(hessian, expected, rtol=0, atol=1e-6)
    chosen = [51, 52, 53, 12, 13, 14]
    assert_allclose(calc.get_hessian(atoms, indices=[-1, 4]), hessian[np.ix_(chosen, chosen)], rtol=0, atol=1e-12)
    for shape in [(54,), (18, 3), (50, 54), (2, 2, 18, 3)]:
        vectors = np.random.default_rng(0).normal(size=shape)
        products = (vectors.reshape(-1, 54) @ hessian).reshape(shape)
        assert_allclose(calc.get_hessian_product(atoms, vectors), products, rtol=0, atol=1e-10)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_report_counts_a_hessians_memory():
    atoms = water(8)
    with GPCalculator(workers=1, device="cpu") as calc:
        calc.get_forces(atoms)
        after_a_step = calc.report().ranks[0].peak_memory
        calc.get_hessian_product(atoms, np.ones((len(atoms), 3)))
        (rank,) = calc.report().ranks
        kernels_figure = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{rank.pid}/status").read_text())[1])
    assert rank.peak_memory == pytest.approx(kernels_figure, rel=0.01) and rank.peak_memory > 1.05 * after_a_step


@pytest.mark.parametrize(("dtype", "workers", "tolerance"), [("float64", 3, 1e-4), ("float32", 2, 1e-3)])
def test_sevennet(pooled, dtype, workers, tolerance):
    atoms, direction = sheared(water(2, 2, 1)), np.random.default_rng(0).normal(size=(12, 3))
    expected = numerical_hessian_product(atoms, pooled(workers=1, dtype="float64"), direction)
    assert abs(expected).max() > 30
    assert_allclose(
        pooled(workers=workers, dtype=dtype).get_hessian_product(atoms, direction), expected, rtol=0, atol=tolerance
    )


@pytest.mark.parametrize(
    "model", ["mace", slow("sevennet-0"), slow("rough.model"), slow("uma-1.2.pt"), slow("rarer.pt")]
)
def test_the_fused_kernels_are_as_exact_as_autograd(model, uma_models, mace_models):
    """Further products at the same positions share work, which must not outlive a move or another charge."""
    is_uma = model.endswith(".pt")
    path = (uma_models if is_uma else mace_models) / model if "." in model else path_of(model)
    head = "omol" if is_uma else None
    first = sheared(water(2, 2, 1))
    if model == "mace":
        first.numbers = np.resize(network(model).elements, len(first))
    first.info |= {"charge": 0, "spin": 1}
    second = first.copy()
    second.positions[0] += 0.01
    third = second.copy()
    third.info |= {"charge": 1, "spin": 2}
    directions = np.random.default_rng(0).normal(size=(2, 12, 3)) * [[[1e3]], [[1e-6]]]
    with GPCalculator(path, head=head, workers=1, dtype="float64", kernels="plain") as calc:
        expected = [calc.get_hessian_product(atoms, directions) for atoms in (first, second, third)]
    in_float64 = 1e-6 if model == "rough.model" else 3e-8  # it is too rough for the finer tables
    for dtype, tolerance in (("float64", in_float64), ("float32", 1e-5)):
        with GPCalculator(path, head=head, workers=2, threads=1, dtype=dtype) as calc:
            for atoms, exact in zip((first, second, third), expected, strict=True):
                errors = abs(calc.get_hessian_product(atoms, directions) - exact).max(axis=(1, 2))
                assert (errors < tolerance * abs(exact).max(axis=(1, 2))).all()


def test_distant_columns_share_a_product_and_progress_is_shown(monkeypatch, capsys):
    """In a ring of atoms, each sees only the next. Columns that are more than four times the blocks apart can share."""
    model = network("mace")
    count = 3 * (4 * len(model.blocks) + 1)
    ring = Atoms(np.resize(model.elements, count), cell=[0.55 * model.cutoff * count, 20, 20], pbc=(True, False, False))
    ring.positions[:, 0] = 0.55 * model.cutoff * np.arange(count)
    ring.rattle(0.05, seed=0)
    monkeypatch.setattr("gpcalc.runtime.bars._SECONDS_WORTH_A_BAR", 0)
    monkeypatch.setattr("gpcalc.pool.jobs.hessian._MOST_DIRECTIONS", 9)
    with GPCalculator(path_of("mace"), workers=2, threads=1, dtype="float64") as calc:
        hessian = calc.get_hessian(ring)
        assert re.search(rf"Hessian: {count}/{count} ", capsys.readouterr().err)  # a third of the columns
        one_by_one = calc.get_hessian_product(ring, np.eye(3 * count))
        chosen = calc.get_hessian(ring, [0, 1, 0, count // 2])
    assert one_by_one[0, 3 * 2 * len(model.blocks)] != 0
    assert_allclose(hessian, one_by_one, rtol=0, atol=1e-8 * abs(hessian).max())
    places = (3 * np.array([0, 1, 0, count // 2])[:, None] + np.arange(3)).ravel()
    assert_allclose(chosen, hessian[np.ix_(places, places)], rtol=0, atol=1e-8 * abs(hessian).max())


@pytest.mark.slow
def test_the_transformer():
    torch.manual_seed(0)
    atoms, direction = copper(2), np.random.default_rng(0).normal(size=(32, 3))
    with GPCalculator(Transformer(), workers=2, dtype="float64") as calc:
        expected = numerical_hessian_product(atoms, calc, direction)
        assert_allclose(calc.get_hessian_product(atoms, direction), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_vibrations_with_an_empty_rank(pooled, tmp_path):
    atoms = molecule("H2O")
    atoms.calc = pooled(workers=4, dtype="float64")
    analytic = VibrationsData.from_2d(atoms, atoms.calc.get_hessian(atoms)).get_frequencies()
    numerical = Vibrations(atoms, name=tmp_path / "vib", delta=1e-4)
    numerical.run()
    assert_allclose(analytic[-3:], numerical.get_frequencies()[-3:], rtol=0, atol=0.1)
    assert 1400 < analytic[-3].real < 1800  # the bend, in 1/cm


def test_nothing_to_differentiate(pooled):
    calc = pooled(workers=3, dtype="float64")
    assert calc.get_hessian(Atoms()).shape == calc.get_hessian(molecule("H2"), []).shape == (0, 0)
    assert np.array_equal(calc.get_hessian(Atoms("O")), np.zeros((3, 3)))


@pytest.mark.slow
def test_a_rank_that_dies_during_a_hessian(tmp_path):
    class DiesWhenPlain(Toy):
        def forward(self, graph):
            if not graph.workspace.fused:
                self.signal_once(graph, tmp_path / "died", signal.SIGKILL)
            return super().forward(graph)

    with GPCalculator(DiesWhenPlain(), workers=2) as calc:
        with pytest.warns(GPCalcWarning, match="replaced"):
            disturbed = calc.get_hessian(copper(1))
        assert_allclose(calc.get_hessian(copper(1)), disturbed, rtol=0, atol=1e-6)


def test_bad_input_and_a_matrix_that_cannot_fit(pooled):
    calc, atoms = pooled(Toy, workers=1, dtype="float64"), copper(1)
    energy = calc.get_potential_energy(atoms)
    for call, message in [
        (lambda: calc.get_hessian(atoms, [4]), "indices of the 4 atoms"),
        (lambda: calc.get_hessian(atoms, [0.5]), "indices"),
        (lambda: calc.get_hessian_product(atoms, np.ones((3, 4))), r"shape \[..., 4, 3\]"),
        (lambda: calc.get_hessian_product(atoms, np.full(12, np.nan)), "finite"),
        (lambda: calc.get_hessian(silicon(28)), "second derivatives of 175,616 atoms need about"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert calc.results["energy"] == energy == calc.share().get_potential_energy(atoms)
