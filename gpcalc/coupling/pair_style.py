"""LAMMPS's pair style, while the model is the potential.

LAMMPS needs one for its own neighbour lists, which serve `compute rdf`, `delete_atoms overlap` and the like. So a style
with no forces stands in. Any other potential is refused, unless the input asks for the sum with
`pair_style hybrid/overlay gpcalc ...`, or the user asks that the model replace it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ase.data import atomic_masses, atomic_numbers

from gpcalc.coupling.inventory import Inventory, plain_style
from gpcalc.coupling.script import Command
from gpcalc.errors import InputError, warn

_MODEL = "gpcalc"  # the model's name among pair styles
_CUTOFF = "6.0"  # Å, of the stand-in. The model has its own lists.
_WITHOUT_FORCES = ("none", "zero")
_OTHER_TERMS = ("bond_style", "angle_style", "dihedral_style", "improper_style", "kspace_style")
_SETS_MASSES = re.compile(r"(adp|bop|eam|eim|meam)\b")  # from its file, so that its inputs have no `mass`
_HOW_TO_ADD = f"To have their sum, write pair_style hybrid/overlay {_MODEL}"


class PairStyle:
    """Translates an input's commands for the pair style.

    Args:
        lammps: The instance.
        send: Gives it a line.
        elements: Of its atom types.
        replaces: Whether the model takes the place of a pair style for another potential.
    """

    def __init__(self, lammps: Any, send: Callable[[str], None], elements: Sequence[str], replaces: bool) -> None:
        self._lammps = lammps
        self._send = send
        self._elements = list(elements)
        self._replaces = replaces
        self.forget()

    def forget(self) -> None:
        """Start afresh, as after `clear`."""
        self._replaced: list[str] = []  # the words of the input's pair style, if the model has taken its place
        self._is_sum = False
        self._stand_in_is_due = False

    def translate(self, command: Command) -> list[Command]:
        """Return the commands that LAMMPS gets in place of any command."""
        match command.words:
            case ["pair_style", style, *arguments]:
                return [self._translate_style(command, style, arguments)]
            case ["pair_coeff", _, _, *arguments] if self._replaced:
                return self._in_place_of_coefficients(arguments)
            case ["pair_modify", *_] if self._replaced:
                return []
            case ["pair_coeff", first, second, style, *arguments] if style == _MODEL:
                self._check_elements(arguments)
                return [Command.of("pair_coeff", first, second, "zero")]
        return [command]

    def supply(self) -> None:
        """Give a LAMMPS that has a box the stand-in, if it lacks a pair style."""
        if self._stand_in_is_due or self._style() == "none":
            # As a hybrid, it leaves no Pair Coeffs in a data file, which the next input could not read.
            self._send(f"pair_style hybrid zero {_CUTOFF}")
            self._send("pair_coeff * * zero")
            self._stand_in_is_due = False

    def take_from_restart(self, inventory: Inventory) -> None:
        """Deal with the style that a restart file has brought. It has no coefficients for a hybrid."""
        self.forget()
        if inventory.hybrid_parts == ["zero"]:
            self._stand_in_is_due = True
        elif self._replaces and self._style() not in _WITHOUT_FORCES:
            self._replace([self._style()])

    def check(self, inventory: Inventory) -> None:
        """Refuse any potential that LAMMPS would add to the model's unasked."""
        if self._is_sum:
            return
        for style in inventory.hybrid_parts or [self._style()]:
            if style not in _WITHOUT_FORCES:
                raise _second_potential(style)
        for term in _OTHER_TERMS:
            style = plain_style(self._lammps.extract_global(term))
            if style not in _WITHOUT_FORCES:
                harmless = "none" if term == "kspace_style" else "zero"
                raise InputError(
                    f"{term} {style} would be added to the model, which gives the whole energy: "
                    f"make it {term} {harmless}. {_HOW_TO_ADD}"
                )

    def _style(self) -> str:
        return plain_style(self._lammps.extract_global("pair_style"))

    def _translate_style(self, command: Command, style: str, arguments: list[str]) -> Command:
        is_sum = style == "hybrid/overlay" and _MODEL in arguments
        if not (is_sum or style == _MODEL or style in _WITHOUT_FORCES):
            if _MODEL in arguments:
                raise InputError(f"the model cannot be a part of pair_style {style}. {_HOW_TO_ADD}")
            if not self._replaces:
                raise _second_potential(style)
        self.forget()
        if style in _WITHOUT_FORCES:
            return command
        if is_sum:
            self._is_sum = True
            place = arguments.index(_MODEL)
            return Command.of("pair_style", style, *arguments[:place], "zero", _CUTOFF, *arguments[place + 1 :])
        self._replace([style, *arguments])
        return Command.of("pair_style", "zero", _CUTOFF, "nocoeff")  # this reads past a data file's Pair Coeffs

    def _replace(self, words: list[str]) -> None:
        if words[0] != _MODEL:
            warn(f"the model takes the place of pair_style {' '.join(words)}")
        self._replaced = words
        self._stand_in_is_due = True

    def _in_place_of_coefficients(self, arguments: list[str]) -> list[Command]:
        self._check_elements(arguments)
        if not any(map(_SETS_MASSES.match, self._replaced)):
            return []
        masses = [atomic_masses[atomic_numbers[symbol]] for symbol in self._elements]
        return [Command.of("mass", str(number), str(mass)) for number, mass in enumerate(masses, start=1)]

    def _check_elements(self, arguments: list[str]) -> None:
        """Many styles' coefficients end with the element of each type. Those must be the ones that the model got."""
        named = arguments[-len(self._elements) :]
        are_elements = len(named) == len(self._elements) and all(word in atomic_numbers for word in named)
        if are_elements and named != self._elements:
            raise InputError(
                f"pair_coeff has the elements {' '.join(named)}, but gpcalc has {' '.join(self._elements)}"
            )


def _second_potential(style: str) -> InputError:
    return InputError(
        f"pair_style {style} is a second potential: remove it, or give gpcalc lammps --replace-pair-style. "
        f"{_HOW_TO_ADD} {style} ..."
    )
