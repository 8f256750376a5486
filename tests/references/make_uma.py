"""Seeded UMA and eSEN checkpoints, labelled in float64 by `FAIRChemCalculator` with its experts unmerged.

python make_uma.py FOLDER   # NAME.pt with results in NAME+TASK.traj, hessian.traj and isolated-TASK.traj

The results are in ASE's binary format, because the tests' bars are finer than the digits of an extended XYZ file.
"""

import contextlib
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from ase import Atoms
from ase.build import molecule
from ase.io import write
from coarse import coarsen
from frames import small_water, structures, write_labelled
from omegaconf import OmegaConf
from uma_checkpoints import ISOLATED_ATOMS, checkpoint, fine_tuned, makers_calculator

TASKS = {"uma-1.2": ["omol", "omat"], "uma-1.1": ["omol", "omat"], "esen": ["omat"], "uma-m": ["omat"]}
TASKS |= {"rough": ["omol"], "rare": ["omat"], "rarer": ["omol"], "fine-tuned": ["omat"]}


def along_the_axes():
    """Edges along ±x, ±y and ±z, where rotations by angles have their poles, and others that miss them by a hair."""
    exact = Atoms("CHOHNHF", [(0, 0, 0), *np.diag([1.113, 1.327, 1.241]), *np.diag([-1.459, -1.037, -1.571])])
    exact.set_cell([4.3, 4.1, 4.6])
    exact.pbc = True
    near = exact.copy()
    near.rattle(1e-6, seed=0)
    return exact, near


def charged_frames():
    """Compositions, charges and spins change. The pair leaves ranks empty; the water has several chunks of edges."""
    water = small_water((3, 3, 2))
    water.set_cell(water.cell @ [[1.02, 0.04, -0.02], [0.01, 0.99, 0.05], [-0.03, 0.02, 1.01]], scale_atoms=True)
    frames = [*structures(), water, water.copy(), molecule("CO"), *along_the_axes()]
    for index, atoms in enumerate(frames):
        atoms.info = {"charge": [0, 1, 0, -2][index % 4], "spin": 1 + index % 3}
    return frames


def label(calc, atoms):
    names = ["energy", "forces", "stress"] if atoms.cell.volume else ["energy", "forces"]
    return {name: calc.get_property(name, atoms) for name in names}


def write_hessian(folder):
    """Write one periodic molecule, with the Hessian of uma-1.2's task omol in its `info`."""
    atoms = molecule("H2O", cell=[3.1] * 3, pbc=True)
    atoms.info = {"charge": 1, "spin": 2}
    atoms.rattle(0.1, seed=0)
    calc = makers_calculator(
        folder / "uma-1.2.pt", "omol", predict_untrained_hessian={"omol"}, activation_checkpointing=False
    )
    # fairchem puts its Hessian through the energy's normaliser, whose mean then breaks the sum rule.
    mean = checkpoint("uma-1.2").tasks_config[0]["normalizer"]["mean"]
    atoms.info["hessian"] = np.reshape(calc.get_property("hessian", atoms) - mean, (9, 9))
    write(folder / "hessian.traj", atoms)


def write_isolated_atoms(folder):
    """The last of omat's is periodic, so the network gives its energy."""
    frames = {
        "omol": [Atoms(name, info={"charge": charge, "spin": 1}) for name, charge in (("H", -1), ("O", 0), ("O", 1))],
        "omat": [Atoms("Li", info={"charge": 0, "spin": 0}), Atoms("Li", cell=[2.9] * 3, pbc=True)],
    }
    for task, atoms in frames.items():
        calc = makers_calculator(folder / "uma-1.2.pt", task, table=OmegaConf.create(ISOLATED_ATOMS))
        write_labelled(folder / f"isolated-{task}.traj", atoms, partial(label, calc))


@contextlib.contextmanager
def with_fixed_frames():
    """The activation "s2" depends a little on the turn about each edge, which fairchem draws at random."""
    module = "fairchem.core.models.uma.common.quaternion.quaternion_utils"
    with mock.patch("torch.rand", torch.zeros), mock.patch.multiple(module, BLEND_START=0.0, BLEND_WIDTH=1e-30):
        yield


def main(folder):
    for layout, tasks in TASKS.items():
        path = folder / f"{layout}.pt"
        is_new = layout != "fine-tuned"
        torch.save(checkpoint(layout, coarsen) if is_new else fine_tuned(folder / "uma-1.1.pt", coarsen), path)
        for task in tasks:
            calc = makers_calculator(path, task)
            for name, layer in calc.predictor.model.named_modules():
                if name.endswith("lin_emb"):  # fairchem gives it float32, whatever the dtype
                    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            with with_fixed_frames() if layout == "rare" else contextlib.nullcontext():
                write_labelled(folder / f"{layout}+{task}.traj", charged_frames(), partial(label, calc))
    write_hessian(folder)
    write_isolated_atoms(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
