"""Cooperative exchange for general graphs (Balin et al., arXiv 2310.12403): each distinct row travels once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.errors import InputError
from gpcalc.parallel.collectives import Collectives
from gpcalc.parallel.groups import Groups
from gpcalc.transport.link import Link

Rows = TypeVar("Rows", Tensor, dict[Any, Tensor])


class _Route(NamedTuple):
    """For one type of node."""

    owned: int
    send_rows: Tensor  # grouped by the rank that needs them
    send_counts: list[int]
    receive_counts: list[int]
    expansion: Tensor  # for each needed id, its row among those received


class CooperativeExchange(nn.Module):
    """Fetches the rows that this rank needs from their owners. Every rank of the group must make it and call it.

    Each argument is a 1-D integer tensor, or a dict of them by node type.

    Args:
        groups: The exchange runs within this rank's graph-parallel group.
        needed: Global ids, in any order and with any repeats. They may include this rank's own.
        owners: For each needed id, the `graph_rank` that owns it.
        owned: The global id of each row that this rank holds.
    """

    def __init__(self, groups: Groups, needed: Rows, owners: Rows, owned: Rows) -> None:
        super().__init__()
        link, arguments = groups._link, [_by_type(ids) for ids in (needed, owners, owned)]
        kinds = sorted(arguments[2], key=repr)
        same = link.agree(repr(kinds).encode()) and all(given.keys() == set(kinds) for given in arguments)
        link.refuse_together(None if same else "needed, owners and owned must have the same node types on every rank")
        self._routes = {kind: _plan(link, kind, *(given[kind] for given in arguments)) for kind in kinds}

    def forward(self, rows: Rows, collectives: Collectives) -> Rows:
        """[owned, ...] → [needed, ...] for each type, in one collective. Types may differ in shape, not in dtype."""
        tables, routes = _by_type(rows), self._routes
        found, expected = {k: len(t) for k, t in tables.items()}, {k: route.owned for k, route in routes.items()}
        if found != expected:
            found, expected = (counts.get(None, counts) for counts in (found, expected))  # type: ignore[assignment]
            raise InputError(f"the exchange needs one row for each owned id, {expected}, but got {found}")
        if len({table.dtype for table in tables.values()}) > 1:
            raise InputError(f"all node types need one dtype, but have {[table.dtype for table in tables.values()]}")

        # The message is [rank][type][row][column].
        widths = np.array([math.prod(tables[kind].shape[1:]) for kind in routes])
        sent = np.array([route.send_counts for route in routes.values()]).T * widths
        received = np.array([route.receive_counts for route in routes.values()]).T * widths
        by_type = [tables[kind][route.send_rows].split(route.send_counts) for kind, route in routes.items()]
        message = torch.cat([part.flatten() for to_rank in zip(*by_type, strict=True) for part in to_rank])
        parts = collectives.all_to_all(message, sent.sum(axis=1), received.sum(axis=1)).split(received.ravel().tolist())

        fetched = {}
        for index, (kind, route) in enumerate(routes.items()):
            distinct = torch.cat(parts[index :: len(routes)]).view(sum(route.receive_counts), *tables[kind].shape[1:])
            fetched[kind] = distinct.index_select(0, route.expansion)
        return fetched[None] if isinstance(rows, Tensor) else {kind: fetched[kind] for kind in tables}


def _by_type(values: Any) -> dict[Any, Tensor]:
    return dict(values) if isinstance(values, Mapping) else {None: values}


def _fault(needed: np.ndarray, owners: np.ndarray, owned: np.ndarray, ranks: int) -> str | None:
    if any(ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") for ids in (needed, owners, owned)):
        return "needed, owners and owned must be 1-D tensors of integers"
    if len(owners) != len(needed):
        return f"there are {len(owners)} owners for {len(needed)} needed ids"
    if ((owners < 0) | (owners >= ranks)).any():
        return f"owners must be ranks from 0 to {ranks - 1}, but run from {owners.min()} to {owners.max()}"
    return "owned repeats an id" if len(np.unique(owned)) < len(owned) else None


def _plan(link: Link, kind: object, *ids: Tensor) -> _Route:
    needed, owners, owned = map(np.asarray, ids)
    label = "" if kind is None else f" (node type {kind!r})"
    fault = _fault(needed, owners, owned, link.size)
    link.refuse_together(fault and fault + label)

    pairs = np.column_stack([owners.astype(np.int64), needed.astype(np.int64)])
    distinct, expansion = np.unique(pairs, axis=0, return_inverse=True)
    receive_counts = np.bincount(distinct[:, 0], minlength=link.size)
    requests = link.all_to_all(np.split(distinct[:, 1], np.cumsum(receive_counts)[:-1]))
    asked = np.concatenate(requests)
    missing = asked[~np.isin(asked, owned)]
    link.refuse_together(
        f"it is named as the owner of id {missing[0]}{label}, which it lacks" if len(missing) else None
    )

    order = np.argsort(owned)
    send_rows = torch.from_numpy(order[np.searchsorted(owned[order], asked)])
    counts = [len(request) for request in requests], receive_counts.tolist()
    return _Route(len(owned), send_rows, *counts, torch.from_numpy(expansion.ravel()))
