"""Join the ranks in process groups, exchanging their addresses through the driver."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpcalc.protocol.messages import LookUp, Publish
from gpcalc.rank.driver_line import DriverLine
from gpcalc.transport.link import Link, LinkError

_NEVER = timedelta(days=365)  # the driver can tell a slow rank from a stuck one, and gloo cannot


class DriverStore(dist.Store):
    """The key-value store that torch needs to make a process group. The driver holds its values.

    The driver keeps them for one request only, so every group must be connected during the start job.
    """

    def __init__(self, driver: DriverLine) -> None:
        super().__init__()
        self._driver = driver

    def set(self, key: str, value: Any) -> None:
        content = value.encode() if isinstance(value, str) else bytes(value)
        self._driver.send(Publish(key, content))

    def get(self, key: str) -> bytes:
        """Wait until some rank has set the key, and return its value."""
        self._driver.send(LookUp(key))
        return self._driver.receive().value

    def check(self, keys: list[str]) -> bool:
        """NCCL's watchdog asks whether any rank has published an error. None does: the driver hears of those."""
        return False

    def wait(self, keys: list[str], timeout: timedelta = _NEVER) -> None:
        for key in keys:
            self.get(key)

    def join(self, rank: int, ranks: int) -> dist.ProcessGroup | None:
        """Return the gloo group of all ranks, once they have all called this."""
        try:
            dist.init_process_group("gloo", store=self, rank=rank, world_size=ranks, timeout=_NEVER)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        return dist.group.WORLD

    @staticmethod
    def join_gpus(link: Link, device: torch.device) -> None:
        """Give the link an NCCL group, so that tensors go directly from GPU to GPU."""
        try:
            link.device_group = dist.new_group(backend="nccl", timeout=_NEVER)
            # NCCL connects on the first use of each kind of collective, which must be while the store still works.
            total = link.sum(torch.ones(1, device=device))
            link.all_gather(total).cpu()
        except RuntimeError as error:
            raise LinkError(str(error)) from error
