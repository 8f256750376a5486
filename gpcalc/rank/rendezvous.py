"""Join the ranks in process groups, exchanging their addresses through the driver."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpcalc.protocol.messages import LookUp, Publish
from gpcalc.transport.link import Link, LinkError

_NEVER = timedelta(days=365)  # the driver tells slow from stuck; gloo cannot


class DriverStore(dist.Store):
    def __init__(self, send: Callable[[object], None], receive: Callable[[], Any]) -> None:
        super().__init__()
        self._send, self._receive = send, receive

    def set(self, key: str, value: Any) -> None:
        self._send(Publish(key, value.encode() if isinstance(value, str) else bytes(value)))

    def get(self, key: str) -> bytes:
        self._send(LookUp(key))
        return self._receive().value

    def check(self, keys: list[str]) -> bool:
        """NCCL's watchdog asks whether any rank has published an error. None does: the driver hears of those."""
        return False

    def wait(self, keys: list[str], timeout: timedelta = _NEVER) -> None:
        for key in keys:
            self.get(key)

    def join(self, rank: int, ranks: int) -> dist.ProcessGroup | None:
        try:
            dist.init_process_group("gloo", store=self, rank=rank, world_size=ranks, timeout=_NEVER)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        return dist.group.WORLD

    @staticmethod
    def join_gpus(link: Link, device: torch.device) -> None:
        """NCCL connects on first use, which must be now: the driver is the store only while the pool starts."""
        try:
            link.device_group = dist.new_group(backend="nccl", timeout=_NEVER)
            link.all_gather(link.sum(torch.ones(1, device=device))).cpu()
        except RuntimeError as error:
            raise LinkError(str(error)) from error
