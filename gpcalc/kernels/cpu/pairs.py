"""A sum over pairs, streamed. The SIMD lanes are a group of receivers, which all meet one sender at a time."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.cpu.builder import Function, Value, Variable
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.ops.convolution import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum


def generate_pair_sum(code: Function, _: Target, spec: PairSum) -> None:
    """(groups, runs for each, kinds, runs [group, run, first and last + 1], each site's atom, each atom's kind,
    centres [group, axis, lane], sites [site, axis], own values [group, kind, column, lane], other values
    [atom, column], results [group, term, lane])"""
    groups, run_count, kind_count = (code.integer_argument() for _ in range(3))
    runs, site_atoms, kinds = code.pointer_argument("i32"), code.pointer_argument("i64"), code.pointer_argument("i64")
    centres, sites, owns, others, results = (code.pointer_argument() for _ in range(5))
    terms, lanes = spec.terms(), code.lanes
    ones = code.constant(1, code.real, lanes)

    with code.loop(0, groups) as group:
        sums = [Variable(code.zeros()) for _ in terms]
        centre = centres + group * (3 * lanes)
        with (
            code.loop(group * run_count, (group + 1) * run_count) as run,
            code.loop(runs.load(run * 2).to("i64"), runs.load(run * 2 + 1).to("i64")) as site,
        ):
            vector = [sites.load(site * 3 + axis) - centre.load(axis * lanes, lanes) for axis in range(3)]
            square, atom = code.dot(vector, vector), site_atoms.load(site)
            outside = (square > spec.cutoff**2).select(ones, square.equals(0).select(ones, 0))
            own = owns + (group * kind_count + kinds.load(atom)) * (spec.own_columns * lanes)
            inputs: dict[Expr, Callable[[], Value]] = dict(zip(VECTOR, map(given, vector), strict=True))
            inputs |= {SQUARE: given(square + outside), INSIDE: given(ones - outside)}
            inputs |= {symbol("own", k): partial(own.load, k * lanes, lanes) for k in range(spec.own_columns)}
            other = others + atom * spec.other_columns
            inputs |= {symbol("other", k): partial(other.load, k) for k in range(spec.other_columns)}
            printer = Printer(code, inputs)
            for running, term in zip(sums, terms, strict=True):
                running.set(printer.accumulate(running.get(), term))
        for index, running in enumerate(sums):
            results.store((group * len(terms) + index) * lanes, running.get())
