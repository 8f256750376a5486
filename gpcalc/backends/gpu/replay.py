"""A plan that has been compiled for a GPU."""

import torch

from gpcalc.backends.gpu.sweeps import Launch, bind_sweep, scratch_bytes
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Plan, Start, Sweep
from gpcalc.transport.link import AllToAll


class GpuReplay:
    """It follows `backends.base.Replay`. Each call queues the same launches, as a CUDA graph needs."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._meter = plan.workspace.meter
        most_bytes = max((scratch_bytes(entry) for entry in plan.entries if isinstance(entry, Sweep)), default=0)
        scratch = plan.workspace.empty((most_bytes,), torch.uint8)  # the sweeps use it in turn
        self._stages: list[list[Launch]] = []
        for entry in plan.entries:
            if isinstance(entry, Sweep):
                self._stages.append(bind_sweep(entry, placement, scratch))
            elif isinstance(entry, Start):
                exchange = entry.exchange
                sent = placement.tensor(exchange.sent)
                received = placement.tensor(exchange.received)
                all_to_all = AllToAll(plan.link, sent, exchange.send_counts, received, exchange.receive_counts)
                self._stages.append([all_to_all.start])
            else:
                self._stages.append([all_to_all.finish])

    def __call__(self) -> None:
        for stage in self._stages:
            for launch in stage:
                launch()
            self._meter.tick()
