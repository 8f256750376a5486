"""Layers, each with a plain torch form that defines its result. The names below are public: see docs/toolkit.md."""

from gpcalc.nn.transformer.attention import NeighbourAttention, attend
from gpcalc.nn.transformer.feed_forward import FeedForward
from gpcalc.nn.transformer.float8 import Float8, Float8Gradients, attend_float8

__all__ = ["FeedForward", "Float8", "Float8Gradients", "NeighbourAttention", "attend", "attend_float8"]
