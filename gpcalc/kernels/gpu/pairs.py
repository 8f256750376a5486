"""A sum over pairs, streamed. Each lane holds one receiver of a group, and all of them meet one sender at a time."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.gpu.source import WARP, Module, Printer
from gpcalc.kernels.ops.harmonics import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum
from gpcalc.kernels.signature import ROWS


def generate_pair_sum(module: Module, spec: PairSum) -> None:
    """It fills `results`. The rows are groups of receivers, and `backends.plain_pair_sum` describes the arrays."""
    code = module.kernel()
    code.array("runs", ROWS, "run_count", 2, dtype="int32")
    code.array("site_atoms", "site_count", dtype="int64")
    code.array("kinds", "atoms", dtype="int64")
    code.array("centres", ROWS, 3, WARP)
    code.array("sites", "site_count", 3)
    code.array("owns", ROWS, "kind_count", spec.own_columns, WARP)
    code.array("others", "atoms", spec.other_columns)
    code.array("results", ROWS, len(spec.terms), WARP)
    code.size("run_count")
    code.size("kind_count")
    code.line("group = tl.program_id(0).to(tl.int64)")
    code.line(f"lane = tl.arange(0, {WARP})")
    centre = [code.load(f"centres + (group * 3 + {axis}) * {WARP} + lane") for axis in range(3)]
    terms = spec.terms
    sums = [code.let(f"tl.zeros([{WARP}], {code.real})") for _ in terms]
    with code.loop(0, "run_count") as run:
        bounds = code.let(f"runs + (group * run_count + {run}) * 2")
        with code.loop(code.load(bounds), code.load(f"{bounds} + 1")) as site:
            vector = [code.let(f"tl.load(sites + {site} * 3 + {axis}) - {centre[axis]}") for axis in range(3)]
            square = code.let(" + ".join(f"{component} * {component}" for component in vector))
            atom = code.load(f"site_atoms + {site}")
            inside = code.let(f"({square} > 0.0) & ({square} - {spec.cutoff**2!r} <= 0.0)")
            own = code.let(f"owns + (group * kind_count + tl.load(kinds + {atom})) * {spec.own_columns * WARP} + lane")
            inputs: dict[Expr, str | Callable[[], str]] = dict(zip(VECTOR, vector, strict=True))
            inputs[SQUARE] = code.let(f"tl.where({inside}, {square}, 1.0)")
            inputs[INSIDE] = code.let(f"{inside}.to({code.real})")
            for k in range(spec.own_columns):
                inputs[symbol("own", k)] = partial(code.load, f"{own} + {k * WARP}")
            for k in range(spec.other_columns):
                inputs[symbol("other", k)] = partial(code.load, f"others + {atom} * {spec.other_columns} + {k}")
            printer = Printer(code, inputs)
            for running, term in zip(sums, terms, strict=True):
                code.line(f"{running} += {printer(term)}")
    for index, running in enumerate(sums):
        code.line(f"tl.store(results + (group * {len(terms)} + {index}) * {WARP} + lane, {running})")
