"""Shift some columns of every atom alike, so that their sums over all ranks reach given totals, as part of a plan.

The work is a few numbers for each atom, so it runs in torch on any device.
"""

import torch
from torch import Tensor

from gpcalc.backends.plan import Action, Array, Buffer, Exchange, Tile, Tiling
from gpcalc.backends.writer import PlanWriter


def write_balance(writer: PlanWriter, rows: Array, is_balanced: Tensor, totals: Tensor) -> None:
    """Change the owned atoms' `rows` in place. The other two are float64, and cover the first columns.

    With totals of zero, this is also its own reverse pass.
    """
    plan = writer.plan
    ranks = plan.link.size
    sent = Buffer((ranks, len(totals)), torch.float64)
    received = sent if ranks == 1 else Buffer(sent.shape, torch.float64)
    exchange = Exchange(sent, [1] * ranks, received, [1] * ranks)
    shares = is_balanced / max(writer.graph.total_atoms, 1)
    starts = writer.graph.structure_starts
    if starts is not None:  # a batch's structures are whole, and all of one size
        by_structure = rows.view(len(starts) - 1, writer.graph.total_atoms, rows.shape[1])
        arrays = {"rows": by_structure, "totals": totals, "shares": shares}
        plan.sweep(range(1), [Action("dense", _shift_each, arrays)], Tiling.WHOLE)
        return

    # Each sweep has one row whatever the number of atoms, since an empty rank takes part too.
    own_sums = Buffer(totals.shape, torch.float64)
    plan.sweep(range(1), [Action("dense", _sum, {"rows": rows, "sums": own_sums, "copies": sent})], Tiling.WHOLE)
    plan.start(exchange)
    plan.finish(exchange)
    arrays = {"rows": rows, "sums": received, "totals": totals, "shares": shares, "excess": own_sums}
    plan.sweep(range(1), [Action("dense", _shift, arrays)], Tiling.WHOLE)


def _shift_each(_: Tile, rows: Tensor, totals: Tensor, shares: Tensor) -> None:
    columns = rows[:, :, : len(totals)]
    sums = columns.cumsum(dim=1, dtype=torch.float64)[:, -1:]  # the order of `sum` would depend on the batch's size
    columns.sub_((sums - totals) * shares)


def _sum(_: Tile, rows: Tensor, sums: Tensor, copies: Tensor) -> None:
    torch.sum(rows[:, : len(sums)], dim=0, dtype=torch.float64, out=sums)
    copies.copy_(sums)


def _shift(_: Tile, rows: Tensor, sums: Tensor, totals: Tensor, shares: Tensor, excess: Tensor) -> None:
    torch.sum(sums, dim=0, out=excess)
    excess.sub_(totals).mul_(shares)
    rows[:, : len(excess)].sub_(excess)
