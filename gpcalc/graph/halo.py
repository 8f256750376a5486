"""The halo exchange, in start and wait halves so that work can go on while it is in flight."""

import torch
from torch import Tensor

from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.graph.workspace import CPU, Workspace
from gpcalc.transport.link import Link, Wait


class Halo:
    """Moves rows of per-atom data between ranks, in one all-to-all that carries each needed ghost once.

    An owned atom is one that this rank computes. A ghost is an atom of another rank that sends an edge to an owned
    one. Every rank must call the same methods in the same order.
    """

    def __init__(self, plan: HaloPlan, link: Link, workspace: Workspace) -> None:
        self.plan = plan
        self.link = link
        self._workspace = workspace
        rows = torch.from_numpy(plan.send_rows)
        self.send_rows = rows.to(workspace.device)
        self._send_rows = {CPU: rows, workspace.device: self.send_rows}  # positions may travel on the host

    def start_fetch(self, owned: Tensor, ghosts: Tensor) -> Wait:
        """Start to fill `ghosts` with their owners' rows. Call the result to wait until they have arrived."""
        with self.link.meter.phase("exchange"):
            packed = self._buffer(owned)
            torch.index_select(owned, 0, self._send_rows[owned.device], out=packed)
        return self.link.start_all_to_all(packed, self.plan.send_counts, ghosts, self.plan.receive_counts)

    def start_return(self, ghosts: Tensor, owned: Tensor) -> Wait:
        """The reverse of a fetch: add `ghosts` to their owners' rows. Only the wait touches `owned`."""
        packed = self._buffer(owned)
        arrived = self.link.start_all_to_all(ghosts, self.plan.receive_counts, packed, self.plan.send_counts)

        def wait() -> None:
            arrived()
            with self.link.meter.phase("exchange"):
                owned.index_add_(0, self._send_rows[owned.device], packed)

        return wait

    def _buffer(self, like: Tensor) -> Tensor:
        """Room for the owned rows that other ranks have as ghosts."""
        return self._workspace.empty((len(self.plan.send_rows), *like.shape[1:]), like.dtype, like.device)

    def extend(self, owned: Tensor) -> Tensor:
        """From the rows of the owned atoms, make those of the owned atoms and the ghosts."""
        if len(owned) != self.plan.owned:
            raise ValueError(f"exchange needs one row per owned atom, {self.plan.owned}, but got {len(owned)}")
        local = owned.new_empty((self.plan.owned + self.plan.ghosts, *owned.shape[1:]))
        local[: len(owned)] = owned
        wait = self.start_fetch(owned, local[len(owned) :])
        wait()
        return local

    def fold(self, local: Tensor) -> Tensor:
        """The reverse of `extend`: add each ghost's row to its owner's. Narrow dtypes are summed in float32."""
        wide = local.float() if local.is_floating_point() and local.element_size() < 4 else local
        owned = wide[: self.plan.owned].clone(memory_format=torch.contiguous_format)
        wait = self.start_return(wide[self.plan.owned :].contiguous(), owned)
        wait()
        return owned.to(local.dtype)
