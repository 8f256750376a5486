"""The Hessian job: compute the Hessian, or its products with vectors.

The ranks only ever multiply the Hessian by directions. A column of the matrix is its product with a unit vector, and
columns that share no row come from one product with the sum of their unit vectors.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from gpcalc.domain.columns import SharedColumns
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure, check_geometry
from gpcalc.errors import InputError, ModelError
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import merge, rebuild, step
from gpcalc.pool.planner import Planner
from gpcalc.protocol.messages import HessianProducts, Neighbours
from gpcalc.runtime.bars import with_bar_if_slow

# A request's directions are all that a failed rank loses. Under autograd they also share a forward pass.
_MOST_DIRECTIONS = 48
_ATOMS_TIMES_DIRECTIONS = 2000  # in a request, so that progress shows every second or so
_BYTES_PER_ENTRY = np.dtype(np.float64).itemsize
_COPIES_OF_MATRIX = 2  # at the driver's peak: the matrix, and its transpose
_COPIES_OF_VECTORS = 2  # the vectors in float64, and their products


def matrix(engine: Engine, planner: Planner, structure: Structure, indices: ArrayLike | None) -> np.ndarray:
    """Return the Hessian's rows and columns for the atoms `indices`, or for all: [3 atoms, 3 atoms], in eV/Å²."""
    atom_count = len(structure.numbers)
    chosen = np.arange(atom_count) if indices is None else _checked_indices(np.asarray(indices), atom_count)
    size = 3 * len(chosen)
    with engine.lock:
        layout = _layout(engine, planner, structure, result_bytes=_COPIES_OF_MATRIX * _BYTES_PER_ENTRY * size**2)
        columns = engine.run(partial(_share_columns, layout=layout, structure=structure, chosen=chosen))

        def direction(index: int) -> np.ndarray:
            group, axis = divmod(index, 3)
            moved = np.zeros((atom_count, 3))
            moved[chosen[columns.groups[group]], axis] = 1
            return moved

        hessian = np.zeros((size, size))  # coordinate 3 i + a is axis a of the chosen atom i
        for index, product in enumerate(_multiply(engine, layout, structure, direction, 3 * len(columns.groups))):
            group, axis = divmod(index, 3)
            for place in columns.groups[group]:
                hessian[3 * place + axis] = np.where(columns.reached_by(place)[:, None], product[chosen], 0).ravel()
    hessian += hessian.T  # the two halves differ by rounding
    hessian /= 2
    return hessian


def products(engine: Engine, planner: Planner, structure: Structure, vectors: ArrayLike) -> np.ndarray:
    """Return the Hessian times each of the `vectors`, which are [..., atoms, 3] or [..., 3 atoms], in their shape."""
    atom_count = len(structure.numbers)
    given = np.asarray(vectors)
    _check_vectors(given, atom_count)
    if given.size == 0:
        return np.zeros(given.shape)

    directions = given.astype(np.float64).reshape(-1, atom_count, 3)
    with engine.lock:
        layout = _layout(engine, planner, structure, result_bytes=_COPIES_OF_VECTORS * directions.nbytes)
        found = np.empty(directions.shape)
        for index, product in enumerate(_multiply(engine, layout, structure, directions.__getitem__, len(directions))):
            found[index] = product
    return found.reshape(given.shape)


def _layout(engine: Engine, planner: Planner, structure: Structure, result_bytes: int) -> Layout:
    """Return a layout that holds for the structure, once it is known that the products and their results will fit."""
    check_geometry(structure)
    # A step checks a new structure, and teaches the planner its layout.
    layout = planner.reusable_layout(structure, engine.start().cutoff) or step.run(engine, planner, structure).layout

    def check_room(client: Client) -> None:
        rebuild.run(client, layout)
        client.budget.check_hessian(result_bytes)

    engine.run(check_room)
    return layout


def _share_columns(client: Client, layout: Layout, structure: Structure, chosen: np.ndarray) -> SharedColumns:
    """Two atoms act on each other if one atom's energy depends on both, so they may be twice the hops apart."""
    hops = client.ready.hops
    if hops is None or len(chosen) < 2:
        return SharedColumns(chosen, len(structure.numbers), edges=None, reach=0)
    rebuild.run(client, layout)
    requests = [Neighbours(structure.positions.take(ids, axis=0), structure.cell) for ids in layout.owned]
    edges = np.concatenate([reply.body for reply in client.ask(requests, timed=False)], axis=1)
    return SharedColumns(chosen, len(structure.numbers), edges, reach=2 * hops)


def _multiply(
    engine: Engine, layout: Layout, structure: Structure, direction: Callable[[int], np.ndarray], count: int
) -> Iterator[np.ndarray]:
    """Yield the Hessian times `direction(0)`, `direction(1)` and so on. The caller holds the engine's lock."""
    at_once = min(_ATOMS_TIMES_DIRECTIONS // max(len(structure.numbers), 1) + 1, _MOST_DIRECTIONS)
    for indices in with_bar_if_slow(count, at_once, "Hessian", "product"):
        batch = np.stack([direction(index) for index in indices], axis=1)
        found = engine.run(partial(_attempt, layout=layout, structure=structure, batch=batch))
        if not np.isfinite(found).all():
            raise ModelError(f"{engine.source.name} gave second derivatives that are not finite")
        yield from found.swapaxes(0, 1)


def _attempt(client: Client, layout: Layout, structure: Structure, batch: np.ndarray) -> np.ndarray:
    """Send each rank its atoms' rows of one batch, and put the replies in the caller's order."""
    rebuild.run(client, layout)  # the pool may be a replacement
    info = client.declared_info(structure.info)
    merge.run(client, layout.composition, info)
    requests = [
        HessianProducts(structure.positions.take(ids, axis=0), structure.cell, info, directions=batch[ids])
        for ids in layout.owned
    ]
    replies = client.ask(requests, timed=False)
    return layout.to_caller_order([reply.body for reply in replies])


def _checked_indices(indices: np.ndarray, atom_count: int) -> np.ndarray:
    """Return the indices of atoms, with negative ones counted from the end."""
    are_integers = indices.ndim == 1 and (indices.dtype.kind in "iu" or indices.size == 0)
    if not are_integers or ((indices < -atom_count) | (indices >= atom_count)).any():
        raise InputError(f"indices must be a list of indices of the {atom_count} atoms, but are {indices!s:.80}")
    return np.arange(atom_count)[indices.astype(np.int64)]


def _check_vectors(vectors: np.ndarray, atom_count: int) -> None:
    shape_fits = vectors.shape[-2:] == (atom_count, 3) or vectors.shape[-1:] == (3 * atom_count,)
    if not shape_fits or vectors.dtype.kind not in "iuf":
        shapes = f"[..., {atom_count}, 3] or [..., {3 * atom_count}]"
        raise InputError(f"vectors must be real, of shape {shapes}, but are {vectors.dtype} of shape {vectors.shape}")
    if not np.isfinite(vectors).all():
        raise InputError("vectors must be finite, but hold NaN or infinity")
