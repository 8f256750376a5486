"""What the convolution's reverse kernels do for a receiver before they visit its edges.

They take its channels in ranges. For each vector of a range's channels, a *record* in scratch memory holds the
receiver's coupled gradients, which all of its edges share. A range is short enough for those to stay in the L1 cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.receiver import ReceiverEdges
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import Path, coupled_gradients, grad_message
from gpcalc.kernels.signature import ROWS

_RECORD_BYTES = 24_000  # of one range of channels; the smallest L1 caches have 32 kB


@dataclass(frozen=True)
class ChannelRange:
    """A range of one input block's channels, with a record in scratch memory for each vector of them."""

    code: Function
    source: int
    first: Value  # channel
    length: int
    lanes: int  # in use
    records: Pointer
    slots: dict[tuple[Path, Expr], int]  # where each item lies in a record

    @contextmanager
    def each_vector(self) -> Iterator[tuple[Value, Pointer]]:
        """A loop, which gives each vector's first channel and its record. One vector needs none."""
        if self.length == self.lanes:
            yield self.first, self.records
            return
        with self.code.loop(0, self.length, self.lanes) as offset:
            yield self.first + offset, self.records + offset * len(self.slots)

    def load(self, record: Pointer, path: Path, item: Expr) -> Value:
        return record.load(self.slots[path, item] * self.code.lanes, self.code.lanes, volatile=True)

    def store(self, record: Pointer, path: Path, item: Expr, value: Value) -> None:
        record.store(self.slots[path, item] * self.code.lanes, value)


class ChannelRanges:
    """It declares the argument `grad_messages`. Each path gets room in a record for the `further_items` too."""

    def __init__(self, edges: ReceiverEdges, target: Target, further_items: tuple[Expr, ...] = ()) -> None:
        self._edges = edges
        self._code = edges.code
        self._spec = spec = edges.spec
        self._target = target
        self._further_items = further_items
        self._grad_messages = edges.code.array("grad_messages", ROWS, width(spec.messages))
        self.formulas = {path: spec.reverse(path) for path in spec.paths}
        self.coupled = {path: coupled_gradients(parts) for path, parts in self.formulas.items()}

    def each(self, receiver: Value, source: int, records: Pointer, scratch_per_edge: int = 0) -> Iterator[ChannelRange]:
        """Write loops over equal ranges of a block's channels, and yield inside each, once its records are filled.

        `scratch_per_edge` is what the kernel has put before the `records`.
        """
        code = self._code
        slots = self._slots(self._spec.paths_from(source))
        most_vectors = max(_RECORD_BYTES // (len(slots) * self._target.vector_bytes), 1)

        for start, stop, lanes in channel_runs(self._spec.inputs[source].channels, code.lanes):
            all_vectors = (stop - start) // lanes
            vectors = max(count for count in range(1, most_vectors + 1) if all_vectors % count == 0)
            self._edges.reserve_scratch(vectors * len(slots) * code.lanes, per_edge=scratch_per_edge)
            with code.loop(start, stop, vectors * lanes) as first:
                channels = ChannelRange(code, source, first, vectors * lanes, lanes, records, slots)
                self._couple(receiver, channels)
                yield channels

    def at_once(self, receiver: Value, sources: list[int], records: Pointer) -> list[ChannelRange]:
        """Fill one record for all of these blocks, of which each has at most one vector of channels."""
        code = self._code
        slots = self._slots([path for path in self._spec.paths if path.source in sources])
        self._edges.reserve_scratch(len(slots) * code.lanes, per_edge=0)
        ranges = []
        for source in sources:
            count = self._spec.inputs[source].channels
            ranges.append(ChannelRange(code, source, code.constant(0, "i64"), count, count, records, slots))
            self._couple(receiver, ranges[-1])
        return ranges

    def _slots(self, paths: list[Path]) -> dict[tuple[Path, Expr], int]:
        items = [(path, item) for path in paths for item in (*self.coupled[path], *self._further_items)]
        return {item: slot for slot, item in enumerate(items)}

    def _couple(self, receiver: Value, channels: ChannelRange) -> None:
        code = self._code
        with channels.each_vector() as (channel, record):
            row = self._grad_messages + (receiver * width(self._spec.messages) + channel)
            for path in self._spec.paths_from(channels.source):
                inputs = {}
                for component, column in enumerate(self._spec.message_offsets(path)):
                    inputs[grad_message(component)] = given(row.load(column, channels.lanes).resize(code.lanes))
                printer = Printer(code, inputs)
                for node in self.coupled[path]:
                    channels.store(record, path, node, printer(node))
