"""Scatter, gather, reduce and all-to-all over a graph-parallel group, each differentiable to any order.

Each is a linear map, given to the `Chain` together with its transpose, which is its backward pass.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.parallel.groups import Groups
from gpcalc.transport.chain import Chain
from gpcalc.transport.link import Link


class Collectives:
    """The collectives of one forward pass. Make a new one for each pass.

    Every rank of the group must call the same methods, in the same order. They split tensors along the first
    dimension, whose entries are called rows. A tensor may have any dtype, and any rank's part may be empty.

    The right backward pass depends on what the loss is. There are two cases:

    - Each rank computes a share of the loss, and the loss is the sum of the shares. Then use the default,
      `gradient="summed"`, in `gather` and `reduce`.
    - Every rank computes the same, whole loss. Then use `scatter`, `gather` with `gradient="sliced"`, and `reduce`
      with `gradient="kept"`, so that the loss is counted once.

    Autograd skips a collective whose result a rank did not use, and the other ranks would wait for it. So start the
    backward pass with `collectives.tie(loss).backward()` or with `collectives.gradient`.

    Args:
        groups: The collectives run within this rank's graph-parallel group.
    """

    def __init__(self, groups: Groups) -> None:
        self._link = groups._link
        self._chain = Chain()

    def scatter(self, whole: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Take this rank's rows of a tensor that every rank holds.

        The backward pass gathers the gradient, so every rank gets all of it.

        Args:
            whole: The same tensor on every rank.
            counts: How many consecutive rows each rank takes. By default they are as even as they can be, and the
                first ranks take any extra ones.

        Returns:
            A copy of this rank's rows.

        Raises:
            InputError: If `counts` does not split the rows among the ranks.
        """
        if counts is None:
            counts = _even_counts(len(whole), self._link.size)
        counts = self._checked_counts(counts, rows=len(whole))
        operation = partial(_slice, self._link, counts)
        transpose = partial(_gather, self._link, counts)
        return self._chain.apply(operation, transpose, whole)

    def gather(self, rows: Tensor, gradient: str = "summed") -> Tensor:
        """Give every rank the rows of all ranks.

        Args:
            rows: This rank's rows. Ranks may have different numbers of them.
            gradient: With "summed", the backward pass adds up all ranks' gradients of the result, and each rank takes
                its rows of the sum. With "sliced", each rank takes its rows of its own gradient.

        Returns:
            The rows of rank 0, then those of rank 1, and so on.

        Raises:
            InputError: If `gradient` is neither "summed" nor "sliced".
        """
        _check_gradient(gradient, alternative="sliced")
        counts = self._link.all_gather(torch.tensor(len(rows))).tolist()
        operation = partial(_gather, self._link, counts)
        if gradient == "summed":
            transpose = partial(_sum_and_slice, self._link, counts)
        else:
            transpose = partial(_slice, self._link, counts)
        return self._chain.apply(operation, transpose, rows)

    def reduce(self, values: Tensor, gradient: str = "summed") -> Tensor:
        """Give every rank the elementwise sum of all ranks' tensors.

        Args:
            values: This rank's term. It has the same shape on every rank.
            gradient: With "summed", the backward pass adds up all ranks' gradients of the result. With "kept", each
                rank passes its own gradient on.

        Returns:
            The sum, in the shape of `values`.

        Raises:
            InputError: If `gradient` is neither "summed" nor "kept".
        """
        _check_gradient(gradient, alternative="kept")
        transpose = self._link.sum if gradient == "summed" else torch.clone
        return self._chain.apply(self._link.sum, transpose, values)

    def all_to_all(self, rows: Tensor, counts: Sequence[int], receive_counts: Sequence[int] | None = None) -> Tensor:
        """Send some rows to each rank. The backward pass sends their gradients back.

        Args:
            rows: The rows for rank 0, then those for rank 1, and so on.
            counts: How many rows go to each rank.
            receive_counts: How many rows come from each rank. Giving it saves the exchange that would find that out.
                Either every rank gives it, or none does.

        Returns:
            The rows from rank 0, then those from rank 1, and so on.

        Raises:
            InputError: If `counts` does not split the rows among the ranks.
        """
        counts = self._checked_counts(counts, rows=len(rows))
        if receive_counts is None:
            receive_counts = self._link.exchange_counts(counts)
        receive_counts = self._checked_counts(receive_counts, rows=sum(receive_counts))
        there = partial(self._link.exchange, send_counts=counts, receive_counts=receive_counts)
        back = partial(self._link.exchange, send_counts=receive_counts, receive_counts=counts)
        return self._chain.apply(there, back, rows)

    def tie(self, loss: Tensor) -> Tensor:
        """Make `loss` depend on every collective so far, so that its `backward` runs them all, in one order.

        Args:
            loss: This rank's loss.

        Returns:
            A tensor with the same value.
        """
        return self._chain.tie(loss)

    def gradient(self, loss: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
        """Differentiate like `torch.autograd.grad`, but run the backward pass of every collective so far.

        Args:
            loss: This rank's loss, a scalar.
            inputs: The tensors to differentiate with respect to.
            create_graph: Whether the gradients can be differentiated in turn.

        Returns:
            A gradient for each input. It is all zeros for one that the loss does not depend on.
        """
        return self._chain.gradient(loss, inputs, create_graph=create_graph)

    def _checked_counts(self, counts: Sequence[int], rows: int) -> list[int]:
        """Return `counts` as plain integers, if there is one for each rank and they add up to `rows`."""
        counts = [int(count) for count in counts]
        if len(counts) != self._link.size or min(counts) < 0 or sum(counts) != rows:
            raise InputError(f"counts must split {rows} rows among {self._link.size} ranks, but are {counts}")
        return counts


def _check_gradient(gradient: str, alternative: str) -> None:
    if gradient not in ("summed", alternative):
        raise InputError(f"gradient must be 'summed' or {alternative!r}, but is {gradient!r}")


def _even_counts(rows: int, ranks: int) -> list[int]:
    """Split rows evenly among the ranks. The first ranks get one more each, if some are left over."""
    each, left_over = divmod(rows, ranks)
    return [each + 1 if rank < left_over else each for rank in range(ranks)]


def _slice(link: Link, counts: list[int], whole: Tensor) -> Tensor:
    """Copy this rank's rows out of its own `whole`. Nothing is sent."""
    return whole.split(counts)[link.rank].clone()


def _gather(link: Link, counts: list[int], rows: Tensor) -> Tensor:
    """Send `rows` to every rank, and return all ranks' rows."""
    copies = torch.cat([rows] * link.size)
    return link.exchange(copies, send_counts=[len(rows)] * link.size, receive_counts=counts)


def _sum_and_slice(link: Link, counts: list[int], whole: Tensor) -> Tensor:
    """Return this rank's rows of the sum of all ranks' `whole`. Each rank is sent only its own rows to add up."""
    own_count = counts[link.rank]
    received = link.exchange(whole, send_counts=counts, receive_counts=[own_count] * link.size)
    terms = received.unflatten(0, (link.size, own_count))  # [ranks, own rows, ...]
    return terms.sum(dim=0)
