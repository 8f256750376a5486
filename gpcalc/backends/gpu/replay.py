"""A plan that has been compiled for a GPU."""

from collections.abc import Callable

from gpcalc.backends.gpu.sweeps import bind_sweep
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Plan, Start, Sweep
from gpcalc.transport.link import AllToAll


class GpuReplay:
    """It follows `backends.base.Replay`."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._meter = plan.workspace.meter
        self._stages: list[Callable[[], None]] = []
        for entry in plan.entries:
            if isinstance(entry, Sweep):
                self._stages.append(bind_sweep(entry, placement, plan.workspace.device))
            elif isinstance(entry, Start):
                exchange = entry.exchange
                sent = placement.tensor(exchange.sent)
                received = placement.tensor(exchange.received)
                all_to_all = AllToAll(plan.link, sent, exchange.send_counts, received, exchange.receive_counts)
                self._stages.append(all_to_all.start)
            else:
                self._stages.append(all_to_all.finish)

    def __call__(self) -> None:
        for stage in self._stages:
            stage()
            self._meter.tick()
