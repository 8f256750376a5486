"""Read ahead in the user's structures, and put results on their copies."""

from collections.abc import Iterable, Iterator
from typing import Any

from ase import Atoms

from gpcalc.calculator import GPCalculator, engine_of, overridden_method
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError
from gpcalc.pool import dealing
from gpcalc.pool.close_pairs import warn_of
from gpcalc.protocol.messages import ClosePair
from gpcalc.screening.copies import StoredResults, copy_of

ERROR = "error"  # the entry of `info` that a failed structure has


class Stream:
    """One call's structures, and the pool that they are for. It starts nothing before `begin`.

    Attributes:
        engine: The calculator's, as it was at the call.
        limits: How much its pool takes at once. `begin` sets them.
        blame: For large structures that end the pool.
        has_ended: Whether all structures have been read.

    Raises:
        InputError: If the arguments are not a calculator and an iterable.
    """

    limits: dealing.Limits

    def __init__(self, calc: GPCalculator, structures: Iterable[Atoms]) -> None:
        if not isinstance(calc, GPCalculator):
            raise InputError(f"the first argument must be a GPCalculator, but is a {type(calc).__name__}")
        if method := overridden_method(calc):
            raise InputError(f"{type(calc).__name__} has its own {method}, which a batch would not call")
        if isinstance(structures, Atoms | str | bytes) or not isinstance(structures, Iterable):
            kind = type(structures).__name__
            raise InputError(f"structures must be a list or another iterable of ASE's Atoms, but is of type {kind}")
        self.engine = engine_of(calc)
        self.blame = dealing.Blame(self.engine)
        self.has_ended = False
        self._source = iter(structures)
        self._count = 0
        self._error: Exception | None = None
        self._info_keys: tuple[str, ...] = ()
        self._has_warned = False

    def begin(self) -> None:
        self.limits = self.engine.run(dealing.limits_of)
        self._info_keys = self.engine.start().info_keys

    def read(self, atoms: int) -> Iterator[tuple[int, Atoms]]:
        """Yield the next structures' indices and copies, until they have so many atoms.

        An error of the iterable only ends it. `raise_any_error` raises it, once the earlier structures are done.
        """
        while atoms > 0 and not self.has_ended:
            try:
                item = next(self._source)
                if not isinstance(item, Atoms):
                    raise InputError(f"structure {self._count} is a {type(item).__name__}, and not ASE's Atoms")
                frame = copy_of(item)
            except StopIteration:
                self.has_ended = True
            except Exception as error:
                self.has_ended = True
                self._error = error
            else:
                frame.info.pop(ERROR, None)
                atoms -= max(len(frame), 1)
                self._count += 1
                yield self._count - 1, frame

    def raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def structure_of(self, frame: Atoms) -> Structure:
        """It shares the frame's arrays, and has only the info that the model reads."""
        info = {key: frame.info[key] for key in self._info_keys if key in frame.info}
        return Structure(frame.numbers, frame.positions, frame.cell.array, frame.pbc, info)

    def stays_whole(self, frame: Atoms) -> bool:
        """Say whether it goes to one rank. One with no atoms takes the calculator's way, like a large one."""
        return 0 < len(frame) <= self.limits.whole_atoms

    def finish(self, frame: Atoms, outcome: dict[str, Any] | str) -> Atoms:
        """Give a frame its results or its error, and return it."""
        if isinstance(outcome, str):
            frame.info[ERROR] = outcome
            return frame
        self.blame.forget()
        frame.calc = StoredResults(frame, outcome)
        return frame

    def warn_once(self, index: int, frame: Atoms, pair: ClosePair) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_of(pair, frame.numbers, prefix=f"in structure {index}, ")
