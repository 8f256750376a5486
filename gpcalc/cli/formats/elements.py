"""Which element a file means by a symbol, a type's number or an atom's name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import gemmi
from ase import Atoms
from ase.data import chemical_symbols

from gpcalc.errors import InputError

SYMBOLS = frozenset(chemical_symbols[1:])
NO_ELEMENTS = "its atom types have no elements: name those of types 1, 2 and so on with --elements"

_DEUTERIUM_MASS = 2.01410177812
_CHARMM_IONS = {"BAR": "Ba", "CAL": "Ca", "CES": "Cs", "CLA": "Cl", "LIT": "Li", "POT": "K", "RUB": "Rb", "SOD": "Na"}
# Force fields add letters to these, as in CA, NE and HO, which then look like other elements.
_ORGANIC = "HCNOPS"
_NEVER_ORGANIC = ("Cl", "Cu", "Si")
_ALSO_ATOM_TYPES = ("Ho", "Os")  # even when written so: a hydroxyl's hydrogen, and a surface's oxygen
_WATER = re.compile(r"SOL|WAT|HOH|DOD|OPC|SPCE?|TIP\w*|T[345]P\w*|HO[45]")
_FORCE_FIELD_RESIDUE = re.compile(
    r"[NC]?(H[IS][DEP]|CY[MX]|ASH|GLH|LYN)|ACE|NME|NMA|ADE|CYT|GUA|THY|URA|[DR][ACGTU][35]?"
)
_VIRTUAL_SITE = re.compile(r"(M|MW|OM|EPW?|LP)\d*")


def symbol(name: str) -> str:
    if name.capitalize() not in SYMBOLS:
        raise InputError(f"{name!r} is not an element")
    return name.capitalize()


@dataclass(frozen=True)
class GivenElements:
    """The words of --elements."""

    of_types: list[str]  # 1, 2 and so on
    of_names: dict[str, str]  # from words such as CA=C

    @classmethod
    def parse(cls, words: Sequence[str] | None) -> "GivenElements":
        parts = [word.rpartition("=") for word in words or ()]
        of_names = {name.upper(): symbol(element) for name, _, element in parts if name}
        return cls([symbol(element) for name, _, element in parts if not name], of_names)

    def of_type(self, number: int) -> str:
        if not self.of_types:
            raise InputError(NO_ELEMENTS)
        if not 1 <= number <= len(self.of_types):
            raise InputError(f"it has atom type {number}, but --elements names {len(self.of_types)}")
        return self.of_types[number - 1]

    def of_name(self, name: str) -> str | None:
        """CA=C covers CA1 and CA2 as well."""
        return self.of_names.get(name.upper()) or self.of_names.get(letters_of(name).upper())


def letters_of(name: str) -> str:
    """Na in Na1 and Na+, and HB in 1HB."""
    return re.sub(r"[^A-Za-z].*", "", name.lstrip(" 0123456789"))


def is_virtual_site(name: str, residue: str) -> bool:
    """The massless charges of four- and five-site water."""
    return bool(_WATER.fullmatch(residue.upper()) and _VIRTUAL_SITE.fullmatch(name.upper()))


def _is_biological(residue: str) -> bool:
    if _WATER.fullmatch(residue) or _FORCE_FIELD_RESIDUE.fullmatch(residue):
        return True
    # Force fields mark a chain's ends and protonation states with a fourth letter, as in NALA and LYSH.
    names = (residue[:3], residue[1:]) if len(residue) == 4 else (residue,)
    return any(
        known and (known.is_amino_acid() or known.is_nucleic_acid())
        for known in map(gemmi.find_tabulated_residue, names)
    )


def element_of_atom(
    name: str, residue: str, given: GivenElements, alone: bool = False, two_letters: bool | None = None
) -> str:
    """From a force field's name for it. It may be `alone` in its residue, and its alignment may say `two_letters`."""
    letters = letters_of(name)
    two, one = letters[:2].capitalize(), letters[:1].upper()
    ion = _CHARMM_IONS.get(letters.upper(), letters.capitalize())
    if ion in SYMBOLS and residue.upper().rstrip("+-") in (letters.upper(), name.upper().rstrip("+-")):
        return ion

    in_biomolecule = _is_biological(residue.upper())
    if in_biomolecule and one and one in _ORGANIC and two not in ("Se", *_NEVER_ORGANIC) and not two_letters:
        return one
    if chosen := given.of_name(name):
        return chosen
    if alone and ion in SYMBOLS and not name[-1].isdigit():  # PO4 and NH4 stand for groups
        return ion

    if len(two) < 2 or two not in SYMBOLS:
        if one not in SYMBOLS or (one not in _ORGANIC and one not in "BF" and len(letters) > 1):
            raise InputError(f"the atom name {name!r} names no element: give it as --elements {name}=SYMBOL")
        return one
    if one not in _ORGANIC or two in _NEVER_ORGANIC or in_biomolecule:
        return two
    if letters == two and two not in _ALSO_ATOM_TYPES:
        return two
    if two_letters is not None or len(letters) > 2:
        return two if two_letters else one
    raise InputError(
        f"the atom name {name} in the residue {residue} may be either of two elements, {one} or {two}: "
        f"say which with --elements {letters}={one} or {letters}={two}"
    )


def atoms_of(symbols: Sequence[str]) -> Atoms:
    """With no positions yet. D is hydrogen with deuterium's mass."""
    atoms = Atoms(["H" if name == "D" else name for name in symbols])
    if "D" in symbols:
        atoms.set_masses([_DEUTERIUM_MASS if name == "D" else None for name in symbols])
    return atoms
