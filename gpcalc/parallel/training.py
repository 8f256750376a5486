"""Graphs and differentiable predictions in the caller's own processes, with no pool and no ASE.

There is no driver here. Every rank holds the whole structure and divides it in the same way, and then goes on as a
calculator's rank does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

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
    """What `predict` returns, in float64.

    The totals are the same on every rank of the group. The rows belong to the atoms that this rank owns, whose indices
    in the structure are `graph.ids[: graph.owned]`.

    Attributes:
        energy: The total energy, a scalar, in eV.
        energies: The energy of each atom, of shape [owned], in eV.
        forces: The force on each atom, of shape [owned, 3], in eV/Å.
        stress: The stress, of shape [6], in eV/Å³, with ASE's sign and order (xx, yy, zz, yz, xz, xy). It is None if
            the cell does not span three dimensions.
    """

    energy: Tensor
    energies: Tensor
    forces: Tensor
    stress: Tensor | None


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
    """Divide a structure among the ranks of a graph-parallel group, and return this rank's part.

    Every rank of the group must call it, with the same, whole structure. The graph can be used again in later epochs.

    Args:
        groups: The structure is shared by this rank's graph-parallel group.
        numbers: The atomic numbers, of shape [atoms].
        positions: The positions, of shape [atoms, 3], in Å.
        cutoff: Atoms that are closer than this, in Å, are joined by an edge in each direction.
        cell: The cell, of shape [3, 3], in Å, with one vector per row. It is needed if any direction is periodic.
        pbc: Whether the structure is periodic: one value, or one for each of the cell's vectors.
        info: What the model will find in `graph.info`, such as a charge.
        dtype: The dtype of `graph.vectors`. By default it is torch's default.
        kernels: With "fused", gpcalc's layers run their compiled kernels on this graph. With "plain" they use torch.

    Returns:
        The atoms that this rank owns, the edges that end on them, and the ghosts that those edges start from.

    Raises:
        InputError: On every rank, if the ranks were given different structures, or if an argument cannot be used.
    """
    link = groups._link
    cutoff = float(cutoff)
    given = Structure(
        numbers=np.asarray(numbers),
        positions=_as_float64(positions),
        cell=np.zeros((3, 3)) if cell is None else _as_float64(cell),
        pbc=np.asarray(pbc),
    )
    # The ranks compare their arguments first, so that the checks below raise on all of them or on none.
    if not link.agree(_as_bytes(given) + repr((cutoff, kernels)).encode()):
        raise InputError("the ranks of a graph-parallel group got different structures: choose them by data_rank")
    if not 0 < cutoff < np.inf:
        raise InputError(f"cutoff must be a positive distance in Å, but is {cutoff!r}")
    if kernels not in ("fused", "plain"):
        raise InputError(f"kernels must be 'fused' or 'plain', but is {kernels!r}")
    structure = _checked_structure(given)

    workspace = groups._workspace.with_kernels(fused=kernels == "fused")
    layout = Layout.plan(structure, cutoff, ranks=link.size, partition="spatial")
    owned_ids = layout.owned[link.rank]
    owned_positions = structure.positions[owned_ids]
    fault = None
    try:
        subdomain = build_subdomain(
            ids=owned_ids,
            numbers=structure.numbers[owned_ids],
            positions=owned_positions,
            lattice=layout.lattice,
            origin=layout.origin,
            cutoff=cutoff,
            skin=0.0,
            peers=make_peers(link, workspace),
        )
    except InputError as error:
        fault = str(error)
    except RefusedElsewhere:
        pass  # the rank that found the fault tells this one on the next line
    link.refuse_together(fault)

    geometry = PlainGeometry(cutoff, dtype or torch.get_default_dtype())
    shard = Shard(subdomain, structure.composition(), geometry, link, workspace)
    graph, _ = shard.graph(owned_positions, structure.cell, dict(info or {}))
    return graph


def _as_float64(values: ArrayLike) -> np.ndarray:
    """Copy a list, an array or a tensor into a NumPy array."""
    if isinstance(values, Tensor):
        values = values.detach().numpy()
    return np.array(values, np.float64)


def _as_bytes(structure: Structure) -> bytes:
    arrays = [structure.numbers, structure.positions, structure.cell, structure.pbc]
    return b"".join(array.tobytes() for array in arrays)


def _checked_structure(given: Structure) -> Structure:
    """Check the user's arrays, and return them with the dtypes and shapes that a `Structure` should have."""
    numbers = given.numbers
    are_atomic_numbers = numbers.size == 0 or (numbers.dtype.kind in "iu" and numbers.min() >= 0)
    if numbers.ndim != 1 or not are_atomic_numbers:
        raise InputError(f"numbers must be a list of atomic numbers, but are {numbers.dtype} of shape {numbers.shape}")
    _check_shape("positions", given.positions, (len(numbers), 3))
    _check_shape("cell", given.cell, (3, 3))
    if given.pbc.ndim > 0:
        _check_shape("pbc", given.pbc, (3,))

    structure = Structure(
        numbers=numbers.astype(np.int64),
        positions=given.positions,
        cell=given.cell,
        pbc=np.full(3, given.pbc, bool),
    )
    check_geometry(structure)
    return structure


def _check_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, but has {array.shape}")


def predict(model: Callable[[Graph], Tensor], graph: Graph) -> Prediction:
    """Run a model on a graph, and derive the forces and the stress. Every rank of the group must call it.

    The results can be differentiated with respect to the model's parameters, unless it is called under
    `torch.no_grad()`. If the model has a `prepare` method, that is called first.

    Args:
        model: A model that maps a graph to the energies of its owned atoms, or its `DistributedDataParallel` wrapper.
        graph: This rank's part of a structure, from `build_graph`.

    Returns:
        The energy and the stress of the whole structure, and the energies and forces of this rank's atoms.
    """
    training = torch.is_grad_enabled()
    chain = Chain()
    graph.chain = chain  # a new one, since the last pass's autograd graph may have been freed
    graph.workspace.arena.resize()

    bare_model = model.module if isinstance(model, DistributedDataParallel) else model
    if hasattr(bare_model, "prepare"):
        bare_model.prepare(dict(graph.composition), dict(graph.info))
    if not training:
        model = bare_model  # the wrapper would expect a backward pass, and every group to take part
    with torch.enable_grad():
        energies = owned_energies(model, graph).double()
        (grad_vectors,) = chain.gradient(energies.sum(), [graph.vectors], create_graph=training)

    # Each atom's row is three components of force and six of virial. Those of ghosts are added to their owners'.
    local_rows = PlainGeometry.spread(graph, grad_vectors)
    owned_rows = chain.apply(graph.halo.fold, graph.halo.extend, local_rows)
    forces = owned_rows[:, :3]
    virials = owned_rows[:, 3:]

    # The energy and the virial are summed over the ranks in one collective.
    totals = graph.sum(torch.cat([energies.sum()[None], virials.sum(dim=0)]))
    energy = totals[0]
    virial = totals[1:]
    volume = cell_volume(graph.cell)
    stress = virial / volume if volume > 0 else None

    # A loss on forces alone must still reach the parameters that only shift the energy, or DDP would wait for them.
    return Prediction(energy=energy, energies=chain.tie(energies), forces=chain.tie(forces), stress=stress)
