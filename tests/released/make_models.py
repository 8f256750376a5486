"""A tiny seeded checkpoint, and its makers' results. Run it with the python of that family's environment.

python make_models.py mace|nequix|sevennet FOLDER
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "references"))

from frames import elements, structures, write_labelled

FRAMES = [atoms for atoms in structures() if atoms.info["name"] in ("oxide", "benzene")]


def mace(folder):
    import make_mace
    import torch

    layout = make_mace.MPA_0 | {"hidden": "2x0e+2x1o", "max_ell": 1, "correlation": 2, "r_max": 4.0}
    model = make_mace.build(layout | {"radial_MLP": [8, 8]}, FRAMES)
    make_mace.calibrate(model, FRAMES, force=2.0)
    torch.save(model, folder / "mace.model")
    write_labelled(folder / "mace.extxyz", FRAMES, partial(make_mace.label, model, 0))


def nequix(folder):
    import make_nequix

    make_nequix.SEEDED |= {"hidden_irreps": "4x0e + 2x1o", "lmax": 1, "n_layers": 2, "radial_mlp_layers": 1}
    make_nequix.all_structures = lambda: FRAMES
    make_nequix.main(folder, [])
    for ending in (".nqx", ".extxyz"):
        (folder / f"by-element{ending}").rename(folder / f"nequix{ending}")


def sevennet(folder):
    import make_sevennet
    import torch

    layout = {"channel": 4, "lmax": 1, "num_convolution_layer": 2, "weight_nn_hidden_neurons": [8], "cutoff": 4.0}
    config, model = make_sevennet.seeded(layout, FRAMES)
    torch.save({"config": config, "model_state_dict": model.state_dict()}, folder / "sevennet.pth")
    make_sevennet.label_all(model, folder, "sevennet", FRAMES)


if __name__ == "__main__":
    assert elements(FRAMES) == [1, 6, 8, 14]
    {"mace": mace, "nequix": nequix, "sevennet": sevennet}[sys.argv[1]](Path(sys.argv[2]))
