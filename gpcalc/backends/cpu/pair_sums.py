"""Sums over pairs on the CPU. A group of receivers fills one vector."""

from functools import partial

from torch import Tensor

from gpcalc.backends.base import PairKernels
from gpcalc.backends.plain_pair_sum import PairOperands
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.cpu.compiler import load_kernel, vector_lanes
from gpcalc.kernels.cpu.pairs import generate_pair_sum
from gpcalc.kernels.ops.pairs import PairSum
from gpcalc.runtime.team import Team

_BATCH_PER_THREAD = 1 << 10


def pair_kernels(workspace: Workspace) -> PairKernels:
    team = workspace.team
    return PairKernels(lanes=vector_lanes("float64"), batch=_BATCH_PER_THREAD * team.size, sum=partial(_sum, team))


def _sum(team: Team, spec: PairSum, operands: PairOperands) -> Tensor:
    results = operands.zero_results(spec)
    kernel = load_kernel(generate_pair_sum, "float64", spec).bind(results=results, **operands._asdict())

    def work(groups: range) -> None:
        kernel(groups.start, len(groups))

    team.run(work, team.split(range(len(results)), grain=2, longest=len(results)))
    return results
