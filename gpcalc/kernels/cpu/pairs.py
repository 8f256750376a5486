"""A sum over pairs, streamed. Each lane holds one receiver of a group, and all of them meet one sender at a time."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.cpu.builder import Function, Value, Variable
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.ops.harmonics import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum
from gpcalc.kernels.signature import ROWS


def generate_pair_sum(code: Function, _: Target, spec: PairSum) -> None:
    """It fills `results`. The rows are groups of receivers, and `backends.plain_pair_sum` describes the arrays."""
    lanes = code.lanes
    runs = code.array("runs", ROWS, "run_count", 2, dtype="int32")
    site_atoms = code.array("site_atoms", "site_count", dtype="int64")
    kinds = code.array("kinds", "atoms", dtype="int64")
    centres = code.array("centres", ROWS, 3, lanes)
    sites = code.array("sites", "site_count", 3)
    owns = code.array("owns", ROWS, "kind_count", spec.own_columns, lanes)
    others = code.array("others", "atoms", spec.other_columns)
    results = code.array("results", ROWS, len(spec.terms), lanes)
    run_count = code.size("run_count")
    kind_count = code.size("kind_count")
    ones = code.constant(1, code.real, lanes)

    with code.loop(0, code.count) as group:
        sums = [Variable(code.zeros()) for _ in spec.terms]
        centre = centres + group * (3 * lanes)
        with (
            code.loop(group * run_count, (group + 1) * run_count) as run,
            code.loop(runs.load(run * 2).to_index(), runs.load(run * 2 + 1).to_index()) as site,
        ):
            vector = [sites.load(site * 3 + axis) - centre.load(axis * lanes, lanes) for axis in range(3)]
            square = code.dot(vector, vector)
            atom = site_atoms.load(site)
            # One in the lanes whose sender is too far away, or is the receiver itself, and zero in the others.
            outside = (square > spec.cutoff**2).select(ones, square.equals(0).select(ones, 0))
            own = owns + (group * kind_count + kinds.load(atom)) * (spec.own_columns * lanes)

            inputs: dict[Expr, Callable[[], Value]] = {SQUARE: given(square + outside), INSIDE: given(ones - outside)}
            inputs |= {node: given(component) for node, component in zip(VECTOR, vector, strict=True)}
            inputs |= {symbol("own", k): partial(own.load, k * lanes, lanes) for k in range(spec.own_columns)}
            other = others + atom * spec.other_columns
            inputs |= {symbol("other", k): partial(other.load, k) for k in range(spec.other_columns)}
            printer = Printer(code, inputs)
            for running, term in zip(sums, spec.terms, strict=True):
                running.set(printer.accumulate(running.get(), term))
        for index, running in enumerate(sums):
            results.store((group * len(spec.terms) + index) * lanes, running.get())
