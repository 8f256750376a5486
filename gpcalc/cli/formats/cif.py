"""CIF, which gemmi parses."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator

import gemmi
import numpy as np
from ase import Atoms
from gemmi import cif

from gpcalc.cli.formats import pdb
from gpcalc.cli.formats.elements import SYMBOLS, GivenElements, atoms_of, letters_of, symbol
from gpcalc.cli.formats.symmetry import Collision, expanded, groups_named, same_crystal, suits
from gpcalc.errors import InputError, warn

_OPERATIONS = "_space_group_symop_operation_xyz", "_space_group_symop.operation_xyz", "_symmetry_equiv_pos_as_xyz"
_HALL = "_space_group_name_Hall", "_symmetry_space_group_name_Hall"
_NAME = "_space_group_name_H-M_alt", "_symmetry_space_group_name_H-M", "_space_group.name_H-M_alt"
_NUMBER = "_space_group_IT_number", "_symmetry_Int_Tables_number", "_space_group.IT_number"
_ORIGIN = "_space_group_IT_coordinate_system_code", "_symmetry_space_group_setting"
_LIST_THEM = f"list the operations under {_OPERATIONS[0]}"


def frames(lines: Iterable[str], given: GivenElements) -> Iterator[Atoms]:
    try:
        document = cif.read_string("".join(map(_by_the_rules, lines)).encode("ascii", "replace"), check_level=0)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"it breaks CIF's syntax: {str(error).replace('data:', 'line ', 1)}") from error
    for block in document:
        if block.find_values("_atom_site.Cartn_x"):  # the Protein Data Bank's dialect
            yield from pdb.models_of(gemmi.make_structure_from_block(block))
        elif _column(block, "_atom_site_type_symbol", "_atom_site_label"):
            yield _crystal(block, given)


def _by_the_rules(line: str) -> str:
    """People leave the quotes off values with spaces in them."""
    if found := re.fullmatch(r"\s*(_\S+)\s+([^\s'\"#_][^'#]*\s[^\s'#_][^\s'#]*)\s*", line):
        return line if re.search(r"\s_", found[2]) else f"{found[1]} '{found[2]}'\n"
    if line.count(",") == 2 and re.fullmatch(r"[\s\dxyzXYZ+\-/.,]+", line):
        return re.sub(r"\s*,\s*", ",", line)
    return line


def _column(block: cif.Block, *tags: str) -> list[str]:
    """The values of the first tag that has any. An unknown value is empty."""
    columns = ([cif.as_string(value) for value in block.find_values(tag)] for tag in tags)
    return next((column for column in columns if any(column)), [])


def _text(block: cif.Block, *tags: str) -> str:
    return "".join(_column(block, *tags)[:1]).strip()


def _reals(block: cif.Block, tag: str, default: float = math.nan) -> list[float]:
    """Uncertainties in brackets are dropped."""
    texts = _column(block, tag)
    values = [cif.as_number(text) if text else default for text in texts]
    for text, value in zip(texts, values, strict=True):
        if math.isnan(value):
            raise InputError(f"its {tag} has {text or '?'!r} for a number")
    return values


def _crystal(block: cif.Block, given: GivenElements) -> Atoms:
    sites = _sites(block, given)
    if not sites.cell.volume:
        return sites
    cell = gemmi.UnitCell(*sites.cell.cellpar())
    if listed := _column(block, *_OPERATIONS):
        atoms = expanded(sites, [gemmi.Op(text) for text in listed])[0]
        _warn_if_the_name_means_more(block, atoms, cell, len(listed))
    elif hall := _text(block, *_HALL):
        atoms = expanded(sites, gemmi.symops_from_hall(hall))[0]
    else:
        atoms = _by_name_or_number(block, sites, cell)
    atoms.wrap(eps=1e-9)
    return atoms


def _sites(block: cif.Block, given: GivenElements) -> Atoms:
    types, formula = _column(block, "_atom_site_type_symbol"), _formula(block)
    names = types or _column(block, "_atom_site_label")
    flags = _column(block, "_atom_site_calc_flag") or [""] * len(names)
    real = [index for index, flag in enumerate(flags) if flag != "dum"]
    sites = atoms_of([given.of_name(names[n]) or _symbol(names[n], not types, formula) for n in real])
    if labels := _column(block, "_atom_site_label"):
        sites.arrays["atomtypes"] = np.array(labels)[real]
    if (shares := _reals(block, "_atom_site_occupancy", default=1)) and min(shares[n] for n in real) < 0.999:
        raise InputError("it has partly occupied sites: make an ordered structure from it first")

    lengths = [value for axis in "abc" for value in _reals(block, f"_cell_length_{axis}")]
    angles = [(_reals(block, f"_cell_angle_{name}") or [90.0])[0] for name in ("alpha", "beta", "gamma")]
    if lengths:
        if len(lengths) != 3:
            raise InputError("it lacks one of _cell_length_a, _cell_length_b and _cell_length_c")
        sites.cell, sites.pbc = [*lengths, *angles], True
    fractional, cartesian = ([_reals(block, f"_atom_site_{kind}_{a}") for a in "xyz"] for kind in ("fract", "Cartn"))
    if all(fractional) and lengths:
        sites.set_scaled_positions(np.transpose(fractional)[real])
    elif all(cartesian):
        sites.positions = np.transpose(cartesian)[real]
    else:
        raise InputError("its sites have no coordinates, or fractional ones with no cell")
    return sites


def _formula(block: cif.Block) -> dict[str, float]:
    terms = re.findall(r"([A-Za-z]+)(\d+\.?\d*)?", _text(block, "_chemical_formula_sum"))
    return {name.capitalize(): float(count or 1) for name, count in terms}


def _symbol(text: str, is_label: bool, formula: dict[str, float]) -> str:
    """ "SI1" is not sulphur, and "Wat1" is a water's oxygen. A label such as "CA1" may be either of two elements."""
    letters = letters_of(text)
    if letters.upper() == "WAT":
        return "O"
    two, one = letters[:2].capitalize(), letters[:1].upper()
    choices = [name for name in dict.fromkeys((two, one)) if name in SYMBOLS | {"D"}]
    if is_label and len(choices) == 2:
        choices = [name for name in choices if name in formula] or choices
        if len(choices) == 2 and one in "HCNO" and letters[:2] != two:
            raise InputError(
                f"the label {text} may be {two} or {one}: add an _atom_site_type_symbol column, "
                f"or say which with --elements {letters}={two} or {letters}={one}"
            )
    return choices[0] if choices else symbol(text)


def _by_name_or_number(block: cif.Block, sites: Atoms, cell: gemmi.UnitCell) -> Atoms:
    """Every setting that the file allows is tried. They must agree, unless its own counts of atoms pick one."""
    name, number = _text(block, *_NAME), _text(block, *_NUMBER)
    if not (name or number):
        return sites
    groups = groups_named(name, cell) if name else []
    if groups and number.isdigit() and groups[0].number != int(number):
        raise InputError(f"its space group {name!r} is number {groups[0].number}, not {number}: correct one of them")
    groups = groups or [group for group in gemmi.spacegroup_table_itb() if str(group.number) == number]
    if not groups:
        raise InputError(f"its space group {name or number!r} is unknown: {_LIST_THEM}")
    origin = _text(block, *_ORIGIN)[:1].upper()
    groups = [group for group in groups if group.ext == origin] or groups
    if not (groups := [group for group in groups if suits(group, cell)]):
        raise InputError(f"its cell does not have the symmetry of its space group {name or number!r}: {_LIST_THEM}")

    readings: dict[str, tuple[Atoms, np.ndarray]] = {}
    for group in groups:
        try:
            readings[group.xhm()] = expanded(sites, group.operations())
        except Collision:
            if group is groups[-1] and not readings:
                raise
    readings = {key: found for key, found in readings.items() if _counts_fit(block, *found)} or readings
    first, *others = (atoms for atoms, _ in readings.values())
    if not all(same_crystal(first, other) for other in others):
        choices = " or ".join(f"'{key}' ({len(atoms)} atoms)" for key, (atoms, _) in list(readings.items())[:3])
        raise InputError(
            f"it lists no symmetry operations, and {name or number!r} leaves the origin choice or setting open: "
            f"give {_NAME[0]} in full, such as {choices}"
        )
    return first


def _counts_fit(block: cif.Block, atoms: Atoms, multiplicities: np.ndarray) -> bool:
    stated = _column(block, "_atom_site_symmetry_multiplicity", "_atom_site_site_symmetry_multiplicity")
    if stated and stated != [str(count) for count in multiplicities]:
        return False
    units = cif.as_number(_text(block, "_cell_formula_units_Z") or "?")
    found = atoms.symbols.formula.count()
    ratios = [found[name] / count for name, count in _formula(block).items() if name in found and count]
    return not ratios or np.allclose(ratios, ratios[0] if math.isnan(units) else units, rtol=0.02)


def _warn_if_the_name_means_more(block: cif.Block, atoms: Atoms, cell: gemmi.UnitCell, listed: int) -> None:
    """Some programs write the identity alone beside any name."""
    counts = []
    for group in groups_named(name := _text(block, *_NAME), cell):
        if len(group.operations()) > listed and suits(group, cell):
            with contextlib.suppress(Collision):
                counts.append(len(expanded(atoms, group.operations())[0]))
    if counts and len(atoms) not in counts:
        warn(f"the CIF's {listed} listed operations give {len(atoms)} atoms, and are used; {name!r} would give more")
