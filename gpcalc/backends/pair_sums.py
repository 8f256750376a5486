"""Sums over all pairs within a wide cutoff, in float64. Pairs are streamed from cells, and never stored."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.backends.choice import backend_for
from gpcalc.backends.columns import Columns
from gpcalc.backends.plain_pair_sum import PLAIN_LANES, PairOperands, plain_pair_sum
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.ops.pairs import PairSum
from gpcalc.nn.recompute import tiles

_DIVISIONS = 5  # columns that the reach spans; more would fit the sphere better, and make runs shorter
_LEAST_GROUPS = 8  # in a batch


class _Batch(NamedTuple):
    """The groups of receivers that one launch takes."""

    members: Tensor  # [groups, lanes], indices of sorted sites
    runs: Tensor  # [groups, runs, 2]


class PairSweeps:
    """Sums over the pairs of one set of positions.

    Sites are sorted into columns. Receivers that follow each other in one column make a group, with one receiver in
    each lane of a vector. They lie so close together that they share one list of nearby senders.
    """

    def __init__(
        self,
        sites: Tensor,  # [sites, 3], the positions of all atoms and periodic images within reach
        site_atoms: Tensor,  # [sites]
        own_sites: Tensor,  # [receivers]; there must be some
        kinds: Tensor,  # [atoms]
        kind_count: int,
        reach: float,
        workspace: Workspace,
    ) -> None:
        self._workspace = workspace
        self._kinds = kinds
        self._receivers = len(own_sites)
        self._kernels = backend_for(workspace.device).pair_kernels(workspace)
        if not workspace.fused:
            self._kernels = self._kernels._replace(lanes=PLAIN_LANES, sum=plain_pair_sum)

        columns = Columns(sites, reach, _DIVISIONS)
        self._sites = sites[columns.order]
        self._site_atoms = site_atoms[columns.order]
        members = _groups(columns, own_sites, self._kernels.lanes)
        groups_at_once = max(self._kernels.batch // (kind_count * self._kernels.lanes), _LEAST_GROUPS)
        self._batches = []
        for groups in tiles(range(len(members)), groups_at_once):
            runs = columns.runs(lowest=members[groups, 0], highest=members[groups, -1])
            self._batches.append(_Batch(members[groups], runs))

    def sum(self, spec: PairSum, own: Callable[[Tensor], Tensor], others: Tensor) -> Tensor:
        """[receivers, terms]. `own` maps receivers to [receivers, kind, column]; `others` is [atoms, column]."""
        sums = self._sites.new_empty(self._receivers, len(spec.terms))
        for members, runs in self._batches:
            atoms = self._site_atoms[members]
            owns = own(atoms.flatten()).unflatten(0, members.shape)  # [groups, lanes, kind, column]
            operands = PairOperands(
                runs=runs,
                site_atoms=self._site_atoms,
                kinds=self._kinds,
                centres=self._sites[members].mT.contiguous(),
                sites=self._sites,
                owns=owns.permute(0, 2, 3, 1).contiguous(),
                others=others.contiguous(),
            )
            sums[atoms] = self._kernels.sum(spec, operands).mT
            self._workspace.meter.tick()
        return sums


def _groups(columns: Columns, own_sites: Tensor, lanes: int) -> Tensor:
    """[groups, lanes] places in the sorted order. A group that is not full repeats its last member."""
    places = columns.places(own_sites).sort().values
    column = columns.column(places)
    serial = torch.arange(len(places), device=places.device)
    serial_in_column = serial - torch.searchsorted(column, column)
    (firsts,) = (serial_in_column % lanes == 0).nonzero(as_tuple=True)
    lasts = torch.cat([firsts[1:], serial[-1:] + 1]) - 1
    return places[torch.minimum(firsts[:, None] + torch.arange(lanes, device=places.device), lasts[:, None])]
