"""The inner loop of the neighbour search: which of a receiver's candidates lie within reach.

Each edge gets one 64-bit key, since sorting by that is much faster than sorting by three arrays:

    bits 52 to 62                  bits 32 to 51                     bits 0 to 31
    the receiver, in its launch    the length, in units of           the sender's site
                                   reach / _LENGTH_UNITS
"""

from gpcalc.kernels.cpu.builder import Function, Variable
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

MOST_RECEIVERS = 1024
_RECEIVER_BIT = 52
_LENGTH_BIT = 32
_LENGTH_UNITS = 2**19


def generate_search(code: Function, _: Target) -> None:
    """It fills `edge_starts`, `keys` and `lengths`. The rows are receivers, and `backends.columns` explains places."""
    code.signature.most_rows = MOST_RECEIVERS
    reach = code.array("reach", 1).load(0)
    points = code.array("points", "places", 3)
    site_of_place = code.array("site_of_place", "places", dtype="int64")
    own_places = code.array("own_places", ROWS, dtype="int64")
    runs = code.array("runs", ROWS, "run_count", 2, dtype="int32")
    # The results have room for every candidate.
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    keys = code.array("keys", "candidates", dtype="int64")
    lengths = code.array("lengths", "candidates")
    run_count = code.size("run_count")
    limit = reach * reach
    units_per_length = code.constant(_LENGTH_UNITS, code.real) / reach

    kept = Variable(code.constant(0, "i64"))
    starts.store(0, kept.get())
    with code.loop(0, code.count) as receiver:
        own_place = own_places.load(receiver)
        centre = [points.load(own_place * 3 + axis) for axis in range(3)]
        with (
            code.loop(receiver * run_count, (receiver + 1) * run_count) as run,
            code.loop(runs.load(run * 2).to_index(), runs.load(run * 2 + 1).to_index()) as place,
        ):
            vector = [points.load(place * 3 + axis) - centre[axis] for axis in range(3)]
            square = code.dot(vector, vector)
            # Always writing, and advancing only for an edge, avoids an unpredictable branch.
            keys.store(kept.get(), place)
            lengths.store(kept.get(), square)
            kept.set(kept.get() + ((square < limit) & place.differs(own_place)).to_index())
        starts.store(receiver + 1, kept.get())

        # So far an edge's entries hold its place and its squared length.
        with code.loop(starts.load(receiver), kept.get()) as edge:
            length = code.call("sqrt", lengths.load(edge))
            units = (length * units_per_length).to_index()
            site = site_of_place.load(keys.load(edge))
            keys.store(edge, (receiver << _RECEIVER_BIT) + (units << _LENGTH_BIT) + site)
            lengths.store(edge, length)
