"""A plan that has been compiled for a GPU."""

import itertools
from collections.abc import Sequence
from functools import cache

import torch

from gpcalc.backends.gpu import sweeps
from gpcalc.backends.gpu.sweeps import Launch, NeedsHost, bind_sweep, scratch_bytes
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Plan, Start, Sweep, Tiling
from gpcalc.transport.link import AllToAll


class GpuReplay:
    """It follows `backends.base.Replay`.

    With few atoms, queueing a launch takes longer than running it. So from its second call on, a plan of at most one
    tile is a CUDA graph, or one graph for each stretch between launches that need the host.
    """

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._meter = plan.workspace.meter
        all_sweeps = [entry for entry in plan.entries if isinstance(entry, Sweep)]
        most_bytes = max(map(scratch_bytes, all_sweeps), default=0)
        scratch = plan.workspace.empty((most_bytes,), torch.uint8)  # the sweeps use it in turn
        self._launches: list[Launch] = []
        for entry in plan.entries:
            if isinstance(entry, Sweep):
                self._launches += bind_sweep(entry, placement, scratch)
                self._meter.tick()  # binding waits for the compiler
                continue
            if isinstance(entry, Start):
                exchange = entry.exchange
                sent = placement.tensor(exchange.sent)
                received = placement.tensor(exchange.received)
                all_to_all = AllToAll(plan.link, sent, exchange.send_counts, received, exchange.receive_counts)
            half = all_to_all.start if isinstance(entry, Start) else all_to_all.finish
            self._launches.append(half if plan.link.size == 1 else NeedsHost(half))

        is_small = all(len(sweep.rows) <= sweeps.TILE for sweep in all_sweeps if sweep.tiling is not Tiling.WHOLE)
        self._wants_graphs = is_small and scratch.is_cuda
        self._calls = 0
        self._queue = self._launches  # which go on holding the memory that the graphs use

    def __call__(self) -> None:
        # The first call loads the kernels, which a capture must not do. And many plans are never called again.
        if self._calls == 1 and self._wants_graphs:
            self._queue = _as_graphs(self._launches)
        self._calls += 1
        for launch in self._queue:
            launch()
            self._meter.tick()


def _as_graphs(launches: Sequence[Launch]) -> list[Launch]:
    stream, first_graph = _capture_setup()
    queue: list[Launch] = []
    for needs_host, stretch in itertools.groupby(launches, key=lambda launch: isinstance(launch, NeedsHost)):
        if needs_host:
            queue += stretch
        else:
            queue.append(_capture(list(stretch), stream, first_graph.pool()).replay)
    return queue


@cache
def _capture_setup() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream on which all graphs are captured, and a graph that keeps their shared pool of temporaries alive.

    With a pool for each graph, torch would hold on to some megabytes after every rebuild.
    """
    stream = torch.cuda.Stream()
    matrix = torch.ones(8, 8, device="cuda")
    return stream, _capture([lambda: matrix @ matrix], stream, pool=None, warm_up=True)


def _capture(
    launches: Sequence[Launch], stream: torch.cuda.Stream, pool: tuple[int, int] | None, warm_up: bool = False
) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would also wait for the device, and empty torch's cache of memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for launch in launches if warm_up else ():
            launch()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL has threads of its own
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    return graph
