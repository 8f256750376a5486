"""e3nn's conventions, which the checkpoints of SevenNet, MACE and Nequix follow."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpcalc.errors import ModelError
from gpcalc.kernels.irreps import SCALAR, Block, Irrep, Irreps, clebsch_gordan, offsets, products
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.ops.gate import Activation, GateGroup, GateSpec


def scalars(channels: int) -> Irreps:
    return (Block(channels, SCALAR),)


def all_paths(inputs: Irreps, harmonics: Sequence[Irrep], outputs: Iterable[Irrep]) -> list[Path]:
    """By input, then harmonic, then output."""
    wanted = set(outputs)
    return [
        Path(source, harmonic.degree, output)
        for source, (_, irrep) in enumerate(inputs)
        for harmonic in harmonics
        for output in products(irrep, harmonic)
        if output in wanted
    ]


def by_weight(convolution: ConvolutionSpec, by_path: Sequence[float]) -> Tensor:
    """One value for each path → one for each radial weight."""
    counts = torch.tensor([convolution.channels(path) for path in convolution.paths])
    return torch.tensor(by_path, dtype=torch.float64).repeat_interleave(counts)


def coupling_sign(convolution: ConvolutionSpec, path: Path, stored: Mapping[str, Tensor]) -> int:
    """Clebsch-Gordan signs differ between e3nn releases. A file holds, by name, those it was trained with."""
    degrees = convolution.inputs[path.source].irrep.degree, path.degree, path.output.degree
    name = "_w3j_" + "_".join(map(str, degrees))
    if name not in stored and 0 in degrees:  # e3nn writes these out as plain products
        return 1
    for sign in (1, -1):
        if np.allclose(stored[name].numpy(), sign * clebsch_gordan(*degrees), atol=1e-6):
            return sign
    raise ModelError(f"its Clebsch-Gordan coefficients for degrees {degrees} are in an unknown basis")


def gate_for(outputs: Irreps, for_scalars: Mapping[int, Activation], for_gates: Activation) -> GateSpec:
    """The input is sorted by irrep, and the gates follow the even scalars. `for_scalars` is by parity."""
    plain = tuple(block for block in outputs if block.irrep.degree == 0)
    gated = tuple(block for block in outputs if block.irrep.degree > 0)
    if gated and SCALAR not in [block.irrep for block in plain]:
        raise ModelError("it has a layer with no even scalars, which gpcalc does not implement")
    gates = sum(block.channels for block in gated)
    inputs = tuple(
        Block(channels + gates * (irrep == SCALAR), irrep)
        for channels, irrep in sorted(outputs, key=lambda block: block.irrep)
    )
    starts = {block.irrep: start for block, start in zip(inputs, offsets(inputs), strict=True)}
    groups = [GateGroup(for_scalars[irrep.parity], starts[irrep], None) for _, irrep in plain]
    column = starts.get(SCALAR, 0) + sum(channels for channels, irrep in plain if irrep == SCALAR)
    for channels, irrep in gated:
        groups.append(GateGroup(for_gates, column, starts[irrep]))
        column += channels
    return GateSpec(inputs, plain + gated, tuple(groups))
