"""The input of Quantum ESPRESSO's pw.x, put right for ASE's reader, which knows only explicit cells."""

import io
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
from ase.io.espresso import read_fortran_namelist, units

from gpcalc.errors import InputError

_BOHR = units["Bohr"]  # as that reader has it


def is_input(head: str) -> bool:
    """A run's output may quote its input."""
    return bool(re.search(r"(?im)^\s*&system\b", head)) and "Program PWSCF" not in head


def tidy_lines(lines: Iterable[str]) -> Iterator[str]:
    text = "".join(lines)
    system = {
        key.lower(): value for key, value in read_fortran_namelist(io.StringIO(text))[0].get("system", {}).items()
    }
    if "space_group" in system:
        raise InputError("it gives its atoms by space_group: list all of them, or read pw.x's output")
    if "ibrav" not in system:
        raise InputError("its &SYSTEM has no ibrav, which says how the cell is given")
    if "a" in system and "celldm(1)" not in system:  # older releases of ASE overlook A
        text = re.sub(r"(?i)\bibrav\b", f"celldm(1) = {system['a'] / _BOHR!r}, ibrav", text)
    if not (lattice := system["ibrav"]):
        yield text
        return
    if "celldm(1)" in system:
        b, c, *cosines = (system.get(f"celldm({n})", 0.0) for n in range(2, 7))
    elif "a" in system:
        b, c = (system.get(name, 0.0) / system["a"] for name in "bc")
        names = ("cosbc", "cosac", "cosab") if lattice == 14 else ("cosab", "cosac", "cosbc")
        cosines = [system.get(name, 0.0) for name in names]
    else:
        raise InputError(f"it has ibrav={lattice}, but neither celldm(1) nor A")
    vectors = np.array(_vectors(lattice, b, c, cosines), float)
    if not abs(np.linalg.det(vectors)) > 0:
        raise InputError(f"it lacks a length or an angle that ibrav={lattice} needs")
    yield re.sub(r"(?i)\bibrav\s*=\s*-?\d+", "ibrav = 0", text)
    yield "CELL_PARAMETERS alat\n"
    yield from (f"{x!r} {y!r} {z!r}\n" for x, y, z in vectors.tolist())


def _vectors(lattice: int, b: float, c: float, cosines: list[float]) -> list[list[float]]:
    """In units of a, as pw.x's manual defines them. `cosines` are celldm(4) to celldm(6)."""
    cos, cos_ac, cos_ab = cosines
    sin, h = math.sqrt(1 - cos**2), 0.5
    match lattice:
        case 1:
            return [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        case 2:
            return [[-h, 0, h], [0, h, h], [-h, h, 0]]
        case 3:
            return [[h, h, h], [-h, h, h], [-h, -h, h]]
        case -3:
            return [[-h, h, h], [h, -h, h], [h, h, -h]]
        case 4:
            return [[1, 0, 0], [-h, math.sqrt(3) / 2, 0], [0, 0, c]]
        case 5:
            x, y, z = math.sqrt((1 - cos) / 2), math.sqrt((1 - cos) / 6), math.sqrt((1 + 2 * cos) / 3)
            return [[x, -y, z], [0, 2 * y, z], [-x, -y, z]]
        case 6:
            return [[1, 0, 0], [0, 1, 0], [0, 0, c]]
        case 7:
            return [[h, -h, h * c], [h, h, h * c], [-h, -h, h * c]]
        case 8:
            return [[1, 0, 0], [0, b, 0], [0, 0, c]]
        case 9:
            return [[h, h * b, 0], [-h, h * b, 0], [0, 0, c]]
        case 10:
            return [[h, 0, h * c], [h, h * b, 0], [0, h * b, h * c]]
        case 11:
            return [[h, h * b, h * c], [-h, h * b, h * c], [-h, -h * b, h * c]]
        case 12:
            return [[1, 0, 0], [b * cos, b * sin, 0], [0, 0, c]]
        case -12:
            return [[1, 0, 0], [0, b, 0], [c * cos_ac, 0, c * math.sqrt(1 - cos_ac**2)]]
        case 13:
            return [[h, 0, -h * c], [b * cos, b * sin, 0], [h, 0, h * c]]
        case 14:
            sin_ab = math.sqrt(1 - cos_ab**2)
            y = (cos - cos_ac * cos_ab) / sin_ab
            return [[1, 0, 0], [b * cos_ab, b * sin_ab, 0], [c * cos_ac, c * y, c * math.sqrt(1 - cos_ac**2 - y**2)]]
    raise InputError(f"ibrav={lattice} is not supported: use ibrav=0 with CELL_PARAMETERS, or read pw.x's output")
