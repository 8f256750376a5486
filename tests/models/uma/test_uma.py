"""UMA and eSEN against the stored results of FAIRChemCalculator, on seeded checkpoints."""

import copy
import importlib.metadata
import importlib.util
import io
import os
from functools import partial

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import molecule
from ase.io import read
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from gpcalc import Dynamics, GPCalculator, GPCalcWarning, InputError, ModelError
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.models.load import convert_model, load_model
from tests.backends.gpu import pretend
from tests.helpers import results
from tests.oracles import unpack

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("fairchem"), reason="fairchem-core is not installed"),
    pytest.mark.filterwarnings("ignore:atoms .* apart", "ignore::DeprecationWarning", "ignore::FutureWarning"),
]

BARS = {
    "float64": {"energy": 1e-9, "forces": 1e-9, "stress": 1e-9},
    "float32": {"energy": 1e-5, "forces": 1e-4, "stress": 1e-5},
}
CASES = [("uma-1.2", "omol"), ("uma-1.2", "omat"), ("uma-1.1", "omol"), ("uma-1.1", "omat"), ("esen", "omat")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack("uma", tmp_path_factory.mktemp("uma"))


@pytest.fixture
def contents(folder):
    """What a checkpoint holds, for a test to change. The file is this project's own, so it may be unpickled."""
    return torch.load(folder / "uma-1.1.pt", weights_only=False)


def assert_matches(calc, path, dtype, **info):
    frames = read(path, ":")
    assert max(abs(atoms.get_forces()).max() for atoms in frames) > 0.3
    for atoms in frames:
        exact = atoms.calc.results
        assert exact.keys() >= {"energy", "forces"} and ("stress" in exact) == bool(atoms.cell.volume)
        atoms.info |= info
        found = results(atoms, calc)
        for name, value in exact.items():
            bar = BARS[dtype][name] * (len(atoms) if name == "energy" else 1)
            assert_allclose(found[name], value, rtol=0, atol=bar)


def test_a_checkpoint_by_its_path(folder):
    with GPCalculator(folder / "uma-1.2.pt", head="omat", workers=1) as calc:
        assert_matches(calc, folder / "uma-1.2+omat.traj", "float32")


@pytest.mark.slow
def test_dynamics_on_the_ranks_follows_ase_and_reads_the_charge(folder):
    def positions_after(make):
        atoms = molecule("CH3OH")
        atoms.info = {"charge": 1, "spin": 2}
        atoms.calc = calc.share()
        md = make(atoms, timestep=0.5 * units.fs)
        md.run(5)
        atoms.info = {"charge": 0, "spin": 1}
        md.run(5)
        return atoms.positions

    with GPCalculator(folder / "uma-1.2.pt", head="omol", workers=2, dtype="float64") as calc:
        assert_allclose(positions_after(partial(Dynamics, ensemble="nve")), positions_after(VelocityVerlet), atol=1e-10)


class AllCases(torch.nn.Module):
    """Every case in both dtypes on one pool, since each rank takes ten seconds to import fairchem."""

    cutoff = 5.0
    elements = range(1, 100)
    info_keys = ("charge", "spin", "case")

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.loaded = {}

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


@pytest.mark.slow
@pytest.mark.preload("fairchem.core")
@pytest.mark.parametrize("workers", [1, 2, 4, 8])
def test_every_case_on_any_ranks(folder, workers):
    """On many ranks, each case runs in one dtype: the other one on 8 ranks than on 4."""
    with GPCalculator(AllCases(folder), workers=workers, threads=1, dtype="float64") as calc:
        for index, (layout, task) in enumerate(CASES):
            dtypes = list(BARS)
            if workers > 2:
                dtypes = [dtypes[(index + workers // 8) % 2]]
            for dtype in dtypes:
                assert_matches(calc, folder / f"{layout}+{task}.traj", dtype, case=(layout, task, dtype))
        assert workers < 4 or 0 in [rank.owned for rank in calc.report().ranks]

        if workers == 2:
            atoms = read(folder / "hessian.traj")
            exact = atoms.info.pop("hessian")
            assert abs(exact.reshape(9, 3, 3).sum(axis=1)).max() < 1e-9
            assert abs(exact).max() > 1
            atoms.info["case"] = ("uma-1.2", "omol", "float64")
            assert_allclose(calc.get_hessian(atoms), exact, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_by_path_as_a_user_would_on_a_pretended_gpu(folder, monkeypatch, tmp_path):
    (tmp_path / "uma.safetensors").write_bytes(convert_model(resolve_model(folder / "uma-1.2.pt")))
    pretend.use_in_ranks(monkeypatch, tmp_path)
    with GPCalculator(tmp_path / "uma.safetensors", head="omol", workers=1) as calc:
        for info, message in (({"charge": 0.5}, "'charge'. must be a whole number"), ({"spin": -1}, "from 0 to 100")):
            with pytest.raises(InputError, match=message):
                calc.get_forces(Atoms("H2", [(0, 0, 0), (1, 0, 0)], info=info))
        assert_matches(calc, folder / "uma-1.2+omol.traj", "float32")
        with pytest.warns(GPCalcWarning, match="no charge or spin"):
            by_default = calc.get_potential_energy(molecule("CO"))
        assert by_default == calc.get_potential_energy(molecule("CO", info={"charge": 0, "spin": 1}))
        with pytest.warns(GPCalcWarning, match="not trained on lone atoms"):
            assert np.isfinite(calc.get_potential_energy(Atoms("O", info={"charge": 0, "spin": 3})))


def load(contents, head="omat", **options):
    torch.save(contents, file := io.BytesIO())
    return load_model(ModelSource("mine.pt", file.getvalue()), torch.float32, head, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", ["pickle", "_target_", "backbone", "head_cls", "argument", "loss", "finetune", "interpolation"]
)
def test_a_file_runs_no_code_unless_it_is_trusted(contents, tmp_path, place):
    made = str(tmp_path / "made")
    config = contents.model_config
    call = {"_target_": "os.mkdir", "path": made}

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


@pytest.mark.slow
def test_other_refusals(contents, monkeypatch):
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
