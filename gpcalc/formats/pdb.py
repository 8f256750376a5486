"""The Protein Data Bank's format. gemmi parses it, once its columns are checked and every atom has its element.

An ATOM or HETATM line has fixed columns, which are counted from 0 here:

    12-15  the atom's name
    17-20  the residue's name
    21-26  the chain, and the residue's number in it
    30-53  x, y and z in Å, in eight columns each
    76-77  the element, which many programs leave out
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import gemmi
import numpy as np
from ase import Atoms

from gpcalc.errors import InputError, warn
from gpcalc.formats.elements import SYMBOLS, GivenElements, atoms_of, element_of_atom, is_virtual_site
from gpcalc.formats.symmetry import Collision, expanded, groups_named, suits

_ATOM_NAME = slice(12, 16)
_RESIDUE_NAME = slice(17, 21)
_RESIDUE = slice(17, 27)  # its name, chain and number together
_ELEMENT = slice(76, 78)
# Each number lies between two neighbouring bounds.
_POSITION_BOUNDS = (30, 38, 46, 54)
_CELL_BOUNDS = (6, 15, 24, 33, 40, 47, 54)  # three lengths and three angles, in the CRYST1 line

_NUMBER = re.compile(r" *[-+]?\d*\.\d+ *")
# A record whose name is in lower case, or has stray characters before it. gemmi would skip its line.
_MISPLACED_RECORD = re.compile(r"(?i)(?![A-Z]{3}|#).{0,8}(ATOM|HETATM|CRYST1)|(ATOM|HETATM|CRYST1)")
_TYPED_CELL = re.compile(r"CRYST1(?P<numbers>(?:\s+\d+\.?\d*){6}) *(?P<group>.{0,11}?)(?:  .*)?\s*")
_FULL_OCCUPANCY = 0.95  # or more; the share of a site on a special position is rounded to two decimals
_WHOLE_CELL = "If the file already holds the whole cell, write P 1 in its CRYST1 line"


def frames(lines: Iterable[str], given: GivenElements) -> Iterator[Atoms]:
    """Yield every frame. gemmi gets them one by one, since it has one cell for a file and a trajectory has many."""
    header: dict[str, str] = {}  # the latest line of each record that concerns the cell
    rows: list[str] = []
    for line in lines:
        if line.startswith(("ATOM", "HETATM")):
            rows.append(line)
        elif line.startswith(("CRYST1", "SCALE")):
            header[line[:6]] = line
        elif line.startswith("MTRIX"):  # there may be several matrices, which are numbered after the record's name
            header[line[:10]] = line
        elif line.startswith(("END", "MODEL")) and rows:
            yield from _frame(header.values(), rows, given)
            rows = []
        elif _MISPLACED_RECORD.match(line):
            raise InputError(f"the line {line.rstrip()[:40]!r} must begin with its record's name, in capitals")
    if rows:
        yield from _frame(header.values(), rows, given)


def _frame(header: Iterable[str], all_rows: list[str], given: GivenElements) -> Iterator[Atoms]:
    """Yield the structure that gemmi makes of one frame's lines."""
    rows = [row for row in all_rows if not is_virtual_site(row[_ATOM_NAME].strip(), row[_RESIDUE_NAME].strip())]
    if len(rows) < len(all_rows):
        warn(f"{len(all_rows) - len(rows):,} virtual sites of water are left out, since they are not atoms")
    lines = [_aligned_cell(line) if line.startswith("CRYST1") else line for line in header]
    lines += _with_elements(rows, given)
    try:
        structure = gemmi.read_pdb_string("".join(lines).encode("ascii", "replace"))
    except RuntimeError as error:
        raise InputError(str(error)) from error
    yield from models_of(structure)


def _with_elements(rows: list[str], given: GivenElements) -> Iterator[str]:
    """Check the atoms' lines, and yield them with the element's columns filled in."""
    # By the format's rule " CA " is an α carbon and "CA  " is calcium. Some programs start every name on the left.
    keeps_the_rule = any(row[_ATOM_NAME].startswith(" ") for row in rows)
    residue_sizes = Counter(row[_RESIDUE] for row in rows)

    @cache
    def element_by_name(padded_name: str, residue: str, *, alone: bool) -> str:
        has_two_letters = _has_two_letters(padded_name) if keeps_the_rule else None
        return element_of_atom(padded_name.strip(), residue, given, alone=alone, has_two_letters=has_two_letters)

    for row in rows:
        if not _has_numbers(row, _POSITION_BOUNDS):
            raise InputError(f"the line {row.strip()[:60]!r} does not have its numbers in PDB's fixed columns")
        element = row[_ELEMENT].strip().capitalize()
        if element not in SYMBOLS and element != "D":
            alone = residue_sizes[row[_RESIDUE]] == 1
            element = element_by_name(row[_ATOM_NAME], row[_RESIDUE_NAME].strip(), alone=alone)
        before_element = row.rstrip()[: _ELEMENT.start].ljust(_ELEMENT.start)
        yield f"{before_element}{element.upper():>2}\n"


def _has_two_letters(padded_name: str) -> bool | None:
    """Whether the place of a name in its four columns means a symbol of two letters, or None if it means nothing."""
    if padded_name[1] == " ":
        return None
    is_long_hydrogen = padded_name[0] == "H" and padded_name[3] != " "  # HG11 needs all four columns
    return padded_name[0].isalpha() and not is_long_hydrogen


def _aligned_cell(line: str) -> str:
    """Return a CRYST1 line with its numbers in their columns. People type this line by hand, and miss them."""
    if _has_numbers(line, _CELL_BOUNDS):
        return line
    found = _TYPED_CELL.fullmatch(line)
    if not found:
        raise InputError(f"the line {line.strip()[:60]!r} does not give three lengths and three angles")
    numbers = [float(word) for word in found["numbers"].split()]
    lengths = "".join(f"{length:9.3f}" for length in numbers[:3])
    angles = "".join(f"{angle:7.2f}" for angle in numbers[3:])
    return f"CRYST1{lengths}{angles} {found['group']}\n"


def _has_numbers(line: str, bounds: Iterable[int]) -> bool:
    """Whether each field holds exactly one number. gemmi takes what it can from a field, or else zero."""
    return all(_NUMBER.fullmatch(line[start:stop]) for start, stop in itertools.pairwise(bounds))


def models_of(structure: gemmi.Structure) -> Iterator[Atoms]:
    """Yield each model of a PDB or mmCIF structure, with all the atoms of its cell. A cell of 1 Å stands for none."""
    has_copies = any(not operation.given for operation in structure.ncs)  # MTRIX lines, for chains that are left out
    if has_copies:
        structure.expand_ncs(gemmi.HowToNameCopiedChain.AddNumber)
    for model in structure:
        places = _one_conformer(model)
        serials = {place.atom.serial for place in places}
        if len(serials) == len(places) and not has_copies:
            places.sort(key=lambda place: place.atom.serial)  # gemmi gathers each residue's atoms; this undoes it
        atoms = _sites(places)
        # The conformer that was chosen counts as whole.
        occupancies = np.where([place.atom.has_altloc() for place in places], 1, atoms.arrays["occupancy"])
        if structure.cell.is_crystal() and structure.cell.volume > 0:
            atoms.cell = np.transpose(structure.cell.orth.mat.tolist())
            atoms.pbc = True
            atoms.positions -= structure.cell.orth.vec.tolist()
            atoms, occupancies = _whole_cell(atoms, occupancies, structure)
        # This is no error, since programs for dynamics write 0 there, or any number that they want to plot.
        if partial := np.count_nonzero((occupancies > 0) & (occupancies < _FULL_OCCUPANCY)):
            warn(f"{partial:,} sites have an occupancy below 1, and are taken as whole atoms")
        yield atoms


def _sites(places: list[gemmi.CRA]) -> Atoms:
    """Turn gemmi's atoms, each with its chain and residue, into ASE's, with the arrays that ASE's own reader gives."""
    sites = atoms_of([place.atom.element.name for place in places])
    sites.positions = [place.atom.pos.tolist() for place in places]
    sites.arrays |= {
        "occupancy": np.round([place.atom.occ for place in places], 4),  # gemmi keeps these in single precision
        "bfactor": np.round([place.atom.b_iso for place in places], 4),
        "residuenames": np.array([place.residue.name for place in places]),
        "atomtypes": np.array([place.atom.name for place in places]),
        "residuenumbers": np.array([place.residue.seqid.num or 0 for place in places]),
    }
    return sites


def _residue_of(place: gemmi.CRA) -> tuple[str, str]:
    return place.chain.name, str(place.residue.seqid)


def _one_conformer(model: gemmi.Model) -> list[gemmi.CRA]:
    """Return a model's atoms. Of a residue's alternate locations, only the one with the largest occupancy is kept."""
    places = list(model.all())
    occupancies: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)  # by residue, and the location's letter
    for place in places:
        if place.atom.has_altloc():
            occupancies[_residue_of(place)].setdefault(place.atom.altloc, place.atom.occ)
    if all(len(of_letters) == 1 for of_letters in occupancies.values()):
        return places

    warn(f"it has alternate locations in {len(occupancies):,} of its residues; of each, the most occupied is taken")
    best = {residue: max(of_letters, key=of_letters.__getitem__) for residue, of_letters in occupancies.items()}
    return [place for place in places if not place.atom.has_altloc() or place.atom.altloc == best[_residue_of(place)]]


def _whole_cell(sites: Atoms, occupancies: np.ndarray, structure: gemmi.Structure) -> tuple[Atoms, np.ndarray]:
    """Return all the atoms that the space group makes of the sites, and the true occupancy of each site.

    Where n images of a site coincide, the format writes 1/n of its true occupancy.
    """
    name = structure.spacegroup_hm.strip() or "P 1"
    groups = groups_named(name, structure.cell)
    if not groups:
        raise InputError(f"its space group {name!r} is unknown. {_WHOLE_CELL}")
    if not suits(groups[0], structure.cell):
        raise InputError(f"its space group {name!r} does not suit its cell. {_WHOLE_CELL}")
    if len(groups) > 1:
        choices = " or ".join(group.xhm().replace(" ", "") for group in groups)
        raise InputError(f"its space group {name!r} leaves the origin choice open: write {choices}. {_WHOLE_CELL}")
    operations = groups[0].operations()
    try:
        expansion = expanded(sites, operations)
    except Collision as error:
        raise InputError(f"with the space group {name!r}, {error}. {_WHOLE_CELL}") from None
    return expansion.atoms, occupancies * len(operations) / np.maximum(expansion.multiplicities, 1)
