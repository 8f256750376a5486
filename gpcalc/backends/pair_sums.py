"""Sums over all pairs within a wide cutoff, in float64. Pairs are streamed from cells, and never stored."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.backends.columns import Columns, expand_runs
from gpcalc.backends.gpu import tiles
from gpcalc.backends.gpu.selfcheck import checked, sample
from gpcalc.graph.workspace import Workspace, runs_triton
from gpcalc.kernels.cpu import compiler as cpu
from gpcalc.kernels.cpu.pairs import generate_pair_sum as generate_for_cpu
from gpcalc.kernels.cpu.target import host_target
from gpcalc.kernels.expression import Expr, symbol, walk
from gpcalc.kernels.gpu import compiler as gpu
from gpcalc.kernels.gpu.pairs import generate_pair_sum as generate_for_gpu
from gpcalc.kernels.gpu.source import WARP
from gpcalc.kernels.ops.convolution import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum
from gpcalc.runtime.team import Member

_DIVISIONS = 5  # columns that the reach spans; more would fit the sphere better, and make runs shorter
_PAIRS_PER_THREAD, _PAIRS_ON_A_GPU = 1 << 10, 1 << 19  # of a receiver and an element, whose own values exist at once
_PLAIN_SITES = 1024
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": lambda *terms: reduce(add, terms),
    "mul": torch.mul,
    "reciprocal": torch.reciprocal,
    "rsqrt": torch.rsqrt,
    "saturate": partial(torch.clamp, min=0, max=1),
    "sigmoid": torch.sigmoid,
}


class _Operands(NamedTuple):
    """In the kernels' order. `kernels.cpu.pairs` gives the shapes."""

    runs: Tensor
    site_atoms: Tensor
    kinds: Tensor
    centres: Tensor
    sites: Tensor
    owns: Tensor
    others: Tensor

    def results(self, spec: PairSum) -> Tensor:
        return self.sites.new_zeros(len(self.runs), len(spec.terms()), self.centres.shape[2])

    def counts(self) -> tuple[int, int, int]:
        return len(self.runs), self.runs.shape[1], self.owns.shape[1]


def _plain(spec: PairSum, operands: _Operands) -> Tensor:
    results, terms = operands.results(spec), spec.terms()
    for runs, centres, owns, sums in zip(operands.runs, operands.centres, operands.owns, results, strict=True):
        for places in expand_runs(runs[None])[1].split(_PLAIN_SITES):
            atoms = operands.site_atoms[places]
            vectors = operands.sites[places, :, None] - centres  # [site, axis, lane]
            square = vectors.square().sum(dim=1)
            inside = (square > 0) & (square <= spec.cutoff**2)
            values: dict[Expr, Tensor] = {SQUARE: square + ~inside, INSIDE: inside.double()}
            values |= zip(VECTOR, vectors.unbind(1), strict=True)
            for kind, columns in (("own", owns[operands.kinds[atoms]]), ("other", operands.others[atoms, :, None])):
                values |= {symbol(kind, k): column for k, column in enumerate(columns.unbind(1))}
            for node in walk(terms):
                if node.op == "constant":
                    values[node] = torch.tensor(node.value, dtype=torch.float64)
                elif node not in values:
                    values[node] = _OPERATIONS[node.op](*(values[argument] for argument in node.args))
            sums += torch.stack([values[term].sum(dim=0) for term in terms])
    return results


def _on_gpu(spec: PairSum, operands: _Operands) -> Tensor:
    results = operands.results(spec)
    gpu.load_kernel(generate_for_gpu, "float64", spec)(*operands.counts(), *operands, results)
    return results


def _trial(spec: PairSum, like: Tensor, form: Callable[[PairSum, _Operands], Tensor]) -> list[Tensor]:
    indices = [torch.tensor([[[0, 2], [3, 4]]], dtype=torch.int32), torch.tensor([1, 0, 0, 1]), torch.tensor([1, 0])]
    shapes = (1, 3, WARP), (4, 3), (1, 2, spec.own_columns, WARP), (2, spec.other_columns)
    centres, sites, owns, others = (sample(like, *shape, seed=seed).abs() for seed, shape in enumerate(shapes))
    reals = [centres * spec.cutoff / 2, sites * spec.cutoff / 2, owns + spec.cutoff / 2, others]
    return list(form(spec, _Operands(*(tensor.to(like.device) for tensor in indices + reals))).unbind(1))


def _on_cpu(workspace: Workspace, spec: PairSum, operands: _Operands) -> Tensor:
    results, kernel = operands.results(spec), cpu.load_kernel(generate_for_cpu, "float64", spec).call

    def sweep(_: Member, groups: range) -> None:
        own = {name: getattr(operands, name)[groups.start : groups.stop] for name in ("runs", "centres", "owns")}
        part = operands._replace(**own)
        kernel(*part.counts(), *map(Tensor.data_ptr, part), results[groups.start].data_ptr())

    workspace.team.run(sweep, workspace.team.split(range(len(results)), grain=2, longest=len(results)))
    return results


class PairSweeps:
    """Receivers go in groups, one for each lane, that lie together in one column."""

    def __init__(
        self,
        sites: Tensor,  # [sites, 3]
        site_atoms: Tensor,
        own_sites: Tensor,  # [receivers]; there must be some
        kinds: Tensor,  # [atoms]
        kind_count: int,
        reach: float,
        workspace: Workspace,
    ) -> None:
        self._workspace, self._kinds, self._receivers = workspace, kinds, len(own_sites)
        self._triton = runs_triton(sites.device)
        lanes = host_target().vector_bytes // 8 if workspace.fused and not self._triton else WARP
        pairs = _PAIRS_ON_A_GPU if self._triton else _PAIRS_PER_THREAD * workspace.team.size
        columns = Columns(sites, reach, _DIVISIONS)
        self._sites, self._site_atoms = sites[columns.order], site_atoms[columns.order]

        places = columns.places(own_sites).sort().values
        column, serial = columns.column(places), torch.arange(len(places), device=sites.device)
        (firsts,) = ((serial - torch.searchsorted(column, column)) % lanes == 0).nonzero(as_tuple=True)
        lasts = torch.cat([firsts[1:], serial[-1:] + 1]) - 1
        # A group that is not full repeats its last member.
        members = places[torch.minimum(firsts[:, None] + torch.arange(lanes, device=sites.device), lasts[:, None])]
        parts = [members[rows] for rows in tiles(range(len(members)), max(pairs // (kind_count * lanes), 8))]
        self._batches = [(part, columns.runs(part[:, 0], part[:, -1])) for part in parts]

    def _form(self, spec: PairSum) -> Callable[[PairSum, _Operands], Tensor]:
        if not self._workspace.fused:
            return _plain
        if self._triton:
            return checked("dispersion", spec, _on_gpu, _plain, partial(_trial, spec, self._sites))
        return partial(_on_cpu, self._workspace)

    def sum(self, spec: PairSum, own: Callable[[Tensor], Tensor], others: Tensor) -> Tensor:
        """[receivers, terms]. `own` maps receivers to [receivers, kind, column]; `others` is [atoms, column]."""
        sums, form = self._sites.new_empty(self._receivers, len(spec.terms())), self._form(spec)
        for members, runs in self._batches:
            atoms, centres = self._site_atoms[members], self._sites[members].mT.contiguous()
            owns = own(atoms.flatten()).unflatten(0, members.shape).permute(0, 2, 3, 1).contiguous()
            operands = _Operands(runs, self._site_atoms, self._kinds, centres, self._sites, owns, others.contiguous())
            sums[atoms] = form(spec, operands).mT
            self._workspace.meter.ticks += 1
        return sums
