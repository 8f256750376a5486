"""Join the ranks in process groups, exchanging their addresses through the driver."""

import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gpcalc.protocol.messages import LookUp, Publish
from gpcalc.rank.driver_line import DriverLine
from gpcalc.transport.link import LinkError

NEVER = timedelta(days=365)  # the driver can tell a slow rank from a stuck one, and gloo cannot


class RelayedValues:
    """A store's values for a thread that must not use the driver's line. The main thread carries them between ranks."""

    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}
        self._new: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str, value: bytes) -> None:
        with self._changed:
            self._new[key] = value

    def get(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._known)
            return self._known[key]

    def take_new(self) -> dict[str, bytes]:
        """Those that this rank has set since the last call."""
        with self._changed:
            new = self._new
            self._new = {}
            return new

    def learn(self, values: dict[str, bytes]) -> None:
        with self._changed:
            self._known |= values
            self._changed.notify_all()


class DriverStore(dist.Store):
    """The key-value store that torch needs to make a process group. The driver holds its values.

    The driver keeps them for one request only, so every group must be connected during the start job.
    """

    def __init__(self, driver: DriverLine) -> None:
        super().__init__()
        self._driver = driver
        self._relayed: RelayedValues | None = None

    def relay_from_now_on(self) -> RelayedValues:
        """Leave the driver out of all later groups."""
        self._relayed = RelayedValues()
        return self._relayed

    def set(self, key: str, value: Any) -> None:
        content = value.encode() if isinstance(value, str) else bytes(value)
        if self._relayed is not None:
            self._relayed.set(key, content)
        else:
            self._driver.send(Publish(key, content))

    def get(self, key: str) -> bytes:
        """Wait until some rank has set the key, and return its value."""
        if self._relayed is not None:
            return self._relayed.get(key)
        self._driver.send(LookUp(key))
        return self._driver.receive().value

    def check(self, keys: list[str]) -> bool:
        """NCCL's watchdog asks whether any rank has published an error. None does: the driver hears of those."""
        return False

    def wait(self, keys: list[str], timeout: timedelta = NEVER) -> None:
        for key in keys:
            self.get(key)

    def join(self, rank: int, ranks: int) -> dist.ProcessGroup | None:
        """Return the gloo group of all ranks, once they have all called this."""
        try:
            dist.init_process_group("gloo", store=self, rank=rank, world_size=ranks, timeout=NEVER)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        return dist.group.WORLD
