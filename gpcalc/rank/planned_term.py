"""The term of a built-in network, whose steps replay a plan."""

import weakref
from typing import Any

import torch

from gpcalc.backends.choice import backend_for
from gpcalc.backends.escn import PlannedEscn
from gpcalc.backends.network import PlannedNetwork
from gpcalc.backends.step import Network, PlannedStep
from gpcalc.graph.shard import Shard
from gpcalc.graph.workspace import Workspace
from gpcalc.nn.escn.stack import EscnStack
from gpcalc.rank.terms import Contribution, Frame, ModelTerm


class PlannedTerm(ModelTerm):
    """A model that has a `stack()`. Only its second derivatives go through autograd."""

    def __init__(self, model: Any, dtype: torch.dtype, workspace: Workspace, rank: int) -> None:
        super().__init__(model)
        self._dtype = dtype
        self._backend = backend_for(workspace.device)
        stack = model.stack()
        self._network: Network
        if isinstance(stack, EscnStack):
            self._network = PlannedEscn(stack, self._backend)
        else:
            self._network = PlannedNetwork(stack, self._backend, workspace.meter, first_layer=rank)
        self._planned_for = b""  # what the model was prepared for when the plans were made
        self._steps: weakref.WeakKeyDictionary[Shard, PlannedStep] = weakref.WeakKeyDictionary()
        self._reusable_step: PlannedStep | None = None

    def step_for(self, shard: Shard) -> PlannedStep:
        """The plan is made in the first step after a rebuild, once the driver has found that it fits in memory.

        A large one lasts only as long as the shard, so its memory is free before the next list is built.
        """
        step = self._steps.get(shard)
        if step is not None:
            return step
        self._steps.clear()  # a step that is taken over no longer serves its old shard
        if self._reusable_step is not None and self._reusable_step.take(shard):
            step = self._reusable_step
        else:
            self._reusable_step = None
            shard.workspace.arena.resize()
            step = PlannedStep(self._network, self._backend, shard, self.cutoff, self._dtype)
        if step.lists.is_reusable:
            self._reusable_step = step
        self._steps[shard] = step
        return step

    def evaluate(self, frame: Frame) -> Contribution:
        self._prepare(frame.shard.composition, frame.info)
        if self._planned_for != self._prepared_for:
            self._steps.clear()
            self._reusable_step = None
            self._planned_for = self._prepared_for
        step = self.step_for(frame.shard)
        step.run(frame.positions, frame.cell)
        rows = step.forces_and_virials.cpu().numpy()
        found = Contribution(step.energies.cpu().numpy(), rows[:, :3], rows[:, 3:], step.edges)
        return self._with_isolated_atom(frame, found)
