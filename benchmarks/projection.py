"""A projection, not a measurement: a million atoms of silicon partitioned for many ranks, none of which runs.

Ghosts, peers, bytes and imbalance are exact for each partition. The efficiency assumes that the network's time is
hidden behind other work. It counts the imbalance and the driver's serial time, both of which are measured here.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from benchmarks.dynamics import Run
from benchmarks.scaling import driver_microseconds
from benchmarks.structures import silicon
from gpcalc import GPCalculator
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure

CUTOFF = 5.0  # Å, SevenNet-0's
SKIN = 0.6  # Å
ATOM_COST = 16.0  # the driver weighs an atom as its edges and this many more

# What crosses ranks for one ghost in one step of SevenNet-0. In each of four layers, 480 features go one way and their
# gradients the other, in float32. In float64, a position and its wraps go one way, and a force and a virial the other.
FEATURE_BYTES = 2 * 4 * 480 * 4
GEOMETRY_BYTES = (3 + 3 + 3 + 6) * 8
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


def project(atoms: Atoms, rank_counts: Sequence[int], core_microseconds: float, serial_microseconds: float) -> None:
    """Print a table's row for each count of ranks. The times are per atom and step, on one core and in the driver."""
    sides = atoms.cell.lengths()
    tree = cKDTree(atoms.positions % sides, boxsize=sides)
    listed_pairs = tree.query_pairs(CUTOFF + SKIN, output_type="ndarray")
    edge_counts = np.bincount(tree.query_pairs(CUTOFF, output_type="ndarray").ravel())  # [atoms]
    structure = Structure(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell.array, pbc=atoms.pbc)

    print("| Ranks | Owned | Ghosts, most | Peers, most | Halo MB | All-gather MB | Imbalance | Efficiency |")
    for ranks in rank_counts:
        layout = Layout.plan(structure, CUTOFF, ranks, partition="spatial", weights=edge_counts + ATOM_COST)
        owners = np.empty(len(atoms), np.int64)
        for rank, owned in enumerate(layout.owned):
            owners[owned] = rank

        ghosts, peers = most_ghosts_and_peers(listed_pairs, owners, ranks)
        halo_bytes = ghosts * GHOST_BYTES
        all_gather_bytes = len(atoms) * (1 - 1 / ranks) * GHOST_BYTES  # if every other rank's atom were a ghost
        imbalance = np.bincount(owners, weights=edge_counts).max() * ranks / edge_counts.sum()
        ideal_microseconds = core_microseconds / ranks
        efficiency = ideal_microseconds / (ideal_microseconds * imbalance + serial_microseconds)
        print(
            f"| {ranks:,} | {len(atoms) // ranks:,} | {ghosts:,} | {peers} | {halo_bytes / 1e6:,.0f} | "
            f"{all_gather_bytes / 1e6:,.0f} | {imbalance:.3f} | {efficiency:.0%} |"
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with GPCalculator(workers=1, threads=1) as calc:
        run = Run(silicon(11), calc)
        core_microseconds = 1e6 * run.time(steps=6) / len(run.atoms)
    print(f"one core: {core_microseconds:.0f} µs per atom of silicon")
    rank_counts = [8, 16, 32, 64, 128, 256, 512, 1024]
    project(silicon(50), rank_counts, core_microseconds, serial_microseconds=driver_microseconds())


if __name__ == "__main__":
    main()
