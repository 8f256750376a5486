"""One rank's connection to the others. Every collective goes through here, to be counted and timed.

There are two basic collectives. In an all-to-all, each rank sends some rows to each rank. In a sum, every rank gets the
total of all ranks' tensors. The other methods of `Link` are made of all-to-alls. Every rank must call the same methods
in the same order.

What carries the data depends on where it lies, and on what the rank has been given:

    the tensor is on    the link has      an all-to-all goes by    a sum goes by
    a GPU               a device group    NCCL                     NCCL
    the host            a post            mailboxes                gloo
    the host            no post           gloo                     gloo

Without a device group, a GPU's tensor is copied to the host, and the result is copied back. A rank that is alone has
nobody to send to, and only copies. In an all-to-all, a rank waits only for those with which it really trades rows.
"""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.runtime.meter import Meter
from gpcalc.transport.post import Post

# Waits until a collective that has been started is finished.
Wait = Callable[[], None]


_PAIR_TAG = 0x6770  # keeps gpcalc's messages apart from any that the user sends through the same group
_MOST_AT_ONCE = 2**30  # bytes of one message; macOS refuses a call on a socket with 2 GiB or more


class LinkError(RuntimeError):
    """A collective failed, which nearly always means that another rank is gone."""


class Link:
    """The collectives among one group of ranks.

    Args:
        group: The ranks' gloo process group, or None for a rank that is alone.
        meter: It counts the collectives, their bytes and their time.
        post: If it is given, all-to-alls go through its mailboxes instead of the group's sockets.

    Attributes:
        rank: This rank's number in the group.
        size: The number of ranks.
        device_group: An NCCL group of the same ranks. It is set later, and only if they have distinct GPUs.
        signature: A checksum of the kind, row shape and dtype of every collective so far. Ranks that are in step have
            the same one, so comparing it finds a model that calls different collectives on different ranks.
    """

    def __init__(self, group: dist.ProcessGroup | None, meter: Meter, post: Post | None = None) -> None:
        self._group = group
        self.meter = meter
        self.post = post
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.device_group: dist.ProcessGroup | None = None
        self.signature = 0

    def start_all_to_all(
        self, sent: Tensor, send_counts: Sequence[int], received: Tensor, receive_counts: Sequence[int]
    ) -> Wait:
        """Start an all-to-all, and return the function that waits for it. Only one may be in flight at a time.

        Both tensors must be contiguous, and must be left alone until the wait has returned.

        Args:
            sent: The rows for rank 0, then those for rank 1, and so on.
            send_counts: How many rows go to each rank.
            received: Where the rows from rank 0 go, then those from rank 1, and so on.
            receive_counts: How many rows come from each rank.
        """
        if self._group is None:
            received.copy_(sent)
            return _nothing_to_wait_for

        tag = _tag("all-to-all", sent.shape[1:], sent.dtype)
        self.record(tag, sent.nbytes)
        with self.meter.phase("exchange"):
            group, outgoing = self._route(sent)
            through_host = received.device != outgoing.device
            incoming = torch.empty_like(received, device="cpu") if through_host else received

            # The rows travel as bytes, since gloo knows only some dtypes.
            arrived = self._start_bytes(
                group,
                sent=_as_bytes(outgoing),
                send_sizes=_sizes(sent, send_counts),
                received=_as_bytes(incoming),
                receive_sizes=_sizes(sent, receive_counts),
                tag=tag,
            )

        def wait() -> None:
            with self.meter.phase("waiting"):
                arrived()
            if through_host:
                received.copy_(incoming)

        return wait

    def copies_at_once(self, device: torch.device) -> bool:
        """Whether an all-to-all's start takes all that is sent, and only its wait touches what is received."""
        return self.post is not None and (device.type == "cpu" or self.device_group is None)

    def _route(self, values: Tensor) -> tuple[dist.ProcessGroup | None, Tensor]:
        """Choose the group that carries `values`. Return it, and the values on the device where it needs them."""
        if values.is_cpu or self.device_group is None:
            return self._group, values.cpu()
        return self.device_group, values

    def _start_bytes(
        self,
        group: dist.ProcessGroup | None,
        sent: Tensor,
        send_sizes: list[int],
        received: Tensor,
        receive_sizes: list[int],
        tag: int,
    ) -> Wait:
        """Start an all-to-all of flat tensors of bytes, by the mailboxes if they can stand in for `group`."""
        if not sent.is_cpu:
            work = dist.all_to_all_single(received, sent, receive_sizes, send_sizes, group=group, async_op=True)
            return partial(_finish, work)
        if self.post is None:
            return self._start_pairwise(sent, send_sizes, received, receive_sizes)

        post = self.post
        post.sending(sent, send_sizes, tag)(0, 1)

        def wait() -> None:
            post.receiving(received, receive_sizes, tag)(0, 1)
            post.check()

        return wait

    def _start_pairwise(self, sent: Tensor, send_sizes: list[int], received: Tensor, receive_sizes: list[int]) -> Wait:
        """Gloo's own all-to-all would send an empty message to every other rank, and wait for one from each."""
        assert self._group is not None
        outgoing = sent.split(send_sizes)
        incoming = received.split(receive_sizes)
        incoming[self.rank].copy_(outgoing[self.rank])
        others = [rank for rank in range(self.size) if rank != self.rank]
        with _as_link_error():
            works = [self._group.recv([part], rank, _PAIR_TAG) for rank in others for part in _pieces(incoming[rank])]
            works += [self._group.send([part], rank, _PAIR_TAG) for rank in others for part in _pieces(outgoing[rank])]
        return partial(_finish, *works)

    def exchange(self, sent: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Carry out a whole all-to-all, and return the rows received. See `start_all_to_all`."""
        received = sent.new_empty((sum(receive_counts), *sent.shape[1:]))
        wait = self.start_all_to_all(sent.contiguous(), send_counts, received, receive_counts)
        wait()
        return received

    def exchange_counts(self, send_counts: Sequence[int]) -> list[int]:
        """Tell each rank how many rows this one has for it, and return how many each has for this one."""
        one_each = [1] * self.size
        return self.exchange(torch.tensor(send_counts), one_each, one_each).tolist()

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `parts[r]` to rank r, and return the array that each rank sent here.

        The arrays may have any lengths, which are exchanged first. They must agree in dtype and in the shape of a row.
        """
        if self._group is None:
            return [part.copy() for part in parts]
        send_counts = [len(part) for part in parts]
        receive_counts = self.exchange_counts(send_counts)
        received = self.exchange(torch.from_numpy(np.concatenate(parts)), send_counts, receive_counts)
        return np.split(received.numpy(), np.cumsum(receive_counts)[:-1])

    def all_gather(self, values: Tensor) -> Tensor:
        """Stack all ranks' tensors, which have one shape [...], into one of shape [ranks, ...] on every rank."""
        one_each = [1] * self.size
        return self.exchange(values.expand(self.size, *values.shape), one_each, one_each)

    def agree(self, content: bytes) -> bool:
        """Say whether every rank has the same `content`, going by its checksum."""
        checksums = self.all_gather(torch.tensor(zlib.crc32(content)))
        return len(checksums.unique()) == 1

    def refuse_together(self, fault: str | None) -> None:
        """Raise an InputError on every rank if any has found a fault in its input, so that none is left waiting.

        The message is the fault of the first rank that has one.
        """
        faults = self.gather_texts(fault or "")
        for rank, text in enumerate(faults):
            if text:
                raise InputError(f"on rank {rank}: {text}" if self.size > 1 else text)

    def gather_texts(self, text: str) -> list[str]:
        """Return every rank's `text`, in the order of the ranks."""
        encoded = np.frombuffer(text.encode(), np.uint8)
        parts = self.all_to_all([encoded] * self.size)
        return [part.tobytes().decode() for part in parts]

    def sum(self, values: Tensor) -> Tensor:
        """Return the elementwise sum of all ranks' `values`, as a new tensor on the same device."""
        total = values.clone(memory_format=torch.contiguous_format)
        if self._group is None:
            return total
        self.record(_tag("sum", total.shape, total.dtype), total.nbytes)
        group, total = self._route(total)
        work = dist.all_reduce(total, group=group, async_op=True)
        with self.meter.phase("waiting"):
            _finish(work)
        return total.to(values.device)

    def record(self, tag: int, bytes_sent: int) -> None:
        """Add a collective to the signature and the meter."""
        self.signature = zlib.crc32(tag.to_bytes(4), self.signature)
        self.meter.collectives += 1
        self.meter.bytes_sent += bytes_sent


class AllToAll:
    """An all-to-all that a plan repeats with the same tensors. The arguments are those of `Link.start_all_to_all`.

    Each time, either call `start` and `finish`. Or, if the link has a post, call `record` and run the two kernels.
    """

    def __init__(
        self, link: Link, sent: Tensor, send_counts: Sequence[int], received: Tensor, receive_counts: Sequence[int]
    ) -> None:
        self._link = link
        self._sent = sent
        self._send_counts = send_counts
        self._received = received
        self._receive_counts = receive_counts
        self._tag = _tag("all-to-all", sent.shape[1:], sent.dtype)
        self._wait: Wait = _nothing_to_wait_for
        self.record = partial(link.record, self._tag, sent.nbytes)

    def start(self) -> None:
        self._wait = self._link.start_all_to_all(self._sent, self._send_counts, self._received, self._receive_counts)

    def finish(self) -> None:
        self._wait()
        self._wait = _nothing_to_wait_for  # the old one may hold copies of the tensors

    def sending_kernel(self) -> Kernel:
        assert self._link.post is not None
        return self._link.post.sending(_as_bytes(self._sent), _sizes(self._sent, self._send_counts), self._tag)

    def receiving_kernel(self) -> Kernel:
        assert self._link.post is not None
        sizes = _sizes(self._received, self._receive_counts)
        return self._link.post.receiving(_as_bytes(self._received), sizes, self._tag)


def _tag(kind: str, shape: Sequence[int], dtype: torch.dtype) -> int:
    """A checksum of what all ranks must agree on. `shape` is the part of the collective's shape that they share."""
    return zlib.crc32(repr((kind, tuple(shape), dtype)).encode())


def _sizes(rows: Tensor, counts: Sequence[int]) -> list[int]:
    """The bytes in so many of a tensor's rows."""
    bytes_per_row = math.prod(rows.shape[1:]) * rows.element_size()
    return [count * bytes_per_row for count in counts]


def _pieces(message: Tensor) -> Sequence[Tensor]:
    """An empty message has none."""
    return message.split(_MOST_AT_ONCE) if len(message) else ()


def _nothing_to_wait_for() -> None:
    """The wait of a rank that is alone."""


@contextlib.contextmanager
def _as_link_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error)) from error


def _finish(*works: dist.Work) -> None:
    """Wait for some of torch's collectives."""
    with _as_link_error():
        for work in works:
            work.wait()


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of the bytes of a contiguous tensor."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    # A contiguous tensor may have any stride along a dimension of length one, and `view` would refuse that.
    flat = tensor.as_strided(size=[tensor.numel()], stride=[1])
    return flat.view(torch.uint8)
