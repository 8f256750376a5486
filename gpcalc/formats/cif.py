"""The crystallographic information file, CIF, which gemmi parses.

A file has blocks, and a block has values or columns of values under tags. It lists only the independent sites of a
crystal, and gives the symmetry in up to four ways. In order of trust they are: a list of operations, a Hall symbol, the
name of the space group, and its number.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator

import gemmi
import numpy as np
from ase import Atoms
from gemmi import cif

from gpcalc.errors import InputError, warn
from gpcalc.formats import pdb
from gpcalc.formats.elements import SYMBOLS, GivenElements, atoms_of, letters_of, symbol
from gpcalc.formats.symmetry import Collision, Expansion, expanded, groups_named, same_crystal, suits

# Each of these has several tags, from different versions of the standard.
_OPERATIONS = ("_space_group_symop_operation_xyz", "_space_group_symop.operation_xyz", "_symmetry_equiv_pos_as_xyz")
_HALL = ("_space_group_name_Hall", "_symmetry_space_group_name_Hall")
_NAME = ("_space_group_name_H-M_alt", "_symmetry_space_group_name_H-M", "_space_group.name_H-M_alt")
_NUMBER = ("_space_group_IT_number", "_symmetry_Int_Tables_number", "_space_group.IT_number")
_ORIGIN = ("_space_group_IT_coordinate_system_code", "_symmetry_space_group_setting")
_MULTIPLICITY = ("_atom_site_symmetry_multiplicity", "_atom_site_site_symmetry_multiplicity")

_UNQUOTED_WORDS = re.compile(r"\s*(?P<tag>_\S+)\s+(?P<value>[^\s'\"#_][^'#]*\s[^\s'#_][^\s'#]*)\s*")
_UNQUOTED_OPERATION = re.compile(r"[\s\dxyzXYZ+\-/.,]+")
_FULL_OCCUPANCY = 0.999  # or more
_FORMULA_TOLERANCE = 0.02  # relative, since the counts in a formula may be rounded fractions
_LIST_THEM = f"list the operations under {_OPERATIONS[0]}"


def frames(lines: Iterable[str], given: GivenElements) -> Iterator[Atoms]:
    """Yield the structure of every block that has one."""
    text = "".join(_by_the_rules(line) for line in lines)
    try:
        document = cif.read_string(text.encode("ascii", "replace"), check_level=0)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"it breaks CIF's syntax: {str(error).replace('data:', 'line ', 1)}") from error
    for block in document:
        if block.find_values("_atom_site.Cartn_x"):  # mmCIF, the Protein Data Bank's dialect
            yield from pdb.models_of(gemmi.make_structure_from_block(block))
        elif _column(block, "_atom_site_type_symbol", "_atom_site_label"):
            yield _crystal(block, given)


def _by_the_rules(line: str) -> str:
    """Repair a line on which a value with spaces has no quotes, such as `F d -3 m` after a tag, or `x, y, z`."""
    if found := _UNQUOTED_WORDS.fullmatch(line):
        has_another_tag = re.search(r"\s_", found["value"])
        return line if has_another_tag else f"{found['tag']} '{found['value']}'\n"
    if line.count(",") == 2 and _UNQUOTED_OPERATION.fullmatch(line):
        return re.sub(r"\s*,\s*", ",", line)
    return line


def _column(block: cif.Block, *tags: str) -> list[str]:
    """Return the values of the first tag that has any. A value that the file marks as unknown is empty."""
    for tag in tags:
        column = [cif.as_string(value) for value in block.find_values(tag)]
        if any(column):
            return column
    return []


def _text(block: cif.Block, *tags: str) -> str:
    """Return the single value of the first tag that has one, or else an empty string."""
    column = _column(block, *tags)
    return column[0].strip() if column else ""


def _reals(block: cif.Block, tag: str, default: float = math.nan) -> list[float]:
    """Return a tag's numbers, without their uncertainties in brackets. An unknown one needs a default."""
    values = []
    for text in _column(block, tag):
        value = cif.as_number(text) if text else default
        if math.isnan(value):
            raise InputError(f"its {tag} has {text or '?'!r} for a number")
        values.append(value)
    return values


def _crystal(block: cif.Block, given: GivenElements) -> Atoms:
    """Return all the atoms of a block's cell, by the most trusted statement of its symmetry."""
    sites = _sites(block, given)
    if not sites.cell.volume:  # a molecule
        return sites
    cell = gemmi.UnitCell(*sites.cell.cellpar())
    if listed := _column(block, *_OPERATIONS):
        atoms = expanded(sites, [gemmi.Op(text) for text in listed]).atoms
        _warn_if_the_name_means_more(block, atoms, cell, len(listed))
    elif hall := _text(block, *_HALL):
        atoms = expanded(sites, gemmi.symops_from_hall(hall)).atoms
    else:
        atoms = _by_name_or_number(block, sites, cell)
    atoms.wrap(eps=1e-9)
    return atoms


def _sites(block: cif.Block, given: GivenElements) -> Atoms:
    """Return the independent sites of a block, in its cell if it has one."""
    types = _column(block, "_atom_site_type_symbol")
    labels = _column(block, "_atom_site_label")
    names = types or labels
    flags = _column(block, "_atom_site_calc_flag") or [""] * len(names)
    real = [index for index, flag in enumerate(flags) if flag != "dum"]  # a dummy site is no atom

    formula = _formula(block)
    symbols = []
    for index in real:
        name = names[index]
        symbols.append(given.of_name(name) or _symbol(name, formula, is_label=not types))
    sites = atoms_of(symbols)
    if labels:
        sites.arrays["atomtypes"] = np.array(labels)[real]
    occupancies = _reals(block, "_atom_site_occupancy", default=1)
    if occupancies and min(occupancies[index] for index in real) < _FULL_OCCUPANCY:
        raise InputError("it has partly occupied sites: make an ordered structure from it first")

    parameters = _cell_parameters(block)
    if parameters:
        sites.cell = parameters
        sites.pbc = True
    fractional = [_reals(block, f"_atom_site_fract_{axis}") for axis in "xyz"]  # [3, sites]
    cartesian = [_reals(block, f"_atom_site_Cartn_{axis}") for axis in "xyz"]  # [3, sites], Å
    if all(fractional) and parameters:
        sites.set_scaled_positions(np.transpose(fractional)[real])
    elif all(cartesian):
        sites.positions = np.transpose(cartesian)[real]
    else:
        raise InputError("its sites have no coordinates, or fractional ones with no cell")
    return sites


def _cell_parameters(block: cif.Block) -> list[float]:
    """Return the cell's three lengths in Å and three angles in degrees, or nothing if the block has no cell."""
    lengths = []
    for axis in "abc":
        lengths += _reals(block, f"_cell_length_{axis}")
    angles = []
    for name in ("alpha", "beta", "gamma"):
        stated = _reals(block, f"_cell_angle_{name}")
        angles.append(stated[0] if stated else 90.0)
    if not lengths:
        return []
    if len(lengths) != 3:
        raise InputError("it lacks one of _cell_length_a, _cell_length_b and _cell_length_c")
    return lengths + angles


def _formula(block: cif.Block) -> dict[str, float]:
    """Return the count of each element in the block's formula, if it states one."""
    terms = re.findall(r"([A-Za-z]+)(\d+\.?\d*)?", _text(block, "_chemical_formula_sum"))
    return {name.capitalize(): float(count or 1) for name, count in terms}


def _symbol(text: str, formula: dict[str, float], *, is_label: bool) -> str:
    """Return the element of a site, from its type symbol or else from its label.

    Two letters count for more than one, so SI1 is not sulphur. A label such as CA1 may well be a carbon, however, so
    the formula or the spelling must decide. Wat1 is the oxygen of a water molecule.
    """
    letters = letters_of(text)
    if letters.upper() == "WAT":
        return "O"
    short = letters[:1].upper()
    long = letters[:2].capitalize()
    readings = [short] if long == short else [long, short]
    choices = [name for name in readings if name in SYMBOLS or name == "D"]
    if not choices:
        return symbol(text)
    if is_label and len(choices) == 2:
        choices = [name for name in choices if name in formula] or choices
        is_spelled_as_long = letters[:2] == long
        if len(choices) == 2 and short in "HCNO" and not is_spelled_as_long:
            raise InputError(
                f"the label {text} may be {long} or {short}: add an _atom_site_type_symbol column, "
                f"or say which with --elements {letters}={long} or {letters}={short}"
            )
    return choices[0]


def _by_name_or_number(block: cif.Block, sites: Atoms, cell: gemmi.UnitCell) -> Atoms:
    """Return the atoms of a block that only names its space group.

    A name or number may leave the setting open, which is the choice of axes and origin. Every setting that the file
    allows is tried. They must all give the same atoms, unless the counts of atoms that the file states pick one.
    """
    stated = _text(block, *_NAME) or _text(block, *_NUMBER)
    if not stated:
        return sites
    groups = [group for group in _possible_groups(block, cell) if suits(group, cell)]
    if not groups:
        raise InputError(f"its cell does not have the symmetry of its space group {stated!r}: {_LIST_THEM}")

    readings: dict[str, Expansion] = {}  # by the setting's full name
    for group in groups:
        try:
            readings[group.xhm()] = expanded(sites, group.operations())
        except Collision:
            if group is groups[-1] and not readings:  # no setting works
                raise
    fitting = {name: reading for name, reading in readings.items() if _counts_fit(block, reading)}
    readings = fitting or readings

    first, *others = readings.values()
    if not all(same_crystal(first.atoms, other.atoms) for other in others):
        choices = [f"'{name}' ({len(reading.atoms)} atoms)" for name, reading in readings.items()]
        raise InputError(
            f"it lists no symmetry operations, and {stated!r} leaves the origin choice or setting open: "
            f"give {_NAME[0]} in full, such as {' or '.join(choices[:3])}"
        )
    return first.atoms


def _possible_groups(block: cif.Block, cell: gemmi.UnitCell) -> list[gemmi.SpaceGroup]:
    """Return the settings that agree with the name, the number and the origin that a block states."""
    name = _text(block, *_NAME)
    number = _text(block, *_NUMBER)
    groups = groups_named(name, cell) if name else []
    if groups and number.isdigit() and groups[0].number != int(number):
        raise InputError(f"its space group {name!r} is number {groups[0].number}, not {number}: correct one of them")
    if not groups:
        groups = [group for group in gemmi.spacegroup_table_itb() if str(group.number) == number]
    if not groups:
        raise InputError(f"its space group {name or number!r} is unknown: {_LIST_THEM}")
    origin = _text(block, *_ORIGIN)[:1].upper()
    with_that_origin = [group for group in groups if group.ext == origin]
    return with_that_origin or groups


def _counts_fit(block: cif.Block, reading: Expansion) -> bool:
    """Whether the atoms of one setting agree with the multiplicities and the formula, as far as the block has them."""
    multiplicities = _column(block, *_MULTIPLICITY)
    if multiplicities and multiplicities != [str(count) for count in reading.multiplicities]:
        return False

    # Every element must give the same number of formula units in the cell, which the block may state as Z.
    found = reading.atoms.symbols.formula.count()
    units = [found[name] / count for name, count in _formula(block).items() if name in found and count]
    if not units:
        return True
    stated_units = cif.as_number(_text(block, "_cell_formula_units_Z") or "?")
    expected = units[0] if math.isnan(stated_units) else stated_units
    return np.allclose(units, expected, rtol=_FORMULA_TOLERANCE)


def _warn_if_the_name_means_more(block: cif.Block, atoms: Atoms, cell: gemmi.UnitCell, listed: int) -> None:
    """Warn if the named group would add atoms to those of the `listed` operations.

    Some programs list the identity alone, whatever the name.
    """
    name = _text(block, *_NAME)
    counts = []
    for group in groups_named(name, cell):
        if len(group.operations()) > listed and suits(group, cell):
            with contextlib.suppress(Collision):
                counts.append(len(expanded(atoms, group.operations()).atoms))
    if counts and len(atoms) not in counts:
        warn(f"the CIF's {listed} listed operations give {len(atoms)} atoms, and are used; {name!r} would give more")
