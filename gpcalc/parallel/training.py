"""Graphs and differentiable predictions in the caller's own processes, with no pool and no ASE."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpcalc.backends.choice import make_peers
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure, cell_volume, check_geometry
from gpcalc.domain.subdomain import RefusedElsewhere, build_subdomain
from gpcalc.errors import InputError
from gpcalc.graph.geometry import PlainGeometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.shard import Shard
from gpcalc.models.contract import owned_energies
from gpcalc.parallel.groups import Groups
from gpcalc.transport.chain import Chain


class Prediction(NamedTuple):
    """In float64. Rows belong to the atoms `graph.ids[: graph.owned]`; totals are the same on every rank."""

    energy: Tensor  # [], eV
    energies: Tensor  # [owned]
    forces: Tensor  # [owned, 3], eV/Å
    stress: Tensor | None  # [6], eV/Å³, in ASE's sign and order; None without a 3D cell


def build_graph(
    groups: Groups,
    numbers: ArrayLike,
    positions: ArrayLike,
    cutoff: float,
    *,
    cell: ArrayLike | None = None,
    pbc: ArrayLike = False,
    info: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    kernels: str = "fused",
) -> Graph:
    """This rank's part of a structure. Every rank of a graph-parallel group passes the same, whole structure."""
    link, cutoff = groups._link, float(cutoff)
    arrays = np.asarray(numbers), _reals(positions), _reals(np.zeros((3, 3)) if cell is None else cell), np.asarray(pbc)
    if not link.agree(b"".join(array.tobytes() for array in arrays) + repr((cutoff, kernels)).encode()):
        raise InputError("the ranks of a graph-parallel group got different structures: choose them by data_rank")
    if not 0 < cutoff < np.inf:
        raise InputError(f"cutoff must be a positive distance in Å, but is {cutoff!r}")
    if kernels not in ("fused", "plain"):
        raise InputError(f"kernels must be 'fused' or 'plain', but is {kernels!r}")
    structure = _checked_structure(*arrays)

    layout = Layout.plan(structure, cutoff, link.size, "spatial")
    ids, workspace = layout.owned[link.rank], groups._workspace.with_kernels(kernels == "fused")
    atoms = ids, structure.numbers[ids], structure.positions[ids]
    fault = None
    try:
        subdomain = build_subdomain(*atoms, layout.lattice, layout.origin, cutoff, 0.0, make_peers(link, workspace))
    except (InputError, RefusedElsewhere) as error:
        fault = str(error)
    link.refuse_together(fault)
    geometry = PlainGeometry(cutoff, dtype or torch.get_default_dtype())
    shard = Shard(subdomain, structure.composition(), geometry, link, workspace)
    return shard.graph(atoms[2], structure.cell, dict(info or {}))[0]


def _reals(values: ArrayLike) -> np.ndarray:
    return np.array(values.detach().numpy() if isinstance(values, Tensor) else values, np.float64)


def _checked_structure(numbers: np.ndarray, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> Structure:
    if numbers.ndim != 1 or (numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < 0)):
        raise InputError(f"numbers must be a list of atomic numbers, but are {numbers.dtype} of shape {numbers.shape}")
    for name, array, shapes in (
        ("positions", positions, [(len(numbers), 3)]),
        ("cell", cell, [(3, 3)]),
        ("pbc", pbc, [(3,), ()]),
    ):
        if array.shape not in shapes:
            raise InputError(f"{name} must have shape {shapes[0]}, but has {array.shape}")
    structure = Structure(numbers.astype(np.int64), positions, cell, np.full(3, pbc, bool))
    check_geometry(structure)
    return structure


def predict(model: Callable[[Graph], Tensor], graph: Graph) -> Prediction:
    """Run a model, or its DistributedDataParallel wrapper. Every rank of the group must call it.

    The results are differentiable in the parameters, unless it is called under torch.no_grad().
    """
    training = torch.is_grad_enabled()
    graph.chain = chain = Chain()  # the last pass's autograd graph may have been freed
    graph.workspace.arena.resize()
    bare = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    if hasattr(bare, "prepare"):
        bare.prepare(dict(graph.composition), dict(graph.info))
    with torch.enable_grad():
        # Outside training the wrapper would expect a backward pass, and every group to take part.
        energies = owned_energies(model if training else bare, graph).double()
        (slopes,) = chain.gradient(energies.sum(), [graph.vectors], create_graph=training)
    rows = chain.apply(graph.halo.fold, graph.halo.extend, PlainGeometry.spread(graph, slopes))
    totals = graph.sum(torch.cat([energies.sum()[None], rows[:, 3:].sum(dim=0)]))
    volume = cell_volume(graph.cell)
    # A loss on forces alone must still reach the parameters that only shift the energy, or DDP would wait for them.
    forces = chain.tie(rows[:, :3])
    return Prediction(totals[0], chain.tie(energies), forces, totals[1:] / volume if volume else None)
