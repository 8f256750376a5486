"""Decide which element a file means by a symbol, by the number of an atom type, or by an atom's name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import gemmi
from ase import Atoms
from ase.data import chemical_symbols

from gpcalc.errors import InputError

SYMBOLS = frozenset(chemical_symbols[1:])
NO_ELEMENTS = "its atom types have no elements: name those of types 1, 2 and so on with --elements"

_DEUTERIUM_MASS = 2.01410177812  # u
_CHARMM_IONS = {"BAR": "Ba", "CAL": "Ca", "CES": "Cs", "CLA": "Cl", "LIT": "Li", "POT": "K", "RUB": "Rb", "SOD": "Na"}
# Force fields add letters to these, as in CA, NE and HO, which then look like other elements.
_ORGANIC = frozenset("HCNOPS")
_MAY_HAVE_A_SUFFIX = _ORGANIC | {"B", "F"}
_NEVER_ORGANIC = ("Cl", "Cu", "Si")  # these are taken as written, not as a carbon or sulphur with a suffix
_ALSO_ATOM_TYPES = ("Ho", "Os")  # even when written so: a hydroxyl's hydrogen, and a surface's oxygen

_WATER = re.compile(r"SOL|WAT|HOH|DOD|OPC|SPCE?|TIP\w*|T[345]P\w*|HO[45]")
# Force fields' names for protonation states of amino acids, for the caps of a chain, and for nucleotides.
_FORCE_FIELD_RESIDUE = re.compile(
    r"[NC]?(H[IS][DEP]|CY[MX]|ASH|GLH|LYN)|ACE|NME|NMA|ADE|CYT|GUA|THY|URA|[DR][ACGTU][35]?"
)
_VIRTUAL_SITE = re.compile(r"(M|MW|OM|EPW?|LP)\d*")


def symbol(name: str) -> str:
    """Return an element's symbol in its proper case, and refuse anything that is not one."""
    if name.capitalize() not in SYMBOLS:
        raise InputError(f"{name!r} is not an element")
    return name.capitalize()


@dataclass(frozen=True)
class GivenElements:
    """What the user has said with --elements.

    Attributes:
        of_types: The elements of atom types 1, 2 and so on, from plain words such as `Si O`.
        of_names: The elements of atoms' names, which are in capitals, from words such as `CA=C`.
    """

    of_types: list[str]
    of_names: dict[str, str]

    @classmethod
    def parse(cls, words: Sequence[str] | None) -> "GivenElements":
        """Sort the words of --elements into the two kinds."""
        of_types = []
        of_names = {}
        for word in words or ():
            name, _, element = word.rpartition("=")
            if name:
                of_names[name.upper()] = symbol(element)
            else:
                of_types.append(symbol(element))
        return cls(of_types, of_names)

    def of_type(self, number: int) -> str:
        """Return the element of an atom type, which is counted from 1. It is an error if none was given."""
        if not self.of_types:
            raise InputError(NO_ELEMENTS)
        if not 1 <= number <= len(self.of_types):
            raise InputError(f"it has atom type {number}, but --elements names {len(self.of_types)}")
        return self.of_types[number - 1]

    def of_name(self, name: str) -> str | None:
        """Return the element that was given for an atom's name, if any. CA=C covers CA1 and CA2 as well."""
        return self.of_names.get(name.upper()) or self.of_names.get(letters_of(name).upper())


def letters_of(name: str) -> str:
    """Return the first run of letters in an atom's name: Na in Na1 and in Na+, and HB in 1HB."""
    return re.sub(r"[^A-Za-z].*", "", name.lstrip(" 0123456789"))


def is_virtual_site(name: str, residue: str) -> bool:
    """Whether this is one of the massless charges of four- and five-site water."""
    return bool(_WATER.fullmatch(residue.upper()) and _VIRTUAL_SITE.fullmatch(name.upper()))


def _is_biological(residue: str) -> bool:
    """Whether a residue's name, in capitals, is that of water, an amino acid or a nucleotide."""
    if _WATER.fullmatch(residue) or _FORCE_FIELD_RESIDUE.fullmatch(residue):
        return True
    # Force fields mark a chain's ends and protonation states with a fourth letter, as in NALA and LYSH.
    names = [residue[:3], residue[1:]] if len(residue) == 4 else [residue]
    for name in names:
        known = gemmi.find_tabulated_residue(name)
        if known and (known.is_amino_acid() or known.is_nucleic_acid()):
            return True
    return False


def element_of_atom(
    name: str, residue: str, given: GivenElements, *, alone: bool, has_two_letters: bool | None = None
) -> str:
    """Return the element of an atom that has a force field's name.

    The trouble is that CA may be calcium or a protein's α carbon. The rules below go from the surest to the least
    sure, and the first that applies decides.

    Args:
        name: The atom's name.
        residue: The name of its residue.
        given: What the user has said about the elements.
        alone: Whether it is the only atom of its residue, as an ion is.
        has_two_letters: Whether the name's place in its columns says that the symbol has two letters, or None if the
            file does not tell.

    Raises:
        InputError: The name is no element's, or may be either of two.
    """
    letters = letters_of(name)
    short = letters[:1].upper()  # C, for CA
    long = letters[:2].capitalize()  # Ca, for CA
    ion = _CHARMM_IONS.get(letters.upper(), letters.capitalize())

    # An ion is a residue of its own name.
    if ion in SYMBOLS and residue.upper().rstrip("+-") in (letters.upper(), name.upper().rstrip("+-")):
        return ion

    # In proteins, nucleic acids and water, the first letter is the element. Selenium is a usual exception.
    in_biomolecule = _is_biological(residue.upper())
    may_be_organic = short in _ORGANIC and long not in _NEVER_ORGANIC
    if in_biomolecule and may_be_organic and long != "Se" and not has_two_letters:
        return short

    if chosen := given.of_name(name):
        return chosen

    # An atom that is a residue by itself is an ion too, unless it stands for a group, as PO4 and NH4 do.
    if alone and ion in SYMBOLS and not name[-1].isdigit():
        return ion

    # The first two letters are no element, so only the first can be one.
    if len(long) < 2 or long not in SYMBOLS:
        if short in _MAY_HAVE_A_SUFFIX or (short in SYMBOLS and len(letters) == 1):
            return short
        raise InputError(f"the atom name {name!r} names no element: give it as --elements {name}=SYMBOL")

    # The first two letters are an element, and nothing speaks for the first alone.
    if not may_be_organic or in_biomolecule:
        return long

    # Both readings are possible. The spelling, the columns or the length of the name may still decide.
    if letters == long and long not in _ALSO_ATOM_TYPES:
        return long
    if has_two_letters is not None:
        return long if has_two_letters else short
    if len(letters) > 2:
        return short
    raise InputError(
        f"the atom name {name} in the residue {residue} may be either of two elements, {short} or {long}: "
        f"say which with --elements {letters}={short} or {letters}={long}"
    )


def atoms_of(symbols: Sequence[str]) -> Atoms:
    """Return atoms of these elements, with no positions yet. D becomes hydrogen with deuterium's mass."""
    atoms = Atoms(["H" if name == "D" else name for name in symbols])
    if "D" in symbols:
        atoms.set_masses([_DEUTERIUM_MASS if name == "D" else None for name in symbols])
    return atoms
