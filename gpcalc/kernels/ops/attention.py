"""Attention over neighbours, described for one edge and one head.

    logit = scale · query·key + bias        output = Σ_edges softmax(logit) · gain · value

The forward pass streams over a receiver's edges, and keeps the running `MAXIMUM` of the logits and the `INVERSE` of
the sum of exp(logit - maximum). The reverse pass recomputes the softmax from those two.
"""

from dataclasses import dataclass

from gpcalc.kernels.expression import apply, symbol

LOGIT = symbol("logit")
GAIN = symbol("gain")
MAXIMUM = symbol("maximum")
INVERSE = symbol("inverse")
EARLIER_MAXIMUM = symbol("earlier maximum")  # of the edges before this one
EARLIER_SUM = symbol("earlier sum")
OVERLAP = symbol("overlap")  # grad_output · value
MEAN = symbol("mean")  # Σ_edges WEIGHT · OVERLAP

# One step of the stream: output ← DECAY · output + STREAMED_WEIGHT · value.
_EXPONENTIAL = apply("exp", LOGIT - MAXIMUM)
DECAY = apply("exp", EARLIER_MAXIMUM - MAXIMUM)
RUNNING_SUM = DECAY * EARLIER_SUM + _EXPONENTIAL
STREAMED_WEIGHT = _EXPONENTIAL * GAIN

# The reverse. grad_value = WEIGHT · grad_output; the gradients of the query and the key follow from GRAD_LOGIT.
_SOFTMAX = _EXPONENTIAL * INVERSE
WEIGHT = _SOFTMAX * GAIN
GRAD_GAIN = _SOFTMAX * OVERLAP
RUNNING_MEAN = MEAN + WEIGHT * OVERLAP
GRAD_LOGIT = _SOFTMAX * (GAIN * OVERLAP - MEAN)


@dataclass(frozen=True)
class AttentionSpec:
    """A sender's row holds, for each head, its key and then its value."""

    heads: int
    key_width: int
    value_width: int

    @property
    def key_and_value_width(self) -> int:
        return self.key_width + self.value_width
