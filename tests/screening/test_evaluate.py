"""`gpcalc.evaluate` gives each structure what it would get alone."""

import itertools
import signal
import weakref

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.constraints import FixAtoms

from benchmarks.structures import small_crystals, water
from gpcalc import GPCalculator, GPCalcWarning, InputError, WorkerError, evaluate
from tests.backends.gpu.steps import path_of
from tests.helpers import assert_same, copper, slow
from tests.oracles import BARS, REFERENCES
from tests.screening.samples import assert_as_the_calculator, assert_same_bits, assortment
from tests.toy_models import Toy, dense_toy_results

SHORT_DISPERSION = {"functional": "pbe", "cutoff": 9.0, "coordination_cutoff": 7.0}


def assert_as_the_makers(calc, path, dtype):
    frames = ase.io.read(path, ":")
    for found, atoms in zip(evaluate(calc, frames), frames, strict=True):
        size = max(abs(atoms.get_forces()).max(), 1) if atoms.info["name"] == "close-pair" else 1
        for name, value in atoms.calc.results.items():
            error = np.max(abs(found.calc.results[name] - value)) / (len(atoms) if name == "energy" else 1)
            assert error <= BARS[dtype][name] * size, f"{name} of {atoms.info['name']}"


@pytest.mark.filterwarnings("ignore:.*apart")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sevennet_against_its_makers(pooled, dtype):
    assert_as_the_makers(pooled(workers=2, dtype=dtype), REFERENCES / "sevennet-0.extxyz", dtype)


@pytest.mark.filterwarnings("ignore:.*apart")
@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
def test_mace_with_a_table_for_each_pair_against_its_makers(mace_models, dtype):
    with GPCalculator(mace_models / "mpa-0.model", workers=1, threads=1, dtype=dtype) as calc:
        assert_as_the_makers(calc, mace_models / "mpa-0.extxyz", dtype)


def test_a_users_model_sees_one_structure_at_a_time(pooled):
    structures = assortment(range(1, 30))
    for index, atoms in enumerate(structures):
        atoms.info["charge"] = index  # Toy shares it out among all atoms that it sees
    for index, found in enumerate(evaluate(pooled(Toy, workers=3, dtype="float64"), structures)):
        expected = dense_toy_results(structures[index])
        assert found.get_potential_energy() == pytest.approx(expected["energy"] + index, abs=1e-9)
        assert abs(found.get_forces() - expected["forces"]).max() < 1e-9


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("sevennet", {"dispersion": SHORT_DISPERSION}),
        ("nequix", {}),
        slow("sevennet", {"threads": 2}),
        slow("sevennet", {"kernels": "plain", "dispersion": SHORT_DISPERSION}),
    ],
)
def test_every_kind_of_cell_against_the_calculator(family, arguments):
    with GPCalculator(path_of(family), workers=2, dtype="float64", **{"threads": 1} | arguments) as calc:
        structures = assortment(calc._engine.ready.elements[:5])
        assert_as_the_calculator(evaluate(calc, structures), structures, calc, 1e-9)


@pytest.mark.filterwarnings("ignore:.*lone atoms")
@pytest.mark.parametrize(("layout", "head"), [("uma-1.2", "omol"), slow("uma-1.1", "omat"), slow("esen", "omat")])
def test_uma_with_compositions_charges_and_spins_that_differ(uma_models, layout, head):
    structures = [water(2, 1, 1, seed=seed) for seed in range(7)] + [Atoms("O"), Atoms("O"), *assortment([1, 8], 4)]
    for index, atoms in enumerate(structures):
        atoms.info |= {"charge": index % 2, "spin": 1 + index % 2}
    bad = [Atoms("OH", [(0, 0, 0), (1, 0, 0)], info={"charge": 0.5, "spin": 1}), Atoms("Og")]
    with GPCalculator(uma_models / f"{layout}.pt", head=head, workers=2, threads=1, dtype="float64") as calc:
        before = calc.get_forces(structures[0])
        first, second, *found = evaluate(calc, [*bad, *structures])
        assert "charge" in first.info["error"] and "element Og" in second.info["error"]
        calc.reset()
        assert np.array_equal(calc.get_forces(structures[0]), before)
        assert_as_the_calculator(found, structures, calc, 1e-9)
        assert_same_bits([next(evaluate(calc, [atoms])) for atoms in structures[:3]], found[:3])


@pytest.mark.parametrize("family", ["sevennet-0", slow("mace"), slow("nequix")])
def test_a_result_has_the_same_bits_whatever_shares_its_batch(pooled, family):
    calc = pooled(path_of(family), workers=1)
    structures = assortment(calc._engine.start().elements[:7], count=40)
    alone = [next(evaluate(calc, [atoms])) for atoms in structures[:8]]
    together = list(evaluate(calc, structures))
    assert_same_bits(together[:8], alone)
    assert_same_bits(list(evaluate(pooled(path_of(family), workers=3), structures[::-1]))[::-1], together)
    threaded = pooled(path_of(family), workers=1, threads=3)
    assert_same_bits(list(evaluate(threaded, structures[::-1]))[::-1], list(evaluate(threaded, structures)))


def test_small_ones_are_joined_and_a_large_one_is_split(pooled):
    calc = pooled(workers=2)
    structures = [*small_crystals(9), copper(6), Atoms(), bulk("Si")]
    found = evaluate(calc, structures)
    seen = [next(found)]
    assert all(rank.owned > 16 and rank.ghosts == 0 for rank in calc.report().ranks)
    seen += itertools.islice(found, 9)
    assert all(rank.owned > 400 and rank.ghosts for rank in calc.report().ranks)
    assert_as_the_calculator([*seen, *found], structures, calc, 2e-5)


BAD = {
    "does not know the element Am (atom 1)": Atoms("CuAm", [(0, 0, 0), (2, 0, 0)]),
    "the position of atom 0 is NaN": Atoms("Cu", [(np.nan, 0, 0)], cell=[3, 3, 3], pbc=True),
    "cell vector 1 is NaN": Atoms("Cu", cell=[3, np.inf, 3], pbc=True),
    "cell vector 2 is zero": Atoms("Cu", cell=[3, 3, 0], pbc=True),
    "linearly dependent": Atoms("Cu", cell=[(3, 0, 0), (0, 3, 0), (3, 3, 0)], pbc=True),
    "atoms 0 and 2 are at the same point": Atoms("Cu3", [(0, 0, 0), (0, 2, 0), (4, 0, 0)], cell=[4, 4, 4], pbc=True),
    "are the units Å rather than nm": bulk("Cu", a=0.36),
    "neighbours or more": Atoms("Cu", cell=[1e-9, 30, 30], pbc=True),
    "has 2,": Atoms("H490", np.random.default_rng(0).random((490, 3)) * 2, cell=[2, 80, 80], pbc=True),
    "(atom 0, 1, 2, 3, 4, 5 and 594 more)": bulk("Cu").repeat((6, 10, 10)),
}
BAD["(atom 0, 1, 2, 3, 4, 5 and 594 more)"].numbers[:] = 95


def test_a_bad_structure_gets_its_own_error(pooled):
    calc = pooled(workers=2)
    good = small_crystals(len(BAD))
    found = list(evaluate(calc, itertools.chain.from_iterable(zip(BAD.values(), good, strict=True))))
    for frame, message in zip(found[::2], BAD, strict=True):
        assert message in frame.info["error"] and frame.calc is None
    assert_same_bits(found[1::2], list(evaluate(calc, good)))

    found[0].numbers[1] = 29
    assert "error" not in next(evaluate(calc, found[:1])).info


def test_so_does_one_on_which_the_model_fails(pooled):
    structures = assortment([6], 4)
    structures[1].info["do"] = ("fail",)
    structures[2].info["do"] = ("give_nan",)
    errors = [atoms.info.get("error") for atoms in evaluate(pooled(Toy, workers=3, dtype="float64"), structures)]
    assert errors[::3] == [None, None] and "KeyError: 'no such layer'" in errors[1] and "not finite" in errors[2]


def test_a_close_pair_is_warned_of_once(pooled):
    close = Atoms("Cu3", [(5, 0, 0), (0, 0, 0), (0.6, 0, 0)])
    with pytest.warns(GPCalcWarning, match=r"in structure 2, atoms 1 \(Cu\) and 2 \(Cu\) are only 0.60") as caught:
        list(evaluate(pooled(workers=2), [bulk("Si"), bulk("Cu"), close, close]))
    assert len(caught) == 1


def test_a_lost_rank_loses_no_structure(tmp_path):
    structures = assortment([6, 8], 10)
    with GPCalculator(Toy(), workers=2, threads=1, dtype="float64") as calc:
        expected = [atoms.get_potential_energy() for atoms in evaluate(calc, structures)]
        structures[7].info["do"] = ("signal_once", tmp_path / "marker", signal.SIGKILL)
        with pytest.warns(GPCalcWarning, match="killed by SIGKILL"):
            assert [atoms.get_potential_energy() for atoms in evaluate(calc, structures)] == expected


@pytest.mark.slow
def test_a_structure_that_always_ends_its_rank_is_singled_out_unless_many_do():
    structures = assortment([6, 8], 4)
    structures[2].info["do"] = ("die",)
    with GPCalculator(Toy(), workers=1, threads=1) as calc:
        found = list(evaluate(calc, structures))
        assert [atoms.calc is None for atoms in found] == [False, False, True, False]
        assert "SIGABRT" in found[2].info["error"]
        with pytest.raises(WorkerError, match="SIGABRT"):
            list(evaluate(calc, [structures[2]] * 3))


def test_a_large_structure_on_which_the_model_raises_does_not_end_the_others():
    large = copper(6)
    large.info["do"] = ("fail",)
    with GPCalculator(Toy(), workers=1, threads=1) as calc:
        failed, other = evaluate(calc, [large, bulk("Cu")])
    assert "KeyError: 'no such layer'" in failed.info["error"] and other.calc is not None


def test_an_endless_input_is_read_only_a_little_ahead_and_nothing_is_kept(pooled):
    read = itertools.count()
    atoms = Atoms("Cu50", 9.0 * np.indices((2, 5, 5)).reshape(3, -1).T)

    def endless():
        while True:
            atoms.info["number"] = next(read)  # the same object each time, as some readers give it
            yield atoms

    copies = []
    for number, found in enumerate(itertools.islice(evaluate(pooled(workers=1), endless()), 400)):
        assert found.info["number"] == number and atoms.info["number"] < number + 100
        copies.append(weakref.ref(found))
    assert sum(copy() is not None for copy in copies) < 100


def test_the_structures_before_a_failing_input_are_finished(pooled):
    def broken():
        yield bulk("Si")
        raise OSError("the disk is gone")

    for structures, error in (broken(), OSError), ([bulk("Si"), "Cu"], InputError):
        found = evaluate(pooled(workers=1), structures)
        assert next(found).get_potential_energy() < 0
        with pytest.raises(error, match=r"the disk is gone|structure 1 is a str"):
            next(found)


def test_a_copy_is_what_ase_would_make_and_shares_nothing(pooled, tmp_path):
    calc = pooled(workers=1)
    atoms = copper(1)
    atoms.info["notes"] = {"from": ["here"]}
    atoms.set_tags(range(4))
    atoms.set_constraint(FixAtoms([0]))
    atoms.set_celldisp([1, 2, 3])
    atoms.calc = calc
    own_results = {"forces": atoms.get_forces(apply_constraint=False)}
    (found,) = evaluate(calc, [atoms])
    assert atoms.calc is calc
    assert_same({"forces": calc.results["forces"]}, own_results, 0)

    np.testing.assert_equal(found.todict() | {"constraints": None}, atoms.copy().todict() | {"constraints": None})
    assert not found.get_forces()[0].any() and found.constraints[0] is not atoms.constraints[0]
    for name, value in vars(found).items():
        assert value is None or value is not vars(atoms)[name], name
    assert found.info["notes"]["from"] is not atoms.info["notes"]["from"]
    found.write(tmp_path / "out.traj")
    assert ase.io.read(tmp_path / "out.traj").get_potential_energy() == found.get_potential_energy()
    found.cell[0, 0] += 0.1
    with pytest.raises(NotImplementedError):
        found.get_potential_energy()


class Shifted(GPCalculator):
    def get_potential_energy(self, *arguments):
        return 1 + super().get_potential_energy(*arguments)


@pytest.mark.parametrize(
    ("calc", "structures", "message"),
    [
        (lambda: "sevennet-0", [], "must be a GPCalculator"),
        (GPCalculator, bulk("Si"), "is of type Atoms"),
        (GPCalculator, "in.xyz", "is of type str"),
        (GPCalculator, None, "iterable"),
        (Shifted, [], "its own get_potential_energy"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(calc, structures, message):
    with pytest.raises(InputError, match=message):
        evaluate(calc(), structures)
