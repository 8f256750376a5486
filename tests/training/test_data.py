"""Labels are found under the usual keys, and bad ones are refused by the frame's name."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpcalc import GPCalcWarning, InputError
from gpcalc.training.data import Data, checksum, split
from gpcalc.training.labels import Keys

CELL = 'Lattice="4 0 0 0 5 0 0 0 5" pbc="T T T"'
STRESS = '"1 6 5 6 2 4 5 4 3"'
VIRIAL = '"-100 -600 -500 -600 -200 -400 -500 -400 -300"'


def frame(entries="energy=-3.5", forces="forces", cell=CELL, second="O 1 0 0 -0.5 0 0.25"):
    return f"2\n{cell} Properties=species:S:1:pos:R:3:{forces}:R:3 {entries}\nH 0 0 0 0.5 0 -0.25\n{second}\n"


def lone(symbol, energy, kind="IsolatedAtom"):
    return f"1\nProperties=species:S:1:pos:R:3 config_type={kind} energy={energy}\n{symbol} 0 0 0\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def data(content, name="data.xyz", **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Data.read(name, Keys(**keys), None)

    return data


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (frame(f"energy=-3.5 stress={STRESS}"), {}),
        (frame(f"energy=9 REF_energy=-3.5 REF_stress={STRESS}", "REF_forces"), {}),
        (frame('REF_energy=-3.5 REF_stress="1 2 3 4 5 6"', "REF_forces"), {}),
        (frame(f"dft_energy=-3.5 dft_virial={VIRIAL}", "dft_force"), {}),
        (frame(f"Energy=-3.5 virial={VIRIAL}", "force"), {}),
        (frame(f"energy=9 e=-3.5 my_virials={VIRIAL}", "f"), {"energy": "e", "forces": "f", "stress": "my_virials"}),
    ],
)
def test_the_usual_keys_and_given_ones(read, text, keys):
    (example,) = read(text, **keys).examples
    assert example.labels.energy == -3.5
    assert_allclose(example.labels.forces, [[0.5, 0, -0.25], [-0.5, 0, 0.25]])
    assert_allclose(example.labels.stress, [1, 2, 3, 4, 5, 6])


def test_a_file_as_people_save_it(read):
    text = frame() + frame(f"energy=-2 stress={STRESS}")
    clean = checksum(read(text).examples)
    windows = (frame() + "\n" + frame(f"energy=-2 stress={STRESS}") + "\n\n").replace("\n", "\r\n")
    for content, name in [
        (windows.encode("utf-8-sig"), "data.xyz"),
        (windows.encode("utf-16"), "data.XYZ"),
        (gzip.compress(text.encode()), "data.extxyz.gz"),
    ]:
        assert checksum(read(content, name).examples) == clean
    assert checksum(read(text.replace("-2", "-2.1")).examples) != clean


def test_stresses_weights_and_isolated_atoms(read):
    weighted = f"energy=1 stress={STRESS} config_weight=2 config_energy_weight=0"
    molecule = frame(f"energy=1 stress={STRESS}", cell=CELL.replace("T", "F"))
    data = read(lone("H", -13.6) + frame() + frame(weighted) + molecule + lone("O", -2000, "isolated_atom"))
    assert [example.labels.stress is not None for example in data.examples] == [False, True, False]
    assert data.examples[1].weights == (0, 2, 2)
    assert {number: atom.labels.energy for number, atom in data.lone_atoms.items()} == {1: -13.6, 8: -2000}
    with pytest.warns(GPCalcWarning, match="stress_pbe, which is used only if --stress-key"):
        read(frame(f"energy=1 stress_pbe={STRESS}"))


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (frame("energy_xtb=1 MACE_energy=2"), {}, "no energy under a usual key.* energy_xtb, MACE_energy"),
        (frame(), {"forces": "f"}, "no key 'f' for the forces. Its keys are forces, energy"),
        (frame(), {"stress": "s"}, "no key 's' for the stress. Its keys are forces, energy"),
        (frame() + frame("other=1"), {}, "frame 1 of data.xyz has no energy. Its keys are forces, other"),
        (frame() + frame("energy=nan"), {}, "the energy of frame 1 of data.xyz is not finite"),
        (frame(second="O 1 0 0 inf 0 0"), {}, "the forces of frame 0 of data.xyz is not finite"),
        (frame('energy=1 REF_stress="1 2 3 4 5 nan"'), {}, "REF_stress of frame 0 of data.xyz is not finite"),
        (frame('energy=1 REF_stress="1 2 3"'), {}, r"REF_stress of frame 0 of data.xyz has shape \(3,\)"),
        (frame("REF_energy=None"), {}, "REF_energy of frame 0 of data.xyz is not made of numbers"),
        (frame("REF_energy"), {}, "is not made of numbers"),
        (frame('REF_energy="-3,5"'), {}, r"has shape \(2,\)"),
        (frame(second="O nan 0 0 0 0 0"), {}, "frame 0 of data.xyz: the position of atom 1"),
        (frame("energy=1 config_type=IsolatedAtom"), {}, "IsolatedAtom, but has 2 atoms"),
        (lone("H", 1) + lone("H", 2) + frame(), {}, "frame 0 of data.xyz and frame 1 of data.xyz give different"),
        (lone("H", 1) + frame("energy=1 config_type=x config_weight=-1"), {}, "frame 1 .* negative config_weight"),
        (frame() + frame()[:-22], {}, "cannot read data.xyz"),
    ],
)
def test_what_is_refused(read, text, keys, message):
    with pytest.raises(InputError, match=message):
        read(text, **keys)


def test_the_split_is_seeded_and_keeps_every_element_in_training(read):
    examples = read(frame() * 19 + frame(second="C 1 0 0 0 0 0")).examples
    splits = [split(examples, 0.5, seed) for seed in (0, 0, *range(1, 9))]
    names = [[example.name for example in held_out] for _, held_out in splits]
    assert names[0] == names[1] != names[2]
    for training, held_out in splits:
        assert len(held_out) == 10 and len({example.name for example in training + held_out}) == 20
        assert 6 in np.concatenate([example.structure.numbers for example in training])
    assert split(examples[:1], 0.1, 0)[1] == split(examples, 0, 0)[1] == []
