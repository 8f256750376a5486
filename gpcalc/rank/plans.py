"""The plans of one network for a rank's neighbour lists."""

import weakref

import torch

from gpcalc.backends.base import Backend
from gpcalc.backends.escn import PlannedEscn
from gpcalc.backends.step import Network, PlannedStep
from gpcalc.domain.order import MOST_UNSORTED
from gpcalc.graph.shard import Shard

_MOST_IDLE_BYTES = 128 * 2**20  # of plans for kept lists; a plan that large is written much faster than it runs


class Plans:
    """Writes a plan when a new shard needs one, and keeps it while the shard lasts and there is room."""

    def __init__(self, network: Network, backend: Backend, cutoff: float, dtype: torch.dtype) -> None:
        self._network = network
        self._backend = backend
        self._cutoff = cutoff
        self._dtype = dtype
        # More atoms come in a new order after each rebuild. And on a GPU, UMA's products would run on the spare room.
        self._most_reused = MOST_UNSORTED if isinstance(network, PlannedEscn) else backend.most_unsorted
        self._steps: weakref.WeakKeyDictionary[Shard, PlannedStep] = weakref.WeakKeyDictionary()
        self._reusable_step: PlannedStep | None = None

    def step_for(self, shard: Shard) -> PlannedStep:
        """The plan is made in the first step after a rebuild, once the driver has found that it fits in memory.

        A large one lasts only as long as the shard, so its memory is free before the next list is built.
        """
        step = self._steps.get(shard)
        if step is not None:
            return step
        while sum(idle.nbytes for idle in self._steps.values()) > _MOST_IDLE_BYTES:
            self._steps.popitem()
        step = self._reusable_step
        if step is None or step in self._steps.values() or not step.take(shard):
            step = self._reusable_step = None  # its memory is free for the new one
            shard.workspace.arena.resize()
            step = PlannedStep(self._network, self._backend, shard, self._cutoff, self._dtype, self._most_reused)
        if step.lists.is_reusable:
            self._reusable_step = step
        self._steps[shard] = step
        return step

    def free_if_large(self) -> None:
        """Make room for another kind of plan. Writing a large one again costs little beside its replay."""
        self._steps.clear()
