"""The equivariant linear map: one matrix for each irrep, acting on channels."""

from dataclasses import dataclass
from functools import cached_property

from gpcalc.kernels.irreps import Irreps


@dataclass(frozen=True)
class LinearSpec:
    """No irrep may occur twice on a side. Output blocks with no matching input are zero."""

    inputs: Irreps
    outputs: Irreps

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The (input block, output block) of each matrix."""
        return [
            (i, o)
            for i, source in enumerate(self.inputs)
            for o, target in enumerate(self.outputs)
            if source.irrep == target.irrep
        ]

    @property
    def transposed(self) -> "LinearSpec":
        return LinearSpec(self.outputs, self.inputs)
