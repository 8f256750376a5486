"""The kernel of each chore on the CPU."""

from collections.abc import Hashable
from typing import Any

from gpcalc.backends import chores
from gpcalc.backends.plan import Action
from gpcalc.kernels.cpu import geometry, rows
from gpcalc.kernels.cpu.compiler import Generator, load_kernel
from gpcalc.kernels.cpu.repulsion import generate_repel
from gpcalc.kernels.signature import dtype_name

# With each generator stands the argument whose dtype is the kernel's.
_GENERATORS: dict[chores.Chore, tuple[Generator, str]] = {
    chores.zero: (rows.generate_zero, "target"),
    chores.copy: (rows.generate_copy, "target"),
    chores.add: (rows.generate_add, "target"),
    chores.gather: (rows.generate_gather, "target"),
    chores.scatter_add: (rows.generate_scatter_add, "table"),
    chores.add_energies: (rows.generate_add_energies, "outputs"),
    chores.unwrap: (geometry.generate_unwrap, "positions"),
    chores.place_sites: (geometry.generate_place_sites, "positions"),
    chores.select: (geometry.generate_select_for_plan, "vectors"),
    chores.spread: (geometry.generate_spread, "vectors"),
    chores.repel: (generate_repel, "energies"),
}


def chore_action(phase: str, chore: chores.Chore, constants: tuple[Hashable, ...], arrays: dict[str, Any]) -> Action:
    generator, typical = _GENERATORS[chore]
    if chore is chores.repel:  # it alone has reals of two types
        constants = (*constants, dtype_name(arrays["vectors"].dtype))
    return Action(phase, load_kernel(generator, dtype_name(arrays[typical].dtype), *constants), arrays)
