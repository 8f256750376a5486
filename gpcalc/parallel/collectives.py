"""Scatter, gather, reduce and all-to-all over a graph-parallel group, each differentiable to any order."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.parallel.groups import Groups
from gpcalc.transport.chain import Chain
from gpcalc.transport.link import Link


class Collectives:
    """The collectives of one forward pass. Every rank of the group must call the same ones, in the same order.

    All split the first dimension, and any rank's part may be empty.
    """

    def __init__(self, groups: Groups) -> None:
        self._link, self._chain = groups._link, Chain()

    def scatter(self, whole: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """This rank's rows of a tensor that every rank holds. The gradient is gathered, so all ranks get all of it.

        By default the counts are as even as can be.
        """
        size = self._link.size
        if counts is None:
            counts = [(len(whole) + size - 1 - rank) // size for rank in range(size)]
        counts = self._checked(counts, len(whole))
        return self._chain.apply(partial(_slice, self._link, counts), partial(_gather, self._link, counts), whole)

    def gather(self, rows: Tensor, gradient: str = "summed") -> Tensor:
        """Every rank's rows, in the order of the ranks.

        With gradient="summed" the ranks' gradients are added up, which suits ranks that use the result
        differently. With "sliced" each keeps its rows of its own, which suits ranks that compute the same loss.
        """
        adjoint = _sum_and_slice if _is_summed(gradient, "sliced") else _slice
        counts = self._link.all_gather(torch.tensor(len(rows))).tolist()
        return self._chain.apply(partial(_gather, self._link, counts), partial(adjoint, self._link, counts), rows)

    def reduce(self, values: Tensor, gradient: str = "summed") -> Tensor:
        """The elementwise sum over the ranks. The gradient is "summed" too, or each rank's own is "kept"."""
        adjoint = self._link.sum if _is_summed(gradient, "kept") else torch.clone
        return self._chain.apply(self._link.sum, adjoint, values)

    def all_to_all(self, rows: Tensor, counts: Sequence[int], receive_counts: Sequence[int] | None = None) -> Tensor:
        """Send `counts[r]` consecutive rows to rank r. Giving `receive_counts` saves the exchange that finds them."""
        link, counts = self._link, self._checked(counts, len(rows))
        if receive_counts is None:
            receive_counts = link.exchange(torch.tensor(counts), [1] * link.size, [1] * link.size).tolist()
        receive_counts = self._checked(receive_counts, sum(receive_counts))
        there = partial(link.exchange, send_counts=counts, receive_counts=receive_counts)
        back = partial(link.exchange, send_counts=receive_counts, receive_counts=counts)
        return self._chain.apply(there, back, rows)

    def tie(self, loss: Tensor) -> Tensor:
        """`loss`, tied to every collective so far, so that `backward` runs them all even where one went unused."""
        return self._chain.tie(loss)

    def gradient(self, loss: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
        """Like torch.autograd.grad, but runs every collective in reverse. Unused inputs get zeros."""
        return self._chain.gradient(loss, inputs, create_graph)

    def _checked(self, counts: Sequence[int], rows: int) -> list[int]:
        counts = [int(count) for count in counts]
        if len(counts) != self._link.size or min(counts) < 0 or sum(counts) != rows:
            raise InputError(f"counts must split {rows} rows among {self._link.size} ranks, but are {counts}")
        return counts


def _is_summed(gradient: str, otherwise: str) -> bool:
    if gradient not in ("summed", otherwise):
        raise InputError(f"gradient must be 'summed' or {otherwise!r}, but is {gradient!r}")
    return gradient == "summed"


def _slice(link: Link, counts: list[int], whole: Tensor) -> Tensor:
    return whole.split(counts)[link.rank].clone()


def _gather(link: Link, counts: list[int], rows: Tensor) -> Tensor:
    return link.exchange(torch.cat([rows] * link.size), [len(rows)] * link.size, counts)


def _sum_and_slice(link: Link, counts: list[int], whole: Tensor) -> Tensor:
    mine = counts[link.rank]
    return link.exchange(whole, counts, [mine] * link.size).unflatten(0, (link.size, mine)).sum(dim=0)
