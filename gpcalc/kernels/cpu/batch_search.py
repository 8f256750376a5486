"""The neighbour search of a batch. A receiver looks at every atom of its own structure, and at each one's near images.

The search runs twice: it counts the edges, and then it lists them. A listed edge gets a 64-bit key to be sorted by:

    bits 44 to 62    bits 28 to 43                                     bits 0 to 27
    the receiver     the length, in units of reach / _LENGTH_UNITS     the edge's place before sorting
"""

from collections.abc import Callable
from contextlib import ExitStack

from gpcalc.kernels.cpu.builder import Function, Value, Variable
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS

PLACE_BITS = 28
_RECEIVER_BIT = 44
_LENGTH_UNITS = 2**15


def generate_count(code: Function, _: Target) -> None:
    """Fill `counts`, and for each receiver the squared distance to its nearest sender, and that sender."""
    counts = code.array("counts", ROWS, dtype="int64")
    squares = code.array("squares", ROWS)
    nearest = code.array("nearest", ROWS, dtype="int64")
    pairs = _Pairs(code)

    with code.loop(0, code.count) as row:
        count = Variable(code.constant(0, "i64"))
        least = Variable(pairs.limit)
        closest = Variable(code.constant(0, "i64"))

        def note(sender: Value, _: list[Value], square: Value, is_edge: Value) -> None:
            count.set(count.get() + is_edge.to_index())
            with code.when(is_edge & (square < least.get())):
                least.set(square)
                closest.set(sender)

        pairs.visit(row, note)
        counts.store(row, count.get())
        squares.store(row, least.get())
        nearest.store(row, closest.get())


def generate_list(code: Function, _: Target) -> None:
    """Fill each edge's sender, its shift in Å and its key. A receiver's edges begin at its `first_edges`."""
    first_edges = code.array("first_edges", ROWS, dtype="int64")
    senders = code.array("senders", "edges", dtype="int32")
    shifts = code.array("shifts", "edges", 3)
    keys = code.array("keys", "edges", dtype="int64")
    pairs = _Pairs(code)
    units_per_length = code.constant(_LENGTH_UNITS, code.real) / pairs.reach

    with code.loop(0, code.count) as row:
        edge = Variable(first_edges.load(row))
        receiver_bits = pairs.receivers.load(row) << _RECEIVER_BIT

        def note(sender: Value, shift: list[Value], square: Value, is_edge: Value) -> None:
            with code.when(is_edge):
                place = edge.get()
                senders.store(place, sender)
                for axis, component in enumerate(shift):
                    shifts.store(place * 3 + axis, component)
                units = (code.call("sqrt", square) * units_per_length).to_index()
                keys.store(place, receiver_bits + (units << PLACE_BITS) + place)
                edge.set(place + 1)

        pairs.visit(row, note)


class _Pairs:
    """The arguments and the loops that both kernels have. Both therefore find the very same edges."""

    def __init__(self, code: Function) -> None:
        self._code = code
        self.reach = code.array("reach", 1).load(0)
        self.limit = self.reach * self.reach
        self.receivers = code.array("receivers", ROWS, dtype="int64")
        self._places = code.array("places", ROWS, dtype="int64")  # of each receiver's structure
        self._starts = code.array("starts", "structures_and_one", dtype="int64")
        self._positions = code.array("positions", "atoms", 3)
        self._bases = code.array("bases", "structures", 3, 3)
        self._duals = code.array("duals", "structures", 3, 3)  # rows give fractional coordinates; zero if open
        self._margins = code.array("margins", "structures", 3)  # the reach in those coordinates

    def visit(self, row: Value, note: Callable[[Value, list[Value], Value, Value], None]) -> None:
        """Write the loops over one receiver's candidates. `note` gets the sender, shift, squared length and verdict."""
        code = self._code
        receiver = self.receivers.load(row)
        place = self._places.load(row)
        centre = [self._positions.load(receiver * 3 + axis) for axis in range(3)]
        basis = [[self._bases.load(place * 9 + 3 * vector + axis) for axis in range(3)] for vector in range(3)]
        duals = [[self._duals.load(place * 9 + 3 * vector + axis) for axis in range(3)] for vector in range(3)]
        margins = [self._margins.load(place * 3 + vector) for vector in range(3)]

        with ExitStack() as loops:
            sender = loops.enter_context(code.loop(self._starts.load(place), self._starts.load(place + 1)))
            apart = [self._positions.load(sender * 3 + axis) - centre[axis] for axis in range(3)]
            ranges = []  # of the whole numbers that may take the sender within reach, along each vector
            for dual, margin in zip(duals, margins, strict=True):
                wanted = code.dot(apart, dual) * -1
                first = code.call("ceil", wanted - margin)
                last = code.call("floor", wanted + margin)
                ranges.append((first, (last - first + 1).at_least(0).to_index()))

            shift = [code.constant(0, code.real)] * 3
            is_itself = sender.equals(receiver)
            for vector, (first, count) in zip(basis, ranges, strict=True):
                multiple = first + loops.enter_context(code.loop(0, count)).to(code.real)
                shift = [multiple * along + so_far for along, so_far in zip(vector, shift, strict=True)]
                is_itself = is_itself & multiple.equals(0)
            x, y, z = (distance + offset for distance, offset in zip(apart, shift, strict=True))
            square = x * x + y * y + z * z  # with no `fma`, which the optimiser might fuse in one kernel alone
            note(sender, shift, square, (square < self.limit) & is_itself.equals(0))
