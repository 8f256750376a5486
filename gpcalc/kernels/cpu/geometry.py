"""The two ends of a step: positions to edge vectors, and edge gradients to forces and virials."""

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.cpu.builder import Function, Variable
from gpcalc.kernels.cpu.target import Target


def generate_select(code: Function, _: Target) -> None:
    """Keep the skin list's edges that are shorter than the cutoff.

    (receivers, [cutoff²], skin starts, skin sites, atom of each site, site positions, receiver positions,
    then the results: edge starts, sites, senders, vectors, each receiver's shortest distance²)
    """
    receivers = code.integer_argument()
    limit = code.pointer_argument("double").load(0)
    skin_starts = code.pointer_argument("i64")
    skin_sites, site_atoms = code.pointer_argument("i32"), code.pointer_argument("i32")
    site_positions, positions = code.pointer_argument("double"), code.pointer_argument("double")
    starts = code.pointer_argument("i64")
    sites, senders = code.pointer_argument("i32"), code.pointer_argument("i32")
    vectors, shortest = code.pointer_argument(), code.pointer_argument("double")

    kept = Variable(code.constant(0, "i64"))
    starts.store(0, kept.get())
    with code.loop(0, receivers) as receiver:
        centre = [positions.load(receiver * 3 + axis) for axis in range(3)]
        nearest = Variable(limit)
        with code.loop(skin_starts.load(receiver), skin_starts.load(receiver + 1)) as candidate:
            site, slot = skin_sites.load(candidate).to("i64"), kept.get()
            vector = [site_positions.load(site * 3 + axis) - centre[axis] for axis in range(3)]
            # Always writing, and advancing only if the edge stays, avoids an unpredictable branch.
            sites.store(slot, site)
            senders.store(slot, site_atoms.load(site))
            for axis, component in enumerate(vector):
                vectors.store(slot * 3 + axis, component)
            square = code.dot(vector, vector)
            nearest.set(square.at_most(nearest.get()))
            kept.set(slot + (square < limit).to("i64"))
        starts.store(receiver + 1, kept.get())
        shortest.store(receiver, nearest.get())


def generate_spread(code: Function, _: Target) -> None:
    """(receivers, edge starts, senders, vectors, dE/d vectors, rows of 3 forces and 6 virials to add to)"""
    receivers = code.integer_argument()
    starts, senders = code.pointer_argument("i64"), code.pointer_argument("i32")
    vectors, gradients, rows = (code.pointer_argument(), code.pointer_argument(), code.pointer_argument("double"))

    with code.loop(0, receivers) as receiver:
        sums = [Variable(code.constant(0, "double")) for _ in range(9)]
        with code.loop(starts.load(receiver), starts.load(receiver + 1)) as edge:
            vector = [vectors.load(edge * 3 + axis).to("double") * 0.25 for axis in range(3)]
            slope = [gradients.load(edge * 3 + axis).to("double") for axis in range(3)]
            half_virial = [code.dot([vector[a], vector[b]], [slope[b], slope[a]]) for a, b in VOIGT]
            sender = rows + senders.load(edge).to("i64") * 9
            for column, value in enumerate(slope + half_virial):
                sums[column].set(sums[column].get() + value)
                sender.add(column, value * -1 if column < 3 else value)
        for column, running in enumerate(sums):
            rows.add(receiver * 9 + column, running.get())
