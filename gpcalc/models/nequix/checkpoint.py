"""Build the network from a .nqx file: a line of JSON, then .npy arrays in the order in which they are used here."""

import io
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.kernels.irreps import Irrep, Irreps, parse_irreps
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.ops.gate import Activation
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.models import conventions
from gpcalc.models.conventions import scalars
from gpcalc.models.gated_network import GatedNetwork
from gpcalc.models.reading import ReaderOptions, choose_head, element_slots, finite
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.interaction import Interaction, Readout
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.norm import Norm
from gpcalc.nn.equivariant.operation import NodeOperation
from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.nn.equivariant.radial import PolynomialEnvelope, RadialNetwork

_SILU = Activation("silu", 1.6765648)  # e3nn-jax's normaliser, which is not that of e3nn for torch


def nequix_contents(content: bytes | memoryview, options: ReaderOptions) -> dict[str, Any]:
    """Return the file's configuration and its list of arrays."""
    file = io.BytesIO(content)
    config = json.loads(file.readline())
    arrays = []
    while True:
        start = file.tell()
        if content[start : start + 2] in (b"", b"\n"):  # the end of the file, with or without a last newline
            return {"config": config, "arrays": arrays}
        try:
            arrays.append(torch.from_numpy(np.lib.format.read_array(file, allow_pickle=False)))
        except (EOFError, MemoryError, TypeError, ValueError) as error:
            raise ModelError(f"it is truncated or damaged at byte {start:,}") from error


def build_nequix(contents: dict[str, Any], options: ReaderOptions) -> GatedNetwork:
    """Return the network in float64."""
    choose_head(options.head, heads=())
    return _Reader(contents["config"], contents["arrays"]).network()


class _Reader:
    def __init__(self, config: dict[str, Any], arrays: list[Tensor]) -> None:
        self._config, self._arrays = config, enumerate(arrays)
        self._numbers = sorted(config["atomic_numbers"])
        self._slots = element_slots({number: index for index, number in enumerate(self._numbers)})

    def _next(self, *shape: int) -> Tensor:
        index, values = next(self._arrays, (0, None))
        if values is None:
            raise ModelError("it is truncated: it holds fewer weights than its configuration uses")
        if values.shape != shape:
            raise ValueError(f"array {index} has shape {tuple(values.shape)}, not {shape}")
        return finite(f"in array {index}", values)

    def network(self) -> GatedNetwork:
        config, count = self._config, len(self._numbers)
        hidden = parse_irreps(config["hidden_irreps"])
        if [block.irrep for block in hidden] != _harmonics(len(hidden) - 1):
            raise ModelError(
                f"its hidden_irreps={config['hidden_irreps']!r} are not 0e, 1o, 2e and so on, as gpcalc needs"
            )
        shift = self._next(count)[self._slots] + config["shift"]

        blocks, irreps = [], scalars(count)
        entry: list[NodeOperation] | nn.Embedding = nn.Embedding.from_pretrained(torch.eye(count).double()[self._slots])
        for index in range(config["n_layers"]):
            spec = conventions.gate_for(hidden if index < config["n_layers"] - 1 else hidden[:1], {1: _SILU}, _SILU)
            paths = conventions.all_paths(irreps, _harmonics(config["lmax"]), (irrep for _, irrep in spec.outputs))
            convolution = ConvolutionSpec(irreps, tuple(sorted(paths, key=lambda path: path.output)))
            radial, before = self._radial(convolution), self._linear(irreps, irreps)
            after = self._linear(convolution.messages, spec.inputs)
            skip = self._linear(irreps, spec.inputs, by_element=config["index_weights"])
            blocks.append(Interaction(entry, before, convolution, radial, after, skip))
            ending: list[NodeOperation] = [Gate(spec)]
            if config["layer_norm"]:
                ending.insert(0, self._norm(spec.inputs))
            entry = ending
            irreps = spec.outputs

        readout = Readout(ending, self._linear(irreps, scalars(1)))
        if any(values.ndim for _, values in self._arrays):  # the makers' loader ignores trailing scalars too
            raise ModelError("it holds more weights than its configuration uses")
        scale = torch.full_like(shift, config["scale"])
        return GatedNetwork(float(config["cutoff"]), self._numbers, blocks, readout, scale, shift)

    def _linear(self, inputs: Irreps, outputs: Irreps, by_element: bool = False) -> Linear:
        spec, stack = LinearSpec(inputs, outputs), [len(self._numbers)] * by_element
        shapes = [(inputs[i].channels, outputs[o].channels) for i, o in spec.pairs]
        matrices = [self._next(*stack, *shape) / math.sqrt(shape[0]) for shape in shapes]
        return Linear(spec, matrices, slots=self._slots if by_element else None)

    def _radial(self, convolution: ConvolutionSpec) -> RadialNetwork:
        config, cutoff = self._config, float(self._config["cutoff"])
        sizes = [config["radial_basis_size"], *[config["radial_mlp_size"]] * config["radial_mlp_layers"]]
        sizes.append(sum(map(convolution.channels, convolution.paths)))
        matrices = [self._next(*sizes[layer : layer + 2]) for layer in range(len(sizes) - 1)]
        matrices[0] *= 2 / cutoff
        matrices[-1] /= math.sqrt(config["avg_n_neighbors"])
        frequencies = torch.arange(1, sizes[0] + 1).double() * math.pi / cutoff
        envelope = PolynomialEnvelope(cutoff, config["radial_polynomial_p"])
        return RadialNetwork(frequencies, envelope, Perceptron(matrices, Activation("silu", 1.0)))

    def _norm(self, irreps: Irreps) -> Norm:
        """A block's channels are summed, and its components averaged twice over."""
        metric = [torch.full([b.width], 1 / (b.irrep.size**2 * len(irreps)), dtype=torch.float64) for b in irreps]
        return Norm(torch.cat(metric), torch.cat([self._next(b.channels).repeat(b.irrep.size) for b in irreps]))


def _harmonics(max_degree: int) -> list[Irrep]:
    return [Irrep(degree, (-1) ** degree) for degree in range(max_degree + 1)]
