"""One rank's connection to the others. Every collective goes through here, to be counted and timed."""

import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpcalc.errors import InputError
from gpcalc.runtime.mailboxes import Post
from gpcalc.runtime.meter import Meter

Wait = Callable[[], None]


class LinkError(RuntimeError):
    """A collective failed, which nearly always means that another rank is gone."""


class Link:
    def __init__(self, group: dist.ProcessGroup | None, meter: Meter, post: Post | None = None) -> None:
        """`group` is None for a rank that is alone. With `post`, all-to-alls bypass the group's sockets."""
        self._group, self.post = group, post
        self.device_group: dist.ProcessGroup | None = None  # NCCL; without it, a GPU's tensors go through the host
        self.meter = meter
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.signature = 0  # digest of all collectives so far: equal on ranks that are in step

    def start_all_to_all(
        self, sent: Tensor, send_counts: Sequence[int], received: Tensor, receive_counts: Sequence[int]
    ) -> Wait:
        """Send consecutive rows to each rank. Both tensors are contiguous, and left alone until the wait returns."""
        if self._group is None:
            received.copy_(sent)
            return lambda: None
        self._count("all-to-all", sent.shape[1:], sent)
        with self.meter.phase("exchange"):
            # As bytes, since gloo knows only some dtypes.
            row = math.prod(sent.shape[1:]) * sent.element_size()
            send_sizes, receive_sizes = ([count * row for count in counts] for counts in (send_counts, receive_counts))
            group, outgoing = self._route(sent)
            landing = received if received.device == outgoing.device else torch.empty_like(received, device="cpu")
            outgoing, incoming = _bytes(outgoing), _bytes(landing)
            if self.post is None or group is self.device_group:
                sizes = receive_sizes, send_sizes
                arrived = _waiter(dist.all_to_all_single(incoming, outgoing, *sizes, group=group, async_op=True))
            else:
                sent_bytes, received_bytes = outgoing.numpy().data, incoming.numpy().data
                arrived = self.post.start(sent_bytes, send_sizes, received_bytes, receive_sizes, tag=self.signature)

        def wait() -> None:
            self._wait(arrived)
            if landing is not received:
                received.copy_(landing)

        return wait

    def _route(self, values: Tensor) -> tuple[dist.ProcessGroup | None, Tensor]:
        """The group that carries `values`, and them on the device that it takes them from."""
        if values.is_cpu or self.device_group is None:
            return self._group, values.cpu()
        return self.device_group, values

    def exchange(self, sent: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        received = sent.new_empty((sum(receive_counts), *sent.shape[1:]))
        self.start_all_to_all(sent.contiguous(), send_counts, received, receive_counts)()
        return received

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `parts[r]` to rank r, whatever their lengths, and return what each rank sent here."""
        counts, ones = [len(part) for part in parts], [1] * self.size
        incoming = self.exchange(torch.tensor(counts), ones, ones).tolist()
        received = self.exchange(torch.from_numpy(np.concatenate(parts)), counts, incoming)
        return np.split(received.numpy(), np.cumsum(incoming)[:-1])

    def all_gather(self, values: Tensor) -> Tensor:
        """[...] on every rank → [ranks, ...]."""
        return self.exchange(values.expand(self.size, *values.shape), [1] * self.size, [1] * self.size)

    def agree(self, content: bytes) -> bool:
        """Whether every rank has the same `content`."""
        return len(self.all_gather(torch.tensor(zlib.crc32(content))).unique()) == 1

    def refuse_together(self, fault: str | None) -> None:
        """Raise on every rank if any has found a fault in its input, so that none is left waiting."""
        for rank, text in enumerate(self.gather_texts(fault or "")):
            if text:
                raise InputError(f"on rank {rank}: " * (self.size > 1) + text)

    def gather_texts(self, text: str) -> list[str]:
        return [
            part.tobytes().decode() for part in self.all_to_all([np.frombuffer(text.encode(), np.uint8)] * self.size)
        ]

    def sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        if self._group is not None:
            self._count("sum", total.shape, total)
            group, total = self._route(total)
            self._wait(_waiter(dist.all_reduce(total, group=group, async_op=True)))
        return total.to(values.device)

    def _count(self, kind: str, shape: torch.Size, sent: Tensor) -> None:
        self.signature = zlib.crc32(repr((kind, shape, sent.dtype)).encode(), self.signature)
        self.meter.collectives += 1
        self.meter.bytes_sent += sent.nbytes

    def _wait(self, wait: Wait) -> None:
        with self.meter.phase("waiting"):
            wait()


def _waiter(work: dist.Work) -> Wait:
    def wait() -> None:
        try:
            work.wait()
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    return wait


def _bytes(tensor: Tensor) -> Tensor:
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)  # it is contiguous, whatever its strides say
