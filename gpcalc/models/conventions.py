"""What the families' readers have in common: heads, tables by element, and e3nn's conventions."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.errors import InputError, ModelError
from gpcalc.kernels.irreps import SCALAR, Block, Irrep, Irreps, clebsch_gordan, offsets, products
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.ops.gate import Activation, GateGroup, GateSpec


def choose_head(head: str | None, heads: Sequence[str]) -> int:
    """Its index. Case matters only where it must. A model with one head, or none, needs no choice."""
    if head is None and len(heads) <= 1:
        return 0
    matches = [n for n, name in enumerate(heads) if name == head]
    matches = matches or [n for n, name in enumerate(heads) if head is not None and name.lower() == head.lower()]
    if len(matches) == 1:
        return matches[0]
    if not heads:
        raise InputError(f"it has no heads, so head must be None, not {head!r}")
    wanted = "choose one with head=" if head is None else f"head={head!r} is none of them"
    raise InputError(f"its heads are {', '.join(map(repr, heads))}: {wanted}")


@contextlib.contextmanager
def reading(family: str) -> Iterator[None]:
    """A file with missing or ill-fitting parts can fail in many ways."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise ModelError(f"it is not a whole {family} checkpoint: {error} is missing") from error
    except (AttributeError, TypeError) as error:
        raise ModelError(
            f"gpcalc's {family} reader does not know its layout. It may come from a release that is not supported, "
            f"or be damaged (the reader stopped at: {error})"
        ) from error
    except (ArithmeticError, EOFError, IndexError, RuntimeError, ValueError) as error:
        raise ModelError(f"its weights do not fit its {family} configuration ({error})") from error


def finite(name: str, values: Tensor) -> Tensor:
    """A float64 copy."""
    if not values.isfinite().all():
        raise ModelError(f"its weights {name} are not finite")
    return values.detach().to(torch.float64, copy=True)


def element_slots(indices: Mapping[int, int]) -> Tensor:
    """[atomic number]: each known element's index in the file. The driver refuses the others."""
    slots = torch.zeros(ATOMIC_NUMBERS, dtype=torch.int64)
    slots[list(indices)] = torch.tensor(list(indices.values()))
    return slots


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
