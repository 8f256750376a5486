"""Results from the makers' SevenNet code, in float64. Run it with the python of an environment with sevenn.

python make_sevennet.py named FOLDER     # sevennet-0.extxyz, sevennet-l3i5.extxyz
python make_sevennet.py others FOLDER    # the other trained models, and seeded networks of other layouts

Results are in NAME.extxyz, or NAME+HEAD.extxyz.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import sevenn
import torch
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list
from coarse import coarsen
from frames import all_structures, elements, structures, write_labelled
from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
from sevenn.atom_graph_data import AtomGraphData
from sevenn.model_build import build_E3_equivariant_model
from sevenn.util import chemical_species_preprocess, load_checkpoint

MODAL = {"use_modality": True, "use_modal_wise_shift": True, "use_modal_wise_scale": False}
MODAL |= {f"use_modal_{part}": True for part in ("self_inter_intro", "self_inter_outro", "output_block")}
# The shape of MF-ompa, omat and omni, with fewer channels: full parity, degree 3, self-connections by element.
LARGE = {"is_parity": True, "lmax": 3, "num_convolution_layer": 4, "self_connection_type": "nequip", "cutoff": 6.0}
LARGE["irreps_manual"] = [
    "8x0e",
    "8x0e+4x1o+2x2e+2x3o",
    "8x0e+4x1o+4x1e+2x2o+2x2e+2x3o+2x3e",
    "8x0o+8x0e+4x1o+4x1e+2x2o+2x2e+2x3o+2x3e",
    "8x0e",
]
LARGE["cutoff_function"] = {"cutoff_function_name": "XPLOR", "cutoff_on": 5.5}
LAYOUTS = {  # scales bring the forces near 1 eV/Å
    "parity": {"is_parity": True, "lmax": 2, "channel": 5, "num_convolution_layer": 4},
    "ragged": {
        "is_parity": False,
        "lmax": 3,
        "irreps_manual": ["19x0e", "33x0e+17x1e+3x2e", "7x0e+1x1e", "6x0e"],
        "cutoff_function": {"cutoff_function_name": "XPLOR", "cutoff_on": 3.83},
        "act_radial": "ssp",
        "weight_nn_hidden_neurons": [12],
    },
    "omat": LARGE | {"scale": 100.0},
    "omni": LARGE | MODAL | {"_modal_map": {"mpa": 0, "omat24": 2, "oc20": 1}, "scale": 20.0},
    "biased": MODAL
    | {
        "_modal_map": {"low": 0, "high": 1},
        "use_modal_node_embedding": True,
        "use_modal_wise_scale": True,
        "use_bias_in_linear": True,
        "self_connection_type": ["nequip", "linear", "nequip"],
    },
    "perceptron": {
        "readout_as_fcn": True,
        "readout_fcn_hidden_neurons": [30, 9],
        "readout_fcn_activation": "relu",
        "self_connection_type": "nequip",
        "scale": 100.0,
    },
}


def label(model, modality, atoms):
    first, second, vectors = neighbor_list("ijD", atoms, model.cutoff)
    graph = AtomGraphData(x=torch.tensor(atoms.numbers), edge_index=torch.tensor(np.array([first, second])))
    graph["atomic_numbers"] = torch.tensor(atoms.numbers)
    graph["edge_vec"] = torch.tensor(vectors)
    graph["num_atoms"] = torch.tensor(len(atoms))
    graph["cell_volume"] = torch.tensor(atoms.cell.volume or 1.0)
    if modality:
        graph["data_modality"] = modality
    output = model(graph)
    energies, forces, stress = (
        output[name].detach().numpy() for name in ("atomic_energy", "inferred_force", "inferred_stress")
    )
    return {
        "energy": energies.sum(),
        "energies": energies.ravel(),
        "forces": forces,
        "stress": -stress[[0, 1, 2, 4, 5, 3]],
    }


def label_all(model, folder, name, frames):
    model = model.double()
    model.set_is_batch_data(False)

    def widen_one_hot(_, __, graph):
        graph["x"] = graph["x"].double()
        graph["node_attr"] = graph["node_attr"].double()

    model.onehot_idx_to_onehot.register_forward_hook(widen_one_hot)
    torch.set_default_dtype(torch.float64)
    for modality in model.modal_map or [None]:
        path = folder / (f"{name}+{modality}.extxyz" if modality else f"{name}.extxyz")
        write_labelled(path, frames, partial(label, model, modality))
    torch.set_default_dtype(torch.float32)


def seeded(layout, frames):
    torch.manual_seed(1)
    config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(
        [chemical_symbols[z] for z in elements(frames)]
    )
    config |= {"version": sevenn.__version__, "self_connection_type": "linear", "conv_denominator": 8.0}
    config |= {"shift": -3.0, "scale": 6.0, "_number_of_modalities": len(layout.get("_modal_map", ()))} | layout
    model = build_E3_equivariant_model(config)
    for name, values in model.state_dict().items():
        if name.endswith(("bias", "energy.shift", "energy.scale")):  # they start out equal, which would hide a mix-up
            values += 0.3 * torch.randn_like(values)
    return config, model


def label_trained(names, folder, frames):
    for name in names:
        label_all(load_checkpoint(name).build_model(), folder, name, frames)


def make_named(folder):
    label_trained(["sevennet-0", "sevennet-l3i5"], folder, list(structures()))


def make_others(folder):
    frames = all_structures()
    label_trained(["sevennet-0_22may2024", "sevennet-mf-0"], folder, frames)
    for name, layout in LAYOUTS.items():
        config, model = seeded(layout, frames)
        coarsen(model)
        torch.save({"config": config, "model_state_dict": model.state_dict()}, folder / f"{name}.pth")
        label_all(model, folder, name, frames)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    make = {"named": make_named, "others": make_others}[sys.argv[1]]
    with torch.jit.optimized_execution(False):  # optimising takes longer than these few calls
        make(Path(sys.argv[2]))
