"""What the reader of fairchem's checkpoints refuses, and that it runs no code."""

import os
import zipfile

import pytest
import torch

from gpcalc import GPCalcWarning, InputError, ModelError
from gpcalc.catalogue.isolated_atoms import parse_table
from gpcalc.catalogue.source import resolve_model
from gpcalc.models.load import load_model
from tests.models.uma.checkpoints import contents_of, save

CONFIG, WEIGHTS = "model_config", "ema_state_dict"
BACKBONE = (CONFIG, "backbone")
HEAD = (CONFIG, "heads", "efs")


@pytest.fixture
def contents(uma_models):
    return contents_of(uma_models / "uma-1.1.pt")


def load(path, head="omat", **options):
    """As a pool does."""
    return load_model(resolve_model(path).shipment.for_ranks, torch.float32, head, **options)


def changed(contents, place, value):
    *way, key = place
    owner = contents
    for step in way:
        owner = owner[step]
    owner[key] = value
    return contents


REFUSED = {
    "the model class os.mkdir": ((CONFIG, "_target_"), "os.mkdir"),
    "the backbone subprocess.Popen": ((*BACKBONE, "model"), "subprocess.Popen"),
    "predicts forces directly": ((*BACKBONE, "direct_forces"), True),
    "act_type='swiglu'": ((*BACKBONE, "act_type"), "swiglu"),
    "distance_function='bessel'": ((*BACKBONE, "distance_function"), "bessel"),
    "lmax=2 with mmax=3": ((*BACKBONE, "mmax"), 3),
    "like UMA 1.0": ((*BACKBONE, "model_version"), 1.0),
    "do not fit its configuration": ((*BACKBONE, "hidden_channels"), 16),
    "the interpolation .*oc.env": ((CONFIG, "model_id"), "${oc.env:HOME}"),
    "the head mine.Head": ((*HEAD, "head_cls"), "mine.Head"),
    "a head with reduce='mean'": ((*HEAD, "head_kwargs"), {"reduce": "mean"}),
    "normaliser for forces differs": (("tasks_config", 1, "normalizer", "rmsd"), 2.0),
    "the normaliser mine.Scale": (("tasks_config", 0, "normalizer", "_target_"), "mine.Scale"),
    "a layer with the weights backbone.ewald": ((WEIGHTS, "module.backbone.ewald.weight"), torch.ones(2)),
    "mix_csd.bias.*not finite": ((WEIGHTS, "module.backbone.mix_csd.bias"), torch.full((8,), torch.nan)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_implemented_is_refused_by_name_even_if_trusted(contents, tmp_path, message):
    path = save(changed(contents, *REFUSED[message]), tmp_path / "mine.pt")
    with pytest.raises(ModelError, match=f"cannot load .*mine.pt: .*{message}"):
        load(path, trust=True)


def test_an_unknown_option_is_refused_unless_the_file_is_trusted(contents, tmp_path):
    path = save(changed(contents, (*BACKBONE, "long_range"), True), tmp_path / "mine.pt")
    with pytest.raises(ModelError, match=r"backbone\.long_range.*trust_checkpoint=True"):
        load(path)
    with pytest.warns(GPCalcWarning, match=r"backbone\.long_range"):
        assert load(path, trust=True).cutoff == 5


def test_a_head_must_be_chosen(uma_models):
    with pytest.raises(InputError, match="its heads are 'omat', 'omol': choose one"):
        load(uma_models / "uma-1.1.pt", head=None)
    assert load(uma_models / "fine-tuned.pt", head=None).cutoff == 5


@pytest.mark.parametrize("trust", [False, True])
def test_a_file_runs_no_code(contents, tmp_path, trust):
    made = str(tmp_path / "made")

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (made,)

    contents["extra"] = MakesFolder()
    contents[CONFIG]["backbone"]["use_pbc"] = {"_target_": "os.mkdir", "path": made}
    contents["tasks_config"][0]["loss_fn"] = MakesFolder()
    assert load(save(contents, tmp_path / "mine.pt"), trust=trust).cutoff == 5
    assert not os.path.exists(made)


def test_a_damaged_file(contents, tmp_path):
    path = save(contents, tmp_path / "mine.pt")
    whole = path.read_bytes()
    experts = next(values for name, values in contents[WEIGHTS].items() if name.endswith(".weights"))
    place = whole.index(experts.numpy().tobytes())
    for content in (whole[: len(whole) // 2], whole[:place] + b"\1" + whole[place + 1 :]):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"truncated.* damaged"):
            load(path)


def test_a_file_that_was_zipped_anew(uma_models, tmp_path):
    path = tmp_path / "mine.pt"
    with zipfile.ZipFile(uma_models / "esen.pt") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.testing.assert_close(load(path).state_dict(), load(uma_models / "esen.pt").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("text", [b"- a list", b"omat_elem_refs: [a]", b"omat_elem_refs: [1", b"\xff\x00\xff"])
def test_a_bad_table_of_isolated_atoms(contents, tmp_path, text):
    (tmp_path / "mine.iso_atom_elem_refs.yaml").write_bytes(text)
    with pytest.raises(ModelError, match="is not a table of isolated atoms"):
        load(save(contents, tmp_path / "mine.pt"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_table_as_editors_save_it(encoding, line_end):
    text = "# eV, by Ångström\nomat_elem_refs: [null, -1e-1]\nomol_elem_refs:\n  '8': {-1: -2045, +1: -2030.5} \n\n"
    expected = {"omat": {0: {}, 1: {None: -0.1}}, "omol": {8: {-1: -2045.0, 1: -2030.5}}}
    assert parse_table(text.replace("\n", line_end).encode(encoding)) == expected
