"""What is refused, because LAMMPS would compute it without the model, or with its results of another moment.

LAMMPS calls `fix external` only where it applies all fixes' forces. Whatever asks the pair style instead gets nothing.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ase.data import atomic_masses, atomic_numbers

from gpcalc.coupling import syntax
from gpcalc.coupling.inventory import Inventory, plain_style
from gpcalc.coupling.potential import FIX, STOPPING_FIX, UNITS_PER_EV
from gpcalc.errors import InputError, warn

_OLDEST_LAMMPS = 20250722

_STALE = "it would judge its trial moves without calling the model"
_NO_DERIVATIVE = "it would displace the atoms without calling the model"
_PAIRS_ONLY = "it asks the pair style for energies or forces, and would get none of the model's"
_NO_FLUX = "per-atom virials give the wrong heat flux for message passing; gpcalc md --heat-flux has the exact one"

_REFUSED = {
    "fix": {
        "sgcmc": f"{_STALE}; fix atom/swap works, also with semi-grand",
        "bond/swap": _STALE,
        "hmc": "after a rejected move, LAMMPS would keep the model's energy of that move",
        "charge/regulation": "it changes per-atom charges, which the model does not read",
        **dict.fromkeys(["numdiff", "numdiff/virial"], _NO_DERIVATIVE),
        **dict.fromkeys(["nve/spin", "pair"], _PAIRS_ONLY),
    },
    "compute": {
        "born/matrix": _NO_DERIVATIVE,
        "centroid/stress/atom": "fix external carries only symmetric virials; compute stress/atom works",
        **dict.fromkeys(["heat/flux", "heat/flux/tally", "heat/flux/virial/tally"], _NO_FLUX),
        **dict.fromkeys(["fabric", "fep", "fep/ta", "group/group", "hma", "pair", "pair/local", "ti"], _PAIRS_ONLY),
        **dict.fromkeys(["force/tally", "pe/mol/tally", "pe/tally", "stress/tally"], _PAIRS_ONLY),
        **dict.fromkeys(["stress/mop", "stress/mop/profile", "stress/cartesian", "stress/spherical"], _PAIRS_ONLY),
        **dict.fromkeys(["stress/cylinder", "pressure/cylinder"], _PAIRS_ONLY),
    },
}
_WITH_CHOSEN_TERMS = ("pe", "pe/atom", "pressure", "stress/atom")  # computes whose keywords choose what they add up

# LAMMPS calls fixes in the order of their definition. These neither read nor change what the model gives, while LAMMPS
# applies forces or sets up a run. So they may come before its fix, and so may LAMMPS's own, whose styles are capitals.
_MAY_COME_FIRST = {
    *["nve", "nve/limit", "nvt", "langevin", "viscous", "momentum", "recenter"],
    *["temp/berendsen", "temp/csld", "temp/csvr", "temp/rescale"],
    *["box/relax", "deform", "deposit", "evaporate", "property/atom"],
    *["gravity", "indent", "spring", "spring/self"],
    *["wall/harmonic", "wall/lj93", "wall/lj126", "wall/reflect", "wall/region"],
}

# LAMMPS itself runs the commands of `run ... every`, so these would take effect unseen.
_NOT_WITHIN_A_RUN = re.compile(
    r"""(?:^|["'])\s*(clear|include|jump|minimize|replicate|run_style|\w+_style(?<!thermo_style))\b"""
)

_MASS_TOLERANCE = 0.1  # as a share of the element's mass; it allows for common isotopes
_HEAVIEST_HYDROGEN = 4.1  # u; tritium, or a hydrogen with repartitioned mass


def check_instance(lammps: Any) -> None:
    """Refuse a LAMMPS that is too old, or that holds only a part of the atoms."""
    if lammps.version() < _OLDEST_LAMMPS:
        raise InputError(f"gpcalc needs LAMMPS of 22 Jul 2025 or later, but this is {lammps.version()}")
    tasks = lammps.extract_setting("universe_size")
    if tasks > 1:
        raise InputError(
            f"LAMMPS runs on {tasks} MPI tasks, but gpcalc needs it on one, and divides the atoms itself: "
            'start it without mpirun, or use the launcher "attach"'
        )


def check_box(lammps: Any, elements: Sequence[str]) -> None:
    """Refuse the settings that are fixed once there is a box."""
    units = lammps.extract_global("units")
    if units not in UNITS_PER_EV:
        raise InputError(f"gpcalc needs units metal or units real, but LAMMPS has units {units}")
    if lammps.extract_setting("dimension") != 3:
        raise InputError("gpcalc refuses dimension 2: for a sheet, keep three dimensions and use boundary p p f")
    types = lammps.extract_setting("ntypes")
    if types != len(elements):
        raise InputError(f"give one element for each atom type: LAMMPS has {types}, for {' '.join(elements)}")


def check_command(words: Sequence[str]) -> None:
    """Refuse a command before LAMMPS sees it."""
    match words:
        case ["fix" | "fix_modify" | "unfix", name, *_] if name in (FIX, STOPPING_FIX):
            raise InputError(f"the fix {name} is gpcalc's own, and cannot be changed or removed")
        case ["fix" | "compute" as kind, _, _, style, *keywords]:
            _check_style(kind, plain_style(style))
            if kind == "compute" and style in _WITH_CHOSEN_TERMS:
                _check_terms(style, keywords)
        case ["neigh_modify", *keywords] if "include" in keywords or _excludes_pairs(keywords):
            raise InputError("gpcalc refuses neigh_modify exclude and include: the model sees all atoms together")
        case ["partition", *_]:
            raise InputError("gpcalc refuses the command partition: leave it out, as there is one partition")
        case ["run", *keywords] if "every" in keywords:
            for line in keywords[keywords.index("every") + 2 :]:
                if found := _NOT_WITHIN_A_RUN.search(line):
                    raise InputError(f"gpcalc refuses {found[1]} within run ... every: write a loop with jump")
                inner = syntax.split(line)
                check_command(inner)
                if lacks_full_energy(inner):
                    raise InputError(f"fix {inner[3]} needs full_energy within run ... every")
        case ["variable" | "thermo_style", *rest] if found := re.search(r"\be(pair|vdwl)\b", " ".join(rest[1:])):
            warn(f"{found[0]} does not include the model's energy: pe does, and f_{FIX} is the model's alone")


def lacks_full_energy(words: Sequence[str]) -> bool:
    """Say whether a command is a Monte Carlo fix that would add up pairs, and not ask for the whole energy."""
    is_such_a_fix = len(words) > 3 and words[0] == "fix" and words[3] in ("gcmc", "widom")
    return is_such_a_fix and "full_energy" not in words


def check_inventory(lammps: Any, inventory: Inventory) -> None:
    """Refuse what LAMMPS holds, which may be older than the attachment."""
    if lammps.extract_global("respa_levels"):
        raise InputError("gpcalc refuses run_style respa: it never calls fix external")
    for style in inventory.computes.values():
        _check_style("compute", style)
    for style in inventory.fixes.values():
        _check_style("fix", style)
    for name, style in inventory.fixes.items():
        if name == FIX:
            break
        if style not in _MAY_COME_FIRST and not style[0].isupper():
            raise InputError(
                f"fix {name} ({style}) would act before the model has given its forces: "
                "define it after attach_lammps, and after any replicate"
            )


def warn_of_masses(lammps: Any, elements: Sequence[str]) -> None:
    """Warn if a type's mass is not that of its element, as when the elements are in the wrong order."""
    masses = lammps.numpy.extract_atom("mass")
    if masses is None:  # each atom has its own
        return
    for number, symbol in enumerate(elements, start=1):
        usual = atomic_masses[atomic_numbers[symbol]]
        is_hydrogen = symbol == "H" and masses[number] < _HEAVIEST_HYDROGEN
        is_set = masses[number] > 0
        if is_set and not is_hydrogen and abs(masses[number] - usual) > _MASS_TOLERANCE * usual:
            warn(
                f"atom type {number} has the mass {masses[number]:g}, but its element {symbol} has {usual:g}: "
                "are the elements in the order of the types?"
            )


def _check_style(kind: str, style: str) -> None:
    if style in _REFUSED[kind]:
        raise InputError(f"gpcalc refuses {kind} {style}: {_REFUSED[kind][style]}")


def _check_terms(style: str, keywords: Sequence[str]) -> None:
    if "pair" in keywords and "fix" not in keywords and "virial" not in keywords:
        raise InputError(f"compute {style} with the keyword pair would leave out the model: add the keyword fix")


def _excludes_pairs(keywords: Sequence[str]) -> bool:
    return any(word == "exclude" and kind != "none" for word, kind in itertools.pairwise(keywords))
