"""The two ends of a step: positions to edge vectors, and their gradients to forces and virials.

Each kernel does the chore of its name, except that `select` is two kernels with a prefix sum between them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.gpu.source import WARP, Module, Source
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE

_COLUMNS = 3 + len(VOIGT)  # forces and virials


def load_vector(code: Source, array: str, row: str) -> list[str]:
    """A row of an array with three columns, in float64."""
    return [code.let(f"tl.load({array} + {row} * 3 + {axis}).to(tl.float64)") for axis in range(3)]


def squared_length(code: Source, vector: list[str]) -> str:
    """The compiler has no choice of what to fuse, so all kernels get the same bits."""
    x, y, z = vector
    return code.let(f"tl.fma({z}, {z}, tl.fma({y}, {y}, {x} * {x}))")


@contextmanager
def edges_as_lanes(code: Source, starts: str) -> Iterator[None]:
    """After `tile`: a loop over each row's edges.

    In the source it defines `edge`. A lane past the row's last edge is not `live`, and reads the list's first.
    """
    first = code.load(f"{starts} + row")
    edge_count = code.let(f"tl.where(present, tl.load({starts} + row + 1) - {first}, 0).to(tl.int32)")
    with code.loop(0, code.let(f"tl.max({edge_count})"), code.lanes) as step:
        code.line(f"live = {step} + lane < {edge_count}")
        code.line(f"edge = tl.where(live, {first} + {step} + lane, 0)")
        yield


def _times(code: Source, vector: list[str], matrix: str) -> list[str]:
    """vector @ matrix, for a matrix of 3 × 3."""
    return [
        code.let(" + ".join(f"{vector[row]} * tl.load({matrix} + {row * 3 + column})" for row in range(3)))
        for column in range(3)
    ]


def generate_unwrap(module: Module) -> None:
    """Atoms are the lanes."""
    code = module.kernel()
    code.array("given", "owned", 3)
    code.array("order", ROWS, dtype="int64")
    code.array("reference", ROWS, 3)
    code.array("lattice", 2, 3, 3)
    code.array("positions", ROWS, 3)
    code.tile(1)

    position = load_vector(code, "given", code.load("order + row"))
    moves = zip(_times(code, position, "lattice + 9"), load_vector(code, "reference", "row"), strict=True)
    wraps = [code.let(f"tl.floor({now} - {earlier} + 0.5)") for now, earlier in moves]
    for axis, shift in enumerate(_times(code, wraps, "lattice")):
        code.store(f"positions + row * 3 + {axis}", f"{position[axis]} - {shift}", "present")


def generate_place_sites(module: Module) -> None:
    """Sites are the lanes."""
    code = module.kernel()
    code.array("positions", "local", 3)
    code.array("site_atoms", ROWS, dtype="int32")
    code.array("site_shifts", ROWS, 3)
    code.array("lattice", 2, 3, 3)
    code.array("site_positions", ROWS, 3)
    code.tile(1)

    position = load_vector(code, "positions", code.let("tl.load(site_atoms + row).to(tl.int64)"))
    for axis, shift in enumerate(_times(code, load_vector(code, "site_shifts", "row"), "lattice")):
        code.store(f"site_positions + row * 3 + {axis}", f"{position[axis]} + {shift}", "present")


class _Candidates:
    """What both kernels of `select` have: the skin list, and the test of its edges, on which they must agree."""

    def __init__(self, code: Source) -> None:
        self._code = code
        code.array("squared_cutoff", 1, dtype="float64")
        code.array("skin_starts", ROWS_AND_ONE, dtype="int64")
        code.array("skin_sites", "candidates", dtype="int32")
        code.array("site_positions", "sites", 3, dtype="float64")
        code.array("positions", ROWS, 3, dtype="float64")
        code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        code.tile(WARP)
        code.line("limit = tl.load(squared_cutoff)")
        self._centre = load_vector(code, "positions", "row")

    @contextmanager
    def loop(self) -> Iterator[list[str]]:
        """It gives each candidate's vector. In the source it defines its `site`, its `square`, and if it is `kept`."""
        code = self._code
        with edges_as_lanes(code, "skin_starts"):
            code.line("site = tl.load(skin_sites + edge).to(tl.int64)")
            ends = zip(load_vector(code, "site_positions", "site"), self._centre, strict=True)
            vector = [code.let(f"{sender} - {receiver}") for sender, receiver in ends]
            code.line(f"square = {squared_length(code, vector)}")
            code.line("kept = live & (square < limit)")
            yield vector


def generate_count_edges(module: Module) -> None:
    """It fills `shortest`, and `edge_starts` with a zero and then each row's number of edges within the cutoff."""
    code = module.kernel()
    candidates = _Candidates(code)
    code.array("shortest", ROWS, dtype="float64")

    counts = code.zeros("tl.int32")
    nearest = code.let(f"{code.zeros('tl.float64')} + limit")
    with candidates.loop():
        code.line(f"{counts} += kept.to(tl.int32)")
        code.line(f"{nearest} = tl.where(kept, tl.minimum({nearest}, square), {nearest})")
    code.store("edge_starts + row", "row", "place == 0")
    code.store("edge_starts + row + 1", f"{code.row_sum(counts)}.to(tl.int64)", "present")
    code.store("shortest + row", f"tl.min({nearest}, axis=1, keep_dims=True)", "present")


def generate_fill_edges(module: Module) -> None:
    """From the finished `edge_starts`, it fills the arrays over edges, in the order of the skin list."""
    code = module.kernel()
    candidates = _Candidates(code)
    code.array("site_atoms", "sites", dtype="int32")
    code.array("site_numbers", "sites", dtype="int32")
    code.array("senders", "candidates", dtype="int32")
    code.array("sender_numbers", "candidates", dtype="int32")
    code.array("vectors", "candidates", 3)
    code.array("grad_vectors", "candidates", 3)

    zeros = code.zeros()
    next_slot = code.load("edge_starts + row")
    with candidates.loop() as vector:
        ones = code.let("kept.to(tl.int32)")
        slot = code.let(f"{next_slot} + tl.cumsum({ones}, axis=1) - 1")
        code.store(f"senders + {slot}", code.load("site_atoms + site"), "kept")
        code.store(f"sender_numbers + {slot}", code.load("site_numbers + site"), "kept")
        for axis, component in enumerate(vector):
            code.store(f"vectors + {slot} * 3 + {axis}", f"{component}.to({code.real})", "kept")
            code.store(f"grad_vectors + {slot} * 3 + {axis}", zeros, "kept")
        code.line(f"{next_slot} += {code.row_sum(ones)}")


def generate_spread(module: Module) -> None:
    """It adds to `forces_and_virials`. The rows are all the owned atoms at once."""
    code = module.kernel()
    code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    code.array("senders", "edges", dtype="int32")
    code.array("vectors", "edges", 3)
    code.array("grad_vectors", "edges", 3)
    code.array("forces_and_virials", "local", _COLUMNS, dtype="float64")
    code.tile(WARP)

    sums = [code.zeros("tl.float64") for _ in range(_COLUMNS)]
    with edges_as_lanes(code, "edge_starts"):
        vector = load_vector(code, "vectors", "edge")
        gradient = load_vector(code, "grad_vectors", "edge")
        # One half makes the virial symmetric, and another shares it between the edge's ends.
        half_virial = [
            code.let(f"0.25 * ({vector[a]} * {gradient[b]} + {vector[b]} * {gradient[a]})") for a, b in VOIGT
        ]
        sender = code.let(f"forces_and_virials + tl.load(senders + edge).to(tl.int64) * {_COLUMNS}")
        for column, value in enumerate(gradient + half_virial):
            code.line(f"{sums[column]} += tl.where(live, {value}, 0.0)")
            is_force = column < 3  # the two ends get opposite forces, and the same virial
            code.add_atomically(f"{sender} + {column}", f"-{value}" if is_force else value, "live")
    for column, running in enumerate(sums):
        code.add_atomically(f"forces_and_virials + row * {_COLUMNS} + {column}", code.row_sum(running), "present")
