"""Cooperative exchange for general graphs (Balin et al., arXiv 2310.12403): each distinct row travels once.

Every node of the graph has a global id, and one rank owns its row of features. A rank needs the rows of some nodes,
usually the senders of its edges, so the same id may come up many times.

The routes are planned once. Each rank drops the repeats from the ids that it needs, sorts them by owner, and sends each
owner its list. The owner looks up which of its rows those are. For example, on a rank with

    needed      7  3  7  9          the distinct ids, by owner, are    rank 0: 9    rank 1: 3, 7
    owners      1  1  1  0          so the rows arrive in the order    9, 3, 7
    expansion   2  1  2  0          which says where each needed id is among those

Each later call is then one all-to-all, after which `expansion` puts the repeats back. Autograd derives the backward
pass from that: the gradients of the repeats are summed, and the sums travel back to the owners.

A graph may have several types of node, each with its own ids and its own width of row. All types share the one
all-to-all, so their rows are flattened into one message of numbers:

    | for rank 0                        | for rank 1                        | ...
    | rows of type A  | rows of type B  | rows of type A  | rows of type B  | ...

What a rank receives has the same layout, with "from" for "for".
"""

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

# One tensor, or a dict with a tensor for each type of node.
Rows = TypeVar("Rows", Tensor, dict[Any, Tensor])

_ONLY_TYPE = None  # a lone tensor is treated as a dict with this key


class _Route(NamedTuple):
    """What this rank sends and receives of one type of node."""

    owned: int  # the number of rows that it holds
    send_rows: Tensor  # the rows that rank 0 needs, then those that rank 1 needs, ...
    send_counts: list[int]  # [ranks]: how many rows go to each rank
    receive_counts: list[int]  # [ranks]: how many come from each
    expansion: Tensor  # [needed]: for each needed id, its row among those received


class CooperativeExchange(nn.Module):
    """Fetches the rows that this rank needs from the ranks that own them, and each distinct row only once.

    Making it plans the routes, so every rank of the group must make it, and every rank must then call it.

    ```python
    exchange = CooperativeExchange(groups, needed=ids, owners=ranks_of_ids, owned=my_ids)
    rows = exchange(my_rows, collectives)  # [len(my_ids), ...] → [len(ids), ...]
    ```

    `needed`, `owners` and `owned` are 1-D tensors of integers. For a graph with several types of node, each is a dict
    of such tensors, with the same keys on every rank.

    Args:
        groups: The exchange runs within this rank's graph-parallel group.
        needed: The global ids whose rows this rank needs, in any order and with any repeats. They may include its own.
        owners: For each needed id, the `graph_rank` that owns it.
        owned: The global id of each row that this rank holds.

    Raises:
        InputError: On every rank, if any rank's arguments are malformed, or if an id's owner does not hold it.
    """

    def __init__(self, groups: Groups, needed: Rows, owners: Rows, owned: Rows) -> None:
        super().__init__()
        link = groups._link
        needed_by_type = _by_type(needed)
        owners_by_type = _by_type(owners)
        owned_by_type = _by_type(owned)

        # Every rank must put the types in the same order, and keys of any kind can be sorted by their repr.
        node_types = sorted(owned_by_type, key=repr)
        same_on_all_ranks = link.agree(repr(node_types).encode())
        same_in_all_arguments = needed_by_type.keys() == owners_by_type.keys() == owned_by_type.keys()
        fault = None
        if not (same_on_all_ranks and same_in_all_arguments):
            fault = "needed, owners and owned must have the same node types on every rank"
        link.refuse_together(fault)

        self._routes: dict[Any, _Route] = {}
        for node_type in node_types:
            self._routes[node_type] = _plan_route(
                link,
                node_type,
                needed=np.asarray(needed_by_type[node_type]),
                owners=np.asarray(owners_by_type[node_type]),
                owned=np.asarray(owned_by_type[node_type]),
            )

    def forward(self, rows: Rows, collectives: Collectives) -> Rows:
        """Fetch the needed rows of all types, in one collective. It is differentiable to any order.

        Args:
            rows: This rank's rows, of shape [owned, ...] and in the order of `owned`, or a dict of them by type. Types
                may differ in the shape of a row, but not in dtype.
            collectives: The collectives of this forward pass.

        Returns:
            The rows of shape [needed, ...], in the order of `needed`, or a dict of them if `rows` is a dict.

        Raises:
            InputError: If there is not one row for each owned id, or if the types' dtypes differ.
        """
        tables = _by_type(rows)
        self._check_tables(tables)
        distinct = self._exchange_distinct_rows(tables, collectives)

        fetched = {}
        for node_type in tables:
            fetched[node_type] = distinct[node_type].index_select(0, self._routes[node_type].expansion)
        if isinstance(rows, Tensor):
            return fetched[_ONLY_TYPE]
        return fetched

    def _check_tables(self, tables: dict[Any, Tensor]) -> None:
        found = {node_type: len(table) for node_type, table in tables.items()}
        expected = {node_type: route.owned for node_type, route in self._routes.items()}
        if found != expected:
            raise InputError(
                f"the exchange needs one row for each owned id, {_as_given(expected)}, but got {_as_given(found)}"
            )
        dtypes = [table.dtype for table in tables.values()]
        if len(set(dtypes)) > 1:
            raise InputError(f"all node types need one dtype, but have {dtypes}")

    def _exchange_distinct_rows(self, tables: dict[Any, Tensor], collectives: Collectives) -> dict[Any, Tensor]:
        """Pack the message that this module's docstring shows, exchange it, and unpack the rows of each type."""
        # These three are indexed by [type][rank]. A size counts numbers, not rows.
        outgoing = []
        send_sizes = []
        receive_sizes = []
        for node_type, route in self._routes.items():
            table = tables[node_type]
            row_size = math.prod(table.shape[1:])
            outgoing.append(table[route.send_rows].split(route.send_counts))
            send_sizes.append([count * row_size for count in route.send_counts])
            receive_sizes.append([count * row_size for count in route.receive_counts])

        pieces = []
        for for_one_rank in zip(*outgoing, strict=True):
            for of_one_type in for_one_rank:
                pieces.append(of_one_type.flatten())
        received = collectives.all_to_all(
            torch.cat(pieces), counts=np.sum(send_sizes, axis=0), receive_counts=np.sum(receive_sizes, axis=0)
        )

        # The pieces arrive rank by rank, so with n types, those of one type are every n-th.
        sizes_in_message_order = np.transpose(receive_sizes).ravel().tolist()
        incoming = received.split(sizes_in_message_order)
        distinct = {}
        for index, (node_type, route) in enumerate(self._routes.items()):
            flat = torch.cat(incoming[index :: len(self._routes)])
            row_shape = tables[node_type].shape[1:]
            distinct[node_type] = flat.view(sum(route.receive_counts), *row_shape)
        return distinct


def _by_type(values: Any) -> dict[Any, Tensor]:
    """Turn an argument into a dict by type of node, whether or not the caller has several types."""
    if isinstance(values, Mapping):
        return dict(values)
    return {_ONLY_TYPE: values}


def _as_given(counts: dict[Any, int]) -> int | dict[Any, int]:
    """Undo `_by_type` for an error message, so that a caller who gave no dict sees none."""
    return counts.get(_ONLY_TYPE, counts)


def _find_fault(needed: np.ndarray, owners: np.ndarray, owned: np.ndarray, ranks: int) -> str | None:
    """Say what is wrong with one type's arguments, as far as this rank can tell alone. Return None if nothing is."""
    for ids in (needed, owners, owned):
        are_integers = ids.size == 0 or ids.dtype.kind in "iu"  # an empty tensor is often of floats by accident
        if ids.ndim != 1 or not are_integers:
            return "needed, owners and owned must be 1-D tensors of integers"
    if len(owners) != len(needed):
        return f"there are {len(owners)} owners for {len(needed)} needed ids"
    if ((owners < 0) | (owners >= ranks)).any():
        return f"owners must be ranks from 0 to {ranks - 1}, but run from {owners.min()} to {owners.max()}"
    if len(np.unique(owned)) < len(owned):
        return "owned repeats an id"
    return None


def _plan_route(link: Link, node_type: object, needed: np.ndarray, owners: np.ndarray, owned: np.ndarray) -> _Route:
    """Plan the route of one type of node, together with the other ranks."""
    label = "" if node_type is _ONLY_TYPE else f" (node type {node_type!r})"
    fault = _find_fault(needed, owners, owned, link.size)
    link.refuse_together(None if fault is None else fault + label)

    # As a receiver: ask each owner for the distinct ids. `np.unique` also sorts them, by owner and then by id.
    requests = np.column_stack([owners.astype(np.int64), needed.astype(np.int64)])
    distinct_requests, expansion = np.unique(requests, axis=0, return_inverse=True)
    distinct_owners, distinct_ids = distinct_requests.T
    receive_counts = np.bincount(distinct_owners, minlength=link.size)
    ids_by_owner = np.split(distinct_ids, np.cumsum(receive_counts)[:-1])
    asked_by_rank = link.all_to_all(ids_by_owner)

    # As an owner: find the rows of the ids that the ranks have asked for.
    asked = np.concatenate(asked_by_rank)
    missing = asked[~np.isin(asked, owned)]
    fault = None
    if len(missing) > 0:
        fault = f"it is named as the owner of id {missing[0]}{label}, which it lacks"
    link.refuse_together(fault)
    rows_by_id = np.argsort(owned)
    send_rows = rows_by_id[np.searchsorted(owned[rows_by_id], asked)]

    return _Route(
        owned=len(owned),
        send_rows=torch.from_numpy(send_rows),
        send_counts=[len(ids) for ids in asked_by_rank],
        receive_counts=receive_counts.tolist(),
        expansion=torch.from_numpy(expansion.ravel()),
    )
