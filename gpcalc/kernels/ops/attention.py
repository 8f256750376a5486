"""Attention over neighbours, described for one edge and one head.

    logit = scale · query·key + bias        output = Σ_edges softmax(logit) · gain · value

The forward pass streams over a receiver's edges, and keeps the running `maximum` of the logits and the
`inverse` of the sum of exp(logit - maximum). The reverse pass recomputes the softmax from those two.
"""

from dataclasses import dataclass

from gpcalc.kernels.expression import apply, symbol

LOGIT, GAIN, MAXIMUM, INVERSE = symbol("logit"), symbol("gain"), symbol("maximum"), symbol("inverse")
EARLIER_MAXIMUM, EARLIER_SUM = symbol("earlier maximum"), symbol("earlier sum")
OVERLAP = symbol("overlap")  # dE/d output · value
MEAN = symbol("mean")  # Σ_edges WEIGHT · OVERLAP

# One step of the stream: output ← DECAY · output + STREAMED_WEIGHT · value.
_EXPONENTIAL = apply("exp", LOGIT - MAXIMUM)
DECAY = apply("exp", EARLIER_MAXIMUM - MAXIMUM)
RUNNING_SUM = DECAY * EARLIER_SUM + _EXPONENTIAL
STREAMED_WEIGHT = _EXPONENTIAL * GAIN

# The reverse. dE/d value = WEIGHT · dE/d output; dE/d query and dE/d key follow from BY_LOGIT.
_SOFTMAX = _EXPONENTIAL * INVERSE
WEIGHT = _SOFTMAX * GAIN
BY_GAIN = _SOFTMAX * OVERLAP
RUNNING_MEAN = MEAN + WEIGHT * OVERLAP
BY_LOGIT = _SOFTMAX * (GAIN * OVERLAP - MEAN)


@dataclass(frozen=True)
class AttentionSpec:
    """A sender's row holds [head][its key, then its value]."""

    heads: int
    key_width: int
    value_width: int

    @property
    def pair_width(self) -> int:
        return self.key_width + self.value_width
