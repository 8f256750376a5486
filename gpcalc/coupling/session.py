"""Attach a calculator to LAMMPS, and see each command on its way there."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ase.data import chemical_symbols

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.coupling import rules
from gpcalc.coupling.inventory import Inventory
from gpcalc.coupling.pair_style import PairStyle
from gpcalc.coupling.potential import FIX, Potential
from gpcalc.coupling.script import Command, Script, lammps_errors
from gpcalc.errors import InputError, warn

STATE_VARIABLES = {"charge": "gpcalc_charge", "spin": "gpcalc_spin"}  # LAMMPS's variable for each entry of `info`

_NEED_FORCES = {
    *["run", "minimize", "rerun", "dynamical_matrix", "third_order"],
    *["hyper", "neb", "prd", "tad", "temper", "temper/grem", "temper/npt"],
}


def attach_lammps(lammps: Any, calc: GPCalculator, elements: Sequence[str]) -> None:
    """Make a calculator the potential of LAMMPS, with nothing to compile.

    ```python
    simulation = lammps.lammps()
    gpcalc.attach_lammps(simulation, GPCalculator("sevennet-0"), ["O", "H"])
    simulation.file("in.water")
    ```

    LAMMPS gets the energy, the forces, the virial and their per-atom values through a `fix external` with the id
    `gpcalc`, in `metal` or `real` units. The input needs no pair style.

    From now on, the instance's `command`, `commands_list`, `commands_string` and `file` pass through gpcalc. They
    refuse whatever LAMMPS would compute without the model, and raise LAMMPS's own errors as `InputError`. If the
    calculator fails, LAMMPS stops within that step, and they raise the calculator's error.

    Args:
        lammps: A `lammps.lammps` on one MPI task, with or without a box. Attach before you define fixes.
        calc: Its pool starts now. A later call may attach another calculator in its place.
        elements: The symbols of atom types 1, 2 and so on.

    Raises:
        InputError: If an argument is bad, or LAMMPS has units, a potential or a fix that cannot go with the model.
        ModelError: If the model cannot be loaded.
        WorkerError: If the pool cannot be started.
    """
    Session(lammps, calc, elements).take_over()


def checked_elements(elements: Iterable[str]) -> list[str]:
    """Return the elements as a list of symbols."""
    if isinstance(elements, str | dict | set) or not isinstance(elements, Iterable):
        raise InputError(f'elements must be a list with a symbol for each type, such as ["O", "H"], not {elements!r}')
    symbols = list(elements)
    if not symbols:
        raise InputError("elements must have a symbol for each atom type, but is empty")
    unknown = [symbol for symbol in symbols if symbol not in chemical_symbols[1:]]
    if unknown:
        raise InputError(f"{unknown[0]!r} is not the symbol of an element")
    return symbols


class Session:
    """One LAMMPS instance with one calculator.

    Args:
        lammps: As for `attach_lammps`, and so are the next two.
        replaces_pair_style: Whether the model takes the place of an input's pair style, which is otherwise refused.
    """

    def __init__(
        self, lammps: Any, calc: GPCalculator, elements: Sequence[str], replaces_pair_style: bool = False
    ) -> None:
        if not hasattr(type(lammps), "set_fix_external_callback"):
            raise InputError(f"the first argument must be a lammps.lammps, but is a {type(lammps).__name__}")
        if not lammps.lmp:
            raise InputError("this LAMMPS has been closed")
        if not isinstance(calc, GPCalculator):
            raise InputError(f"the second argument must be a GPCalculator, but is a {type(calc).__name__}")
        self._elements = checked_elements(elements)
        rules.check_instance(lammps)
        self._lammps = lammps
        self._send = partial(type(lammps).command, lammps)  # straight to LAMMPS
        self._calc = calc
        self._potential = Potential(lammps, calc, self._elements)
        self._pair_style = PairStyle(lammps, self._send, self._elements, replaces_pair_style)
        self._has_run = False  # since the fix was defined

    def take_over(self) -> None:
        """Check what LAMMPS holds, give it the potential, and put this session's methods in place of its own."""
        self._calc.start()
        with lammps_errors():
            if self._has_box():
                self._check()
                self._install()
                self._pair_style.supply()
        self._lammps.command = self._command
        self._lammps.commands_list = self._commands_list
        self._lammps.commands_string = self._commands_string
        self._lammps.file = self._file

    # LAMMPS's methods, with its names for their arguments

    def _command(self, cmd: str) -> None:
        self._script().run_lines([cmd or ""])

    def _commands_list(self, cmdlist: Iterable[str]) -> None:
        self._commands_string("\n".join(cmdlist))

    def _commands_string(self, multicmd: str | bytes) -> None:
        text = multicmd.decode() if isinstance(multicmd, bytes) else multicmd
        self._script().run_lines(text.split("\n"))

    def _file(self, path: str | Path) -> None:
        self._script().run_file(path)

    def _script(self) -> Script:
        if not self._lammps.lmp:
            raise InputError("this LAMMPS has been closed")
        return Script(self._lammps, self._execute)

    # One command

    def _execute(self, command: Command) -> None:
        """Check a command, do what must come before it, run it, and do what must follow."""
        rules.check_command(command.words)
        name = command.words[0] if command.words else ""
        needs_forces = name in _NEED_FORCES and self._has_box()
        if needs_forces:
            self._prepare_run(name)
            if name == "run" and not self._has_run:
                command = _with_setup(command)
        elif name == "replicate" and self._has_fix():
            self._potential.remove(self._send)  # LAMMPS replicates nothing while a fix has per-atom arrays
        elif rules.lacks_full_energy(command.words):
            command = Command.of(*command.words, "full_energy")

        for translated in self._pair_style.translate(command):
            with self._potential.raising_failures():
                self._send(translated.text)

        if name == "clear":
            self._pair_style.forget()
        elif name == "read_restart":
            self._pair_style.take_from_restart(Inventory.take(self._send))
        elif needs_forces:
            self._has_run = True
        self._equip()

    def _equip(self) -> None:
        """Give a new box the fix and a pair style, ahead of any fix of the input."""
        if not self._has_box():
            return
        if not self._has_fix():
            rules.check_box(self._lammps, self._elements)
            self._install()
        self._pair_style.supply()

    def _install(self) -> None:
        self._send(f"# {self._calc!r} is the potential, for the elements {' '.join(self._elements)}")
        self._potential.install(self._send)
        self._has_run = False

    def _check(self) -> Inventory:
        rules.check_box(self._lammps, self._elements)
        inventory = Inventory.take(self._send)
        rules.check_inventory(self._lammps, inventory)
        self._pair_style.check(inventory)
        return inventory

    def _prepare_run(self, name: str) -> None:
        self._equip()  # an earlier command may have failed half-way
        inventory = self._check()
        self._potential.info = self._charge_and_spin()
        if not self._has_run:
            rules.warn_of_masses(self._lammps, self._elements)
        if name == "minimize" and "pe/atom" in inventory.computes.values():
            # fix external learns only in a run that per-atom energies are wanted, and would leave them at zero.
            with self._potential.raising_failures():
                self._send("run 0 post no")

    def _charge_and_spin(self) -> dict[str, int]:
        """Return the values that the input has given in variables."""
        info = {}
        for key, variable in STATE_VARIABLES.items():
            if not self._lammps.has_id("variable", variable):
                continue
            value = self._lammps.eval(f"v_{variable}")
            if not value.is_integer():
                raise InputError(f"the variable {variable} must be a whole number, but is {value:g}")
            if key not in engine_of(self._calc).start().info_keys:
                warn(f"{self._calc.parameters['model']} does not read a {key}, so the {key} {value:g} has no effect")
            info[key] = int(value)
        return info

    def _has_box(self) -> bool:
        return bool(self._lammps.extract_setting("box_exist"))

    def _has_fix(self) -> bool:
        return self._lammps.has_id("fix", FIX)


def _with_setup(run: Command) -> Command:
    """Undo any `pre no` of a run. LAMMPS would then not notice the new fix, and never call it."""
    if "pre" not in run.words[:-1]:
        return run
    place = run.words.index("pre") + 1
    return Command.of(*run.words[:place], "yes", *run.words[place + 1 :])
