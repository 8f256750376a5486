"""The root-mean-square norm of an atom's features."""

from torch import Tensor

from gpcalc.kernels.ops.norm import EPSILON
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation
from gpcalc.nn.equivariant.weights import as_weight


class Norm(NodeOperation):
    """Divides a row by a weighted root mean square of its columns, and multiplies each column by a gain."""

    metric: Tensor

    def __init__(self, metric: Tensor, gain: Tensor) -> None:
        """Both are [width]. `metric` holds the weight of each column's square in the mean."""
        super().__init__(len(gain), len(gain))
        self.register_buffer("metric", metric)
        self.gain = as_weight(gain)

    def forward(self, rows: Tensor, atoms: AtomValues) -> Tensor:
        mean_square = rows.square() @ self.metric
        return rows * self.gain * (mean_square + EPSILON).rsqrt()[:, None]
