"""The two ends of a step: positions to edge vectors, and their gradients to forces and virials."""

from collections.abc import Callable

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

_COLUMNS = 3 + len(VOIGT)  # forces and virials


def _row(array: Pointer, row: Value) -> list[Value]:
    return [array.load(row * 3 + axis) for axis in range(3)]


def _times(code: Function, vector: list[Value], matrix: Pointer) -> list[Value]:
    """vector @ matrix, for a matrix of 3 × 3."""
    return [code.dot(vector, [matrix.load(row * 3 + column) for row in range(3)]) for column in range(3)]


def generate_unwrap(code: Function, _: Target) -> None:
    """As the chore `unwrap`."""
    given = code.array("given", "owned", 3)
    order = code.array("order", ROWS, dtype="int64")
    reference = code.array("reference", ROWS, 3)
    periodic_basis = code.array("lattice", 2, 3, 3)
    inverse = periodic_basis + 9
    positions = code.array("positions", ROWS, 3)

    with code.loop(0, code.count) as atom:
        position = _row(given, order.load(atom))
        moves = zip(_times(code, position, inverse), _row(reference, atom), strict=True)
        wraps = [code.call("rint", now - earlier) for now, earlier in moves]
        for axis, shift in enumerate(_times(code, wraps, periodic_basis)):
            positions.store(atom * 3 + axis, position[axis] - shift)


def generate_place_sites(code: Function, _: Target) -> None:
    """As the chore `place_sites`."""
    positions = code.array("positions", "local", 3)
    site_atoms = code.array("site_atoms", ROWS, dtype="int32")
    site_shifts = code.array("site_shifts", ROWS, 3)
    periodic_basis = code.array("lattice", 2, 3, 3)
    site_positions = code.array("site_positions", ROWS, 3)

    with code.loop(0, code.count) as site:
        position = _row(positions, site_atoms.load(site).to_index())
        for axis, shift in enumerate(_times(code, _row(site_shifts, site), periodic_basis)):
            site_positions.store(site * 3 + axis, position[axis] + shift)


def generate_select(code: Function, _: Target) -> None:
    """Keep the skin list's edges that are shorter than the cutoff, and note each one's site."""
    sites = code.array("edge_sites", "candidates", dtype="int32")
    _select(code, note_edge=sites.store)


def generate_select_for_plan(code: Function, _: Target) -> None:
    """As the chore `select`: it notes each edge's element, and clears its gradient."""
    site_numbers = code.array("site_numbers", "sites", dtype="int32")
    sender_numbers = code.array("sender_numbers", "candidates", dtype="int32")
    grad_vectors = code.array("grad_vectors", "candidates", 3)

    def note_edge(slot: Value, site: Value) -> None:
        sender_numbers.store(slot, site_numbers.load(site))
        grad_vectors.store(slot * 3, code.constant(0, code.real, lanes=3))

    _select(code, note_edge)


def _select(code: Function, note_edge: Callable[[Value, Value], None]) -> None:
    """The rows are all the owned atoms at once. `note_edge(slot, site)` writes what else is wanted of an edge."""
    limit = code.array("squared_cutoff", 1, dtype="float64").load(0)
    skin_starts = code.array("skin_starts", ROWS_AND_ONE, dtype="int64")
    skin_sites = code.array("skin_sites", "candidates", dtype="int32")
    site_atoms = code.array("site_atoms", "sites", dtype="int32")
    site_positions = code.array("site_positions", "sites", 3, dtype="float64")
    positions = code.array("positions", ROWS, 3, dtype="float64")
    # The results have room for every candidate.
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    senders = code.array("senders", "candidates", dtype="int32")
    vectors = code.array("vectors", "candidates", 3)
    shortest = code.array("shortest", ROWS, dtype="float64")  # the squared distance to the nearest sender

    kept = Variable(code.constant(0, "i64"))
    starts.store(0, kept.get())
    with code.loop(0, code.count) as receiver:
        centre = _row(positions, receiver)
        nearest = Variable(limit)
        with code.loop(skin_starts.load(receiver), skin_starts.load(receiver + 1)) as candidate:
            site = skin_sites.load(candidate).to_index()
            slot = kept.get()
            vector = [site_positions.load(site * 3 + axis) - centre[axis] for axis in range(3)]
            # Always writing, and advancing only if the edge stays, avoids an unpredictable branch.
            note_edge(slot, site)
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

    def by_voigt(vector: Value, place: int) -> Value:
        return code.shuffle(vector, vector, [axes[place] for axes in VOIGT])

    with code.loop(0, code.count) as receiver:
        force = Variable(code.constant(0, "double", lanes=3))
        virial = Variable(code.constant(0, "double", lanes=6))
        with code.loop(starts.load(receiver), starts.load(receiver + 1)) as edge:
            # One half makes the virial symmetric, and another shares it between the edge's ends.
            quarter_vector = vectors.load(edge * 3, lanes=3).to("double") * 0.25
            gradient = grad_vectors.load(edge * 3, lanes=3).to("double")
            half_virial = code.dot(
                [by_voigt(quarter_vector, 0), by_voigt(quarter_vector, 1)],
                [by_voigt(gradient, 1), by_voigt(gradient, 0)],
            )
            force.set(force.get() + gradient)
            virial.set(virial.get() + half_virial)
            sender = rows + senders.load(edge).to_index() * _COLUMNS
            sender.add(0, gradient * -1)  # the two ends get opposite forces, and the same virial
            sender.add(3, half_virial)
        rows.add(receiver * _COLUMNS, force.get())
        rows.add(receiver * _COLUMNS + 3, virial.get())
