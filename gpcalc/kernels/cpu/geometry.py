"""The two ends of a step: positions to edge vectors, and edge grad_vectors to forces and virials."""

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.cpu.builder import Function, Variable
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

_COLUMNS = 3 + len(VOIGT)  # forces and virials


def generate_select(code: Function, _: Target) -> None:
    """Keep the skin list's edges that are shorter than the cutoff. The rows are all the owned atoms at once."""
    limit = code.array("squared_cutoff", 1, dtype="float64").load(0)
    skin_starts = code.array("skin_starts", ROWS_AND_ONE, dtype="int64")
    skin_sites = code.array("skin_sites", "candidates", dtype="int32")
    site_atoms = code.array("site_atoms", "sites", dtype="int32")
    site_positions = code.array("site_positions", "sites", 3, dtype="float64")
    positions = code.array("positions", ROWS, 3, dtype="float64")
    # The results have room for every candidate.
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    sites = code.array("edge_sites", "candidates", dtype="int32")
    senders = code.array("senders", "candidates", dtype="int32")
    vectors = code.array("vectors", "candidates", 3)
    shortest = code.array("shortest", ROWS, dtype="float64")  # the squared distance to the nearest sender

    kept = Variable(code.constant(0, "i64"))
    starts.store(0, kept.get())
    with code.loop(0, code.count) as receiver:
        centre = [positions.load(receiver * 3 + axis) for axis in range(3)]
        nearest = Variable(limit)
        with code.loop(skin_starts.load(receiver), skin_starts.load(receiver + 1)) as candidate:
            site = skin_sites.load(candidate).to_index()
            slot = kept.get()
            vector = [site_positions.load(site * 3 + axis) - centre[axis] for axis in range(3)]
            # Always writing, and advancing only if the edge stays, avoids an unpredictable branch.
            sites.store(slot, site)
            senders.store(slot, site_atoms.load(site))
            for axis, component in enumerate(vector):
                vectors.store(slot * 3 + axis, component)
            square = code.dot(vector, vector)
            nearest.set(square.at_most(nearest.get()))
            kept.set(slot + (square < limit).to_index())
        starts.store(receiver + 1, kept.get())
        shortest.store(receiver, nearest.get())


def generate_spread(code: Function, _: Target) -> None:
    """Add each edge's gradient to the forces and virials of its two ends. The rows are all the owned atoms at once."""
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    senders = code.array("senders", "edges", dtype="int32")
    vectors = code.array("vectors", "edges", 3)
    grad_vectors = code.array("grad_vectors", "edges", 3)
    rows = code.array("forces_and_virials", "local", _COLUMNS, dtype="float64")

    with code.loop(0, code.count) as receiver:
        sums = [Variable(code.constant(0, "double")) for _ in range(_COLUMNS)]
        with code.loop(starts.load(receiver), starts.load(receiver + 1)) as edge:
            # One half makes the virial symmetric, and another shares it between the edge's ends.
            quarter_vector = [vectors.load(edge * 3 + axis).to("double") * 0.25 for axis in range(3)]
            gradient = [grad_vectors.load(edge * 3 + axis).to("double") for axis in range(3)]
            half_virial = [
                code.dot([quarter_vector[a], quarter_vector[b]], [gradient[b], gradient[a]]) for a, b in VOIGT
            ]
            sender = rows + senders.load(edge).to_index() * _COLUMNS
            for column, value in enumerate(gradient + half_virial):
                sums[column].set(sums[column].get() + value)
                is_force = column < 3  # the two ends get opposite forces, and the same virial
                sender.add(column, value * -1 if is_force else value)
        for column, running in enumerate(sums):
            rows.add(receiver * _COLUMNS + column, running.get())
