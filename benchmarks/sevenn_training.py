"""Train SevenNet-0 with its makers' `Trainer`, with the settings that `benchmarks.training` pickles to standard input.

It runs in their environment, so it imports of gpcalc only the schedule, which needs nothing but NumPy. The result is
the last line of the output, as JSON.
"""

import json
import pickle
import resource
import sys
import time

import numpy as np
import torch
from ase import Atoms
from sevenn.atom_graph_data import AtomGraphData
from sevenn.train.dataload import atoms_to_graph
from sevenn.train.loss import ForceLoss, PerAtomEnergyLoss, StressLoss
from sevenn.train.trainer import Trainer
from sevenn.util import load_checkpoint
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch_geometric.data import Batch

from gpcalc.learning.optimiser import AVERAGED, schedule

_KBAR = 1602.1766208  # in 1 eV/Å³


def _graph(frame: dict) -> AtomGraphData:
    atoms = Atoms(frame["numbers"], frame["positions"], cell=frame["cell"], pbc=frame["pbc"])
    stress = np.full(6, np.nan) if frame["stress"] is None else -np.array(frame["stress"])[[0, 1, 2, 5, 3, 4]]
    atoms.info |= {"y_energy": frame["energy"], "y_stress": stress}
    atoms.arrays["y_force"] = np.array(frame["forces"])
    return AtomGraphData.from_numpy_dict(atoms_to_graph(atoms, cutoff=5.0))


def _losses(job: dict) -> list:
    weights = job["loss_weights"]
    small = job["small_errors"]
    return [
        (PerAtomEnergyLoss(criterion=torch.nn.SmoothL1Loss(beta=small[0])), weights[0]),
        (ForceLoss(criterion=torch.nn.SmoothL1Loss(beta=small[1])), weights[1]),
        (StressLoss(criterion=torch.nn.SmoothL1Loss(beta=small[2] * _KBAR)), weights[2] / _KBAR),
    ]


def _validate(trainer: Trainer, average: list[torch.Tensor], graphs: list[AtomGraphData]) -> tuple[float, float]:
    """Return the loss and the force error of the averaged weights."""
    parameters = trainer.optimizer.param_groups[0]["params"]
    own = [parameter.data for parameter in parameters]
    for parameter, values in zip(parameters, average, strict=True):
        parameter.data = values
    trainer.model.eval()
    output = trainer.model(Batch.from_data_list(graphs))
    loss = sum(weight * loss.get_loss(output).item() for loss, weight in trainer.loss_functions)
    error = (output["inferred_force"] - output["force_of_atoms"]).square().mean().sqrt().item()
    for parameter, values in zip(parameters, own, strict=True):
        parameter.data = values
    return loss, error


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    training = [_graph(frame) for frame in job["training"]]  # they build their graphs beforehand, so that is not timed
    validation = [_graph(frame) for frame in job["validation"]]
    model = load_checkpoint("7net-0").build_model()
    trainer = Trainer(model, _losses(job), torch.optim.Adam, device="cpu")
    group = trainer.optimizer.param_groups[0]
    average = [parameter.detach().clone() for parameter in group["params"]]
    all_steps = sum(map(len, job["batches"]))
    update_average = get_ema_multi_avg_fn(1 - min(1 / (AVERAGED * all_steps), 1))

    step = 0
    seconds = []
    scores = []
    for batches in job["batches"]:
        started = time.perf_counter()
        for batch in batches:
            step += 1
            group["lr"] = job["learning_rate"] * schedule(step, all_steps)
            trainer.run_one_epoch([Batch.from_data_list([training[place] for place in batch])], is_train=True)
            update_average(average, group["params"], None)
        seconds.append(time.perf_counter() - started)
        if validation:
            scores.append(_validate(trainer, average, validation))
        print(f"sevenn, epoch {len(seconds)}: {seconds[-1]:.0f} s", *scores[-1:], file=sys.stderr, flush=True)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "force_error": min(scores, default=(0, 0))[1], "peak_memory": peak}))


if __name__ == "__main__":
    main()
