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
    def block_pairs(self) -> list[tuple[int, int]]:
        """For each matrix, the index of the input block that it reads and of the output block that it fills."""
        found = []
        for source, input_block in enumerate(self.inputs):
            for target, output_block in enumerate(self.outputs):
                if input_block.irrep == output_block.irrep:
                    found.append((source, target))
        return found

    @property
    def transposed(self) -> "LinearSpec":
        return LinearSpec(self.outputs, self.inputs)
