"""The weights of an eSCN network's plain layers, under the names and in the shapes that its row programs take.

A program's matrices are [inputs, outputs], which is the transpose of torch's.
"""

import torch
from torch import Tensor, nn

from gpcalc.backends.escn_tables import RadialTable
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.nn.escn.atomwise import GridFeedForward, LinearByDegree, Norm
from gpcalc.nn.escn.edges import EdgeEncoder
from gpcalc.nn.escn.grid import Grid
from gpcalc.nn.escn.messages import Messages, So2Convolution
from gpcalc.nn.escn.stack import Block, EscnStack

Weights = dict[str, Tensor]


def linear_layers(perceptron: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in perceptron if isinstance(layer, nn.Linear)]


def embedding_weights(stack: EscnStack, table: RadialTable | None) -> Weights:
    widths = [(stack.spec.max_degree + 1) * stack.spec.channels]
    return _radial(stack.encoder, stack.embedding.radial, widths) if table is None else _tabulated(table, widths)


def norm_weights(norm: Norm, added_scalars: Tensor | float = 0.0) -> Weights:
    return {"norm_gain": norm.gain.flatten(), "norm_bias": norm.bias + added_scalars}


def message_weights(encoder: EdgeEncoder, messages: Messages, table: RadialTable | None) -> Weights:
    """Those of the programs `messages` and `convolved_sums`."""
    spec = encoder.spec
    widths = [len(spec.degrees(order)) * 2 * spec.channels for order in range(spec.max_order + 1)]
    weights = _radial(encoder, messages.radial, widths) if table is None else _tabulated(table, widths)
    weights |= _first_convolution(messages.first) | _second_convolution(spec, messages.second)
    return weights if messages.grid is None else weights | _grid(messages.grid)


def update_weights(block: Block) -> Weights:
    weights = norm_weights(block.second_norm)
    layer = block.feed_forward
    if isinstance(layer, GridFeedForward):
        return weights | _grid(layer.grid) | _perceptron(layer.perceptron)
    return (
        weights | _linear("gates", layer.gates) | _by_degree("widen", layer.widen) | _by_degree("narrow", layer.narrow)
    )


def readout_weights(stack: EscnStack) -> Weights:
    return norm_weights(stack.readout.norm) | _perceptron(stack.readout.perceptron)


def _linear(name: str, layer: nn.Linear) -> Weights:
    weights = {name: layer.weight.T}
    return weights if layer.bias is None else weights | {f"{name}_bias": layer.bias}


def _perceptron(perceptron: nn.Sequential) -> Weights:
    weights: Weights = {}
    for index, layer in enumerate(linear_layers(perceptron)):
        weights |= _linear(f"layer_{index}", layer)
    return weights


def _by_degree(name: str, layer: LinearByDegree) -> Weights:
    matrices = {f"{name}_{degree}": matrix.T for degree, matrix in enumerate(layer.weight)}
    return matrices | {f"{name}_0_bias": layer.bias}


def _grid(grid: Grid) -> Weights:
    return {"to_grid": grid.to_grid, "from_grid": grid.from_grid}


def _radial(encoder: EdgeEncoder, radial: nn.Sequential, widths: list[int]) -> Weights:
    """The last layer is cut into parts of these widths, one for each order."""
    spec = encoder.spec
    first, middle, last = linear_layers(radial)
    of_gaussians, of_sender, of_receiver = first.weight.T.split([spec.gaussians, *[spec.edge_channels] * 2])
    weights = {
        "centres": encoder.centres,
        "of_gaussians": of_gaussians,
        "of_sender": encoder.of_sender @ of_sender,
        "of_receiver": encoder.of_receiver @ of_receiver + first.bias,
        **_linear("radial_middle", middle),
    }
    for index, norm in enumerate(layer for layer in radial if isinstance(layer, nn.LayerNorm)):
        weights |= {f"radial_norm_{index}_gain": norm.weight, f"radial_norm_{index}_bias": norm.bias}
    for order, (matrix, bias) in enumerate(zip(last.weight.split(widths), last.bias.split(widths), strict=True)):
        weights |= {f"radial_{order}": matrix.T, f"radial_{order}_bias": bias}
    return weights


def _tabulated(table: RadialTable, widths: list[int]) -> Weights:
    weights = table._asdict()
    parts = weights.pop("controls").split(widths, dim=1)
    return weights | {f"radial_{order}_table": part for order, part in enumerate(parts)}


def _first_convolution(convolution: So2Convolution) -> Weights:
    of_zero, *others = linear_layers(convolution.by_order)
    weights = _linear("first_0", of_zero)
    for order, layer in enumerate(others, start=1):
        real, imaginary = layer.weight.chunk(2)
        weights[f"first_{order}_real"] = (imaginary - real).T
        weights[f"first_{order}_imaginary"] = (real + imaginary).T
        weights[f"first_{order}_both"] = real.T
    return weights


def _second_convolution(spec: EscnSpec, convolution: So2Convolution) -> Weights:
    """For each output degree, the blocks of all orders, one below the other as `spec.terms` lists them."""
    layers = linear_layers(convolution.by_order)
    weights: Weights = {"second_bias": layers[0].bias}
    for degree in spec.degrees():
        blocks = []
        for order, input_degree, imaginary in spec.terms(degree):
            count = len(spec.degrees(order))
            matrix = layers[order].weight.view(-1, count, spec.channels, count, spec.hidden_channels)
            blocks.append(matrix[int(imaginary), degree - order, :, input_degree - order].T)
        weights[f"second_{degree}"] = torch.cat(blocks)
    return weights
