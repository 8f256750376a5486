"""Kernels for a thread's private sums: number a run's distinct senders, and add its rows to the shared ones."""

from gpcalc.kernels.cpu.builder import Function, Variable, channel_runs
from gpcalc.kernels.cpu.target import Target


def generate_numbering(code: Function, _: Target) -> None:
    """(edges, senders, slot of each edge, [count, distinct senders...], slot of each atom)

    The last array needs no clearing: a slot counts only if the list of distinct senders confirms it.
    """
    edges = code.integer_argument()
    senders, slots, header, by_atom = (code.pointer_argument("i32") for _ in range(4))
    distinct = header + 1
    count = Variable(code.constant(0, "i32"))
    with code.loop(0, edges) as edge:
        sender = senders.load(edge)
        distinct.store(count.get(), sender)
        slot = by_atom.load(sender).at_most(count.get())
        slot = distinct.load(slot).differs(sender).select(count.get(), slot)
        count.set(count.get().at_least(slot + 1))
        by_atom.store(sender, slot)
        slots.store(edge, slot)
    header.store(0, count.get())


def generate_commit(code: Function, _: Target, row_width: int) -> None:
    """([count, distinct senders...], private sums, shared sums). Leaves the private sums zero."""
    header = code.pointer_argument("i32")
    private, shared = code.pointer_argument(), code.pointer_argument()
    with code.loop(0, header.load(0).to("i64")) as slot:
        source, target = private + slot * row_width, shared + header.load(slot + 1).to("i64") * row_width
        for start, stop, lanes in channel_runs(row_width, code.lanes):
            with code.loop(start, stop, lanes) as column:
                target.add(column, source.load(column, lanes))
                source.store(column, code.zeros().resize(lanes))
