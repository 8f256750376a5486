"""Seeded UMA and eSEN checkpoints, labelled in float64 by `FAIRChemCalculator` with its experts unmerged.

python make_uma.py FOLDER   # NAME.pt, with results in NAME+TASK.traj, and one Hessian in hessian.traj

The results are in ASE's binary format, because the tests' bars are finer than the digits of an extended XYZ file.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ase.build import molecule
from ase.io import write
from coarse import coarsen
from frames import small_water, structures, write_labelled
from uma_checkpoints import checkpoint, makers_calculator

TASKS = {"uma-1.2": ["omol", "omat"], "uma-1.1": ["omol", "omat"], "esen": ["omat"]}


def charged_frames():
    """Compositions, charges and spins change. The pair leaves ranks empty; the water has several chunks of edges."""
    water = small_water((3, 3, 2))
    water.set_cell(water.cell @ [[1.02, 0.04, -0.02], [0.01, 0.99, 0.05], [-0.03, 0.02, 1.01]], scale_atoms=True)
    frames = [*structures(), water, water.copy(), molecule("CO")]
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


def main(folder):
    for layout, tasks in TASKS.items():
        torch.save(checkpoint(layout, finish=coarsen), folder / f"{layout}.pt")
        for task in tasks:
            calc = makers_calculator(folder / f"{layout}.pt", task)
            write_labelled(folder / f"{layout}+{task}.traj", charged_frames(), partial(label, calc))
    write_hessian(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
