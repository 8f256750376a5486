"""Kernels for a thread's private sums: number a run's distinct senders, and add its rows to the shared ones."""

from gpcalc.kernels.cpu.builder import Function, Variable, channel_runs
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS_AND_ONE


def generate_numbering(code: Function, _: Target) -> None:
    """Number the distinct senders of some receivers, which are the rows, in the order in which they first appear.

    `slot_of_atom` needs no clearing: a slot counts only if the list of distinct senders confirms it.
    """
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    senders = code.array("senders", "edges", dtype="int32")
    slots = code.array("slots", "edges", dtype="int32")  # result: the number of each edge's sender
    distinct = code.array("distinct", "room", dtype="int32")  # result: the sender that has each number; one is spare
    distinct_count = code.array("distinct_count", 1, dtype="int32")  # result
    slot_of_atom = code.array("slot_of_atom", "atoms", dtype="int32")  # scratch

    count = Variable(code.constant(0, "i32"))
    with code.loop(starts.load(0), starts.load(code.count)) as edge:
        sender = senders.load(edge)
        # The sender is always listed next, and the count passes it only if it has no earlier slot. So nothing branches.
        distinct.store(count.get(), sender)
        slot = slot_of_atom.load(sender).at_most(count.get())
        slot = distinct.load(slot).differs(sender).select(count.get(), slot)
        count.set(count.get().at_least(slot + 1))
        slot_of_atom.store(sender, slot)
        slots.store(edge, slot)
    distinct_count.store(0, count.get())


def generate_commit(code: Function, _: Target, row_width: int) -> None:
    """Add each row of `private` that is in use to the row of `shared` that `distinct` names, and leave it zero."""
    distinct = code.array("distinct", "room", dtype="int32")
    distinct_count = code.array("distinct_count", 1, dtype="int32")
    private = code.array("private", "room", row_width)
    shared = code.array("shared", "atoms", row_width)

    with code.loop(0, distinct_count.load(0).to_index()) as slot:
        source = private + slot * row_width
        target = shared + distinct.load(slot).to_index() * row_width
        for start, stop, lanes in channel_runs(row_width, code.lanes):
            with code.loop(start, stop, lanes) as column:
                target.add(column, source.load(column, lanes))
                source.store(column, code.zeros().resize(lanes))
