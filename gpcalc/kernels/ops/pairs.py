"""Sums over all pairs of atoms within a wide cutoff, described for one pair.

The terms of a sum are expressions in these symbols:

- `vector`: from the receiver to the sender.
- `SQUARE`: its squared length, or a harmless value for a pair that does not count.
- `INSIDE`: one for a pair within the cutoff, and zero for one that does not count.
- `own`: values of the receiver, which may depend on the sender's element.
- `other`: values of the sender.
"""

from dataclasses import dataclass

from gpcalc.kernels.expression import Expr, digest, symbol

SQUARE = symbol("square")
INSIDE = symbol("inside")


@dataclass(frozen=True)
class PairSum:
    """Each of `terms` is summed over the senders within `cutoff` of a receiver."""

    cutoff: float
    own_columns: int
    other_columns: int
    terms: tuple[Expr, ...]

    def __repr__(self) -> str:
        """The cache of machine code is keyed by this text, so it must change whenever the terms do."""
        return f"PairSum({self.cutoff!r}, {self.own_columns}, {self.other_columns}, {digest(self.terms)})"
