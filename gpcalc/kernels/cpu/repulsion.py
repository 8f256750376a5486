"""The repulsion of close pairs, for a tile of receivers. Few edges are short enough, so it takes one at a time."""

from gpcalc.kernels.cpu.builder import Function
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.ops.repulsion import DISTANCE, EXPONENTIALS, PAIR, SCREENING, energy_and_slope
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE


def generate_repel(code: Function, _: Target, power: int, edge_dtype: str) -> None:
    """It adds to `energies` and `grad_vectors`. The kernel's own reals are float64."""
    elements = code.size("elements")
    pairs = code.array("pairs", "elements", "elements", len(PAIR))
    screening = code.array("screening", EXPONENTIALS, 2)
    scales = code.array("scales", ROWS)
    receiver_numbers = code.array("receiver_numbers", ROWS, dtype="int64")
    starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    sender_numbers = code.array("sender_numbers", "edges", dtype="int32")
    vectors = code.array("vectors", "edges", 3, dtype=edge_dtype)
    energies = code.array("energies", ROWS)
    grad_vectors = code.array("grad_vectors", "edges", 3, dtype=edge_dtype)

    with code.loop(0, code.count) as receiver, code.loop(starts.load(receiver), starts.load(receiver + 1)) as edge:
        pair = pairs + (receiver_numbers.load(receiver) * elements + sender_numbers.load(edge).to_index()) * len(PAIR)
        vector = [vectors.load(edge * 3 + axis).to("double") for axis in range(3)]
        square = code.dot(vector, vector)
        limit = pair.load(0)
        with code.when(square < limit * limit):
            distance = code.call("sqrt", square)
            values = {DISTANCE: distance}
            values |= {node: pair.load(column) for column, node in enumerate(PAIR)}
            values |= {node: screening.load(index) for index, node in enumerate(SCREENING)}
            printer = Printer(code, {node: given(code.broadcast(value, code.lanes)) for node, value in values.items()})
            energy, slope = (printer(node).resize(1) * scales.load(receiver) for node in energy_and_slope(power))
            energies.add(receiver, energy)
            for axis, component in enumerate(vector):
                grad_vectors.add(edge * 3 + axis, (slope * component / distance).to(grad_vectors.element))
