"""PDB, which gemmi parses."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import gemmi
import numpy as np
from ase import Atoms

from gpcalc.cli.formats.elements import SYMBOLS, GivenElements, atoms_of, element_of_atom, is_virtual_site
from gpcalc.cli.formats.symmetry import Collision, expanded, groups_named, suits
from gpcalc.errors import InputError, warn

_ATOM = ("ATOM", "HETATM")
_COORDINATES = re.compile(r" *[-+]?\d*\.\d+ *")
_WHOLE_CELL = "If the file already holds the whole cell, write P 1 in its CRYST1 line"


def frames(lines: Iterable[str], given: GivenElements) -> Iterator[Atoms]:
    """gemmi has one cell for a file, and a trajectory has one for each frame, so it gets them one by one."""
    header: dict[str, str] = {}
    rows: list[str] = []
    for line in lines:
        if line.startswith(_ATOM):
            rows.append(line)
        elif line.startswith(("CRYST1", "SCALE", "MTRIX")):
            header[line[:10] if line.startswith("MTRIX") else line[:6]] = line
        elif line.startswith(("END", "MODEL")) and rows:
            yield from _frame(header.values(), rows, given)
            rows = []
        elif re.match(r"(?i)(?![A-Z]{3}|#).{0,8}(ATOM|HETATM|CRYST1)|(ATOM|HETATM|CRYST1)", line):
            raise InputError(f"the line {line.rstrip()[:40]!r} must begin with its record's name, in capitals")
    if rows:
        yield from _frame(header.values(), rows, given)


def _frame(header: Iterable[str], rows: list[str], given: GivenElements) -> Iterator[Atoms]:
    real = [row for row in rows if not is_virtual_site(row[12:16].strip(), row[17:21].strip())]
    if len(real) < len(rows):
        warn(f"{len(rows) - len(real):,} virtual sites of water are left out, since they are not atoms")
    is_aligned = any(row[12:13] == " " for row in real)
    sizes = Counter(row[17:27] for row in real)  # of residues

    @cache
    def element(name: str, residue: str, alone: bool) -> str:
        """By the format's rule " CA " is an α carbon and "CA  " calcium, but not every program keeps to it."""
        two_letters = name[0].isalpha() and not (name[0] == "H" and name[3] != " ")
        keeps_to_it = is_aligned and name[1] != " "
        return element_of_atom(name.strip(), residue, given, alone, two_letters if keeps_to_it else None)

    text = [_aligned_cell(line) if line.startswith("CRYST1") else line for line in header]
    for row in real:
        if not _has_numbers(row, [30, 38, 46, 54]):
            raise InputError(f"the line {row.strip()[:60]!r} does not have its numbers in PDB's fixed columns")
        name = row[76:78].strip().capitalize()
        if name not in SYMBOLS and name != "D":
            name = element(row[12:16], row[17:21].strip(), sizes[row[17:27]] == 1)
        text.append(f"{row.rstrip():76.76}{name.upper():>2}\n")
    try:
        structure = gemmi.read_pdb_string("".join(text).encode("ascii", "replace"))
    except RuntimeError as error:
        raise InputError(str(error)) from error
    yield from models_of(structure)


def _aligned_cell(line: str) -> str:
    """People type this line by hand, and miss its columns."""
    if not _has_numbers(line, [6, 15, 24, 33, 40, 47, 54]):
        found = re.fullmatch(r"CRYST1" + r"\s+(\d+\.?\d*)" * 6 + r" *(.{0,11}?)(?:  .*)?\s*", line)
        if not found:
            raise InputError(f"the line {line.strip()[:60]!r} does not give three lengths and three angles")
        a, b, c, alpha, beta, gamma = map(float, found.groups()[:6])
        line = f"CRYST1{a:9.3f}{b:9.3f}{c:9.3f}{alpha:7.2f}{beta:7.2f}{gamma:7.2f} {found[7]}\n"
    return line


def _has_numbers(line: str, bounds: list[int]) -> bool:
    """gemmi takes what it can from a number's columns, and zero if they hold none."""
    return all(_COORDINATES.fullmatch(line[start:stop]) for start, stop in itertools.pairwise(bounds))


def models_of(structure: gemmi.Structure) -> Iterator[Atoms]:
    """A cell of 1 Å stands for none."""
    has_copies = any(not operation.given for operation in structure.ncs)
    if has_copies:
        structure.expand_ncs(gemmi.HowToNameCopiedChain.AddNumber)
    for model in structure:
        places = _one_conformer(model)
        if len({place.atom.serial for place in places}) == len(places) and not has_copies:
            places.sort(key=lambda place: place.atom.serial)  # gemmi gathers each residue's atoms
        sites = atoms_of([place.atom.element.name for place in places])
        sites.positions = [place.atom.pos.tolist() for place in places]
        sites.arrays |= {
            "occupancy": np.round([place.atom.occ for place in places], 4),
            "bfactor": np.round([place.atom.b_iso for place in places], 4),
            "residuenames": np.array([place.residue.name for place in places]),
            "atomtypes": np.array([place.atom.name for place in places]),
            "residuenumbers": np.array([place.residue.seqid.num or 0 for place in places]),
        }
        occupancies = np.where([place.atom.has_altloc() for place in places], 1, sites.arrays["occupancy"])
        if structure.cell.is_crystal() and structure.cell.volume > 0:
            sites.cell, sites.pbc = np.transpose(structure.cell.orth.mat.tolist()), True
            sites.positions -= structure.cell.orth.vec.tolist()
            sites, occupancies = _whole_cell(sites, occupancies, structure)
        # Programs for dynamics write 0 there, or any number that they want to plot.
        if partial := np.count_nonzero((occupancies > 0) & (occupancies < 0.95)):
            warn(f"{partial:,} sites have an occupancy below 1, and are taken as whole atoms")
        yield sites


def _one_conformer(model: gemmi.Model) -> list[gemmi.CRA]:
    """In each residue, the alternate location with the largest occupancy."""
    places = list(model.all())
    shares: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for place in places:
        if place.atom.has_altloc():
            shares[place.chain.name, str(place.residue.seqid)].setdefault(place.atom.altloc, place.atom.occ)
    if not any(len(by_letter) > 1 for by_letter in shares.values()):
        return places
    warn(f"it has alternate locations in {len(shares):,} of its residues; of each, the most occupied is taken")
    best = {key: max(by_letter, key=by_letter.__getitem__) for key, by_letter in shares.items()}
    return [
        place
        for place in places
        if not place.atom.has_altloc() or place.atom.altloc == best[place.chain.name, str(place.residue.seqid)]
    ]


def _whole_cell(sites: Atoms, occupancies: np.ndarray, structure: gemmi.Structure) -> tuple[Atoms, np.ndarray]:
    """With the sites' occupancies. The format gives one on a special position only its share."""
    name = structure.spacegroup_hm.strip() or "P 1"
    groups = groups_named(name, structure.cell)
    if not groups or not suits(groups[0], structure.cell):
        fault = "does not suit its cell" if groups else "is unknown"
        raise InputError(f"its space group {name!r} {fault}. {_WHOLE_CELL}")
    if len(groups) > 1:
        choices = " or ".join(group.xhm().replace(" ", "") for group in groups)
        raise InputError(f"its space group {name!r} leaves the origin choice open: write {choices}. {_WHOLE_CELL}")
    operations = groups[0].operations()
    try:
        atoms, counts = expanded(sites, operations)
    except Collision as error:
        raise InputError(f"with the space group {name!r}, {error}. {_WHOLE_CELL}") from None
    return atoms, occupancies * len(operations) / np.maximum(counts, 1)
