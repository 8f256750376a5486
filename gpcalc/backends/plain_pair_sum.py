"""The arrays of a sum over pairs, and that sum in plain torch, which every back end's kernel must match."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.backends.columns import expand_runs
from gpcalc.kernels.expression import Expr, symbol, walk
from gpcalc.kernels.ops.harmonics import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum

PLAIN_LANES = 32  # receivers in a group
_SITES_AT_ONCE = 1024
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": lambda *terms: reduce(add, terms),
    "mul": torch.mul,
    "reciprocal": torch.reciprocal,
    "rsqrt": torch.rsqrt,
    "saturate": partial(torch.clamp, min=0, max=1),
    "sigmoid": torch.sigmoid,
}


class PairOperands(NamedTuple):
    """Receivers come in groups that lie close together, with one receiver in each lane.

    A site is one periodic image of an atom. A kind is the index of an atom's element among those present. The names
    are those of the kernels' arguments.
    """

    runs: Tensor  # [groups, runs, 2], int32: ranges of sites that hold all senders within reach of the group
    site_atoms: Tensor  # [sites]
    kinds: Tensor  # [atoms]
    centres: Tensor  # [groups, 3, lanes], the receivers' positions
    sites: Tensor  # [sites, 3], positions
    owns: Tensor  # [groups, the sender's kind, own columns, lanes]
    others: Tensor  # [atoms, other columns]

    def zero_results(self, spec: PairSum) -> Tensor:
        """[groups, terms, lanes]"""
        groups, _, lanes = self.centres.shape
        return self.sites.new_zeros(groups, len(spec.terms), lanes)


def plain_pair_sum(spec: PairSum, operands: PairOperands) -> Tensor:
    """[groups, terms, lanes]: each term, summed over the senders of each receiver."""
    results = operands.zero_results(spec)
    for group in range(len(results)):
        _, nearby_sites = expand_runs(operands.runs[group : group + 1])
        for sites in nearby_sites.split(_SITES_AT_ONCE):
            terms = _evaluate(spec.terms, _symbols(spec, operands, group, sites))
            results[group] += torch.stack([term.sum(dim=0) for term in terms])
    return results


def _symbols(spec: PairSum, operands: PairOperands, group: int, sites: Tensor) -> dict[Expr, Tensor]:
    """The value of each symbol, as [sites, lanes]."""
    vectors = operands.sites[sites, :, None] - operands.centres[group]  # [sites, 3, lanes]
    square = vectors.square().sum(dim=1)
    inside = (square > 0) & (square <= spec.cutoff**2)
    values = {SQUARE: torch.where(inside, square, square + 1), INSIDE: inside.double()}
    values |= zip(VECTOR, vectors.unbind(1), strict=True)

    atoms = operands.site_atoms[sites]
    for column, own in enumerate(operands.owns[group, operands.kinds[atoms]].unbind(1)):
        values[symbol("own", column)] = own
    for column, other in enumerate(operands.others[atoms, :, None].unbind(1)):
        values[symbol("other", column)] = other
    return values


def _evaluate(roots: Sequence[Expr], symbols: dict[Expr, Tensor]) -> list[Tensor]:
    values = dict(symbols)
    for node in walk(roots):
        if node.op == "constant":
            values[node] = torch.tensor(node.value, dtype=torch.float64)
        elif node not in values:
            values[node] = _OPERATIONS[node.op](*(values[argument] for argument in node.args))
    return [values[root] for root in roots]
