"""Results from the makers' Nequix code, in float64. Run it with the python of an environment with nequix.

python make_nequix.py FOLDER [FILE.nqx...]   # NAME.extxyz for each file, and for a seeded network, by-element.nqx
"""

import sys
from functools import partial
from pathlib import Path

import equinox
import jax
import numpy as np
from ase.neighborlist import neighbor_list
from e3nn_jax._src import activation
from frames import all_structures, elements, write_labelled
from nequix.model import Nequix, load_model, save_model

SEEDED = {"hidden_irreps": "17x0e + 9x1o + 3x2e", "lmax": 2, "cutoff": 4.5, "n_layers": 3, "radial_basis_size": 6}
SEEDED |= {"radial_mlp_size": 12, "radial_mlp_layers": 3, "radial_polynomial_p": 2.0, "mlp_init_scale": 4.0}
SEEDED |= {"index_weights": True, "layer_norm": False, "shift": 0.3, "scale": 9.0, "avg_n_neighbors": 30.0}
# Inputs are padded to these sizes, since JAX compiles for each shape.
MOST_ATOMS = 40
MOST_EDGES = 1536


@equinox.filter_jit
def energies_and_slopes(model, vectors, species, senders, receivers, real):
    def total(vectors):
        energies = model.node_energies(vectors, species, senders, receivers)[:, 0]
        return (energies * real).sum(), energies

    return jax.grad(total, has_aux=True)(vectors)


def label(model, numbers, atoms):
    receivers, senders, vectors = neighbor_list("ijD", atoms, model.cutoff)
    extra = MOST_EDGES - len(vectors)
    spare = MOST_ATOMS - 1
    ends = (np.pad(indices, (0, extra), constant_values=spare) for indices in (senders, receivers))
    species = np.pad(np.searchsorted(numbers, atoms.numbers), (0, MOST_ATOMS - len(atoms)))
    padded = np.pad(vectors, [(0, extra), (0, 0)], constant_values=1.0)
    slopes, energies = map(
        np.asarray, energies_and_slopes(model, padded, species, *ends, np.arange(MOST_ATOMS) < len(atoms))
    )
    slopes = slopes[: len(vectors)]
    energies = energies[: len(atoms)]
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, receivers, slopes)
    np.add.at(forces, senders, -slopes)
    stress = (vectors.T @ slopes).ravel()[[0, 4, 8, 5, 2, 1]] / (atoms.cell.volume or 1)
    return {"energy": energies.sum(), "energies": energies, "forces": forces, "stress": stress}


def main(folder, paths):
    frames = all_structures()
    numbers = elements(frames)
    seeded = Nequix(jax.random.key(0), len(numbers), atom_energies=np.linspace(-9, -1, len(numbers)), **SEEDED)
    save_model(folder / "by-element.nqx", seeded, SEEDED | {"atomic_numbers": numbers})
    loaded = {path.stem: load_model(path) for path in [folder / "by-element.nqx", *paths]}
    # e3nn-jax estimates SiLU's normaliser from these samples. In float32 it stays what it was in training.
    samples = activation.normalspace(1_000_001)
    activation.normalspace = lambda _: samples
    jax.config.update("jax_enable_x64", True)
    for name, (model, config) in loaded.items():
        wide = jax.tree.map(lambda weights: weights.astype("float64"), model)
        write_labelled(folder / f"{name}.extxyz", frames, partial(label, wide, sorted(config["atomic_numbers"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
