"""The Hessian job: compute the Hessian, or its products with vectors.

The ranks only ever multiply the Hessian by directions. The whole matrix is its product with each unit vector.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError, ModelError
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import merge, rebuild, step
from gpcalc.protocol.messages import HessianProducts

_BATCH = 48  # directions in one request: they share a forward pass, and are all that a failed rank loses
_BYTES_PER_ENTRY = np.dtype(np.float64).itemsize
_COPIES_OF_MATRIX = 2  # at the driver's peak: the batches' rows, and the matrix that they are joined into
_COPIES_OF_VECTORS = 3  # the vectors in float64, the batches' products, and the array that they are joined into


def matrix(engine: Engine, structure: Structure, indices: ArrayLike | None) -> np.ndarray:
    """Return the Hessian's rows and columns for the atoms `indices`, or for all: [3 atoms, 3 atoms], in eV/Å²."""
    atom_count = len(structure.numbers)
    chosen = np.arange(atom_count) if indices is None else _checked_indices(np.asarray(indices), atom_count)
    coordinates = (3 * chosen[:, None] + np.arange(3)).ravel()  # coordinate 3 i + a is axis a of atom i
    size = len(coordinates)

    batches = (_unit_vectors(coordinates[start : start + _BATCH], atom_count) for start in range(0, size, _BATCH))
    result_bytes = _COPIES_OF_MATRIX * _BYTES_PER_ENTRY * size**2
    blocks = [np.empty((0, size))]  # of rows; this one gives the shape when no atom is chosen
    with engine.lock:
        for batch_products in _multiply(engine, structure, batches, result_bytes):
            blocks.append(batch_products[chosen].swapaxes(0, 1).reshape(-1, size))
    hessian = np.concatenate(blocks)
    del blocks  # the next line makes a copy of its own
    hessian += hessian.T  # the two halves differ by rounding
    hessian /= 2
    return hessian


def products(engine: Engine, structure: Structure, vectors: ArrayLike) -> np.ndarray:
    """Return the Hessian times each of the `vectors`, which are [..., atoms, 3] or [..., 3 atoms], in their shape."""
    atom_count = len(structure.numbers)
    given = np.asarray(vectors)
    _check_vectors(given, atom_count)
    if given.size == 0:
        return np.zeros(given.shape)

    directions = given.astype(np.float64).reshape(-1, atom_count, 3).swapaxes(0, 1)  # [atoms, directions, 3]
    batches = (directions[:, start : start + _BATCH] for start in range(0, directions.shape[1], _BATCH))
    with engine.lock:
        parts = list(_multiply(engine, structure, batches, result_bytes=_COPIES_OF_VECTORS * directions.nbytes))
    joined = np.concatenate(parts, axis=1)
    del parts  # the next line may make a copy
    return joined.swapaxes(0, 1).reshape(given.shape)


def _multiply(
    engine: Engine, structure: Structure, batches: Iterable[np.ndarray], result_bytes: int
) -> Iterator[np.ndarray]:
    """Yield the Hessian times each batch of [atoms, directions, 3]. The caller holds the engine's lock.

    `result_bytes` is the memory that the caller will need for the results, which the budget must allow for.
    """
    evaluation = step.run(engine, structure)  # it checks the structure, and gives the sizes that the budget needs
    engine.run(lambda client: client.budget.check_hessian(evaluation.sizes(), result_bytes))
    for batch in batches:
        batch_products = engine.run(partial(_attempt, layout=evaluation.layout, structure=structure, batch=batch))
        if not np.isfinite(batch_products).all():
            raise ModelError(f"{engine.source.name} gave second derivatives that are not finite")
        yield batch_products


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


def _unit_vectors(coordinates: np.ndarray, atom_count: int) -> np.ndarray:
    """Return one direction for each coordinate, which moves that coordinate alone: [atoms, directions, 3]."""
    atoms, axes = np.divmod(coordinates, 3)
    batch = np.zeros((atom_count, len(coordinates), 3))
    batch[atoms, np.arange(len(coordinates)), axes] = 1
    return batch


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
