"""Train the transformer on copper that ASE's EMT potential has labelled, save it, and run dynamics with it.

    torchrun --nproc-per-node 4 examples/train_transformer.py --graph-parallel 2

That command starts four ranks in two groups. The two ranks of a group share each structure, and the two groups train
on different structures. Plain `python` runs it on one rank.
"""

import argparse
import os
from typing import NamedTuple

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformer import Transformer

from gpcalc import GPCalculator
from gpcalc.parallel import Graph, Groups, build_graph, predict

TRAINING_SAMPLES = 24  # for each group
HELD_OUT_SAMPLES = 8
STRESS_WEIGHT = 100  # in the loss, where the energy per atom and the forces have a weight of one

# Every seed begins with one of these, so that no held-out structure is trained on.
TRAINING_SET = 0
HELD_OUT_SET = 1


class Sample(NamedTuple):
    """This rank's part of one structure, with its labels."""

    graph: Graph
    energy: float  # of the whole structure, eV
    forces: Tensor  # [owned, 3], eV/Å
    stress: Tensor  # [6], eV/Å³


def make_sample(groups: Groups, cutoff: float, seed: tuple[int, ...]) -> Sample:
    """Strain and rattle a crystal at random, and label it. The ranks of a group must use the same seed."""
    rng = np.random.default_rng(seed)
    atoms = bulk("Cu", cubic=True).repeat((3, 2, 2))
    scale = rng.uniform(0.97, 1.03)
    deformation = scale * np.eye(3) + rng.normal(0, 0.01, size=(3, 3))
    atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
    atoms.rattle(rng.uniform(0.03, 0.1), rng=rng)
    atoms.calc = EMT()

    graph = build_graph(groups, atoms.numbers, atoms.positions, cutoff, cell=atoms.cell, pbc=atoms.pbc)
    owned_atoms = graph.ids[: graph.owned]
    all_forces = torch.from_numpy(atoms.get_forces())
    return Sample(
        graph=graph,
        energy=atoms.get_potential_energy(),
        forces=all_forces[owned_atoms],
        stress=torch.from_numpy(atoms.get_stress()),
    )


def mean_square(graph: Graph, forces: Tensor) -> Tensor:
    """Return the mean square of the forces' components over the whole structure, given this rank's [owned, 3]."""
    sum_over_ranks = graph.sum(forces.square().sum())
    return sum_over_ranks / (3 * graph.total_atoms)


def compute_loss(model: nn.Module, sample: Sample) -> Tensor:
    """Return the loss of the whole structure, which is the same on each of its ranks.

    DistributedDataParallel averages the gradients over all ranks. That gives the mean over the groups' structures.
    """
    graph = sample.graph
    prediction = predict(model, graph)
    energy_error = (prediction.energy - sample.energy) / graph.total_atoms
    stress_error = prediction.stress - sample.stress

    energy_loss = energy_error**2
    force_loss = mean_square(graph, prediction.forces - sample.forces)
    stress_loss = stress_error.square().mean()
    return energy_loss + force_loss + STRESS_WEIGHT * stress_loss


def train(groups: Groups, steps: int) -> Transformer:
    """Train a new model. In each step, every group takes one structure."""
    torch.manual_seed(0)
    model = Transformer()
    is_distributed = groups.mesh is not None
    wrapped_model = DistributedDataParallel(model) if is_distributed else model

    samples = []
    for index in range(TRAINING_SAMPLES):
        samples.append(make_sample(groups, model.cutoff, seed=(TRAINING_SET, groups.data_rank, index)))

    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=1e-2, total_steps=steps)
    for step in range(steps):
        optimiser.zero_grad()
        loss = compute_loss(wrapped_model, samples[step % len(samples)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimiser.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def held_out_errors(groups: Groups, model: Transformer) -> tuple[float, float]:
    """Return the root mean square force error of the model, and that of always predicting zero, in eV/Å."""
    model_squares = []
    zero_squares = []
    for index in range(HELD_OUT_SAMPLES):
        sample = make_sample(groups, model.cutoff, seed=(HELD_OUT_SET, index))
        prediction = predict(model, sample.graph)
        model_squares.append(mean_square(sample.graph, prediction.forces - sample.forces))
        zero_squares.append(mean_square(sample.graph, sample.forces))
    model_error = torch.stack(model_squares).mean().sqrt()
    zero_error = torch.stack(zero_squares).mean().sqrt()
    return model_error.item(), zero_error.item()


def run_dynamics(path: str) -> None:
    """Load the saved model into a calculator, and see how well it conserves the energy of a larger crystal."""
    model = Transformer()
    model.load_state_dict(torch.load(path))
    atoms = bulk("Cu", cubic=True).repeat(5)
    atoms.rattle(0.08, seed=0)
    with GPCalculator(model, workers=2) as calc:
        atoms.calc = calc
        energy_before = atoms.get_total_energy()
        VelocityVerlet(atoms, timestep=2 * units.fs).run(100)
        change = 1e3 * (atoms.get_total_energy() - energy_before) / len(atoms)  # meV per atom
    print(f"after 100 steps: {atoms.get_temperature():.0f} K, total energy changed by {change:.3f} meV/atom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graph-parallel", type=int, help="ranks that share a structure; by default all")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", default="transformer.pt")
    args = parser.parse_args()

    groups = Groups(graph_parallel=args.graph_parallel)
    model = train(groups, args.steps)
    error, baseline = held_out_errors(groups, model)
    if groups.mesh is not None:
        torch.distributed.destroy_process_group()

    # All ranks have the same weights, so only the first goes on.
    if groups.data_rank == 0 and groups.graph_rank == 0:
        print(f"held-out force error: {error:.4f} eV/Å; predicting zero: {baseline:.4f} eV/Å")
        torch.save(model.state_dict(), args.output)
        # A calculator warns if it starts ranks of its own in a job of several tasks. But the other tasks have ended.
        os.environ.pop("WORLD_SIZE", None)
        run_dynamics(args.output)


if __name__ == "__main__":
    main()
