"""Chores: the small actions of a step around its layers, such as moving rows and finding the edges.

Each function here defines one in plain torch, as the code of an action. `Backend.chore` takes such a function, and
gives an action that runs it, or a kernel with the same arguments. Arrays over edges have room for the whole skin list,
and `edge_starts` says how much of them is in use.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalc.backends.plan import Tile
from gpcalc.graph.geometry import SkinList, select_edges, spread_gradients
from gpcalc.nn.equivariant.repulsion import pair_energies
from gpcalc.nn.recompute import pull_back

Chore = Callable[..., None]


def edges_of(tile: Tile, edge_starts: Tensor) -> tuple[slice, Tensor]:
    """The edges that a tile's atoms receive, and the receiver of each."""
    starts = edge_starts[tile.rows.start : tile.rows.stop + 1]
    return slice(int(starts[0]), int(starts[-1])), tile.rows.start + torch.repeat_interleave(starts.diff())


def zero(tile: Tile, target: Tensor) -> None:
    tile.of(target).zero_()


def copy(tile: Tile, source: Tensor, target: Tensor) -> None:
    tile.of(target).copy_(tile.of(source))


def add(tile: Tile, source: Tensor, target: Tensor) -> None:
    tile.of(target).add_(tile.of(source))


def gather(tile: Tile, table: Tensor, indices: Tensor, target: Tensor) -> None:
    torch.index_select(table, 0, tile.of(indices), out=tile.of(target))


def scatter_add(tile: Tile, source: Tensor, indices: Tensor, table: Tensor) -> None:
    """Indices may repeat, so the sweep must be one tile."""
    table.index_add_(0, tile.of(indices), tile.of(source))


def add_energies(tile: Tile, outputs: Tensor, scales: Tensor, energies: Tensor) -> None:
    """Add a readout's outputs, [owned, 1], times each atom's scale. The last two are float64."""
    tile.of(energies).addcmul_(tile.of(outputs)[:, 0], tile.of(scales))


def unwrap(tile: Tile, given: Tensor, order: Tensor, reference: Tensor, lattice: Tensor, positions: Tensor) -> None:
    """Put the given positions into local order, each at its image that is nearest to its fractional `reference`.

    `lattice` is [2, 3, 3]: the basis, with zeros for the vectors of open directions, and the whole basis's inverse.
    """
    periodic_basis, inverse = lattice
    ordered = given.index_select(0, tile.of(order))
    wraps = torch.round(ordered @ inverse - tile.of(reference))
    torch.sub(ordered, wraps @ periodic_basis, out=tile.of(positions))


def place_sites(
    tile: Tile, positions: Tensor, site_atoms: Tensor, site_shifts: Tensor, lattice: Tensor, site_positions: Tensor
) -> None:
    """The rows are sites."""
    atoms = positions.index_select(0, tile.of(site_atoms))
    torch.add(atoms, tile.of(site_shifts) @ lattice[0], out=tile.of(site_positions))


def select(
    tile: Tile,
    squared_cutoff: Tensor,
    skin_starts: Tensor,
    skin_sites: Tensor,
    site_atoms: Tensor,
    site_numbers: Tensor,
    site_positions: Tensor,
    positions: Tensor,
    edge_starts: Tensor,
    senders: Tensor,
    sender_numbers: Tensor,
    vectors: Tensor,
    grad_vectors: Tensor,
    shortest: Tensor,
) -> None:
    """Fill the arrays from `edge_starts` on with the edges within the cutoff. The tile is all the owned atoms."""
    skin = SkinList(skin_starts, skin_sites[: int(skin_starts[-1])], site_atoms)
    edges, sites = select_edges(skin, site_positions, tile.of(positions), float(squared_cutoff), vectors.dtype)
    kept = len(sites)
    edge_starts.copy_(edges.starts)
    senders[:kept] = edges.senders
    sender_numbers[:kept] = site_numbers[sites]
    vectors[:kept] = edges.vectors
    grad_vectors[:kept] = 0
    shortest.copy_(edges.shortest)


def spread(
    tile: Tile, edge_starts: Tensor, senders: Tensor, vectors: Tensor, grad_vectors: Tensor, forces_and_virials: Tensor
) -> None:
    """Add each edge's gradient to the forces and virials of its two ends. The tile is all the owned atoms."""
    receivers = torch.repeat_interleave(edge_starts.diff())
    edges = slice(len(receivers))
    spread_gradients(receivers, senders[edges], vectors[edges], grad_vectors[edges], forces_and_virials)


def repel(
    tile: Tile,
    power: int,
    pairs: Tensor,
    screening: Tensor,
    scales: Tensor,
    receiver_numbers: Tensor,
    edge_starts: Tensor,
    sender_numbers: Tensor,
    vectors: Tensor,
    energies: Tensor,
    grad_vectors: Tensor,
) -> None:
    """Add the repulsion of close pairs, times each receiver's scale, to the energies and to the edges' gradients."""
    edges, receivers = edges_of(tile, edge_starts)
    constants = pairs[receiver_numbers[receivers], sender_numbers[edges]]

    def edge_energies(vectors: Tensor) -> Tensor:
        return scales[receivers] * pair_energies(vectors.double().norm(dim=1), constants, screening, power)

    found = edge_energies(vectors[edges])
    energies.index_add_(0, receivers, found)
    grad_vectors[edges] += pull_back(edge_energies, [vectors[edges]], torch.ones_like(found))[0]
