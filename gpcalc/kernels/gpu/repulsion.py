"""The repulsion of close pairs, for a tile of receivers. Edges are the lanes."""

from gpcalc.kernels.gpu.geometry import edges_as_lanes, load_vector, squared_length
from gpcalc.kernels.gpu.source import WARP, Module, Printer
from gpcalc.kernels.ops.repulsion import DISTANCE, EXPONENTIALS, PAIR, SCREENING, energy_and_slope
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE


def generate_repel(module: Module, power: int) -> None:
    """It adds to `energies` and `grad_vectors`. Only the edges have the kernel's dtype: it computes in float64."""
    code = module.kernel()
    code.array("pairs", "elements", "elements", len(PAIR), dtype="float64")
    code.array("screening", EXPONENTIALS, 2, dtype="float64")
    code.array("scales", ROWS, dtype="float64")
    code.array("receiver_numbers", ROWS, dtype="int64")
    code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    code.array("sender_numbers", "edges", dtype="int32")
    code.array("vectors", "edges", 3)
    code.array("energies", ROWS, dtype="float64")
    code.array("grad_vectors", "edges", 3)
    code.size("elements")
    code.tile(WARP)

    scale = code.load("scales + row")
    own_pairs = code.let(f"pairs + tl.load(receiver_numbers + row) * elements * {len(PAIR)}")
    running = code.zeros("tl.float64")
    with edges_as_lanes(code, "edge_starts"):
        pair = code.let(f"{own_pairs} + tl.load(sender_numbers + edge) * {len(PAIR)}")
        vector = load_vector(code, "vectors", "edge")
        distance = code.let(f"tl.sqrt({squared_length(code, vector)})")
        values = {DISTANCE: distance}
        values |= {node: code.load(f"{pair} + {column}") for column, node in enumerate(PAIR)}
        values |= {node: code.load(f"screening + {index}") for index, node in enumerate(SCREENING)}
        limit = values[PAIR[0]]
        close = code.let(f"live & ({distance} < {limit})")
        energy, slope = map(Printer(code, values), energy_and_slope(power))
        code.line(f"{running} += tl.where({close}, {energy}, 0.0)")
        factor = code.let(f"{scale} * {slope} / {distance}")
        for axis, component in enumerate(vector):
            code.add_atomically(f"grad_vectors + edge * 3 + {axis}", f"({factor} * {component}).to({code.real})", close)
    code.add_atomically("energies + row", f"{scale} * {code.row_sum(running)}", "present")
