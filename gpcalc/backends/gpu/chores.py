"""The chores on a GPU.

Those at the two ends of a step, and the repulsion, have kernels. Each of the others is one operation of torch's, which
needs no temporary and does not wait, so it runs as it is defined.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends import chores
from gpcalc.backends.gpu.selfcheck import REALISTIC_DEGREES, checked_code
from gpcalc.backends.gpu.sweeps import Binder, GpuTile, Launch, bind_kernel, kernel_code, run_code
from gpcalc.backends.plan import Action, Tile
from gpcalc.kernels.gpu import geometry
from gpcalc.kernels.gpu.compiler import Generator, load_kernel
from gpcalc.kernels.gpu.repulsion import generate_repel
from gpcalc.kernels.signature import dtype_name


def _one_kernel(generator: Generator, dtype: str, *constants: Hashable) -> Binder:
    return kernel_code(load_kernel(generator, dtype, *constants))


def _select(dtype: str) -> Binder:
    """Count each atom's edges, sum the counts, and put the edges in their places."""
    count = load_kernel(geometry.generate_count_edges, dtype)
    fill = load_kernel(geometry.generate_fill_edges, dtype)

    def bind(tile: GpuTile, **arrays: Tensor) -> list[Launch]:
        prefix_sum = partial(arrays["edge_starts"].cumsum_, 0)
        return [bind_kernel(count, tile, arrays), prefix_sum, bind_kernel(fill, tile, arrays)]

    return Binder(bind)


class _Fused(NamedTuple):
    make: Callable[..., Binder]  # from the dtype and the chore's constants
    typical: str  # the argument whose dtype is the kernel's


_FUSED: dict[chores.Chore, _Fused] = {
    chores.unwrap: _Fused(partial(_one_kernel, geometry.generate_unwrap), "positions"),
    chores.place_sites: _Fused(partial(_one_kernel, geometry.generate_place_sites), "positions"),
    chores.select: _Fused(_select, "vectors"),
    chores.spread: _Fused(partial(_one_kernel, geometry.generate_spread), "vectors"),
    chores.repel: _Fused(partial(_one_kernel, generate_repel), "vectors"),
}


def chore_action(phase: str, chore: chores.Chore, constants: tuple[Hashable, ...], arrays: dict[str, Any]) -> Action:
    def plain(tile: Tile, **tensors: Any) -> None:
        chore(tile, *constants, **tensors)

    if chore not in _FUSED:
        return Action(phase, Binder(lambda tile, **tensors: [partial(plain, tile, **tensors)]), arrays)
    make, typical = _FUSED[chore]
    dtype = dtype_name(arrays[typical].dtype)
    code = checked_code(chore.__name__, (dtype, constants), make(dtype, *constants), plain, partial(_trial, arrays))
    return Action(phase, code, arrays)


def _trial(like: dict[str, Any], code: Any) -> list[Tensor]:
    """Run a chore on made-up arrays with the names and dtypes of `like`, and return them all."""
    device = next(array.device for array in like.values() if isinstance(array, Tensor))
    made_up = _made_up_arrays(REALISTIC_DEGREES)
    tensors = {name: torch.tensor(made_up[name], dtype=array.dtype).to(device) for name, array in like.items()}
    run_code(code, len(REALISTIC_DEGREES), tensors)
    return list(tensors.values())


def _made_up_arrays(degrees: Sequence[int]) -> dict[str, np.ndarray]:
    """A value for each argument that a chore with a kernel has. Each atom is one site."""
    random = np.random.default_rng(0)
    atoms = len(degrees)
    starts = np.cumsum([0, *degrees])
    edges = starts[-1]
    elements = 3
    per_atom = ("given", "reference", "positions", "site_shifts", "site_positions")
    return {
        **{name: random.normal(size=(atoms, 3)) for name in per_atom},
        **{name: random.normal(size=(edges, 3)) for name in ("vectors", "grad_vectors")},
        **{name: random.normal(size=atoms) for name in ("shortest", "scales", "energies")},
        **{name: random.permutation(atoms) for name in ("order", "site_atoms")},
        **{name: random.integers(atoms, size=edges) for name in ("skin_sites", "senders")},
        **{name: random.integers(elements, size=atoms) for name in ("site_numbers", "receiver_numbers")},
        "sender_numbers": random.integers(elements, size=edges),
        "skin_starts": starts,
        "edge_starts": starts,
        "lattice": random.normal(size=(2, 3, 3)),
        "squared_cutoff": np.array([5.0]),  # some candidates are within it, and some are not
        "forces_and_virials": random.normal(size=(atoms, 9)),
        "pairs": random.uniform(1, 2, size=(elements, elements, 3)),
        "screening": random.uniform(0.2, 1, size=(4, 2)),
    }
