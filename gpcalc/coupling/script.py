"""Run a LAMMPS input one command at a time.

LAMMPS offers no way to act between the commands of a file. So this module follows the commands that decide which line
comes next, and hands all others on. LAMMPS still keeps the variables, and evaluates every formula and condition.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpcalc.coupling import syntax
from gpcalc.errors import InputError
from gpcalc.runtime.text import read_lines

_DEEPEST_INCLUDE = 16  # as in LAMMPS
_BRANCH = "gpcalc_branch"  # the variable in which LAMMPS says which branch of an `if` holds


class Command(NamedTuple):
    """One command, after its variables have been substituted."""

    text: str  # what LAMMPS is given
    words: list[str]

    @classmethod
    def of(cls, *words: str) -> "Command":
        return cls(syntax.join(words), list(words))


@contextlib.contextmanager
def lammps_errors() -> Iterator[None]:
    """Raise LAMMPS's errors, which are of the class `Exception` itself, as `InputError`."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise InputError(str(error)) from None


@dataclass
class _Source:
    """A text that is being run. A jump changes it in place."""

    name: str  # empty unless it is a file
    lines: list[tuple[int, str]]
    position: int = 0  # in `lines`, of the next one


def read_input(path: str | Path) -> list[tuple[int, str]]:
    """Return the whole lines of an input file, with their numbers."""
    if not Path(path).is_file():
        raise InputError(f"cannot read the LAMMPS input {path}: there is no such file")
    lines = list(syntax.whole_lines(read_lines(Path(path))))
    if any("\0" in text for _, text in lines):
        raise InputError(f"{path} is not text, so it is not a LAMMPS input")
    return lines


class Script:
    """One call's way through an input.

    Args:
        lammps: The instance, which is asked for variables.
        execute: Runs a command that does not steer the input.
    """

    def __init__(self, lammps: Any, execute: Callable[[Command], None]) -> None:
        self._lammps = lammps
        self._execute = execute
        self._sources: list[_Source] = []  # the last one is running, and each was included by the one before
        self._wanted_label: str | None = None
        self._skips_next_jump = False
        self._place = ""  # of the line that is running, for messages

    def run_file(self, path: str | Path) -> None:
        self._run(_Source(str(path), read_input(path)))

    def run_lines(self, lines: Iterable[str]) -> None:
        self._run(_Source("", list(syntax.whole_lines(lines))))

    def _run(self, source: _Source) -> None:
        self._sources.append(source)
        try:
            with lammps_errors():
                self._follow_sources()
        except InputError as error:
            error.args = (f"{self._place}{error}",)
            raise

    def _follow_sources(self) -> None:
        """Run the last source to its end."""
        source = self._sources[-1]
        while source.position < len(source.lines):
            number, line = source.lines[source.position]
            source.position += 1
            if self._wanted_label is None:
                self._place = f"{source.name}, line {number}: " if source.name else ""
            self._run_line(line)
        if self._wanted_label is not None:
            raise InputError(f"there is no label {self._wanted_label} to jump to")
        self._sources.pop()

    def _run_line(self, line: str) -> None:
        if self._wanted_label is not None:
            if syntax.split(syntax.without_comment(line)) == ["label", self._wanted_label]:
                self._wanted_label = None
            return
        command = self._substituted(line)
        match command.words:
            case ["if", condition, "then", *rest]:
                for chosen in self._chosen_branch(condition, rest):
                    self._run_line(chosen)
            case ["include", path]:
                self._include(path)
            case ["jump", path]:
                self._jump(path, None)
            case ["jump", path, label]:
                self._jump(path, label)
            case ["next", *variables]:
                self._execute(command)
                if not all(self._lammps.has_id("variable", name) for name in variables):  # it has run out of values
                    self._skips_next_jump = True
            case ["quit"]:
                raise SystemExit(0)  # LAMMPS would end the process on the spot, with no clean-up
            case ["quit", status] if status.isdecimal():
                raise SystemExit(int(status))
            case _:
                self._execute(command)

    def _substituted(self, line: str) -> Command:
        """Substitute a line's variables. That happens only once, since a formula may draw a random number."""
        text = syntax.without_comment(line)
        expanded = (self._lammps.expand(text) or "") if "$" in text else text
        if expanded == text:
            return Command(line, syntax.split(text))
        return Command.of(*syntax.split(expanded))

    def _chosen_branch(self, condition: str, rest: list[str]) -> list[str]:
        """Return the commands of an `if` that are to run. LAMMPS gets the same `if`, with numbers for branches."""
        branches: list[list[str]] = [[]]
        question = ["if", condition, "then", f"variable {_BRANCH} internal 0"]
        words = iter(rest)
        for word in words:
            if word not in ("elif", "else"):
                branches[-1].append(word)
                continue
            question += ["elif", next(words, "")] if word == "elif" else ["else"]
            question.append(f"variable {_BRANCH} internal {len(branches)}")
            branches.append([])
        if not all(branches):
            raise InputError("a branch of this if has no command")
        self._execute(Command.of("variable", _BRANCH, "internal", "-1"))
        self._execute(Command.of(*question))
        chosen = int(self._lammps.eval(f"v_{_BRANCH}"))
        return branches[chosen] if chosen >= 0 else []

    def _include(self, path: str) -> None:
        if len(self._sources) >= _DEEPEST_INCLUDE:
            raise InputError(f"includes are nested more than {_DEEPEST_INCLUDE} deep: does a file include itself?")
        if "$" in path:  # LAMMPS substitutes variables in this name even if it is in quotes
            path = self._lammps.expand(path)
        self._sources.append(_Source(path, read_input(path)))
        self._follow_sources()

    def _jump(self, path: str, label: str | None) -> None:
        if self._skips_next_jump:
            self._skips_next_jump = False
            return
        source = self._sources[-1]
        if path != "SELF":
            source.lines = read_input(path)
            source.name = path
        source.position = 0
        self._wanted_label = label
