"""A plan that has been compiled for a GPU."""

import gc
import itertools
import warnings
from functools import cache

import torch

from gpcalc.backends.gpu import sweeps
from gpcalc.backends.gpu.sweeps import Launch, NeedsHost, bind_sweep, scratch_bytes
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Plan, Start, Sweep, Tiling
from gpcalc.transport.link import AllToAll

_FEWEST_IN_A_GRAPH = 8  # launches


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


def _as_graphs(launches: list[Launch]) -> list[Launch]:
    """A capture runs nothing, so if it fails, the launches can still be queued one by one."""
    queue: list[Launch] = []
    try:
        for needs_host, stretch in itertools.groupby(launches, key=lambda launch: isinstance(launch, NeedsHost)):
            members = list(stretch)
            if needs_host or len(members) < _FEWEST_IN_A_GRAPH:
                queue += members
            else:
                queue.append(_capturer().capture(members).replay)
    except RuntimeError as error:
        warnings.warn(f"a step cannot be captured as a CUDA graph, so small steps are slower ({error})", stacklevel=1)
        return launches
    return queue


class _Capturer:
    """All graphs share one pool for torch's temporaries. With one each, every rebuild would leave some memory held."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        matrix = torch.ones(8, 8, device="cuda")
        with torch.cuda.stream(self._stream):
            matrix @ matrix  # cuBLAS takes its memory for this stream
        self._keeper = self.capture([lambda: matrix + matrix])  # the pool lasts as long as any of its graphs

    def capture(self, launches: list[Launch]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also wait for the device, and empty torch's cache of memory."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has threads of its own
            gc.disable()  # freeing an old graph would spoil the capture
            try:
                for launch in launches:
                    launch()
            finally:
                gc.enable()
                graph.capture_end()
        return graph


_capturer = cache(_Capturer)
