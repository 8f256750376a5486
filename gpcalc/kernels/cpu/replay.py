"""The kernel that replays a plan: it walks through tables of sweeps, runs and launches, and calls the other kernels.

Each thread of a team calls it once. In every sweep, a thread takes the next run that nobody has taken, until there is
none, and then waits until all of the sweep's runs are finished. So no thread ever waits for another to arrive.

A run may add to a *parcel*, which is private memory, and have a closing launch that adds the parcel to a shared array.
Floating-point sums depend on their order, so runs are closed strictly in theirs. A thread does not wait for its turn:
it marks its run as filled and takes another, and whoever finds the oldest open run filled closes it. With n parcels,
run j uses parcel j % n, so it cannot begin before run j − n is closed. With four parcels, for example:

    run      0       1       2        3       4       5        6
    state    closed  closed  running  filled  filled  running  waits for parcel 2
"""

from typing import NamedTuple

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable
from gpcalc.kernels.cpu.system import nanoseconds, wait_while
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS
from gpcalc.runtime.meter import SIGNS, TICKS

MOST_ARGUMENTS = 256  # of a launch
COUNTERS = 8  # for each sweep, of which three are used; the others fill its cache line
_TAKEN, _CLOSED, _CLOSING = range(3)  # the count of runs taken and of runs closed, and whether a thread is closing one


class SweepRow(NamedTuple):
    """A row of the table of sweeps. Its launches lie one after another: the opening, the tiles', the closing."""

    first_run: int
    run_count: int
    tile_size: int
    opening: int  # the first of the launches that are made once for each run, before its tiles
    for_tiles: int  # the first of those that are made for each tile
    closing: int  # the first of those that close a run
    end: int


class RunRow(NamedTuple):
    start: int
    stop: int


class LaunchRow(NamedTuple):
    function: int  # its address
    first_argument: int
    argument_count: int
    phase: int  # the column of `nanoseconds` to which its time is added


class ArgumentRow(NamedTuple):
    """An argument is `base`, plus each of the others times the number of the first row, thread or parcel."""

    base: int
    per_row: int = 0
    per_thread: int = 0
    per_parcel: int = 0


def generate_replay(code: Function, _: Target) -> None:
    """The rows are sweeps. `counters` and `filled` must be zero before the first thread begins."""
    replay = _Replay(code)
    with code.loop(0, code.count) as sweep:
        replay.sweep(sweep)


def _fields(table: Pointer, row: Value, kind: type) -> dict[str, Value]:
    """Load a row of a table whose columns are the fields of `kind`."""
    names = kind._fields  # type: ignore[attr-defined]
    return {name: table.load(row * len(names) + column) for column, name in enumerate(names)}


class _Replay:
    """Writes the kernel. Its methods go from the outermost loop to the innermost."""

    def __init__(self, code: Function) -> None:
        self._code = code
        self._sweeps = code.array("sweeps", ROWS, len(SweepRow._fields), dtype="int64")
        self._counters = code.array("counters", ROWS, COUNTERS, dtype="int64")
        self._runs = code.array("runs", "run_count", len(RunRow._fields), dtype="int64")
        self._filled = code.array("filled", "run_count", dtype="int64")
        self._launches = code.array("launches", "launch_count", len(LaunchRow._fields), dtype="int64")
        self._arguments = code.array("arguments", "argument_count", len(ArgumentRow._fields), dtype="int64")
        self._signs = code.array("signs", SIGNS, dtype="int64")  # the meter's
        self._nanoseconds = code.array("nanoseconds", "phases", dtype="int64")  # this thread's
        thread_and_parcels = code.array("thread_and_parcels", 2, dtype="int64")  # its number, and their count
        self._thread = thread_and_parcels.load(0)
        self._parcels = thread_and_parcels.load(1)
        self._values = Pointer(code, code.stack_slot(f"[{1 + MOST_ARGUMENTS} x i64]"), "i64")

    def sweep(self, number: Value) -> None:
        code = self._code
        sweep = _fields(self._sweeps, number, SweepRow)
        counters = self._counters + number * COUNTERS
        taken = Variable(counters.add_atomically(_TAKEN, 1))
        with code.loop_while(lambda: taken.get() < sweep["run_count"]):
            run = taken.get()
            with code.when(sweep["closing"] < sweep["end"]):
                wait_while(code, lambda: counters.load_atomically(_CLOSED) + self._parcels < run + 1)
            self._fill(sweep, run)
            self._filled.swap_atomically(sweep["first_run"] + run, 1)
            self._close_filled_runs(sweep, counters)
            self._signs.add_atomically(TICKS, 1)
            taken.set(counters.add_atomically(_TAKEN, 1))
        wait_while(code, lambda: counters.load_atomically(_CLOSED) < sweep["run_count"])

    def _fill(self, sweep: dict[str, Value], run: Value) -> None:
        rows = _fields(self._runs, sweep["first_run"] + run, RunRow)
        self._launch_all(sweep["opening"], sweep["for_tiles"], rows["start"], rows["stop"], run)
        with self._code.loop(rows["start"], rows["stop"], sweep["tile_size"]) as first:
            stop = (first + sweep["tile_size"]).at_most(rows["stop"])
            self._launch_all(sweep["for_tiles"], sweep["closing"], first, stop, run)

    def _close_filled_runs(self, sweep: dict[str, Value], counters: Pointer) -> None:
        """A thread that finds another closing leaves. That one looks again after it has let go, so none is missed."""
        code = self._code

        def oldest_is_filled() -> Value:
            oldest = counters.load_atomically(_CLOSED)
            filled = self._filled.load_atomically(sweep["first_run"] + oldest.at_most(sweep["run_count"] - 1))
            return (oldest < sweep["run_count"]) & (filled > 0)

        turned_away = Variable(code.constant(0, "i64"))
        with code.loop_while(lambda: turned_away.get().equals(0) & oldest_is_filled()):
            turned_away.set(counters.swap_atomically(_CLOSING, 1))
            with code.when(turned_away.get().equals(0)):
                with code.when(oldest_is_filled()):  # another thread may have closed it in the meantime
                    run = counters.load_atomically(_CLOSED)
                    rows = _fields(self._runs, sweep["first_run"] + run, RunRow)
                    self._launch_all(sweep["closing"], sweep["end"], rows["start"], rows["stop"], run)
                    counters.add_atomically(_CLOSED, 1)
                counters.swap_atomically(_CLOSING, 0)

    def _launch_all(self, first_launch: Value, end_launch: Value, first: Value, stop: Value, run: Value) -> None:
        """Make some launches on the rows from `first` up to `stop`."""
        code = self._code
        with code.loop(first_launch, end_launch) as number:
            launch = _fields(self._launches, number, LaunchRow)
            parcel = run % self._parcels
            self._values.store(0, stop - first)
            with code.loop(0, launch["argument_count"]) as position:
                rule = _fields(self._arguments, launch["first_argument"] + position, ArgumentRow)
                offset = rule["per_row"] * first + rule["per_thread"] * self._thread + rule["per_parcel"] * parcel
                self._values.store(position + 1, rule["base"] + offset)
            began = nanoseconds(code)
            code.call_kernel(launch["function"], self._values)
            self._nanoseconds.add(launch["phase"], nanoseconds(code) - began)
