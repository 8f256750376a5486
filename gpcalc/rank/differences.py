"""Hessian products of a built-in network, as differences of its forces on the fused kernels.

The forces are always those of a float64 copy of the network, so the differences keep more digits than the calculator's
own dtype has, or in float64, about eight.
"""

import copy
import weakref

import numpy as np
import torch

from gpcalc.backends.base import Backend
from gpcalc.backends.displaced import DisplacedNetwork
from gpcalc.backends.escn import PlannedEscn
from gpcalc.backends.network import PlannedNetwork
from gpcalc.graph.shard import Shard
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.stack import Stack
from gpcalc.nn.escn.stack import EscnStack
from gpcalc.rank.plans import Plans
from gpcalc.rank.terms import Frame
from gpcalc.runtime.meter import Meter

# The largest displacement in Å, at which rounding and the next derivative give errors of the same size.
_CENTRAL_STEP = 4e-6
_ONE_SIDED_STEP = 3e-8
# A table's curvature is about a hundred times less exact than its slope, so float64 gets finer tables.
_STRICTNESS = 300.0
_ORDER = 8


class ForceDifferences:
    """For a float64 calculator the differences are central. For float32, one-sided ones are exact enough.

    Attributes:
        plans: Those of the copy.
    """

    def __init__(
        self, stack: Stack | EscnStack, backend: Backend, meter: Meter, cutoff: float, dtype: torch.dtype
    ) -> None:
        self._is_central = dtype == torch.float64
        if isinstance(stack, EscnStack):
            self._network = DisplacedNetwork(PlannedEscn(stack if self._is_central else _escn_copy(stack), backend))
        else:
            self._network = DisplacedNetwork(PlannedNetwork(_copy(stack, self._is_central), backend, meter))
        self.plans = Plans(self._network, backend, cutoff, torch.float64)
        # The last forces at rest, with their positions and cell. Iterative solvers ask for many products there.
        self._at_rest: weakref.WeakKeyDictionary[Shard, tuple[bytes, np.ndarray]] = weakref.WeakKeyDictionary()

    def products(self, frame: Frame, directions: np.ndarray) -> np.ndarray:
        """As `Term.hessian_products`."""
        products = np.empty_like(directions)
        for index in range(directions.shape[1]):
            direction = directions[:, index]
            factor = frame.factor_to_reach(_CENTRAL_STEP if self._is_central else _ONE_SIDED_STEP, direction)
            ahead = self._forces(frame, factor * direction)
            if self._is_central:
                products[:, index] = (self._forces(frame, -factor * direction) - ahead) / (2 * factor)
            else:
                products[:, index] = (self._forces_at_rest(frame) - ahead) / factor
        return products

    def _forces(self, frame: Frame, displacements: np.ndarray) -> np.ndarray:
        step = self.plans.step_for(frame.shard)
        self._network.displacements.set(displacements)
        step.run(frame.positions, frame.cell)
        return step.forces_and_virials[:, :3].cpu().numpy().copy()

    def _forces_at_rest(self, frame: Frame) -> np.ndarray:
        place = frame.positions.tobytes() + frame.cell.tobytes()
        known = self._at_rest.get(frame.shard)
        has_moved = known is None or known[0] != place
        if frame.shard.halo.link.all_gather(torch.tensor([int(has_moved)])).any():  # an atom of any rank
            self._at_rest[frame.shard] = place, self._forces(frame, np.zeros_like(frame.positions))
        return self._at_rest[frame.shard][1]


def _copy(stack: Stack, with_finer_tables: bool) -> Stack:
    stack = copy.deepcopy(stack)
    for layer in stack.layers():
        layer.double()
        if with_finer_tables and isinstance(layer, Interaction):
            layer.table_limits = layer.table_limits._replace(wished_strictness=_STRICTNESS, least_order=_ORDER)
    return stack


def _escn_copy(stack: EscnStack) -> EscnStack:
    stack = copy.deepcopy(stack).double()
    stack.conditions = stack.conditions._replace(embedding=stack.conditions.embedding.double())
    return stack
