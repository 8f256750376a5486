"""The input of Quantum ESPRESSO's pw.x, corrected for ASE's reader, which knows only cells that are written out.

The namelist &SYSTEM may instead name a Bravais lattice by the number `ibrav`, and give its lengths and angles either
as `celldm(1)` to `celldm(6)`, or as `A`, `B`, `C`, `cosAB`, `cosAC` and `cosBC`.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from ase.io.espresso import read_fortran_namelist, units

from gpcalc.errors import InputError

_BOHR = units["Bohr"]  # Å, as ASE's reader has it
_TRICLINIC = 14


class _Shape(NamedTuple):
    """`celldm(2)` to `celldm(6)`. Those that the file does not give are zero."""

    b: float  # the second length, in units of the first
    c: float  # the third length, in units of the first
    cos: float  # of the lattice's only free angle; in a triclinic one, of the angle between b and c
    cos_ac: float
    cos_ab: float


def is_input(start: str) -> bool:
    """Whether a file that starts so is an input of pw.x, and not an output that quotes one."""
    return bool(re.search(r"(?im)^\s*&system\b", start)) and "Program PWSCF" not in start


def tidy_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield the text of an equivalent input with `ibrav = 0`, and the cell's vectors at its end."""
    text = "".join(lines)
    namelists, _ = read_fortran_namelist(io.StringIO(text))
    system = {key.lower(): value for key, value in namelists.get("system", {}).items()}
    if "space_group" in system:
        raise InputError("it gives its atoms by space_group: list all of them, or read pw.x's output")
    if "ibrav" not in system:
        raise InputError("its &SYSTEM has no ibrav, which says how the cell is given")
    if "a" in system and "celldm(1)" not in system:  # older releases of ASE overlook A
        text = re.sub(r"(?i)\bibrav\b", f"celldm(1) = {system['a'] / _BOHR!r}, ibrav", text)

    lattice = system["ibrav"]
    if not lattice:
        yield text
        return
    vectors = np.array(_vectors(lattice, _shape(system)), float)
    if not abs(np.linalg.det(vectors)) > 0:
        raise InputError(f"it lacks a length or an angle that ibrav={lattice} needs")
    yield re.sub(r"(?i)\bibrav\s*=\s*-?\d+", "ibrav = 0", text)
    yield "CELL_PARAMETERS alat\n"
    for x, y, z in vectors.tolist():
        yield f"{x!r} {y!r} {z!r}\n"


def _shape(system: dict[str, Any]) -> _Shape:
    """Read the shape of the cell from &SYSTEM, in either of its two notations."""
    if "celldm(1)" in system:
        return _Shape._make(system.get(f"celldm({number})", 0.0) for number in range(2, 7))
    if "a" not in system:
        raise InputError(f"it has ibrav={system['ibrav']}, but neither celldm(1) nor A")
    return _Shape(
        b=system.get("b", 0.0) / system["a"],
        c=system.get("c", 0.0) / system["a"],
        cos=system.get("cosbc" if system["ibrav"] == _TRICLINIC else "cosab", 0.0),
        cos_ac=system.get("cosac", 0.0),
        cos_ab=system.get("cosab", 0.0),
    )


def _vectors(lattice: int, shape: _Shape) -> list[list[float]]:
    """Return the three cell vectors in units of the first length, as the manual of pw.x defines them."""
    b = shape.b
    c = shape.c
    cos = shape.cos
    sin = math.sqrt(1 - cos**2)
    match lattice:
        case 1:  # simple cubic
            return [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        case 2:  # face-centred cubic
            return [[-0.5, 0, 0.5], [0, 0.5, 0.5], [-0.5, 0.5, 0]]
        case 3:  # body-centred cubic
            return [[0.5, 0.5, 0.5], [-0.5, 0.5, 0.5], [-0.5, -0.5, 0.5]]
        case -3:  # the same, with more symmetric axes
            return [[-0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.5, 0.5, -0.5]]
        case 4:  # hexagonal
            return [[1, 0, 0], [-0.5, math.sqrt(3) / 2, 0], [0, 0, c]]
        case 5:  # rhombohedral, with its threefold axis along z
            x = math.sqrt((1 - cos) / 2)
            y = math.sqrt((1 - cos) / 6)
            z = math.sqrt((1 + 2 * cos) / 3)
            return [[x, -y, z], [0, 2 * y, z], [-x, -y, z]]
        case 6:  # simple tetragonal
            return [[1, 0, 0], [0, 1, 0], [0, 0, c]]
        case 7:  # body-centred tetragonal
            return [[0.5, -0.5, c / 2], [0.5, 0.5, c / 2], [-0.5, -0.5, c / 2]]
        case 8:  # simple orthorhombic
            return [[1, 0, 0], [0, b, 0], [0, 0, c]]
        case 9:  # base-centred orthorhombic
            return [[0.5, b / 2, 0], [-0.5, b / 2, 0], [0, 0, c]]
        case 10:  # face-centred orthorhombic
            return [[0.5, 0, c / 2], [0.5, b / 2, 0], [0, b / 2, c / 2]]
        case 11:  # body-centred orthorhombic
            return [[0.5, b / 2, c / 2], [-0.5, b / 2, c / 2], [-0.5, -b / 2, c / 2]]
        case 12:  # simple monoclinic, with the unique axis c
            return [[1, 0, 0], [b * cos, b * sin, 0], [0, 0, c]]
        case -12:  # simple monoclinic, with the unique axis b
            return [[1, 0, 0], [0, b, 0], [c * shape.cos_ac, 0, c * math.sqrt(1 - shape.cos_ac**2)]]
        case 13:  # base-centred monoclinic
            return [[0.5, 0, -c / 2], [b * cos, b * sin, 0], [0.5, 0, c / 2]]
        case 14:  # triclinic
            sin_ab = math.sqrt(1 - shape.cos_ab**2)
            y = (cos - shape.cos_ac * shape.cos_ab) / sin_ab
            z = math.sqrt(1 - shape.cos_ac**2 - y**2)
            return [[1, 0, 0], [b * shape.cos_ab, b * sin_ab, 0], [c * shape.cos_ac, c * y, c * z]]
    raise InputError(f"ibrav={lattice} is not supported: use ibrav=0 with CELL_PARAMETERS, or read pw.x's output")
