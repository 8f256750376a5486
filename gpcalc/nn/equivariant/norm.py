"""The norm."""

from torch import Tensor, nn

from gpcalc.kernels.ops.norm import EPSILON


class Norm(nn.Module):
    """Rows over a weighted root mean square of their columns, times a gain for each column."""

    metric: Tensor

    def __init__(self, metric: Tensor, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("metric", metric)
        self.gain = nn.Parameter(gain)

    def forward(self, rows: Tensor) -> Tensor:
        return rows * self.gain * (rows.square() @ self.metric + EPSILON).rsqrt()[:, None]
