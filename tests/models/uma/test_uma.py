"""UMA and eSEN against FAIRChemCalculator, on seeded checkpoints."""

import copy
import importlib.metadata
import importlib.util
import io
import os

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from numpy.testing import assert_allclose

from benchmarks.structures import water
from gpcalc import GPCalculator, GPCalcWarning, InputError, ModelError
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.models.load import convert_model, load_model
from tests.backends.gpu import pretend
from tests.helpers import results, sheared
from tests.models.uma.seeded import checkpoint, makers_calculator
from tests.references.frames import structures

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("fairchem"), reason="fairchem-core is not installed"),
    pytest.mark.filterwarnings("ignore:atoms .* apart", "ignore::DeprecationWarning", "ignore::FutureWarning"),
]

BARS = {
    "float64": {"energy": 1e-9, "forces": 1e-9, "stress": 1e-9},
    "float32": {"energy": 1e-5, "forces": 1e-4, "stress": 1e-5},
}
CASES = [("uma-1.2", "omol"), ("uma-1.2", "omat"), ("uma-1.1", "omol"), ("uma-1.1", "omat"), ("esen", "omat")]


def frames():
    """Compositions, charges and spins change. The pair leaves ranks empty; the water has several chunks of edges."""
    dense = sheared(water(3, 3, 2))
    for atoms, charge, spin in zip(
        [*structures(), dense, dense.copy(), molecule("CO")], [0, 1, 0, -2] * 2, [1, 2, 3] * 3, strict=False
    ):
        atoms.info = {"charge": charge, "spin": spin}
        yield atoms


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uma")
    for layout in dict(CASES):
        torch.save(checkpoint(layout), folder / f"{layout}.pt")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """By case, each frame's results. fairchem runs in float64, with its experts unmerged."""
    found = {}
    for layout, task in CASES:
        calc = makers_calculator(folder / f"{layout}.pt", task)
        names = [["energy", "forces", *["stress"] * bool(atoms.cell.volume)] for atoms in frames()]
        found[layout, task] = [
            {n: calc.get_property(n, atoms) for n in own} for atoms, own in zip(frames(), names, strict=True)
        ]
        assert max(abs(frame["forces"]).max() for frame in found[layout, task]) > 0.3
    return found


def assert_matches(calc, expected, dtype, **info):
    for atoms, exact in zip(frames(), expected, strict=True):
        atoms.info |= info
        found = results(atoms, calc)
        for name, value in exact.items():
            assert_allclose(
                found[name], value, rtol=0, atol=BARS[dtype][name] * (len(atoms) if name == "energy" else 1)
            )


class AllCases(torch.nn.Module):
    """Every case in both dtypes on one pool, since each rank takes ten seconds to import fairchem."""

    cutoff, elements, info_keys = 5.0, range(1, 100), ("charge", "spin", "case")

    def __init__(self, folder):
        super().__init__()
        self.folder, self.loaded = folder, {}

    def prepare(self, composition, info):
        layout, task, dtype = case = info.pop("case")
        torch.set_default_dtype(getattr(torch, dtype))
        if case not in self.loaded:
            self.loaded[case] = load_model(resolve_model(self.folder / f"{layout}.pt"), getattr(torch, dtype), task)
        self.loaded[case].prepare(composition, info)

    def forward(self, graph):
        narrowed = copy.copy(graph)
        narrowed.vectors = graph.vectors.to(torch.get_default_dtype())
        return self.loaded[graph.info["case"]](narrowed)


@pytest.mark.parametrize("workers", [1, 2, 4, 8])
def test_every_case_on_any_ranks(folder, expected, workers):
    with GPCalculator(AllCases(folder), workers=workers, threads=1, dtype="float64") as calc:
        for index, case in enumerate(CASES):
            for dtype in BARS if workers <= 2 else [list(BARS)[(index + workers // 8) % 2]]:
                assert_matches(calc, expected[case], dtype, case=(*case, dtype))
        assert workers < 4 or 0 in [rank.owned for rank in calc.report().ranks]

        if workers == 2:
            atoms = molecule("H2O", cell=[3.1] * 3, pbc=True)
            atoms.info = {"charge": 1, "spin": 2}
            atoms.rattle(0.1, seed=0)
            oracle = makers_calculator(
                folder / "uma-1.2.pt", "omol", predict_untrained_hessian={"omol"}, activation_checkpointing=False
            )
            # fairchem puts its Hessian through the energy's normaliser, whose mean then breaks the sum rule.
            mean = checkpoint("uma-1.2").tasks_config[0]["normalizer"]["mean"]
            exact = oracle.get_property("hessian", atoms) - mean
            assert abs(exact.reshape(9, 3, 3).sum(axis=1)).max() < 1e-9
            atoms.info["case"] = "uma-1.2", "omol", "float64"
            assert abs(exact).max() > 1
            assert_allclose(calc.get_hessian(atoms), exact.reshape(9, 9), rtol=0, atol=1e-8)


def test_by_path_as_a_user_would_on_a_pretended_gpu(folder, expected, monkeypatch, tmp_path):
    (tmp_path / "uma.safetensors").write_bytes(convert_model(resolve_model(folder / "uma-1.2.pt")))
    pretend.use_in_ranks(monkeypatch, tmp_path)
    with GPCalculator(tmp_path / "uma.safetensors", head="omol", workers=1) as calc:
        for info, message in (({"charge": 0.5}, "'charge'. must be a whole number"), ({"spin": -1}, "from 0 to 100")):
            with pytest.raises(InputError, match=message):
                calc.get_forces(Atoms("H2", [(0, 0, 0), (1, 0, 0)], info=info))
        assert_matches(calc, expected["uma-1.2", "omol"], "float32")
        with pytest.warns(GPCalcWarning, match="no charge or spin"):
            by_default = calc.get_potential_energy(molecule("CO"))
        assert by_default == calc.get_potential_energy(molecule("CO", info={"charge": 0, "spin": 1}))
        with pytest.warns(GPCalcWarning, match="not trained on lone atoms"):
            assert np.isfinite(calc.get_potential_energy(Atoms("O", info={"charge": 0, "spin": 3})))


def load(contents, head="omat", **options):
    torch.save(contents, file := io.BytesIO())
    return load_model(ModelSource("mine.pt", file.getvalue()), torch.float32, head, **options)


@pytest.mark.parametrize(
    "place", ["pickle", "_target_", "backbone", "head_cls", "argument", "loss", "finetune", "interpolation"]
)
def test_a_file_runs_no_code_unless_it_is_trusted(tmp_path, place):
    contents, made = copy.deepcopy(checkpoint("uma-1.1")), str(tmp_path / "made")
    config, call = contents.model_config, {"_target_": "os.mkdir", "path": made}

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (made,)

    owner, key, value, named = {
        "pickle": (contents.model_state_dict, "extra", MakesFolder(), "posix.mkdir"),
        "_target_": (config, "_target_", "os.mkdir", "os.mkdir"),
        "backbone": (config["backbone"], "model", "subprocess.Popen", "subprocess.Popen"),
        "head_cls": (config["heads"]["efs"], "head_cls", "fairchem.core.clear_cache", "clear_cache"),
        "argument": (config["backbone"], "use_pbc", call, "os.mkdir"),
        "loss": (contents.tasks_config[0], "loss_fn", call, "os.mkdir"),
        "finetune": (config, "finetune_config", {"starting_checkpoint": "other.pt"}, "finetune_config"),
        "interpolation": (config, "model_id", "${oc.env:HOME}", "oc.env"),
    }[place]
    owner[key] = value
    with pytest.raises(ModelError, match=f"{named}.*trust_checkpoint=True"):
        load(contents)
    assert not os.path.exists(made)
    if place in ("pickle", "argument"):
        assert load(contents, trust=True).cutoff == 5 and os.path.exists(made)


def test_other_refusals(monkeypatch):
    contents = copy.deepcopy(checkpoint("uma-1.1"))
    with pytest.raises(InputError, match="its heads are 'omat', 'omol': choose one"):
        load(contents, head=None)
    contents.tasks_config[1]["normalizer"]["rmsd"] = 2.0
    with pytest.raises(ModelError, match="normaliser for forces differs"):
        load(contents)
    contents.ema_state_dict.popitem()
    with pytest.raises(ModelError, match="do not fit"):
        load(contents)
    contents.model_config["backbone"]["direct_forces"] = True
    with pytest.raises(ModelError, match="predicts forces directly"):
        load(contents)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.240.0")
    with pytest.raises(ModelError, match=r"supports fairchem-core 2\.24\.x, but 2\.240\.0 is installed"):
        load(contents)
