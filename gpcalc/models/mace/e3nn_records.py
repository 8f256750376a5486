"""Turn the records of pickled e3nn modules into gpcalc's layers, with the normalisation that the file states."""

import math
from typing import Any

import torch
from torch import Tensor

from gpcalc.errors import ModelError
from gpcalc.kernels.irreps import Block, Irrep, Irreps
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.ops.gate import Activation
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.models.conventions import by_weight, coupling_sign
from gpcalc.models.io.inert import Record, read_records
from gpcalc.models.reading import finite
from gpcalc.nn.equivariant.linear import Linear

_ACTIVATIONS = ("abs", "elu", "relu", "sigmoid", "silu", "tanh")


def expect(record: Record, package: str, *kinds: str) -> Record:
    if not (record.origin.startswith(f"{package}.") and record.kind in kinds):
        raise ModelError(f"it uses {record.origin}, which gpcalc does not implement; it knows {', '.join(kinds)}")
    return record


def weights(record: Record, name: str = "weight") -> Tensor:
    """Old files have plain numbers and lists where later ones have tensors."""
    return finite(f"{record.kind}.{name}", torch.as_tensor(record[name], dtype=torch.float64))


def irreps(record: Record) -> Irreps:
    """Block by block, as the file has them."""
    pairs = (item.arguments[0] for item in record.arguments[0])
    return tuple(Block(channels, Irrep(*irrep.arguments[0])) for channels, irrep in pairs)


def _merged(blocks: Irreps) -> tuple[Irreps, list[tuple[int, slice]]]:
    """One block for each irrep, and where each of the given ones lies in those."""
    totals: dict[Irrep, int] = {}
    places = []
    for channels, irrep in blocks:
        start = totals.setdefault(irrep, 0)
        totals[irrep] += channels
        places.append((list(totals).index(irrep), slice(start, start + channels)))
    return tuple(Block(channels, irrep) for irrep, channels in totals.items()), places


def linear(record: Record, slots: Tensor | None = None) -> Linear:
    """From an o3.Linear, or with `slots` from a fully connected product with the one-hot elements."""
    expect(record, "e3nn", "Linear" if slots is None else "FullyConnectedTensorProduct")
    if slots is None and record.get("bias", torch.empty(0)).numel():
        raise ModelError("it has biases in its linear layers, which gpcalc does not implement for MACE")
    inputs, sources = _merged(irreps(record["irreps_in" if slots is None else "irreps_in1"]))
    outputs, targets = _merged(irreps(record["irreps_out"]))
    spec, elements = LinearSpec(inputs, outputs), 1 if slots is None else irreps(record["irreps_in2"])[0].channels
    stacks = {(i, o): torch.zeros(elements, inputs[i].channels, outputs[o].channels).double() for i, o in spec.pairs}
    steps = [step.arguments for step in record["instructions"]]
    if slots is not None:  # the coupling with a scalar is the identity over the root of its size
        steps = [
            (i, o, shape, size / math.sqrt(outputs[targets[o][0]].irrep.size)) for i, _, o, _, _, size, shape in steps
        ]
    parts = weights(record).flatten().split([math.prod(shape) for _, _, shape, _ in steps])
    for (source, target, shape, size), part in zip(steps, parts, strict=True):
        (i, rows), (o, columns) = sources[source], targets[target]
        stacks[i, o][:, rows, columns] += size * part.view(shape[0], elements, shape[-1]).swapaxes(0, 1)
    return Linear(spec, [stack[0] if slots is None else stack for stack in stacks.values()], slots=slots)


def activation(record: Record) -> Activation:
    """From e3nn's wrapper that scales a function to unit second moment."""
    function = record["f"]
    origin = ".".join(map(str, function.arguments)) if function.origin.endswith(".getattr") else function.origin
    name = origin.rpartition(".")[2].lower()
    if name not in _ACTIVATIONS:
        raise ModelError(f"it uses the activation {origin}, which gpcalc does not implement")
    return Activation(name, 1.0 if record.get("_is_id") else float(record["cst"]))


def perceptron_matrices(record: Record) -> tuple[list[Tensor], Activation | None]:
    layers = list(expect(record, "e3nn", "FullyConnectedNet").children().values())
    matrices = [weights(layer) / math.sqrt(layer["h_in"] * layer["var_in"] / layer["var_out"]) for layer in layers]
    return matrices, activation(layers[0]["act"]) if len(layers) > 1 else None


def convolution(record: Record) -> tuple[ConvolutionSpec, Tensor]:
    """From a tensor product with the harmonics: its paths, and a factor for each radial weight."""
    expect(record, "e3nn", "TensorProduct")
    inputs, harmonics, outputs = (irreps(record[name]) for name in ("irreps_in1", "irreps_in2", "irreps_out"))
    steps = [step.arguments for step in record["instructions"]]
    spec = ConvolutionSpec(inputs, tuple(Path(i, harmonics[h].irrep.degree, outputs[o].irrep) for i, h, o, *_ in steps))
    if any(step[3:5] != ("uvu", True) for step in steps):
        raise ModelError("its convolution mixes channels, which gpcalc does not implement")
    stored = _compiled_constants(record)
    factors = [
        coupling_sign(spec, path, stored) * step[5] / math.sqrt(path.output.size)
        for path, step in zip(spec.paths, steps, strict=True)
    ]
    return spec, by_weight(spec, factors)


def _compiled_constants(record: Record) -> dict[str, Tensor]:
    """e3nn pickles its generated code as a TorchScript archive, or as a pickle of an fx module, within the pickle."""
    name = "_compiled_main_left_right"
    packed: Any = record.get("__codegen__", {}).get(name) or record[name]
    packed = packed[-1] if isinstance(packed, tuple) else packed
    if isinstance(packed, bytes) and not packed.startswith(b"PK"):
        raise ModelError("it was saved with e3nn's jit_script_fx off, which gpcalc does not implement")
    module = read_records(packed) if isinstance(packed, bytes) else packed
    state = module.state or module.arguments[0]
    return {key: value for key, value in (state | state.get("_buffers", {})).items() if key.startswith("_w3j")}
