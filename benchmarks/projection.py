"""A projection, not a measurement: a million atoms of silicon partitioned for many ranks, none of which runs.

Ghosts, peers, bytes and imbalance are exact for each partition. Each efficiency is one core's measured time for a step,
divided by the ranks, over the projected time. All count the imbalance, and assume that the halos' time, and the ghosts'
share of the work after a fresh partition, are hidden or small. Besides that they count:

ASE      The driver's CPU time on every step under Velocity Verlet, measured at 100,000 atoms.
Solid    For `Dynamics`: the all-gather of each step, as one message to and from each other rank at the cost that
         loopback TCP has here, and the recovery points, as if all ranks waited while the driver receives one.
Liquid   As well: the all-to-alls of a rebuild every five steps, and what diffusion does. The atoms are moved at random
         as water's are, the growing halo is counted, and the rule that `Dynamics` uses says when to partition again.
         Each partition costs the driver's measured time, and two steps of the ranks.

A real network's latency, and the jitter of real hosts, come on top of all three.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from benchmarks import serial
from benchmarks.dynamics import Run
from benchmarks.scaling import driver_microseconds
from benchmarks.structures import silicon
from gpcalc import GPCalculator
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.motion.balance import EDGES_PER_ATOM, EDGES_PER_GHOST, Balance
from gpcalc.pool.jobs.advance import SAVING

CUTOFF = 5.0  # Å, SevenNet-0's
SKIN = 0.6  # Å

DIFFUSION = 0.23e-3  # Å² in a step of 1 fs: water's at room temperature
STEPS_PER_REBUILD = 5  # in that liquid
ALL_TO_ALLS_PER_REBUILD = 8  # four, each with an exchange of its sizes before it
STEPS_PER_REPARTITION = 2  # on the ranks: a rebuild and an evaluation

# What crosses ranks for one ghost in one step of SevenNet-0. In each of four layers, 480 features go one way and their
# gradients the other, in float32. In float64, a position goes one way, and a force and a virial the other.
FEATURE_BYTES = 2 * 4 * 480 * 4
GEOMETRY_BYTES = (3 + 3 + 6) * 8
GHOST_BYTES = FEATURE_BYTES + GEOMETRY_BYTES


def most_ghosts_and_peers(pairs: np.ndarray, owners: np.ndarray, ranks: int) -> tuple[int, int]:
    """Return the most ghosts that any rank has, and the most ranks that any gets ghosts from.

    `pairs` has shape [pairs, 2], and holds each pair of neighbours once. `owners` has the rank of each atom.
    """
    atoms = len(owners)
    split_pairs = pairs[owners[pairs[:, 0]] != owners[pairs[:, 1]]]
    receivers, senders = np.concatenate([split_pairs, split_pairs[:, ::-1]]).T  # each pair is two edges

    # To find the distinct combinations of two numbers quickly, they are packed into one.
    rank_and_ghost = np.unique(owners[receivers] * atoms + senders)
    holders, ghosts = np.divmod(rank_and_ghost, atoms)
    rank_and_peer = np.unique(holders * ranks + owners[ghosts])
    return np.bincount(holders).max(), np.bincount(rank_and_peer // ranks).max()


class Ageing(NamedTuple):
    """What diffusion does to a partition."""

    steps: int  # until it is replaced
    slowness: float  # the mean time of those steps, over that of the first


def ageing(layout: Layout, work: float) -> Ageing:
    """Follow the halo of one rank, which has `work` in edges, while all atoms diffuse."""
    ranks = len(layout.owned)
    directions = np.random.default_rng(0).normal(size=layout.reference.positions.shape)
    sampled_steps = [0, *(250 * 2**power for power in range(10))]
    sampled_ghosts = []
    for steps in sampled_steps:
        positions = layout.reference.positions + np.sqrt(2 * DIFFUSION * steps) * directions
        moved = replace(layout, reference=replace(layout.reference, positions=positions))
        sampled_ghosts.append(len(moved.ghosts_of(ranks // 2, CUTOFF + SKIN)))

    balance = Balance(weighted=True)
    loads = []
    for ghosts in np.interp(range(sampled_steps[-1]), sampled_steps, sampled_ghosts).tolist():
        loads.append(work + EDGES_PER_GHOST * ghosts)
        balance = balance.after_step(ranks * work, ranks * ghosts, largest_load=loads[-1], ranks=ranks)
        if balance.is_spent(ranks):
            break
    return Ageing(steps=len(loads), slowness=np.mean(loads) / loads[0])


def project(atoms: Atoms, rank_counts: Sequence[int], core_microseconds: float, ase_microseconds: float) -> None:
    """Print two tables, with a row for each count of ranks.

    The times are per atom and step: on one core, and in the driver under ASE's integrator.
    """
    sides = atoms.cell.lengths()
    tree = cKDTree(atoms.positions % sides, boxsize=sides)
    listed_pairs = tree.query_pairs(CUTOFF + SKIN, output_type="ndarray")
    edge_counts = np.bincount(tree.query_pairs(CUTOFF, output_type="ndarray").ravel())  # [atoms]
    weights = edge_counts + float(EDGES_PER_ATOM)
    structure = Structure(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell.array, pbc=atoms.pbc)
    message = serial.message_seconds()
    print(f"one message: {1e6 * message:.1f} µs")

    print("| Ranks | Owned | Ghosts, most | Peers, most | Halo MB | All-gather MB | Imbalance | ASE | Solid | Liquid |")
    details = ["| Ranks | Step, ms | Messages, ms | Recovery point, ms | Partition, ms | It lasts, steps | Fraying |"]
    for ranks in rank_counts:
        layout = Layout.plan(structure, CUTOFF, ranks, partition="spatial", weights=weights)
        ghosts, peers = most_ghosts_and_peers(listed_pairs, layout.owners.astype(np.int64), ranks)
        halo_bytes = ghosts * GHOST_BYTES
        all_gather_bytes = len(atoms) * (1 - 1 / ranks) * GHOST_BYTES  # if every other rank's atom were a ghost
        imbalance = np.bincount(layout.owners, weights=edge_counts).max() * ranks / edge_counts.sum()

        # All times from here on are seconds per step.
        ideal = 1e-6 * core_microseconds * len(atoms) / ranks
        work = ideal * imbalance
        with_ase = work + 1e-6 * ase_microseconds * len(atoms)

        driver = serial.driver_seconds(atoms, layout, edge_counts, CUTOFF)
        all_to_all = (ranks - 1) * message
        between_points = np.clip(SAVING.steps * work, SAVING.least_seconds, SAVING.most_seconds)
        solid = work + all_to_all + driver.recovery_point * min(work / between_points, 1)

        aged = ageing(layout, work=weights.sum() / ranks)
        rebuilding = all_to_all * ALL_TO_ALLS_PER_REBUILD / STEPS_PER_REBUILD
        partitioning = (driver.repartition + STEPS_PER_REPARTITION * work) / aged.steps
        liquid = solid + rebuilding + partitioning + work * (aged.slowness - 1)
        print(
            f"| {ranks:,} | {len(atoms) // ranks:,} | {ghosts:,} | {peers} | {halo_bytes / 1e6:,.0f} | "
            f"{all_gather_bytes / 1e6:,.0f} | {imbalance:.3f} | "
            f"{ideal / with_ase:.0%} | {ideal / solid:.1%} | {ideal / liquid:.1%} |"
        )
        details.append(
            f"| {ranks:,} | {1e3 * ideal:,.0f} | {1e3 * all_to_all:.1f} | {1e3 * driver.recovery_point:.0f} | "
            f"{1e3 * driver.repartition:,.0f} | {aged.steps:,} | {aged.slowness - 1:.1%} |"
        )
    print("", *details, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=50, help="along each side; 50 gives a million atoms")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256, 512, 1024])
    args = parser.parse_args()
    with GPCalculator(workers=1, threads=1) as calc:
        run = Run(silicon(11), calc)
        core_microseconds = 1e6 * run.time(steps=6) / len(run.atoms)
    print(f"one core: {core_microseconds:.0f} µs per atom of silicon")
    project(silicon(args.cells), args.ranks, core_microseconds, ase_microseconds=driver_microseconds())


if __name__ == "__main__":
    main()
