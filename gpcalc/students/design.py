"""The shape of a student, which is a small MACE (Batatia et al., arXiv 2206.07697), and its first weights."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gpcalc.kernels.irreps import Block, Irrep, Irreps
from gpcalc.kernels.irreps import products as irrep_products
from gpcalc.kernels.ops.contraction import ContractionSpec
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.students.products import Products, products

_FIRST_SIZES = {1: 1.0, 2: 0.3, 3: 0.1}  # of a product's weights, by its number of factors


class Layer(NamedTuple):
    """The highest degrees in one block, and the most messages that it multiplies."""

    harmonics: int
    messages: int
    outputs: int
    correlation: int


class BlockSpecs(NamedTuple):
    convolution: ConvolutionSpec
    contraction: ContractionSpec
    products: Products


class Design(NamedTuple):
    """All that decides the shapes of the weights."""

    elements: tuple[int, ...]
    cutoff: float  # Å
    channels: int
    layers: tuple[Layer, ...]
    basis_size: int  # the Bessel functions of a distance
    radial_sizes: tuple[int, ...]  # of the radial networks' hidden layers
    readout_size: int  # of the last readout's hidden layer

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Design":
        """Undo `_asdict`, after a passage through JSON."""
        design = cls(**plain)
        layers = tuple(Layer(*layer) for layer in design.layers)
        return design._replace(elements=tuple(design.elements), layers=layers, radial_sizes=tuple(design.radial_sizes))

    def blocks(self) -> list[BlockSpecs]:
        blocks = []
        inputs = self._irreps(0)
        for layer in self.layers:
            messages = self._irreps(layer.messages)
            paths = []
            for (source, block), degree in itertools.product(enumerate(inputs), range(layer.harmonics + 1)):
                reached = irrep_products(block.irrep, _harmonic(degree))
                paths += [Path(source, degree, irrep) for _, irrep in messages if irrep in reached]
            paths.sort(key=lambda path: path.output)
            basis = products(layer.messages, layer.outputs, layer.correlation)
            contraction = ContractionSpec(messages, self._irreps(layer.outputs), basis.terms)
            blocks.append(BlockSpecs(ConvolutionSpec(inputs, tuple(paths)), contraction, basis))
            inputs = contraction.outputs
        return blocks

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Name the weights, in the order in which training lays them out."""
        channels = self.channels
        shapes: dict[str, tuple[int, ...]] = {"embedding": (len(self.elements), channels)}
        for index, (convolution, contraction, basis) in enumerate(self.blocks()):
            radial_sizes = [self.basis_size, *self.radial_sizes, channels * len(convolution.paths)]
            matrices = {
                "radial": list(itertools.pairwise(radial_sizes)),
                "before": [(channels, channels)] * (len(convolution.inputs) if index else 0),
                "after": [(block.channels, channels) for block in convolution.messages],
                "mixing": [(channels, channels)] * len(contraction.outputs),
                "skip": [(channels, channels)] * min(len(convolution.inputs), len(contraction.outputs)),
            }
            for kind, own in matrices.items():
                shapes |= {f"block {index} {kind} {place}": shape for place, shape in enumerate(own)}
            shapes[f"block {index} products"] = (len(self.elements), len(basis.orders), channels)
            is_last = index == len(self.layers) - 1
            readout_sizes = [channels, self.readout_size, 1] if is_last else [channels, 1]
            for place, shape in enumerate(itertools.pairwise(readout_sizes)):
                shapes[f"block {index} readout {place}"] = shape
        return shapes

    def first_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw weights with which the energy is nearly flat. The reader divides a matrix by the root of its rows."""
        weights = {name: rng.normal(size=shape) for name, shape in self.shapes().items()}
        for index, block in enumerate(self.blocks()):
            weights[f"block {index} products"] *= np.array([[_FIRST_SIZES[order]] for order in block.products.orders])
        return {name: values.astype(np.float32) for name, values in weights.items()}

    def _irreps(self, highest_degree: int) -> Irreps:
        return tuple(Block(self.channels, _harmonic(degree)) for degree in range(highest_degree + 1))


def _harmonic(degree: int) -> Irrep:
    return Irrep(degree, parity=(-1) ** degree)
