"""The parity suites on real GPUs. A kernel that falls back to its plain twin warns, which fails them."""

import warnings

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.io import read
from numpy.testing import assert_allclose

from benchmarks.structures import heat, small_crystals, water
from examples.transformer import Transformer
from gpcalc import Dynamics, GPCalculator, GPCalcWarning, evaluate, relax, train
from tests.backends.gpu import steps
from tests.helpers import assert_same, copper, output_of, results, sheared, start_python
from tests.models.uma import checkpoints
from tests.oracles import REFERENCES, SHARED, assert_hessian_matches_forces, assert_matches, needs, unpack
from tests.rank.test_nccl import always_try_nccl, warnings_of_a_step
from tests.screening.samples import assert_as_the_calculator
from tests.students.seeded import write_student
from tests.toy_models import Exchanges, Toy
from tests.training.frames import labelled, structures

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::gpcalc.GPCalcWarning", "ignore:atoms .* apart"),
]
SHARING, NCCL = ("cuda:0", "cuda:0"), ("cuda:0", "cuda:1")
TWO_RANKS = pytest.mark.parametrize("devices", [SHARING, pytest.param(NCCL, marks=pytest.mark.gpu(count=2))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sevennet_against_its_makers(pooled, dtype):
    assert_matches(REFERENCES / "sevennet-0.extxyz", pooled(workers=1, device="cuda", dtype=dtype), dtype)


def test_nequix_against_its_makers():
    with GPCalculator(needs(SHARED / "models" / "nequix-mp-1.nqx"), device="cuda:0") as calc:
        assert_matches(needs(SHARED / "reference" / "nequix-mp-1.extxyz"), calc, "float32")


@pytest.mark.parametrize("name", ["oam-m", "resnet"])
def test_nequip_against_its_makers(tmp_path, name):
    """The last has operations with no kernel, which lie between its CUDA graphs."""
    folder = unpack("nequip", tmp_path)
    with GPCalculator(folder / f"{name}.nequip.zip", device="cuda:0") as calc:
        assert_matches(folder / f"{name}.extxyz", calc, "float32")
        atoms = read(folder / f"{name}.extxyz", 0)
        for _ in range(3):
            moved = atoms.copy()
            moved.positions += np.random.random(3) / 10
            assert_allclose(calc.get_forces(moved), atoms.get_forces(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["mpa-0", "omol", "mixed+default"])
def test_mace_against_its_makers(mace_models, name):
    """The last has computed radial weights."""
    with GPCalculator(mace_models / f"{name.partition('+')[0]}.model", device="cuda:0") as calc:
        assert_matches(mace_models / f"{name}.extxyz", calc, "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", ["uma-1.2+omol", "uma-m+omat", "esen+omat"])
def test_uma_against_its_makers(uma_models, case, dtype):
    layout, task = case.split("+")
    with GPCalculator(uma_models / f"{layout}.pt", head=task, device="cuda:0", dtype=dtype) as calc:
        checkpoints.assert_matches(calc, uma_models / f"{case}.traj")


def test_job_batches_against_the_cpu(pooled):
    calc = pooled(workers=1, device="cuda")
    cells = small_crystals(100)
    assert_as_the_calculator(evaluate(calc, cells), cells, pooled(workers=1, device="cpu"), 1e-4)
    assert all(atoms.info["converged"] for atoms in relax(calc, cells, cell=True))


def test_several_tiles_against_the_cpu(pooled):
    found, expected = (results(water(20), pooled(workers=1, threads=8, device=device)) for device in ("cuda", "cpu"))
    assert_same(found, expected, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["attention", "dispersion"])
def test_against_the_cpu(kind):
    torch.manual_seed(0)
    model, dispersion = (Transformer(), None) if kind == "attention" else (Toy(), "pbe")
    found = []
    for device in ("cuda:0", "cpu"):
        with GPCalculator(model, workers=1, device=device, dtype="float64", dispersion=dispersion) as calc:
            found.append(results(sheared(copper()), calc))
    assert_same(*found)


@pytest.mark.filterwarnings("error:the fused")
@pytest.mark.parametrize("family", steps.FAMILIES)
def test_the_heat_flux_and_a_hessian_product(family):
    steps.assert_derivatives_equal_autograds(family, torch.device("cuda", 0))


@pytest.mark.filterwarnings("error:the fused")
@pytest.mark.parametrize("family", steps.FAMILIES)
def test_a_step_is_captured_as_a_cuda_graph(family):
    rank = steps.Rank(family, torch.device("cuda", 0))
    atoms = sheared(copper(3))
    atoms.numbers = np.resize(sorted(rank.model.elements), len(atoms))
    atoms.positions[1] = atoms.positions[0] + [0.5, 0.3, 0.1]  # within the reach of any repulsion
    rank.rebuild(atoms)
    before = rank.evaluate(atoms)
    steps.assert_equals_autograd(before, family, atoms)

    for seed in range(3):
        atoms.rattle(0.04, seed=seed)
        atoms.set_cell(1.01 * atoms.cell.array, scale_atoms=True)
        if seed == 2:
            rank.rebuild(atoms)
        found = rank.evaluate(atoms)
        (launch,) = rank.step.replay._queue
        assert isinstance(launch.__self__, torch.cuda.CUDAGraph)
        assert not np.array_equal(found.edge_counts, before.edge_counts)
        steps.assert_equals_autograd(found, family, atoms)


def test_graphs_of_many_plans_take_no_more_memory():
    rank = steps.Rank("sevennet", torch.device("cuda", 0))
    reserved = []
    for count in [31, 32] * 10:
        atoms = copper(2)[:count]
        atoms.numbers[:] = max(rank.model.elements)
        rank.rebuild(atoms)
        rank.evaluate(atoms)
        rank.evaluate(atoms)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[5]


def test_job_dynamics_against_the_cpu(pooled, tmp_path):
    """With rebuilds, and then with a student's inner steps."""
    student = write_student(tmp_path / "student.safetensors", size=0.3)
    ends = []
    for device in ("cuda", "cpu"):
        atoms = heat(water(5), kelvin=600)
        atoms.calc = pooled(workers=1, threads=2, device=device, dtype="float64")
        options = {"ensemble": "npt", "temperature_K": 600, "pressure_GPa": 0, "seed": 1}
        Dynamics(atoms, 1 * units.fs, **options).run(15)
        assert atoms.calc.report().rebuilds > 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?!.*the fused)")  # the student's weights are random
            Dynamics(atoms, 0.5 * units.fs, ensemble="nve", inner=student, inner_steps=2).run(3)
        ends.append(atoms.positions)
    assert_allclose(*ends, rtol=0, atol=1e-7)


def test_job_committee_against_the_cpu():
    found = []
    for device in ("cuda:0", "cpu"):
        with GPCalculator(["sevennet-0", steps.path_of("sevennet")], workers=1, device=device) as calc:
            found.append(calc.get_property("forces_comm", water(3)))
    assert_allclose(*found, rtol=0, atol=2e-4)


def test_job_fine_tuning_against_the_cpu(pooled, tmp_path):
    model = steps.path_of("mace")
    frames = labelled(structures([1, 8], 8), pooled(model, workers=1, device="cpu", dtype="float64"))
    forces = []
    for device in ("cuda", "cpu"):
        options = {"epochs": 2, "validation": 0.25, "workers": 1, "device": device, "dtype": "float64"}
        result = train(frames, model, tmp_path / f"{device}.safetensors", **options)
        with GPCalculator(result.path, workers=1, device="cpu", dtype="float64") as calc:
            forces.append(calc.get_forces(frames[0].copy()))
    change = abs(forces[1] - frames[0].get_forces() / 1.3).max()
    assert change > 1e-4
    assert_allclose(*forces, rtol=0, atol=0.01 * change)


def test_close_pairs_are_found_on_the_device(pooled):
    atoms = water(4)
    atoms.numbers[0] = 78  # beside platinum, every oxygen is a suspect
    with pytest.warns(GPCalcWarning, match=r"atoms 0 \(Pt\) and [12] \(H\) are only 0.50"):
        atoms.positions[1] = atoms.positions[0] + [0, 0, 0.501]
        pooled(workers=1, device="cuda").get_forces(atoms)


def test_a_real_failure_of_nccl_ends_in_the_host_route(monkeypatch, tmp_path):
    """NCCL refuses two ranks on one GPU, once they have found each other through the store."""
    always_try_nccl(monkeypatch, tmp_path)
    warning, route = warnings_of_a_step(device=SHARING).splitlines()
    assert "Duplicate GPU" in warning and route == "direct: False"


def test_nccl_starts_on_a_group_of_one():
    code = """
        import torch
        from gpcalc.rank import nccl
        from gpcalc.rank.rendezvous import DriverStore
        from gpcalc.runtime.meter import Meter
        from gpcalc.transport.link import Link
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        link = Link(torch.distributed.group.WORLD, Meter())
        device = torch.device("cuda", 0)
        nccl.join_gpus(link, DriverStore(None), device, patience=60)
        rows = torch.arange(3.0, device=device)
        print(torch.distributed.get_backend(link.device_group), link.sum(link.exchange(rows, [3], [3])).tolist())
    """
    assert "nccl [0.0, 1.0, 2.0]" in output_of(start_python(code))


def test_auto_warns_when_cuda_cannot_start(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,0")
    with pytest.warns(GPCalcWarning, match="the ranks use the CPU.*CUDA initialization"):
        assert GPCalculator(workers=1).report().ranks[0].device == "cpu"


def test_a_hessian(pooled):
    assert_hessian_matches_forces(pooled(workers=2, device="cuda:0", dtype="float64"))


@TWO_RANKS
@pytest.mark.parametrize("partition", ["spatial", "index"])
def test_two_ranks_against_one(pooled, devices, partition):
    one = pooled(workers=1, device="cuda", dtype="float64")
    with GPCalculator(device=devices, partition=partition, dtype="float64") as two:
        for atoms in (water(8), sheared(copper()), Atoms("Cu", cell=[2.5] * 3, pbc=True)):
            for seed in range(3):  # the later steps are graphs
                atoms.rattle(0.01, seed=seed)
                assert_same(results(atoms, two), results(atoms, one))


@TWO_RANKS
def test_the_halo_against_all_gather(devices):
    atoms, found = water(5, 3, 2), []
    with GPCalculator(Exchanges(), device=devices, dtype="float64") as calc:
        for atoms.info["all_gather"] in (False, True):
            found.append(results(atoms, calc))
    assert_same(*found)


def test_tf32_is_off_unless_asked_for(pooled):
    exact = pooled(workers=1, device="cuda", dtype="float64").get_forces(water(5))
    assert_allclose(pooled(workers=1, device="cuda", dtype="float32").get_forces(water(5)), exact, rtol=0, atol=2e-4)
    if torch.cuda.get_device_capability() >= (8, 0):
        with GPCalculator(device="cuda:0", tf32=True) as calc:
            assert 2e-4 < np.abs(calc.get_forces(water(5)) - exact).max() < 0.1
